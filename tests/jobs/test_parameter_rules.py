"""Where a file or notebook declares its parameters, and how a form edits them."""

from datetime import date
from decimal import Decimal
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from jobdsl import Error
from jobdsl.api.parameters.cells import CellProgram
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.serialization import TextParameter


def send_request(session, request_type, **fields):
    (reply,) = Backend(UiContext(session)).handle_batch([{"type": request_type, **fields}])
    return reply.get("response", reply)


def get_parameter_lines(session, job):
    (field,) = (field for field in send_request(session, "FormFields", job=job) if field["name"] == "parameters")
    return field["value"]


@pytest.mark.parametrize(
    "source",
    [
        "book = 'all'; name = book\nname",
        "book, days = 'all', 1\nbook",
        "desk = book = 'all'\nbook",
        "book: str\nbook = 'all'\nbook",
        "names = [book for book in 'ab']\nbook = 'all'\nbook",
        "def get_book():\n    return book\nget_book()",
        "def get_book(book=book):\n    return book\nget_book()",
        "if 'book' not in globals():\n    book = 'all'\nbook",
        "try:\n    book\nexcept NameError:\n    book = 'all'\nbook",
        "globals().get('book', 'all')",
    ],
)
def test_a_python_file_receives_its_parameter(shared, tmp_path, source):
    (path := tmp_path / "job.py").write_text(source)
    assert shared.submit(path, parameters={"book": "fx"}).result() == "fx"


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("a.py", "def main():\n    book = 'all'\n    return book\nmain()", "a.py has no parameter 'book'"),
        ("a.py", "# book\n{'book': 1}", "a.py has no parameter 'book'"),
        ("a.py", "\nif __name__ == '__main__':\n    book = 'all'\n    print(book)", "no effect.*line 2"),
        ("a.py", "for book in 'ab':\n    print(book)", "no effect.*line 1"),
        ("a.py", "from os import sep as book\nbook", "no effect"),
        ("a.dos", "\nif (true) {\n book = `all\n print(book) }", "no effect.*line 2"),
        ("a.dos", "book, days = `all, 1\nbook", "no effect"),
        ("a.dos", "def f(book): book\nf(1)", "a.dos has no parameter 'book'"),
    ],
)
def test_a_parameter_without_effect_is_rejected(shared, tmp_path, name, source, message):
    (path := tmp_path / name).write_text(source)
    with pytest.raises(Error, match=message):
        shared.submit(path, parameters={"book": "fx"})


def test_a_run_fails_if_its_file_no_longer_has_the_parameter(shared, tmp_path):
    (path := tmp_path / "renamed.py").write_text("book = 'all'\nbook")
    job = shared.schedule("renamed", path, parameters={"book": "fx"})
    path.write_text("books = 'all'\nbooks")
    assert "has no parameter 'book'. Did you mean 'books'?" in shared.get_run(job.run()).wait().error


def test_the_run_date_replaces_its_default(shared, tmp_path):
    (path := tmp_path / "dated.py").write_text("from datetime import date\nrun_date = date.today()\nrun_date")
    assert shared.get_run(shared.schedule("dated", path).run("2020-01-02")).result() == date(2020, 1, 2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("book = 'all'\ndays = 1  # note", [("book = 'all'\ndays = 1  # note", 0, ["book", "days"])]),
        ("é = 'é'; book = 'é'; f(book)", [("é = 'é'; book = 'é';", 0, ["book"]), ("f(book)", 0, [])]),
        ("%load_ext x\nbook = 1\n!echo $book", [("%load_ext x\nbook = 1", 0, ["book"]), ("!echo $book", 2, [])]),
        ("%%bash\nbook=1\necho $book", [("%%bash\nbook=1\necho $book", 0, [])]),
    ],
)
def test_a_cell_is_split_only_before_a_use(source, expected):
    assert list(CellProgram([source]).split_cell(0, ["book", "days"])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, "python3"])
def test_a_notebook_without_a_tag_receives_its_parameters(session, kernel):
    cells = [
        "%config Completer.use_jedi = False\nimport enum\nSide = enum.Enum('Side', 'BUY SELL')",
        "book = 'all'\nside = Side.BUY\nsizes = [0.5]\npath = f'{book}.csv'\nassert book != 'bad'",
        "path, side is Side.SELL, sizes",
    ]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells))), "report.ipynb")
    parameters = {"book": "fx", "side": TextParameter("SELL", "SELL"), "sizes": TextParameter("[1]", [1])}
    run = session.submit("report.ipynb", parameters=parameters, kernel=kernel)
    assert repr(run.result(60)) == "('fx.csv', True, [1.0])"
    nbformat.validate(nbformat.reads(run.read_file(".ipynb").decode(), 4))
    assert "line 5" in session.submit("report.ipynb", parameters={"book": "bad"}, kernel=kernel).wait().error


def test_the_form_preserves_the_content_and_type_of_each_value(shared):
    parameters = {
        "tickers": [f"00000{number}" for number in range(8)],
        "query": f"select *\n  from trades where {'px > 0 and ' * 20}book = 'fx' ",
        "code": "000001",
        "empty": "",
        "fee": Decimal("0.10"),
        "days": (date(2027, 1, 4), date(2027, 1, 5)),
        "limits": {"fx": [1, None]},
        "output": Path("out/fx"),
        "rows": range(3),
    }
    job = shared.schedule("form", dict, parameters=parameters)
    lines = get_parameter_lines(shared, "form")
    for old, new in [
        ("000003", "600519"),
        ("'fx' ", "'eq' "),
        ("code=000001", "code=2"),
        ("0.10", "0.20"),
        ("-05", "-06"),
    ]:
        lines = lines.replace(old, new)
    assert "error" not in send_request(shared, "EditJob", job="form", fields={"parameters": lines})
    parameters["tickers"][3] = "600519"
    parameters |= {"query": parameters["query"].replace("fx", "eq"), "code": "2", "fee": Decimal("0.20")}
    parameters["days"] = (date(2027, 1, 4), date(2027, 1, 6))
    assert repr(shared.get_run(job.run()).result()) == repr(parameters)
    reply = send_request(shared, "EditJob", job="form", fields={"parameters": lines.replace("0, 3", "0, 4")})
    assert "rows has a value that cannot be edited as text" in reply["error"]


def test_an_edit_made_while_the_form_is_open_survives(shared):
    job = shared.schedule("concurrent", dict, parameters={"a": 1, "b": 1, "c": 1})
    original = get_parameter_lines(shared, "concurrent")
    job.update(parameters={"b": 2, "d": 2}, retries=3)
    send_request(shared, "EditJob", job="concurrent", fields={"parameters": "a=5\nb=1"}, original_parameters=original)
    assert shared.get_run(job.run()).result() == {"a": 5, "b": 2, "d": 2}
    assert job.settings()["retries"] == 3


def test_the_form_offers_the_declared_parameters(shared, tmp_path):
    def report(desk, book="all", days=None, run_date=None):
        pass

    shared.schedule("offered", report, "rates")
    expected = [{"name": "book", "default": "all"}, {"name": "days", "default": ""}]
    assert send_request(shared, "BodyParameters", job="offered") == expected
    (path := tmp_path / "a.py").write_text("sizes = [1]\napi_token = 'hunter2hunter2'\nframe = load(sizes)")
    expected = [{"name": "sizes", "default": "[1]"}, {"name": "api_token", "default": ""}]
    assert send_request(shared, "BodyParameters", file=str(path)) == expected
