"""The pickled messages that a run and its forked kernel exchange through an anonymous temporary file."""

from typing import Literal, NamedTuple

from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Parameter

Language = Literal["python", "jobdsl"]
# The source of the injected cell, until the kernel has set the parameters and replied with their assignments.
SET_PARAMETERS = "%%% The parameters of this run were not set."


class KernelSetup(NamedTuple):
    """The details of the run that a kernel needs at startup."""

    task: Task
    language: Language
    path: str
    parameters: dict[str, Parameter]
    # For a Python file: its source chunks, and between them the names of the parameters to assign.
    file_parts: tuple[str | list[str], ...] = ()


class KernelOutcome(NamedTuple):
    """What the kernel reports about the run when it exits."""

    read_date: bool
    packages: dict[str, str]
    value: bytes | None
