"""The script language: compiles source text to Python code.

resolver.py and precedence_parser.py build syntax nodes from a parse tree and resolve names, compiler.py emits a Python
AST for them, and interpreter.py holds a session's variables and functions. function_serialization.py serializes
functions for jobs, and jit/ compiles them to machine code. The package may import `query`, `storage`, `syntax`,
`values` and the layers below them. It accesses built-ins only through the registry in `values`.
"""

from jobdsl.lang.function_serialization import (
    compute_fingerprint,
    deserialize_function,
    get_function_source,
    serialize_function,
    serialize_script,
)
from jobdsl.lang.functions import has_bound_clock_value
from jobdsl.lang.interpreter import Interpreter, parse_expression
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.parser import is_complete, read_script

__all__ = [
    "Interpreter",
    "ScriptError",
    "compute_fingerprint",
    "deserialize_function",
    "get_function_source",
    "has_bound_clock_value",
    "is_complete",
    "parse_expression",
    "read_script",
    "serialize_function",
    "serialize_script",
]  # fmt: skip
