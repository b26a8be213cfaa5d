import pytest

from jobdsl.lang import Interpreter
from jobdsl.values.context import Context


@pytest.fixture
def interpreter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Interpreter(Context(home=tmp_path / "home"))
