"""Loads the functions that format 1 stored as bytecode, which another version of Python must not execute."""

import ast
import contextlib
import sys
from types import CodeType
from typing import Any

from jobdsl.environment import Environment, get_python_version
from jobdsl.pickling import Unpickler
from jobdsl.pickling.legacy import CodeFields, is_native
from jobdsl.pickling.sources import Source, register_source


def is_same_python(environment: Environment | None) -> bool:
    """Return whether the author's `environment` is known to have had this version of Python."""
    return environment is not None and get_python_version(environment) == sys.version_info[:2]


class RecompilingUnpickler(Unpickler):
    """Replaces the foreign bytecode of the body's own function by compiling `source`, which was stored for display."""

    def __init__(self, data: bytes, main: dict[str, Any], source: str) -> None:
        super().__init__(data, main)
        self._source = source.rstrip()

    def build_code(self, *arguments: Any) -> CodeType:
        fields = CodeFields(*arguments)
        if not is_native(fields):
            with contextlib.suppress(SyntaxError, IndexError, AttributeError):
                if code := self._compile_source(fields):
                    return code
        return super().build_code(*arguments)

    def _compile_source(self, fields: CodeFields) -> CodeType | None:
        """Return the compiled source if it has the name, parameters and free variables in `fields`."""
        source = Source(fields.first_line, self._source, fields.qualname, fields.free_names, (), False)
        tree = source.parse()
        if not isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) or tree.name != fields.name:
            return None
        code = source.compile(fields.filename)
        count = fields.argument_count
        if code.co_freevars != fields.free_names or code.co_varnames[:count] != fields.local_names[:count]:
            return None
        register_source(fields.filename, source)
        return code
