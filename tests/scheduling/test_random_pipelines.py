"""Random pipelines: a successful day sends no alert, and a failure sends one whose command recovers from it."""

import random
import re
import shlex
from datetime import date

import pytest

from jobdsl.scheduling import requests

OPS = "ops@example.com"
NAMES = "abcdef"


def make_pipeline(sim, rng):
    times = ["22:00", "22:00", "22:20", "22:40"]
    root_count = rng.choice([1, 1, 2])
    after = {name: rng.sample(NAMES[:index], min(index, rng.randint(1, 2))) for index, name in enumerate(NAMES)}
    after |= dict.fromkeys(NAMES[:root_count], ())
    for name in rng.sample(NAMES, len(NAMES)):
        trigger = {"at": rng.choice(times)} if not after[name] or rng.random() < 0.3 else {}
        sim.schedule(name, after=after[name], alert=OPS, due="00:30", deadline=rng.choice([None, "01:00"]), **trigger)


def simulate_times(sim, times, failing=""):
    for time in times:
        sim.move_clock(f"2027-01-{time}")
        while sim.pool.running:
            task = next(iter(sim.pool.running.values()))
            if task.name == failing:
                sim.fail(task.id)
            else:
                sim.finish(task.id)


def list_night_times(day):
    return [f"0{day}T22:{minute}" for minute in ("00", "20", "40")] + [f"0{day + 1}T0{hour}:00" for hour in (1, 7)]


def list_alerts(sim):
    return [
        notification for notification in sim.send_request(requests.ListNotifications()) if OPS in notification.email
    ]


def get_finished_names(sim, day):
    return "".join(sorted(run.name for run in sim.list_runs() if (run.date.day, run.state) == (day, "Finished")))


def apply_hint(sim, notification):
    name, _, day, *downstream = shlex.split(re.search("`jobdsl rerun (.*?)`", notification.next_step)[1])
    day = date.fromisoformat(day)
    sim.send_request(requests.StartBackfill(name, day, day, repeat=True, downstream=bool(downstream)))
    sim.finish_all()


@pytest.mark.parametrize("seed", range(8))
def test_a_good_night_a_failure_and_an_outage(sim, seed):
    rng = random.Random(seed)
    make_pipeline(sim, rng)
    simulate_times(sim, list_night_times(4))
    assert (get_finished_names(sim, 4), sim.list_notifications()) == (NAMES, [])

    simulate_times(sim, list_night_times(5), failing := rng.choice(NAMES))
    (alert,) = list_alerts(sim)
    assert (alert.name, alert.event) == (failing, "Error")
    apply_hint(sim, alert)
    assert get_finished_names(sim, 5) == NAMES
    assert [(notification.name, notification.event) for notification in list_alerts(sim)[1:]] == [
        (failing, "Recovered")
    ]

    simulate_times(sim, list_night_times(6)[-1:])
    missed = sorted(list_alerts(sim)[2:], key=lambda notification: notification.name)
    timed = sorted(view.job.name for view in sim.send_request(requests.ListJobs("?")) if view.job.schedule)
    assert [(notification.name, notification.event) for notification in missed] == [(name, "Missed") for name in timed]
    for notification in missed:
        if notification.name not in get_finished_names(sim, 6):
            apply_hint(sim, notification)
    assert set(get_finished_names(sim, 6)) == set(NAMES)
    assert sorted(notification.event for notification in list_alerts(sim)[2:]) == ["Missed"] * len(timed) + [
        "Recovered"
    ] * len(timed)
