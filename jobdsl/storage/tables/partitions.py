"""Partition schemes: the mapping of rows to partitions, and partition pruning."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import (
    DATE,
    LONG,
    MONTH,
    STRING,
    Column,
    Pair,
    Tuple,
    Type,
    Value,
    Vector,
    as_vector,
    cast,
    format_vector,
    get_value_type,
    is_null,
    is_scalar,
    operators,
    resolve_type,
    to_text,
)
from jobdsl.values.arguments import as_type
from jobdsl.values.factorize import find_items

Key = tuple[int | str, ...]  # a partition: one value for each level
Condition = tuple[Any, ...]  # column, operator, value, and perhaps the name of a cast that is applied to the column

OUTSIDE = -1  # the key of a value that is in no range or list
_STRING_KEY_PREFIX = "="  # Delta Lake would turn an empty string into null
_MAX_PROBES = 500
_DATE_CASTS = ("month", "date", "datehour", "datetime", "timestamp")


@dataclass(frozen=True)
class Level:
    """One level of a scheme. `scheme` holds the values, the bounds, the lists, or the number of partitions."""

    kind: str
    type_name: str
    scheme: Any

    @classmethod
    def from_scheme(cls, kind: str, scheme: Value) -> Level:
        """Return the level for a script's partitionType `kind` and partitionScheme `scheme`."""
        if kind == "SEQ":
            return cls(kind, "INT", _validate_partition_count(scheme))
        if kind == "HASH":
            if not isinstance(scheme, Column | Pair) or len(scheme) != 2:
                raise Error(
                    "With HASH, partitionScheme must be a type and a number of partitions, such as [SYMBOL, 10], not "
                    f"{to_text(scheme):.60}."
                )
            key_type, count = scheme
            return cls(
                kind,
                _validate_key_type(as_type(key_type, "The type of a HASH scheme")).name,
                _validate_partition_count(count),
            )
        if kind == "LIST":
            lists = [as_vector(item) for item in (scheme if isinstance(scheme, Column) else [scheme])]
            members = [raw for values in lists for raw in values.data.tolist()]
            if not members or len(set(members)) < len(members) or len({v.type.category for v in lists}) > 1:
                raise Error(
                    "With LIST, partitionScheme must contain lists of one type, with no value in two of them, not "
                    f"{to_text(scheme):.60}."
                )
            return cls(kind, _validate_key_type(lists[0].type).name, [values.data.tolist() for values in lists])
        values = as_vector(scheme)
        _validate_key_type(values.type)
        if kind == "RANGE" and (len(values) < 2 or not (values.data[:-1] < values.data[1:]).all()):
            raise Error(
                "With RANGE, partitionScheme must have at least two bounds, in ascending order, not "
                f"{to_text(values):.60}."
            )
        return cls(kind, values.type.name, values.data.tolist())

    @property
    def type(self) -> Type:
        """The type of the scheme's values."""
        return resolve_type(self.type_name)

    @property
    def has_text_keys(self) -> bool:
        """Whether the partition keys are strings. Otherwise they are integers."""
        return self.kind == "VALUE" and self.type.is_text

    def normalize(self) -> Level:
        """Return the level in canonical form, without the values of a VALUE scheme, since any value gets a
        partition.
        """
        type_name = "SYMBOL" if self.type.is_text else self.type_name
        return replace(self, type_name=type_name, scheme=[] if self.kind == "VALUE" else self.scheme)

    def with_keys(self, keys: set[Any]) -> Level:
        """Return this VALUE level with the values of the partitions `keys` added, in sorted order."""
        values = {key.removeprefix(_STRING_KEY_PREFIX) for key in keys} if self.has_text_keys else keys
        return replace(self, scheme=sorted({*self.scheme, *values} - {"", LONG.null}))

    def extends(self, other: Level) -> bool:
        """Return whether this RANGE scheme is `other` with ranges appended, so that the keys of `other` stay valid."""
        is_range = self.kind == other.kind == "RANGE" and self.normalize().type_name == other.normalize().type_name
        return is_range and len(self.scheme) > len(other.scheme) and self.scheme[: len(other.scheme)] == other.scheme

    def get_upper_bound(self, key: Any) -> int:
        """Return the first value after the partition `key` of a VALUE or RANGE scheme of numbers or times."""
        return self.scheme[key + 1] if self.kind == "RANGE" else key + 1

    def build_comparisons(self, key: Any, column_type: Type) -> list[tuple[str, Value]]:
        """Return the comparisons that select exactly the partition `key`. Raise `Error` for a LIST scheme."""
        if self.kind == "LIST":
            raise Error(
                "A LIST partition cannot be expressed as one comparison. Pass partitionType and partitionScheme."
            )
        _, low, high = self.compute_spans([key], column_type)
        return [(">=", low.item(0)), ("<" if self.kind == "RANGE" and column_type.is_text else "<=", high.item(0))]

    def supports_type(self, column_type: Type) -> bool:
        """Return whether this level can partition a column of `column_type`."""
        scheme_type = self.type
        if scheme_type.is_temporal and column_type.is_temporal:
            return scheme_type.has_date == column_type.has_date and (
                scheme_type is MONTH or 0 < column_type.nanos <= scheme_type.nanos
            )
        return scheme_type.category == column_type.category

    def describe_scheme(self) -> Value:
        """Return the scheme as the script function `schema` shows it."""
        if self.kind == "LIST":
            return Tuple([self._make_vector(members) for members in self.scheme])
        return self.scheme if isinstance(self.scheme, int) else self._make_vector(self.scheme)

    def _make_vector(self, raw_values: Sequence[Any], type: Type | None = None) -> Vector:
        type = type or self.type
        return Vector(type, np.array(raw_values, type.dtype))

    def to_scheme_unit(self, column: Vector) -> Vector:
        """Return `column` in the unit of the scheme, such as timestamps as dates."""
        return cast(column, self.type) if self.type.is_temporal else column

    def compute_keys(self, values: Vector) -> list[Any]:
        """Return the partition key of each of `values`. They should be distinct, as strings are handled one by one."""
        values = self.to_scheme_unit(values)
        raw_values = values.data if self.type.is_text else cast(values, LONG).data
        if self.kind == "VALUE":
            return [_STRING_KEY_PREFIX + text for text in raw_values] if self.type.is_text else raw_values.tolist()
        if self.kind == "HASH":
            hashes = np.array([zlib.crc32(text.encode()) for text in raw_values]) if self.type.is_text else raw_values
            return (hashes % self.scheme).tolist()
        if self.kind == "RANGE":
            ranges = np.searchsorted(np.array(self.scheme, raw_values.dtype), raw_values, side="right") - 1
            return np.where(ranges < len(self.scheme) - 1, ranges, OUTSIDE).tolist()
        key_type = STRING if self.type.is_text else LONG
        members = self._make_vector([raw for members in self.scheme for raw in members], key_type)
        list_indices = np.repeat([*range(len(self.scheme)), OUTSIDE], [*map(len, self.scheme), 1])
        return list_indices[find_items(members, Vector(key_type, raw_values))].tolist()

    def format_key(self, key: Any) -> str:
        """Return the segment for `key` in a path such as /20240102/0_50."""
        if self.kind in ("HASH", "LIST"):
            return f"{'Key' if self.kind == 'HASH' else 'List'}{key}"
        if self.has_text_keys:
            return key.removeprefix(_STRING_KEY_PREFIX)
        if key == LONG.null:
            return ""
        raw_values = self.scheme[key : key + 2] if self.kind == "RANGE" else [key]
        if not self.type.is_temporal:
            return "_".join(map(str, raw_values))
        return "_".join(text.replace(".", "").replace(":", "") for text in format_vector(self._make_vector(raw_values)))

    def prune_keys(self, keys: Sequence[Any], column_type: Type, condition: Condition) -> set[Any]:
        """Return those of `keys` whose partitions may contain a row that satisfies `condition`."""
        _, operator, value, *casts = condition
        try:
            if casts and not (casts[0] in _DATE_CASTS and column_type.has_date):
                return set(keys)
            if self.kind == "HASH":
                value_type = get_value_type(value)
                has_same_hash = (
                    value_type is column_type
                    if column_type.is_temporal
                    else value_type.category == column_type.category
                )
                return (
                    set(self.compute_keys(as_vector(value)))
                    if has_same_hash and operator in ("==", "in") and not casts
                    else set(keys)
                )
            span_keys, low, high = self.compute_spans(keys, column_type)
            if casts:
                low, high = cast(low, resolve_type(casts[0])), cast(high, resolve_type(casts[0]))
                if (low.get_null_mask() != high.get_null_mask()).any():  # a bound is out of range for the cast's type
                    return set(keys)
            return {
                key
                for key, overlaps in zip(span_keys, _find_overlaps(low, high, operator, value), strict=True)
                if overlaps
            }
        except Error:  # an invalid comparison is reported by the query
            return set(keys)

    def compute_spans(self, keys: Sequence[Any], column_type: Type) -> tuple[list[Any], Vector, Vector]:
        """Return the key and the inclusive bounds, in `column_type`, of each range of values that `keys` cover."""
        if self.kind == "RANGE":
            spans = [(key, self.scheme[key], self.scheme[key + 1]) for key in keys]
        else:
            points = [(key, raw) for key in keys for raw in (self.scheme[key] if self.kind == "LIST" else [key])]
            if self.has_text_keys:
                points = [(key, text.removeprefix(_STRING_KEY_PREFIX)) for key, text in points]
            spans = [(key, raw, raw if column_type.is_text else raw + 1) for key, raw in points]
        span_keys, starts, stops = zip(*spans, strict=True)
        if column_type.is_text:
            return list(span_keys), self._make_vector(starts, STRING), self._make_vector(stops, STRING)
        low, high = self._to_column_unit(starts, column_type, 0), self._to_column_unit(stops, column_type, -1)
        nulls = np.array(starts) == LONG.null
        return (
            list(span_keys),
            Vector.from_masked(column_type, low, nulls),
            Vector.from_masked(column_type, high, nulls),
        )

    def _to_column_unit(self, raw_values: Sequence[int], column_type: Type, shift: int) -> np.ndarray:
        """Convert `raw_values` to the unit of `column_type`, add `shift`, and clip them to the range of that type."""
        scheme_type = self.type
        if scheme_type is MONTH and column_type is not MONTH:
            months = np.clip(np.array(raw_values, object), 0, 12 * 10_000).tolist()
            raw_values = cast(self._make_vector(months), DATE).data.tolist()
            scheme_type = DATE
        factor = scheme_type.nanos // column_type.nanos if scheme_type.nanos else 1
        limit = -column_type.null - 1
        return np.clip(np.array(raw_values, object) * factor + shift, -limit, limit).astype(column_type.dtype)


def format_partition_path(levels: Sequence[Level], key: Key) -> str:
    """Return the path of the partition `key` within its database, such as /20240102/0_50."""
    return "".join(f"/{level.format_key(part)}" for level, part in zip(levels, key, strict=False))


def make_partition_filter(levels: Sequence[Level], selection: Value) -> Callable[[Key], bool]:
    """Return a predicate for the partitions that `selection` identifies, by paths or by values that they contain."""
    items = list(selection) if isinstance(selection, Tuple) else list(as_vector(selection))
    paths = [item.rstrip("/") for item in items if isinstance(item, str) and item.startswith("/")]
    if items and len(paths) == len(items):
        return lambda key: any(format_partition_path(levels, key[: depth + 1]) in paths for depth in range(len(key)))
    if not levels:
        return lambda key: False
    by_level = items if isinstance(selection, Tuple) and len(levels) > 1 else [selection]
    if len(by_level) > len(levels) or all(map(is_null, by_level)):
        raise Error(f"Select partitions by paths that start with /, or by values for up to {len(levels)} levels.")
    keys_by_level = {}
    for index, (level, values) in enumerate(zip(levels, by_level, strict=False)):
        if values is not None:
            vector = as_vector(values)
            if not level.supports_type(vector.type):
                raise Error(f"Partitions of {level.type_name} cannot be selected by {vector.type} values.")
            keys_by_level[index] = set(level.compute_keys(vector))
    return lambda key: all(key[index] in keys for index, keys in keys_by_level.items())


def _find_overlaps(low: Vector, high: Vector, operator: str, value: Value) -> np.ndarray:
    def compare(bounds: Vector, comparison: str, item: Value) -> np.ndarray:
        return as_vector(operators.BINARY[comparison](bounds, item)).to_bool_mask()

    def contains(item: Value) -> np.ndarray:
        return compare(high, ">=", item) & compare(low, "<=", item)

    if operator == "in" and (low.data == high.data).all():
        return as_vector(operators.is_in(low, value)).to_bool_mask()
    if operator == "in" and len(items := as_vector(value)) <= _MAX_PROBES:
        return np.logical_or.reduce([np.zeros(len(low), bool), *map(contains, items)])
    if is_scalar(value) and operator == "==":
        return contains(value)
    if is_scalar(value) and operator in ("<", "<=", ">", ">="):
        return compare(low if "<" in operator else high, operator, value)
    return np.ones(len(low), bool)


def _validate_key_type(type: Type) -> Type:
    if not (type.is_integral or type.is_temporal or type.is_text):
        raise Error(f"A partition key must be an integer, a date, a time or a string, not {type}.")
    return type


def _validate_partition_count(value: Value) -> int:
    if type(value) is not int or value < 1:
        raise Error(f"The number of partitions must be a positive integer, not {to_text(value):.40}.")
    return value
