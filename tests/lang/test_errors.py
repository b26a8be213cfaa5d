import pytest

from jobdsl.errors import Error
from jobdsl.lang import is_complete, read_script
from jobdsl.syntax.parser import MAX_SCRIPT_SIZE
from jobdsl.values import Function


def get_error_text(interpreter, source):
    with pytest.raises(Error) as raised:
        interpreter.run(source, "job.dos")
    return str(raised.value)


def test_an_unknown_name_shows_its_location_and_a_suggestion(interpreter):
    assert get_error_text(interpreter, 'total = 1\n\n\tx = "价格" + totl').splitlines() == [
        "job.dos, line 3: Unknown name 'totl'. Did you mean 'total'?",
        '    x = "价格" + totl',
        "                 ^^^^",
    ]


def test_a_failure_in_nested_calls_shows_each_call(interpreter):
    interpreter.run("\ndef inner(x) {\n  return 1 + x * `a\n}", "lib.dos")
    lines = get_error_text(interpreter, "\ndef outer(v): each(inner, v)\nouter(1 2)").splitlines()
    assert lines[0].startswith("lib.dos, line 3: The operator *")
    assert lines[1:] == [
        "    return 1 + x * `a",
        "               ^^^^^^",
        "  called from job.dos, line 2: def outer(v): each(inner, v)",
        "  called from job.dos, line 3: outer(1 2)",
    ]


def test_a_failure_in_a_file_that_was_run_points_into_the_file(interpreter, tmp_path):
    (tmp_path / "inner.dos").write_text('\nthrow "no data"')
    lines = get_error_text(interpreter, 'run "inner.dos"').splitlines()
    assert (lines[0], lines[-1]) == ("inner.dos, line 2: no data", '  called from job.dos, line 1: run "inner.dos"')


def test_an_interrupt_is_not_caught(interpreter):
    class Interrupt(Function):
        def __call__(self):
            raise KeyboardInterrupt

    interpreter.variables["interrupt"] = Interrupt()
    with pytest.raises(KeyboardInterrupt):
        interpreter.run("try { interrupt() } catch (ex) { }")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("f(1, 2", "This '(' is never closed"),
        ("[1, 2)", "'[' is still open"),
        ('x = "abc', "string is never closed"),
        ("/* abc", "comment is never closed"),
        ("x = 1 # 2", "Unexpected character '#'"),
        ("if 1 print 2", "Unexpected '1'"),
        ("(" * 500 + "1" + ")" * 500, "nested at most 100 deep"),
        ("for (i in 0:1) " * 30 + "print i", "nested too deeply"),
        ("- " * 3000 + "1", "nested too deeply"),
        ("insert into t(a, ) values (1)", "Empty entry in a column list"),
        ("use " + "a::" * 2000 + "b", "There is no module"),
        ("1" * 5000, "too many digits"),
        (" " * (MAX_SCRIPT_SIZE + 1), "larger than a script may be"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_source_is_rejected(interpreter, source, message):
    assert message in get_error_text(interpreter, source)


def test_long_sums_and_branches_are_within_the_limits(interpreter):
    branches = " else ".join(f"if (x == {number}) return {number}" for number in range(200))
    assert interpreter.run(f"def f(x) {{ {branches} }}\nf(199) + " + " + ".join(["1"] * 500)) == 699


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_scripts_as_editors_save_them(interpreter, tmp_path, encoding, line_end):
    path = tmp_path / "my job.dos"
    path.write_bytes(line_end.join(["// 日终", "\t价格 = 2 /* 元 */", "价格 * 3"]).encode(encoding))
    assert interpreter.run(read_script(path)) == 6


def test_unreadable_scripts(tmp_path):
    (tmp_path / "old.dos").write_bytes("// 日终".encode("gbk"))
    with pytest.raises(Error, match="not UTF-8"):
        read_script(tmp_path / "old.dos")
    with pytest.raises(Error, match="No such file"):
        read_script(tmp_path / "absent.dos")


def test_checking_runs_and_defines_nothing(interpreter):
    interpreter.check('def f(): 1\nx = f()\nthrow "ran"')
    interpreter.check('run "other.dos"\ngo\nmadeThere(1)')
    interpreter.check("use absent\nunknown(7.5P)", syntax_only=True)
    assert (interpreter.variables, interpreter.functions) == ({}, {})


def test_a_cached_script_is_recompiled_when_its_names_are_rebound(interpreter):
    interpreter.run("def f(x): x * 10")
    assert [interpreter.run("f -3") for _ in range(2)] == [-30, -30]
    interpreter.variables["f"] = 10
    assert interpreter.run("f -3") == 7


@pytest.mark.parametrize(
    "source", ["def f() {", "x = [1,", "x = 1 +", "x =", "if (x)", "'ab", "select * from", "a ? b :"]
)
def test_incomplete(source):
    assert not is_complete(source)


@pytest.mark.parametrize("source", ["", "x = 1", "def f() { }", "reduce(+, v)", "x = )", "select * from t", "return"])
def test_complete(source):
    assert is_complete(source)


@pytest.mark.parametrize(
    "source",
    [
        'login("admin", "hunter22" + nope)',
        'login("admin",\n  "hunter22" + nope)',
        'login("admin",\n  string(upper(lower("hunter22") * 2)))',
        'def f(x): x * 2\nlogin("admin",\n  f("hunter22"))',
        'createUser{"ann",\n  x.y "hunter22" = }',
    ],
)
def test_an_error_shows_no_password(interpreter, source):
    message = get_error_text(interpreter, source)
    assert "job.dos, line" in message and "hunter22" not in message


def test_lines_after_a_login_are_shown(interpreter):
    assert "    1 + nope" in get_error_text(interpreter, 'login("admin",\n  "hunter22")\n1 + nope').splitlines()
