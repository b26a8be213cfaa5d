"""One module for each kind of body. Its `run(body, execution)` returns the packed value, or None if there is none.

A module that runs scripts also has `warm_up(body)`, which is called a few seconds before a slot. These modules may
import `api` and all packages below it. They defer importing the language, which most Python runs never use.
"""

from collections.abc import Callable
from typing import Any

from jobdsl.api.execution import Execution, RunFailure
from jobdsl.errors import Error
from jobdsl.scheduling.states import Failure, State
from jobdsl.serialization import pack, pack_result


def get_packed_arguments(execution: Execution) -> tuple[bytes, ...]:
    """Return the packed arguments of `execution`. A callback gets its run's ID, description, success and result."""
    task = execution.task
    if task.role != "callback":
        return task.arguments
    handle = execution.session.get_run(task.id, latest=False)
    succeeded = handle.record().state is State.FINISHED
    result = handle.get_packed_result() if succeeded else pack(handle.record().error)
    return pack(task.id), pack(task.description), pack(succeeded), result


def pack_run_value(value: Any, packer: Callable[[Any], bytes] = pack_result) -> bytes | None:
    """Return `value` packed by `packer`, or None for None. Raise `RunFailure` if it cannot be packed."""
    try:
        return None if value is None else packer(value)
    except Error as error:
        raise RunFailure(Failure.VALUE, f"The job ran, but its value was lost. {error}") from error


def pack_last_value(value: Any, write: Callable[[str], object]) -> bytes | None:
    """Return `value`, the last expression of a file, cell or notebook, packed as by `pack_run_value`.

    A program may end with any call, so a value that cannot be packed is logged with `write` and does not fail the run.
    """
    try:
        return pack_run_value(value)
    except RunFailure as failure:
        write(f"Note: the last line's value was not kept. {failure.__cause__}")
        return None
