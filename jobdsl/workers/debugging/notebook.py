"""Runs a notebook's cells in this process, without a kernel, so that a debugger can use the terminal."""

import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jobdsl.api.definition.notebook_files import INJECTED_TAG
from jobdsl.api.execution import Execution
from jobdsl.scheduling.programs import Body
from jobdsl.serialization import pack_script
from jobdsl.workers.bodies import pack_last_value, pack_run_value
from jobdsl.workers.bodies.file import get_runnable_path
from jobdsl.workers.bodies.notebook import get_language, get_tags, inject_parameters, read_notebook
from jobdsl.workers.jupyter_kernels.parameters import set_python_parameter, set_script_parameter


class _Shell(InteractiveShell):
    """A shell that keeps a cell's exception in `error` instead of printing it."""

    error: BaseException | None = None

    def enable_gui(self, gui: Any = None) -> None:
        """Ignore `gui`, so that `%matplotlib inline` works."""

    def showtraceback(self, *arguments: Any, **keywords: Any) -> None:
        self.error = sys.exception()

    def showsyntaxerror(self, *arguments: Any, **keywords: Any) -> None:
        self.error = sys.exception()


def run_notebook(body: Body, execution: Execution) -> bytes | None:
    """Run the notebook `body` with the parameters of `execution`, and return the packed value of its last cell."""
    path = get_runnable_path(body, execution)
    sys.path.insert(0, str(path.parent))
    notebook = read_notebook(path)
    parameters = inject_parameters(notebook, path, execution)
    shell = None
    if get_language(notebook, path) == "python":
        shell = _Shell.instance(config=Config({"HistoryManager": {"enabled": False}}), colors="nocolor")
        # Only the last cell's value is printed, by the caller.
        shell.displayhook.compute_format_data = lambda result: ({}, {})
        shell.displayhook.write_output_prompt = lambda: None
        # IPython's `exit` only requests a shutdown.
        shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    value = None
    for cell in notebook.cells:
        if INJECTED_TAG in get_tags(cell):
            for name in cell.metadata["names"]:
                if shell:
                    set_python_parameter(shell.user_ns, name, parameters[name])
                else:
                    set_script_parameter(execution.session.interpreter.variables, name, parameters[name])
        elif cell.cell_type == "code" and cell.source.strip() and "skip-execution" not in get_tags(cell):
            try:
                value = (
                    _run_python_cell(shell, cell.source)
                    if shell
                    else execution.session.interpreter.run(cell.source, f"<cell of {path.name}>")
                )
            except Exception:
                if "raises-exception" not in get_tags(cell):
                    raise
    if shell:
        return pack_last_value(value, execution.write)
    with execution.session.interpreter.activate():
        return pack_run_value(value, pack_script)


def _run_python_cell(shell: _Shell, source: str) -> Any:
    """Return the value of the cell `source`. Raise its exception, even one that a magic only displayed."""
    shell.error = None
    result = shell.run_cell(source, store_history=True)
    if shell.error:
        raise shell.error
    result.raise_error()
    return result.result
