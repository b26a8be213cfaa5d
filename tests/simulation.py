"""The real scheduler and store, with a virtual clock and a fake pool whose runs the test ends explicitly."""

from datetime import datetime

from jobdsl.api.definition.options import make_options
from jobdsl.environment import Environment
from jobdsl.home import Home
from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import SECOND, VirtualClock, to_instant_in_zone
from jobdsl.scheduling.option_table import TRIGGER_KEYS
from jobdsl.scheduling.pool import Ended, Halted, Started
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.scheduler import Scheduler
from jobdsl.scheduling.states import Failure, State
from jobdsl.scheduling.store import Store
from jobdsl.triggers import parse_schedule, to_datetime

PROGRAM = Program(Body("script", b"", "body"), Environment("python", "/project", (), ()))


def parse_instant(text, zone="UTC"):
    return to_instant_in_zone(datetime.fromisoformat(text), zone)


class FakePool:
    error_message = ""

    def __init__(self, clock, workers):
        self.clock = clock
        self.workers = workers
        self.running = {}
        self.started = []
        self.ledger = []
        self.unread = []

    def get_capacity(self):
        return self.workers

    def list_occupants(self):
        return list(self.running)

    def start(self, program, tasks):
        for task in tasks:
            self.running[task.number] = task
            self.started.append(task)
            self.record(Started(task.number, task.attempt, self.clock(), "machine"))

    def end(self, number, state, **outcome):
        # Longer than a short run, so that runs are not batched.
        self.record(Ended(number, self.running.pop(number).attempt, state, self.clock() + SECOND, **outcome))

    def abort(self, number, reason):
        if number in self.running:
            self.end(number, State.ABORTED, error=reason)

    def record(self, event):
        self.ledger.append(event)
        self.unread.append(event)

    def poll(self):
        events, self.unread = self.unread, []
        return events

    def acknowledge(self):
        needed = self.running.keys() | {event.number for event in self.unread}
        self.ledger = [event for event in self.ledger if event.number in needed]

    def prepare(self, *_):
        pass

    revoke = pause = resume = prepare


class Simulation:
    def __init__(self, path, start="2027-01-04T00:00", workers=2, delivers=False, pool_name="local"):
        self.home = Home(path)
        self.clock = VirtualClock(parse_instant(start), is_rehearsal=not delivers)
        self.home.create()
        self.pool = FakePool(self.clock, workers)
        self.pools = {"local": FakePool(self.clock, 0), pool_name: self.pool}
        self._open()

    def _open(self):
        self.store = Store(self.home.store)
        self.scheduler = Scheduler(self.home, self.store, self.pools, self.clock)

    def close(self):
        self.store.close()

    def simulate_crash(self):
        """Reopen the store and the scheduler, losing uncommitted changes."""
        self.close()
        self.pool.unread = list(self.pool.ledger)
        self._open()

    def run_step(self):
        self.scheduler.tick()
        self.scheduler.dispatch()
        self.scheduler.tick()

    def send_request(self, request, token="", run=""):
        run_token = self.scheduler.accounts.make_run_token(self.scheduler.live.find_run(run)) if run else ""
        response = self.scheduler.handle_request(request, token, run_token)
        self.scheduler.commit()
        self.run_step()
        return response

    def move_clock(self, time):
        self.clock.now = parse_instant(time) if isinstance(time, str) else self.clock.now + round(time * SECOND)
        self.run_step()

    def submit(self, name, token="", program=PROGRAM, count=1, **options):
        options = make_options(options, lambda: "UTC")
        return self.send_request(requests.Submit(name, "", program, options, [()] * count), token)[0]

    def schedule(self, name, token="", if_taken="replace", program=PROGRAM, repeat_count=None, **options):
        trigger = {key: options.pop(key) for key in TRIGGER_KEYS if key in options}
        options = make_options(options, lambda: "UTC")
        schedule = parse_schedule(zone=options.timezone, **trigger) if trigger else None
        fields = {"if_taken": if_taken, "schedule": schedule, "repeat_count": repeat_count}
        return self.send_request(requests.Define(name, "schedule", "", program, options, **fields), token)

    def create(self, name, due_time=None, **options):
        options = make_options(options, lambda: "UTC")
        return self.send_request(
            requests.Define(name, "once", "", PROGRAM, options, at=due_time and parse_instant(due_time))
        ).view.job.key

    def get_run(self, run_id):
        return self.scheduler.live.find_run(run_id)

    def finish(self, run_id, read_date=True):
        self.pool.end(self.get_run(run_id).number, State.FINISHED, read_date=read_date)
        self.run_step()

    def fail(self, run_id):
        self.pool.end(self.get_run(run_id).number, State.ERROR, error="boom", failure=Failure.BODY)
        self.run_step()

    def confirm_pause(self, run_id):
        self.pool.record(Halted(self.get_run(run_id).number, 1))
        self.run_step()

    def finish_all(self):
        while self.pool.running:
            self.pool.end(next(iter(self.pool.running)), State.FINISHED, read_date=True)
            self.run_step()

    def list_runs(self, name=""):
        return self.scheduler.handle_request(requests.ListRuns(name, limit=50_000))[::-1]

    def list_slots(self, name, zone="UTC"):
        return [(f"{to_datetime(run.slot, zone):%m-%d %H:%M}", run.state.value) for run in self.list_runs(name)]

    def list_started_ids(self):
        return [task.id for task in self.pool.started]

    def get_status(self, job):
        return self.scheduler.handle_request(requests.GetJob(job)).status

    def list_notifications(self, token=""):
        return [
            (notification.name, notification.event)
            for notification in self.scheduler.handle_request(requests.ListNotifications(), token)
        ]
