"""Regenerates the members of a dataclass, named tuple or enumeration whose `class` statement is unavailable."""

import dataclasses
import enum
import inspect
from typing import Any

from jobdsl.pickling import restoring

_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only", "doc")
_FIELD_KINDS = {"_FIELD": "field", "_FIELD_INITVAR": "init", "_FIELD_CLASSVAR": "class"}


def split_generated_members(cls: Any, members: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...] | None]:
    """Return the `members` to store, and the function of `restoring` that generates the others, with its arguments."""
    if "__dataclass_fields__" in members and "__pydantic_validator__" not in members:
        stored = _exclude_generated(members, {"__dataclass_fields__", "__dataclass_params__", "__replace__"})
        options = {name: getattr(members["__dataclass_params__"], name) for name in _DATACLASS_OPTIONS}
        fields = [
            (name, _FIELD_KINDS[field._field_type.name], field.type, get_field_options(field))
            for name, field in members["__dataclass_fields__"].items()
        ]
        # A base whose methods refer to this class is still empty when this class is generated.
        if hasattr(cls, "__post_init__"):
            stored.setdefault("__post_init__", cls.__post_init__)
        return stored, (restoring.as_dataclass, options, fields)
    if issubclass(cls, tuple) and {"_fields", "_make"} <= members.keys():
        stored = _exclude_generated(members, {"__new__", *members["_fields"]})
        defaults = tuple(members["_field_defaults"].values()) or None
        return stored, (restoring.as_named_tuple, members["_fields"], defaults, tuple(stored))
    if issubclass(cls, enum.Enum):
        stored = {name: member for name, member in members.items() if name not in cls.__members__}
        return stored, (restoring.as_enum, get_member_attributes(cls))
    return members, None


def get_field_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Return the keyword arguments with which `dataclasses.field` recreates `field`."""
    options = {name: getattr(field, name, dataclasses.MISSING) for name in _FIELD_OPTIONS}
    # cloudpickle stores a copy of `MISSING`, so a legacy field cannot be compared by identity.
    options = {name: value for name, value in options.items() if type(value) is not type(dataclasses.MISSING)}
    return options | {"metadata": dict(field.metadata)}


def get_member_attributes(cls: type) -> dict[str, dict[str, Any]]:
    """Return the instance attributes of each member if `cls` is an enumeration, without those that `enum` sets."""
    members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    return {
        name: {key: value for key, value in vars(member).items() if not key.endswith("_")}
        for name, member in members.items()
    }


def _exclude_generated(members: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: member for name, member in members.items() if name not in names and not _is_generated(member)}


def _is_generated(member: Any) -> bool:
    function = member.__func__ if isinstance(member, classmethod) else member
    if not inspect.isfunction(function):
        return False
    qualname = function.__code__.co_qualname
    if wrapped := getattr(function, "__wrapped__", None):
        return "recursive_repr." in qualname and _is_generated(wrapped)
    return qualname.startswith(("__create_fn__.", "namedtuple.<locals>."))
