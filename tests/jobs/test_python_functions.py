"""What a stored function does in a real run, how it fails, and what scheduling says of it."""

import contextlib
import datetime
import json
import os
import pty
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import nbformat
import numpy as np
import pandas as pd
import pytest
from support import run_jobdsl

import jobdsl
from jobdsl.api.click_options import TextParameter, infer_value
from jobdsl.workers.bodies.legacy_bytecode import RecompilingUnpickler


def parse_parameters(**strings):
    return {name: TextParameter(text, infer_value(text)) for name, text in strings.items()}


def get_error_summary(run):
    return run.wait(60).error.partition("\n")[0]


def test_a_librarys_generator_is_the_runs_own(session):
    gauss, normal = random.gauss, np.random.normal
    first, second = (session.submit(lambda: (gauss(0, 1), float(normal()))).result(60) for _ in range(2))
    assert first[0] != second[0] and first[1] != second[1]


def test_a_failure_leads_with_the_users_deepest_line(session):
    def parse_text(text):
        return json.loads(text)

    run = session.submit(lambda: parse_text("{"))
    line = parse_text.__code__.co_firstlineno + 1
    assert get_error_summary(run).startswith(
        f"test_python_functions.py, line {line}: return json.loads(text) -> json.decoder."
    )
    assert 'parse_text("{")' in run.record().error and "/jobdsl/workers/" not in run.record().error
    assert "def parse_text(text):\n    return json.loads(text)" in run.source()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.py", "x = 0\n\n1 / x", "a.py, line 3: 1 / x -> ZeroDivisionError: division by zero"),
        ("a.py", "x = 0\nif x:\n  y = (", "a.py, line 3: y = ( -> SyntaxError: '(' was never closed"),
        ("a.py", "open(__file__, 'w').close()\nassert 0", "a.py, line 2: assert 0 -> AssertionError"),
        ("a.py", "import jobdsl\njobdsl.connect().job('x')", "a.py, line 2: jobdsl.connect().job('x') -> There is no"),
        (
            "a.py",
            "import jobdsl\njobdsl.connect().login('a',\n'hunter2')",
            "a.py, line 2: jobdsl.connect().login(... ->",
        ),
        ("a.dos", "x = 1\nthrow 'late'", "a.dos, line 2: throw 'late' -> late"),
    ],
)
def test_a_files_failure_leads_with_its_line(session, name, text, expected):
    Path(name).write_text(text)
    run = session.submit(name)
    assert get_error_summary(run).startswith(expected) and "hunter2" not in run.record().error


def test_a_function_typed_after_dash_c_has_its_source(home):
    code = "import jobdsl\ndef f(n):\n    return 1 / n\nprint(jobdsl.connect().submit(f, 0).wait(60).error)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.startswith("python -c, line 3: return 1 / n -> ZeroDivisionError")


def test_a_function_typed_at_the_prompt_has_its_source(home):
    pytest.importorskip("readline")
    keystrokes = (
        "import jobdsl\ndef f(n):\n    return 1 / n\n\nprint(jobdsl.connect().submit(f, 0).wait(60).error)\nexit()\n"
    )
    controller, terminal = pty.openpty()
    variables = os.environ | {"HOME": str(home.parent), "TERM": "dumb", "PYTHON_BASIC_REPL": "1"}
    with subprocess.Popen([sys.executable, "-q"], stdin=terminal, stdout=terminal, stderr=terminal, env=variables):
        os.close(terminal)
        os.write(controller, keystrokes.encode())
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    assert b"line 2: return 1 / n -> ZeroDivisionError" in output


def test_the_functions_and_classes_among_the_arguments_can_be_pickled(home):
    Path("author.py").write_text(
        "import jobdsl, multiprocessing\nclass Model:\n    k = 3\ndef fit(model):\n    return model.k\n"
        "def train(step, model):\n    return multiprocessing.get_context('spawn').Pool(1).map(step, [model])\n"
        "print(jobdsl.connect().submit(train, fit, Model()).result(60))"
    )
    assert subprocess.check_output([sys.executable, "author.py"], text=True) == "[3]\n"


def test_a_function_with_no_source_runs_and_scheduling_says_what_it_lacks(session, capsys):
    exec(compile("def f():\n    return rate * 2", "<stdin>", "exec"), namespace := {"rate": 4})
    assert session.get_run(session.schedule("f", namespace["f"]).run()).result(60) == 8
    assert "The source of f was not found" in capsys.readouterr().err


def test_what_cannot_be_stored_is_named(session):
    state = {"lock": threading.Lock()}

    def helper():
        return state

    with pytest.raises(jobdsl.Error, match=r"The function helper uses 'state'\. This dict cannot be stored"):
        session.submit(lambda: helper())


def test_scheduling_warns_about_values_that_will_not_change(session, capsys):
    today, now, old = datetime.date.today(), datetime.datetime.now(), datetime.date(2020, 1, 1)
    name, generator = f"trades_{today:%Y%m%d}.csv", np.random.default_rng()
    session.schedule("a", lambda arguments, day=today: (now, name, old, generator, misspelt), today)  # noqa: F821
    output = capsys.readouterr().err
    assert all(
        f"{label} holds a date or time of about now" in output for label in ("'day'", "'now'", "'name'", "Argument 1")
    )
    assert "'generator' is a random generator" in output and "'misspelt', which is not defined" in output
    assert "'old'" not in output
    week, started, days = (old, today), time.time(), pd.date_range(end=today, periods=3)
    settings, rate = {"window": {"end": f"{today:%d/%m/%Y}"}}, [1.5, old]
    session.schedule("a", lambda: (week, started, days, settings, rate))
    assert re.findall(r"'(\w+)' holds a date", capsys.readouterr().err) == ["days", "settings", "started", "week"]


def test_typed_parameters_without_a_typed_default(session):
    def function(flag=None, code=None, size=None, nothing=None, *, text: str | None = None, day: datetime.date):
        return flag, code, size, nothing, text, day

    arguments = parse_parameters(flag="False", code="000001", size="1.5", nothing="None")
    Path("a.py").write_text("flag = None\nflag, code, size, nothing")
    Path("a.dos").write_text("flag = NULL\n(flag, code, size, isVoid(nothing))")
    assert session.submit("a.py", parameters=arguments).result(60) == (False, "000001", 1.5, None)
    assert list(session.submit("a.dos", parameters=arguments).result(60)) == [False, "000001", 1.5, True]
    run = session.submit(function, parameters=arguments | parse_parameters(text="600519", day="2020-01-02"))
    assert run.result(60) == (False, "000001", 1.5, None, "600519", datetime.date(2020, 1, 2))


def test_a_spawned_child_has_the_runs_parameters(session):
    Path("a.py").write_text(
        "import multiprocessing as m\nrate = 1\ndef f(x):\n    return x * rate, run_date.year > 2000\n"
        "m.get_context('spawn').Pool(1).map(f, [2]) if __name__ == '__main__' else None"
    )
    assert session.submit("a.py", parameters=parse_parameters(rate="5")).result(60) == [(10, True)]


def test_a_program_may_end_with_a_value_that_cannot_be_stored(session):
    Path("a.py").write_text("import sqlite3\nsqlite3.connect(':memory:').execute('select 1')")
    run = session.submit("a.py")
    assert run.result(60) is None and "the last line's value was not kept" in run.log()


def test_a_services_module_is_found_in_the_working_directory(session):
    Path("desk").mkdir()
    Path("desk/Risk.dos").write_text("module desk::Risk\ndef report(): 42")
    assert session.submit("desk.Risk.report").result(60) == 42


def test_bytecode_of_another_python_is_compiled_again_or_refused():
    exec(source := "def f(n):\n    return [n * k for k in sizes]", namespace := {"sizes": [1, 2]})
    assert RecompilingUnpickler(cloudpickle.dumps(namespace["f"]), {}, source).load()(3) == [3, 6]
    exec("def g():\n    return f(1)", namespace)
    function = RecompilingUnpickler(cloudpickle.dumps(namespace["g"]), {}, "def g():\n    return f(1)").load()
    with pytest.raises(jobdsl.Error, match=r"^f was stored .* for another version of Python"):
        function()


def test_scheduling_warns_about_kernels(session, tmp_path, monkeypatch, capsys):
    for name, language in (("risk", "python"), ("ir", "R")):
        (directory := tmp_path / "kernels" / name).mkdir(parents=True)
        spec = {"argv": ["/opt/risk/bin/python", "-m", "ipykernel"], "display_name": name, "language": language}
        (directory / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", os.fspath(tmp_path))

    def schedule_notebook(kernel_name, **options):
        spec = {"name": kernel_name, "language": "python", "display_name": kernel_name}
        nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": spec}), "a.ipynb")
        session.schedule("a", "a.ipynb", **options)
        return capsys.readouterr().err

    assert "kernel" not in schedule_notebook("python3") + schedule_notebook("risk", kernel="risk")
    assert "add --kernel risk" in schedule_notebook("risk")
    assert "not installed here" in schedule_notebook("gone")
    for kernel, message in (("rsik", "not installed. Did you mean 'risk'"), ("ir", "not a Python kernel")):
        with pytest.raises(jobdsl.Error, match=message):
            schedule_notebook("python3", kernel=kernel)
    with pytest.raises(jobdsl.Error, match=r"only a notebook or a \.py file"):
        session.submit(abs, 1, kernel="risk")


@pytest.mark.parametrize("then", ["print getJobReturn(latestRun(`day))", "print(session.get_run('day').result())"])
def test_rehearse_takes_a_python_file_and_leaves_the_real_home_unchanged(home, then):
    Path("jobs.py").write_text(
        f"import jobdsl\nwith jobdsl.connect({str(home)!r}) as session:\n    print(session.now().date())\n"
        "    session.schedule('day', lambda run_date: run_date.day, at='17:00', on='mon-fri')"
    )
    process = run_jobdsl("rehearse", "jobs.py", "--from", "2030-01-03", "--until", "2030-01-06", "--then", then)
    assert process.stdout.split() == ["2030-01-03", "4"] and not home.exists()


@pytest.mark.parametrize("filename", ["a.py", "a.ipynb"])
def test_a_program_may_return_instances_of_its_own_classes(session, filename):
    source = (
        "import enum, msgspec\nclass Side(enum.Enum):\n    BUY = 1\n    LONG = 1\n"
        "class Tick(msgspec.Struct):\n    side: Side\nTick(Side.LONG)"
    )
    Path("a.py").write_text(source)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), "a.ipynb")
    tick = session.submit(filename).result(60)
    assert repr(tick) == "Tick(side=<Side.BUY: 1>)" and list(type(tick.side).__members__) == ["BUY", "LONG"]
