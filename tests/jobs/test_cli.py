import json
import os
import shlex
import subprocess
import sys
from datetime import date

import pytest
from click.testing import CliRunner
from simulation import parse_instant

from jobdsl import Timeout
from jobdsl.cli.app import main
from jobdsl.home import Home
from jobdsl.simulation import Rehearsal


@pytest.fixture
def cli(home):
    def invoke_command(line, code=0, **keywords):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **keywords)
        assert result.exit_code == code, result.output
        return result

    return invoke_command


def test_only_print_writes_to_stdout_and_an_error_shows_its_location(cli, tmp_path):
    assert cli("run -c 'print 1; 2'").stdout == "1\n"
    (tmp_path / "my script.dos").write_bytes("\ufefftotal = 1\r\n\t// 注释\r\nprint totl\r\n".encode())
    for command_name in ("run", "check"):
        stderr = cli(f"{command_name} 'my script.dos'", code=1).stderr
        assert (
            "my script.dos, line 3" in stderr and "^^^^" in stderr and "'total'" in stderr and "Traceback" not in stderr
        )
    cli("check --syntax 'my script.dos'")


def test_a_job_from_scheduling_to_purging(cli, session, tmp_path):
    session.status()
    (tmp_path / "eod.dos").write_text("print book\ntable([today()] as day, [size] as size)")
    line = "schedule eod eod.dos --at 17:23 --on mon-fri --start 2090-01-01 -p book=fx -p size=1 --retries 1"
    assert "(new)" in cli(line).stdout
    assert "(unchanged)" in cli(line).stdout
    assert "has not run yet" in cli("log eod", code=1).stderr
    assert cli("trigger eod -p size=2 --wait").stdout == f"{session.get_run('eod').id}\n"
    assert "3 of 3 runs succeeded" in cli("backfill eod --from 2024-01-04 --until 2024-01-08").stdout
    assert "Nothing to do" in cli("backfill eod --from 2024-01-04 --until 2024-01-08").stdout
    assert json.loads(cli("result eod --json").stdout)[0]["size"] == 2
    assert cli("result eod --date 2024-01-05").stdout.split()[-2:] == ["2024.01.05", "1"]
    cli("rerun eod --date 2024-01-05 --wait")
    assert " fx\n" in cli("log eod").stdout
    cli("pause eod")
    assert [(job["name"], job["status"]) for job in json.loads(cli("jobs --json").stdout)] == [("eod", "Paused")]
    assert "Remove 5 runs" in cli("purge 2100-01-01", code=1, input="n\n").stderr
    assert len(cli("runs eod").stdout.splitlines()) == 6
    cli("purge 2100-01-01 --yes")
    assert "has been purged" in cli("log eod", code=1).stderr
    cli("delete eod")
    assert (cli("runs --json").stdout, cli("jobs --json").stdout) == ("[]\n", "[]\n")
    assert json.loads(cli("actions --json").stdout)[-1]["action"] == "delete"


def test_queue_commands(cli, tmp_path):
    (tmp_path / "a.py").write_text("1")
    cli("suspend")
    run_id = cli("submit a.py").stdout.strip()
    assert cli("priority a 9").stdout == f"{run_id}: priority 8\n"
    assert cli("cancel a").stdout == f"{run_id}: Cancelled\n"
    cli("unsuspend")
    assert "was cancelled" in cli("result a", code=1).stderr


def test_next_shows_a_description_and_weekdays(cli):
    lines = cli("next '0 0 17 ? * MON-FRI' -n 2 --after 2027-01-08 --timezone Asia/Tokyo").stdout.splitlines()
    assert lines[1:] == ["  Fri 2027-01-08 17:00:00 JST", "  Mon 2027-01-11 17:00:00 JST"]
    assert "Monday to Friday" in lines[0]
    assert "Fri 2027-01-01 00:00:00" in cli("next @yearly --after 2026-06-01").stdout


def test_init_makes_the_home_of_a_project(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("JOBDSL_HOME")
    cli("init")
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir("deep")
    assert json.loads(cli("status --json").stdout)["home"] == str(tmp_path / ".jobdsl")
    assert (tmp_path / ".jobdsl").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wokers = 2", "no setting 'wokers'. Did you mean 'workers'"),
        ("workers = 0", "invalid value for 'workers'"),
        ("workers", "line 1"),
    ],
)
def test_a_bad_setting_is_named(cli, home, text, message):
    home.mkdir()
    (home / "jobdsl.toml").write_text(f"\ufeff{text}\r\n")
    assert message in cli("status", code=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="systemd")
def test_autostart_installs_and_removes_a_unit(cli, session, tmp_path):
    session.schedule("later", print, at="00:00", start="2099-01-01")
    assert "jobdsl autostart" in cli("jobs").stderr
    cli("autostart")
    unit, link = sorted((tmp_path / "config").rglob("*.service"), key=lambda path: path.is_symlink())
    assert link.resolve() == unit and unit.read_text() == cli("autostart --print").stdout
    cli("autostart --remove")
    assert not list((tmp_path / "config").rglob("*.service"))


def test_a_closed_pipe_is_quiet(home):
    line = f"{sys.executable} -m jobdsl run -c 'for (i in 0:1000000) print i' | head -1"
    process = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("0\n", "")


def test_a_shell_completes_job_names(session):
    session.schedule("eod", abs, 1)
    request = {"_JOBDSL_COMPLETE": "bash_complete", "COMP_WORDS": "jobdsl log e", "COMP_CWORD": "2"}
    assert CliRunner().invoke(main, prog_name="jobdsl", env=request).stdout == "plain,eod\n"


def test_json_keeps_a_tables_labels_and_digits(cli, session):
    import pandas as pd

    table = pd.DataFrame({"x": [1.23456789e-12, None], "at": pd.to_datetime(["2027-01-04", None])}, index=["a", "b"])
    run = session.submit(pd.DataFrame.rename_axis, table, "sym", name="table").wait()
    assert json.loads(cli("result table --json").stdout) == [
        {"sym": "a", "x": 1.23456789e-12, "at": "2027-01-04T00:00:00"},
        {"sym": "b", "x": None, "at": None},
    ]
    assert "has ended" in cli(f"cancel {run.id}", code=1).stderr


def test_a_backfill_names_the_days_that_failed(cli, session):
    session.schedule("odd", lambda run_date=date.min: 1 // (run_date.day % 2), at="12:00", start="2090-01-01")
    cli("trigger odd -p run_date=2024-01-01 --wait")
    stderr = cli("backfill odd --from 2024-01-01 --until 2024-01-02", code=1).stderr
    assert "for 2024-01-02: " in stderr and "ZeroDivisionError" in stderr and "for 2024-01-01" not in stderr
    assert json.loads(cli("jobs --json").stdout)[0]["last_outcome"] == "Finished"
    assert json.loads(cli("status --json").stdout)["next_slot"] == "2090-01-01T12:00:00Z"


def test_a_rehearsal_includes_its_last_day(cli, tmp_path):
    (tmp_path / "a").write_text("""scheduleJob(`a, "", now, 18:00m, 2027.01.01, 2027.12.31, 'D', email="a@b.org")""")
    process = cli("rehearse a --from 2027-01-15 --until 2027-01-15")
    assert "Finished  Fri 2027-01-15 18:00:00" in process.stdout and "cannot be mailed" not in process.stderr


def test_text_is_utf8_in_an_ascii_locale(home):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "jobdsl", "run", "-c", 'print upper("é中")']
    assert subprocess.check_output(command, env=ascii_only).decode() == "É中\n"


def test_edit_preserves_other_settings_and_rescheduling_reports_dropped_ones(cli, tmp_path):
    (tmp_path / "eod.dos").write_text("1")
    cli("schedule eod eod.dos --at 17:00 --paused --retries 2 --due 18:00 --alert a@example.com --check 'value > 0'")
    assert cli("edit eod --at 17:30 --unset due").stdout.splitlines() == [
        "eod (updated, paused): at 17:30 every day, UTC",
        "  schedule: at 17:30 every day (was at 17:00 every day)",
        "  due: dropped (was 18:00)",
    ]
    cli("edit eod", code=2)
    again = cli("schedule eod eod.dos --at 17:30").stdout
    assert "retries: dropped (was 2)" in again and "alert: dropped" in again and "check: dropped" in again


def test_listings_name_a_blocked_run_and_its_cause(cli, tmp_path):
    (tmp_path / "eod.dos").write_text("1")
    cli("schedule load eod.dos")
    cli("schedule report eod.dos --after load")
    assert "waiting for load to succeed" in cli("trigger report --date 2027-01-04 --wait", code=1).stderr
    header, row = (line.split() for line in cli("runs").stdout.splitlines())
    assert (header[:4], row[:4]) == (
        ["ID", "NAME", "DATE", "STATUS"],
        ["report-20270104-1", "report", "2027-01-04", "Queued"],
    )
    assert "jobdsl trigger load --date 2027-01-04" in cli("notifications").stdout
    (tmp_path / "eod.dos").unlink()
    assert cli("jobs").stdout.splitlines()[1].endswith("eod.dos is missing.")
    assert cli("jobs", env={"FORCE_COLOR": "1"}).stdout.splitlines()[2].startswith("    Its file ")


def test_the_first_run_is_distinguishable_from_its_job(cli, session):
    job = session.schedule("echo", session.run("def echo(text) { return text }; echo"))
    run_ids = [job.parameter("text", text).run() for text in ("first", "second")]
    assert [session.get_run(run_id).result(60) for run_id in run_ids] == ["first", "second"]
    assert [run.id for run in session.runs("echo")] == run_ids
    outputs = [cli(f"result {name}").stdout for name in ("echo", "echo --run", "echo@first")]
    assert outputs == ["second\n", "first\n", "first\n"]
    assert session.run("getJobRuns(`echo)").jobId[0] == "echo"


def test_every_listing_says_that_slots_were_missed_while_no_scheduler_ran(cli, home):
    past = Rehearsal(Home(home), parse_instant("2020-01-06"))
    with past.session as session:
        session.schedule("eod", abs, -1, at="17:00")
        past.advance_clock(parse_instant("2020-01-06T18:00"))
    assert "missed its slot of Tue 2020-01-07 17:00" in cli("jobs").stdout
    for line in ("runs", "notifications", "log eod", "result eod"):
        assert "slots since Tue 2020-01-07 17:00:00 UTC have been missed" in cli(line).stderr


def test_show_prints_the_settings_and_rerun_defaults_to_the_latest_date(cli, session, tmp_path):
    session.status()
    (tmp_path / "load.dos").write_text("book = `all\ntoday()")
    (tmp_path / "report.dos").write_text("1")
    cli("schedule load load.dos --check false --retry-delay 2m -p book=fx")
    cli("schedule report report.dos --after load")
    fields = dict(line.split(maxsplit=1) for line in cli("show load").stdout.splitlines())
    assert fields.items() >= {"check": "false", "retry-delay": "2m", "parameters": "book=fx"}.items()
    cli("trigger load --date 2024-01-05 --wait", code=1)
    with pytest.raises(Timeout, match="It is waiting for load to succeed for 2024-01-05"):
        session.get_run("report").wait(0)
    cli("edit load --unset check")
    assert "check" not in json.loads(cli("show load --json").stdout)["settings"]
    assert cli("rerun load --downstream --wait").stdout.split()[1:] == ["report-20240105-1"]
    assert (cli("result load").stdout, session.get_run("report").status()) == ("2024.01.05\n", "Finished")
