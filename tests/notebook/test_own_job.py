"""A scheduled notebook that contains the cells that manage its own job."""

from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import jobdsl

CONNECT_CELL = "%load_ext jobdsl\nimport jobdsl\nsession = jobdsl.connect()"
IGNORED_CELLS = [
    "%runJob report",
    "%rerunJob report --date 2026-03-02",
    "%backfillJob report --from 2026-03-02 --until 2026-03-03 --force",
    "%editJob report --at 01:00",
    "%scheduleNotebook --at 02:00",
    "%scheduleJob twin report.ipynb --at 03:00",
    "%submitJob report.ipynb",
    "%applyJobs jobs.toml --prune",
    "%getJobMessage report -f",
    "%getJobReturn report",
    "%getJobReturn report --wait",
    "%runJob load",
    "session.schedule('report', 'report.ipynb', at='04:00').get_name()",
    "session.job('report').update(retries=5)",
    "session.job('report').run()",
    "assert session.get_run('report').result() is None",
    "session.run('runJob(`report)')",
]


def write_report(*cells):
    nbformat.write(new_notebook(cells=[*map(new_code_cell, cells)]), "report.ipynb")


def test_calls_that_manage_the_notebook_itself_are_ignored_and_logged(session):
    write_report(CONNECT_CELL, *IGNORED_CELLS)
    Path("load.dos").write_text("1")
    session.schedule("load", "load.dos")
    job = session.schedule("report", "report.ipynb", after="load")
    session.export("jobs.toml")
    settings = job.update(retries=1, retry_delay=0).settings()
    session.job("load").run()
    run = session.get_run("report")
    run.result(30)
    assert run.log().count("was ignored, because this is a run of the notebook itself") == len(IGNORED_CELLS)
    assert (job.settings(), len(session.runs()), session.jobs("twin")) == (settings, 2, [])


def test_earlier_runs_rescheduling_and_other_jobs_still_work(session):
    write_report("41")
    job = session.schedule("report", "report.ipynb")
    session.get_run(job.run("2026-03-02")).result(120)
    Path("other.dos").write_text("1")
    write_report(
        CONNECT_CELL,
        "%scheduleJob other other.dos\n%runJob other",
        "import datetime\njobdsl.current_job().reschedule(datetime.date(2099, 1, 1))",
        "earlier = %getJobReturn report --date 2026-03-02\nearlier + session.get_run('other').result()",
    )
    run = session.get_run(job.run())
    assert (run.result(120), job.get_schedule_date().year) == (42, 2099)
    assert "ignored" not in run.log()


@pytest.mark.slow
def test_a_command_in_the_notebook_does_not_trigger_it(session):
    write_report("import sys\n!{sys.executable} -m jobdsl trigger report")
    run = session.get_run(session.schedule("report", "report.ipynb").run())
    run.result(120)
    assert ("was ignored" in run.log(), len(session.runs())) == (True, 1)


@pytest.mark.slow
@pytest.mark.parametrize("last_cell", ["%jobs", "%job report", "session.job('report')"])
def test_a_notebook_may_end_with_the_dashboard_a_card_or_a_handle(session, last_cell):
    write_report(CONNECT_CELL, last_cell)
    run = session.get_run(session.schedule("report", "report.ipynb").run())
    assert run.result(120) is None and "Note:" not in run.log()


@pytest.mark.slow
def test_a_notebook_keeps_the_figures_that_it_shows(session):
    write_report(
        "import matplotlib.pyplot as plt\nfigure = plt.figure()\nplt.plot([1, 2])\nfigure.show()",
        "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2])).show()",
    )
    run = session.submit("report.ipynb")
    run.result(120)
    cells = nbformat.reads(run.read_file(".ipynb").decode(), 4).cells
    for cell, mime_type in zip(cells, ["image/png", "application/vnd.plotly.v1+json"], strict=True):
        assert any(mime_type in output.get("data", ()) for output in cell.outputs)


def test_the_open_notebook_is_scheduled_in_its_own_directory(notebook, tmp_path):
    with pytest.raises(jobdsl.Error, match="notebook file was not found"):
        notebook("%scheduleNotebook --at 17:30")
    (path := tmp_path / "desk/my report.ipynb").parent.mkdir()
    nbformat.write(new_notebook(), path)
    notebook.shell.user_ns["__session__"] = str(path)
    card = notebook("%scheduleNotebook --at 17:30")
    fields = {field.label: field.text for field in card.fields}
    assert (card.title, fields["File"], fields["Directory"]) == ("my report", str(path), str(path.parent))
    assert "reads the saved file" in card.warnings[0]
