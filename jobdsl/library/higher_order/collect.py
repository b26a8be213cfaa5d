"""Splitting a value into elements, and assembling the results of a function into one value."""

from collections.abc import Sequence
from typing import TypeGuard

from jobdsl.errors import Error
from jobdsl.library.broadcasting import are_all
from jobdsl.values import (
    STRING,
    Column,
    Dictionary,
    Function,
    Matrix,
    Pair,
    Set,
    Table,
    Tuple,
    Value,
    Vector,
    as_vector,
    convert,
    get_form,
    get_value_type,
    is_scalar,
    iterate_items,
    pack_column,
    typestr,
)
from jobdsl.values.arguments import as_strings, make_argument_error
from jobdsl.values.sequences import reduce_common_type

_ASSEMBLE_RULES = "DCUK"


def list_elements(x: Value) -> Sequence[Value]:
    """Return the elements of `x`: a vector's items, a matrix's columns, a table's rows or a dictionary's values."""
    if isinstance(x, Dictionary):
        return list(x.entries.values())
    if isinstance(x, Tuple):
        return x.items
    return list(x) if isinstance(x, Column | Pair) else list(iterate_items(x))


def get_column_labels(x: Value) -> Vector | None:
    """Return the labels for a matrix that has one column per element of `x`, or None."""
    if isinstance(x, Matrix):
        return x.col_labels
    if isinstance(x, Tuple) and (names := [item.name for item in x if isinstance(item, Function)]):
        return Vector.from_items(STRING, names) if len(names) == len(x) else None
    return as_vector(x) if isinstance(x, Vector | Pair | Set) else None


def parse_assemble_rule(assemble_rule: Value, consistent: bool = False) -> str:
    """Return the rule letter for `assemble_results`, from an `assemble_rule` that is a boolean, index or letter."""
    if consistent or assemble_rule is True:
        return "C"
    if isinstance(assemble_rule, int) and 0 <= assemble_rule < len(_ASSEMBLE_RULES):
        return _ASSEMBLE_RULES[assemble_rule]
    letter = convert(assemble_rule, STRING) if get_value_type(assemble_rule).name == "CHAR" else assemble_rule
    if not isinstance(letter, str) or letter.upper() not in tuple(_ASSEMBLE_RULES):
        raise make_argument_error(assemble_rule, "assembleRule", '"D", "C", "U" or "K"')
    return letter.upper()


def assemble_results(results: list[Value], source: Value = None, rule: str = "D") -> Value:
    """Combine `results`: scalars into a vector, compatible vectors into a matrix, dictionaries into a table.

    Anything else becomes a tuple. `rule` U always returns a tuple, K never returns a matrix, and C converts every
    result to the type of the first. `source` supplies the labels or keys.
    """
    if rule == "C":
        results = _convert_to_first_type(results)
    if isinstance(source, Dictionary):
        return source.with_values(Tuple(results).copy() if rule == "U" else pack_column(results))
    if rule == "U" or not results:
        return Tuple(results).copy()
    if all(result is None for result in results):
        return None
    if rule != "K" and are_compatible_vectors(results):
        if isinstance(source, Matrix) and source.rows == len(results[0]):
            return Matrix.from_columns(results, source.row_labels, source.col_labels, source.indexed)
        return Matrix.from_columns(results, None, get_column_labels(source))
    if are_all(results, Dictionary) and all(result.key_type.is_text for result in results):
        return build_table_from_records(results)
    return pack_column(results)


def are_compatible_vectors(items: Sequence[Value]) -> TypeGuard[Sequence[Vector]]:
    """Return whether `items` are vectors of equal length with a common type, as the columns of a matrix are."""
    return (
        are_all(items, Vector)
        and len(set(map(len, items))) == 1
        and reduce_common_type({item.type for item in items}) is not None
    )


def build_table_from_records(records: Sequence[Dictionary]) -> Table:
    """Return a table with one row per dictionary in `records`. The keys of the first are the column names."""
    names = as_strings(records[0].keys(), "the keys")
    return Table(names, [pack_column([record.get(name) for record in records]) for name in names])


def _convert_to_first_type(results: list[Value]) -> list[Value]:
    first = next((result for result in results if result is not None), None)
    if (
        first is None
        or not get_value_type(first).is_element_type
        or not (is_scalar(first) or isinstance(first, Vector))
    ):
        return results
    for result in results:
        if result is not None and get_form(result) != get_form(first):
            raise Error(
                f"The results must have the same form, but one is {typestr(first)} and another {typestr(result)}."
            )
    return [convert(result, get_value_type(first)) for result in results]
