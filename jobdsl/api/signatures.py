"""Expands `**options` for `help()` and notebooks, which do not resolve `Unpack` as type checkers do."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from jobdsl.api.definition.options import JobChanges
from jobdsl.scheduling.option_table import format_help


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


def expand_keyword_signatures[Class: type](cls: Class) -> Class:
    """Add the keywords of each `**options: Unpack[...]` in `cls` to the method's signature and docstring."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        # Evaluating the annotations of the other methods would trigger their lazy imports.
        if inspect.unwrap(method).__code__.co_flags & inspect.CO_VARKEYWORDS:
            _expand_keywords(method)
    return cls


def _expand_keywords(method: Callable[..., Any]) -> None:
    signature = inspect.signature(method)
    *explicit_parameters, variadic = signature.parameters.values()
    (typed_dict,) = typing.get_args(variadic.annotation)
    default = _Unchanged() if typed_dict is JobChanges else None
    keyword_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default) for name in typed_dict.__annotations__
    ]
    vars(method)["__signature__"] = signature.replace(parameters=explicit_parameters + keyword_parameters)
    # The entry for `**options` is the last line of the docstring.
    prefix = (inspect.getdoc(method) or "").partition(f"\n    **{variadic.name}:")[0]
    method.__doc__ = prefix + format_help(typed_dict)
