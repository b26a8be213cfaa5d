"""Splits a Python file into cells, so that a kernel without jobdsl can receive its parameters."""

import importlib.util
from pathlib import Path

from jobdsl.api.execution import Execution
from jobdsl.api.parameters.binding import RUN_DATE, get_run_parameters
from jobdsl.api.parameters.cells import CellProgram, pad_source
from jobdsl.scheduling.records import Parameter
from jobdsl.workers.bodies.file import save_run_source


def split_at_defaults(path: Path, execution: Execution) -> tuple[list[str | list[str]], dict[str, Parameter]]:
    """Return the parts of the file at `path` in order, and the run's parameters.

    A part is either source or the names of the parameters to assign at that point.
    """
    source = importlib.util.decode_source(path.read_bytes())
    save_run_source(source, execution)
    # The kernel may have a newer Python, whose syntax this interpreter cannot parse.
    if not (execution.task.parameters or RUN_DATE in source):
        return [[], source], {}
    program = CellProgram([source])
    program.signature.check_names(execution.task.parameters, path.name)
    parameters = get_run_parameters(execution, program.input_names)
    parts: list[str | list[str]] = [list(parameters)]
    for chunk in program.split_cell(0, parameters):
        parts.append(pad_source(chunk.source, chunk.line_offset))
        if chunk.names:
            parts.append(chunk.names)
    return parts, parameters
