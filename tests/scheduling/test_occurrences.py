"""Run dates, current runs, ad hoc runs, selectors, staleness and the migration to format 3."""

from datetime import date

import duckdb
import msgspec
import pytest
from simulation import PROGRAM, parse_instant

from jobdsl import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import ListIncidents, ListOccurrences, RerunStale
from jobdsl.scheduling.records import Options, Parameter, TableUse
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store import database

OPS = "ops@example.com"
WHAT_IF = {"book": Parameter(b"tech", "tech", is_text=True)}


def make_december_date(day):
    return date(2026, 12, day)


def backfill(sim, name, first, last=None, **options):
    return sim.send_request(
        requests.StartBackfill(name, make_december_date(first), make_december_date(last or first), **options)
    )


def list_statuses(sim, name):
    occurrences = sim.send_request(ListOccurrences([name]))
    return [(occurrence.date.day, "Stale" if occurrence.stale else occurrence.state) for occurrence in occurrences]


def get_running_id(sim, name):
    return next(task.id for task in sim.pool.running.values() if task.name == name)


def finish_with(sim, name, **outcome):
    sim.pool.end(sim.get_run(get_running_id(sim, name)).number, State.FINISHED, read_date=True, **outcome)
    sim.run_step()


def use_table(access, version, first, last=None):
    return TableUse(
        "dfs://desk/prices", version, access, ((make_december_date(first), make_december_date(last or first)),)
    )


@pytest.fixture
def pipeline(sim):
    sim.schedule("load", at="01:00", alert=OPS)
    sim.schedule("report", after="load")
    return sim


def test_a_purge_keeps_a_failure_that_followed_a_success(pipeline):
    pipeline.finish(*backfill(pipeline, "load", 1).runs)
    pipeline.fail(*backfill(pipeline, "load", 1, repeat=True).runs)
    pipeline.send_request(requests.Purge(2**56))
    pipeline.simulate_crash()
    assert list_statuses(pipeline, "load") == [(1, "Error")]
    assert pipeline.get_run(*backfill(pipeline, "report", 1).runs).failure == "blocked"
    assert len(backfill(pipeline, "load", 1).runs) == 1


def test_a_running_dependent_is_repeated_after_it_ends(pipeline):
    backfill(pipeline, "load", 1, downstream=True)
    finish_with(pipeline, "load")
    assert [run.name for run in backfill(pipeline, "load", 1, repeat=True, downstream=True).planned] == [
        "load",
        "report",
    ]
    finish_with(pipeline, "load")
    assert len(pipeline.pool.running) == 1
    pipeline.finish_all()
    assert [run.inputs["load"][0].run for run in pipeline.list_runs("report")] == [
        run.id for run in pipeline.list_runs("load")
    ]
    assert list_statuses(pipeline, "report") == [(1, "Finished")]


def test_a_retry_waits_for_an_upstream_rerun(pipeline):
    pipeline.schedule("report", after="load", retries=1)
    backfill(pipeline, "load", 1, downstream=True)
    finish_with(pipeline, "load")
    pipeline.fail("report")
    (rerun_id,) = backfill(pipeline, "load", 1, repeat=True).runs
    pipeline.move_clock(60)
    assert pipeline.get_run("report").held_by == "waiting for load to succeed for 2026-12-01"
    pipeline.finish_all()
    assert (pipeline.get_run("report").state, pipeline.get_run("report").inputs["load"][0].run) == (
        "Finished",
        rerun_id,
    )


def test_an_ad_hoc_run_is_never_current(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.fail("load")
    pipeline.finish(pipeline.send_request(requests.Trigger("load", WHAT_IF)))
    view = pipeline.send_request(requests.GetJob("load"))
    assert (view.job.is_latest_ad_hoc, view.failed_dates) == (True, [date(2027, 1, 4)])
    assert pipeline.send_request(requests.GetRun("load", True, date(2027, 1, 4))).state == "Error"
    assert ("load", "Recovered") not in pipeline.list_notifications()

    run_id = pipeline.send_request(requests.Trigger("load", WHAT_IF, downstream=True))
    pipeline.finish_all()
    waiting, ad_hoc = pipeline.list_runs("report")
    assert (waiting.state, ad_hoc.state, ad_hoc.is_ad_hoc) == ("Queued", "Finished", True)
    assert ad_hoc.inputs["load"][0].run == run_id


def test_an_ad_hoc_run_delays_a_slot_and_does_not_skip_it(pipeline):
    pipeline.send_request(requests.Trigger("load", WHAT_IF))
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.finish_all()
    assert list_statuses(pipeline, "report") == [(4, "Finished")]


def test_a_failed_ad_hoc_run_is_repeated_with_its_parameters(pipeline):
    pipeline.fail(run_id := pipeline.send_request(requests.Trigger("load", WHAT_IF)))
    (notification,) = pipeline.send_request(requests.ListNotifications())
    assert "book=tech" in notification.message
    assert "`jobdsl trigger load --date 2027-01-04 -p book=tech`" in notification.next_step
    repeated = pipeline.get_run(*backfill(pipeline, "load", 1, repeat=True, ad_hoc_run=run_id).runs)
    assert (repeated.parameters, repeated.is_ad_hoc, repeated.date) == (WHAT_IF, True, date(2027, 1, 4))


def test_each_missed_date_stays_missed_until_it_is_run(pipeline):
    pipeline.move_clock("2027-01-06T09:00")
    pipeline.send_request(requests.StartBackfill("load", date(2027, 1, 6), date(2027, 1, 6), True, downstream=True))
    pipeline.finish_all()
    assert list_statuses(pipeline, "report") == [(4, "Missed"), (5, "Missed"), (6, "Finished")]
    assert pipeline.send_request(requests.ListNotifications())[-1].event == "Recovered"
    assert pipeline.send_request(requests.ListNotifications())[-1].message.endswith("failed: 2027-01-04, 2027-01-05.")
    (incident,) = pipeline.send_request(ListIncidents())
    assert (incident.outcome, incident.count, incident.jobs) == ("Missed", 4, ["load", "report"])
    assert incident.command == "jobdsl backfill load --from 2027-01-04 --until 2027-01-05 --downstream"


def test_the_slots_of_one_date_are_separate_occurrences(sim):
    sim.schedule("load", at="09:00,10:00,11:00,12:00", missed="skip")
    sim.move_clock("2027-01-04T10:30")
    sim.move_clock("2027-01-04T11:00")
    sim.fail(get_running_id(sim, "load"))
    sim.move_clock("2027-01-04T12:00")
    sim.finish_all()
    assert [(incident.outcome, incident.count) for incident in sim.send_request(ListIncidents())] == [
        ("Error", 1),
        ("Missed", 2),
    ]
    first, second, third = sim.send_request(requests.StartBackfill("load", date(2027, 1, 4), date(2027, 1, 4))).runs
    sim.finish(first)
    sim.finish(second)
    sim.fail(third)
    assert [state for _, state in list_statuses(sim, "load")] == ["Finished", "Finished", "Error", "Finished"]


def test_a_session_has_its_own_date_in_every_time_zone(sim):
    sim.schedule("eod", at="close+3h30m", calendar="XNYS")
    sim.schedule("report", after="eod", timezone="Asia/Tokyo")
    backfill(sim, "eod", 23, 24, downstream=True)
    sim.finish_all()
    sim.move_clock("2027-01-05T00:30")
    assert [run.date.day for run in sim.list_runs("report")] == [23, 24, 4]


@pytest.mark.parametrize(
    ("selector", "expected_days"),
    [
        ("date", [9]),
        ("previous", [8]),
        ("week", [7, 8, 9]),
        ("month", [2, 3, 4, 7, 8, 9]),
        ("previous-week", [2, 3, 4]),
        ("previous-month", []),
    ],
)
def test_a_selector_chooses_the_upstream_dates(sim, selector, expected_days):
    sim.schedule("load", at="23:00", on="mon-fri", start="2026-12-02")
    sim.schedule("report", at="06:00", after=f"load@{selector}")
    backfill(sim, "load", 2, 11)
    (run_id,) = backfill(sim, "report", 9).runs
    sim.finish_all()
    assert [used.date.day for used in sim.get_run(run_id).inputs[f"load@{selector}"]] == expected_days


def test_a_job_may_follow_its_own_previous_date(sim):
    sim.schedule("position", at="01:00", after="position@previous")
    backfill(sim, "position", 1, 3)
    sim.finish_all()
    assert [run.date.day for run in backfill(sim, "position", 2, repeat=True, downstream=True).planned] == [2, 3]
    sim.finish_all()
    backfill(sim, "position", 1, repeat=True)
    sim.finish_all()
    assert list_statuses(sim, "position") == [(1, "Finished"), (2, "Stale"), (3, "Stale")]


def test_an_ambiguous_or_unknown_entry_is_refused(sim):
    sim.schedule("load", at="05:00")
    sim.schedule("bars", after="load")
    sim.schedule("report", at="06:00", after="bars")
    with pytest.raises(Error, match=r"'bars' is ambiguous for 'report'.*bars@previous"):
        sim.schedule("load", at="12:01")
    with pytest.raises(Error, match=r"selector must be one of .* not 'prevous'"):
        sim.schedule("report", after="load@prevous")
    with pytest.raises(Error, match="cycle: load after load"):
        sim.schedule("load", at="05:00", after="load@month")
    definition = requests.Define("risk", "schedule", "", PROGRAM, Options(after=("laod",)))
    with pytest.raises(Error, match="risk: after: there is no job 'laod'"):
        sim.send_request(requests.DefineAll([definition]))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_rewrite_makes_its_readers_stale_and_they_run_again_in_order(sim, is_checkpointed):
    for name in ("load", "window", "summary"):
        sim.schedule(name, at="01:00")
    window_ids = backfill(sim, "window", 2, 4).runs
    for day in (2, 3, 4):
        finish_with(sim, "window", tables=(use_table("read", 1, day - 1, day),))
    backfill(sim, "summary", 9)
    finish_with(sim, "summary", results_read=(window_ids[1],))
    if is_checkpointed:
        sim.scheduler.checkpoint()
    backfill(sim, "load", 4)
    finish_with(sim, "load", tables=(use_table("append", 2, 4),))
    backfill(sim, "load", 2)
    finish_with(sim, "load", tables=(use_table("rewrite", 3, 2),))
    sim.scheduler.commit()
    sim.simulate_crash()
    assert list_statuses(sim, "window") == [(2, "Stale"), (3, "Stale"), (4, "Finished")]
    (incident,) = sim.send_request(ListIncidents())
    assert (incident.outcome, incident.count, incident.cause.table) == ("Stale", 3, "dfs://desk/prices")
    sim.send_request(RerunStale())
    sim.finish_all()
    assert [(task.name, task.date.day) for task in sim.pool.started[-3:]] == [
        ("window", 2),
        ("window", 3),
        ("summary", 9),
    ]
    assert sim.send_request(requests.ListRuns(stale=True)) == []
    assert "appended to dfs://desk/prices" in backfill(sim, "load", 4, repeat=True, dry_run=True).notices[0]


def test_a_run_that_overlapped_a_rewrite_ends_stale(sim):
    for name in ("load", "window"):
        sim.schedule(name, at="01:00")
        backfill(sim, name, 2)
    finish_with(sim, "load", tables=(use_table("rewrite", 2, 2),))
    finish_with(sim, "window", tables=(use_table("read", 1, 1, 2),))
    assert list_statuses(sim, "window") == [(2, "Stale")]


def test_a_rerun_stops_if_the_job_never_reads_its_date(pipeline):
    plan = backfill(pipeline, "load", 1, repeat=True, downstream=True)
    pipeline.finish("load", read_date=False)
    assert "never read its date" in pipeline.send_request(requests.GetBackfill(plan.key)).stopped
    assert list_statuses(pipeline, "report") == [(1, "Cancelled")]
    pipeline.move_clock("2027-01-06T09:00")
    missed = next(other for other in pipeline.send_request(requests.ListNotifications()) if other.event == "Missed")
    assert "`jobdsl trigger load`" in missed.next_step


def test_a_failed_run_is_repeated_the_next_morning_without_reading_its_date(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.fail("load")
    pipeline.move_clock("2027-01-05T00:30")
    plan = pipeline.send_request(requests.StartBackfill("load", date(2027, 1, 4), date(2027, 1, 4), repeat=True))
    pipeline.finish(*plan.runs, read_date=False)
    assert pipeline.list_notifications()[-1] == ("load", "Recovered")


def test_an_edit_updates_waiting_runs_and_names_started_ones(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    assert "load@first has started" in pipeline.schedule("load", at="01:00", alert=OPS, retries=1).notices[0]
    pipeline.schedule("report", retries=3)
    assert (pipeline.get_run("report").state, pipeline.get_run("report").options.retries) == ("Running", 3)
    pipeline.move_clock("2027-01-05T02:00")
    assert pipeline.list_started_ids() == ["load", "report"]


def test_a_failure_blocks_a_long_chain_and_a_rerun_releases_it(sim):
    sim.schedule("step0", at="01:00")
    options = [Options(after=(f"step{index}",)) for index in range(1200)]
    definitions = [
        requests.Define(f"step{index + 1}", "schedule", "", PROGRAM, options[index]) for index in range(1200)
    ]
    sim.send_request(requests.DefineAll(definitions))
    sim.move_clock("2027-01-04T01:00")
    sim.fail("step0")
    (incident,) = sim.send_request(ListIncidents())
    assert (incident.cause.name, incident.count) == ("step0", 1201)
    assert sim.send_request(requests.ExplainWait("step1200")).is_blocked
    sim.send_request(requests.StartBackfill("step0", date(2027, 1, 4), date(2027, 1, 4), repeat=True))
    assert sim.send_request(ListIncidents()) == []


def test_format_2_gets_its_occurrences_and_an_explicit_date_selector(sim):
    sim.schedule("load", at="23:00")
    sim.schedule("report", at="06:00", after="load@date")
    succeeded, failed = backfill(sim, "load", 2, 3).runs
    sim.finish(succeeded)
    sim.fail(failed)
    sim.finish(sim.send_request(requests.Trigger("load", WHAT_IF, make_december_date(3))))
    live = sim.scheduler.live
    report = live.find_recurring_job("report")
    report.options = msgspec.structs.replace(report.options, after=("load",))
    live.save_job(report)
    live.totals.has_occurrences = False
    live.save_totals()
    sim.scheduler.checkpoint()
    sim.close()
    purged_successes = next(line for line in database.MIGRATIONS[0].splitlines() if "TABLE purged_successes" in line)
    with duckdb.connect(str(sim.home.store)) as connection:
        connection.execute(
            f"DROP TABLE occurrences; DROP TABLE inputs; {purged_successes} UPDATE format SET version = 2"
        )
        connection.execute(
            "INSERT INTO purged_successes VALUES ('load', '2026-12-01', ?)", [parse_instant("2026-12-01T23:00")]
        )
        connection.execute(
            """UPDATE runs SET record = json_merge_patch(record, '{"is_ad_hoc": null, "occurrence_slot": null}')"""
        )
    sim.simulate_crash()
    assert list_statuses(sim, "load") == [(1, "Finished"), (2, "Finished"), (3, "Error")]
    assert sim.send_request(requests.GetJob("report")).job.options.after == ("load@date",)
    assert [run.date.day for run in backfill(sim, "load", 1, 3, dry_run=True).planned] == [3]
