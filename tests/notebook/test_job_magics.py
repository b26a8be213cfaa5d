"""The magics that schedule files, and edit, run and move jobs."""

import re
from datetime import date
from pathlib import Path

import nbformat
import pytest

import jobdsl
from jobdsl.notebook.notification_card import build_notification_card


def get_fields(card):
    return {field.label: field.text for field in card.fields}


def test_a_file_is_scheduled_edited_and_run(notebook):
    Path("my pnl.dos").write_text("factor * 2")
    card = notebook("%scheduleJob pnl 'my pnl.dos' --at 17:00 --retries 2 -p factor=3  # it's nightly")
    assert (card.badges, get_fields(card)["Schedule"]) == (["new"], "at 17:00 every day")

    card = notebook("%editJob pnl --at 17:30 --due 18:00 --topic '# desk' --unset retries")
    options = card.handle.view.job.options
    assert (options.due, options.retries, options.topic) == ("18:00", 0, "# desk")
    assert "was at 17:00" in get_fields(card)["Changed"]

    assert notebook("%runJob pnl").handle.result() == 6
    run = notebook("%runJob pnl -p factor=5 --date 2026-03-02").handle
    assert (run.result(), run.record().date) == (10, date(2026, 3, 2))
    assert notebook("%getJobReturn pnl --run") == 6
    assert notebook("%submitJob 'my pnl.dos' --name once -p factor=4").handle.result() == 8


def test_the_next_step_on_a_card_resolves_the_day(notebook):
    session = notebook.magics.session
    Path("load.dos").write_text('day = today()\nthrow "no file"')
    notebook("%scheduleJob load load.dos --at 17:00 --start 2099-01-01")
    notebook("%%scheduleJob report --after load\ntoday()")
    preview = notebook("%backfillJob load --from 2026-03-02 --until 2026-03-20 --downstream --dry-run")
    assert get_fields(preview)["Plan"].splitlines()[-2:] == [
        "load    2026-03-20  Fri 2026-03-20 17:00:00 UTC",
        "report  2026-03-20  Fri 2026-03-20 17:00:00 UTC",
    ]
    assert session.runs() == []
    for run in notebook("%rerunJob load --date 2026-03-02 --downstream").handle.runs:
        session.get_run(run, latest=False).wait()

    inspect_magic, rerun_magic = re.findall("`(%.*?)`", build_notification_card().fields[0].text)
    assert f"`{rerun_magic}`" in get_fields(notebook(inspect_magic))["Next"]
    Path("load.dos").write_text("today()")
    runs = notebook(rerun_magic).handle.runs
    assert [session.get_run(run, latest=False).result() for run in runs] == [date(2026, 3, 2)] * 2
    assert get_fields(notebook(inspect_magic))["Run again as"] == f"{runs[0]} (Finished)"


def test_jobs_are_exported_and_applied(notebook):
    notebook("%%scheduleJob eod --at 17:00 --check 'value > 0'\n6 * 7")
    assert get_fields(notebook("%exportJobs jobs.toml"))["Jobs"] == "eod"
    Path("jobs.toml").write_text(Path("jobs.toml").read_text().replace("17:00", "18:00"))
    assert get_fields(notebook("%applyJobs jobs.toml --dry-run"))["eod"].startswith("updated\nschedule: at 18:00")
    changes = [get_fields(notebook("%applyJobs jobs.toml"))["eod"].split()[0] for _ in range(2)]
    assert changes == ["updated", "unchanged"]
    assert notebook("%runJob eod").handle.result() == 42


def test_a_notebook_that_schedules_itself_does_not_do_so_in_its_runs(notebook):
    cells = ["%load_ext jobdsl", "%scheduleJob own own.ipynb --at 17:00", "%submitJob own.ipynb"]
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), "own.ipynb")
    notebook(cells[1])
    notebook("%editJob own --at 18:00")
    for line in ("%runJob own", cells[2]):
        notebook(line).handle.result()
    session = notebook.magics.session
    assert len(session.runs()) == 2
    assert [view.job.schedule.describe() for view in session.jobs("own")] == ["at 18:00 every day"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%scheduleJob eod absent.ipynb --at 17:00", "does not exist"),
        ("%scheduleJob eod --at 17:00", "Missing argument 'FILE'"),
        ("%editJob eod", "Specify at least one option to change"),
        ("%rerunJob eod --from 2026-03-02", "Specify either --date, or both"),
    ],
)
def test_invalid_arguments_are_rejected(notebook, line, message):
    notebook("%%scheduleJob eod --at 17:00\n1")
    with pytest.raises(jobdsl.Error, match=message):
        notebook(line)
