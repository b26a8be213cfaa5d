"""Service jobs, and their import from Moqui's XML."""

import datetime
import json

import pytest
from support import run_jobdsl

import jobdsl

MAINTENANCE_JOBS_XML = """
<moqui.service.job.ServiceJob jobName="clean_ArtifactData_daily" paused="N" cronExpression="0 0 2 * * ?"
        serviceName="org.moqui.impl.ServerServices.clean#ArtifactData">
    <parameters parameterName="daysToKeep" parameterValue="1"/>
</moqui.service.job.ServiceJob>
<moqui.service.job.ServiceJob jobName="clean_ServiceJobRun_daily" paused="N" cronExpression="0 0 2 * * ?"
        serviceName="org.moqui.impl.ServiceServices.clean#ServiceJobRun">
    <parameters parameterName="daysToKeep" parameterValue="3"/>
</moqui.service.job.ServiceJob>
"""
JOB_XML = '<moqui.service.job.ServiceJob jobName="pnl" {}</moqui.service.job.ServiceJob>'


@pytest.fixture
def services(home, tmp_path):
    (home / "modules/desk").mkdir(parents=True)
    (home / "modules/desk/Risk.dos").write_text(
        "module desk::Risk\ndef computePnl(book='all', days=1, since=2020.01.01, scale=1.0, dry=false):"
        " [book, days, since, scale, dry]"
    )
    (tmp_path / "desk_reports.py").write_text(
        "import datetime\ndef compute_daily_pnl(book='all', days=1, since=datetime.date.min, scale=1.0, dry=False):\n"
        "    return [book, days, since, scale, dry]"
    )


def import_xml(session, text, encoding="utf-8"):
    with open("jobs.xml", "w", encoding=encoding) as file:  # noqa: PTH123
        file.write(text)
    return session.import_jobs("jobs.xml")


def get_result(session, run_id):
    return session.get_run(run_id, latest=False).result(60)


@pytest.mark.parametrize("service", ["desk.Risk.compute#Pnl", "desk_reports.compute#DailyPnl"])
def test_text_parameters_take_the_type_of_the_default(services, session, service):
    values = {"book": "007", "days": "5", "since": "2027-01-04", "scale": "2", "dry": "Y"}
    parameters = "".join(
        f'<parameters parameterName="{name}" parameterValue="{value}"/>' for name, value in values.items()
    )
    import_xml(session, JOB_XML.format(f'serviceName="{service}">{parameters}'))
    result = get_result(session, session.job("pnl").parameter("days", 9).run())
    assert [repr(item) for item in result] == [repr(item) for item in ("007", 9, datetime.date(2027, 1, 4), 2.0, True)]
    assert get_result(session, run_jobdsl("trigger", "pnl", "-p", "book=600000").stdout.strip())[:2] == [
        "600000",
        5,
    ]
    with pytest.raises(jobdsl.JobFailed, match="days must have the type of its default, int, not '5x'"):
        get_result(session, run_jobdsl("trigger", "pnl", "-p", "days=5x").stdout.strip())


def test_a_service_job_in_a_script_notifies_the_caller_and_its_users(services, session):
    session.create_user("desk", "pw")
    run_id = session.run("""
        serviceJob(`pnl, "desk.Risk.compute#Pnl", , dict(`book`days, ["fx", 2]), "risk", `desk)
        runJob(`pnl, dict([`days], [3]))""")
    assert get_result(session, run_id)[:2] == ["fx", 3]
    assert session.run("exec parameters from getJobRuns(`pnl)").tolist() == ["book=fx, days=3"]
    for user in ("admin", "desk"):
        session.login(user, "pw")
        (notification,) = session.notifications()
        assert (notification.topic, notification.event, notification.message[:7]) == ("risk", "Finished", '("fx",3')


def test_a_cron_keeps_within_its_dates_and_count(stage):
    stage.session.run("""
        serviceJob(`window, now, "0 0 * * * ?", fromDate=2027.01.04T22:00:00, thruDate=2027.01.05T01:00:00)
        serviceJob(`twice, now, "0 0 * * * ?", fromDate=2027.01.05, repeatCount=2)""")
    stage.advance_clock(stage.session.parse_instant("2027-01-06", ""))
    hours = {
        name: stage.session.run(f"exec hour(slot) from getJobRuns(`{name})").tolist() for name in ("window", "twice")
    }
    assert hours == {"window": [22, 23, 0], "twice": [0, 1]}


def test_a_real_file_merges_when_loaded_again(services, session):
    first = """<?xml version="1.0"?><entity-facade-xml type="seed"><moqui.basic.Enumeration enumId="X"/>
        <moqui.service.job.ServiceJob jobName="pnl" description="P&amp;L" vendorId="7" topic="risk" repeatCount="9"
                serviceName="desk.Risk.compute#Pnl" cronExpression="0 0 17 ? * MON-FRI" thruDate="4102444800000">
            <parameters parameterName="book"><parameterValue><![CDATA[<fx>]]></parameterValue></parameters>
            <parameters parameterName="days" parameterValue="5"/><parameters parameterName="dry" parameterValue=""/>
            <users userId="desk" receiveNotifications="Y"/>
        </moqui.service.job.ServiceJob>
        <moqui.service.job.ServiceJob jobName="later" serviceName="not.yet.send#Feed" cronExpression="0 0 * * * ?"/>
        <moqui.service.job.ServiceJob jobName="template"/></entity-facade-xml>"""
    pnl, later, template = (handle.view.job for handle in import_xml(session, first, "utf-16"))
    assert (pnl.paused, pnl.options.users, pnl.schedule.end.year) == (False, ("desk",), 2100)
    assert (later.paused, template.paused, template.problem) == (True, True, "The job's service name is empty.")
    assert later.problem.startswith("The service 'not.yet.send#Feed' is unknown. There is no Python module 'not.yet'")
    assert [handle.change for handle in import_xml(session, first, "utf-8-sig")] == ["unchanged"] * 3

    (merged,) = import_xml(
        session,
        JOB_XML.format('cronExpression="0 0 18 * * ?">')
        + '<moqui.service.job.ServiceJobParameter jobName="pnl" parameterName="days" parameterValue=""/>',
    )
    job = merged.view.job
    assert (merged.change, job.description, job.repeat_count, job.options.topic) == ("updated", "P&L", 9, "risk")
    assert job.schedule.describe().startswith("at 18:00 every day, until 2100-01-01")
    assert get_result(session, merged.run())[:2] == ["<fx>", 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MAINTENANCE_JOBS_XML + JOB_XML.format('cronExpression="0 61 * * * ?">'), "job 'pnl': .*61"),
        (JOB_XML.format('paused="perhaps">'), "paused must be Y or N"),
        (JOB_XML.format('cronExpression="0 0 * * * ?" fromDate="4/1/27">'), "fromDate must be a time"),
        (JOB_XML.format("><unclosed>"), "not valid XML: .*line 1"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "declares XML entities"),
        ("<entity-facade-xml/>", "no moqui.service.job.ServiceJob record"),
        ("<moqui.service.job.ServiceJob/>", "has no jobName"),
    ],
)
def test_a_bad_file_changes_nothing_and_names_the_cause(session, text, message):
    with pytest.raises(jobdsl.Error, match=message):
        import_xml(session, text)
    assert all(view.job.is_dormant for view in session.jobs())


def test_the_clean_up_jobs_clean_and_keep_no_standby_alive(stage):
    session = stage.session
    import_xml(session, MAINTENANCE_JOBS_XML)
    assert not session.status().pending
    old = session.submit(abs, -1)
    stage.advance_clock(session.parse_instant("2027-01-06T03:00", ""))
    with pytest.raises(jobdsl.NotFound, match="deleted by a purge"):
        session.get_run(old.id).result()
    assert len(session.runs("abs")) == 1
    stage.advance_clock(session.parse_instant("2027-01-07T03:00", ""))
    assert session.runs("abs") == []


def test_the_import_command_lists_what_it_did(home, tmp_path):
    (tmp_path / "jobs.xml").write_text(MAINTENANCE_JOBS_XML)
    rows = json.loads(run_jobdsl("import", "jobs.xml", "--json").stdout)
    assert [(row["change"], row["schedule"]) for row in rows] == [("updated", "at 02:00 every day")] * 2
