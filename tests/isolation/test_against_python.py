"""Ordinary programs produce the same values and files as jobs of every kind as they do under plain `python`."""

import ast
import contextlib
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import nbformat
import pytest
from support import kill_home_processes

import jobdsl
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.capture import Capture

_, *PARTS = re.split(r"^# (.*)\n", Path(__file__).with_name("programs.txt").read_text(), flags=re.MULTILINE)
PROGRAMS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
ENDING = "value = None\nif __name__ == '__main__':\n    value = repr(main())\n"
# Jupyter cannot spawn a notebook's functions either, and its charts have a style of their own.
NOT_IN_NOTEBOOKS = ("spawned pool", "forkserver executor", "models in a forkserver pool", "matplotlib chart")
GLOBAL_STATE_POLLUTER = """
import numpy, pandas, matplotlib.pyplot as plt
import atexit, decimal, json, logging, math, os, random, signal, socket, sys, time, warnings
import desk_config, duckdb
decimal.getcontext().prec, decimal.getcontext().rounding = 3, decimal.ROUND_UP
random.seed(1), numpy.random.seed(1), numpy.seterr(all="raise"), numpy.set_printoptions(precision=1)
pandas.set_option("display.float_format", "{:.0f}".format)
plt.rcParams["lines.linewidth"] = 9
plt.plot([1, 2, 3])
logging.basicConfig(filename="pollute.log", level="DEBUG")
duckdb.sql("create table t as select 1 as x")
os.environ.update(TZ="Asia/Tokyo", LITTER="1"), time.tzset(), os.umask(0), os.chdir("/")
socket.setdefaulttimeout(0.001), signal.alarm(100), sys.setrecursionlimit(500)
desk_config.BOOK, math.pi = "rates", 3
warnings.simplefilter("error", UserWarning)
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """One home and one directory, so that every run follows the others in the same workers."""
    directory = tmp_path_factory.mktemp("desk")
    (directory / "desk_config.py").write_text("BOOK, CALLS = 'fx', []")
    (directory / "pollute.py").write_text(GLOBAL_STATE_POLLUTER)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HOME": directory / "home", "BACKGROUND": "false", "WORKERS": 1}.items():
            patch.setenv(f"JOBDSL_{name}", str(value))
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        with jobdsl.connect() as session:
            yield session
    kill_home_processes(directory / "home")
    sys.modules.pop("desk_config", None)


@contextlib.contextmanager
def execute_as_main(path):
    """Yield the namespace of a program that has executed the file `path`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        main.__file__ = str(path)
        exec(compile(path.read_text(), path, "exec"), vars(main))
        yield vars(main)


def generate_bodies(name):
    """Yield each kind of body for the program `name`, with the function that makes its value comparable."""
    text = PROGRAMS[name]
    module = name.replace(" ", "_") + "_job"
    (definitions := Path(f"{module}.py").absolute()).write_text(text)
    Path("program.py").write_text(f"{text}{ENDING}value")
    with execute_as_main(definitions) as main:
        function = prepare_body(main["main"])
        using_notebook = Capture("main()", main).draft("cell")
    yield "file", Path("program.py"), str
    yield "function", function, repr
    yield "cell that calls its notebook's functions", using_notebook, repr
    yield "cell", Capture(f"{text}{ENDING}value", {}).draft("cell"), str
    yield "service", f"{module}.main", repr
    if name not in NOT_IN_NOTEBOOKS:
        cells = [nbformat.v4.new_code_cell(source) for source in (text, "repr(main())")]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), "program.ipynb")
        yield "notebook", Path("program.ipynb"), str


def collect_outcome(run):
    """Return the value of `run()` and the files that it writes."""
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    value = run()
    return value, {str(path): path.is_file() and path.read_bytes() for path in Path("out").rglob("*")}


def run_under_python(name):
    Path("plain.py").write_text(f"{PROGRAMS[name]}{ENDING}    print(repr(value))")
    return ast.literal_eval(subprocess.check_output([sys.executable, "plain.py"], text=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_job_returns_what_python_returns(session, name):
    expected = collect_outcome(lambda: run_under_python(name))
    differences = {}
    session.submit("pollute.py").result(120)
    for kind, body, format_value in generate_bodies(name):
        for attempt in (1, 2):
            try:
                actual = collect_outcome(
                    lambda body=body, format_value=format_value: format_value(session.submit(body).result(120))
                )
            except jobdsl.JobFailed as error:
                actual = str(error)
            if actual != expected:
                differences[kind, attempt] = actual
    assert differences == {}, expected
