"""Derives a job's name from its shell command."""

import itertools
import re
from collections.abc import Container
from pathlib import PurePosixPath

_MAX_NAME_LENGTH = 40
_SEPARATOR = re.compile(r"&&|\|\||[;|()]")
_REDIRECTION = re.compile(r"[0-9&]?[<>]+&?\s*\S+")
_SCRIPT_SUFFIXES = frozenset(
    [".sh", ".bash", ".py", ".r", ".pl", ".rb", ".js", ".php", ".sql", ".dos", ".ipynb", ".jar"]
)
# Commands that prepare the shell for the one that does the work.
_SETUP_COMMANDS = frozenset(["cd", ".", "source", "export", "set", "test", "[", "[[", "sleep", "umask", "mkdir"])
# Programs that run the program in their arguments.
_LAUNCHER = re.compile(r"env|exec|nice|ionice|nohup|time|timeout|flock|sudo|(ba|z|da)?sh|uvx?|run|poetry|python[\d.]*")
_NON_PROGRAM = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?|.*\.lock")


def derive_name(command: str) -> str:
    """Return the stem of the first script in `command`, or else the name of the first program that does its work."""
    segments = (segment.split() for segment in _SEPARATOR.split(_REDIRECTION.sub(" ", command)))
    words = [word.strip("\"'") for words in segments if words and words[0] not in _SETUP_COMMANDS for word in words]
    paths = [PurePosixPath(word) for word in words if not _NON_PROGRAM.fullmatch(word)]
    script_stems = (path.stem for path in paths if path.suffix.lower() in _SCRIPT_SUFFIXES)
    program_names = (path.name for path in paths if not _LAUNCHER.fullmatch(path.name))
    name = next(itertools.chain(script_stems, program_names), "")
    return re.sub(r"[\W]+", "-", name)[:_MAX_NAME_LENGTH].strip("-") or "command"


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3`, ... that is not in `used_names`."""
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)
