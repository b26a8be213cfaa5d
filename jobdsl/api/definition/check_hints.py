"""Recognizes a `check` string that is written as Python, and names the script's equivalents."""

import ast
from collections.abc import Iterator

_FUNCTIONS = {"len": "value.rows() or size(value)", "isinstance": "typestr(value)"}
_NAMES = {"None": "NULL", "True": "true", "False": "false", "np": "the built-ins", "pd": "the built-ins"}
_ATTRIBUTES = {
    "shape": "rows() and cols()",
    "empty": "rows() == 0",
    "columns": "columnNames()",
    **dict.fromkeys(("iloc", "loc"), "value.px[0]"),
    **dict.fromkeys(("isna", "isnull"), "isNull()"),
    **dict.fromkeys(("notna", "notnull"), "isValid()"),
}


def format_python_hint(check: str) -> str:
    """Return a hint if the expression `check` has constructs of Python that scripts lack, or else an empty string."""
    try:
        tree = ast.parse(check.strip(), mode="eval")
    except SyntaxError, ValueError, RecursionError:
        return ""
    replacements = dict(_iter_replacements(tree))
    if not replacements:
        return ""
    listed = "; ".join(f"for {python}, use {script}" for python, script in replacements.items())
    return f"The check `{check}` looks like Python, but is evaluated as a script expression: {listed}."


def _iter_replacements(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each construct of Python in `tree`, with its equivalent in a script."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(name)) if name in _FUNCTIONS:
                yield f"{name}()", _FUNCTIONS[name]
            case ast.Name(name) if name in _NAMES:
                yield name, _NAMES[name]
            case ast.Constant(None | True | False as constant):
                yield str(constant), _NAMES[str(constant)]
            case ast.Attribute(attr=name) if name in _ATTRIBUTES:
                yield f".{name}", _ATTRIBUTES[name]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                yield "is", "isVoid(value) or isNull(value)"
            case ast.Compare(
                ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]
            ):
                yield "a < b < c", "a < b && b < c"
            case ast.BinOp(op=ast.Pow()):
                yield "a ** b", "pow(a, b)"
            case ast.IfExp():
                yield "a if condition else b", "condition ? a : b"
            case ast.Lambda() | ast.comprehension():
                yield "lambda and for", "operations on whole columns, such as all(value.px > 0)"
