"""Growth of the store and the host's memory over a month of frequent runs on a virtual clock, with clean-up on."""

import tempfile
from datetime import date, timedelta
from pathlib import Path

import psutil
from timing import print_table

from jobdsl.home import Home
from jobdsl.scheduling.clock import to_instant_in_zone
from jobdsl.simulation import Rehearsal

START = date(2027, 1, 1)
JOB_COUNT = 5
RETENTION_DAYS = 5


def main(home: Home) -> None:
    rehearsal = Rehearsal(home, to_instant_in_zone(START, "UTC"))
    rows = []
    with rehearsal.session as session:
        for number in range(JOB_COUNT):
            session.schedule(f"job {number}.", abs, -number, cron="*/5 * * * *")
        clean_up = "org.moqui.impl.ServiceServices.clean#ServiceJobRun"
        session.schedule("clean", clean_up, at="02:00", parameters={"daysToKeep": RETENTION_DAYS})
        for day in range(5, 31, 5):
            rehearsal.advance_clock(to_instant_in_zone(START + timedelta(days=day), "UTC"))
            store = sum(path.stat().st_size for path in home.path.glob("jobs.duckdb*"))
            memory = psutil.Process().memory_info().rss
            files = len(list(home.run_files.iterdir()))
            rows.append((str(day), f"{store / 2**20:.1f} MB", f"{files:,}", f"{memory / 2**20:.0f} MB"))
    title = f"{JOB_COUNT * 288:,} runs a day, kept for {RETENTION_DAYS} days"
    print_table(title, ["Day", "Store", "Log and value files", "Host's memory"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Home(Path(temporary)))
