"""What a run records about its inputs and its code."""

import json
import os
import signal
import subprocess
from datetime import UTC, date, datetime
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import run_jobdsl, wait_until

import jobdsl
from jobdsl.api.provenance import compare_with_baseline, describe_provenance, read_module_source
from jobdsl.scheduling.requests import ListRuns

DAY = date(2024, 1, 2)
READER_SOURCE = """
import jobdsl, helpers
session = jobdsl.connect()
session.table("dfs://desk", "prices").read("day = 2024.01.02")
session.get_run("upstream").result()
"""
FORKED_READER_SOURCE = f"""
import multiprocessing
multiprocessing.get_context("fork").Process(target=exec, args=[{READER_SOURCE!r}]).start()
"""


def run_git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def run_job(session, job):
    handle = session.get_run(job.run())
    handle.result(60)
    return handle


@pytest.mark.parametrize(
    ("file_name", "source", "options"),
    [
        ("reader.py", READER_SOURCE, {}),
        pytest.param("reader.py", FORKED_READER_SOURCE, {}, marks=pytest.mark.slow),
        pytest.param("reader.ipynb", READER_SOURCE, {}, marks=pytest.mark.slow),
        pytest.param("reader.ipynb", READER_SOURCE, {"kernel": "python3"}, marks=pytest.mark.slow),
    ],
    ids=["file", "child process", "notebook", "installed kernel"],
)
def test_a_run_records_its_tables_results_and_modules(session, file_name, source, options):
    frame = pd.DataFrame({"day": [DAY], "px": [1.0]})
    session.create_table("dfs://desk", "prices", frame, partition_by="day").append(frame)
    upstream = session.submit(abs, -1, name="upstream")
    helpers = Path("helpers.py").absolute()
    helpers.write_text("SCALE = 1\n")
    is_notebook = file_name.endswith(".ipynb")
    Path(file_name).write_text(nbformat.writes(new_notebook(cells=[new_code_cell(source)])) if is_notebook else source)
    handle = session.submit(file_name, **options)
    handle.result(60)
    run = handle.record()
    assert [(use.table, use.access, use.date_ranges) for use in run.tables] == [
        ("dfs://desk/prices", "read", ((DAY, DAY),))
    ]
    assert (run.results_read, list(run.module_hashes)) == ((upstream.id,), [str(helpers)])
    assert read_module_source(handle, str(helpers)) == "SCALE = 1\n"


def test_a_script_records_its_modules_and_results_but_not_the_previous_value_of_its_check(session):
    Path("scales.dos").write_text("module scales\ndef getScale() { return 2 }")
    Path("total.dos").write_text("use scales\ngetScale() * getJobReturn(`upstream, true)")
    session.run("submitJob(`upstream, '', abs, -1)")
    job = session.schedule("total", "total.dos", check="isVoid(previous) ? true : value == previous")
    for _ in range(2):
        run = run_job(session, job).record()
        assert (run.results_read, list(run.module_hashes)) == (("upstream",), [str(Path("scales.dos").absolute())])


def test_the_recorded_source_is_the_one_that_was_imported(session):
    Path("helpers.py").write_text("SCALE = 1\n")
    Path("edit.py").write_text("import helpers\nopen(helpers.__file__, 'w').write('SCALE = 2')")
    handle = session.submit("edit.py")
    (path,) = handle.wait(60).module_hashes
    assert read_module_source(handle, path) == "SCALE = 1\n"


def test_a_comparison_shows_a_change_of_a_module_and_of_the_work_tree(session):
    Path("helpers.py").write_text("SCALE = 1\nURL = 'postgres://desk:hunter2secret@db'\n")
    Path("factor.py").write_text("import helpers\n2 * helpers.SCALE")
    run_git("init")
    run_git("add", "helpers.py", "factor.py")
    run_git("commit", "-m", "Add the job")
    job = session.schedule("factor", "factor.py")
    first, second = (run_job(session, job) for _ in range(2))
    assert (first.record().git_commit, first.record().git_dirty) == (run_git("rev-parse", "HEAD"), False)
    assert compare_with_baseline(second).lines == []
    assert len(list(session.home.module_sources.iterdir())) == 1

    Path("helpers.py").write_text(Path("helpers.py").read_text().replace("1", "100", 1))
    third = run_job(session, job)
    baseline, lines = compare_with_baseline(third)
    assert baseline.id == second.id
    assert {"-SCALE = 1", "+SCALE = 100"} <= set(lines) and "hunter2secret" not in "".join(lines)
    assert describe_provenance(third)["Commit"][0].endswith("with uncommitted changes")

    run_git("commit", "-am", "Change the scale")
    run = run_job(session, job).record()
    assert (run.git_commit, run.git_dirty) == (run_git("rev-parse", "HEAD"), False)


def test_show_prints_the_provenance_of_a_date_and_a_purge_deletes_only_unused_sources(session):
    Path("factor.py").write_text("import helpers\n2 * helpers.SCALE")
    job = session.schedule("factor", "factor.py")
    handles = []
    for scale in (1, 100):
        Path("helpers.py").write_text(f"SCALE = {scale}")
        handles.append(session.get_run(job.run(DAY)))
        handles[-1].result(60)
    output = run_jobdsl("show", "factor", "--date", DAY).stdout
    assert f"Changed since {handles[0].id}" in output and "+SCALE = 100" in output
    details = json.loads(run_jobdsl("show", handles[1].id, "--json").stdout)
    assert (details["baseline"], details["module_hashes"]) == (handles[0].id, handles[1].record().module_hashes)

    session.purge(datetime.fromtimestamp(handles[1].record().started / 1e6, UTC))
    assert [path.read_text() for path in session.home.module_sources.iterdir()] == ["SCALE = 100"]


def rewrite_and_die():
    jobdsl.connect().run("delete from loadTable('dfs://desk', `prices) where day = 2024.01.02")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("is_interactive", [False, True])
def test_a_rewrite_that_no_outcome_reports_makes_its_readers_stale(session, is_interactive):
    frame = pd.DataFrame({"day": [DAY, date(2024, 1, 3)], "px": [1.0, 2.0]})
    table = session.create_table("dfs://desk", "prices", frame, partition_by="month(day)")
    table.append(frame)
    Path("total.dos").write_text("exec sum(px) from loadTable('dfs://desk', `prices) where day = today()")
    job = session.schedule("total", "total.dos")
    assert [session.get_run(job.run(day)).result(60) for day in frame.day] == [1, 2]
    if is_interactive:
        table.replace(frame[:1], "day = 2024.01.02")
    else:
        assert session.submit(rewrite_and_die).wait(60).failure == "died"
    stale_runs = wait_until(lambda: session.request(ListRuns("total", stale=True)))
    assert [run.date for run in stale_runs] == [DAY]
