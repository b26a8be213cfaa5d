from datetime import date
from pathlib import Path

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import is_alive, kill_home_processes, wait_until

import jobdsl
from jobdsl.serialization import TextParameter


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """A session for the whole module, because a worker's first notebook is slow."""
    directory = tmp_path_factory.mktemp("notebooks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("JOBDSL_BACKGROUND", "false")
        patch.setenv("JOBDSL_WORKERS", "2")
        with jobdsl.connect(directory / "home") as session:
            session.home.create()
            session.home.env_file.write_text(f"IPYTHONDIR={directory / 'ipython'}\nAPI_TOKEN=tok_AAA111")
            yield session
    kill_home_processes(directory / "home")


def write_notebook(name, parameters, *cells, language="python"):
    notebook = new_notebook(metadata={"kernelspec": {"name": "any", "display_name": "any", "language": language}})
    notebook.cells = [new_code_cell(parameters, metadata={"tags": ["parameters"]}), *map(new_code_cell, cells)]
    nbformat.write(notebook, f"{name}.ipynb")
    return f"{name}.ipynb"


def read_executed_cells(run):
    notebook = nbformat.reads(run.read_file(".ipynb").decode(), 4)
    nbformat.validate(notebook)
    return notebook.cells


def test_parameters_log_value_and_copy(session):
    path = write_notebook(
        "report",
        "book = 'none'\nrun_date = None",
        "print('Book', book)\nleft_open = open('out.txt', 'w')\nleft_open.write(book)",
        "import jobdsl\nbook, run_date, jobdsl.current_job().run_id, jobdsl.connect().whoami(), extra",
    )
    book = "f'x\"\n"
    run = session.submit(path, parameters={"book": book, "extra": range(3)})
    assert run.result() == (book, run.record().date, run.id, "admin", range(3))
    assert "Book f'x" in run.log()
    assert Path("out.txt").read_text() == book
    assert "ipykernel" in run.record().packages
    cells = read_executed_cells(run)
    assert cells[1].metadata.tags == ["injected-parameters"]
    assert f"book = {book!r}\n# extra was given a range." in cells[1].source
    assert [cell.execution_count for cell in cells] == [1, None, 2, 3]


def test_typed_parameters_take_the_types_of_their_defaults(session):
    path = write_notebook("typed", "sym = '000001'\nn = 1\nrun_date = None", "sym, run_date")
    parameters = {"sym": TextParameter("600519", 600519), "run_date": TextParameter("2020-01-02", "2020-01-02")}
    assert session.submit(path, parameters=parameters).result() == ("600519", date(2020, 1, 2))
    with pytest.raises(jobdsl.Error, match="n must have the type of its default, int, not 'x'"):
        session.submit(path, parameters={"n": TextParameter("x", "x")})


def test_concurrent_notebooks_share_no_state(session):
    path = write_notebook(
        "many",
        "n = -1",
        "import numpy, os\nseen = hasattr(numpy, 'mark') or 'MARK' in os.environ",
        "numpy.mark = os.environ['MARK'] = 'set'\nimport numpy.random\nn, seen, numpy.random.rand()",
    )
    results = [run.result() for run in [session.submit(path, parameters={"n": n}) for n in range(6)]]
    assert [result[:2] for result in results] == [(n, False) for n in range(6)]
    assert len({result[2] for result in results}) == 6


@pytest.mark.parametrize(
    ("cell", "failure", "error"),
    [
        ("1 / 0", "body", "fails.ipynb, cell 3 (In[2]), line 1: 1 / 0 -> ZeroDivisionError"),
        ("import os; os._exit(3)", "died", "fails.ipynb, cell 3 (In[2]): The kernel exited with status 3"),
        ("input()", "body", "StdinNotImplementedError"),
    ],
)
def test_failures_keep_the_copy(session, cell, failure, error):
    run = session.submit(write_notebook("fails", "", "print('before')", cell, "print('after')"))
    assert run.wait().failure == failure
    assert error in run.record().error
    output_types = [[output.output_type for output in cell.outputs] for cell in read_executed_cells(run)]
    assert output_types == [[], ["stream"], ["error"], []]


@pytest.mark.parametrize(
    ("cell", "finished_count"), [("import jobdsl; jobdsl.current_job().run_date", 3), ("run_date = 1", 1)]
)
def test_a_backfill_continues_only_if_the_date_is_read(session, cell, finished_count):
    job = session.schedule(f"dated{finished_count}", write_notebook("dated", "", cell), at="17:00", paused=True)
    runs = [session.get_run(run_id, latest=False) for run_id in job.backfill("2020-01-01", "2020-01-03").runs]
    assert [run.wait().state for run in runs].count("Finished") == finished_count


def test_it_pauses_between_cells(session):
    waiting_cell = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('first')"
    run = session.submit(write_notebook("paused", "", waiting_cell, "print('second')"))
    wait_until(lambda: "waiting" in run.log())
    run.pause()
    wait_until(lambda: any(session.home.runtime.glob("*.pause*")))
    Path("go").touch()
    wait_until(lambda: run.status() == "Paused")
    assert "first" in run.log()
    assert "second" not in run.log()
    run.resume()
    assert run.wait().state == "Finished"
    assert "second" in run.log()


def test_figures_magics_and_stored_tables_work_in_a_run(session):
    cells = (
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
        "%load_ext jobdsl",
        "%%dos -o day\nshare table([1] as n) as seen\nday = today()",
        "day",
    )
    run = session.submit(write_notebook("rich", "", *cells))
    assert run.result() == run.record().date
    assert [list(output.data) for output in read_executed_cells(run)[1].outputs] == [["image/png", "text/plain"]]
    assert [use.access for use in run.record().tables][-1] == "write"


def test_a_script_notebook(session):
    cells = "print sym\nplot(1..n)", "table(take(sym, n) as sym, take(today(), n) as day)"
    run = session.submit(write_notebook("script", "sym = `A; n = 1", *cells, language="jobdsl"), parameters={"n": 2})
    assert run.result().astype(str).values.tolist() == [["A", str(run.record().date)]] * 2
    assert read_executed_cells(run)[1].source == "n = 2"
    assert "image/png" in read_executed_cells(run)[2].outputs[1].data


def test_what_is_not_a_runnable_notebook(session):
    Path("broken.ipynb").write_text('{"cells": 1}')
    assert "not a notebook that can be read" in session.submit("broken.ipynb").wait().error
    assert "Only Python and jobdsl" in session.submit(write_notebook("other", "", language="R")).wait().error


def test_a_cancel_keeps_the_copy_and_leaves_no_kernel(session):
    run = session.submit(write_notebook("endless", "", "import os, time\nprint('pid', os.getpid())\ntime.sleep(600)"))
    wait_until(lambda: b'"pid ' in (run.read_file(".ipynb") or b""))
    kernel = psutil.Process(int(run.log().split()[-1]))
    pids = kernel.pid, kernel.ppid()
    run.cancel()
    assert run.wait().state == "Aborted"
    assert read_executed_cells(run)[1].outputs
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_timeout_is_its_own_failure(session):
    run = session.submit(write_notebook("slow", "", "import time; time.sleep(600)"), timeout=0.5)
    assert run.wait().failure == "timeout"


def test_an_error_names_the_cell_and_line_as_the_author_sees_them(session):
    path = write_notebook("lines", "n = 1", "\n\ndef share(x):\n    return 1 / x", "print('a')\nshare(n)")
    error = session.submit(path, parameters={"n": 0}).wait().error
    assert error.startswith("lines.ipynb, cell 2, line 4: return 1 / x -> ZeroDivisionError")
    assert "lines.ipynb, cell 3, line 2" in error


def test_an_error_in_a_script_notebook_leads_with_its_line(session):
    error = session.submit(write_notebook("broken", "n = 1", "x = 1\nthrow 'no'", language="jobdsl")).wait().error
    assert error.startswith("broken.ipynb, cell 2, line 2: throw 'no' -> ")


def test_the_log_has_every_line_even_from_commands_threads_and_exit_handlers(session):
    cells = (
        "for number in range(1500): print('line', number, flush=True)",
        "import os; os.system('seq -f \"native %g\" 20000');",
        "import atexit, threading\nthreading.Timer(0.3, print, ['from a thread']).start()\n"
        "atexit.register(print, 'from atexit');",
    )
    run = session.submit(write_notebook("noisy", "", *cells))
    assert run.wait().state == "Finished"
    assert [line[27:] for line in run.log().splitlines()[1:-1]] == [
        *(f"line {number}" for number in range(1500)),
        *(f"native {number}" for number in range(1, 20001)),
        "from a thread",
        "from atexit",
    ]


def test_the_executed_copy_keeps_no_secret(session):
    cells = (
        "import jobdsl, os\njobdsl.connect().login('admin', 'a long phrase')",
        "token = os.environ['API_TOKEN']\nprint(token[:4], end='', flush=True)\nprint(token[4:])\ntoken",
        "raise ValueError(token)",
    )
    run = session.submit(write_notebook("secret", "", *cells))
    stored_text = run.wait().error + run.log() + run.read_file(".ipynb").decode()
    assert "<API_TOKEN>" in run.record().error
    assert "AAA111" not in stored_text and "long phrase" not in stored_text


def test_a_child_that_is_still_running_is_joined(session):
    cell = (
        "import multiprocessing, pathlib, time\ndef work():\n    time.sleep(0.5)\n    pathlib.Path('joined').touch()\n"
        "multiprocessing.get_context('fork').Process(target=work).start()"
    )
    assert session.submit(write_notebook("parent", "", cell)).wait().state == "Finished"
    assert Path("joined").exists()


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("\n%%time\n\nx = 1\ny = x / 0\nz = 2", "ends.ipynb, cell 2 (In[1]), line 5: y = x / 0 -> ZeroDivisionError"),
        (
            "import sys\nsys.exit('no data')",
            "ends.ipynb, cell 2 (In[1]), line 2: sys.exit('no data') -> SystemExit: no data",
        ),
        ("import books\nbooks.find({})", "books.py, line 2: return book['id'] -> KeyError: 'id'"),
    ],
)
def test_magics_exits_and_helpers_show_their_line(session, cell, error):
    Path("books.py").write_text("def find(book):\n    return book['id']")
    assert session.submit(write_notebook("ends", "", cell)).wait(120).error.startswith(error)


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("exit()", ""),
        ("exit", ""),
        ("%%time\nquit(0)", ""),
        ("quit(3)", "exits.ipynb, cell 2 (In[1]), line 1: quit(3) -> SystemExit: 3"),
        ("import guard", "guard.py, line 1: exit('no data') -> SystemExit: no data"),
    ],
)
def test_no_cell_runs_after_an_exit(session, cell, error):
    Path("guard.py").write_text("exit('no data')")
    run = session.submit(write_notebook("exits", "", cell, "print('after')"))
    record = run.wait(120)
    assert (record.state, record.error.partition("\n")[0]) == ("Error" if error else "Finished", error)
    assert read_executed_cells(run)[2].execution_count is None


def test_an_error_while_rendering_a_value_is_named(session):
    cell = "class Report:\n    def _repr_html_(self):\n        raise ValueError('no rows')\nReport()"
    error = session.submit(write_notebook("renders", "", cell)).wait(120).error
    assert error.startswith("renders.ipynb, cell 2 (In[1]), line 3: raise ValueError('no rows') -> ValueError: no rows")


def test_output_widgets_capture_output_and_errors_and_later_cells_run(session):
    interact = "@ipywidgets.interact(window=3)\ndef print_window(window):\n    print('window', window)"
    failing = "with ipywidgets.Output():\n    1 / 0"
    run = session.submit(write_notebook("widgets", "import ipywidgets", *[interact] * 5, failing, "40 + 2"))
    assert run.result(120) == 42
    assert run.log().count("window 3") == 5
    assert "window 3" in str(nbformat.reads(run.read_file(".ipynb").decode(), 4).metadata.widgets)


def test_a_secret_that_a_cell_loads_is_masked(session):
    cell = "import os\nos.environ['VENDOR_KEY'] = key = 'retal-dedaol'[::-1]\nprint(key)\nraise ValueError(key)"
    run = session.submit(write_notebook("loads", "", cell))
    for text in (run.wait(120).error, run.log(), run.read_file(".ipynb").decode()):
        assert "<VENDOR_KEY>" in text and "loaded-later" not in text
