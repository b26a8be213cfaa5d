"""Defining many jobs at once, and what a listing reports about a job."""

import pytest
from simulation import PROGRAM, parse_instant

from jobdsl import Error
from jobdsl.environment import Environment
from jobdsl.scheduling import requests
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import Options


def make_definition(name, **options):
    return requests.Define(name, "schedule", "", PROGRAM, Options(**options))


def apply_definitions(sim, *jobs, **options):
    applied = sim.send_request(requests.DefineAll(list(jobs), "jobs.toml", **options))
    return {defined.view.job.name: defined.change for defined in applied.jobs} | dict.fromkeys(applied.pruned, "pruned")


def list_job_names(sim):
    return sorted(view.job.name for view in sim.send_request(requests.ListJobs()) if not view.job.built_in)


def test_a_batch_reports_each_job_and_prunes_only_its_own(sim):
    sim.schedule("other")
    assert apply_definitions(
        sim, make_definition("a", after=("b",)), make_definition("b"), make_definition("c")
    ) == dict.fromkeys("abc", "new")
    expected = {"a": "updated", "b": "updated", "d": "new", "c": "pruned"}
    for dry_run, remaining in ((True, "abc"), (False, "abd")):
        assert (
            apply_definitions(
                sim,
                make_definition("a"),
                make_definition("b", after=("a",)),
                make_definition("d"),
                prune=True,
                dry_run=dry_run,
            )
            == expected
        )
        assert list_job_names(sim) == [*remaining, "other"]
    assert apply_definitions(sim, sim.send_request(requests.GetDefinition("b"))) == {"b": "unchanged"}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (make_definition("b", after=("a",)), "cycle"),
        (make_definition("a"), "twice"),
        (make_definition("b", timezone="Mars/Olympus"), "^b: "),
    ],
)
def test_one_error_in_a_batch_changes_nothing(sim, last, message):
    with pytest.raises(Error, match=message):
        apply_definitions(sim, make_definition("a", after=("b",)), last)
    assert list_job_names(sim) == []


def test_scheduling_again_lists_what_it_changed_and_dropped(sim):
    sim.schedule("eod", at="17:00", retries=3, email="desk@example.com")
    sim.move_clock("2027-01-04T17:00")
    defined = sim.schedule("eod", at="17:30", timeout="90m")
    assert defined.changes == [
        "schedule: at 17:30 every day (was at 17:00 every day)",
        "retries: dropped (was 3)",
        "timeout: 90m (new)",
        "email: dropped (was desk@example.com)",
    ]
    assert "dropped retries, email" in defined.notices[0] and "has run today" in defined.notices[1]


@pytest.mark.parametrize("missing", ["directory", "interpreter", "file", "module"])
def test_a_listing_reports_a_missing_path(sim, tmp_path, missing):
    paths = {name: tmp_path / name for name in ("directory", "interpreter", "file", "module")}
    for path in paths.values():
        path.write_text("import module")
    environment = Environment(str(paths["interpreter"]), str(paths["directory"]), (), ())
    program = Program(Body("file", bytes(paths["file"]), "file"), environment)
    request = requests.Define("eod", "schedule", "", program, Options(), module_files=(str(paths["module"]),))
    assert sim.send_request(request).view.job.problem == ""
    paths[missing].unlink()
    assert sim.send_request(requests.ListJobs("eod"))[0].job.problem == f"Its {missing} {paths[missing]} is missing."


def test_a_listing_pairs_the_latest_run_with_its_own_outcome(sim):
    sim.schedule("eod", at="01:00")
    sim.move_clock("2027-01-04T01:00")
    assert sim.send_request(requests.GetJob("eod")).outcome == "Running"
    sim.finish("eod")
    sim.clock.now = parse_instant("2027-01-05T09:00")
    assert "missed its slot of Tue 2027-01-05 01:00" in sim.scheduler.handle_request(requests.GetJob("eod")).job.problem
    sim.run_step()
    view = sim.send_request(requests.GetJob("eod"))
    assert (view.outcome, sim.get_run(view.job.latest_run).state, view.status) == ("Missed", "Missed", "Rescheduled")
