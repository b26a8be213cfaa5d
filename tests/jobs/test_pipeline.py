"""load, factors and report on the NYSE calendar, across Thanksgiving and a day with no file."""

from datetime import date

from jobdsl.home import Home
from jobdsl.scheduling.clock import to_instant_in_zone
from jobdsl.simulation import rehearse

PIPELINE = """
db = database("dfs://market", VALUE, 2025.11.01..2025.11.30)
for (name in `prices`factors) db.createPartitionedTable(table(1:0, `date`px, [DATE, DOUBLE]), name, `date)

def load() {
    day = loadText("vendor " + format(today(), "yyyy-MM-dd") + ".csv")
    loadTable("dfs://market", `prices).append!(select today() as date, px from day)
}
def factors() {
    mean = select avg(px) as px from loadTable("dfs://market", `prices) where date = today() group by date
    loadTable("dfs://market", `factors).append!(mean)
}
def report(): exec count(*) from loadTable("dfs://market", `factors)

scheduleJob(`load, "", load, 17:00m, 2025.01.01, 2025.12.31, 'D', calendar=`XNYS, timezone="America/New_York")
serviceJob(`factors, factors, after=`load, timezone="America/New_York")
serviceJob(`report, report, after=`factors, topic=`eod, timezone="America/New_York")
"""


def test_a_failing_day_blocks_notifies_and_is_backfilled(home, tmp_path):
    def write_vendor_file(day):
        (tmp_path / f"vendor 2025-11-{day}.csv").write_text(f"px\n{day}.0\n{day + 1}.0\n")

    def get_outcomes(name):
        return [(run.date.day, run.state.value) for run in session.runs(name)]

    for day in (24, 26, 28):
        write_vendor_file(day)
    with rehearse(Home(home), to_instant_in_zone(date(2025, 11, 24), "America/New_York")) as stage:
        session = stage.session
        session.run(PIPELINE)
        stage.advance_clock(session.parse_instant("2025-11-26T12:00", ""))
        assert "load" in session.get_run("factors").record().held_by
        stage.advance_clock(session.parse_instant("2025-11-30", ""))
        for name in ("load", "factors", "report"):
            assert get_outcomes(name) == [(24, "Finished"), (25, "Error"), (26, "Finished"), (28, "Finished")]
        assert {notification.name for notification in session.notifications() if notification.event == "Error"} == {
            "load",
            "factors",
            "report",
        }

        write_vendor_file(25)
        planned = session.run("backfillJob(`load, 2025.11.24, 2025.11.28, true)")
        assert planned.jobName.tolist() == ["load", "factors", "report"]
        stage.advance_clock(session.parse_instant("2025-11-30T01:00", ""))
        assert [notification.event for notification in session.notifications(unread=True)] == ["Backfill"]
        assert len(session.run("backfillJob(`load, 2025.11.24, 2025.11.28, true)")) == 0
        factors = session.table("dfs://market", "factors").read()
        assert (factors["px"].tolist(), session.get_run("report", "2025-11-25").result()) == (
            [24.5, 25.5, 26.5, 28.5],
            4,
        )
