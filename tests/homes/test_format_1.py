"""A home that release 0.1.0 made under Python 3.12 opens with all its data."""

import datetime

import pytest
from homes.checks import assert_data_is_readable, run_job

import jobdsl
from jobdsl.home import Home
from jobdsl.scheduling.clock import to_instant_in_zone
from jobdsl.simulation import Rehearsal

RELEASE_COMMIT = "5838a4c"


@pytest.mark.slow
def test_a_home_of_format_1_opens(home, build_home, install_release):
    build_home("build_format_1.py", install_release(RELEASE_COMMIT, "TEST_PYTHON_312"))
    simulation = Rehearsal(Home(home), to_instant_in_zone(datetime.date(2027, 1, 7), "UTC"))
    with simulation.session as session:
        assert {view.job.name for view in session.jobs() if not view.job.is_dormant} == {
            *("load", "scale", "later", "cron", "close", "function", "cell"),
            *("definitions", "callback", "inputs"),
        }
        assert "ZeroDivisionError" in session.get_run("failed").record().error
        assert b"42" in session.get_run("report").read_file(".ipynb")
        assert "success true" in session.get_run("load", "2027-01-05").log()
        assert session.job("load").backfill("2026-12-31", "2027-01-06", dry_run=True).slots == []
        assert {notification.event for notification in session.notifications()} == {"Finished", "Error", "Backfill"}
        assert "purge" in [action.action for action in session.actions()]
        assert session.run("shifted(latest.rows())") == 2

        session.login("desk", "a long phrase")
        session.resume_queue()
        simulation.advance_clock(session.parse_instant("2027-01-08", ""))
        assert [session.get_run(name).result() for name in ("queued", "scale")] == [5, 6]
        assert session.get_run("load").result()["px"].tolist() == [3.0]
        assert session.job("load").get_payload() == {"watermark": datetime.date(2027, 1, 7)}
        assert session.run('exec dayOfMonth(date) from loadTable("dfs://market", `bars)').tolist() == [31, 4, 5, 7]
        assert [session.get_run(name).result() for name in ("function", "large")] == ["function 42", 2**21]
        assert run_job(session, "cell") == 21
        assert_data_is_readable(session)

        # Release 0.1.0 stored no source for a lambda or a method.
        function = session.get_run("lambda").result()
        for call in (
            lambda: function(1),
            session.get_run("instance").result().get_size,
            lambda: run_job(session, "callback"),
            lambda: run_job(session, "definitions"),
        ):
            with pytest.raises(jobdsl.Error, match="under the Python that stored it"):
                call()
