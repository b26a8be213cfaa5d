"""Run IDs, time limits at a clock change, holidays, extreme dates, incomplete files and cancelled parents."""

import os
from datetime import date

import pytest
from msgspec.structs import replace
from simulation import PROGRAM, parse_instant

from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.file_sensor import decode_path
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.states import Failure, State
from jobdsl.triggers import add_holidays

PYTHON_PROGRAM = replace(PROGRAM, body=Body("python", b"", "body"))


def test_python_runs_get_dated_ids_that_are_no_job_name(sim):
    sim.schedule("load-20270104-2")
    sim.schedule("load", program=PYTHON_PROGRAM)
    assert sim.send_request(requests.Trigger("load")) == "load-20270104-1"
    submission = requests.Submit("load", "", PROGRAM, Options(), [()], has_dated_ids=True)
    assert sim.send_request(submission) == ["load-20270104-3"]
    sim.simulate_crash()
    assert sim.send_request(requests.Trigger("load", date=date(2026, 1, 2))) == "load-20260102-4"


def test_the_public_id_of_a_first_run_resolves_to_that_run(sim):
    sim.schedule("eod")
    first, second = (sim.get_run(sim.send_request(requests.Trigger("eod"))) for _ in range(2))
    assert (first.id, first.public_id) == ("eod", "eod@first")
    assert sim.send_request(requests.GetRun(first.public_id, latest=True)).number == first.number
    assert sim.send_request(requests.GetRun("eod", latest=True)).number == second.number
    with pytest.raises(Error, match="cannot end with @first"):
        sim.submit("eod@first")


def test_the_id_of_a_submission_resolves_to_that_run(sim):
    sim.schedule("job")
    run_ids = [sim.submit(name) for name in ("eod", "eod", "job")]
    assert [sim.send_request(requests.GetRun(run_id, latest=True)).id for run_id in run_ids] == run_ids


@pytest.mark.parametrize(
    ("start", "limit", "expected"),
    [
        ("2027-11-07T05:30", "01:45", "2027-11-07T05:45"),
        ("2027-11-07T06:30", "01:45", "2027-11-07T06:45"),
        ("2027-11-07T06:30", "01:15", "2027-11-08T06:15"),
        ("2027-03-14T06:30", "02:30", "2027-03-14T07:30"),
    ],
)
def test_a_time_limit_follows_its_start_when_the_clock_changes(sim, start, limit, expected):
    sim.move_clock(start)
    run = sim.get_run(sim.submit("load", timezone="America/New_York", due=limit, deadline=limit))
    assert (run.due_at, run.start_by) == (parse_instant(expected),) * 2


@pytest.mark.parametrize("day", [date.min, date.max])
def test_an_extreme_date_is_a_validation_error(sim, day):
    sim.schedule("load", at="17:00", timezone="Asia/Tokyo")
    for request in (requests.Trigger("load", date=day), requests.StartBackfill("load", day, day)):
        with pytest.raises(Error, match=f"not {day}"):
            sim.send_request(request)
    assert sim.list_runs() == []


@pytest.mark.parametrize(
    ("pattern", "contents", "expected"),
    [
        ("px_*", {"px_1.csv": "", "px_2.csv.part": "a", "px_3.csv.FILEPART": "a"}, []),
        ("px_*", {"px_1.csv": "a", "px_2.csv": "", "px_3.csv.tmp": "a"}, ["px_1.csv"]),
        ("*.tmp", {"px.tmp": "a"}, ["px.tmp"]),
        ("{date}.done", {"2027-01-04.done": ""}, ["2027-01-04.done"]),
        ("*/_SUCCESS", {"a/_SUCCESS": ""}, ["a/_SUCCESS"]),
        ("px[1].csv", {"px[1].csv": "a"}, ["px[1].csv"]),
        ("px_*", {os.fsdecode(b"px_\xff\n%41{a}"): "a"}, [os.fsdecode(b"px_\xff\n%41{a}")]),
    ],
)
def test_wait_for_matches_only_complete_files(sim, tmp_path, pattern, contents, expected):
    directory = tmp_path / "{desk} {date} [1]"
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    run_id = sim.submit("load", wait_for=f"{directory}/{pattern}")
    sim.move_clock(3)
    sim.scheduler.commit()
    sim.simulate_crash()
    assert list(map(decode_path, sim.get_run(run_id).files)) == [str(directory / name) for name in expected]
    assert bool(sim.list_started_ids()) == bool(expected)


def submit_children(sim, parent, name, count=1):
    return sim.send_request(requests.Submit(name, "", PROGRAM, Options(), [()] * count), run=parent)


@pytest.mark.parametrize("ending", ["cancel", "timeout", "error"])
def test_cancellation_and_timeout_reach_only_the_awaited_children(sim, ending):
    sim.pool.workers = 4
    parent = sim.submit("parent")
    (detached,) = submit_children(sim, parent, "detached")
    mapped = submit_children(sim, parent, "mapped", 3)
    (grandchild,) = submit_children(sim, mapped[0], "grandchild")
    sim.send_request(requests.AwaitRuns([mapped[1]]), run=parent)
    sim.send_request(requests.GetRun(grandchild), run=mapped[0])
    if ending == "cancel":
        sim.send_request(requests.Cancel(parent))
    else:
        failure = Failure.TIMEOUT if ending == "timeout" else Failure.BODY
        sim.pool.end(sim.get_run(parent).number, State.ERROR, failure=failure)
        sim.run_step()
    expected = [detached, *mapped, grandchild] if ending == "error" else [detached]
    assert [run.id for run in sim.list_runs() if run.active] == expected


def test_a_change_of_holidays_moves_the_next_slot(sim):
    sim.schedule("load", at="17:00", calendar="XNYS")
    add_holidays(sim.home.path, "XNYS", [date(2027, 1, 4)])
    sim.run_step()
    assert sim.send_request(requests.GetJob("load")).job.next_slot == parse_instant("2027-01-05T17:00")
    (sim.home.path / "holidays" / "XNYS.txt").write_text("")
    sim.move_clock("2027-01-04T17:00")
    assert sim.list_slots("load") == [("01-04 17:00", "Running")]


@pytest.mark.parametrize("day", [date.min, date.max])
def test_an_extreme_time_is_a_validation_error(session, day):
    with pytest.raises(Error, match=f"before must be in the years 1000 to 6499, not {day}"):
        session.purge(day)
