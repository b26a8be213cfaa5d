"""A stored and loaded function returns the same value as the original, for functions of every form."""

import datetime
import importlib.util
import re
import runpy
import sys
import types
from pathlib import Path

import cloudpickle
import pytest

import jobdsl
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.pickling import Unpickler, dumps, loads, restoring
from jobdsl.pickling.legacy import declare_python

_, *PARTS = re.split(r"^# (.*)\n", Path(__file__).with_name("samples.txt").read_text(), flags=re.MULTILINE)
SAMPLES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
NOT_EXPORTABLE = {
    "shared closure": "keeps state",
    "lambdas of a comprehension": "'steps' .list. cannot be written",
    "default that has changed since": "a default of body",
    "class changed since": "Settings.rate",
    "subclass hook": "Plugin.known",
    "method": "cannot be written",
    "callable object": "cannot be written",
    "dataclasses": "'seen' .dict. cannot be written",
    "named tuples and enumerations": "cannot be written",
    "one list under two names": "two names",
    "library classes": "cannot be written",
    "values that changed after the class statement": "no longer",
    "classes of a function": "cannot be written|variables of a function",
    "class registries": "cannot be written",
    "globals that were rebound or shadowed": "cannot be written|no longer",
    "subclasses": "__subclasses__",
    "classes without a statement": "cannot be written",
    "context manager and single dispatch": "show",
}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """A function that executes `text` as a main file and returns its globals."""

    def define(text, name="author.py"):
        (path := tmp_path / name).write_text(text)
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        main.__file__ = str(path)
        exec(compile(text, path, "exec"), vars(main))
        return vars(main)

    return define


def load_as_new_process(code, monkeypatch, newer_python):
    """Load `code` as a process would that has not defined its classes."""
    monkeypatch.setattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {})
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    if newer_python:
        monkeypatch.setattr(importlib.util, "MAGIC_NUMBER", b"next")
    return Unpickler(code, vars(main)).load()


@pytest.mark.parametrize("newer_python", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_function_returns_what_the_original_does(define, monkeypatch, name, newer_python):
    original = define(SAMPLES[name])["body"]
    draft = prepare_body(original)
    expected = original()
    assert draft.warnings == ()
    assert load_as_new_process(draft.body.code, monkeypatch, newer_python)() == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_the_standalone_text_returns_the_same_or_is_refused(define, name):
    original = define(SAMPLES[name])["body"]
    body = prepare_body(original).body
    if name in NOT_EXPORTABLE:
        assert not body.standalone and re.search(NOT_EXPORTABLE[name], body.unexportable)
    else:
        assert body.unexportable == ""
        *statements, last = body.standalone.splitlines()
        assert define("\n".join([*statements, f"exported = {last}"]), "exported.py")["exported"]() == original()


@pytest.mark.parametrize("name", SAMPLES)
def test_the_fingerprint_ignores_where_a_function_was_typed(define, name):
    first = prepare_body(define(SAMPLES[name])["body"]).compute_fingerprint()
    assert prepare_body(define(f"\n\n{SAMPLES[name]}", "other.py")["body"]).compute_fingerprint() == first


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("closure", "make(2)", "make(3)"),
        ("recursive cache", "n - 2", "n - 3"),
        ("classes", "scale = 2", "scale = 3"),
        ("dataclasses", '"X"', '"Y"'),
        ("named tuples and enumerations", "B = 2", "B = 4"),
        ("name only in eval", "= 4", "= 5"),
    ],
)
def test_the_fingerprint_follows_what_a_function_uses(define, name, old, new):
    first = prepare_body(define(SAMPLES[name])["body"]).compute_fingerprint()
    assert prepare_body(define(SAMPLES[name].replace(old, new), "other.py")["body"]).compute_fingerprint() != first


def test_the_source_of_an_edited_file_is_ignored(define, tmp_path, monkeypatch):
    body = define("def body():\n    return 10 + len('ab')")["body"]
    (tmp_path / "author.py").write_text("def body():\n    return 10 - len('ab')")
    draft = prepare_body(body)
    assert "has been edited" in draft.warnings[0]
    assert load_as_new_process(draft.body.code, monkeypatch, newer_python=False)() == 12
    with pytest.raises(jobdsl.Error, match="another version of Python"):
        load_as_new_process(draft.body.code, monkeypatch, newer_python=True)


def test_a_restored_function_can_store_one_of_its_own(define, tmp_path, monkeypatch):
    code = prepare_body(define("import math\ndef body():\n    return lambda: math.floor(2.5)")["body"]).body.code
    (tmp_path / "author.py").unlink()
    inner = prepare_body(load_as_new_process(code, monkeypatch, newer_python=False)())
    assert load_as_new_process(inner.body.code, monkeypatch, newer_python=True)() == 2


def test_loading_a_value_changes_nothing_of_the_loaders_own(define):
    main = define("rate = 1\nclass Book:\n    def size(self):\n        return rate\ndef helper():\n    return rate")
    pickled = dumps((main["Book"](), main["helper"]))
    main["rate"] = 2
    book, helper = loads(pickled)
    assert (type(book), book.size(), helper(), main["rate"]) == (main["Book"], 2, 1, 2)
    assert main["Book"] in restoring.complete_classes


def test_the_names_of_the_first_release_are_found():
    assert loads(b"cjobdsl.session\nconnect\n.") is jobdsl.connect
    assert loads(b"ccloudpickle.cloudpickle\nsubimport\n(Vjobdsl.handles\ntR.").RunHandle is jobdsl.RunHandle


def test_a_function_that_runpy_ran_is_stored_with_its_own_globals(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("rate = 3\ndef body():\n    return rate\ncode = store(body).body.code")
    code = runpy.run_path(str(tmp_path / "a.py"), {"store": prepare_body}, "__main__")["code"]
    assert load_as_new_process(code, monkeypatch, newer_python=True)() == 3


@pytest.mark.parametrize("name", ["library classes", "generics and aliases", "classes of a function"])
def test_a_restored_function_can_be_stored_again(define, tmp_path, monkeypatch, name):
    original = define(SAMPLES[name])["body"]
    code = prepare_body(original).body.code
    expected = original()
    (tmp_path / "author.py").unlink()
    code = prepare_body(load_as_new_process(code, monkeypatch, newer_python=True)).body.code
    assert load_as_new_process(code, monkeypatch, newer_python=True)() == expected


def test_a_returned_instance_has_the_authors_class(define, monkeypatch):
    main = define(SAMPLES["library classes"])
    code = dumps(main["values"][:5])
    with monkeypatch.context() as patch:
        result = dumps(load_as_new_process(code, patch, newer_python=False))
    assert loads(result) == main["values"][:5]


def test_string_annotations_of_a_value_do_not_depend_on_the_loaders_main(define, monkeypatch):
    model = define(SAMPLES["string annotations"])["Desk"]
    loaded = load_as_new_process(dumps(model.model_fields["trade"].annotation), monkeypatch, newer_python=False)
    assert repr(loaded(size=2)) == "Trade(size=2)"
    loaded = load_as_new_process(dumps(model.model_fields["book"].annotation), monkeypatch, newer_python=False)
    assert loaded(side=1).side.name == "BUY"


def test_a_method_of_an_argument_can_call_code_that_imports(define, monkeypatch):
    trade = define("class Trade:\n    def format_day(self, day):\n        return day.strftime('%Y')")["Trade"]()
    assert load_as_new_process(dumps(trade), monkeypatch, False).format_day(datetime.date(2020, 1, 2)) == "2020"


def test_the_statement_of_an_edited_class_is_not_executed(define, tmp_path, monkeypatch):
    text = (
        "import dataclasses, msgspec\n@dataclasses.dataclass\nclass Trade:\n    size: int = 1\n"
        "class Tick(msgspec.Struct):\n    size: int\n"
    )
    main = define(text)
    (tmp_path / "author.py").write_text(text.replace("size", "lots"))
    assert repr(load_as_new_process(dumps(main["Trade"]), monkeypatch, newer_python=False)()) == "Trade(size=1)"
    with pytest.raises(jobdsl.Error, match="class statement of Tick was not found"):
        dumps(main["Tick"])


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_a_lazy_import_stays_lazy(define, tmp_path, monkeypatch):
    (tmp_path / "lazy_desk").mkdir()
    for name in ("__init__", "rates", "books"):
        (tmp_path / f"lazy_desk/{name}.py").write_text(f"name = {name!r}")
    monkeypatch.syspath_prepend(tmp_path)
    main = define(
        "lazy import lazy_desk.rates\nlazy import lazy_desk.books\nlazy from lazy_desk.rates import name as label\n"
        "lazy import lazy_missing\ndef body(fail=False):\n"
        "    return lazy_missing if fail else (lazy_desk.rates.name, lazy_desk.books.name, label)"
    )
    body = prepare_body(main["body"]).body
    function = load_as_new_process(body.code, monkeypatch, newer_python=True)
    assert "lazy_desk" not in sys.modules and body.imports == ()
    assert "lazy from lazy_desk.rates import name as label" in body.standalone
    assert function() == ("rates", "books", "rates")


def test_unversioned_bytecode_runs_only_if_it_is_known_to_be_native(define, monkeypatch):
    main = define("import dataclasses\n@dataclasses.dataclass\nclass Trade:\n    size: int\ndouble = lambda x: 2 * x")
    code = cloudpickle.dumps((main["Trade"](3), main["double"]))
    trade, double = load_as_new_process(code, monkeypatch, newer_python=False)
    assert repr(trade) == "Trade(size=3)"
    with pytest.raises(jobdsl.Error, match="under the Python that stored it"):
        double(1)
    with declare_python(is_same=True):
        assert loads(code)[1](4) == 8
