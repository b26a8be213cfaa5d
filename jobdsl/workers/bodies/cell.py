"""Runs a Python cell, which is stored as source with the values that it captured from its notebook."""

import functools
import re

import msgspec

from jobdsl.api.execution import Execution
from jobdsl.errors import Error
from jobdsl.pickling.legacy import declare_python
from jobdsl.scheduling.programs import Body, Cell
from jobdsl.serialization import unpack
from jobdsl.workers.bodies import python
from jobdsl.workers.bodies.legacy_bytecode import is_same_python
from jobdsl.workers.bodies.main_module import MainInitializer, Namespace, create_main_namespace, share_with_children
from jobdsl.workers.bodies.python_source import PythonProgram
from jobdsl.workers.matplotlib_capture import record_open_figures

_MAIN_GUARD = re.compile(r"""^if __name__ *== *["']__main__["']""", re.MULTILINE)


def run(body: Body, execution: Execution) -> bytes | None:
    """Run the cell `body` in a new `__main__`, and return its packed value."""
    cell = msgspec.msgpack.decode(body.code, type=Cell)
    main = create_main_namespace()
    if cell.captured:
        python.load_for_run(cell.captured, body, main, execution)
    for name, packed in cell.values.items():
        try:
            with declare_python(is_same_python(execution.environment)):
                main[name] = unpack(packed)
        except Error as error:
            raise Error(f"The cell uses '{name}'. {error}") from error
    program = PythonProgram.from_source(cell.source, f"<Cell {body.title}>", execution)
    if _MAIN_GUARD.search(cell.source) and not cell.values:
        share_with_children(main, lambda: functools.partial(_rerun_cell, cell.captured, program))
    else:
        share_with_children(main, lambda: _copy_definitions(main))
    try:
        return program.run(main, execution)
    finally:
        # As in Jupyter, a figure that cannot be drawn does not change the cell's outcome.
        try:
            record_open_figures()
        except Exception as error:
            execution.write(f"Note: a chart was not stored: {type(error).__name__}: {error}")


def _rerun_cell(captured: bytes, program: PythonProgram, main: Namespace) -> None:
    if captured:
        python.load_function(captured, main)
    program.evaluate(main)


def _copy_definitions(main: Namespace) -> MainInitializer:
    """Return a function that copies the definitions in `main` to a child, where an unguarded cell cannot run again."""
    from jobdsl.pickling.pickler import Pickler  # cloudpickle is slow to import

    pickler = Pickler(main)
    storable = {
        name: value
        for name, value in main.items()
        if callable(value) and getattr(value, "__module__", "") == "__main__" and pickler.can_store(value)
    }
    return functools.partial(python.load_function, pickler.dumps_body(None, storable))
