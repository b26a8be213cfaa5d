"""Reading lists, tables and notebooks on the page, in a real browser."""

import re
import threading
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from browsing import assert_no_overflow, download_file, get_button, get_region
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from playwright.sync_api import expect

from jobdsl.api.session import Session
from jobdsl.dashboard import api, list_handlers
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.triggers import to_instant

pytestmark = pytest.mark.slow

LONG_NAME = "end_of_day_reconciliation_for_the_emerging_markets_desk"
FIND_CLIPPED_NAMES = """() => [...document.querySelectorAll(".link, .lane > span, .node, .node b")]
    .filter((name) => name.scrollWidth > name.clientWidth + 1 || name.getBoundingClientRect().right > innerWidth)
    .map((name) => name.textContent)"""


def advance_to_day(stage, day):
    stage.advance_clock(to_instant(datetime(2027, 1, day, 18, tzinfo=UTC)))


def test_long_names_wrap_and_back_restores_the_scroll_position(open_page, serve, stage):
    Path("day.dos").write_text("today()")
    stage.session.schedule(f"{LONG_NAME}_asia", "day.dos", at="17:00")
    stage.session.schedule(f"{LONG_NAME}_europe", "day.dos", after=f"{LONG_NAME}_asia")
    advance_to_day(stage, 8)
    page = open_page(viewport={"width": 400, "height": 700})
    page.goto(serve(stage.session).url)
    expect(page.locator(".node")).to_have_count(2)
    assert page.evaluate(FIND_CLIPPED_NAMES) == []
    for width in (800, 1100, 400):
        page.set_viewport_size({"width": width, "height": 700})
        assert_no_overflow(page)

    links = get_region(page, "Runs").locator("tbody button")
    for go_back in (page.go_back, get_button(page, "Back").click):
        links.last.scroll_into_view_if_needed()
        scroll_position = page.evaluate("scrollY")
        links.last.click()
        expect(get_region(page, "Value")).to_be_visible()
        go_back()
        expect(links).to_have_count(10)
        assert page.evaluate("scrollY") == pytest.approx(scroll_position, abs=1) and scroll_position > 700

    run_id = links.last.text_content()
    page.get_by_label("Find a run").fill(f"{run_id} ")
    expect(links).to_have_text([run_id])


def test_each_page_starts_at_its_top_and_each_table_has_its_own_file(page, server, session):
    frame = pd.DataFrame({"-1d": ["+25bp"] * 500})
    run = session.submit(lambda frame: {"a/b": frame, "a_b": frame}, frame)
    filenames = set()
    for index in (0, 1):
        page.goto(f"{server.url}#run={run.id}&path={index}")
        expect(page.get_by_text(f"Whole value › a{'/_'[index]}b")).to_be_visible()
        file = download_file(page, "Download exact CSV")
        pd.testing.assert_frame_equal(pd.read_csv(file.path()), frame)
        filenames.add(file.suggested_filename)
    assert len(filenames) == 2

    table = get_region(page, "Value")
    first_row_number = table.get_by_role("rowheader").first
    assert table.evaluate("(element) => (element.scrollTo(0, 9999), element.scrollTop)") > 0
    get_button(page, "Next").click()
    expect(first_row_number).to_have_text("51")
    assert table.evaluate("(element) => element.scrollTop") == 0
    for page_number, row_number in (("7", "301"), ("99", "451")):
        page.get_by_label("Page", exact=True).fill(page_number)
        page.keyboard.press("Enter")
        expect(first_row_number).to_have_text(row_number)


def test_a_nan_is_shown_as_the_newest_value(page, serve, stage):
    Path("pnl.py").write_text("import numpy\nnumpy.float32(0.1 if run_date.day < 6 else 'nan')")
    stage.session.schedule("pnl", "pnl.py", at="17:00")
    advance_to_day(stage, 6)
    page.goto(f"{serve(stage.session).url}#run={stage.session.get_run('pnl').id}")
    expect(get_region(page, "Value")).to_have_text("nan")
    expect(get_region(page, "Value over its runs")).to_contain_text("For 2027-01-06: nan")
    get_button(page, "2027-01-05: 0.1").click()
    expect(get_region(page, "Value")).to_have_text("0.1")


def test_a_notebook_keeps_its_links_images_and_cell_numbers(page, server, session):
    Path("my logo.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="30" height="20"/>')
    markdown = '[The policy](policy.html) ![Logo](my%20logo.svg) <img src="my logo.svg"> `![Code](my%20logo.svg)`'
    cells = [new_markdown_cell(markdown), new_code_cell("1 / 0")]
    nbformat.write(new_notebook(cells=cells), "report.ipynb")
    run = session.submit("report.ipynb")
    run.wait()
    page.goto(f"{server.url}#run={run.id}")
    expect(get_region(page, "Run details").locator(".banner")).to_contain_text("report.ipynb, cell 2 (In[1]), line 1")
    frame = page.frame_locator("iframe")
    expect(frame.locator(".input_prompt").last).to_have_text(re.compile(r"In\s\[1\]"))
    frame.get_by_role("link", name="The policy").click()
    expect(frame.locator("code")).to_have_text(["policy.html", "![Code](my%20logo.svg)"])
    assert frame.locator("img").evaluate_all("(images) => images.map((image) => image.naturalWidth)") == [30, 30]


def test_a_shown_plotly_figure_is_drawn(page, server, session):
    Path("bars.py").write_text("import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2, 3])).show()")
    page.goto(f"{server.url}#run={session.submit('bars.py').id}")
    expect(page.frame_locator("iframe").locator(".barlayer .point")).to_have_count(3)


def test_the_next_user_sees_nothing_of_the_previous_one(page, server, session, home):
    session.schedule("payroll", abs, 1, description="private").run()
    session.create_user("quant", "secret")
    page.goto(server.url)
    expect(get_region(page, "Runs")).to_contain_text("payroll")
    with Session(Home(home), Client(Home(home))) as other_session:
        other_session.change_password("", "changed")
        other_session.login("quant", "secret")
        other_session.schedule("mine", abs, 1, after="payroll")
    page.get_by_label("User").fill("quant")
    page.get_by_label("Password").fill("secret")
    page.evaluate(
        """() => new MutationObserver(() => {
            window.hasLeaked ||= Boolean(document.querySelector('[data-opens^="run payroll"]'));
        }).observe(document.body, { subtree: true, childList: true })"""
    )
    get_button(page, "Log in").click()
    expect(page.locator(".node").first).to_have_text("payrollNot among your jobs")
    assert page.evaluate("window.hasLeaked") is False


def test_a_scheduler_that_freezes_during_a_request_is_named_as_the_cause(page, server, session, monkeypatch):
    is_resumed = threading.Event()
    get_status = session.status

    def freeze_host(message, context):
        monkeypatch.setattr(session, "status", lambda: is_resumed.wait(60) and get_status())
        is_resumed.wait(60)

    page.goto(server.url)
    expect(get_region(page, "Runs")).to_be_visible()
    with page.expect_response(lambda response: "may still take effect" in response.text()):
        monkeypatch.setattr(api, "HOST_TIMEOUT_SECONDS", 2.0)
        monkeypatch.setattr(list_handlers.RunList, "handle", freeze_host)
    expect(page.get_by_role("status")).to_have_text("Not answering")
    is_resumed.set()
