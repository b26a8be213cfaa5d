"""The job built-ins."""

import re

import pytest
from support import run_jobdsl

import jobdsl

SCHEDULES = """
def f():1+2;
scheduleJob(jobId=`daily, jobDesc="Daily Job 1", jobFunc=f, scheduleTime=17:23m, startDate=2018.01.01,
    endDate=2018.12.31, frequency='D');
scheduleJob(`weekly, "On Tuesdays", f, 17:30m, 2018.01.01, 2018.12.31, 'W', 2)
scheduleJob(`monthly, "On the first", run{"month.dos"}, 17:23m, 2018.01.01, 2018.12.31, 'M', 1)
scheduleJob(`Trading, "Four a day", run{"month.dos"}, [09:25m, 12:00m, 02:00m, 15:50m], 2018.01.01, 2018.12.31, 'D')
"""


def advance_to(stage, time):
    stage.advance_clock(stage.session.parse_instant(time, ""))


def test_a_rehearsal_gives_the_ids_the_log_and_the_value(home, tmp_path):
    (tmp_path / "jobs.dos").write_text(SCHEDULES)
    (tmp_path / "month.dos").write_text("print today()")
    then = "print getJobMessage(`daily); print getJobReturn(`daily); print getJobMessage(`monthly)\n"
    then += "for (name in `Trading`weekly`monthly) print exec jobId from getJobRuns(name)"
    process = run_jobdsl(
        "rehearse", "jobs.dos", "--from", "2018-01-01T00:00", "--until", "2018-01-02T23:59", "--then", then
    )
    assert re.sub(r":\d\d\.\d{6}", "", process.stdout).splitlines() == [
        "2018-01-01 17:23 Start the job [daily]: Daily Job 1",
        "2018-01-01 17:23 The job is done.",
        "3",
        "2018-01-01 17:23 Start the job [monthly]: On the first",
        "2018-01-01 17:23 2018.01.01",
        "2018-01-01 17:23 The job is done.",
        '["Trading","Trading20180101000",' + ",".join(f'"Trading00{n}"' for n in range(1, 7)) + "]",
        '["weekly"]',
        '["monthly"]',
    ]
    assert "Its newest is 'daily20180102000'" in process.stderr
    assert not home.exists()


def test_functions_are_frozen_and_files_are_read_at_each_run(stage, tmp_path, capsys):
    session = stage.session
    (tmp_path / "x.dos").write_text("print `old")
    session.run("""
        def rate(): 2
        def price(day): string(day) + " " + rate()
        scheduleJob(`frozen, "", price{today()}, 01:00m, 2027.01.01, 2027.12.31, 'D')
        scheduleJob(`fresh, "", run{"x.dos"}, 01:00m, 2027.01.01, 2027.12.31, 'D')""")
    assert "every run will get that same value" in capsys.readouterr().err
    session.run("def rate(): 3")
    (tmp_path / "x.dos").write_text("print `new")
    advance_to(stage, "2027-01-06")
    assert session.run("getJobReturn(latestRun(`frozen))") == "2027.01.04 2"
    assert "new" in session.get_run("fresh").log()


def test_on_complete_is_called_on_success_and_failure(stage):
    stage.session.run("""
        def report(id, desc, success, result) { writeLog(id + "/" + desc + "/" + success + "/" + result) }
        def check(n) { if (n < 0) throw "negative"; return n }
        scheduleJob(`good, "d", check{5}, 01:00m, 2027.01.01, 2027.12.31, 'D', , report, 6, 1)
        submitJobEx2(`bad, "d", 9, 1, report, check, -1)""")
    advance_to(stage, "2027-01-05")
    assert stage.session.get_run("good").log().endswith(("good/d/true/5\n", "good/d/1/5\n"))
    assert re.search("bad/d/(false|0)/.*negative", stage.session.get_run("bad").log())
    assert stage.session.run("exec priority from getRecentJobs()").tolist() == [8, 6]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"jobId": "1.5"}, "jobId must be a string"),
        ({"jobDesc": "1.5"}, "jobDesc must be a string"),
        ({"jobFunc": "5"}, "jobFunc must be a function"),
        ({"jobFunc": "g"}, "jobFunc has the wrong signature.*braces"),
        ({"jobFunc": "g{table(1 2 as a)}"}, "jobFunc can have only scalars, pairs and regular vectors"),
        ({"jobFunc": "def(): nosuch(1)"}, "nosuch"),
        ({"scheduleTime": "17:23:00"}, "scheduleTime must be a MINUTE"),
        ({"scheduleTime": "[09:04m, 09:00m]"}, "scheduleTime.*(5|five) minutes"),
        ({"startDate": "5"}, "startDate must be a DATE"),
        ({"endDate": "2026.01.01"}, "endDate"),
        ({"frequency": "'Y'"}, "frequency must be"),
        ({"frequency": "'W'"}, "days"),
        ({"frequency": "'W'", "days": "7"}, "days"),
        ({"frequency": "'M'", "days": "0"}, "days"),
        ({"onComplete": "g"}, "onComplete has the wrong signature.*4 arguments"),
        ({"priority": "10"}, "priority must be"),
        ({"parallelism": "9"}, "parallelism must be from 0 to 8"),
        ({"retries": "-1"}, "retries must be"),
        ({"retires": "1"}, "no parameter 'retires'.*retries"),
    ],
)
def test_each_bad_argument_of_schedule_job_is_named(session, changed, message):
    arguments = {"jobId": "`a", "jobDesc": '""', "jobFunc": "g{1}", "scheduleTime": "17:23m", "startDate": "2027.01.01"}
    arguments |= {"endDate": "2099.01.01", "frequency": "'D'", **changed}
    with pytest.raises(jobdsl.Error) as raised:
        session.run(f"def g(x): x\nscheduleJob({', '.join(f'{name}={text}' for name, text in arguments.items())})")
    assert re.search(message, str(raised.value).splitlines()[0])


def test_scheduled_jobs_are_listed_and_survive_a_restart(home):
    call = "scheduleJob(`eod, 'End of day', now, [17:00m, 09:00m], 2027.01.01, 2099.01.01, 'W', 1..5{})"
    with jobdsl.connect() as session:
        assert session.run(call.format("")) == "eod"
        assert session.run(call.format(", replace=true, timeout=5m, timezone='Asia/Tokyo'")) == "eod"
        session.run("deleteScheduledJob(" + call.format("") + ")")
    with jobdsl.connect() as session:
        (row,) = session.run("getScheduledJobs()").to_dict("records")
        assert (row["jobId"], row["frequency"], row["timezone"], len(row["scheduleTime"])) == (
            "eod",
            "W",
            "Asia/Tokyo",
            2,
        )
        with pytest.raises(jobdsl.Error, match=r"no job 'eodd'\. Did you mean 'eod'"):
            session.run("deleteScheduledJob(`eodd)")


def test_a_script_that_never_touches_jobs_never_opens_the_store(session, home):
    assert (session.run("sum 1..3"), session.display("1..3"), home.exists()) == (6, "[1,2,3]", False)


def test_jobs_submit_jobs_and_return_tables(session):
    frame = session.run("""
        def child(n): table(1..n as id, take(`000001`b, n) as sym)
        def parent(n): getJobReturn(submitJob("child", "", child, n), true)
        getJobReturn(submitJob("parent",, parent, 2), true)""")
    assert frame.to_dict("list") == {"id": [1, 2], "sym": ["000001", "b"]}
    assert session.run("exec rootJobId from getJobStatus(`child)").tolist() == ["parent"]


def test_an_unfinished_job_has_a_log_and_no_value(session, capsys):
    session.run("submitJob(`slow, '', sleep, 600000)")
    with pytest.raises(jobdsl.Error, match=r"The job \[slow\] is not complete yet"):
        session.run("getJobReturn(`slow)")
    session.run("cancelJob(`slow`unknown)")
    assert "no run 'unknown'" in capsys.readouterr().err
    assert session.run("exec status from getJobStatus(`slow)")[0] in ("Cancelled", "Aborted")


def test_an_in_memory_table_for_a_mutable_parameter_is_rejected(session):
    with pytest.raises(jobdsl.Error, match="change would be lost"):
        session.run("def grow(mutable t) { t.append!(t) }\nt = table(1 2 as a)\nsubmitJob(`a, '', grow, t)")


def test_the_handle_in_a_script(stage):
    session = stage.session
    session.run("""
        def poll() {
            job = currentJob()
            payload = job.getPayload()
            payload[`count] = payload[`count] + 1
            job.setPayload(payload)
            currentJob().commit()
            if (job.getRunCount() < 3) job.reschedule(now() + 3600000) else job.remove()
        }
        job = createJob("poller", poll, 2027.01.04T01:00:00, {count: 10}, 6)""")
    fields_expression = (
        "(job.getName(), job.getStatus(), job.getPriority(), job.getRunCount(), isNull(job.getRunDate()))"
    )
    assert session.run(fields_expression) == ["poller", "New", 6, 0, True]
    assert session.display("job.getScheduleDate()") == "2027.01.04T01:00:00.000"
    advance_to(stage, "2027-01-04T01:30")
    assert session.run(fields_expression) == ["poller", "Rescheduled", 4, 1, False]
    advance_to(stage, "2027-01-05")
    assert session.run("(getJob(job.getId()).getPayload()[`count], job.getStatus())") == [13, "Deleted"]
    assert session.run("purgeJobs(2027.01.05)\njob.getStatus()") == "Unknown"


def test_users_in_a_script_and_no_password_in_a_log(session):
    session.run("login(`admin, 'anything')\ncreateUser(`desk, 'pw-of-desk')\nsetMaxJobPriority(`desk, 3)")
    with pytest.raises(jobdsl.Error, match="enforces only the permissions"):
        session.run("grant(`desk, TABLE_READ, '*')")
    session.run("grant(`desk, PURGE_JOBS)\nlogin(`desk, 'pw-of-desk')")
    assert session.run("exec PURGE_JOBS from getUserAccess()").tolist() == ["allow"]
    run = session.get_run(session.run("def f() { login(`desk, 'wrong-word') }\nsubmitJob(`f,, f)"))
    assert (run.wait(60).owner, run.record().options.priority) == ("desk", 3)
    assert "wrong-word" not in run.log() + run.record().error + run.source()
    session.run("logout()")
    with pytest.raises(jobdsl.Error, match="not logged in"):
        session.run("getRecentJobs()")


@pytest.mark.parametrize(
    ("code", "description"),
    [
        ("submitJob(`a,, add, 1, 2)", "add"),
        ("submitJob(jobId=`a, jobDef=now)", "now"),
        ("submitJob{`a,, add, 1, 2}()", "add"),
        ("each(submitJob{,, add, 1, 2}, [`a])", "add"),
        ("submitJob{`a,, add, 1}(`given, 2)", "given"),
    ],
)
def test_the_description_is_optional(stage, code, description):
    stage.session.interpreter.check(code)
    stage.session.run(code)
    assert stage.session.run("getJobStatus(`a).jobDesc[0]") == description


def test_parameters_have_the_names_that_dolphindb_gives_them(stage):
    run = stage.session.run
    run('createUser(`ann, "long enough", authMode="scram"); cancelConsoleJob(rootJobId=`none)')
    assert run("size getClusterDFSDatabases(includeSysDb=false)") == 0
    assert run("size cj(X=table(1 2 as a), Y=table(1 2 3 as b))") == 6
    run('login(`ann, "long enough")')
    for statement in ("logout(`admin)", "logout(, false)"):
        with pytest.raises(jobdsl.Error, match="own login"):
            run(statement)
    run("logout(`ann, sessionOnly=true)")
    with pytest.raises(jobdsl.Error, match="not logged in"):
        run("submitJob(`a,, now)")


def test_a_payload_changed_in_place_is_committed_and_a_copy_of_it_is_not(session):
    job = session.run("""
        def advance() {
            payload = currentJob().getPayload()
            before = payload
            payload[`watermark] = 5
            before[`watermark] = 0
            currentJob().commit()
        }
        getJobReturn(submitJob(`load, "", advance), true)
        getJob(`load).getPayload()""")
    assert job == {"watermark": 5}
    with pytest.raises(jobdsl.Error, match="that is the ID of a run"):
        session.run('getJob(submitJob(`other, "", now))')
