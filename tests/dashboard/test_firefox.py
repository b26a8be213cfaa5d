"""The dashboard's main flows in a stock Firefox, driven through its own protocol, Marionette."""

import re
import socket
import time
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import pytest
from browsing import OVERFLOW_SCRIPT, find_program
from marionette_driver import errors
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from jobdsl.triggers import to_instant

pytestmark = pytest.mark.slow

# Only prevents a broken test from hanging.
TIMEOUT_SECONDS = 45
NARROW_WIDTH = 400
COLOR_SCHEMES = {"dark": 0, "light": 1}
TRANSIENT_ERRORS = (errors.NoSuchElementException, errors.StaleElementException, errors.ElementNotInteractableException)


class Page:
    """Actions on the open page. Each waits until it is possible. A `region` is the accessible name of a container."""

    def __init__(self, driver, download_directory):
        self.driver = driver
        self.download_directory = download_directory

    def wait_until(self, get_result):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                if result := get_result():
                    return result
            except TRANSIENT_ERRORS:
                pass
            time.sleep(0.05)
        pytest.fail(f"Timed out on this page:\n{self.find('body').text}")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, name, scope="/"):
        path = f'{scope}/button[@aria-label="{name}" or (not(@aria-label) and .="{name}")][not(@aria-disabled="true")]'
        self.wait_until(lambda: self.driver.find_element("xpath", path).click() or True)

    def confirm_dialog(self, label):
        self.click(label, "//dialog/")

    def fill(self, label, text):
        field = self.wait_until(lambda: self.find(f'dialog [aria-label="{label}"]'))
        field.clear()
        field.send_keys(text)

    def expect_text(self, region, pattern):
        selector = f':is(section, [role="region"])[aria-label="{region}"]'
        self.wait_until(lambda: re.search(pattern, self.find(selector).text, re.DOTALL))

    def assert_no_overflow(self):
        assert self.driver.execute_script(f"return ({OVERFLOW_SCRIPT})()") == []


@pytest.fixture(scope="module", params=[("light", 1300), ("dark", NARROW_WIDTH)], ids=["wide-light", "narrow-dark"])
def firefox(request, tmp_path_factory):
    color_scheme, width = request.param
    directory = tmp_path_factory.mktemp("firefox")
    preferences = {
        "layout.css.prefers-color-scheme.content-override": COLOR_SCHEMES[color_scheme],
        "toolkit.legacyUserProfileCustomizations.stylesheets": True,
        "browser.download.folderList": 2,
        "browser.download.dir": str(directory),
        "browser.download.alwaysOpenPanel": False,
    }
    # A window is otherwise at least 500 pixels wide.
    profile = directory / "profile"
    (profile / "chrome").mkdir(parents=True)
    (profile / "chrome/userChrome.css").write_text(":root, #navigator-toolbox * { min-width: 0 !important; }")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = find_program("firefox-esr", "firefox")
    driver = Marionette(
        port=port,
        bin=path,
        headless=True,
        prefs=preferences,
        profile=str(profile),
        workspace=str(directory),
        gecko_log=str(directory / "gecko.log"),
    )
    try:
        driver.start_session()
        driver.set_window_rect(width=width, height=1400)
        assert driver.execute_script("return innerWidth") == width
        yield Page(driver, directory)
    finally:
        driver.cleanup()


def advance_clock(stage, day, hour):
    stage.advance_clock(to_instant(datetime(2027, 1, day, hour, tzinfo=UTC)))


def test_a_failure_and_a_restatement_are_repaired(firefox, serve, stage):
    session = stage.session
    Path("load.dos").write_text('if (today() == 2027.01.06) throw "The vendor sent nothing"')
    Path("pnl.dos").write_text("dayOfMonth(today())")
    load = session.schedule("load", "load.dos", at="17:00")
    session.schedule("pnl", "pnl.dos", after="load")
    advance_clock(stage, 6, 18)
    load.rerun("2027-01-04")
    advance_clock(stage, 6, 19)
    firefox.driver.navigate(serve(session).url)
    firefox.expect_text("Needs attention", "sent nothing.*Blocks pnl.*1 stale result of pnl")
    firefox.expect_text("Pipeline", r"load\sError.*pnl\sBlocked")
    firefox.assert_no_overflow()

    Path("load.dos").write_text("today()")
    firefox.click("Re-run this day: load, 2027-01-06")
    firefox.expect_text("Preview", "1 run will start")
    firefox.assert_no_overflow()
    firefox.confirm_dialog("Re-run")
    firefox.expect_text("Value", "2027-01-06")
    firefox.driver.go_back()
    firefox.click("Re-run stale results")
    firefox.confirm_dialog("Re-run")
    firefox.expect_text("Value", "^4$")
    firefox.click("Provenance")
    firefox.expect_text("Provenance", "Runs read.*load.*Changed since")
    firefox.click("jobdsl")
    firefox.expect_text("Needs attention", "Nothing is late, blocked or stale")


def test_a_file_is_scheduled_edited_run_backfilled_and_deleted(firefox, serve, stage):
    Path("pnl.dos").write_text("factor = 1\ndayOfMonth(today()) * factor")
    firefox.driver.navigate(serve(stage.session).url)
    firefox.click("Schedule a notebook")
    firefox.fill("File", "pnl.dos" + Keys.ENTER)
    firefox.fill("At", "25:00")
    firefox.expect_text("Preview", "must be a time")
    firefox.fill("At", "25:00" + Keys.ESCAPE * 3)
    assert "Close discards your changes" in firefox.find("dialog").text
    assert stage.session.jobs("pnl") == []
    firefox.fill("At", "17:00")
    firefox.expect_text("Preview", "at 17:00")
    firefox.assert_no_overflow()
    firefox.confirm_dialog("Schedule")
    firefox.click("Edit")
    firefox.fill("At", "17:30")
    firefox.confirm_dialog("Save")
    firefox.expect_text("Job details", "at 17:30")

    firefox.click("Backfill")
    firefox.expect_text("Preview", "6 runs will start")
    firefox.confirm_dialog("Backfill")
    firefox.expect_text("Value", "^29$")
    firefox.click("pnl")
    firefox.click("Run now: pnl")
    firefox.fill("Parameters", "factor=10")
    firefox.confirm_dialog("Run")
    firefox.expect_text("Run details", r"Ad hoc\. Parameters: factor=10")
    firefox.click("pnl")
    firefox.click("Delete")
    firefox.confirm_dialog("Delete the job")
    firefox.expect_text("Jobs", "No jobs yet")


def test_a_table_is_paged_and_downloaded(firefox, server, session):
    Path("rows.dos").write_text("table(1001..1120 as id)")
    run = session.submit("rows.dos")
    firefox.driver.navigate(f"{server.url}#run={run.id}")
    firefox.click("Next")
    firefox.expect_text("Value", r"51\s+1,?051")
    firefox.assert_no_overflow()
    firefox.click("Download exact CSV")
    path = firefox.download_directory / f"rows-{run.record().date}.csv"
    assert firefox.wait_until(lambda: path.exists() and path.read_text()).split()[-1] == "1120"


def test_a_notebook_is_shown_in_a_frame_that_its_links_cannot_leave(firefox, server, session):
    cells = [new_markdown_cell("[The policy](policy.html)"), new_code_cell("6 * 7")]
    nbformat.write(new_notebook(cells=cells), "report.ipynb")
    run = session.submit("report.ipynb")
    run.wait()
    firefox.driver.navigate(f"{server.url}#run={run.id}")
    firefox.driver.switch_to_frame(firefox.wait_until(lambda: firefox.find("iframe")))
    firefox.wait_until(lambda: firefox.driver.find_element("link text", "The policy")).click()
    firefox.wait_until(lambda: re.search("policy.html.*42", firefox.find("body").text, re.DOTALL))
