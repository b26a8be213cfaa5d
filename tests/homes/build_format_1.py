"""Builds a small home that uses every stored feature. It runs under release 0.1.0, and uses that release's modules.

Usage: python build_format_1.py HOME
"""

import datetime
import sys
from pathlib import Path

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from jobdsl.rehearsal import Rehearsal
from values import VALUES

import jobdsl
from jobdsl import current_job
from jobdsl.home import Home
from jobdsl.scheduling.clock import instant_in

SCRIPT = """
use rates
def shifted(x): x + 1
addFunctionView(shifted)
addMarketHoliday("XNYS", [2027.01.06])
httpClient::emailSmtpConfig("example.com", "localhost", 2525)

db = database("dfs://market", VALUE, 2027.01.01..2027.01.31)
db.createPartitionedTable(table(1:0, `date`sym`at`px, [DATE, SYMBOL, NANOTIME, DOUBLE]), `bars, `date)
share table([`a] as sym) as latest

def load(px) {
    loadTable("dfs://market", `bars).append!(table(today() as date, `000001 as sym, 09:30:00.000000001 as at, px as px))
    job = currentJob()
    job.setPayload(dict([`watermark], [today()]))
    job.commit()
    return table([rates::twice(px)] as px)
}
def logOutcome(id, description, success, result) { print "success " + success }
def scale(factor = 1): factor * 2

scheduleJob(`load, "Load", load{1.5}, 17:00m, 2027.01.01, 2099.01.01, 'W', 1..5, logOutcome, calendar=`XNYS, retries=1)
serviceJob(`scale, scale, , dict([`factor], [3]), "risk", `desk, after=`load)
createJob(`later, now, 2099.01.01, dict([`n], [1]))
createUser(`desk, "a long phrase")
createGroup(`operators, `desk)
grant(`operators, MANAGE_JOBS)
"""
CELLS = [
    "%load_ext jobdsl",
    "rate = 3\ndef scaled(x): return rate * x",
    "%%scheduleJob cell --python --paused --at 03:00\nscaled(7)",
]
FLOOR = 40


def format_name(extra):
    return f"{current_job().get_name()} {FLOOR + extra}"


def open_simulation(path, day):
    return Rehearsal(Home(path), instant_in(datetime.date(2027, 1, day), "UTC"))


def build_home(path):
    (path / "modules").mkdir(parents=True)
    (path / "modules/rates.dos").write_text("module rates\ndef twice(x): 2 * x")
    (path / "jobdsl.toml").write_text("workers = 2")
    (path / "env").write_text("TOKEN=abc")
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("6 * 7")]), path / "report.ipynb")
    simulation = open_simulation(path, 4)
    with simulation.session as session:
        session.run(SCRIPT)
        session.schedule("cron", abs, -1, cron="0 0 12 ? * MON-FRI", timezone="Asia/Tokyo", paused=True)
        session.schedule("function", format_name, 2, at="02:00", start="2027-01-07")
        session.schedule("close", "rates.twice", 4, at="close+15m", on="last-trading-day", calendar="XNYS")
        simulation.advance(session.instant("2027-01-05", ""))
        session.purge("2027-01-05")
        for name, value in VALUES.items():
            session.submit(next, iter([value]), name=name)
        globals()["store_definitions"](session)
        session.submit(divmod, 1, 0, name="failed")
        session.submit(len, "x" * 2**21, name="large")
        session.submit(path / "report.ipynb")
        simulation.advance(session.instant("2027-01-07", ""))
        session.job("load").backfill("2026-12-31", "2027-01-05")
        simulation.advance(session.instant("2027-01-07", ""))
        session.suspend_queue()
        session.submit(abs, -5, name="queued")
        # The magics connect to this session's host, so no slot is missed by the real clock.
        for cell in CELLS:
            InteractiveShell.instance().run_cell(cell).raise_error()


if __name__ == "__main__":
    assert jobdsl.__version__ == "0.1.0"
    definitions = Path(__file__).with_name("definitions.py")
    exec(compile(definitions.read_text(), definitions, "exec"))
    build_home(Path(sys.argv[1]))
