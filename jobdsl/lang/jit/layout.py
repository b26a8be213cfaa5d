"""The representation of script values in machine code.

A value is a tuple `(tag, integer, float)`. For a numeric or temporal scalar, the tag is its type id. FLOAT and DOUBLE
use the float field; other types use the integer field, with NULL for every null. For any other value, the integer is
the address of a header. Where the compiler can infer a tag, it eliminates the tests on it.
"""

from jobdsl.values import types

VOID, BOOL, CHAR, SHORT, INT, LONG, MINUTE, SECOND, TIME, TIMESTAMP, NANOTIME, NANOTIMESTAMP, FLOAT, DOUBLE = (
    types.resolve_type(name).id
    for name in "VOID BOOL CHAR SHORT INT LONG MINUTE SECOND TIME TIMESTAMP NANOTIME NANOTIMESTAMP FLOAT DOUBLE".split()  # noqa: SIM905
)
UNSET = 32  # an unassigned variable
OBJECT = 64  # a value that only the interpreter can operate on
VECTOR = 128  # plus the tag of the element type
NULL = -(2**63)

# Indices of the 64-bit fields of a header. CAPACITY is 0 unless machine code may write to the elements.
ITEMS, SIZE, CAPACITY = range(3)

# Indices of the 64-bit fields of the mailbox. Each operand uses two, and the result overwrites the first operand.
CALLBACK, STEPS, SITE, DEPTH, OPERANDS = range(5)
MAX_OPERANDS = 64

# Indices of the callback sites that every translation has.
POLL, RECURSION_ERROR = range(2)
