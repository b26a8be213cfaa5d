"""Builds a sample home of format 2. It runs under release 0.2.0, and uses that release's modules.

Usage: python build_format_2.py HOME
"""

import datetime
import sys
from pathlib import Path

from jobdsl.api.rehearsal import Rehearsal
from values import VALUES

import jobdsl
from jobdsl.home import Home
from jobdsl.scheduling.clock import instant_in

SCRIPT = """
db = database("dfs://market", VALUE, 2027.01.01..2027.01.31)
db.createPartitionedTable(table(1:0, `date`sym`px, [DATE, SYMBOL, DOUBLE]), `bars, `date)
share table([`a] as sym) as latest

def load(px) {
    loadTable("dfs://market", `bars).append!(table(today() as date, `000001 as sym, px as px))
    return px
}
scheduleJob(`load, "Load", load{1.5}, 23:00m, 2027.01.01, 2099.01.01, 'D')
"""


def scale(factor=1):
    return factor * 2


def fail_on_tuesday(run_date):
    return 1 / (run_date.weekday() - 1)


def open_simulation(path, day, hour=0):
    return Rehearsal(Home(path), instant_in(datetime.datetime(2027, 1, day, hour), "UTC"))


def build_home(path):
    """Run from January 3 to 6, purge the runs that ended on January 3, and leave January 7 missed."""
    simulation = open_simulation(path, 3)
    with simulation.session as session:
        session.run(SCRIPT)
        session.schedule("scale", scale, after="load")
        session.schedule("morning", scale, at="06:00", after="load")
        session.schedule("unreliable", fail_on_tuesday, at="12:00")
        session.schedule("report", scale, after="unreliable")
        simulation.advance(session.instant("2027-01-04", ""))
        session.purge("2027-01-04")
        simulation.advance(session.instant("2027-01-07", ""))
        session.get_run(session.job("scale").parameters({"factor": 5}).run("2027-01-06"), latest=False).wait(120)
        for name, value in VALUES.items():
            session.submit(next, iter([value]), name=name)
        globals()["store_definitions"](session)
        simulation.advance(session.instant("2027-01-07", ""))
    simulation = open_simulation(path, 8, hour=2)
    with simulation.session as session:
        simulation.advance(session.instant("2027-01-08T02:00", ""))


if __name__ == "__main__":
    assert jobdsl.__version__ == "0.2.0"
    definitions = Path(__file__).with_name("definitions.py")
    exec(compile(definitions.read_text(), definitions, "exec"))
    build_home(Path(sys.argv[1]))
