"""A function returns the same result with and without `@jit`."""

import itertools
import os
import random
import signal
import threading

import pytest

from jobdsl.errors import Error
from jobdsl.lang import Interpreter, deserialize_function, serialize_function
from jobdsl.lang.jit import dispatcher
from jobdsl.lang.jit.codegen import BUILTINS
from jobdsl.values import Tuple, are_equal, copy_value, to_text, typestr
from jobdsl.values.context import Context

SCALARS = """
    0 1 -7 3 2147483647 -2147483647 0.0 2.5 -0.5 -1e308 1e308 00i 00F 00l 00b NULL true false 3l 9223372036854775807l
    9007199254740993l 100h 127c 1.1f 00f 2025.01.02 00d 23:59m 23:59:59.999 2025.01.02T03:04:05.006 2025.01M
""".split()  # noqa: SIM905
VECTORS = [
    "1 NULL 3",
    "1.5 NULL -2",
    "true false",
    "1l 2l",
    "1h 2h",
    "1c 2c",
    "1.5f 2f",
    "2025.01.02 00d",
    "array(INT)",
]


@pytest.fixture(autouse=True)
def private_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "get_private_cache_directory", lambda: tmp_path)


class SessionPair:
    """Two sessions with the same definitions: one with `@jit`, and one without."""

    def __init__(self, source):
        self.warnings, self.printed = [], []
        self.compiled = Interpreter(Context(log=self.warnings.append, write=self.printed.append))
        self.interpreted = Interpreter(Context(write=self.printed.append))
        self.compiled.run(source)
        self.interpreted.run(source.replace("@jit", "    "))

    def run(self, code):
        actual, expected = (run_and_capture(session, code) for session in (self.compiled, self.interpreted))
        assert are_identical(actual, expected), (code, to_text(actual), to_text(expected))
        return actual


def run_and_capture(interpreter, code):
    try:
        return interpreter.run(code)
    except Error as error:
        return f"{error.message} at {error.span.text}"


def are_identical(a, b):
    if isinstance(a, Tuple) and isinstance(b, Tuple):
        return len(a) == len(b) and all(map(are_identical, a, b, strict=False))
    return typestr(a) == typestr(b) and are_equal(a, b)


def list_operation_branches():
    """Return one `if` statement per native operation, with operands whose types are known only at run time."""
    branches = []
    for number, key in enumerate(BUILTINS):
        name, count = key.rsplit("_", 1)
        branches.append(f"if (k == {number}) return {name}({', '.join(f'x[{i}]' for i in range(int(count)))})")
    return branches


@pytest.mark.slow
def test_every_operation_on_every_kind_of_scalar():
    sessions = SessionPair("@jit\ndef f(k, x) { for (i in 0:1) {\n" + "\n".join(list_operation_branches()) + "\n} }")
    rng, values = random.Random(1), [sessions.interpreted.run(text) for text in SCALARS]
    for number, key in enumerate(BUILTINS):
        cases = list(itertools.product(values, repeat=int(key[-1])))
        for case in rng.sample(cases, min(len(cases), 1000)) if key != "take_2" else []:
            sessions.interpreted.variables["x"], sessions.compiled.variables["x"] = Tuple(case), Tuple(case)
            actual, expected = (
                run_and_capture(session, f"f({number}, x)") for session in (sessions.compiled, sessions.interpreted)
            )
            # The C library and NumPy may differ in the last bit.
            is_close = type(actual) is type(expected) is float and actual == pytest.approx(expected, rel=1e-13)
            assert is_close or are_identical(actual, expected), (key, case, actual, expected)
    assert not sessions.warnings


def generate_expression(rng, depth=2):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", "a", "b", "i", "v[i]", "w[a]", "size(v)", "2", "0.5", "3l", "NULL"])
    left, right, third = (generate_expression(rng, depth - 1) for _ in range(3))
    operator = rng.choice([*"+-*+-*/\\%<&", ">=", "==", "&&", "||"])
    others = [
        f"max({left}, {right})",
        f"int({left})",
        f"({left} < {right} <= {third})",
        f"(({left}) ? {right} : {third})",
    ]
    return rng.choice([*[f"({left} {operator} {right})"] * 6, *others, f"g({left})"])


def generate_statement(rng, depth=1):
    value = generate_expression(rng)
    choices = [f"a = {value}", f"b += {value}", f"v[i] = {value}", f"v[0] *= {value}", f"w.append!({value})", "w = v"]
    choices += ["a, b = b, a", "b = sum(w)", "w = v[0:2]", "for (a in w) w[0] = b", f"if ({value}) continue"]
    return rng.choice(
        choices + [f"if ({value}) {{ {generate_statement(rng, 0)} }} else break"] * 2 if depth else choices
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_functions(seed):
    rng = random.Random(seed)
    body = "\n".join(generate_statement(rng) for _ in range(5))
    sessions = SessionPair(
        "def g(x): x + 1\n@jit\n"
        f"def f(mutable v, x, y) {{ a, b = x, y; w = v; for (i in 0:2) {{ {body} }}; return a, b, w }}"
    )
    for types in ([VECTORS[0], "00i", "1.5"], rng.choices(VECTORS) + rng.choices(SCALARS, k=2)):
        type_names = [typestr(sessions.interpreted.run(text)) for text in types[1:]]
        choices = [
            [text for text in [*SCALARS, *types[1:]] if typestr(sessions.interpreted.run(text)) == type_name]
            for type_name in type_names
        ]
        for x, y in itertools.product(*choices):
            sessions.run(f"v = {types[0]}; kept = v; f(v, {x}, {y})")
            sessions.run("(v, kept)")
    assert not sessions.warnings


def test_a_value_that_is_out_of_range_for_its_vector_is_rejected():
    sessions = SessionPair(
        "@jit\ndef f(mutable v, x) { for (i in 0:2) { v.append!(1); v[i] = x; v.append!(x) }; return v }"
    )
    for value in ("5000000000l", "-2147483648l", "1e12"):
        assert "INT cannot hold" in sessions.run(f"v = 1 2; f(v, {value})")
    assert to_text(sessions.run("v = 1 2; f(v, 7l)")) == "[7,7,1,7,1,7]"
    assert not sessions.warnings


def test_a_stop_loss_strategy():
    sessions = SessionPair("""
        @jit
        def fall(level, peak): 1 - level / peak
        @jit
        def stopped(returns, limit = 0.1) {
            level, peak, i = 1, 1.0, 0
            out = take(true, size(returns))
            do {
                out[i] = false
                level *= 1 + nullFill(returns[i], 0)
                peak = max(peak, level)
                if (fall(level, peak) >= limit) { print "stopped at " + i; break }
                i += 1
            } while (i < size(returns))
            return table(returns, out as isOut)
        }""")
    assert to_text(sessions.run("stopped(0.1 NULL -0.2 0.5)").get_column("isOut")) == "[false,false,false,true]"
    assert sessions.printed == ["stopped at 2"] * 2
    assert "out of range for a vector of 0 items" in sessions.run("stopped(array(DOUBLE), limit=1.0)")
    assert not sessions.warnings


def test_recursion_has_a_limit():
    sessions = SessionPair("@jit def sumTo(n) { if (n == 0) return 0; return n + sumTo(n - 1) }")
    assert sessions.run("sumTo(100)") == 5050
    assert "nested too deeply" in run_and_capture(sessions.compiled, "sumTo(-1)")


def test_a_new_definition_reaches_compiled_callers():
    sessions = SessionPair("def g(x): x\n@jit\ndef f(n) { s = 0; for (i in 1..n) s += g(i); return s }")
    assert sessions.run("f(3)") == 6
    sessions.run("def g(x): 2 * x")
    assert sessions.run("f(3)") == 12


@pytest.mark.parametrize(
    "line", ['s += strlen("k" + i)', "try { s += i } catch (ex) { }", "d = dict(INT, INT)", "t[0, 0] = 1"]
)
def test_what_cannot_be_compiled_is_interpreted_with_a_warning_that_names_the_line(line):
    sessions = SessionPair(f"@jit\ndef f(mutable t) {{\ns = 0\nfor (i in 0:3) {{\n{line}\n}}\nreturn s }}")
    for _ in range(2):
        sessions.run("m = 1..4$2:2; f(m)")
    assert [warning.split(":")[0] for warning in sessions.warnings] == ["<input>, line 5"]


def test_a_stored_function_stays_compiled():
    sessions = SessionPair('x = 1\n@jit\ndef f() {\nfor (i in 0:1) s = "a"\n}')
    with sessions.compiled.activate():
        serialized = serialize_function(sessions.compiled.get_function("f"))
    sessions.compiled.call(deserialize_function(sessions.compiled, serialized))
    assert sessions.warnings[0].startswith("<input>, line 4: @jit cannot compile")


def test_a_signal_stops_an_infinite_loop():
    sessions = SessionPair("@jit\ndef f(mutable v, n) { do { for (i in 0:9) v[0] += 1 } while (n > 0) }")
    sessions.run("v = [0.0]; f(v, 0)")
    before, timer = (
        copy_value(sessions.compiled.variables["v"]),
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR2)),
    )
    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            sessions.compiled.run("f(v, 1)")
    finally:
        timer.join()
        signal.signal(signal.SIGUSR2, handler)
    assert before.item(0) == 9 <= sessions.compiled.run("v[0]")
