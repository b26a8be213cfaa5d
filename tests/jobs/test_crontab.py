import os
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobdsl.api.crontab.importer import import_crontab
from jobdsl.api.crontab.names import derive_name
from jobdsl.api.crontab.parser import parse_crontab
from jobdsl.cli.app import main
from jobdsl.triggers import to_instant


@pytest.fixture(autouse=True)
def account_home(tmp_path, monkeypatch):
    (path := tmp_path / "account").mkdir()
    monkeypatch.setenv("HOME", str(path))
    return path


@pytest.mark.parametrize(
    ("line", "command", "stdin"),
    [
        (r"  0 1 * * *	date +\%F # kept", "date +%F # kept", ""),
        (r"0 1 * * * cat%a%%b\%", "cat", "a\n\nb%\n"),
        (r"0 1 * * * echo \\%a%", "echo \\\\", "a\n"),
        ("0 1 * * * A=1 run\r", "A=1 run", ""),
        ("@daily -n a b c d e f", "a b c d e f", ""),
    ],
)
def test_command_and_stdin(line, command, stdin):
    (entry,), rejected = parse_crontab(line.encode())
    assert (entry.command, entry.stdin, rejected) == (command, stdin, [])


def test_variables_apply_to_later_lines_without_expansion():
    entries, _ = parse_crontab(b"""A = x y \n@daily a\nA=" z "\n'B'=$A # c\nC=""\n@daily b""")
    assert [entry.variables for entry in entries] == [{"A": "x y"}, {"A": " z ", "B": "$A # c", "C": ""}]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cd ~/desk && uv run job.py >> log.py 2>&1", "job"),
        ("flock -n /tmp/a.lock nice -n 5 /usr/bin/pg_dump risk | gzip", "pg_dump"),
        (". ~/env.sh; A=1 python3 -m desk.eod", "desk-eod"),
        ("Rscript 'risk.R'", "risk"),
        (":", "command"),
    ],
)
def test_derived_name(command, expected):
    assert derive_name(command) == expected


def import_text(session, *lines):
    result = import_crontab(session, "\n".join(lines).encode(), Path("crontab"), dry_run=False)
    return [(job.view.job.name, job.change) for _, job in result.imported]


def test_import_again_matches_moved_and_edited_lines(session):
    session.schedule("load", command="true")
    assert import_text(session, "@daily load.sh a", "@hourly load.sh b") == [("load-2", "new"), ("load-3", "new")]
    session.job("load-2").update(retries=2)
    assert import_text(session, "@weekly load.sh c", "@hourly load.sh b", "@daily load.sh a") == [
        ("load-4", "new"),
        ("load-3", "unchanged"),
        ("load-2", "unchanged"),
    ]
    assert import_text(session, "@weekly load.sh d", "@yearly load.sh a") == [
        ("load-4", "updated"),
        ("load-2", "updated"),
    ]
    assert session.job("load-2").view.job.options.retries == 2


def test_command_line_names_rejected_lines_and_has_a_dry_run(home):
    content = (
        b"API_TOKEN=abcdef123\n@reboot a\n61 * * * * b\n* * *\n@daily root c\n\xff\n@annually d\nCRON_TZ=X\n@daily e"
    )
    for flags, change, hint in [(["--dry-run"], "new", "dry run"), ([], "new", "remove"), ([], "unchanged", "twice")]:
        result = CliRunner().invoke(main, ["import", "--crontab", "-", *flags], input=content)
        assert result.exit_code == 1
        assert result.stdout.startswith(f"line 7: d ({change}): at 00:00 on the 1st of the month in January")
        assert [line.split()[1] for line in result.stderr.splitlines() if "not imported" in line] == list("234569")
        assert hint in result.stderr
        assert "abcdef123" not in result.output
        assert (home / "env").exists() != bool(flags)


CRONTAB = r"""
# The desk's jobs
SHELL=/bin/bash
MAILTO=desk@example.com
PATH={bin}:/usr/bin:/bin
UV_OFFLINE=1
UV_PYTHON={python}
DB_PASSWORD = "s3cret pass"
30 17 * * 1-5    cd desk && uv run job.py --book fx >> job.log
0 */6 * * *      echo tick >> ticks
@daily           ./backup.sh
@weekly          [[ $DB_PASSWORD == "s3cret pass" ]] && echo "$RUN_DATE" >> weekly
0 9 * * mon      cat >> letter%Dear desk,%up 5\%
0 3 6 * fri      printf '\%s\n' "$RUN_DATE" >> either
15 12 * * sat,7  ls missing-file
0 0 1 * *        touch monthly
MAILTO=""
CRON_TZ=Asia/Tokyo
0 8 * * tue      pwd > tokyo
0 10-14/2 7 jan * true
"""


@pytest.mark.slow
def test_week_of_a_crontab_with_a_uv_project(stage, account_home):
    bin_directory = Path(sys.executable).parent
    python = os.path.realpath(sys.executable)
    project = account_home / "desk"
    init = [bin_directory / "uv", "init", "--bare", "--offline", "--python", python, project]
    subprocess.run(init, check=True, capture_output=True)
    (project / "job.py").write_text(
        "import importlib.util, os, sys\n"
        "print(os.environ['RUN_DATE'], *sys.argv[1:], importlib.util.find_spec('jobdsl'), sys.prefix)\n"
    )
    (account_home / "backup.sh").write_text('#!/bin/sh\necho "$RUN_DATE" >> backups\n')
    (account_home / "backup.sh").chmod(0o755)
    session = stage.session
    content = CRONTAB.format(bin=bin_directory, python=python).encode()
    imported, rejected = import_crontab(session, content, None, dry_run=False)
    assert (len(imported), rejected) == (10, [])

    stage.advance_clock(to_instant(datetime(2027, 1, 11, tzinfo=UTC)))

    def read_lines(name):
        return (account_home / name).read_text().splitlines()

    assert Counter((run.name, run.state.value) for run in session.runs()) == {
        ("job", "Finished"): 5,
        ("echo", "Finished"): 28,
        ("backup", "Finished"): 7,
        ("echo-2", "Finished"): 1,
        ("cat", "Finished"): 1,
        ("printf", "Finished"): 2,
        ("ls", "Error"): 2,
        ("pwd", "Finished"): 1,
        ("true", "Finished"): 3,
    }
    assert read_lines("desk/job.log") == [f"2027-01-0{day} --book fx None {project}/.venv" for day in range(4, 9)]
    assert read_lines("backups") == [f"2027-01-{day:02}" for day in range(5, 12)]
    assert read_lines("weekly") == ["2027-01-10"]
    assert read_lines("letter") == ["Dear desk,", "up 5%"]
    assert read_lines("either") == ["2027-01-06", "2027-01-08"]
    assert read_lines("tokyo") == [str(account_home)]
    assert session.get_run("pwd").record().slot == to_instant(datetime(2027, 1, 4, 23, tzinfo=UTC))
    assert "missing-file" in session.get_run("ls").record().error
    assert [session.job(name).view.job.options.alert for name in ("ls", "pwd")] == [("desk@example.com",), ()]
    assert {job.change for _, job in import_crontab(session, content, None, dry_run=False).imported} == {"unchanged"}
