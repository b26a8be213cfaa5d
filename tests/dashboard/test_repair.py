"""Re-running, editing and backfilling jobs on the page, in a real browser."""

import itertools
import re
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from browsing import assert_no_overflow, confirm_dialog, get_button, get_field, get_region, get_run_badge
from playwright.sync_api import expect

from jobdsl.triggers import to_instant

pytestmark = pytest.mark.slow


def make_instant(day, hour, minute=0):
    return to_instant(datetime(2027, 1, day, hour, minute, tzinfo=UTC))


def test_last_night_is_run_again_after_midnight(open_page, serve, stage):
    session = stage.session
    Path("load.dos").write_text('day = today()\nif (day == 2027.01.05) throw "The vendor sent nothing"\nday')
    Path("report.dos").write_text("today()")
    session.schedule("load", "load.dos", at="23:32")
    session.schedule("report", "report.dos", after="load")
    stage.advance_clock(make_instant(6, 0, 10))
    page = open_page(400, color_scheme="dark")
    page.goto(serve(session).url)

    rows = get_region(page, "Needs attention").get_by_role("listitem")
    expect(rows).to_have_text([re.compile("^Errorload2027-01-05.*line 2.*sent nothing.*Blocks report")])
    expect(get_region(page, "Pipeline").locator(".node")).to_have_text(["loadError", "reportBlocked"])
    get_button(page, "The day before").click()
    expect(get_region(page, "Pipeline").locator(".node")).to_have_text(["loadFinished", "reportFinished"])
    assert_no_overflow(page)

    get_button(page, "Run now: load").click()
    expect(get_region(page, "Preview")).to_contain_text(re.compile("runs for 2027-01-06.*does not resolve 2027-01-05"))
    assert_no_overflow(page)
    get_button(page, "Close").click()

    get_button(page, "load-20270104-1: Finished, 2027-01-04").click()
    expect(get_region(page, "Value")).to_have_text("2027-01-04")
    get_button(page, "Back").click()
    get_button(page, "The day after").click()
    get_button(page, "report: Blocked, after load").click()
    details = get_region(page, "Run details").locator("dl")
    expect(details).to_contain_text("Blocked byload Error")
    get_button(details, "load").click()
    expect(details).to_contain_text("Blocksreport Blocked")
    assert_no_overflow(page)

    Path("load.dos").write_text("today()")
    get_button(page, "Re-run this day: load, 2027-01-05").click()
    expect(get_region(page, "Preview")).to_contain_text(
        "load for 2027-01-05 (23:32)These waiting runs then continue: report"
    )
    confirm_dialog(page, "Re-run")
    expect(get_run_badge(page)).to_have_text("Finished")
    assert session.get_run("report", "2027-01-05").result() == date(2027, 1, 5)
    get_button(page, "jobdsl").click()
    expect(get_region(page, "Needs attention")).to_contain_text("Nothing is late, blocked or stale")
    assert {run.date.day for run in session.runs()} == {4, 5}


def test_a_file_is_scheduled_edited_backfilled_and_run_with_parameters(page, serve, stage):
    Path("desk").mkdir()
    Path("desk/pnl.dos").write_text("offset = 0\ndayOfMonth(today()) * factor + offset")
    page.goto(serve(stage.session).url)
    get_button(page, "Schedule a notebook").click()
    get_field(page, "File").fill("desk/p")
    expect(page.locator("datalist option[value='desk/pnl.dos']")).to_be_attached()
    expect(get_region(page, "Preview")).to_contain_text("p cannot be a job")
    get_field(page, "File").fill("desk/pnl.dos")
    get_field(page, "At").press_sequentially("25")
    expect(get_region(page, "Preview")).to_contain_text("must be a time from 00:00 to 23:59")
    get_field(page, "At").fill("17:00")
    get_field(page, "On").fill("mon-fri")
    expect(get_region(page, "Preview")).to_contain_text(re.compile("Mon 4 Jan 2027 17:00.*Fri 8 Jan 2027 17:00"))
    get_field(page, "Parameters").fill("factor=2\noffset=1")
    get_field(page, "Retries").fill("2")
    confirm_dialog(page, "Schedule")
    expect(get_region(page, "Job details")).to_contain_text("at 17:00 on Monday to Friday")

    get_button(page, "Edit").click()
    expect(get_field(page, "On")).to_have_value("mon-fri")
    get_field(page, "At").fill("17:30")
    get_field(page, "Parameters").fill("factor=2")
    confirm_dialog(page, "Save")
    expect(get_region(page, "Job details")).to_contain_text("at 17:30 on Monday to Friday")
    job = stage.session.job("pnl").view.job
    assert (job.options.retries, list(job.parameters), Path(job.directory).name) == (2, ["factor"], "desk")

    get_button(page, "Backfill").click()
    get_field(page, "From").fill("2026-12-30")
    expect(get_region(page, "Preview")).to_contain_text("3 runs will start")
    assert stage.session.runs() == []
    confirm_dialog(page, "Backfill")
    get_button(page, "2027-01-01: 2").click()
    expect(get_region(page, "Value")).to_have_text("2")
    expect(get_region(page, "Value over its runs").get_by_role("button")).to_have_count(3)

    get_button(get_region(page, "Run details"), "pnl").click()
    get_button(page, "Run now: pnl").click()
    get_field(page, "Parameters").fill("factor=10")
    confirm_dialog(page, "Run")
    expect(get_region(page, "Value")).to_have_text("40")


def test_a_job_whose_file_has_moved_is_resolved_and_then_deleted(page, serve, stage):
    Path("old.dos").write_text("1")
    stage.session.schedule("eod", "old.dos", at="17:00", retries=2)
    Path("old.dos").rename("new.dos")
    page.goto(serve(stage.session).url)
    get_button(get_region(page, "Needs attention"), "Edit").click()
    get_field(page, "File").fill("new.dos")
    confirm_dialog(page, "Save")
    expect(get_region(page, "Job details")).to_contain_text(re.compile("retries: 2.*/new.dos"))
    assert stage.session.job("eod").view.job.problem == ""
    get_button(page, "Delete").click()
    confirm_dialog(page, "Delete the job")
    expect(get_region(page, "Jobs")).to_contain_text("No jobs yet")


def test_a_runs_times_agree_with_its_log_in_another_zone(open_page, serve, stage):
    stage.session.schedule("eod", abs, 1, at="17:00", timezone="America/New_York")
    stage.advance_clock(make_instant(4, 23))
    page = open_page(timezone_id="Asia/Shanghai")
    page.goto(f"{serve(stage.session).url}#run=eod&tab=Log")
    expect(get_region(page, "Log")).to_contain_text("2027-01-04 17:00:0")
    expect(get_region(page, "Run details").locator("dl")).to_contain_text("Slot17:00:00 (06:00:00 your time)")


def test_a_narrow_page_keeps_the_newest_marks_and_the_labels_apart(open_page, serve, stage):
    Path("tick.dos").write_text('if (hour(now()) == 21) throw "late"\n1')
    stage.session.schedule("a_job_with_a_name_that_is_much_too_long_for_the_screen", "tick.dos", cron="0 * * * *")
    stage.advance_clock(make_instant(4, 21, 30))
    page = open_page(400)
    page.goto(serve(stage.session).url)
    expect(get_region(page, "Jobs").locator(".strip i").last).to_have_attribute("data-status", "Error")
    assert_no_overflow(page)
    labels = [label.bounding_box() for label in page.locator(".axis .track span:visible").all()]
    assert labels and all(left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(labels))
