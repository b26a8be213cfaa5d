"""What a run executes, and where. Field names are the stored format, as in `records`."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct

from jobdsl.environment import Environment


class Body(Struct, frozen=True, omit_defaults=True):
    """The code of a job. Only the worker module that `kind` names interprets `code`."""

    kind: Literal["script", "python", "cell", "file", "service", "command", "delivery"]
    code: bytes
    title: str
    source: str = ""
    # The modules that a function or cell imports before any code of its own runs.
    imports: tuple[str, ...] = ()
    # For export: a function or cell as a self-contained file, or else the reason why there is none.
    standalone: str = ""
    unexportable: str = ""
    # For a job's Python function: its packed parameters and defaults, which can be read without unpickling `code`.
    signature: bytes = b""
    # For a command: its shell, if that is not the default, and its standard input.
    shell: str = ""
    stdin: bytes = b""

    @property
    def path(self) -> Path | None:
        """The path of a file body, or None for any other kind."""
        return Path(os.fsdecode(self.code)) if self.kind == "file" else None

    @property
    def suffix(self) -> str:
        """The lowercase suffix of a file body, such as ".py", or "" for any other kind."""
        return self.path.suffix.lower() if self.path else ""

    @property
    def label(self) -> str:
        """The path of a file body, or else the title."""
        return str(self.path or self.title)

    @property
    def is_service(self) -> bool:
        """Whether it names a function that is looked up for each run."""
        return self.kind == "service"

    @property
    def is_script(self) -> bool:
        """Whether it is a script function, a script cell or a `.dos` file."""
        return self.kind == "script" or self.suffix == ".dos"

    @property
    def is_python_function(self) -> bool:
        """Whether it is a stored Python callable."""
        return self.kind == "python"

    @property
    def is_python_cell(self) -> bool:
        """Whether `code` is an encoded `Cell`."""
        return self.kind == "cell"

    @property
    def is_python_program(self) -> bool:
        """Whether it is Python source that runs at module level: a cell or a `.py` file."""
        return self.is_python_cell or self.suffix == ".py"

    @property
    def runs_in_shell(self) -> bool:
        """Whether it is a command or a `.sh` file."""
        return self.kind == "command" or self.suffix == ".sh"

    @property
    def takes_argv(self) -> bool:
        """Whether it receives its positional arguments as a command line."""
        return self.runs_in_shell or self.suffix == ".py"

    @property
    def is_notebook(self) -> bool:
        """Whether it is an `.ipynb` file."""
        return self.suffix == ".ipynb"

    @property
    def has_stored_code(self) -> bool:
        """Whether `code` is a stored function or cell, as opposed to text that is resolved for each run."""
        return self.kind not in ("file", "service", "command")

    @property
    def may_run_python(self) -> bool:
        """Whether running it may execute the user's Python code."""
        return not (self.is_script or self.kind == "delivery")

    @property
    def accepts_kernel(self) -> bool:
        """Whether the option `kernel` applies to it."""
        return self.suffix in (".py", ".ipynb")

    @property
    def default_job_kind(self) -> Literal["schedule", "service"]:
        """The kind of a recurring job with this body, unless another is specified."""
        return "service" if self.is_service else "schedule"


class Program(Struct, frozen=True, omit_defaults=True):
    """A body with its environment and callbacks. It is stored once under its hash, and shared by jobs and runs."""

    body: Body
    environment: Environment
    on_complete: Body | None = None
    # A function that validates the run's value, given the previous one.
    check: Body | None = None


class Cell(Struct, omit_defaults=True):
    """The `code` of a Python cell. `captured` is a pickle of the notebook variables that it uses.

    In format 1, `source` begins with the notebook's imports and functions instead, and `values` are packed.
    """

    source: str
    values: dict[str, bytes] = {}
    captured: bytes = b""
