"""Converts a function, a file path or a service name into a body that can be stored."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.errors import Error
from jobdsl.redaction import mask_passwords
from jobdsl.scheduling.programs import Body

FILE_SUFFIXES = (".dos", ".py", ".ipynb", ".sh")


def prepare_body(source: Any) -> PreparedBody:
    """Return the prepared body for `source`: a Python or script function, a file path or a service name."""
    if isinstance(source, PreparedBody):
        return source
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source.lower().endswith(FILE_SUFFIXES)):
        return _prepare_file_body(Path(source))
    if isinstance(source, str):
        return PreparedBody(Body("service", source.encode(), source))
    if (values := sys.modules.get("jobdsl.values")) and isinstance(source, values.Function):
        from jobdsl.lang.function_serialization import serialize_function

        return prepare_script_body(serialize_function(source), source.name)
    if source is None:
        raise Error("A job needs a body: a function, a file or `command`.")
    if not callable(source):
        suffixes = ", ".join(FILE_SUFFIXES)
        raise Error(f"A job's body must be a function or the path of a {suffixes} file, not {type(source).__name__}.")
    from jobdsl.api.definition.capture import function_draft  # cloudpickle is slow to import

    return function_draft(source)


def prepare_script_body(serialized: bytes, title: str) -> PreparedBody:
    """Return the prepared body for a `serialized` script function or cell."""
    from jobdsl.lang.function_serialization import compute_fingerprint

    return PreparedBody(
        Body("script", serialized, title, _get_redacted_source(serialized)),
        lambda: str(compute_fingerprint(serialized)).encode(),
    )


@functools.lru_cache(maxsize=64)
def _get_redacted_source(serialized: bytes) -> str:
    from jobdsl.lang.function_serialization import get_function_source

    return mask_passwords(get_function_source(serialized))


def _prepare_file_body(path: Path) -> PreparedBody:
    path = path.expanduser().absolute()
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise Error(f"{path.name} cannot be a job: its name must end in one of {', '.join(FILE_SUFFIXES)}.")
    if not path.is_file():
        raise Error(f"There is no file {path}.")
    return PreparedBody(Body("file", os.fsencode(path), path.name, str(path)))
