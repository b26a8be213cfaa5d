import subprocess
import sys
from datetime import date
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from support import wait_until

import jobdsl
from jobdsl.cli.app import main


def read_output(run):
    run.result()
    return Path("output").read_text()


def test_inputs_are_variables_and_never_code(session):
    text = "a; touch injected $(touch injected) `touch injected` 'b'"
    command = 'printf "%s|" "$RUN_DATE" "$RUN_ID" "$book" "$ids" "$day" "$@" > output; cat >> output'
    parameters = {"book": text, "ids": [1, "x"], "day": date(2027, 1, 5)}
    job = session.schedule("risk", command=command, stdin="input", arguments=["x y", 2], parameters=parameters)
    run = session.get_run(job.run("2026-01-06"))
    assert read_output(run) == f'2026-01-06|{run.id}|{text}|[1,"x"]|2027-01-05|x y|2|input'
    assert not Path("injected").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("exit 1", "The command exited with status 1."),
        ("echo a; printf b >&2; exit 3", "The command exited with status 3: b\nIts last output:\na\nb"),
        ("sleep 600 & echo $API_TOKEN; exit 2", "The command exited with status 2: <API_TOKEN>"),
        ("kill -9 $$", "The command was killed by signal 9 (Killed)."),
    ],
)
def test_failure_shows_the_last_output(session, command, expected):
    session.home.create()
    session.home.env_file.write_text("API_TOKEN=abcdef123456\n")
    run = session.submit(command=command)
    with pytest.raises(jobdsl.Error):
        run.result()
    assert run.record().error == expected


def test_shell_file_uses_its_interpreter_line(session):
    Path("job.sh").write_text('#!/usr/bin/env bash\nitems=("$@")\necho "${items[1]} $book" > output\n')
    assert read_output(session.submit("job.sh", "a", "b c", parameters={"book": "fx"})) == "b c fx\n"


def test_words_after_the_separator_are_argv(home):
    Path("job.py").write_text("import sys\nprint(sys.argv[1:])")
    result = CliRunner().invoke(main, ["submit", "job.py", "--wait", "--", "--wait", "", "007", "--"])
    assert "['--wait', '', '007', '--']" in result.output
    assert CliRunner().invoke(main, ["schedule", "job", "job.py", "--on", "mon", "fri"]).exit_code == 2


def test_edit_export_and_apply(session):
    keywords = {"every": "90s", "between": "09:00..16:00", "on": "mon-fri", "resources": {"db": 1}}
    job = session.schedule("risk", command="true", shell="/bin/bash", stdin="a\nb", arguments="-n 'x y'", **keywords)
    assert job.update(command="echo 1\necho 2", every="5m").changes[:2] == [
        "body: echo 1 echo 2 (was true)",
        "schedule: every 5 minutes from 09:00 to 16:00 on Monday to Friday"
        " (was every 1 minute 30 seconds from 09:00 to 16:00 on Monday to Friday)",
    ]
    session.export("jobs.toml")
    assert {'shell = "/bin/bash"', 'arguments = ["-n", "x y"]'} <= set(Path("jobs.toml").read_text().splitlines())
    assert session.apply("jobs.toml") == [("risk", "unchanged", [])]
    assert job.update(at="10:00").view.job.schedule.describe() == "at 10:00 on Monday to Friday"
    assert job.update(every="1h").view.job.schedule.describe() == "every hour on Monday to Friday"
    assert job.update(every=None).view.job.schedule is None


def test_script_functions(session):
    session.run("""
        scheduleJob(`a, "", , , 2027.01.04, 2099.01.01, 'W', 1..5, command="true", every="15m", between=09:00m:16:00m)
        serviceJob(`b, command="true", every=90s)
        updateJob(`b, between="09:00..10:00")
    """)
    assert [session.job(name).view.job.schedule.describe() for name in "ab"] == [
        "every 15 minutes from 09:00 to 16:00 on Monday to Friday, from 2027-01-04 until 2099-01-01",
        "every 1 minute 30 seconds from 09:00 to 10:00",
    ]
    assert read_output(session.get_run(session.run('submitJob(`c, command="echo 1 > output")'))) == "1\n"


def test_literal_password_is_neither_listed_nor_exported(session):
    job = session.schedule("dump", command="PGPASSWORD=hunter22 pg_dump risk")
    assert job.view.job.description == "PGPASSWORD=<PGPASSWORD> pg_dump risk"
    assert list(session.export("jobs.toml").left_out) == ["dump"]


@pytest.mark.parametrize(
    ("body", "keywords", "message"),
    [
        (None, {}, "needs a body"),
        (None, {"command": " "}, "non-empty text"),
        ("job.dos", {"command": "true"}, "not both"),
        ("job.dos", {"shell": "/bin/bash"}, "only to a job that has a command"),
        ("job.dos", {"arguments": ["a"]}, "no arguments"),
        (None, {"command": "true", "shell": "/no/shell"}, "no program /no/shell"),
        (None, {"command": "true", "parameters": {"book": object()}}, "The parameter book must be text"),
        (None, {"command": "true", "resources": {"db": 3}}, "exceeds the capacity of 2"),
        ("job.dos", {"python": "/bin/true"}, "cannot run jobs"),
    ],
)
def test_invalid_job_is_rejected(session, body, keywords, message):
    session.home.create()
    session.home.settings_file.write_text("resources.db = 2\n")
    Path("job.dos").write_text("1")
    with pytest.raises(jobdsl.Error, match=message):
        session.schedule("job", body, **keywords)


def test_interpreter_without_jobdsl_is_rejected(session):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    job = session.schedule("job", command="true", python=Path(sys.executable).with_name("python3"))
    with pytest.raises(jobdsl.Error, match=r"cannot run jobs \(ModuleNotFoundError.*--command"):
        job.update(python="bare/bin/python")


def test_pause_stops_the_command(session):
    run = session.submit(command="echo $$ > draft; mv draft pid; until test -e gate; do sleep 0.01; done")
    wait_until(lambda: Path("pid").exists() and run.status() == "Running")
    run.pause()
    shell = psutil.Process(int(Path("pid").read_text()))
    wait_until(lambda: shell.status() == psutil.STATUS_STOPPED, 10)
    run.resume()
    Path("gate").touch()
    assert run.wait(60).state == "Finished"


def test_parent_lends_its_resource_to_its_children(session):
    def run_children():
        children = jobdsl.connect().map(
            None, "ab", command="mkdir lock && sleep 0.1 && rmdir lock", resources={"db": 1}
        )
        return [child.wait(60).state for child in children]

    session.home.create()
    session.home.settings_file.write_text("resources.db = 1\n")
    assert session.submit(run_children, resources={"db": 1}).result(60) == ["Finished", "Finished"]


@pytest.mark.slow
def test_python_file_in_a_kernel_gets_argv(session):
    Path("job.py").write_text("import sys\nsys.argv[1:]")
    assert session.submit("job.py", arguments="-n 'a b'", kernel="python3").result(60) == ["-n", "a b"]


def test_holder_can_wait_for_a_job_that_it_triggers(session):
    def run_other_job():
        inner_session = jobdsl.connect()
        return inner_session.get_run(inner_session.job("other").run()).wait(60).state

    session.schedule("other", command="true", resources={"db": 1})
    assert session.submit(run_other_job, resources={"db": 1}).result(60) == "Finished"
