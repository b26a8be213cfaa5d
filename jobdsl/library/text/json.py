"""Script values to and from JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.temporal.formats import temporal_parse
from jobdsl.library.text.vectorize import check_text
from jobdsl.values import (
    CHAR,
    DOUBLE,
    FLOAT,
    LONG,
    STRING,
    VOID,
    ArrayVector,
    Column,
    Container,
    Dictionary,
    Matrix,
    Pair,
    Set,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    as_column,
    as_vector,
    cast,
    format_scalar,
    format_vector,
    get_form,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    make_integer,
    make_scalar,
    pack_column,
    parse_temporal,
    resolve_type,
    typestr,
)
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.arguments import as_int
from jobdsl.values.registry import builtin
from jobdsl.values.types import FORMS

_FORM_NAMES = {number: name.lower() for name, number in FORMS.items()}
_NEXT_VALUE = re.compile(r"[^\s,]")


def _to_json_value(x: Value) -> Any:
    if isinstance(x, str):
        return x
    if is_null(x):
        return None
    if is_scalar(x):
        type = get_value_type(x)
        if type.is_floating:
            number = float(str(np.float32(get_raw(x)))) if type is FLOAT else get_raw(x)
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
        return get_raw(x) if type.is_numeric and type is not CHAR else format_scalar(x).replace("T", " ")
    if isinstance(x, Vector) and x.type.is_temporal:
        return [text.replace("T", " ") or None for text in format_vector(x)]
    if isinstance(x, Column | Set):
        return [_to_json_value(item) for item in (x.keys() if isinstance(x, Set) else x)]
    if isinstance(x, Dictionary):
        return {format_scalar(key): _to_json_value(value) for key, value in x.items()}
    if isinstance(x, Table):
        table = x.load()
        return [
            dict(zip(table.names, row, strict=True)) for row in zip(*map(_to_json_value, table.columns), strict=True)
        ]
    raise Error(f"{typestr(x)} cannot be converted to JSON.")


@builtin
def to_std_json(obj: Value) -> str:
    """Serialize obj as standard JSON. A table becomes an array with one object per row."""
    return json.dumps(_to_json_value(obj), ensure_ascii=False, separators=(",", ": "))


def _from_json_value(json_value: Any) -> Value:
    if isinstance(json_value, list):
        items = [_from_json_value(item) for item in json_value]
        if not any(is_scalar(item) and get_value_type(item) is LONG for item in items):
            return pack_column(items)
        are_integers = all(item is None or type(item) is int for item in json_value)
        return Vector.from_items(LONG, map(_convert_json_field, json_value)) if are_integers else Tuple(items)
    if isinstance(json_value, dict):
        values = [_from_json_value(value) for value in json_value.values()]
        is_uniform = len(set(map(get_value_type, values))) == 1
        return Dictionary.from_columns(
            as_vector(Tuple(list(json_value)), STRING), pack_column(values) if is_uniform else Tuple(values)
        )
    if isinstance(json_value, str) and not json_value.isdigit():
        return parse_temporal(json_value) or json_value
    if type(json_value) is int:  # an identifier that a DOUBLE would round stays an integer
        return (
            make_scalar(LONG, json_value)
            if 2**53 < abs(json_value) < 2**63
            else make_scalar(DOUBLE, float(str(json_value)))
        )
    return make_scalar(DOUBLE, json_value) if isinstance(json_value, float) else json_value


def _parse_json(text: str) -> Value:
    try:
        return _from_json_value(json.loads(text))
    except json.JSONDecodeError as error:
        raise Error(f"The string is not valid JSON: {error}.") from None
    except RecursionError:
        raise Error("The JSON is nested too deeply.") from None


@builtin
def from_std_json(x: Value) -> Value:
    """Parse the JSON string X. A number becomes a DOUBLE, or a LONG if that would lose digits. Dates are detected."""
    values = [_parse_json(text) for text in check_text(as_vector(x)).to_strings()]
    return pack_column(values) if get_form(x) else values[0]


def _to_tagged_json(x: Value, name: str) -> dict[str, object]:
    """Convert `x` to DolphinDB's JSON representation, which records its form and type."""
    if isinstance(x, Table):
        table = x.load()
        parts = list(map(_to_tagged_json, table.columns, table.names, strict=False))
        return {"name": name, "form": "table", "size": str(len(table)), "value": parts}
    if isinstance(x, Dictionary):
        parts = [_to_tagged_json(x.keys(), "keys"), _to_tagged_json(x.values(), "values")]
        return {"name": name, "form": "dictionary", "size": str(len(x)), "value": parts}
    header = {"name": name, "form": _FORM_NAMES[get_form(x)], "type": get_value_type(x).name.lower()}
    if is_scalar(x):
        return header | {"value": _to_json_scalar(x)}
    if not isinstance(x, Container):
        raise Error(f"{typestr(x)} cannot be converted to JSON.")
    if isinstance(x, Matrix):
        fields: dict[str, Value] = {"data": x.values, "row": x.rows, "col": x.cols}
        fields |= {"rowLabel": x.row_labels, "colLabel": x.col_labels}
        items: list[object] = [_to_tagged_json(value, field) for field, value in fields.items() if value is not None]
    elif isinstance(x, Tuple | ArrayVector):
        items = [_to_tagged_json(item, "") for item in x]
    else:
        items = list(map(_to_json_scalar, as_vector(x)))
    return header | {"size": str(len(x)), "value": items}


def _to_json_scalar(x: Value) -> object:
    if is_null(x):
        return None
    return get_raw(x) if get_value_type(x).is_numeric else format_scalar(x)


def _from_tagged_json(json_value: dict[str, Any]) -> Value:
    form, value = json_value["form"], json_value["value"]
    if form in ("table", "dictionary", "matrix"):
        parts = list(map(_from_tagged_json, value))
        if form == "table":
            return Table([part["name"] for part in value], map(as_column, parts))
        if form == "dictionary":
            return Dictionary.from_columns(as_column(parts[0]), as_column(parts[1]))
        fields = {part["name"]: item for part, item in zip(value, parts, strict=True)}
        row_labels, col_labels = (as_vector(fields[key]) if key in fields else None for key in ("rowLabel", "colLabel"))
        rows, cols = as_int(fields["row"], "row"), as_int(fields["col"], "col")
        return Matrix(as_vector(fields["data"]), rows, cols, row_labels, col_labels)
    type = resolve_type(json_value["type"])
    if form == "scalar":
        return cast(_convert_json_field(value), type)
    if not type.is_element_type:
        return cast(Tuple(list(map(_from_tagged_json, value))), type)
    items = Vector.from_items(type, [cast(_convert_json_field(item), type) for item in value])
    if form == "pair":
        return Pair(*items)
    return Set(type, items) if form == "set" else items


def _convert_json_field(json_value: Any) -> Value:
    """Convert `json_value`, a field of a JSON object, to a scalar. A nested array or object stays a JSON string."""
    if type(json_value) is int:
        if abs(json_value) >= 2**63:
            raise Error(f"{json_value} is too large for a LONG.")
        return make_integer(json_value)
    if isinstance(json_value, list | dict):
        return json.dumps(json_value, ensure_ascii=False)
    return make_scalar(DOUBLE, json_value) if isinstance(json_value, float) else json_value


@builtin
def to_json(x: Value) -> str:
    """Serialize X as JSON that includes its form and type, for `fromJson` to parse."""
    return json.dumps(_to_tagged_json(x, get_argument_label(0)), ensure_ascii=False, separators=(",", ":"))


@builtin
def from_json(x: str) -> Value:
    """Parse the string X, as produced by `toJson`, and return the value."""
    try:
        return _from_tagged_json(json.loads(x))
    except ValueError, LookupError, TypeError:
        raise Error(
            "X must be JSON with form, type and value, as toJson writes. For plain JSON, use fromStdJson."
        ) from None


def _iterate_json_objects(text: str) -> Iterator[dict[str, object]]:
    """Yield the consecutive JSON objects in `text`, which may be wrapped in arrays."""
    decode = json.JSONDecoder().raw_decode
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        try:
            json_value, position = decode(text, start.start())
        except json.JSONDecodeError as error:
            raise Error(f"The string is not valid JSON: {error}.") from None
        for item in json_value if isinstance(json_value, list) else [json_value]:
            if not isinstance(item, dict):
                raise Error(f"Each row must be a JSON object, not {json.dumps(item):.40}.")
            yield item


def _cast_cell(cell: Value, type: Type, name: str) -> Value:
    if type.is_integral and get_value_type(cell).is_numeric and not is_null(cell) and abs(get_raw(cell)) >= -type.null:
        raise Error(f"{format_scalar(cell)} in the column '{name}' is too large for the type {type}.")
    return cast(cell, type)


@builtin
def parse_json_table(json: Vector, schema: Table | None = None, key_case_sensitive: bool = True) -> Table:
    """Return a table with a row per object in json. The name, type and format columns of schema select the fields."""
    normalize_key = (lambda key: key) if key_case_sensitive else str.lower
    objects = [
        json_value
        for text in check_text(json).to_strings()
        for json_value in _iterate_json_objects(text if text.strip() else "{}")
    ]
    rows = [{normalize_key(key): value for key, value in json_value.items()} for json_value in objects]

    def build_column(name: str, type: str = "", format: str = "") -> Column:
        cells = [_convert_json_field(row.get(normalize_key(name))) for row in rows]
        if format:
            return cast(
                as_vector(temporal_parse(Vector.from_items(STRING, map(format_scalar, cells)), format)),
                resolve_type(type),
            )
        if type:
            return Vector.from_items(resolve_type(type), [_cast_cell(cell, resolve_type(type), name) for cell in cells])
        items = pack_column(cells)
        return items if isinstance(items, Vector) and items.type is not VOID else cast(items, STRING)

    if schema is None:
        column_names = {normalize_key(key): key for json_value in objects for key in json_value}
        return Table.from_columns({name: build_column(name) for name in column_names.values()})
    fields = schema.select(
        ["name", "type"] if schema.find_column_index("format") is None else ["name", "type", "format"]
    ).columns
    return Table(
        schema.get_vector("name").to_strings(),
        [build_column(*map(format_scalar, field)) for field in zip(*fields, strict=True)],
    )
