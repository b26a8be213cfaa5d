"""The incident list of the overview screen, under a virtual clock."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from jobdsl.dashboard import incidents
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.triggers import to_instant


@pytest.fixture
def send_request(stage):
    Path("fine.dos").write_text("1")
    Path("broken.dos").write_text('throw "no"')

    def send_request(request_type, until=None, **fields):
        stage.advance_clock(to_instant(datetime(2027, 1, *until, tzinfo=UTC) if until else stage.session.now()))
        (reply,) = Backend(UiContext(stage.session)).handle_batch([{"type": request_type, **fields}])
        return reply["response"]

    return send_request


def list_outcomes(response):
    return [(row["outcome"], row["name"]) for row in response["rows"]]


def test_a_few_failures_show_among_many_successes(stage, send_request):
    for number in range(15):
        stage.session.schedule(f"job{number:02}", "broken.dos" if number < 2 else "fine.dos", at=f"01:{number:02}")
    assert sorted(list_outcomes(send_request("IncidentList", (4, 2)))) == [("Error", "job00"), ("Error", "job01")]
    assert [lane["name"] for lane in send_request("RunTimeline", hours=24)["lanes"]][:2] == ["job00", "job01"]


def test_only_a_run_of_the_same_slot_resolves_a_failure(stage, send_request):
    Path("hourly.dos").write_text('if (hour(now()) == 1) throw "no"')
    job = stage.session.schedule("hourly", "hourly.dos", at="01:00,02:00")
    assert list_outcomes(send_request("IncidentList", (4, 3))) == [("Error", "hourly")]
    job.rerun("2027-01-04")
    assert [row["count"] for row in send_request("IncidentList")["rows"]] == [1]
    Path("hourly.dos").write_text("1")
    job.rerun("2027-01-04")
    assert list_outcomes(send_request("IncidentList")) == []


def test_a_run_without_a_slot_is_run_again_for_its_own_day(stage, send_request):
    stage.session.schedule("manual", "broken.dos").run()
    (row,) = send_request("IncidentList", (5, 1))["rows"]
    Path("broken.dos").write_text("today()")
    (run,) = send_request("RunNow", job=row["job"], day=row["date"])["runs"]
    assert str(stage.session.get_run(run, latest=False).result()) == "2027-01-04"
    assert list_outcomes(send_request("IncidentList")) == []
    assert [later_run["id"] for later_run in send_request("RunDetails", run=row["id"])["replaced_by"]] == [run]


def test_late_runs_and_broken_jobs_show_and_deleted_jobs_do_not(stage, send_request):
    stage.session.schedule("vendor", "fine.dos", at="01:00", wait_for="absent.csv", due="01:01")
    stage.session.schedule("moved", "broken.dos", at="01:00")
    assert list_outcomes(send_request("IncidentList", (4, 1, 2))) == [("Error", "moved"), ("Late", "vendor")]
    Path("broken.dos").unlink()
    assert ("Problem", "moved") in list_outcomes(send_request("IncidentList"))
    stage.session.job("moved").remove()
    assert list_outcomes(send_request("IncidentList")) == [("Late", "vendor")]


def test_a_failed_map_is_one_row_for_a_day_and_hides_no_job(stage, send_request, monkeypatch):
    monkeypatch.setattr(incidents, "_MAX_FAILURES", 3)
    stage.session.schedule("eod", "broken.dos", at="01:00")
    send_request("Health", (4, 2))
    stage.session.map(int, "abcd", name="sweep")
    assert list_outcomes(send_request("IncidentList")) == [("Error", "sweep"), ("Error", "eod")]
    stage.session.job("eod").pause()
    assert list_outcomes(send_request("IncidentList", (5, 3))) == [("Error", "eod")]


def test_a_day_of_many_slots_is_resolved_without_repeating_those_that_succeeded(stage, send_request):
    Path("hourly.dos").write_text('if (hour(now()) == 2) throw "no"')
    stage.session.schedule("hourly", "hourly.dos", at="01:00,02:00,03:00")
    day = {"job": "hourly", "day": "2027-01-04"}
    assert send_request("RerunDay", (4, 4), **day, all_slots=True, preview=True)["count"] == 3
    Path("hourly.dos").write_text("1")
    assert [run["slot"] for run in send_request("RerunDay", **day)["planned"]] == ["2027-01-04T02:00:00Z"]
    assert list_outcomes(send_request("IncidentList")) == [] and len(stage.session.runs()) == 4
    assert send_request("RerunDay", **day, preview=True)["count"] == 0


def test_blocked_runs_are_named_so_and_hide_no_failure(stage, send_request):
    stage.session.schedule("zero", "broken.dos", at="01:00")
    for number in range(11):
        stage.session.schedule(f"dependent{number}", "fine.dos", after="zero")
    rows = send_request("IncidentList", (4, 2))["rows"]
    assert [(row["name"], row["outcome"], len(row["jobs"])) for row in rows] == [("zero", "Error", 12)]
    assert send_request("JobDetails", job="dependent0")["activity"] == "Blocked"
    assert "zero" in [lane["name"] for lane in send_request("RunTimeline", hours=24)["lanes"]]
