"""Which worker gets a run, and which files the run has there."""

import os
import time
from pathlib import Path

import nbformat
import pytest
from support import wait_until

import jobdsl
from jobdsl.api.provenance import read_module_source
from jobdsl.scheduling.programs import Body, Environment, Program
from jobdsl.workers.dask import file_transfer


def test_options_select_the_worker_and_priority_orders_runs(session, tmp_path, monkeypatch):
    def get_worker_and_token():
        return os.environ.get("WORKER"), os.environ.get("API_TOKEN")

    def block_until_gate():
        print("holding")
        while not Path("gate").exists():
            time.sleep(0.01)

    monkeypatch.setenv("API_TOKEN", "kept at home")
    assert session.submit(get_worker_and_token, local=True, env="API_TOKEN").result(60) == (None, "kept at home")
    unschedulable = [session.submit(get_worker_and_token, resources={"TPU": 1}) for _ in range(3)]
    assert {session.submit(get_worker_and_token, resources={"GPU": 1}).result(60) for _ in range(4)} == {("gpu", None)}
    assert session.status().fault == "Runs wait for a Dask worker with the resources {'TPU': 1.0}."
    assert [run.cancel() for run in unschedulable] == ["Cancelled"] * 3
    assert session.status().fault == ""

    wait_until(lambda: session.status().workers == 4)
    blocking_runs = [session.submit(block_until_gate), session.submit(block_until_gate)]
    wait_until(lambda: all("holding" in run.log() for run in blocking_runs))
    runs = [session.submit(time.monotonic, priority=priority) for priority in (1, 7, 4, 2)]
    runs[3].set_priority(8)
    blocking_runs[0].cancel()
    assert sorted(runs, key=lambda run: run.result(60)) == [runs[3], runs[1], runs[2], runs[0]]
    (tmp_path / "gate").touch()
    assert blocking_runs[1].wait(60).state == "Finished"


@pytest.fixture
def project(home, tmp_path, monkeypatch):
    """A directory that only the host can see, because its path resolves through the caller's working directory."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("/")
    directory = Path(f"/proc/self/cwd{tmp_path}/project")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("JOBDSL_DATA", str(directory / "data"))
    return directory


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_files_are_sent_to_a_worker_that_cannot_see_them(project, session, home):
    files = {
        "job.py": "import jobdsl, helper, os, pathlib\n"
        "here = pathlib.Path(__file__).parent\n"
        "child = jobdsl.connect().submit(helper.double, 4)\n"
        "local = jobdsl.connect().submit(helper.double, 5, local=True)\n"
        "child.result(), local.result(), sorted(os.listdir(here))",
        "helper.py": "from rates import fx\ndef double(x): return fx.RATE * x",
        "rates/__init__.py": "",
        "rates/fx.py": "RATE = 2",
        "unrelated.py": "",
        "job.dos": "use near::by\nuse far\nbeside() + stocked() + viewed()",
        "near/by.dos": "module near::by\ndef beside(): 100",
        "tables.dos": 'database("dfs://d", VALUE, 0..1)',
        "shared.dos": "select * from quotes",
        "views.dos": "def other(): 1\naddFunctionView(other)",
    }
    write_files(project, files)
    write_files(home, {"modules/far.dos": "module far\ndef stocked(): 20"})
    session.run("def viewed(): 3\naddFunctionView(viewed)")
    child, local, file_names = session.submit(project / "job.py").result(60)
    assert (child, local, set(file_names) - {"__pycache__"}) == (8, 10, {"helper.py", "job.py", "rates"})
    session.suspend_queue()
    script, tables, shared, views = (
        session.submit(project / f"{name}.dos", resources={"GPU": 1}) for name in ("job", "tables", "shared", "views")
    )
    write_files(home, {"modules/far.dos": "module far\ndef stocked(): 40"})
    session.resume_queue()
    assert script.result(60) == 143
    assert {path: read_module_source(script, path) for path in script.record().module_hashes} == {
        str(project / "near/by.dos"): files["near/by.dos"],
        str(home / "modules/far.dos"): "module far\ndef stocked(): 40",
    }
    with pytest.raises(jobdsl.JobFailed, match=r"cannot see the stored tables in .*project/data\. Set `data`"):
        tables.result(60)
    with pytest.raises(jobdsl.JobFailed, match="If that is a shared table: this Dask worker cannot see"):
        shared.result(60)
    with pytest.raises(jobdsl.JobFailed, match="cannot change the home's views"):
        views.result(60)


def test_a_notebook_is_sent_and_its_executed_copy_is_returned_as_it_runs(project, session):
    cells = [
        "import jobdsl, helper\nprint(helper.WORD, jobdsl.current_job().get_name())",
        "import time; time.sleep(600)",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), project / "report.ipynb")
    write_files(project, {"helper.py": "WORD = 'hello'"})
    run = session.submit(project / "report.ipynb")
    wait_until(lambda: b"hello report" in (run.read_file(".ipynb") or b"") or not run.record().active)
    assert run.cancel() == "Aborted"
    assert nbformat.reads(run.read_file(".ipynb").decode(), 4).cells[0].outputs[0].text == "hello report\n"
    assert "hello report" in run.log()


def test_files_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file_transfer, "MAX_BYTES", 100)
    write_files(tmp_path, {"small.py": "import large", "large.py": "#" * 100})
    program = Program(Body("python", b"small", "small"), Environment("python", str(tmp_path), (), ()))
    with pytest.raises(jobdsl.Error, match=r"over the limit .* the largest is .*/large\.py"):
        file_transfer.collect_run_files(program, [])


def test_each_remote_run_has_its_own_process_its_check_and_its_charts(session):
    def draw():
        import matplotlib.pyplot as plt

        plt.plot([1, 2])
        plt.show()
        return os.getpid()

    runs = [session.submit(draw, check=lambda value, previous: value < 0) for _ in range(3)]
    assert [run.wait(120).failure for run in runs] == ["check"] * 3
    assert len({run.record().value for run in runs}) == 3
    assert all(b"PNG" in run.read_file(".charts") for run in runs)
