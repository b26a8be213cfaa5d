"""What runs when, and its records: states, policies, permissions and the store.

    records.py, requests.py           stored records, and the requests that handlers/ serves
    scheduler.py                      wires the components around live_state.py, the jobs and active runs
    schedule_queue.py, slots.py       when each job is due, and whether a slot runs
    run_factory.py, preconditions.py  creating a run, and blocking it on a job, a file or an earlier run
    dispatch.py, lifecycle.py         dispatching it to a pool, and recording its outcome
    deadlines.py, notifications.py    the options `due` and `deadline`, and notifications

It has no thread, socket or clock of its own. It does not import the language, the host, the workers or the API.
"""
