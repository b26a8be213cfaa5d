"""A home that release 0.2.0 made under Python 3.11 opens with all its data."""

import datetime

import pytest
from homes.checks import assert_data_is_readable, assert_functions_are_callable

from jobdsl.home import Home
from jobdsl.scheduling.clock import to_instant_in_zone
from jobdsl.simulation import Rehearsal

RELEASE_COMMIT = "bee1605"


def list_states(session, name):
    return [(run.date.day, run.state.value) for run in session.runs(name)]


@pytest.mark.slow
def test_a_home_of_format_2_opens(home, build_home, install_release):
    build_home("build_format_2.py", install_release(RELEASE_COMMIT, "TEST_PYTHON_311"))
    simulation = Rehearsal(Home(home), to_instant_in_zone(datetime.datetime(2027, 1, 8, 2), "UTC"))
    with simulation.session as session:
        assert_data_is_readable(session)
        assert_functions_are_callable(session)
        for name in ("unreliable", "report"):
            assert list_states(session, name) == [(4, "Finished"), (5, "Error"), (6, "Finished"), (7, "Missed")]
        for name in ("load", "morning"):
            assert list_states(session, name) == [(4, "Finished"), (5, "Finished"), (6, "Finished"), (7, "Missed")]
        finished_runs = session.runs("scale", states="Finished")
        assert [session.get_run(run.id, latest=False).result() for run in finished_runs] == [2, 2, 2, 10]
        # The purged run of January 3 still counts as done.
        assert session.job("load").backfill("2027-01-03", "2027-01-06", dry_run=True).slots == []
        assert session.run("latest.rows()") == 1

        simulation.advance_clock(session.parse_instant("2027-01-09", ""))
        assert [session.get_run(name, "2027-01-08").result() for name in ("scale", "morning", "report")] == [2, 2, 2]
        assert session.run('exec dayOfMonth(date) from loadTable("dfs://market", `bars)').tolist() == [3, 4, 5, 6, 8]
