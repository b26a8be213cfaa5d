"""Writes docs/dashboard.png from a temporary home under a virtual clock: make screenshot"""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from datetime import UTC, datetime
from pathlib import Path

from playwright.sync_api import sync_playwright

from jobdsl.dashboard.server import DashboardServer
from jobdsl.home import Home
from jobdsl.simulation import Rehearsal
from jobdsl.triggers import to_instant

OUTPUT_PATH = Path(__file__).resolve().with_name("dashboard.png")
# By job name: the script and the options.
JOBS = {
    "prices": ('if (today() == 2027.01.12) throw "The vendor file has no rows"', {"at": "17:30", "on": "mon-fri"}),
    "pnl": ("dayOfMonth(today())", {"after": "prices"}),
    "report": ("today()", {"after": ["pnl", "prices@week"]}),
    "rates": ("today()", {"cron": "0 0 8-18/2 ? * MON-FRI"}),
}


def save_screenshot(url: str) -> None:
    """Save the overview at `url`, down to its timeline."""
    chromium = shutil.which("chromium") or sys.exit("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(timezone_id="UTC")
        page.goto(url)
        page.locator(".node").first.wait_for()
        box = page.get_by_role("region", name="Timeline").bounding_box()
        clip = {"x": 0, "y": 0, "width": page.viewport_size["width"], "height": box["y"] + box["height"] + 10}
        page.screenshot(path=OUTPUT_PATH, full_page=True, clip=clip)


def main() -> None:
    os.environ |= {"TZ": "UTC", "JOBDSL_BACKGROUND": "false"}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        rehearsal = Rehearsal(Home(Path(directory, "home")), to_instant(datetime(2027, 1, 4, tzinfo=UTC)))
        with rehearsal.session as session, DashboardServer(session) as server:
            for name, (source, options) in JOBS.items():
                Path(f"{name}.dos").write_text(source)
                session.schedule(name, f"{name}.dos", **options)
            rehearsal.advance_clock(to_instant(datetime(2027, 1, 13, 7, 30, tzinfo=UTC)))
            session.job("pnl").rerun("2027-01-08")
            rehearsal.advance_clock(to_instant(datetime(2027, 1, 13, 7, 35, tzinfo=UTC)))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            save_screenshot(server.url)
            server.shutdown()


if __name__ == "__main__":
    main()
