"""`job.update`, and the options that it shares with `schedule`."""

import sys
from datetime import UTC, datetime, time, timedelta

import pytest

import jobdsl
from jobdsl.api.definition.options import get_job_keywords, make_options
from jobdsl.scheduling.option_table import JobOptions
from jobdsl.scheduling.records import Options


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ({"at": "17:00", "on": "mon-fri"}, {"at": "17:30"}, {"at": "17:30", "on": "mon-fri"}),
        ({"at": "17:00", "on": "1,15"}, {"on": None}, {"at": "17:00"}),
        ({"at": "17:00", "on": "sat"}, {"cron": "0 9 * * 1"}, {"cron": "0 9 * * 1"}),
        ({"at": "17:00", "end": "2090-01-01"}, {"at": ""}, {}),
        (
            {"at": "17:00", "on": "mon-fri", "calendar": "XNYS"},
            {"at": "close+15m"},
            {"at": "close+15m", "calendar": "XNYS"},
        ),
        ({"cron": "0 0 17 ? * MON-FRI"}, {"at": "17:30"}, {"cron": "0 30 17 ? * MON-FRI"}),
        ({"cron": "0 17 * * 1"}, {"at": "09:05,12:05"}, {"cron": "5 9,12 * * 1"}),
        ({"cron": "0 17 * * 1"}, {"at": "09:05", "on": "tue"}, {"at": "09:05", "on": "tue"}),
        ({}, {"at": time(9), "timezone": "Asia/Tokyo"}, {"at": "09:00", "timezone": "Asia/Tokyo"}),
        ({"due": "18:00", "timeout": 60}, {"due": 5400, "timeout": None}, {"due": "90m"}),
        ({"check": "value > 0"}, {"check": lambda value, previous: True}, {}),
        ({"system": True}, {"system": False}, {}),
    ],
)
def test_an_edit_changes_only_the_specified_settings(shared, before, change, after):
    unchanged_options = {"retries": 3, "email": ["desk@example.com"], "timezone": "UTC"}
    job = shared.schedule("eod", round, 1.25, parameters={"ndigits": 1}, paused=True, **unchanged_options, **before)
    assert job.update(**change).change == "updated"
    edited = job.view.job
    assert get_job_keywords(edited) == unchanged_options | after
    assert (edited.paused, edited.parameters["ndigits"].text) == (True, "1")
    assert job.update(**change).change == "unchanged"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"at": "09:05,12:10"}, "cannot be merged into the job's cron"),
        ({"on": "tue"}, "Pass `at` together with `on`"),
        ({"retrys": 1}, "Did you mean 'retries'"),
        ({"directory": "nowhere"}, "existing directory, not .*nowhere"),
        ({"python": "no-such-python"}, "no program"),
        ({"after": "fixed"}, "cycle"),
        ({"due": "25:00"}, "a time of day"),
        ({"check": "valeu.rows() > 0"}, "valeu"),
        ({"check": lambda value: True}, "the value and the previous one"),
        ({"alert": "nobody"}, "alert: "),
        ({"alert": "https://example.com/T0KEN"}, "^alert: the https:// URL is not a valid Apprise URL. For"),
    ],
)
def test_an_invalid_edit_changes_nothing(shared, change, message):
    job = shared.schedule("fixed", abs, -1, cron="0 17 * * 1", paused=True)
    with pytest.raises(jobdsl.Error, match=message):
        job.update(priority=7, **change)
    assert job.get_priority() == 4


@pytest.mark.parametrize(
    "entries",
    [
        ["a@example.com", "json://example.com/hook"],
        ["json://example.com/hook", "a@example.com", "b@example.com", "$HOOK"],
        ["$HOOK", "a@example.com"],
        ["json://me:pw@example.com", "mailtos://me:pw@example.com?to=a@example.com,b@example.com"],
    ],
)
@pytest.mark.parametrize("separator", [",", ", "])
def test_one_string_may_list_several_alerts(entries, separator):
    assert make_options({"alert": separator.join(entries)}, lambda: "UTC").alert == tuple(entries)


def test_an_editor_can_complete_every_option():
    assert set(Options.__struct_fields__) <= set(JobOptions.__annotations__)


def test_editing_a_job_that_runs_once_does_not_run_it(shared):
    later = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    job = shared.create_job("once", dict, at=later).update(retries=1)
    assert job.get_schedule_date() == later
    assert job.update(at=later + timedelta(days=1)).get_schedule_date() == later + timedelta(days=1)


def test_a_script_edits_a_job(shared):
    shared.run("def f(): 1\nscheduleJob(`s, '', f, 17:00m, 2090.01.01, 2090.12.31, 'W', 1..5, due=18:00m, retries=1)")
    changes = shared.run('updateJob(`s, at=17:30m, check=<value > 0>, due=2H, retries="", alert=["a@example.com"])')
    assert [line.partition(" (")[0] for line in changes[1:]] == [
        "retries: dropped",
        "alert: a@example.com",
        "due: 2h",
        "check: value > 0",
    ]
    assert get_job_keywords(shared.job("s").view.job).items() >= {"at": "17:30", "on": "mon-fri"}.items()


def test_a_job_can_be_updated_to_its_moved_directory(session, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "eod.py").write_text("import os\n[os.getcwd(), book, days]\n")
    job = session.schedule("eod", "old/eod.py", directory="old", parameters={"book": "fx", "days": 1})
    (tmp_path / "old").rename(tmp_path / "new")
    assert "is missing" in session.job("eod").view.job.problem
    job.update(directory="new", python=sys.executable, parameters={"days": 5})
    assert job.view.job.problem == ""
    assert session.get_run(job.run()).result() == [str(tmp_path / "new"), "fx", 5]


@pytest.mark.parametrize("body", ["eod.py", "desk_rules.total"])
def test_a_job_reports_a_missing_module(session, tmp_path, monkeypatch, body):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "desk_rules", raising=False)
    (tmp_path / "desk_rules.py").write_text("def total(): return 1\n")
    (tmp_path / "eod.py").write_text("import os\nfrom desk_rules import total\ntotal()\n")
    assert session.schedule("eod", body).view.job.problem == ""
    (tmp_path / "desk_rules.py").unlink()
    assert session.job("eod").view.job.problem == f"Its module {tmp_path}/desk_rules.py is missing."
    (tmp_path / "eod.py").write_text("1\n")
    assert bool(session.job("eod").view.job.problem) == (body != "eod.py")


@pytest.mark.parametrize(
    "statement",
    [
        "import os, desk.rules as r  # ours",
        "from desk import rules",
        "from desk import (\n    fees,  # a, b\n    rules,\n)",
    ],
)
def test_every_form_of_import_names_a_module(shared, tmp_path, statement):
    (tmp_path / "desk").mkdir()
    (module := tmp_path / "desk" / "rules.py").touch()
    (tmp_path / "eod.py").write_text(statement)
    shared.schedule("imports", tmp_path / "eod.py")
    module.unlink()
    assert shared.job("imports").view.job.problem == f"Its module {module} is missing."
