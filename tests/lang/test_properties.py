import itertools
import random

import numpy as np
import pytest

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.emitter import COMPARISONS
from jobdsl.lang.inline_arithmetic import ARITHMETIC
from jobdsl.lang.intrinsics import INTRINSICS
from jobdsl.syntax.nodes import OPERATOR_LEVELS
from jobdsl.values import DOUBLE, Vector, are_equal, copy_value, from_python, to_text, typestr

SCALARS = [
    "0",
    "1",
    "-7",
    "2147483647",
    "-2147483647",
    "65536",
    "0.0",
    "2.5",
    "-1e308",
    "1e308",
    "00i",
    "00F",
    "true",
    "3l",
    "00l",
    "9223372036854775807l",
    "2025.01.02",
]
TOKENS = """
    x v t f sum add print 1 -1 2.5 `a "s" 2025.01.02 NULL ( ) [ ] { } , ; : . .. + - * < > = == += && ! ? -> $ & @ :E
    def if else for in return try catch throw break as not between and is timer assert const share mutable
    select exec top from where by group order desc limit join on case when then end update set delete insert into
    values create table drop alter union _$x _"a"
""".split()  # noqa: SIM905


def generate_expression(rng, leaves, operators, depth=3):
    if not depth or rng.random() < 0.25:
        return rng.choice(leaves)
    left, right = (generate_expression(rng, leaves, operators, depth - 1) for _ in range(2))
    return f"({left} {rng.choice(operators)} {right})"


def run_and_capture(interpreter, source):
    try:
        value = interpreter.run(source)
    except Error as error:
        return error.message
    return typestr(value), to_text(value)


def test_printed_metacode_parses_to_the_same_tree(interpreter):
    rng = random.Random(1)
    for _ in range(200):
        text = generate_expression(
            rng, ["a", "1", "sum(b)", "-c", "t.d[2]", '"s"', "(a ? 1 : 2)"], [*OPERATOR_LEVELS, ":"]
        )
        code = interpreter.run(f"<{text}>")
        assert interpreter.run(code.to_string()).node == code.node, text


def test_fast_paths_agree_with_the_operators(interpreter):
    """The body of a function has fast paths, and the top level has none outside loops."""
    rng = random.Random(2)
    for _ in range(90):
        body = generate_expression(
            rng, ["a", "b", "a", "b", "0", "3", "0.5", "long(a)", "-5l", "4611686018427387904l"], list(ARITHMETIC), 2
        )
        body += rng.choice(["", f" {rng.choice(list(COMPARISONS))} b"])
        interpreter.run(f"def f(a, b): {body}")
        for _ in range(15):
            interpreter.run(assignments := f"a = {rng.choice(SCALARS)}; b = {rng.choice(SCALARS)}")
            assert run_and_capture(interpreter, "f(a, b)") == run_and_capture(interpreter, body), (body, assignments)


def run_looped_and_unrolled(interpreter, start, steps, result):
    """Return the results of three iterations of `steps` in a function's loop, and unrolled without fast paths."""
    body = "; ".join(f"try {{ {step} }} catch (ex) {{ }}" for step in steps)
    interpreter.run(f"def f() {{ {start}; for (i in 0:3) {{ {body} }}; return {result} }}")
    unrolled = "; ".join([start, *(f"i = {i}; {body}" for i in range(3)), result])
    return run_and_capture(interpreter, "f()"), run_and_capture(interpreter, unrolled)


def test_longs_in_loops_agree_with_the_operators(interpreter):
    rng = random.Random(4)
    interpreter.run("def bump(mutable x) { x += 1 }")
    leaves = ["a", "b", "a", "b", "i", "0", "3", "-5l", "4611686018427387904l", "abs(a)"]
    others = ["bump(a)", "a, b = b, a", "c = a", "c = [a, b]", "c = eval(<a + 1>)", "c = 0 < a < b", "b = -b"]
    for _ in range(60):
        steps = [
            f"{rng.choice('ab')} {rng.choice(['=', '+=', '*='])} {generate_expression(rng, leaves, '+-*+-*/%', 2)}"
            for _ in range(2)
        ]
        steps.insert(rng.randrange(3), rng.choice([*others, f"b = {rng.choice(SCALARS)}"]))
        looped, unrolled = run_looped_and_unrolled(
            interpreter, "a = 1l; b = 2l; c = 0", steps, "(a, b, c, typestr a, typestr b)"
        )
        assert looped == unrolled, steps


@pytest.mark.parametrize("leaving", ["break", "throw 'no'"])
def test_a_long_is_up_to_date_however_its_loop_ends(interpreter, leaving):
    loop = f"for (i in 0:9) {{ s += i; if (i == 4) {leaving} }}"
    interpreter.run(f"def f() {{ s = 0l; try {{ {loop} }} catch (ex) {{ }}; return s }}")
    assert run_and_capture(interpreter, "f()") == ("LONG", "10")


@pytest.mark.parametrize(
    ("items", "new"),
    [("1.5 2 3", "i * 0.5"), ("1 NULL 3", "i"), ("1l 2l 3l", "i"), ("`a`b`c", '"k" + i'), ("1b 0b 1b", "i > 0")],
)
def test_items_changed_in_loops_reach_no_copy(interpreter, items, new):
    rng = random.Random(5)
    choices = [
        *[f"v.append!({new})", f"v[i] = {new}", f"v[size(v) - 1] = {new}"] * 3,
        "v[i] = v[i + 1]", "v[i] = NULL", "v.append!(v[-1])", f"v[99] = {new}", "v.pop!()", "w = v",
        "w = v[0:2]", "v = w",
        f"w.append!({new})", "v += v", "seen.append!(hasNull(v))", "seen.append!(v[i])", "seen.append!(table(v as c))",
    ]  # fmt: skip
    start = f"v = {items}; w = v; seen = array(ANY, 0)"
    for _ in range(20):
        steps = rng.choices(choices, k=6)
        looped, unrolled = run_looped_and_unrolled(interpreter, start, steps, "(v, w, seen)")
        assert looped == unrolled, steps


def test_a_loop_reads_any_array(interpreter):
    unaligned = np.frombuffer(bytes(1) + np.arange(3.0).tobytes(), offset=1)
    for data in (unaligned, np.arange(6.0)[::2] / 2, np.broadcast_to(1.0, 3)):
        interpreter.variables["v"] = Vector(DOUBLE, data)
        assert interpreter.run("s = 0.0; for (i in 0:3) s += v[i]; s") == 3


def test_arithmetic_on_long_vectors_changes_no_operand(interpreter):
    numbers = np.arange(100_000, dtype=np.int32)
    interpreter.variables.update(k=from_python(numbers), x=from_python(numbers / 2))
    interpreter.run("n = k; n[5] = NULL; before = (k, x, n)")
    for left, operator, right in itertools.product(
        ["k * 1", "x + 0", "n * 30000"], "+-*", ["k", "x", "n", "3l", "1e308", "NULL", "(k, x)[0]"]
    ):
        combined = interpreter.run(f"({left}) {operator} {right}")
        in_steps = interpreter.run(f"held = {left}; held {operator} {right}")
        assert typestr(combined) == typestr(in_steps) and are_equal(combined, in_steps), (left, operator, right)
    assert interpreter.run("eqObj(before, (k, x, n))")


@pytest.mark.parametrize(("name", "count"), INTRINSICS)
def test_intrinsics_agree_with_the_built_ins(interpreter, name, count):
    others = ['"Ab"', '""', '"É"', "1 2", "1.5 2", "(1, `a)", "{Ab: 1}", "set(1 2)", "2.345", "2", "-1", "00F", "800"]
    arguments = [SCALARS + others, others, ['"Abc"', "-1", "0", "1", "9"]][count - 1]
    names = ", ".join("abc"[:count])
    interpreter.run(f"def f(mutable {names}): {name}({names})")
    for combination in itertools.product(map(interpreter.run, arguments), repeat=count):
        results = []
        for function in ("f", name):
            interpreter.variables.update(zip("abc", map(copy_value, combination), strict=False))
            results.append(run_and_capture(interpreter, f"{function}({names})"))
        assert results[0] == results[1], combination


def test_any_text_returns_a_value_or_a_clear_error(interpreter):
    rng = random.Random(3)
    interpreter.context.write = len
    for _ in range(2000):
        session = Interpreter(interpreter.context)
        session.variables.update(x=1)
        text = " ".join(rng.choices(TOKENS, k=rng.randint(1, 6)))
        try:
            session.run(text)
        except Error as error:
            assert isinstance(error.__cause__, Error | NameError | None), text
