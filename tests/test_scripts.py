"""Runs the scripts under tests/scripts.

A line `// --- title` starts a test case, which has its own interpreter, home and working directory. A case runs in
chunks, each ending at a comment: `// => text` for the expected output and value, or `// error: text`.
"""

import re
from pathlib import Path

import pytest

from jobdsl.errors import Error
from jobdsl.lang import Interpreter, read_script
from jobdsl.values import to_text
from jobdsl.values.context import Context

SCRIPTS = Path(__file__).with_name("scripts")
TITLE = re.compile(r"^// --- *(.*)\n", re.M)
EXPECTATION = re.compile(r"// error: (.*)|(// =>.*(?:\n[ \t]*// =>.*)*)")


def collect_cases():
    for path in sorted(SCRIPTS.rglob("*.dos")):
        text = read_script(path)
        topic = path.relative_to(SCRIPTS).with_suffix("").as_posix()
        titles = list(TITLE.finditer(text))
        for title, next_title in zip(titles, [*titles[1:], None], strict=False):
            body = text[title.end() : next_title and next_title.start()]
            yield pytest.param(path.name, text.count("\n", 0, title.end()), body, id=f"{topic}: {title[1]}")


def split_lines(text):
    return [line.rstrip() for line in text.rstrip().splitlines()]


@pytest.mark.parametrize(("filename", "lines_above", "body"), list(collect_cases()))
def test_script(filename, lines_above, body, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = []
    interpreter = Interpreter(Context(home=tmp_path / "home", write=printed.append))
    start = 0

    def run_until(end):
        value = interpreter.run("\n" * (lines_above + body.count("\n", 0, start)) + body[start:end], filename)
        with interpreter.activate():
            return "\n".join(printed if value is None else [*printed, to_text(value)])

    for expectation in EXPECTATION.finditer(body):
        location = f"{filename}, line {lines_above + body.count(chr(10), 0, expectation.start()) + 1}"
        if expectation[1]:
            with pytest.raises(Error) as raised:
                run_until(expectation.start())
            assert expectation[1].strip() in raised.value.message, location
        else:
            expected = re.sub(r"^[ \t]*// => ?", "", expectation[2], flags=re.M)
            assert split_lines(run_until(expectation.start())) == split_lines(expected), location
        printed.clear()
        start = expectation.end()
    assert start, "the case expects nothing"
    run_until(len(body))
