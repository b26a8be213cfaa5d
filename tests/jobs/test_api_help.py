"""The Python API has complete help, and every front end has every option."""

import inspect
import pydoc
import re
import subprocess
import sys
import typing

import click
import pytest

import jobdsl
from jobdsl.api.click_options import edit_flags
from jobdsl.api.definition.options import JobChanges
from jobdsl.api.tables import TableHandle
from jobdsl.scheduling.option_table import JobOptions

CLASSES = (jobdsl.Session, jobdsl.JobHandle, jobdsl.RunHandle, TableHandle)


@pytest.mark.parametrize("cls", CLASSES)
def test_the_help_of_every_method_names_its_arguments(cls):
    undocumented = []
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_"):
            tokens = re.findall(r"\w+", member.__doc__ or "")
            if not tokens:
                undocumented.append(name)
            parameters = list(inspect.signature(member).parameters)[1:] if inspect.isfunction(member) else []
            undocumented += [f"{name}({parameter})" for parameter in parameters if parameter not in tokens]
    assert undocumented == []


@pytest.mark.parametrize("cls", CLASSES)
def test_help_shows_the_signature_of_every_method(cls):
    help_text = pydoc.plain(pydoc.render_doc(cls))
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            assert "return" in typing.get_type_hints(method)
            assert re.search(rf"\b{name}\([\s|]*self\b", help_text)


def test_importing_the_session_defers_tables_and_job_files():
    code = "import sys, jobdsl.api.session; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jobdsl.api.connection" in modules
    assert {"jobdsl.api.tables", "jobdsl.api.jobfile", "jobdsl.lang", "numpy"}.isdisjoint(modules)


@pytest.mark.parametrize("method", ["schedule", "submit", "map", "create_job"])
def test_a_notebook_can_complete_the_options(method):
    assert inspect.signature(getattr(jobdsl.Session, method)).parameters.keys() >= JobOptions.__annotations__.keys()


def test_edit_has_a_flag_for_every_option_with_a_text_form():
    flags = {flag.name for flag in click.command()(edit_flags(lambda: None)).params}
    assert JobChanges.__annotations__.keys() - flags == {"on_complete", "args", "paused"}
