"""The script's data types, their storage, and the constants that name them."""

import math
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from jobdsl.errors import Error, suggest_name

if TYPE_CHECKING:
    from jobdsl.values.base import Object
    from jobdsl.values.scalars import Duration, Scalar

# Any script value. The package's docstring describes each member.
Value = Union[bool, int, float, str, "Scalar", "Duration", "Object", None]

ARRAY_OFFSET = 64
NANOS_PER_DAY = 86_400 * 10**9
EPOCH_MONTH = 1970 * 12
UNIT_NANOS = {"D": NANOS_PER_DAY, "h": 3600 * 10**9, "m": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}

_NATIVE_CLASSES = {"INT": int, "LONG": int, "DOUBLE": float, "BOOL": bool, "STRING": str, "SYMBOL": str}
_TYPES: dict[int | str, Type] = {}


class Type:
    """One data type. There is a single instance of each, so `is` compares them."""

    def __init__(
        self, name: str, id: int, category: str, dtype: Any = object, unit: str = "", element: Type | None = None
    ) -> None:
        self.name = name
        self.id = id
        self.category = category
        self.unit = unit
        self.element = element
        self.dtype = np.dtype(dtype)
        self.is_integral = category == "INTEGRAL"
        self.is_floating = category == "FLOATING"
        self.is_numeric = category in ("LOGICAL", "INTEGRAL", "FLOATING")
        self.is_temporal = category == "TEMPORAL"
        self.is_text = category == "LITERAL"
        self.is_time_of_day = name in ("MINUTE", "SECOND", "TIME", "NANOTIME")
        self.has_date = self.is_temporal and not self.is_time_of_day
        self.is_element_type = category not in ("SYSTEM", "MIXED", "ARRAY")
        self.native = _NATIVE_CLASSES.get(name)  # the Python class whose values need no conversion
        self.nanos = UNIT_NANOS.get(unit, 0)
        self.null: Any = "" if self.is_element_type else None
        if self.is_floating:
            self.null = math.nan
        elif self.dtype.kind == "i":
            self.null = int(np.iinfo(self.dtype).min)
        _TYPES[name] = _TYPES[id] = self
        if self.is_element_type:
            Type(f"{name}[]", id + ARRAY_OFFSET, "ARRAY", element=self)

    @property
    def array(self) -> Type:
        """The type of an array vector whose rows hold this type."""
        return resolve_type(f"{self.name}[]")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_type, (self.name,)


VOID = Type("VOID", 0, "NOTHING", np.int8)
BOOL = Type("BOOL", 1, "LOGICAL", np.int8)
CHAR = Type("CHAR", 2, "INTEGRAL", np.int8)
SHORT = Type("SHORT", 3, "INTEGRAL", np.int16)
INT = Type("INT", 4, "INTEGRAL", np.int32)
LONG = Type("LONG", 5, "INTEGRAL", np.int64)
DATE = Type("DATE", 6, "TEMPORAL", np.int32, "D")
MONTH = Type("MONTH", 7, "TEMPORAL", np.int32, "M")
TIME = Type("TIME", 8, "TEMPORAL", np.int32, "ms")
MINUTE = Type("MINUTE", 9, "TEMPORAL", np.int32, "m")
SECOND = Type("SECOND", 10, "TEMPORAL", np.int32, "s")
DATETIME = Type("DATETIME", 11, "TEMPORAL", np.int32, "s")
TIMESTAMP = Type("TIMESTAMP", 12, "TEMPORAL", np.int64, "ms")
NANOTIME = Type("NANOTIME", 13, "TEMPORAL", np.int64, "ns")
NANOTIMESTAMP = Type("NANOTIMESTAMP", 14, "TEMPORAL", np.int64, "ns")
FLOAT = Type("FLOAT", 15, "FLOATING", np.float32)
DOUBLE = Type("DOUBLE", 16, "FLOATING", np.float64)
SYMBOL = Type("SYMBOL", 17, "LITERAL")
STRING = Type("STRING", 18, "LITERAL")
UUID = Type("UUID", 19, "BINARY")
FUNCTIONDEF = Type("FUNCTIONDEF", 20, "SYSTEM")
HANDLE = Type("HANDLE", 21, "SYSTEM")
CODE = Type("CODE", 22, "SYSTEM")
ANY = Type("ANY", 25, "MIXED")
DICTIONARY = Type("DICTIONARY", 27, "MIXED")
DATEHOUR = Type("DATEHOUR", 28, "TEMPORAL", np.int32, "h")
BLOB = Type("BLOB", 32, "LITERAL")
DURATION = Type("DURATION", 36, "SYSTEM")

_UNSUPPORTED = {
    "IPADDR": 30, "INT128": 31, "COMPLEX": 34, "POINT": 35, "DECIMAL32": 37, "DECIMAL64": 38, "DECIMAL128": 39,
}  # fmt: skip
FORMS = {"SCALAR": 0, "VECTOR": 1, "PAIR": 2, "MATRIX": 3, "SET": 4, "DICT": 5, "TABLE": 6}
PARTITION_KINDS = {"SEQ": 0, "VALUE": 1, "RANGE": 2, "LIST": 3, "COMPO": 4, "HASH": 5}
DUPLICATE_POLICIES = {"ALL": 0, "FIRST": 1, "LAST": 2, "NONE": 3}

# Only the first two are enforced. The rest are defined so that granting one can report that it has no effect.
PERMISSIONS = (
    "MANAGE_JOBS", "PURGE_JOBS", "TABLE_READ", "TABLE_WRITE", "TABLE_INSERT", "TABLE_UPDATE", "TABLE_DELETE", "DB_READ",
    "DB_WRITE", "DB_INSERT", "DB_UPDATE", "DB_DELETE", "DB_OWNER", "DB_MANAGE", "DBOBJ_CREATE", "DBOBJ_DELETE",
    "VIEW_EXEC", "VIEW_OWNER", "SCRIPT_EXEC", "TEST_EXEC",
)  # fmt: skip
CHART_TYPES = {"LINE": 0, "PIE": 1, "COLUMN": 2, "BAR": 3, "AREA": 4, "SCATTER": 6, "SURFACE": 7}
# Enum values of individual parameters. Unlike the other constants, their names may be used for variables.
OPTIONS = {
    "VAR": 0, "SHARED": 1, "DEF": 2, "CONTEXTBY": 0, "GROUPBY": 1, "PIVOTBY": 2,
    "HINT_HASH": 32, "HINT_SNAPSHOT": 64, "HINT_KEEPORDER": 128,
    "DEBUG": 0, "INFO": 1, "WARNING": 2, "ERROR": 3,
}  # fmt: skip

CONSTANTS: dict[str, Value] = {
    **{name: type.id for name, type in _TYPES.items() if isinstance(name, str) and not type.element},
    **_UNSUPPORTED,
    **FORMS,
    **PARTITION_KINDS,
    **DUPLICATE_POLICIES,
    **CHART_TYPES,
    **OPTIONS,
    **{name: name for name in PERMISSIONS},
    "pi": math.pi,
    "e": math.e,
}


def resolve_type(key: int | str | Type) -> Type:
    """Return the type whose id or name is `key`. Raise `Error` if it is unknown or unsupported."""
    if isinstance(key, Type):
        return key
    if data_type := _TYPES.get(key.upper() if isinstance(key, str) else key):
        return data_type
    for name, number in _UNSUPPORTED.items():
        if key in (number, number + ARRAY_OFFSET) or str(key).upper().startswith(name):
            raise Error(f"The type {name} is not supported.")
    raise Error(f"{key!r} is not a data type.{suggest_name(str(key), map(str, _TYPES))}")


def find_common_type(a: Type, b: Type) -> Type | None:
    """Return the narrowest type that represents values of both `a` and `b`, or None if there is none."""
    if a is b or b is VOID:
        return a
    if a is VOID:
        return b
    if a.is_numeric and b.is_numeric:
        return a if a.id > b.id else b
    if a.is_text and b.is_text:
        return SYMBOL if SYMBOL in (a, b) else STRING
    if a.nanos and b.nanos and a.has_date == b.has_date:
        return a if a.nanos < b.nanos else b
    return None
