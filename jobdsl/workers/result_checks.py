"""Validates a run's value with the job's `check` option."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from jobdsl.api.execution import Execution, RunFailure
from jobdsl.errors import Error, NotFound
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.states import Failure
from jobdsl.serialization import pack, unpack, unpack_script

_PACKED_NONE = pack(None)


def check_run_value(program: Program, packed: bytes | None, execution: Execution) -> None:
    """Raise `RunFailure` unless the value `packed` passes the check of `program` or of the task's options."""
    value = packed or _PACKED_NONE
    expression = execution.task.options.check
    name = program.check.title if program.check else expression

    # A null counts as one row, so it would pass a check on the row count.
    if packed is None and re.search(r"\bvalue\b", expression):
        raise RunFailure(Failure.CHECK, f"The check `{name}` failed. The run returned no value.")

    def run_check(previous: bytes) -> bool:
        if program.check:
            return _is_passing(_call_check_function(program.check, value, previous, execution))
        return _is_passing(_evaluate_expression(expression, value, previous, execution))

    try:
        uses_previous = program.check is not None or "previous" in expression
        previous = _get_previous_value(execution) if uses_previous else _PACKED_NONE
        passed = run_check(previous) if previous else _check_first_run(run_check, value, bool(expression), execution)
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".removesuffix(": ")
        raise RunFailure(Failure.CHECK, f"The check `{name}` failed: {cause}") from error
    if not passed:
        details = f"The value is {_summarize_value(value)}"
        if uses_previous:
            details += f", and the previous one {f'is {_summarize_value(previous)}' if previous else 'does not exist'}"
        if not previous and "previous" in expression:
            details += ". To let a first run pass, begin the check with `isVoid(previous) ? true :`"
        raise RunFailure(Failure.CHECK, f"The check `{name}` failed. {details}.")


def _get_previous_value(execution: Execution) -> bytes | None:
    with contextlib.suppress(NotFound):
        if previous := execution.session.get_run(execution.task.id, latest=False).previous():
            return previous.get_packed_result(is_input=False)
    return None


def _check_first_run(
    run_check: Callable[[bytes], bool], value: bytes, is_expression: bool, execution: Execution
) -> bool:
    """Run the check with no previous value, and if it needs one, with `value` itself, so that a first run can pass."""
    with contextlib.suppress(Exception):
        # A script rarely raises on a null, which compares as the smallest value.
        if (passed := run_check(_PACKED_NONE)) or not is_expression:
            return passed
    execution.write("There is no previous value, so the check compares the value with itself.")
    return run_check(value)


def _evaluate_expression(expression: str, value: bytes, previous: bytes, execution: Execution) -> Any:
    from jobdsl.lang import Interpreter
    from jobdsl.values import to_python

    interpreter = Interpreter(execution.session.interpreter.context)
    with interpreter.activate():
        interpreter.variables |= {"value": _unpack_for_script(value), "previous": _unpack_for_script(previous)}
        return to_python(interpreter.run(expression, "check"))


def _unpack_for_script(packed: bytes) -> Any:
    """Unpack `packed` as a script value. Columns of an unsupported type become strings, so the rest is checkable."""
    with contextlib.suppress(Error):
        return unpack_script(packed)
    import pandas as pd

    from jobdsl.values import from_python

    def convert_columns(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_columns(item) for key, item in value.items()}
        if not isinstance(value, pd.DataFrame):
            return value
        if any(name is not None for name in value.index.names):
            value = value.reset_index(allow_duplicates=True)
        for column_index in range(value.shape[1]):
            column = value.iloc[:, column_index].reset_index(drop=True)
            try:
                from_python(column)
            except Error:
                strings = column.dropna().astype(str).reindex(column.index, fill_value="")
                value.isetitem(column_index, strings.to_numpy())
        return value

    return from_python(convert_columns(unpack(packed)))


def _call_check_function(function: Body, value: bytes, previous: bytes, execution: Execution) -> Any:
    task = execution.task
    execution.task = replace(task, arguments=(value, previous), parameters={})
    try:
        return unpack(
            importlib.import_module(f"jobdsl.workers.bodies.{function.kind}").run(function, execution) or _PACKED_NONE
        )
    finally:
        execution.task = task


def _is_passing(check_result: Any) -> bool:
    """Return whether `check_result` is true, or all its elements are. A null is not true."""
    if check_result is None:
        raise Error("it returned no value, expected true or false.")
    if isinstance(check_result, bool | int | float):
        return bool(check_result) and check_result == check_result
    import numpy as np
    import pandas as pd

    elements = np.asarray(check_result).ravel()
    if pd.isna(elements).any():
        return False
    if not (
        elements.dtype == bool or pd.api.types.infer_dtype(elements) == "boolean" or isinstance(check_result, np.number)
    ):
        raise Error(f"it returned {type(check_result).__name__} {str(check_result)[:60]!r}, expected true or false.")
    return bool(elements.all())


def _summarize_value(packed: bytes) -> str:
    with contextlib.suppress(Exception):
        value = unpack(packed)
        shape: tuple[int, ...] = getattr(value, "shape", ())
        if len(shape) == 2:
            rows = "row" if shape[0] == 1 else "rows"
            columns = "column" if shape[1] == 1 else "columns"
            return f"a table of {shape[0]:,} {rows} and {shape[1]:,} {columns}"
        if isinstance(value, int | float | None) or (hasattr(value, "dtype") and not shape):
            return "nothing" if value is None else str(value)
        return f"a {type(value).__name__} of length {len(value):,}"
    return f"{len(packed):,} bytes long"
