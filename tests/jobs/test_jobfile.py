"""Export and apply."""

import datetime
import json
import shutil
import subprocess
import sys
import textwrap
from decimal import Decimal
from pathlib import Path

import pytest
from support import kill_home_processes, run_jobdsl

import jobdsl
from jobdsl.api.jobfile import apply_jobs, export_jobs

AUTHOR_SCRIPT = '''
import dataclasses, datetime, decimal, functools, sys
import jobdsl
from jobdsl.api.definition.capture import Capture
from jobdsl.api.definition.bodies import prepare_script_body
from jobdsl.serialization import TextParameter
from jobdsl.lang import serialize_script
sys.path.append(__file__.replace("author.py", "lib"))
from helpers import shout

session, BOOKS, START = jobdsl.connect(), {"fx": [1, 2.5]}, datetime.date(2020, 1, 2)

@dataclasses.dataclass
class Line:
    book: str

@functools.cache
def total(book):
    return sum(BOOKS[book])

def pnl(book, days=1, note=0, fee=0):
    return shout(Line(book).book), total(book) * days, START, note, fee, session.whoami()

def is_good(value, previous):
    return value is not None

session.schedule(
    "pnl", pnl, "fx", parameters={"days": TextParameter("02", "02"), "note": None, "fee": decimal.Decimal("0.10")},
    at="17:30", on="mon-fri", timezone="Europe/Paris", calendar="XPAR", start="2020-01-01", retries=2, timeout="90m",
    alert="ops@example.com", due="18:00", check=is_good, on_complete=lambda *run: print(run), description="P&L, é",
)
session.schedule("a/cell", Capture("total('fx') * n", globals(), ["n"]).draft("a/cell"), parameters={"n": 2})
session.schedule("file", "eod.py", cron="0 0 9 ? * 2", wait_for="in/{date}.csv", check="value > 0", paused=True)
session.schedule("kernel", "eod.py", kernel="python3", after="pnl", email=["a@example.com"], overlap="queue")
session.schedule("service", "helpers.shout", parameters={"text": "a"})
session.run("""
    def twice(x): x * 2
    def bars(sym, n=1, xs=[1]): sym + twice(n) + sum(xs)
    scheduleJob(`script, "Bars", bars{"A", 4}, [09:00m, 12:00m], 2020.01.01, 2099.01.01, 'M', [1, 15])
    serviceJob(`timed, bars, "0 0 1 * * ?", {sym: "B", n: 3, xs: [1, 2]}, fromDate=2020.01.01T09:30:00)
""")
session.schedule("dos", prepare_script_body(serialize_script(session.interpreter, "twice(21)"), "dos"))
'''
EXPECTED_RESULTS = {
    "pnl": ("FX", 7.0, datetime.date(2020, 1, 2), None, Decimal("0.10"), "admin"),
    "a/cell": 7.0,
    "service": "A",
    "script": "A81",
    "timed": "B63",
    "dos": 42,
}


def get_changes(applied):
    return {result.name: result.change for result in applied}


def read_exported_files(directory):
    return {path.name: path.read_text() for path in (directory / "jobs.toml", *(directory / "jobs-bodies").iterdir())}


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return Path(name)


def test_export_and_apply_in_a_moved_directory_reproduce_the_jobs(home, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *(entry for entry in sys.path if entry != str(Path(__file__).parents[1]))])
    (old := tmp_path / "old").mkdir()
    write_file(old / "lib/helpers.py", "def shout(text):\n    return text.upper()")
    write_file(old / "eod.py", "1")
    subprocess.run([sys.executable, write_file(old / "author.py", AUTHOR_SCRIPT)], cwd=old, check=True)
    with jobdsl.connect() as session:
        exported = export_jobs(session, old / "jobs.toml")
        before = {view.job.name: view.job for view in session.jobs()}
        assert exported.left_out == {} and len(exported.jobs) == 8
        assert set(get_changes(apply_jobs(session, old / "jobs.toml")).values()) == {"unchanged"}
    original_files = read_exported_files(old)
    assert str(tmp_path) not in "".join(original_files.values())

    new = Path(shutil.move(old, tmp_path / "moved"))
    (new / "author.py").unlink()
    try:
        with jobdsl.connect(tmp_path / "other") as session:
            assert set(get_changes(apply_jobs(session, new / "jobs.toml")).values()) == {"new"}
            assert set(get_changes(apply_jobs(session, new / "jobs.toml")).values()) == {"unchanged"}
            for name in exported.jobs:
                original = before[name]
                job = session.job(name).view.job
                assert repr(job.options) == repr(original.options).replace(str(old), str(new))
                assert (job.kind, job.description, job.schedule) == (
                    original.kind,
                    original.description,
                    original.schedule,
                )
                assert (job.paused, job.directory) == (original.paused, str(new))
            runs = {name: session.get_run(session.job(name).run(), latest=False) for name in EXPECTED_RESULTS}
            assert {name: run.result(60) for name, run in runs.items()} == EXPECTED_RESULTS
            export_jobs(session, new / "jobs.toml")
    finally:
        kill_home_processes(tmp_path / "other")
    assert read_exported_files(new) == original_files


def test_an_edit_is_reported_and_prune_takes_only_this_files_jobs(session):
    write_file(
        "f.py", "def helper():\n    return 1\ndef job():\n    return helper()\nif __name__ == '__main__':\n    1 / 0"
    )
    file = write_file("jobs.toml", '[jobs.a]\nfunction = "f.py"\nat = 17:00:00\n[jobs.b]\nfile = "f.py"')
    session.schedule("by hand", abs, 1)
    apply_jobs(session, write_file("other.toml", '[jobs.c]\nfile = "f.py"'))
    assert get_changes(apply_jobs(session, file)) == {"a": "new", "b": "new"}
    assert get_changes(apply_jobs(session, file)) == {"a": "unchanged", "b": "unchanged"}

    write_file("f.py", "def helper():\n    return 2\ndef job():\n    return helper()")
    write_file(file, '[jobs.a]\nfunction = "f.py"\nat = "17:30"')
    planned = apply_jobs(session, file, dry_run=True, prune=True)
    assert [detail.partition(":")[0] for detail in planned[0].details] == ["body", "schedule"]
    assert get_changes(planned) == {"a": "updated", "b": "deleted"}
    assert session.get_run(session.job("a").run()).result(60) == 1
    assert get_changes(apply_jobs(session, file)) == {"a": "updated"}
    assert get_changes(apply_jobs(session, file, prune=True)) == {"a": "unchanged", "b": "deleted"}
    assert {view.job.name for view in session.jobs() if not view.job.built_in} == {"a", "by hand", "c"}
    assert session.get_run(session.job("a").run()).result(60) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('file = "a.py"\nretires = 1', "bad: There is no key 'retires'. Did you mean 'retries'"),
        ('file = "gone.py"', "bad: There is no file .*gone.py"),
        ('at = "17:00"', "exactly one of file, function, cell, service"),
        ('file = "a.py"\nat = "25:00"', "bad: .*25:00"),
        ('file = "a.py"\npaused = "no"', "bad: paused: Expected `bool"),
        ('file = "a.py"\nretries = "x"', "bad: retries must be"),
        ('file = "a.py"\nafter = "bad"', "cycle"),
        ('file = "a.py"\nkernel = "nowhere"', "'nowhere' is not installed"),
        ('file = "a.py"\nparameters.x = { "$python" = "open(1)" }', "The parameter x: 'open.1.' is not a valid value"),
        ('function = "a.py"', "must end with the job's function"),
        ('cell = "a.py"\ndirectory = "gone"', "existing directory, not .*gone"),
        ("file = a.py", "not valid TOML: .*line 4"),
        ('file = "a.py"\n[job.c]', "only tables such as .jobs.NAME. and .defaults., and 'job'"),
    ],
)
def test_one_invalid_job_rejects_the_file(session, lines, message):
    write_file("a.py", "1")
    with pytest.raises(jobdsl.Error, match=message):
        apply_jobs(session, write_file("jobs.toml", f'[jobs.good]\nfile = "a.py"\n[jobs.bad]\n{lines}'))
    assert session.jobs("good") == []


def test_secrets_and_what_has_no_source_are_named_and_not_written(session, monkeypatch, capsys):
    monkeypatch.setenv("FEED_TOKEN", token := "abcdef123456")
    blob = object()
    password = "hunter2hunter2"
    script = write_file("a.py", "api_key, db, key")
    session.schedule("blob", lambda: blob)
    session.schedule("captured", lambda: password)
    session.schedule("known", abs, token)
    session.schedule("named", script, parameters={"api_key": "sk-1234567"})
    session.schedule("url", script, parameters={"db": "postgres://ann:hunter2@db/x"})
    session.schedule("fine", script, parameters={"key": "trade_date"}, alert="json://localhost/hunter2")
    session.create_job("once", print, datetime.datetime(2100, 1, 1))
    exported = export_jobs(session, Path("out/jobs.toml"))
    assert exported.jobs == ["fine"]
    assert list(exported.left_out) == ["blob", "captured", "known", "named", "once", "url"]
    assert "'blob' is not exported: 'blob' (object) cannot be written" in capsys.readouterr().err
    written = "".join(path.read_text() for path in Path("out").rglob("*"))
    assert not any(secret in written for secret in (token, "hunter2", "sk-1"))
    assert 'file = "../a.py"' in written and 'directory = ".."' in written


@pytest.mark.parametrize(("name", "text"), [("pyproject.toml", "[project]"), ("eod.py", "print(1)"), ("a.py", "# x")])
def test_export_replaces_no_other_kind_of_file(session, name, text):
    with pytest.raises(jobdsl.Error, match="is not overwritten"):
        export_jobs(session, write_file(name, text))
    assert Path(name).read_text() == text


def test_the_commands(home):
    write_file("a.py", "1")
    write_file("jobs.toml", '[jobs.a]\nfile = "a.py"')
    assert run_jobdsl("apply", "jobs.toml").stdout == "a: new\n"
    assert run_jobdsl("export", "b.toml").stdout == "Wrote 1 job to b.toml.\n"
    assert json.loads(run_jobdsl("apply", "b.toml", "--json").stdout)[0]["change"] == "unchanged"


SCRIPT_VALUES = [
    *("2.0", "0.123456789012", "1e-300", "1.5f", "5l", "-5h", "'a'", "00i", "00F", "NULL", "true", "5m", '""'),
    *('"a\\"b\\\\c\\n"', "2027.01M", "2027.01.04T09:30:00.001", "1..200", "[1.0, NULL]", "symbol(`a`b)"),
    *("array(DATE, 0)", "(1, `a, [2l])", "1:2", "set(1 2 3)", "dict(`a`b, 1.0 2.0)", "{a: 1, b: `x}"),
]


def test_script_values_are_exported_exactly(session, tmp_path):
    session.run("def same(x): x")
    for number, text in enumerate(SCRIPT_VALUES):
        session.run(f"x = {text}; serviceJob(`j{number}, same, '0 0 1 * * ?', {{x: x}})")
    assert export_jobs(session, Path("jobs.toml")).left_out == {}
    with jobdsl.connect(tmp_path / "other") as other:
        apply_jobs(other, Path("jobs.toml"))
        for number, text in enumerate(SCRIPT_VALUES):
            other.run(f"again = getJobReturn(runJob(`j{number}), true)")
            assert other.display("typestr(again)") == session.display(f"typestr({text})"), text
            assert repr(other["again"]) == repr(session.run(text)), text


def test_fixed_arguments_keep_their_types_and_digits(session):
    function = "f{2.0, , 0.123456789012, 5l, add{1.5f}}"
    session.run(f"def f(a, b, c, d, e): a\nserviceJob(`a, {function}, '0 0 1 * * ?', {{b: 1}})")
    assert export_jobs(session, Path("jobs.toml")).left_out == {}
    assert Path("jobs-bodies/a.dos").read_text() == f"def f(a, b, c, d, e): a\n\n{function}\n"
