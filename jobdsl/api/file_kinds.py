"""Names the kind of a file that a command does not accept, and the command that does."""

import shlex
from collections.abc import Container
from pathlib import Path

from jobdsl.errors import Error

# For each suffix: its description, and the command that takes such a file.
_KINDS = {
    ".dos": ("a script", "jobdsl run"),
    ".py": ("a Python file", "jobdsl submit --wait"),
    ".ipynb": ("a notebook", "jobdsl submit --wait"),
    ".sh": ("a shell script", "jobdsl submit --wait"),
    ".toml": ("a jobs file", "jobdsl apply"),
    ".xml": ("a Moqui XML file", "jobdsl import"),
    ".cron": ("a crontab", "jobdsl import --crontab"),
    ".crontab": ("a crontab", "jobdsl import --crontab"),
}


def check_file_kind(path: Path, accepted_suffixes: Container[str], expected: str) -> None:
    """Raise `Error` if `path` is of a known kind that is not in `accepted_suffixes`, which `expected` describes."""
    suffix = ".crontab" if path.stem.lower() == "crontab" and path.suffix in ("", ".txt") else path.suffix.lower()
    if suffix in _KINDS and suffix not in accepted_suffixes:
        description, command = _KINDS[suffix]
        raise Error(f"{path.name} is {description}, not {expected}. Use `{command} {shlex.quote(str(path))}`.")
