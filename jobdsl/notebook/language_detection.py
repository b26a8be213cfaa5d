"""Distinguishes a Python cell without `--python` from a script with an error."""

import ast
import re
from collections.abc import Mapping

from jobdsl.values.registry import load_builtins

_PYTHON_ONLY_NODES = (
    *(ast.For, ast.If, ast.While, ast.With, ast.Try, ast.Raise, ast.ClassDef),
    *(ast.Lambda, ast.JoinedStr, ast.comprehension),
)
_PYTHON_NAMES = frozenset({"len", "range", "open", "str", "list", "sorted", "run_date", "pd", "np", "plt", "jobdsl"})
_IMPORT = re.compile(r"^\s*(?:from\s+[\w.]+\s+)?import\s+[\w*(]", re.MULTILINE)
_COMMENT_OR_BLOCK = re.compile(r"^\s*#|^def .*:\s*$", re.MULTILINE)


def is_probably_python(cell: str, namespace: Mapping[str, object]) -> bool:
    """Return whether `cell` has Python-only syntax, or reads a name that only the notebook's `namespace` defines."""
    if _IMPORT.search(cell):
        return True
    try:
        nodes = list(ast.walk(ast.parse(cell)))
    except SyntaxError, ValueError, RecursionError:
        return False
    names = [node for node in nodes if isinstance(node, ast.Name)]
    free_names = {name.id for name in names} - {name.id for name in names if isinstance(name.ctx, ast.Store)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return (
        any(isinstance(node, _PYTHON_ONLY_NODES) for node in nodes)
        or any(name in _PYTHON_NAMES or (name in namespace and name not in load_builtins()) for name in free_names)
        or any(value is None or isinstance(value, bool) for value in constants)
        or bool(_COMMENT_OR_BLOCK.search(cell))
    )
