"""Stale and ad hoc runs in the magics, on their cards and in mailed reports."""

from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from jobdsl.display.email_report import EmailReport


def get_fields(card):
    return {field.label: field.text for field in card.fields}


def wait_for_runs(session, card):
    return [session.get_run(run_id).wait().name for run_id in card.handle.runs]


@pytest.fixture
def pipeline(notebook):
    session = notebook.magics.session
    Path("day.dos").write_text("factor = 1\ndayOfMonth(today()) * factor")
    notebook("%scheduleJob load day.dos --at 17:00 --start 2099-01-01")
    notebook("%scheduleJob pnl day.dos --after load")
    wait_for_runs(session, notebook("%backfillJob load --from 2026-03-02 --until 2026-03-04 --downstream"))
    return session


def test_stale_results_are_marked_and_repeated(notebook, pipeline, capsys):
    assert wait_for_runs(pipeline, notebook("%rerunJob load --from 2026-03-02 --until 2026-03-03")) == ["load"] * 2
    card = notebook("%job pnl --date 2026-03-02")
    assert card.badges == ["Finished", "stale"]
    assert get_fields(card)["Stale"].startswith("load for 2026-03-02 was run again")
    assert get_fields(notebook("%job pnl"))["Job"] == "Stale: 2026-03-02, 2026-03-03."
    assert notebook("%getJobReturn pnl --date 2026-03-02") == 2
    assert "Stale: load for 2026-03-02" in "".join(capsys.readouterr())
    report = EmailReport(card.handle.id, "pnl: Finished")
    report.add_run(card.handle)
    assert [warning[:26] for warning in report.warnings] == ["Stale: load for 2026-03-02"]

    assert get_fields(notebook("%rerunJob --stale --dry-run"))["Plan"].count("pnl") == 2
    assert wait_for_runs(pipeline, notebook("%rerunJob --stale")) == ["pnl"] * 2
    assert get_fields(notebook("%rerunJob pnl --stale"))["Plan"] == "Nothing is left to run."


def test_an_ad_hoc_run_is_marked_and_reaches_dependents_on_request(notebook, pipeline):
    card = notebook("%runJob load -p factor=10 --date 2026-03-02 --downstream")
    assert (card.badges, get_fields(card)["Parameters"]) == (["submitted", "ad hoc"], "factor = 10")
    pipeline.get_run(dependent_id := pipeline.runs("pnl")[-1].id).wait()
    assert notebook(f"%job {dependent_id}").badges == ["Finished", "ad hoc"]
    (run_id,) = notebook(f"%rerunJob {card.handle.id}").handle.runs
    assert (pipeline.get_run(run_id).result(), notebook("%getJobReturn load --date 2026-03-02")) == (20, 2)


@pytest.mark.slow
def test_a_scheduled_notebook_does_not_repeat_its_own_stale_runs(session):
    Path("day.dos").write_text("today()")
    nbformat.write(new_notebook(cells=[new_code_cell("%load_ext jobdsl\n%rerunJob --stale")]), "report.ipynb")
    load = session.schedule("load", "day.dos")
    session.schedule("report", "report.ipynb", after="load")
    load.run("2026-03-02")
    session.get_run("report").wait()
    session.get_run(load.rerun("2026-03-02").runs[0]).wait()
    load.run("2026-03-03")
    run = session.get_run("report", "2026-03-03")
    run.wait()
    assert ("re-run stale results was ignored" in run.log(), len(session.runs("report"))) == (True, 2)
