import ast
import os
import subprocess
import sys
from datetime import date

import pytest

import jobdsl
from jobdsl.api.definition.free_variables import analyze_globals

SETUP = """
import datetime, functools, xml.dom.minidom
import jobdsl
from math import sqrt as root

session = jobdsl.connect()
rate, unused, run_date = 2, open(__import__("os").devnull), datetime.date(2000, 1, 1)
symbols = {"A", "B", "C", "D"}

class Book:
    def size(self):
        return len(symbols)

book = Book()

@functools.cache
def scaled(x):
    return root(x) * rate

def frozen(x=rate):
    return x

rate = 3
"""
BODY = """
tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
scaled(16), frozen(), isinstance(book, Book), book.size(), tag, run_date, session.whoami()
"""


def test_a_cell_runs_with_what_it_uses(notebook):
    notebook(SETUP)
    card = notebook(f"%%submitJob --python{BODY}")
    rows = {row[0]: row[1] for row in card.fields}
    assert rows["Functions"] == "scaled, frozen, Book"
    assert rows["Values"] == "rate (int), book (Book), symbols (set)"
    assert "from math import sqrt as root" in rows["Imports"]
    assert card.handle.result() == (12, 2, True, 4, "a", card.handle.record().date, "admin")
    assert card.handle.record().date != date(2000, 1, 1)
    notebook("unused.close()")


def test_a_cell_is_unchanged_in_a_new_kernel_until_a_value_changes(home, tmp_path):
    def schedule_cell(setup, seed):
        cells = ["%load_ext jobdsl", setup, f"%%scheduleJob j --python{BODY}"]
        code = f"import IPython; run = IPython.InteractiveShell.instance().run_cell; [run(c, True) for c in {cells}]"
        variables = os.environ | {"PYTHONHASHSEED": seed, "IPYTHONDIR": str(tmp_path / "ipython")}
        return subprocess.check_output([sys.executable, "-c", code], text=True, env=variables)

    assert "j (new)" in schedule_cell(SETUP, "1")
    assert "j (unchanged)" in schedule_cell(f"\n\n{SETUP}", "2")
    assert "j (updated)" in schedule_cell(SETUP.replace('"D"', '"E"'), "2")


def test_a_failure_shows_the_cells_line_and_no_captured_text(notebook):
    notebook("password = 'hunter2-hunter2'")
    run = notebook("%%submitJob --python -p n=0\nlen(password) / n").handle
    assert run.wait().error.startswith("Cell cell, line 2: len(password) / n -> ZeroDivisionError")
    assert "hunter2" not in run.source()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("lock.acquire()", "uses 'lock'.*cannot be stored"),
        ("guarded()", "The function guarded uses 'lock'"),
        ("lokc", "'lokc', which is not defined. Did you mean 'lock'"),
        ("out.write('x')", "It is a file"),
        ("len(huge)", "over the limit of 64 MB"),
        ("!ls", "Magics and ! commands cannot be stored"),
        ("timed()", "The function timed uses a magic"),
        ("return 1", "not valid Python, at line 2"),
    ],
)
def test_what_cannot_be_stored_is_refused_at_once(notebook, body, message):
    notebook("import sys, threading\nlock, out, huge = threading.Lock(), sys.__stdin__, bytes(65 << 20)")
    notebook("def guarded():\n    return lock\ndef timed():\n    %time 1")
    with pytest.raises(jobdsl.Error, match=message):
        notebook(f"%%scheduleJob j --at 17:00 --python\n{body}")


@pytest.mark.parametrize(
    ("source", "external"),
    [
        ("x = 1\nx", {}),
        ("x = x + 1", {"x": True}),
        ("def f(x: Hint): pass", {"Hint": False}),
        ("class A:\n    class B: ...\n    b: B", {"B": False, "__name__": True}),
        ("x += 1", {"x": True}),
        ("with a as f:\n    f.read()", {"a": True}),
        ("[x * k for x in a]", {"a": True, "k": True}),
        ("if a:\n    x = 1\n    x", {"a": True}),
        ("if a:\n    x = 1\nx", {"a": True, "x": False}),
        ("for i in a:\n    i and x\n    x = i", {"a": True, "x": False}),
        ("def f(y):\n    return g(y)\ndef g(y):\n    return y * k", {"k": True}),
    ],
)
def test_which_names_come_from_outside(source, external):
    assert analyze_globals(ast.parse(source), compile(source, "", "exec")).external == external


def test_the_open_that_ipython_supplies_is_not_captured(notebook):
    card = notebook("%%scheduleJob j --python\nopen('a.txt', 'w').close()")
    assert "Values" not in repr(card)


def test_lines_are_numbered_as_in_the_notebook_whatever_was_captured(notebook):
    notebook("import math, os\nfloor = 2")
    notebook("rate = 1\n\ndef helper(book):\n    return book['px'] * math.pi")
    run = notebook("%%submitJob pnl --python\nos.sep\n\nhelper({})").handle
    assert run.wait().error.startswith("Cell In[2], line 4: return book['px'] * math.pi -> KeyError: 'px'")
    assert '"<Cell pnl>", line 4' in run.record().error and "def helper(book)" in run.source()
