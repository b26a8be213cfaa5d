"""The built-ins that manage users, the queue and schedules."""

import pytest
from support import wait_until

import jobdsl


def find_account(session, name):
    return next((candidate for candidate in session.accounts() if candidate.name == name), None)


def test_users_and_groups(session):
    session.run('createUser(`ann, "first phrase"); createGroup(`desk); addGroupMember(`ann, `desk)')
    session.run("grant(`ann, MANAGE_JOBS); revoke(`ann, MANAGE_JOBS); setMaxJobPriority(`ann, 5)")
    session.run('setMaxJobParallelism(`ann, 1); resetPwd(`ann, "second phrase")')
    ann = find_account(session, "ann")
    assert (ann.groups, ann.granted, ann.max_priority, ann.max_parallelism) == ({"desk"}, set(), 5, 1)
    session.run('login(`ann, "second phrase"); changePwd("second phrase", "third phrase")')
    with pytest.raises(jobdsl.Error):
        session.login("ann", "second phrase")
    session.run('login(`ann, "third phrase"); login(`admin, ""); deleteGroupMember(`ann, `desk)')
    assert find_account(session, "ann").groups == set()
    session.run("deleteGroup(`desk); deleteUser(`ann)")
    assert (find_account(session, "desk"), find_account(session, "ann")) == (None, None)


def test_the_queue_and_a_run_in_progress(session):
    session.run('def work() { for (i in 0:100000) sleep(10) }; suspendQueue(); id = submitJobEx(`work, "", 6, 1, work)')
    run = session.get_run("work")
    assert (run.status(), run.record().options.priority, run.record().options.parallelism) == ("Queued", 6, 1)
    assert session.run("getJobStat()")["queuedJobs"] == 1
    session.run("setJobPriority(id, 2); resumeQueue()")
    wait_until(lambda: run.status() == "Running")
    assert (run.record().options.priority, len(session.run("getConsoleJobs()"))) == (2, 1)
    session.run("pauseJob(id)")
    wait_until(lambda: run.status() == "Paused")
    session.run("resumeJob(id)")
    wait_until(lambda: run.status() == "Running")
    run.cancel()


def test_a_paused_schedule_has_no_slots_and_a_run_knows_its_own(stage, tmp_path):
    session = stage.session
    (tmp_path / "prices_1.csv").write_text("px")
    session.run("def look() { return (slotTime(), awaitedFiles()) }")
    session.run('scheduleJob(`look, "", look, 09:00m, 2027.01.01, 2099.01.01, `D, waitFor="prices_*.csv", topic="t")')
    session.run("pauseSchedule(`look)")
    stage.advance_clock(session.parse_instant("2027-01-05", ""))
    assert session.runs("look") == []
    session.run("resumeSchedule(`look)")
    stage.advance_clock(session.parse_instant("2027-01-06", ""))
    assert session.display("getJobReturn(latestRun(`look))") == f'(2027.01.05T09:00:00.000,["{tmp_path}/prices_1.csv"])'
    assert session.run("getNotifications()").status.tolist() == ["Finished"]
    assert len(session.run("getNotifications(true)")) == 0


def test_a_line_of_the_log_has_its_level(session):
    run = session.get_run(session.run('submitJob(`note, "", writeLogLevel, 2, "stale prices")'))
    run.result(60)
    assert "WARNING" in run.log() and "stale prices" in run.log()
