"""The constants of the binary object format. docs/server.md lists the types that are supported.

An object starts with a type byte and a form byte, whose values are those of `Type.id` and `FORMS`. All numbers are
little-endian. Integers and times have the same representation as in a `Vector`, including null.
"""

import struct

import numpy as np

from jobdsl.values import SYMBOL, Type
from jobdsl.values.types import FORMS

SCALAR_FORM = FORMS["SCALAR"]
VECTOR_FORM = FORMS["VECTOR"]
PAIR_FORM = FORMS["PAIR"]
MATRIX_FORM = FORMS["MATRIX"]
SET_FORM = FORMS["SET"]
DICTIONARY_FORM = FORMS["DICT"]
TABLE_FORM = FORMS["TABLE"]

# A SYMBOL vector as a dictionary ID, the dictionary's size and strings, and then 32-bit indices into it.
ENCODED_SYMBOL_ID = 128 + SYMBOL.id

TYPE_AND_FORM = struct.Struct("<BB")
INT32 = struct.Struct("<i")
INT32_PAIR = struct.Struct("<ii")
# An array vector is a sequence of blocks: this header with the row count and the width of a row length, then the row
# lengths, and then the items.
ARRAY_BLOCK_HEADER = struct.Struct("<HBx")

# The bits of the byte that starts a matrix.
HAS_ROW_LABELS = 1
HAS_COLUMN_LABELS = 2

# A duration is a count and an index into this tuple.
DURATION_UNITS = ("ns", "us", "ms", "s", "m", "H", "d", "w", "M", "y", "B")
# A UUID is a little-endian 128-bit integer, and zero is null.
UUID_BYTES = 16
NULL_UUID = "00000000-0000-0000-0000-000000000000"

MAX_NESTING_DEPTH = 64


def get_float_null(data_type: Type) -> float:
    """Return the value that represents null for FLOAT or DOUBLE `data_type`: its lowest finite value."""
    return float(np.finfo(data_type.dtype).min)
