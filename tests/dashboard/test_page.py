"""The page of `jobdsl ui`, in a real browser."""

import functools
import signal
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from browsing import confirm_dialog, get_button, get_region, get_run_badge
from playwright.sync_api import expect
from support import wait_until

from jobdsl.api.session import Session
from jobdsl.dashboard import api
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.scheduling.requests import Stop

pytestmark = pytest.mark.slow


def make_body():
    def body(gate=None):
        import time
        from pathlib import Path

        print("\x1b[1;32mwaiting\x1b[0m at the gate")
        while gate and not Path(gate).exists():
            time.sleep(0.01)
        print("through the gate")
        return 42

    return body


def test_a_run_is_started_followed_paused_and_read(page, server, session, tmp_path):
    session.schedule("eod", make_body(), str(tmp_path / "gate"), at="17:23", start="2099-01-01")
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Scheduler running")
    expect(get_region(page, "Jobs")).to_contain_text("1 Jan 2099 17:23")

    get_button(page, "Run now: eod").click()
    confirm_dialog(page, "Run")
    expect(get_region(page, "Log")).to_contain_text(" waiting at the gate")
    get_button(page, "Pause").click()
    expect(get_run_badge(page)).to_have_text("Paused")
    get_button(page, "Back").click()
    expect(get_region(page, "Jobs").locator(".badge")).to_have_text("Paused")
    get_region(page, "Timeline").get_by_title(f"{session.get_run('eod').id}: Paused").click()
    get_button(page, "Resume").click()
    expect(get_run_badge(page)).to_have_text("Running")

    (tmp_path / "gate").touch()
    expect(get_region(page, "Value")).to_have_text("42")
    get_button(page, "Log").click()
    expect(get_region(page, "Log")).to_contain_text("through the gate")


def test_a_double_click_acts_once(page, server, session, tmp_path):
    session.schedule("eod", make_body(), str(tmp_path / "gate"), at="17:23", start="2099-01-01")
    page.goto(server.url)

    def click_twice(target, between):
        """Double-click slowly, calling `between` so that the page handles the first click before the second."""
        target.hover()
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            between()

    resume = get_button(page, "Resume schedule: eod")
    click_twice(get_button(page, "Pause schedule: eod"), lambda: expect(resume).to_have_attribute("aria-busy", "false"))
    get_button(page, "Run now: eod").click()
    expect(get_button(page, "Run")).to_have_attribute("aria-disabled", "false")
    get_button(page, "Run").dblclick()
    expect(get_run_badge(page)).to_have_text("Running")
    get_button(page, "Cancel").dblclick()
    expect(get_button(page, "Cancel the run")).to_be_visible()
    assert [run.state for run in session.runs()] == ["Running"] and session.job("eod").view.job.paused


def test_an_action_is_pending_until_its_response_arrives(page, server, session, monkeypatch):
    release = threading.Event()
    wait_results = []
    handle_batch = server.backend.handle_batch

    def handle_batch_slowly(messages):
        if messages[0]["type"] == "SuspendQueue":
            wait_results.append(release.wait(60))
        return handle_batch(messages)

    monkeypatch.setattr(server.backend, "handle_batch", handle_batch_slowly)
    page.goto(server.url)
    for _ in range(3):
        get_button(page, "Suspend queue").click(force=True)
    expect(get_button(page, "Suspend queue")).to_have_attribute("aria-busy", "true")
    release.set()
    expect(get_button(page, "Resume queue")).to_be_visible()
    assert wait_results == [True]


def test_the_queue_is_managed_by_keyboard(page, server, session):
    page.goto(server.url)
    get_button(page, "Suspend queue").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Suspended")
    run = session.submit(make_body(), name="report")

    get_button(get_region(page, "Runs"), run.id).press("Enter")
    expect(get_run_badge(page)).to_have_text("Queued")
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(get_region(page, "Run details").locator("dl")).to_contain_text("Priority5")
    for key in ("Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(get_button(page, "Cancel the run")).to_be_focused()
    assert run.status() == "Queued"
    page.keyboard.press("Enter")
    expect(get_run_badge(page)).to_have_text("Cancelled")
    page.keyboard.press("Escape")
    expect(get_button(get_region(page, "Runs"), run.id)).to_be_focused()

    get_button(page, "Resume queue").press("Space")
    expect(page.get_by_role("status")).to_have_text("Scheduler running")


def test_the_history_is_paged_and_filtered_and_the_address_holds_the_view(page, server, session):
    session.schedule("Inverse", lambda: 1 / 0).run()
    failed_id = session.get_run("Inverse").wait().id
    runs = session.map(abs, range(14), name="sweep")
    assert [run.result() for run in runs] == list(range(14))
    page.goto(server.url)
    history = get_region(page, "Runs")
    ids = history.locator("tbody td:first-child")
    newest_first = [run.id for run in reversed(runs)]

    expect(ids).to_have_text(newest_first[:10])
    get_button(history, "Next").click()
    expect(ids).to_have_text([*newest_first[10:], failed_id])
    history.get_by_label("Find a run").press_sequentially(runs[12].id.upper())
    expect(ids).to_have_text([runs[12].id])
    history.get_by_label("Find a run").clear()
    history.get_by_label("Run date").press_sequentially("01012001")
    expect(history).to_contain_text("No run matches.")
    history.get_by_label("Run date").press("Backspace")
    expect(ids).to_have_count(10)

    history.get_by_label("State").select_option("Error")
    get_button(history, failed_id).click()
    page.reload()
    expect(get_region(page, "Run details").locator(".banner")).to_contain_text("ZeroDivisionError")
    page.go_back()
    expect(ids).to_have_text([failed_id])

    get_button(page, "Notifications 1").click()
    get_button(page, "Mark all read").click()
    expect(get_button(page, "Notifications")).to_be_visible()
    assert session.status().unread == 0


def test_markup_stays_text(page, server, session):
    markup = "<script>document.title='x'</script><img src=x>"

    def echo():
        print(markup)
        return markup

    session.schedule(markup, echo, topic=markup, description=markup)
    page.goto(server.url)
    get_button(page, f"Run now: {markup}").click()
    confirm_dialog(page, "Run")
    expect(get_region(page, "Value")).to_have_text(markup)
    get_button(page, "Log").click()
    expect(get_region(page, "Log")).to_contain_text(markup)
    get_button(page, "Back").click()
    get_button(page, "Notifications 1").click()
    for name in ("Notifications", "Jobs", "Timeline", "Runs"):
        expect(get_region(page, name)).to_contain_text(markup)
    assert page.locator("main script, main img").count() == 0


def test_failures_are_reported_in_either_theme(page, server, session, home):
    session.schedule("eod", make_body(), at="17:23", start="2099-01-01")
    session.create_user("quant", "secret")
    session.suspend_queue()
    session.submit(abs, 1)
    page.goto(server.url)
    expect(get_button(page, "1 queued")).to_be_visible()

    with Session(Home(home), Client(Home(home))) as other_session:
        other_session.change_password("", "changed")
        other_session.request(Stop())
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(page.get_by_text("The queue is suspended")).to_be_visible()
    page.get_by_label("User").fill("quant")
    page.get_by_label("Password").fill("wrong")
    get_button(page, "Log in").click()
    expect(page.get_by_role("alert")).to_contain_text("password is wrong")
    page.get_by_label("Password").fill("secret")
    get_button(page, "Log in").click()
    expect(get_button(page, "0 queued")).to_be_visible()
    expect(get_button(page, "Resume queue")).to_have_count(0)
    get_button(page, "Start the scheduler").click()
    expect(page.get_by_role("status")).to_have_text("Suspended")

    expect(get_region(page, "Jobs")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(get_region(page, "Jobs")).to_have_css("background-color", "rgb(25, 28, 34)")

    page.route("**/api", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Not connected")
    page.unroute("**/api")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_suspended_scheduler_is_named_as_the_cause(page, serve, home, monkeypatch):
    host = psutil.Popen([sys.executable, "-m", "jobdsl", "serve", "--home", str(home)])
    try:
        with Session(Home(home), Client(Home(home))) as session:
            wait_until(lambda: home.exists() and session.status().scheduling)
            page.goto(serve(session).url)
            expect(page.get_by_role("status")).to_have_text("Scheduler running")
            monkeypatch.setattr(api, "HOST_TIMEOUT_SECONDS", 0.5)
            host.send_signal(signal.SIGSTOP)
            expect(page.get_by_role("status")).to_have_text("Not answering")
            get_button(page, "Suspend queue").click()
            expect(get_button(page, "Dismiss")).to_be_visible()
            host.send_signal(signal.SIGCONT)
            expect(page.get_by_role("status")).to_have_text("Scheduler running")
            assert not session.status().suspended
            page.close()
    finally:
        host.kill()
        host.wait()


def test_another_site_cannot_drive_the_server(page, server, session, tmp_path):
    (tmp_path / "index.html").write_text("<title>Elsewhere</title>")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    post = """([url, token]) => fetch(url, {
        method: "POST", mode: "no-cors", headers: {Authorization: `Bearer ${token}`}, body: '[{"type": "SuspendQueue"}]'
    }).catch(() => {})"""
    arguments = [f"http://127.0.0.1:{server.server_port}/api", server.token]
    page.goto(server.url)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_server:
        threading.Thread(target=other_server.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_server.server_port}/")
        other_server.shutdown()
    with page.expect_response("**/api") as response:
        page.evaluate(post, arguments)
    assert response.value.status == 403
    assert not session.status().suspended
