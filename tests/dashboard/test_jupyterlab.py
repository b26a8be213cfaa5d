"""The widget, the cards and the page, in a real JupyterLab with a real kernel."""

import contextlib
import json
import os
import re
import secrets
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from browsing import assert_no_overflow, confirm_dialog, download_file, get_button, get_field, get_region, get_run_badge
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect
from support import wait_until

from jobdsl.api.session import Session
from jobdsl.dashboard.widget import JobsWidget
from jobdsl.home import Home
from jobdsl.host.client import Client

CELLS = [
    "%load_ext jobdsl",
    "%jobs",
    # A run lasts until it is cancelled, so that the slots until then are skipped.
    '%%scheduleJob ticker --cron "* * * ? * *"\nprint("tick " + string(6 * 7))\nsleep(3600000)',
    "%job report",
    "import os, time\nprint('busy')\nwhile not os.path.exists('free'): time.sleep(0.05)",
]
REPORT = ["import pandas as pd\nprices = pd.read_csv('prices.csv')", "prices.plot();", "prices"]


@pytest.fixture
def lab(home, tmp_path, monkeypatch):
    """Start JupyterLab, and yield the URL of a notebook that contains `CELLS`."""
    monkeypatch.setenv("JOBDSL_BACKGROUND", "true")
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    settings = tmp_path / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(new_notebook(cells=[*map(new_code_cell, CELLS)], metadata=kernel), tmp_path / "desk.ipynb")
    token = secrets.token_hex()
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--ServerApp.jpserver_extensions=jobdsl.jupyter=True",
        # As on a hub.
        "--ServerApp.base_url=/user/quant/",
    ]
    process = psutil.Popen([sys.executable, "-m", "jupyterlab", *options], env=os.environ | {"JUPYTER_TOKEN": token})
    try:
        server_file = tmp_path / f"JUPYTER_RUNTIME_DIR/jpserver-{process.pid}.json"
        text = wait_until(
            lambda: server_file.exists() and server_file.read_text().endswith("}") and server_file.read_text()
        )
        yield f"{json.loads(text)['url']}lab/tree/desk.ipynb?token={token}"
    finally:
        processes = [process, *process.children(recursive=True)]
        for child in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def execute_command(page, name, **arguments):
    page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])


def wait_for_kernel(page):
    page.wait_for_function(
        """() => {
            const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
            return kernel?.connectionStatus === "connected" && kernel.status === "idle";
        }"""
    )


def run_cell(page, index):
    cell = page.locator(".jp-CodeCell").nth(index)
    cell.locator(".cm-content").press("Control+Enter")
    return cell


@pytest.mark.slow
def test_a_schedule_is_watched_cancelled_and_outlives_the_kernel(lab, page, home):
    page.goto(lab)
    wait_for_kernel(page)
    run_cell(page, 0)
    output = run_cell(page, 1).locator(".jp-OutputArea")
    dashboard = page.locator(".jobdsl-dashboard")
    expect(dashboard).to_contain_text("No jobs yet")
    expect(output.get_by_text("Latest runs")).to_be_hidden()

    expect(run_cell(page, 2).locator(".jp-OutputArea")).to_contain_text("ticker")
    history, details = (dashboard.get_by_role("region", name=name, exact=True) for name in ("Runs", "Run details"))
    history.get_by_label("State").select_option(label="Running")
    expect(history.locator(".badge")).to_have_text(["Running"])
    # JupyterLab would otherwise take Enter as "edit the cell".
    history.get_by_role("button", name="ticker").press("Enter")
    expect(details.get_by_role("region", name="Log")).to_contain_text("tick 42")
    details.get_by_role("button", name="Cancel").click()
    confirm_dialog(dashboard, "Cancel the run")
    expect(get_run_badge(dashboard)).to_have_text("Aborted")
    get_button(dashboard, "Back").click()

    execute_command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(history).to_have_css("background-color", "rgb(25, 28, 34)")
    run_cell(page, 1)
    expect(output.locator(".jp-RenderedHTML")).to_contain_text("ticker")

    # This client never hosts, so it cannot be what starts the next run.
    with Session(Home(home), Client(Home(home))) as observer:
        (surviving_run,) = wait_until(lambda: observer.runs(states=["Running"]))
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        wait_until(lambda: observer.status().role == "background")
        observer.get_run(surviving_run.id, latest=False).cancel()
        wait_until(lambda: [run for run in observer.runs(states=["Running"]) if run.number > surviving_run.number])
    expect(dashboard.get_by_role("alert")).to_contain_text("run the cell again")

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    expect(output.get_by_role("cell", name="ticker", exact=True).first).to_be_visible()
    wait_for_kernel(page)
    run_cell(page, 0)
    run_cell(page, 1)
    expect(dashboard.get_by_role("status")).to_have_text("Scheduler running")
    expect(dashboard.get_by_role("region", name="Jobs")).to_contain_text(re.compile("ticker.*Running"))


@pytest.mark.slow
def test_a_notebook_is_scheduled_resolved_and_read_without_a_terminal(lab, open_page):
    nbformat.write(new_notebook(cells=[*map(new_code_cell, REPORT)]), "report.ipynb")
    url = lab.partition("lab/tree")[0] + "jobdsl/"
    anonymous_page = open_page()
    anonymous_page.goto(url)
    assert "/login" in anonymous_page.url
    assert anonymous_page.request.post(f"{url}api", data=[{"type": "Health"}]).status == 403
    assert (
        anonymous_page.request.get(f"{url}frame")
        .headers["content-security-policy"]
        .startswith("sandbox allow-scripts;")
    )

    page = open_page()
    page.goto(lab)
    wait_for_kernel(page)
    # The login cookie alone is not sufficient, since a cross-site request could carry it.
    assert page.request.post(f"{url}api", data=[{"type": "Health"}]).status == 403
    run_cell(page, 0)
    run_cell(page, 1)
    widget = page.locator(".jobdsl-dashboard")
    get_button(widget, "Schedule a notebook").click()
    get_field(widget, "File").clear()
    get_field(widget, "File").press_sequentially("report.ipynb")
    get_field(widget, "At").press_sequentially("17:30")
    expect(get_region(widget, "Preview")).to_contain_text("at 17:30 every day")
    confirm_dialog(widget, "Schedule")
    get_button(widget, "Run now: report").click()
    confirm_dialog(widget, "Run")
    expect(get_run_badge(widget)).to_have_text("Error")
    expect(widget.frame_locator("iframe").locator(".output_error")).to_contain_text("FileNotFoundError")

    card = run_cell(page, 3)
    expect(card).to_contain_text(re.compile(r"pd\.read_csv\('prices\.csv'\).*FileNotFoundError"))
    expect(run_cell(page, 4).locator(".jp-OutputArea")).to_contain_text("busy")
    with page.expect_popup() as opened:
        card.get_by_role("link", name="Open in the dashboard").click()
    tab = opened.value
    tab.set_viewport_size({"width": 400, "height": 800})
    Path("prices.csv").write_text("px\n1.5\n123456789.55\n")
    tab.get_by_role("button", name="Re-run this day").click()
    confirm_dialog(tab, "Re-run")
    expect(get_run_badge(tab)).to_have_text("Finished")
    expect(tab.frame_locator("iframe").locator("img")).to_be_visible()
    assert_no_overflow(tab)
    get_button(tab, "Value").click()
    assert Path(download_file(tab, "Download exact CSV").path()).read_text().split() == [
        "px",
        "1.5",
        "123456789.55",
    ]
    tab.close()

    Path("free").touch()
    wait_for_kernel(page)
    expect(run_cell(page, 3).frame_locator("iframe").locator("img")).to_be_visible()
    get_button(widget, "jobdsl").click()
    get_region(widget, "Runs").locator("tbody button").first.click()
    get_button(widget, "Value").click()
    assert download_file(page, "Download Parquet", widget).suggested_filename.endswith(".parquet")


@pytest.mark.slow
def test_a_renamed_notebook_schedules_itself_and_its_link_survives_the_login(lab, open_page, home):
    cells = ["%load_ext jobdsl", "%scheduleNotebook --at 17:30", "%runJob renamed", "%job renamed", "%jobs"]
    notebook = nbformat.read("desk.ipynb", 4)
    notebook.cells = [*map(new_code_cell, cells)]
    nbformat.write(notebook, "desk.ipynb")
    page = open_page()
    page.goto(lab)
    wait_for_kernel(page)
    page.evaluate("jupyterapp.shell.currentWidget.context.rename('renamed.ipynb')")
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.path === 'renamed.ipynb'")
    run_cell(page, 0)
    expect(run_cell(page, 1)).to_contain_text(re.compile(f"Directory{Path.cwd()}.*save renamed.ipynb"))
    link = run_cell(page, 2).get_by_role("link", name="Open in the dashboard").evaluate("(link) => link.href")
    with Session(Home(home), Client(Home(home))) as observer:
        run = observer.get_run("renamed")
        assert (run.result(120), len(observer.runs())) == (None, 1)
        assert "not kept" not in run.log()
    expect(run_cell(page, 3).locator("iframe")).to_be_visible()

    widget = run_cell(page, 4).locator(".jobdsl-dashboard")
    get_button(widget, "Schedule a notebook").click()
    expect(get_field(widget, "File")).to_have_value(str(Path("renamed.ipynb").absolute()))
    get_button(widget, "Close").click()

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    notebook = nbformat.read("renamed.ipynb", 4)
    notebook.cells = [notebook.cells[3]]
    nbformat.write(notebook, "untrusted.ipynb")
    execute_command(page, "docmanager:open", path="untrusted.ipynb")
    expect(page.get_by_text("because the notebook is not trusted").locator("visible=true")).to_have_count(1)

    anonymous_page = open_page()
    anonymous_page.goto(link)
    anonymous_page.locator("#password_input").fill(lab.partition("token=")[2])
    anonymous_page.keyboard.press("Enter")
    expect(get_region(anonymous_page, "Run details").locator("h2")).to_contain_text(run.id)


def test_the_saved_tables_keep_markup_as_text(session, monkeypatch):
    outputs = []
    monkeypatch.setattr("jobdsl.dashboard.widget.display", lambda bundle, raw: outputs.append(bundle))
    session.schedule("<script>alert(1)</script>", abs, 1, at="17:23")
    JobsWidget(session)._ipython_display_()
    assert "<script>alert(1)</script>" in outputs[1]["text/plain"]
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in outputs[1]["text/html"]
    assert "17:23" in outputs[1]["text/html"]
