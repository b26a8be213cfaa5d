"""Every state, action and role."""

import itertools

import pytest
from simulation import Simulation, parse_instant

from jobdsl import Error, Refused
from jobdsl.scheduling import requests
from jobdsl.scheduling.states import State

ACTIONS = {
    "cancel": requests.Cancel,
    "pause": requests.Pause,
    "resume": requests.Resume,
    "priority": lambda run: requests.SetPriority(run, 7),
    "read": lambda run: requests.ReadFile(run, ".msg"),
    "source": requests.GetSource,
}
# The state that an action leaves; an action that is not listed is an error.
EFFECTS = {
    "Queued": {"cancel": "Cancelled", "priority": "Queued"},
    "Running": {"cancel": "Aborted", "pause": "Pausing"},
    "Pausing": {"cancel": "Aborted", "pause": "Pausing", "resume": "Running"},
    "Paused": {"cancel": "Aborted", "pause": "Paused", "resume": "Running"},
    **{state: {"cancel": state} for state in ("Finished", "Error", "Cancelled", "Aborted", "Skipped", "Missed")},
}
ROLES = ("owner", "stranger", "manager", "denied", "admin")
numbers = itertools.count()


@pytest.fixture(scope="module")
def multi_user_sim(tmp_path_factory):
    sim = Simulation(tmp_path_factory.mktemp("home"), workers=10_000)
    sim.send_request(requests.CreateAccount("desk", is_group=True))
    for name in ROLES[:-1]:
        sim.send_request(
            requests.CreateAccount(name, password="pw", related=("desk",) if name in ("manager", "denied") else ())
        )
    sim.send_request(requests.SetPermission("desk", "MANAGE_JOBS", "grant"))
    sim.send_request(requests.SetPermission("denied", "MANAGE_JOBS", "deny"))
    sim.tokens = {name: sim.send_request(requests.Login(name, "pw")) for name in ROLES}
    sim.simulate_crash()
    yield sim
    sim.close()


def make_run_in_state(sim, state):
    name = f"job{next(numbers)}x"
    owner = sim.tokens["owner"]
    if state in ("Skipped", "Missed"):
        sim.schedule(name, owner, cron="0 * * * * ?", missed="skip")
        for seconds in (60, 60) if state == "Skipped" else (90, 30):
            sim.move_clock(seconds)
        sim.send_request(requests.DeleteJob(name))
        return next(run.id for run in sim.list_runs(name) if run.state == state)
    run = sim.submit(name, owner, after="nothing" if state in ("Queued", "Cancelled") else None)
    if state in ("Pausing", "Paused"):
        sim.send_request(requests.Pause(run))
    if state in ("Cancelled", "Aborted"):
        sim.send_request(requests.Cancel(run))
    if transition := {"Paused": sim.confirm_pause, "Finished": sim.finish, "Error": sim.fail}.get(state):
        transition(run)
    return run


@pytest.mark.parametrize("state", [state.value for state in State])
def test_state_action_and_role(multi_user_sim, state):
    for action, role in itertools.product(ACTIONS, ROLES):
        run = make_run_in_state(multi_user_sim, state)
        assert multi_user_sim.get_run(run).state == state
        expected = state if action in ("read", "source") else EFFECTS[state].get(action)
        is_allowed = role in ("owner", "manager", "admin")
        if is_allowed and expected:
            multi_user_sim.send_request(ACTIONS[action](run), multi_user_sim.tokens[role])
        else:
            with pytest.raises(Error) as error_info:
                multi_user_sim.send_request(ACTIONS[action](run), multi_user_sim.tokens[role])
            assert isinstance(error_info.value, Refused) != is_allowed, (action, role)
        assert multi_user_sim.get_run(run).state == ((is_allowed and expected) or state), (action, role)


@pytest.mark.parametrize("role", ROLES)
def test_what_each_role_may_do_to_the_queue_and_to_another_job(multi_user_sim, role):
    name = f"job{next(numbers)}x"
    multi_user_sim.schedule(name, multi_user_sim.tokens["owner"], at="00:00", start="2090-01-01")
    managers = ("manager", "admin")
    for request, allowed in [
        (requests.SuspendQueue(), managers),
        (requests.ResumeQueue(), managers),
        (requests.ListActions(), managers),
        (requests.Purge(0), ("admin",)),
        (requests.SetCaps("stranger", priority=3), ("admin",)),
        (requests.GetPayload(name), ("owner", *managers)),
        (requests.CommitJob(name, payload=b"J\x80"), ("owner",)),
        (requests.PauseSchedule(name), ("owner", *managers)),
        (requests.DeleteJob(name), ("owner", *managers)),
    ]:
        try:
            multi_user_sim.send_request(request, multi_user_sim.tokens[role])
        except Refused:
            assert role not in allowed, request
        else:
            assert role in allowed, request


def test_only_the_owner_changes_a_body_and_others_do_not_see_it(multi_user_sim):
    multi_user_sim.schedule("private", multi_user_sim.tokens["owner"], at="00:00", start="2090-01-01")
    with pytest.raises(Refused, match="only its owner"):
        multi_user_sim.schedule("private", multi_user_sim.tokens["manager"], at="00:00", if_taken="force")
    assert multi_user_sim.send_request(requests.ListJobs("private"), multi_user_sim.tokens["stranger"]) == []
    assert len(multi_user_sim.send_request(requests.ListJobs("priv%"), multi_user_sim.tokens["manager"])) == 1


def test_a_job_acts_with_its_owners_rights_and_caps(multi_user_sim):
    multi_user_sim.send_request(requests.SetCaps("stranger", priority=2, parallelism=1))
    run = multi_user_sim.submit("capped", multi_user_sim.tokens["stranger"], priority=8, parallelism=8)
    assert (multi_user_sim.get_run(run).options.priority, multi_user_sim.get_run(run).options.parallelism) == (2, 1)
    with pytest.raises(Refused, match="MANAGE_JOBS"):
        multi_user_sim.send_request(requests.SuspendQueue(), run=run)


def test_system_jobs(multi_user_sim):
    with pytest.raises(Refused, match="administrator"):
        multi_user_sim.submit("vital", multi_user_sim.tokens["manager"], system=True)
    run = multi_user_sim.submit("vital", system=True)
    assert multi_user_sim.get_run(run).options.priority == 9
    for action in (requests.Cancel, requests.Pause):
        with pytest.raises(Refused, match="system job"):
            multi_user_sim.send_request(action(run))


def test_a_cancel_that_races_with_completion_leaves_the_real_outcome(sim):
    run = sim.submit("quick")
    sim.pool.end(sim.get_run(run).number, State.FINISHED)
    assert sim.send_request(requests.Cancel(run)) == "Finished"


def test_once_admin_has_a_password_everyone_logs_in(sim):
    early = sim.send_request(requests.Login("admin", "anything"))
    token = sim.send_request(requests.SetPassword("s3cret-word"))
    for stale in ("", early, "admin:0", "nobody"):
        with pytest.raises(Refused):
            sim.send_request(requests.ListJobs(), stale)
    with pytest.raises(Refused, match="wrong"):
        sim.send_request(requests.Login("admin", "anything"))
    sim.simulate_crash()
    assert [(action.user, action.action) for action in sim.send_request(requests.ListActions(), token)] == [
        ("admin", "set password")
    ]
    assert all(b"s3cret-word" not in path.read_bytes() for path in sim.home.path.glob("jobs.duckdb*"))


def test_a_purge_takes_only_archived_runs_and_their_files(sim):
    old, running = sim.submit("old"), sim.submit("running")
    sim.finish(old)
    sim.move_clock("2027-01-06T00:00")
    sim.finish(sim.submit("recent"))
    for name in ("old.msg", "old.object", "running.msg", "recent.msg", "notes.txt"):
        (sim.home.run_files / name).touch()
    assert sim.send_request(requests.Purge(parse_instant("2027-01-05"))) == 1
    assert [run.id for run in sim.list_runs()] == [running, "recent"]
    assert {path.name for path in sim.home.run_files.iterdir()} == {"running.msg", "recent.msg", "notes.txt"}
