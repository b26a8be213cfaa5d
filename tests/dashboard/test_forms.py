"""The validation and the keyboard handling of the dashboard's forms, in a real browser."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from browsing import assert_no_overflow, confirm_dialog, get_button, get_field, get_region
from playwright.sync_api import expect

from jobdsl.triggers import to_instant

pytestmark = pytest.mark.slow


def open_job(page, url, name):
    page.goto(url)
    get_button(get_region(page, "Jobs"), name).click()


def test_the_preview_of_an_edit_agrees_with_saving_it(open_page, serve, stage):
    session = stage.session
    Path("eod.dos").write_text("1")
    session.schedule("eod", "eod.dos", cron="0 0 17 ? * MON-FRI", calendar="XNYS")
    page = open_page(timezone_id="Asia/Tokyo")
    open_job(page, serve(session).url, "eod")
    preview = get_region(page, "Preview")
    get_button(page, "Edit").click()
    for name, value, message in [("Retries", "5000", "from 0 to 1000"), ("After", "eod", "eod")]:
        get_field(page, name).fill(value)
        expect(preview.locator(".problem")).to_contain_text(message)
        expect(get_button(page, "Save")).to_have_attribute("aria-disabled", "true")
        get_field(page, name).fill("")
    get_field(page, "At").fill("18:15")
    expect(preview).to_contain_text("Mon 4 Jan 2027 18:15")
    confirm_dialog(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert session.job("eod").settings()["cron"] == "0 15 18 ? * MON-FRI"

    session.job("eod").update(at="17:00", on="mon-fri")
    get_button(page, "Edit").click()
    expect(get_field(page, "At")).to_have_value("17:00")
    get_field(page, "At").fill("")
    expect(preview).to_contain_text("also empty: on, calendar")
    get_field(page, "At").fill("close+15m")
    get_field(page, "Timezone").fill("")
    page.get_by_text("More options").click()
    get_field(page, "Repeat count").fill("2")
    expect(preview).to_contain_text("It stops after 2 more slots")
    expect(preview.get_by_role("listitem")).to_have_count(2)
    confirm_dialog(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expected = {"at": "close+15m", "calendar": "XNYS", "timezone": "Asia/Tokyo", "repeat_count": 2}
    assert session.job("eod").settings() == expected


def test_keys_neither_submit_nor_discard_an_incomplete_form(open_page, serve, stage):
    Path("pnl.py").write_text("book = 'all'\ntickers = ['IBM', 'MSFT']\nbook, tickers")
    page = open_page(width=400, color_scheme="dark")
    page.goto(serve(stage.session).url)
    get_button(page, "Schedule a notebook").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    get_button(page, "Schedule a notebook").click()
    get_field(page, "File").fill("pnl.py")
    expect(get_button(page, "Add the parameter book")).to_have_text("book=all")
    get_field(page, "File").press("Enter")
    expect(get_field(page, "Name")).to_be_focused()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_contain_text("Close discards your changes")
    get_button(page, "Add the parameter tickers").click()
    expect(get_field(page, "Parameters")).to_have_value("tickers=['IBM', 'MSFT']")
    get_field(page, "Parameters").fill("bok = fx")
    expect(get_region(page, "Preview")).to_contain_text("Did you mean 'book'?")
    assert_no_overflow(page)
    assert stage.session.jobs("pnl") == []
    get_field(page, "Parameters").fill("book = fx")
    get_field(page, "At").fill("17:00")
    get_field(page, "At").press("Enter")
    expect(get_region(page, "Job details")).to_contain_text("book=fx")


def test_saving_one_parameter_keeps_the_rest_and_a_concurrent_edit(page, serve, stage):
    tickers = [f"T{number}" for number in range(8)]
    job = stage.session.schedule("pnl", dict, parameters={"tickers": tickers, "days": 1})
    open_job(page, serve(stage.session).url, "pnl")
    get_button(page, "Edit").click()
    expect(get_field(page, "Parameters")).to_have_value(f"tickers={tickers}\ndays=1")
    job.update(parameters={"days": 2}, retries=3)
    tickers[7] = "IBM"
    get_field(page, "Parameters").fill(f"tickers={tickers}\ndays=1")
    confirm_dialog(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert stage.session.get_run(job.run()).result(60) == {"tickers": tickers, "days": 2}
    assert job.settings()["retries"] == 3


def test_dialogs_follow_the_state_of_their_job(page, serve, stage):
    session = stage.session
    Path("load.dos").write_text('throw "No file for " + today()')
    job = session.schedule("load", "load.dos", at="17:00")
    session.schedule("report", "load.dos", after="load", paused=True)
    stage.advance_clock(to_instant(datetime(2027, 1, 4, 18, tzinfo=UTC)))
    page.goto(url := serve(session).url)
    get_button(get_region(page, "Needs attention"), "Re-run this day: load, 2027-01-04").click()
    preview = get_region(page, "Preview")
    expect(preview).to_contain_text("1 run will start")
    Path("load.dos").write_text("today()")
    job.backfill("2027-01-04", "2027-01-04")
    session.get_run("load").result(60)
    expect(preview).to_contain_text("No slot is left to run")
    get_button(page.get_by_role("dialog"), "Close").click()

    open_job(page, url, "load")
    get_button(page, "Backfill").click()
    get_field(page, "From").fill("20261-12-30")
    expect(page.get_by_role("dialog")).to_contain_text("four digits")
    expect(get_region(page, "Job details")).to_contain_text("at 17:00")
    get_button(page.get_by_role("dialog"), "Close").click()
    get_button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("until they are edited: report.")
