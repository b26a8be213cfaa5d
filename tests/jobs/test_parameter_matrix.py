"""Random parameters of every type reach every kind of body through every interface, unchanged."""

import json
import random
import shlex
import sys
from datetime import date, timedelta
from pathlib import Path

import nbformat
import pytest
import tomli_w
from click.testing import CliRunner
from nbformat.v4 import new_code_cell, new_notebook

import jobdsl
from jobdsl.api.definition.bodies import prepare_script_body
from jobdsl.api.definition.capture import Capture
from jobdsl.cli.app import main
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.lang import serialize_script
from jobdsl.notebook import job_magics
from jobdsl.notebook.argument_parser import MagicParser

STRINGS = ["000001", "1.10", "True", "None", "a=b, c", "[1]", "straße 注释", "it's", "x" * 200, "2027-01-04"]
NAMES = "book, days, rate, flag, day, tickers, sizes, holidays"
PYTHON_DEFAULTS = [
    "book='all'", "days=1", "rate=0.5", "flag=False", "day=datetime.date(2020, 1, 1)", "tickers=['A']", "sizes=[1]",
    "holidays=[datetime.date(2020, 1, 1)]",
]  # fmt: skip
SCRIPT_DEFAULTS = [
    "book='all'", "days=1", "rate=0.5", "flag=false", "day=2020.01.01", "tickers=`A`B", "sizes=[1]",
    "holidays=[2020.01.01]",
]  # fmt: skip
PYTHON_LINES = ["import datetime", *PYTHON_DEFAULTS, f"[{NAMES}]"]
SCRIPT_LINES = [*SCRIPT_DEFAULTS, f"({NAMES})"]
PYTHON_FUNCTION = f"import datetime\ndef body({', '.join(PYTHON_DEFAULTS)}):\n    return [{NAMES}]"


def generate_values(rng):
    days = [date(2027, 1, 1) + timedelta(rng.randrange(1000)) for _ in range(3)]
    return {
        "book": rng.choice(STRINGS),
        "days": rng.choice([0, -3, 600519, 5_000_000_000]),
        "rate": rng.choice([2.0, -1e-9, rng.random()]),
        "flag": rng.random() < 0.5,
        "day": days[0],
        "tickers": rng.sample(STRINGS, 8),
        "sizes": [rng.randrange(-9, 10**6) for _ in range(rng.randrange(1, 12))],
        "holidays": days[1:],
    }


def format_assignments(values, separator="="):
    strings = {name: json.dumps(value, default=str) if type(value) is list else value for name, value in values.items()}
    return [f"{name}{separator}{text}" for name, text in strings.items()]


def format_flags(values, separator="="):
    return [argument for line in format_assignments(values, separator) for argument in ("-p", line)]


def write_file(name, text):
    Path(name).write_text(text)
    return name


def write_notebook(language, *cells, tags=()):
    notebook = new_notebook(metadata={"kernelspec": {"name": "python3", "display_name": "", "language": language}})
    notebook.cells = [new_code_cell(cells[0], metadata={"tags": list(tags)}), *map(new_code_cell, cells[1:])]
    return write_file("body.ipynb", nbformat.writes(notebook))


def define_function(session):
    namespace = {"__name__": "__main__"}
    exec(compile(PYTHON_FUNCTION, Path(write_file("author.py", PYTHON_FUNCTION)).absolute(), "exec"), namespace)
    return namespace["body"]


def define_script_function(session):
    session.run(f"def body({', '.join(SCRIPT_DEFAULTS)}) {{ return ({NAMES}) }}")
    return session.interpreter.run("body")


BODIES = {
    "function": define_function,
    "service": lambda session: write_file("matrix_service.py", PYTHON_FUNCTION).replace(".py", ".body"),
    "python_cell": lambda session: Capture("\n".join(PYTHON_LINES), {}).draft("job"),
    "python_file": lambda session: write_file("body.py", "\n".join(PYTHON_LINES)),
    "script_function": define_script_function,
    "script_cell": lambda session: prepare_script_body(
        serialize_script(session.interpreter, "\n".join(SCRIPT_LINES)), "job"
    ),
    "script_file": lambda session: write_file("body.dos", "\n".join(SCRIPT_LINES)),
    "notebook": lambda session: write_notebook("python", "\n".join(PYTHON_LINES)),
    "tagged_notebook": lambda session: write_notebook(
        "python", "\n".join(PYTHON_LINES[:-1]), PYTHON_LINES[-1], tags=["parameters"]
    ),
    "script_notebook": lambda session: write_notebook("jobdsl", "\n".join(SCRIPT_LINES)),
}
FAST_KINDS = ("function", "python_file", "script_function")


def run_command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def send_form(session, request_type, **fields):
    (reply,) = Backend(UiContext(session)).handle_batch([{"type": request_type, "job": "job", **fields}])
    assert "error" not in reply, reply
    return reply["response"]


def edit_form(session, values):
    """Store typed values, and then replace them in the form."""
    session.job("job").update(parameters=generate_values(random.Random(0)))
    send_form(session, "EditJob", fields={"parameters": "\n".join(format_assignments(values, " = "))})


def apply_file(session, values):
    session.export("jobs.toml")
    lines = tomli_w.dumps({"jobs": {"job": {"parameters": values}}})
    session.apply(write_file("jobs.toml", Path("jobs.toml").read_text() + lines))


def run_script(session, values):
    session["values"] = values
    session.run("runJob(`job, values)")


def run_magic(session, values):
    MagicParser("%runJob", job_magics.run_job).call(session, shlex.join(["job", *format_flags(values)]))


EDITS = {
    "update": lambda session, values: session.job("job").update(parameters=values),
    "edit_command": lambda session, values: run_command("edit", "job", *format_flags(values)),
    "edit_form": edit_form,
    "jobs_file": apply_file,
}
TRIGGERS = {
    "handle": lambda session, values: session.job("job").parameters(values).run(),
    "trigger_command": lambda session, values: run_command("trigger", "job", *format_flags(values, " = ")),
    "run_form": lambda session, values: send_form(session, "RunNow", parameters="\n".join(format_assignments(values))),
    "magic": run_magic,
    "script": run_script,
}


def to_builtins(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(to_builtins, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "kind", [kind if kind in FAST_KINDS else pytest.param(kind, marks=pytest.mark.slow) for kind in BODIES]
)
def test_every_interface_delivers_every_type(session, monkeypatch, kind):
    monkeypatch.setattr(sys, "path", list(sys.path))
    rng = random.Random(kind)
    body = BODIES[kind](session)

    def assert_result(run, values, interface):
        assert repr(to_builtins(run.result(60))) == repr(list(values.values())), interface

    values = generate_values(rng)
    assert_result(session.submit(body, parameters=values), values, "submit")
    for interface, send_values in (EDITS | TRIGGERS).items():
        job = session.schedule("job", body)
        send_values(session, values := generate_values(rng))
        if interface in EDITS:
            job.run()
        assert_result(session.get_run("job"), values, interface)

    with pytest.raises(jobdsl.Error, match=r"has no parameter 'bok'\. Did you mean 'book'"):
        session.schedule("job", body, parameters={"bok": "fx"})
    # A service is resolved only by its run.
    if kind != "service":
        run_count = len(session.runs())
        for assignment, message in [
            ("bok=fx", "Did you mean 'book'"),
            ("my book=fx", "not a valid identifier"),
            ("days=1.5", "days must have the type of its default, int"),
            ("tickers=IBM", "tickers must have the type of its default, a list"),
            ('sizes=["x"]', "sizes must have the type of its default, a list of int"),
            ("day=tomorrow", "day must have the type of its default, date"),
        ]:
            for command in ("trigger", "edit"):
                assert message in CliRunner().invoke(main, [command, "job", "-p", assignment]).output
        assert len(session.runs()) == run_count
