"""A restatement and its repair, through the command line and scripts, with real workers."""

import json
import shlex

import pytest
from click.testing import CliRunner

from jobdsl.cli.app import main

REPORT_SOURCE = 'import jobdsl\njobdsl.current_job().inputs["load"].result()'


def run_command(line, exit_code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture
def pipeline(session, tmp_path):
    (tmp_path / "price").write_text("1")
    (tmp_path / "load.py").write_text('scale = 1\nrun_date\nscale * int(open("price").read())')
    (tmp_path / "report.py").write_text(REPORT_SOURCE)
    run_command("schedule load load.py --at 17:00")
    run_command("schedule report report.py --after load")
    return session


def test_a_restatement_is_listed_and_repaired(pipeline, tmp_path):
    preview = run_command("rerun load --from 2026-01-05 --until 2026-01-06 --downstream --dry-run").stdout
    assert [line.split()[:2] for line in preview.splitlines()] == [
        [name, day] for day in ("2026-01-05", "2026-01-06") for name in ("load", "report")
    ]
    run_command("backfill load --from 2026-01-05 --until 2026-01-06 --downstream")
    (tmp_path / "price").write_text("10")
    run_command("rerun load --date 2026-01-05 --wait")
    (row,) = json.loads(run_command("runs --stale --json").stdout)
    assert (row["name"], row["date"]) == ("report", "2026-01-05")
    assert row["stale"].startswith("load for 2026-01-05 was run again")
    assert "Stale: 2026-01-05." in run_command("jobs").stdout
    assert "Stale: load" in run_command("result report --date 2026-01-05").stderr
    assert pipeline.run("exec jobName from getJobRuns(stale=true)").tolist() == ["report"]
    run_command("rerun --stale --wait")
    assert [pipeline.get_run("report", day).result() for day in ("2026-01-05", "2026-01-06")] == [10, 1]
    assert "Nothing to do" in run_command("rerun --stale").stdout


def test_a_what_if_reaches_dependents_only_on_request_and_is_repeated_as_it_was(pipeline):
    run_command("trigger load -p scale=7 --date 2026-01-05 --downstream --wait")
    assert pipeline.get_run("report").result() == 7
    assert "no run for 2026-01-05" in run_command("result report --date 2026-01-05", exit_code=1).stderr
    run_command("rerun load --wait")
    assert [run.is_ad_hoc for run in pipeline.runs(date="2026-01-05")] == [True] * 3
    assert pipeline.get_run("load").result() == 7


def test_a_script_reads_its_inputs(session):
    session.run("""
        def getDay(): dayOfMonth(today())
        def sumWeek(): sum(each(getJobReturn, currentJob().getInputs()["load@week"]))
        serviceJob(`load, getDay, "0 0 17 ? * MON-FRI")
        serviceJob(`week, sumWeek, "0 0 18 ? * TUE", after="load@week")
    """)
    planned_names = session.run("exec jobName from rerunJob(`load, 2026.01.05, 2026.01.06, downstream=true)")
    assert planned_names.tolist() == ["load", "load", "week"]
    assert session.get_run("week", "2026-01-06").result() == 11


@pytest.mark.slow
def test_one_command_repairs_the_readers_of_a_date_that_a_rerun_rewrites_unexpectedly(pipeline, tmp_path):
    table_source = 'import datetime, jobdsl, pandas\ntable = jobdsl.connect().table("dfs://desk", "forecasts")\n'
    (tmp_path / "report.py").write_text(
        f"{table_source}day = run_date + datetime.timedelta(days=1)\n"
        'frame = pandas.DataFrame({"date": [day], "px": [jobdsl.current_job().inputs["load"].result()]})\n'
        'table.replace(frame, "date = day", variables={"day": day})'
    )
    (tmp_path / "reader.py").write_text(f'{table_source}table.read("date = day", variables={{"day": run_date}}).px[0]')
    pipeline.create_table("dfs://desk", "forecasts", {"date": "DATE", "px": "LONG"}, partition_by="date")
    run_command("schedule reader reader.py --at 18:00")
    run_command("backfill load --from 2026-01-05 --until 2026-01-05 --downstream")
    run_command("backfill reader --from 2026-01-06 --until 2026-01-06")
    (tmp_path / "price").write_text("10")
    run_command("rerun load --date 2026-01-05 --wait")
    run_command("rerun --stale --wait")
    assert pipeline.get_run("reader", "2026-01-06").result() == 10
    assert pipeline.runs(stale=True) == []
