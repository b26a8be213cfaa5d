"""Jobs with the option `kernel`. The kernel uses the tests' interpreter, but cannot import jobdsl."""

import json
import sys
from datetime import date
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from jobdsl.serialization import TextParameter

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(home, tmp_path, monkeypatch):
    (directory := tmp_path / "jupyter/kernels/other").mkdir(parents=True)
    (directory / "jobdsl.py").write_text("raise ImportError('not here')")
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    variables = {"PYTHONPATH": str(directory), "IPYTHONDIR": str(tmp_path / "ipython"), "DESK": "fx"}
    spec = {"argv": command, "display_name": "Other", "language": "python", "env": variables}
    (directory / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    return directory


def test_a_notebook_gets_its_parameters_and_returns_its_value(session, kernel):
    cells = [
        new_code_cell("sym = '000001'\nrun_date = None", metadata={"tags": ["parameters"]}),
        new_code_cell("import os\nprint('desk', os.environ['DESK'])\nout = open('out', 'w')\nout.write(sym)"),
        new_code_cell("import threading\nthreading.Timer(0.5, print, ['late']).start()\nsym, run_date"),
    ]
    nbformat.write(new_notebook(cells=cells), "report.ipynb")
    run = session.submit("report.ipynb", kernel="other", parameters={"sym": TextParameter("600519", 600519)})
    assert run.result(120) == ("600519", run.record().date)
    assert Path("out").read_text() == "600519"
    assert [line[27:] for line in run.log().splitlines()[1:]] == ["desk fx", "late", "The job is done."]
    assert "ipykernel" in run.record().packages and "jobdsl" not in run.record().packages
    assert "sym = '600519'" in nbformat.reads(run.read_file(".ipynb").decode(), 4).cells[1].source


def test_a_python_file_keeps_its_defaults_types_and_its_line_numbers(session, kernel):
    Path("eod.py").write_text("import datetime\nday = datetime.date.min\nn = 1\n\n(__file__[-6:], day, 1 // n)\n")
    day = {"day": TextParameter("2027-01-04", "2027-01-04")}
    valid_run, failing_run = (session.submit("eod.py", kernel="other", parameters=day | {"n": n}) for n in (1, 0))
    assert valid_run.result(120) == ("eod.py", date(2027, 1, 4), 1)
    assert failing_run.wait(120).error.startswith("eod.py, line 5: (__file__[-6:], day, 1 // n) -> ZeroDivisionError")


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("exit(3)", "job.py, line 2: exit(3) -> SystemExit: 3"),
        ("sys.exit('0')", "job.py, line 2: sys.exit('0') -> SystemExit: 0"),
        ("quit()", ""),
    ],
)
def test_a_python_file_stops_at_an_exit(session, kernel, statement, error):
    Path("job.py").write_text(f"import atexit, sys; atexit.register(print, 'from atexit')\n{statement}\nprint('after')")
    run = session.submit("job.py", kernel="other")
    record = run.wait(120)
    assert (record.state, record.error.partition("\n")[0]) == ("Error" if error else "Finished", error)
    messages = [line[27:] for line in run.log().splitlines()]
    assert "after" not in messages
    assert error or "from atexit" in messages


def test_spawned_children_of_a_python_file_get_its_parameters(session, kernel):
    Path("job.py").write_text("""
from __future__ import annotations
import multiprocessing
book = "all"
label: Undefined = book.upper()
size = 1
def get_parameters():
    return label, size, extra, __file__[-6:]
def call_in_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(get_parameters).get(60)
[call_in_pool(method) for method in ("spawn", "forkserver")] if __name__ == "__main__" else None
""")
    run = session.submit(
        "job.py", kernel="other", parameters={"book": "fx", "size": TextParameter("2", "2"), "extra": [1]}
    )
    assert run.result(120) == [("FX", 2, [1], "job.py")] * 2


def test_a_python_file_has_all_its_module_annotations(session, kernel):
    Path("job.py").write_text("""
import __main__, typing
size: int = 1
if not size:
    skipped: bytes = b""
book: Book = "all"
Book = str
typing.get_type_hints(__main__) == {"size": int, "book": str}
""")
    assert session.submit("job.py", kernel="other", parameters={"size": 2}).result(120) is True


def test_the_value_of_a_python_file_is_not_rendered(session, kernel):
    Path("job.py").write_text("get_ipython().display_formatter.formatters['text/html'].for_type(int, len)\n42")
    assert session.submit("job.py", kernel="other").result(120) == 42


def test_a_kernel_that_cannot_start_reports_its_output(session, kernel):
    (kernel / "ipykernel_launcher.py").write_text("raise SystemExit('this kernel is broken')")
    Path("job.py").write_text("1")
    assert "this kernel is broken" in session.submit("job.py", kernel="other").wait(120).error
