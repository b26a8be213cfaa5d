"""Results that become stale indirectly, and the re-runs that repair them."""

from datetime import date

import pytest

from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import RerunStale
from jobdsl.scheduling.records import TableUse
from jobdsl.scheduling.rewrite_inbox import post_rewrite
from jobdsl.scheduling.states import State


def make_date(day):
    return date(2026, 12, day)


def make_use(table, access, version, first=None, last=None):
    return TableUse(table, version, access, first and ((make_date(first), make_date(last or first)),))


def start_backfill(sim, name, first, last=None, **options):
    return sim.send_request(requests.StartBackfill(name, make_date(first), make_date(last or first), **options))


def run_date(sim, name, day, *tables):
    (run_id,) = start_backfill(sim, name, day).runs
    sim.pool.end(sim.get_run(run_id).number, State.FINISHED, read_date=True, tables=tables)
    sim.run_step()


def list_stale(sim):
    return sorted((run.name, run.date.day) for run in sim.send_request(requests.ListRuns(stale=True)))


def preview_repair(sim, name=""):
    return [(run.name, run.date.day) for run in sim.send_request(RerunStale(name, dry_run=True)).planned]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_repair_includes_the_readers_of_the_rows_that_it_will_replace(sim, is_checkpointed):
    for name in ("report", "signal", "average"):
        sim.schedule(name, at="01:00")
    sim.schedule("mail", after="report")
    for day in (1, 2, 3, 4):
        run_date(sim, "average", day, make_use("prices", "read", 1, day), make_use("averages", "write", day))
        window = make_use("averages", "read", day, max(day - 1, 1), day)
        run_date(sim, "signal", day, window, make_use("signals", "write", day))
        run_date(sim, "report", day, make_use("prices", "read", 1, day), make_use("signals", "read", day, day))
        run_date(sim, "mail", day)
    if is_checkpointed:
        sim.scheduler.checkpoint()
    post_rewrite(sim.home, make_use("prices", "rewrite", 2, 2))
    sim.run_step()
    assert list_stale(sim) == [("average", 2), ("mail", 2), ("report", 2)]
    expected = [("average", 2), *((name, day) for name in ("signal", "report", "mail") for day in (2, 3))]
    assert preview_repair(sim) == expected
    assert preview_repair(sim, "average") == [("average", 2)]


def test_jobs_that_read_each_other_are_repaired_before_the_readers_of_their_tables(sim):
    sim.schedule("report", at="03:00")
    sim.schedule("positions", at="01:00")
    sim.schedule("pnl", at="02:00", after="positions")
    for day in (2, 3):
        run_date(sim, "positions", day, make_use("pnl", "read", day - 1, day - 1))
        run_date(sim, "pnl", day, make_use("pnl", "write", day))
        run_date(sim, "report", day, make_use("pnl", "read", day, day))
    post_rewrite(sim.home, make_use("pnl", "rewrite", 4, 1))
    sim.run_step()
    assert preview_repair(sim) == [(name, day) for day in (2, 3) for name in ("positions", "pnl", "report")]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("selector", ["previous", "month"])
def test_a_date_that_is_added_before_the_start_makes_its_readers_stale(sim, selector, is_running):
    sim.schedule("load", at="01:00", start="2026-12-10")
    sim.schedule("total", at="02:00", after=f"load@{selector}")
    run_date(sim, "load", 10)
    start_backfill(sim, "total", 10)
    if not is_running:
        sim.finish_all()
    run_date(sim, "load", 9)
    sim.finish_all()
    assert list_stale(sim) == [("total", 10)]
    sim.send_request(RerunStale())
    sim.finish_all()
    assert list_stale(sim) == []


def test_a_backfill_before_the_first_run_of_a_cumulative_job_makes_its_results_stale(sim):
    sim.schedule("total", at="01:00", after="total@previous")
    for first, last in ((10, 11), (7, 9)):
        start_backfill(sim, "total", first, last)
        sim.finish_all()
    assert list_stale(sim) == [("total", 10), ("total", 11)]


@pytest.mark.parametrize("is_running", [False, True])
def test_a_triggered_run_of_an_intraday_job_makes_the_readers_of_its_date_stale(sim, is_running):
    sim.schedule("load", at="09:00,15:00")
    sim.schedule("close", at="15:00", after="load")
    start_backfill(sim, "load", 1)
    sim.finish_all()
    start_backfill(sim, "close", 1)
    if not is_running:
        sim.finish_all()
    triggered_id = sim.send_request(requests.Trigger("load", date=make_date(1)))
    sim.finish(triggered_id)
    sim.finish_all()
    assert list_stale(sim) == [("close", 1)]
    (run_id,) = sim.send_request(RerunStale()).runs
    assert [used.run for used in sim.get_run(run_id).inputs["load"]] == [triggered_id]


def test_a_backfilled_slot_does_not_read_a_later_upstream_slot(sim):
    sim.schedule("load", at="09:00,11:00")
    sim.schedule("risk", at="09:30,11:30", after="load")
    run_ids = start_backfill(sim, "load", 1, downstream=True).runs
    sim.finish_all()
    assert [sim.get_run(run_id).inputs["load"][0].run for run_id in run_ids[2:]] == run_ids[:2]
