import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jobdsl.notebook.magics import register_magics


class Notebook:
    """Runs cells in a real IPython shell, and re-raises their errors."""

    def __init__(self):
        self.shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        self.shell.display_formatter.mimebundle_formatter.enabled = True
        self.magics = register_magics(self.shell)

    def __call__(self, cell):
        outcome = self.shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    def html(self, value):
        return self.shell.display_formatter.mimebundle_formatter(value)[0]["text/html"]

    def restart(self):
        self.close()
        self.__init__()

    def close(self):
        self.magics.session.close()
        self.shell.cleanup()
        InteractiveShell.clear_instance()


@pytest.fixture
def notebook(home, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    notebook = Notebook()
    yield notebook
    notebook.close()
