"""Converts a failure caused by an argument of the wrong type into an error that names the parameter.

Annotations are inspected only after a call has failed, so valid calls have no overhead.
"""

import functools
import inspect
import types
import typing
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

from jobdsl.errors import WrongType

_TYPE_DESCRIPTIONS = {"NoneType": "None", "Iterable": "a list", "Mapping": "a dictionary", "PathLike": "a path"}


def report_type_errors[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `function` so that a call that fails because of an argument's type raises `WrongType`."""

    @functools.wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError, AttributeError) as error:
            if not isinstance(error, WrongType) and (message := _find_argument_error(function, arguments, keywords)):
                raise WrongType(message) from error
            raise

    return call_function


def report_method_type_errors[Class: type](cls: Class) -> Class:
    """Apply `report_type_errors` to every public method of `cls`."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, types.FunctionType) and (name[0] != "_" or name.endswith("item__")):
            setattr(cls, name, report_type_errors(member))
    return cls


def _find_argument_error(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """Return the error in `arguments` and `keywords` for `function`, or "". It omits values, which may be secret."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    try:
        bound_arguments = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        return f"{function.__name__}: {error}."
    for name, value in bound_arguments.items():
        if not _matches_annotation(value, annotation := signature.parameters[name].annotation):
            return f"`{name}` must be {_describe_annotation(annotation)}, not {_describe_value_type(value)}."
    return ""


def _matches_annotation(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    type_arguments = typing.get_args(annotation)
    if origin is typing.Union:
        return any(_matches_annotation(value, member_type) for member_type in type_arguments)
    if origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type):
        return True
    if origin is Iterable and isinstance(value, list | tuple | set):
        return all(_matches_annotation(item, *type_arguments) for item in value)
    return isinstance(value, int | float if origin is float else origin)


def _describe_annotation(annotation: Any) -> str:
    origin = typing.get_origin(annotation) or annotation
    type_arguments = typing.get_args(annotation)
    if origin is typing.Union:
        return " or ".join(map(_describe_annotation, type_arguments))
    element_description = (
        f" of {_describe_annotation(*type_arguments)}" if origin is Iterable and type_arguments != (Any,) else ""
    )
    return _TYPE_DESCRIPTIONS.get(origin.__name__, str(origin.__name__)) + element_description


def _describe_value_type(value: Any) -> str:
    if isinstance(value, list | tuple | set) and value:
        return f"a {type(value).__name__} of {' and '.join(sorted({type(item).__name__ for item in value}))}"
    return _describe_annotation(type(value))
