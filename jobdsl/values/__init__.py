"""The script's value types, and the operations on them that all built-ins and queries share.

A `Value` is one of:

- a scalar (`ScalarValue`, tested by `is_scalar`): `bool` is a BOOL, `int` an INT, `float` a DOUBLE (null is NaN), `str`
  a STRING (null is "") and `None` the untyped NULL; a `Scalar` is any other number or time, or a typed null; and a
  `Duration` is a span such as `5m`;
- a `Container`, which has a length: a `Column` (a typed `Vector`, a `Tuple` of any values, or an `ArrayVector` of
  rows), a `Pair`, `Matrix`, `Set`, `Dictionary` or `Table`;
- another `Object`: a `Function`, unevaluated `Code`, a `Handle` on a file or job, or a marker such as `DEFAULT`, which
  represents an omitted argument.

The package also holds the registry of built-ins and the conversions to and from Python and Arrow. It may import
`compute` and the top-level modules of `jobdsl`.
"""

from jobdsl.values.base import Column, Container, check_size, copy_value, get_form, get_size, typestr
from jobdsl.values.broadcast import apply_elementwise
from jobdsl.values.casts import as_vector, cast, convert
from jobdsl.values.factorize import Groups, argsort_rows, group_rows
from jobdsl.values.formatting import format_scalar, format_vector, to_text
from jobdsl.values.functions import DEFAULT, PINNED, REQUIRED, Code, Function, Handle, Parameter, Partial, call_function
from jobdsl.values.indexing import are_equal, assign_item, get_member, index_value, is_truthy, iterate_items
from jobdsl.values.mappings import Dictionary, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.python_conversion import from_python, to_python
from jobdsl.values.scalars import (
    Duration,
    Scalar,
    ScalarValue,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    make_integer,
    make_null,
    make_scalar,
)
from jobdsl.values.sequences import ArrayVector, Pair, Tuple, as_column, concat, make_null_column, pack_column
from jobdsl.values.tables import LazyTable, Table
from jobdsl.values.temporal import parse_temporal
from jobdsl.values.types import (
    ANY,
    BLOB,
    BOOL,
    CHAR,
    CODE,
    CONSTANTS,
    DATE,
    DATEHOUR,
    DATETIME,
    DICTIONARY,
    DOUBLE,
    DURATION,
    FLOAT,
    FUNCTIONDEF,
    HANDLE,
    INT,
    LONG,
    MINUTE,
    MONTH,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    SHORT,
    STRING,
    SYMBOL,
    TIME,
    TIMESTAMP,
    UUID,
    VOID,
    Type,
    Value,
    find_common_type,
    resolve_type,
)  # fmt: skip
from jobdsl.values.vectors import Vector, make_symbol_vector

__all__ = [
    "ANY",
    "BLOB",
    "BOOL",
    "CHAR",
    "CODE",
    "CONSTANTS",
    "DATE",
    "DATEHOUR",
    "DATETIME",
    "DEFAULT",
    "DICTIONARY",
    "DOUBLE",
    "DURATION",
    "FLOAT",
    "FUNCTIONDEF",
    "HANDLE",
    "INT",
    "LONG",
    "MINUTE",
    "MONTH",
    "NANOTIME",
    "NANOTIMESTAMP",
    "PINNED",
    "REQUIRED",
    "SECOND",
    "SHORT",
    "STRING",
    "SYMBOL",
    "TIME",
    "TIMESTAMP",
    "UUID",
    "VOID",
    "ArrayVector",
    "Code",
    "Column",
    "Container",
    "Dictionary",
    "Duration",
    "Function",
    "Groups",
    "Handle",
    "LazyTable",
    "Matrix",
    "Pair",
    "Parameter",
    "Partial",
    "Scalar",
    "ScalarValue",
    "Set",
    "Table",
    "Tuple",
    "Type",
    "Value",
    "Vector",
    "apply_elementwise",
    "are_equal",
    "argsort_rows",
    "as_column",
    "as_vector",
    "assign_item",
    "call_function",
    "cast",
    "check_size",
    "concat",
    "convert",
    "copy_value",
    "find_common_type",
    "format_scalar",
    "format_vector",
    "from_python",
    "get_form",
    "get_member",
    "get_raw",
    "get_size",
    "get_value_type",
    "group_rows",
    "index_value",
    "is_null",
    "is_scalar",
    "is_truthy",
    "iterate_items",
    "make_integer",
    "make_null",
    "make_null_column",
    "make_scalar",
    "make_symbol_vector",
    "pack_column",
    "parse_temporal",
    "resolve_type",
    "to_python",
    "to_text",
    "typestr",
]  # fmt: skip
