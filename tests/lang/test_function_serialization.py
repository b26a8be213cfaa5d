import pytest

from jobdsl.errors import Error
from jobdsl.lang import (
    Interpreter,
    compute_fingerprint,
    deserialize_function,
    get_function_source,
    has_bound_clock_value,
    serialize_function,
    serialize_script,
)
from jobdsl.values import Handle, to_text

DEFINITIONS = """
def twice(x): x * 2
def countdown(n, step = 1) { if (n <= 0) return twice(n); return countdown(n - step, step) }
def scaled(k) {
    return (x ->
        twice(x) * k)
}
def filtered(t, test): sql(sqlCol(`a), t, test, exec=true).eval()
def doubled(t): exec each(twice, a) from t
least = 1
"""


def run_in_new_interpreter(interpreter, serialized):
    other = Interpreter(interpreter.context)
    return to_text(other.call(deserialize_function(other, serialized)))


@pytest.mark.parametrize(
    ("function", "result"),
    [
        ("countdown{5, 2}", "-2"),
        ("scaled(10){1 2}", "[20,40]"),
        ("def() { return twice(4) }", "8"),
        ("each{twice, 1 2}", "[2,4]"),
        ("twice:E{1 2}", "[2,4]"),
        ("doubled{table(1 2 as a)}", "[2,4]"),
        ("filtered{table(1 2 3 as a), <twice(a) > twice(least)>}", "[2,3]"),
        ("filtered{table(1 2 3 as a), expr(<a>, in, 1 3)}", "[1,3]"),
    ],
)
def test_a_function_keeps_what_it_calls(interpreter, function, result):
    serialized = serialize_function(interpreter.run(DEFINITIONS + function))
    interpreter.run("def twice(x): 0")
    assert run_in_new_interpreter(interpreter, serialized) == result


def test_a_redefinition_changes_what_is_serialized_next(interpreter):
    job = interpreter.run("def rate(): 1\ndef job(): rate()\njob")
    before = serialize_function(job)
    interpreter.run("def rate(): 2")
    assert [run_in_new_interpreter(interpreter, serialized) for serialized in (before, serialize_function(job))] == [
        "1",
        "2",
    ]


def test_module_functions_are_serialized_too(interpreter, tmp_path):
    (tmp_path / "m.dos").write_text("module m\ndef f(): sum(1 2)\ndef sum(x): -::sum(x)")
    serialized = serialize_function(interpreter.run("use m\ndef job(): m::f() + f() + ::sum(1 1)\njob"))
    (tmp_path / "m.dos").unlink()
    assert run_in_new_interpreter(interpreter, serialized) == "-4"


def test_run_reads_its_file_each_time(interpreter, tmp_path):
    serialized = serialize_function(interpreter.run('run{"eod.dos"}'))
    (tmp_path / "eod.dos").write_text("1 + 2")
    assert run_in_new_interpreter(interpreter, serialized) == "3"


def test_errors_point_to_where_the_function_was_written(interpreter):
    serialized = serialize_function(interpreter.run('\n\ndef job() {\n  throw "no data"\n}\njob', "eod.dos"))
    with pytest.raises(Error, match=r"eod\.dos, line 4: no data"):
        run_in_new_interpreter(interpreter, serialized)


def test_the_fingerprint_ignores_locations_only(interpreter):
    def get_fingerprint(source, filename):
        return compute_fingerprint(serialize_function(interpreter.run(source, filename)))

    assert (
        get_fingerprint("def f(a): a\nf{1}", "a")
        == get_fingerprint("\ndef f(a): a\nf{1}", "b")
        != get_fingerprint("def f(a): a\nf{2}", "a")
    )


def test_source(interpreter):
    serialized = serialize_function(interpreter.run("def a(): 1\ndef b(x): a() + x\nb{2}"))
    assert get_function_source(serialized) == "def a(): 1\n\ndef b(x): a() + x\n\nb{2}"


def test_a_script_as_a_function(interpreter):
    interpreter.run("def rate(): 3\nsize0 = 1")
    serialized = serialize_script(interpreter, "def own(x): x * rate()\ny = own(2)\ny + 1")
    assert run_in_new_interpreter(interpreter, serialized) == "7"
    assert list(interpreter.functions) == ["rate"]
    with pytest.raises(Error, match="cannot see the session's variable 'size0'"):
        serialize_script(interpreter, "size0 + 1")


def test_what_would_fail_later_is_rejected_now(interpreter):
    interpreter.run("def later(a)\ndef early(): later(1)\ndef query(): select * from trades")
    for name, message in [("early", "'later', which has no definition"), ("query", "Unknown table 'trades'")]:
        with pytest.raises(Error, match=message), interpreter.activate():
            serialize_function(interpreter.functions[name])


@pytest.mark.parametrize(
    ("function", "expected"),
    [("add{today() - 1}", True), ("call{add{1, now()}}", True), ("call{def(): today()}", False), ("add{1}", False)],
)
def test_a_partial_knows_that_it_read_the_clock(interpreter, function, expected):
    assert has_bound_clock_value(interpreter.run(function)) is expected


def test_a_handle_has_methods_that_are_not_functions(interpreter):
    class Gauge(Handle):
        methods = {"readGauge": "read"}  # noqa: RUF012

        def read(self, scale):
            return 2 * scale

    interpreter.variables["gauge"] = Gauge()
    assert interpreter.run("gauge.readGauge(5)") == 10
    for source, message in [("readGauge(gauge, 5)", "Unknown function"), ("(1).readGauge(5)", "has no method")]:
        with pytest.raises(Error, match=message):
            interpreter.run(source)


def test_a_user_defined_function_takes_precedence_over_a_newer_built_in(interpreter):
    interpreter.run("def residual(x): x + 1; def report(): residual(1)")
    with interpreter.activate():
        serialized = serialize_function(interpreter.get_function("report"))
    assert interpreter.call(deserialize_function(interpreter, serialized)) == 2
    script = serialize_script(interpreter, "def histogram(x): 7; histogram(1)")
    assert interpreter.call(deserialize_function(interpreter, script)) == 7
    interpreter.run("addFunctionView(residual)")
    assert Interpreter(interpreter.context).run("residual(5)") == 6


def test_a_stored_function_keeps_a_user_defined_function_that_has_the_name_of_a_newer_builtin(interpreter):
    interpreter.run("def oneHot(x): x + 1\ndef job(): oneHot(1) + sum(exec oneHot(a) from table(1 2 as a))")
    with interpreter.activate():
        serialized = serialize_function(interpreter.get_function("job"))
    assert run_in_new_interpreter(interpreter, serialized) == "7"
    assert (
        run_in_new_interpreter(interpreter, serialize_script(interpreter, "def cholesky(x): -x\ncholesky(2)")) == "-2"
    )


def test_an_unsupported_function_in_try_is_stored_and_only_a_strict_check_reports_it(interpreter):
    source = 'def clean(b) { try { dropStreamEngine("bars") } catch (ex) { return typestr(b) } }\nclean{blob("a")}'
    assert run_in_new_interpreter(interpreter, serialize_function(interpreter.run(source))) == "BLOB"
    interpreter.check(source)
    with pytest.raises(Error, match="'dropStreamEngine' is not supported"):
        interpreter.check(source, is_strict=True)
