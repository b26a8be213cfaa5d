"""A job's parameters. This module converts them to the stored form.

`statements` and `cells` find those that source code accepts, and `binding` converts them to the values that a run
receives. `definition.parameter_checks` validates them.
"""

import reprlib
from collections.abc import Mapping
from datetime import date
from typing import Any

from jobdsl.errors import Error
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import TextParameter, pack


def pack_parameters(parameters: Mapping[str, Any]) -> dict[str, Parameter]:
    """Return `parameters` with each value serialized and paired with its display text."""
    if not all(isinstance(name, str) for name in parameters):
        raise Error(f"parameters: every name must be a string, not {list(parameters)!r:.80}.")
    return {name: _pack_parameter(value) for name, value in parameters.items()}


def _pack_parameter(value: Any) -> Parameter:
    if isinstance(value, Parameter):
        return value
    if isinstance(value, TextParameter):
        return Parameter(pack(value.inferred_value), value.text, is_text=True)
    return Parameter(pack(value), str(value) if isinstance(value, date) else reprlib.repr(value))
