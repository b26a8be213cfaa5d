import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jobdsl
from jobdsl import Error
from jobdsl import values as v
from jobdsl.library.reference import render_index, render_reference
from jobdsl.values.registry import INDEX_PATH, Builtin, find_builtin, load_builtins


def test_every_builtin_has_help_and_is_in_the_reference():
    page = render_reference()
    for function in load_builtins().values():
        assert function.help.endswith("."), function.name
        assert f"`{function.signature}`" in page


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "builtins.md"
    assert page.read_text(encoding="utf-8") == render_reference(), (
        "run: python -m jobdsl.library.reference > docs/builtins.md"
    )


def test_the_index_is_current():
    assert INDEX_PATH.read_text(encoding="utf-8") == render_index(), (
        "run: python -m jobdsl.library.reference > docs/builtins.md"
    )


def test_a_script_imports_only_what_it_names(home):
    code = (
        "import sys, jobdsl.cli.app as app; app.main(['run', '-c', 'print upper(`a)'], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    printed, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert printed == "A" and find_builtin("upper").topic in modules
    assert not {
        find_builtin("submitJob").topic,
        find_builtin("mavg").topic,
        "jobdsl.api.session",
        "jobdsl.query",
    } & set(modules)


def test_a_fresh_process_reads_a_stored_database_and_flushes_open_files(home, tmp_path):
    def run(code):
        return subprocess.check_output([sys.executable, "-m", "jobdsl", "run", "-c", code], text=True, cwd=tmp_path)

    run('f = file("notes.txt", "w"); f.writeLine("kept"); database("dfs://d", VALUE, 1 2)')
    assert (tmp_path / "notes.txt").read_text() == "kept\n"
    with jobdsl.connect(home) as session, session.interpreter.context.activate():
        encoded = v.codec.encode(session.interpreter.run('database("dfs://d")'))
    code = (
        "import sys, jobdsl; from jobdsl.values import codec\n"
        "with jobdsl.connect().interpreter.activate(): print(type(codec.decode(sys.stdin.buffer.read())).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=encoded) == b"Database\n"


def test_a_library_exception_becomes_a_jobdsl_error():
    function = Builtin(["third"], lambda x: x.data[2])
    with pytest.raises(Error, match=r"third: Invalid arguments for third\(X\)"):
        function(v.pack_column([1]))
    assert type(function(v.pack_column([1, 2, 3]))) is int


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rank", {}),
        ("rank", {"tiesMethod": "average", "percent": True, "ascending": False}),
        ("rank", {"groupNum": 2, "ignoreNA": False}),
        ("ffill", {}),
        ("bfill", {"limit": 1}),
        ("rowNo", {}),
    ],
)
def test_grouped_versions_agree_with_a_call_per_group(name, options):
    column = v.pack_column([2, None, None, None, 5, 5, 1, None, 3, None, None, 4])
    offsets = np.array([0, 2, 3, 8, 12])
    per_group = [find_builtin(name)(column.slice(*offsets[i : i + 2]), **options) for i in range(4)]
    assert v.are_equal(
        find_builtin(name).call_grouped(v.Groups.from_offsets(offsets), column, **options), v.concat(per_group)
    )
