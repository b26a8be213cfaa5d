import os

import pytest

from jobdsl.errors import Error


@pytest.fixture
def write_module(interpreter):
    def write_module(name, body):
        path = interpreter.context.modules[0] / f"{name.replace('::', '/')}.dos"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"module {name}\n{body}")

    return write_module


def test_names_are_resolved_in_the_module_then_its_uses_then_the_built_ins(interpreter, write_module):
    write_module("base", "def one(): 1")
    write_module("fin::stats", 'use base\nprint "ignored"\ndef total(x): sum(x) + one()\ndef sum(x): 10 * ::sum(x)')
    assert interpreter.run("use fin::stats\nint(total(1 2) + fin::stats::total(0 0) + ::sum(1 1))") == 34
    with pytest.raises(Error, match="Unknown function 'one'"):
        interpreter.run("one()")


def test_a_name_in_two_modules_must_be_qualified(interpreter, write_module):
    write_module("a", "def f(): 1")
    write_module("b", "def f(): 2")
    assert interpreter.run("use a\nuse b\nb::f()") == 2
    with pytest.raises(Error, match="Write a::f or b::f"):
        interpreter.run("f()")


def test_an_edit_reaches_functions_that_were_already_defined(interpreter, write_module):
    write_module("rates", "def rate(): 1")
    assert interpreter.run("use rates\ndef cost(): rate() * 2\ncost()") == interpreter.run("cost()") == 2
    write_module("rates", "def rate(): base()\ndef base(): 50")
    assert interpreter.run("cost()") == 100


def test_modules_may_use_each_other(interpreter, write_module):
    write_module("a", "use b\ndef even(n): (n == 0) ? true : odd(n - 1)")
    write_module("b", "use a\ndef odd(n): (n == 0) ? false : even(n - 1)")
    assert interpreter.run("use a\neven(4)") is True


def test_the_directory_of_the_script_is_searched_first(interpreter, write_module, tmp_path):
    write_module("m", "def f(): 1")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/m.dos").write_text("module m\ndef f(): 2")
    assert interpreter.run("use m\nf()", str(tmp_path / "project/job.dos")) == 2


def test_a_function_that_cannot_run_is_reported_when_referenced(interpreter, write_module):
    write_module("m", "def good(): 1\ndef bad(): subscribeTable()")
    assert interpreter.run("use m\ngood()") == 1
    with pytest.raises(Error, match=r"m\.dos, line 3: DolphinDB's 'subscribeTable' is not supported"):
        interpreter.check("def job(): bad()")


def test_a_missing_module(interpreter, write_module):
    write_module("rates", "")
    with pytest.raises(Error, match=r"no module 'rate'.*Did you mean 'rates'"):
        interpreter.run("use rate")


def test_a_module_as_function_views(interpreter, write_module):
    write_module("m", "def f(): 1")
    interpreter.run('addFunctionView("m")')
    (interpreter.context.modules[0] / "m.dos").unlink()
    assert interpreter.run("m::f()") == 1


def test_clearing_the_cache_reloads_a_file_that_looks_unchanged(interpreter, write_module):
    write_module("fin::rates", "def f(): 1")
    assert interpreter.run("use fin::rates\nf()") == 1
    path = interpreter.context.modules[0] / "fin/rates.dos"
    modified_ns = path.stat().st_mtime_ns
    write_module("fin::rates", "def f(): 2")
    os.utime(path, ns=(modified_ns, modified_ns))
    assert interpreter.run("f()") == 1
    assert interpreter.run("clearCachedModules(); f()") == 2
    assert list(interpreter.run("getLoadedModules().moduleName")) == ["fin::rates"]
