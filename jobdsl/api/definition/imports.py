"""The modules that a Python body imports when it runs."""

import ast
import contextlib
import functools
import sys
import textwrap
from collections.abc import Iterable

from jobdsl.pickling.sources import is_user_file, parse_quietly


@functools.lru_cache(maxsize=256)
def find_leading_imports(text: str) -> tuple[str, ...]:
    """Return the modules that `text`, a cell or a single function, imports eagerly before any other statement."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError):
        statements = parse_quietly(textwrap.dedent(text)).body
        if len(statements) == 1 and isinstance(statements[0], ast.FunctionDef):
            statements = statements[0].body
        for statement in statements:
            if getattr(statement, "is_lazy", False):  # Python 3.15
                continue
            match statement:
                case ast.Import(aliases):
                    names += [alias.name for alias in aliases]
                case ast.ImportFrom(str(module), aliases, 0):
                    submodules = (f"{module}.{alias.name}" for alias in aliases)
                    names += [module, *(name for name in submodules if name in sys.modules)]
                case ast.Expr(ast.Constant()):
                    continue
                case _:
                    break
    return tuple(names)


def list_user_module_files(names: Iterable[str]) -> tuple[str, ...]:
    """Return the files of the modules `names` that are loaded in this process and are not installed."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names if name != "__main__")
    return tuple(dict.fromkeys(file for file in files if file and is_user_file(file)))
