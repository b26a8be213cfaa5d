import json
import os
import sys
from datetime import date

import pandas as pd
import pytest

from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Options
from jobdsl.serialization import pack
from jobdsl.workers.preload import KERNEL_MODULE, NOTEBOOK_CLIENT_MODULE, select_preload_modules


def get_preloaded_modules(body, *arguments):
    task = Task(1, 1, "", "", "", Options(), date.min, "", arguments=tuple(map(pack, arguments)))
    return select_preload_modules(body, [task], frozenset({"config", "secrets"}))


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ('"""Text."""\nimport os\nN = 3\ndef f(x=1): g()\nimport pandas as pd', {"numpy", "pandas"}),
        ("from matplotlib import pyplot", {"numpy", "matplotlib", "matplotlib.pyplot"}),
        ("import matplotlib\nmatplotlib.use('Agg')\nimport matplotlib.pyplot", {"numpy", "matplotlib"}),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport numpy", set()),
        ("import config\nimport numpy", set()),
        ("import secrets\nimport numpy", set()),
        ("import numpy\nimport duckdb\nimport pandas", {"numpy"}),
        ("def f(x=g()): pass\nimport numpy", set()),
        ("import numpy\n(", set()),
        ("import numpy\n__lazy_modules__ = ['pandas']\nimport pandas", {"numpy"}),
        ("lazy import matplotlib", set()),
        ("lazy from matplotlib import pyplot", set()),
        ("lazy import config\nn = config.N\nimport numpy", set()),
    ],
)
def test_only_what_a_file_imports_before_anything_else(tmp_path, source, modules):
    (path := tmp_path / "job.py").write_text(source)
    assert get_preloaded_modules(Body("file", os.fsencode(path), "")) == modules


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_nothing_is_preloaded_when_all_imports_are_lazy(monkeypatch):
    monkeypatch.setattr(sys, "get_lazy_imports", lambda: "all")
    assert get_preloaded_modules(Body("python", b"", "", imports=("numpy",))) == set()


def test_a_notebook_is_read_up_to_its_first_command(tmp_path):
    sources = "%matplotlib inline\nimport numpy", "%env OMP_NUM_THREADS=1", "import pandas"
    cells = [{"cell_type": "code", "source": source} for source in sources]
    (path := tmp_path / "job.ipynb").write_text(json.dumps({"metadata": {}, "cells": cells}))
    assert get_preloaded_modules(Body("file", os.fsencode(path), "")) == {
        KERNEL_MODULE,
        NOTEBOOK_CLIENT_MODULE,
        "numpy",
    }


@pytest.mark.parametrize("source", ["lazy import numpy", "__lazy_modules__ = ['numpy']\nimport numpy"])
def test_the_lazy_imports_of_a_cell_are_not_preloaded(source):
    assert get_preloaded_modules(Body("cell", b"", "", source, imports=("numpy",))) == set()


def test_arguments_count_too():
    body = Body("python", b"", "", imports=("numpy",))
    assert get_preloaded_modules(body, pd.DataFrame({"a": [1]})) == {"numpy", "pandas"}
    assert get_preloaded_modules(body, object()) == set()
