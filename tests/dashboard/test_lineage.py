"""Stale, ad hoc and missed runs on the dashboard, under a virtual clock."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from browsing import assert_no_overflow, confirm_dialog, get_button, get_field, get_region
from playwright.sync_api import expect

import jobdsl
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.triggers import to_instant


def advance_clock(stage, day, hour):
    stage.advance_clock(to_instant(datetime(2027, 1, day, hour, tzinfo=UTC)))


@pytest.fixture
def send_request(stage):
    def send_request(request_type, **fields):
        stage.advance_clock(to_instant(stage.session.now()))
        (reply,) = Backend(UiContext(stage.session)).handle_batch([{"type": request_type, **fields}])
        assert "error" not in reply
        return reply["response"]

    return send_request


@pytest.fixture
def restated(stage):
    """A session in which `load` was re-run for 5 January, and then run ad hoc for the 6th."""
    session = stage.session
    Path("load.dos").write_text("factor = 1\ndayOfMonth(today()) * factor")
    Path("read.dos").write_text("dayOfMonth(today())")
    load = session.schedule("load", "load.dos", at="17:00")
    session.schedule("pnl", "read.dos", after="load")
    session.schedule("week", "read.dos", at="18:00", after="pnl@week")
    advance_clock(stage, 6, 19)
    load.rerun("2027-01-05")
    load.parameters({"factor": 100}).run("2027-01-06")
    advance_clock(stage, 6, 20)
    return session


def test_a_restatement_is_one_incident_that_a_stale_rerun_resolves(restated, send_request):
    (row,) = send_request("IncidentList")["rows"]
    assert (row["outcome"], row["name"], row["count"], row["action"]) == ("Stale", "load", 3, "stale")
    nodes = send_request("Pipeline", day="2027-01-05")["nodes"]
    assert [node["outcome"] for node in nodes] == ["Finished", "Stale", "Stale"]
    assert [bool(point["stale"]) for point in send_request("Trend", name="pnl")] == [False, True, False]
    assert send_request("JobDetails", job="pnl")["attention"] == "Stale: 2027-01-05."
    assert len(send_request("RunList", stale=True)["rows"]) == 3
    planned = send_request("RerunStaleResults", preview=True)["planned"]
    assert [(run["name"], run["date"][-2:]) for run in planned] == [("pnl", "05"), ("week", "05"), ("week", "06")]
    send_request("RerunStaleResults")
    assert send_request("IncidentList")["rows"] == [] and restated.runs(stale=True) == []


def test_an_ad_hoc_run_is_no_result_and_is_repeated_with_its_parameters(restated, send_request):
    ad_hoc = restated.runs("load")[-1]
    assert [point["number"] for point in send_request("Trend", name="load")] == [4, 5, 6]
    assert send_request("Pipeline", day="2027-01-06")["nodes"][0]["id"] != ad_hoc.id
    (run_id,) = send_request("RerunAdHoc", run=ad_hoc.id)["runs"]
    assert restated.get_run(run_id).result() == 600


def test_an_ad_hoc_success_resolves_no_failure(stage, send_request):
    Path("load.dos").write_text('book = "all"\nif (book == "all") throw "no"')
    job = stage.session.schedule("load", "load.dos", at="17:00")
    advance_clock(stage, 4, 18)
    job.parameters({"book": "tech"}).run()
    (row,) = send_request("IncidentList")["rows"]
    assert row["outcome"] == "Error" and send_request("RunDetails", run=row["id"])["replaced_by"] == []
    job.pause()
    advance_clock(stage, 12, 0)
    assert [row["is_old"] for row in send_request("IncidentList")["rows"]] == [True]


def test_a_rerun_of_one_slot_leaves_the_failure_of_another(stage, send_request):
    Path("tick.dos").write_text('throw "no"')
    job = stage.session.schedule("tick", "tick.dos", at="09:00,11:00")
    advance_clock(stage, 4, 12)
    assert [row["count"] for row in send_request("IncidentList")["rows"]] == [2]
    Path("tick.dos").write_text("1")
    stage.session.suspend_queue()
    _, second_run = job.rerun("2027-01-04").runs
    stage.session.get_run(second_run).cancel()
    stage.session.resume_queue()
    (row,) = send_request("IncidentList")["rows"]
    assert (row["count"], row["slot"]) == (1, "2027-01-04T11:00:00Z")


def test_missed_days_stay_until_each_is_run(stage, send_request):
    Path("load.dos").write_text("today()")
    job = stage.session.schedule("load", "load.dos", at="17:00")
    stage.session.schedule("report", "load.dos", after="load")
    stage._clock.now = to_instant(datetime(2027, 1, 9, 12, tzinfo=UTC))
    assert [node["outcome"] for node in send_request("Pipeline", day="2027-01-05")["nodes"]] == ["Missed"] * 2
    job.rerun("2027-01-08", downstream=True)
    (row,) = send_request("IncidentList")["rows"]
    assert (row["first_date"], row["last_date"], row["action"]) == ("2027-01-04", "2027-01-07", "backfill")
    assert send_request("RunDetails", run=row["id"])["replaced_by"] == []
    send_request("BackfillJob", job="load", first="2027-01-04", last="2027-01-07", downstream=True)
    assert send_request("IncidentList")["rows"] == []


def test_jobs_that_read_each_others_earlier_dates_form_a_graph(stage, send_request):
    Path("day.dos").write_text("today()")
    stage.session.schedule("open", "day.dos", at="08:00", after=["close@previous", "open@previous"])
    stage.session.schedule("close", "day.dos", at="17:00", after="open")
    nodes = send_request("Pipeline")["nodes"]
    assert [(node["name"], node["stage"]) for node in nodes] == [("open", 0), ("close", 1)]
    assert [entry["selector"] for entry in nodes[0]["after"]] == ["previous", "previous"]


def test_a_preview_lists_dependents_and_the_tables_that_get_rows_twice(stage, send_request):
    session = stage.session
    session.run('db = database("dfs://desk", VALUE, 2027.01.04..2027.01.05)')
    session.run("db.createPartitionedTable(table(1:0, `date`n, [DATE, INT]), `pnl, `date)")
    Path("load.dos").write_text("today()")
    Path("pnl.dos").write_text('loadTable("dfs://desk", `pnl).tableInsert(table([today()] as date, [1] as n))')
    session.schedule("load", "load.dos", at="17:00")
    session.schedule("pnl", "pnl.dos", after="load")
    advance_clock(stage, 4, 18)
    plan = send_request("RerunDay", job="load", day="2027-01-04", all_slots=True, downstream=True, preview=True)
    assert [run["name"] for run in plan["planned"]] == ["load", "pnl"] and len(session.runs()) == 2
    assert ["appended to dfs://desk/pnl" in warning for warning in plan["warnings"]] == [True]


def test_a_preview_does_not_start_a_stopped_scheduler(home):
    Path("load.dos").write_text("today()")
    with jobdsl.connect(home) as session:
        session.schedule("load", "load.dos", at="17:00", start="2099-01-01")
    with jobdsl.connect(home, lasting=False) as session:
        previews = [
            {"type": "BackfillJob", "job": "load", "first": "2026-03-02", "last": "2026-03-03", "preview": True},
            {"type": "RerunDay", "job": "load", "day": "2026-03-02", "preview": True},
            {"type": "RerunStaleResults", "preview": True},
        ]
        replies = Backend(UiContext(session)).handle_batch(previews)
        assert [reply["response"]["count"] for reply in replies] == [2, 1, 0]
        assert not session.status().scheduling


@pytest.mark.slow
def test_a_restatement_is_traced_and_repaired_on_a_narrow_page(restated, open_page, serve):
    page = open_page(400)
    page.goto(serve(restated).url)
    expect(get_region(page, "Needs attention")).to_contain_text("3 stale results of pnl, week")
    nodes = get_region(page, "Pipeline").locator(".node")
    expect(nodes).to_have_text(["loadFinished", "pnlStale", "weekStalepnl@week"])
    expect(get_region(page, "Runs")).to_contain_text("Ad hoc. Parameters: factor=100.")
    assert_no_overflow(page)
    page.get_by_label("State", exact=True).select_option("Stale")
    expect(get_region(page, "Runs").locator("tbody tr")).to_have_count(3)
    get_button(get_region(page, "Runs"), restated.get_run("pnl", "2027-01-05").id).click()
    expect(get_region(page, "Run details")).to_contain_text("Stale: load for 2027-01-05 was run again")
    get_button(page, "Provenance").click()
    expect(get_region(page, "Provenance")).to_contain_text(re.compile("Runs readload.*Changed since pnl"))
    assert_no_overflow(page)
    get_button(page, "Re-run stale results").click()
    expect(get_region(page, "Preview")).to_contain_text("3 runs will start")
    confirm_dialog(page, "Re-run")
    get_button(page, "jobdsl").click()
    expect(get_region(page, "Needs attention")).to_contain_text("Nothing is late, blocked or stale")
    assert restated.runs(stale=True) == []


@pytest.mark.slow
def test_the_form_accepts_a_selector(restated, page, serve):
    page.goto(serve(restated).url)
    get_button(page, "Schedule a notebook").click()
    get_field(page, "File").fill("read.dos")
    get_field(page, "At").fill("06:00")
    get_field(page, "After").fill("load")
    expect(get_region(page, "Preview")).to_contain_text("load@previous")
    get_field(page, "After").fill("load@previous, pnl@previous-week")
    confirm_dialog(page, "Schedule")
    expect(get_region(page, "Job details")).to_contain_text("after load@previous, pnl@previous-week")
