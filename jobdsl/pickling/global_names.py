"""The global names that code uses, in its instructions or only in its strings."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from jobdsl.pickling.sources import walk_code

_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL")
_STORES = ("STORE_NAME", "STORE_GLOBAL")
_EVALUATORS = {"eval", "exec", "globals", "evaluate"}
_TABLE_LIBRARIES = {"pandas", "polars", "pyarrow", "numpy", "duckdb", "_duckdb"}
_SQL_METHODS = {"sql", "query", "execute", "table", "from_query"}
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_QUERY_VARIABLE = re.compile(r"(?<![\w.])@([^\W\d]\w*)")
_SQL = re.compile(r"\bselect\b.*\bfrom\b|^\s*(from|(un)?pivot|describe|summarize)\s", re.IGNORECASE | re.DOTALL)
_SQL_TABLE = re.compile(r"""(?:\b(?:from|join|(?:un)?pivot|describe|summarize|using)\s|,)[\s("]*(\w+)""", re.IGNORECASE)
_MAX_STRING_LENGTH = 100_000
# IPython defines these names, some of which contain its entire history.
IPYTHON_NAMES = {"In", "Out", "_", "exit", "quit", "open", "get_ipython"}


class NameAccess(NamedTuple):
    """One load or store of a global name."""

    name: str
    is_store: bool
    line: int
    # Inside a function or class.
    is_nested: bool
    # Inside an annotation, type alias or type parameter, which may never be evaluated.
    is_deferred: bool


class CodeNames(NamedTuple):
    """The names and string constants of a code object and its nested code objects."""

    loaded: tuple[str, ...]
    stored: frozenset[str]
    # The subset of `loaded` that only deferred expressions read.
    deferred: frozenset[str]
    local: frozenset[str]
    # Global names and attribute names.
    identifiers: frozenset[str]
    strings: tuple[str, ...]

    def is_required(self, name: str) -> bool:
        """Return whether the code fails without a prior value for the loaded global `name`."""
        return name not in self.stored and name not in self.deferred


def is_deferred_code(code: CodeType) -> bool:
    """Return whether `code` evaluates annotations, a type alias, or a type parameter's bound or default."""
    return code.co_name == "__annotate__" or code.co_varnames[:1] == (".format",)


def find_accesses(code: CodeType, is_nested: bool = False, is_deferred: bool = False) -> Iterator[NameAccess]:
    """Yield the accesses to globals in `code`. Bytecode has them in execution order, with their scopes resolved."""
    is_deferred = is_deferred or is_deferred_code(code)
    class_attributes = {"__annotations__"}
    for instruction in dis.get_instructions(code):
        argument, opname = instruction.argval, instruction.opname
        if isinstance(argument, CodeType):
            yield from find_accesses(argument, True, is_deferred)
        elif is_nested and opname == "STORE_NAME":
            class_attributes.add(argument)
        elif opname in _LOADS + _STORES and (argument not in class_attributes or "GLOBAL" in opname):
            line = (instruction.positions and instruction.positions.lineno) or 0
            yield NameAccess(argument, opname in _STORES, line, is_nested, is_deferred)


@functools.lru_cache(maxsize=1024)
def collect_names(code: CodeType) -> CodeNames:
    """Return the names in `code`. Cached, because a function may be submitted many times a second."""
    accesses = list(find_accesses(code))
    loaded = tuple(dict.fromkeys(access.name for access in accesses if not access.is_store))
    return CodeNames(
        loaded,
        frozenset(access.name for access in accesses if access.is_store),
        frozenset(loaded) - {access.name for access in accesses if not (access.is_store or access.is_deferred)},
        frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars)),
        frozenset(name for nested in walk_code(code) for name in nested.co_names),
        tuple(string for nested in walk_code(code) for string in _find_strings(nested.co_consts)),
    )


def find_eager_names(code: CodeType) -> Iterator[str]:
    """Yield the globals that executing `code` reads, including in class bodies but not in function bodies."""
    assigned_names = set()
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            if not argument.co_flags & inspect.CO_OPTIMIZED or argument.co_name.startswith("<generic parameters"):
                yield from find_eager_names(argument)
        elif instruction.opname in _STORES:
            assigned_names.add(argument)
        elif instruction.opname in _LOADS and argument not in assigned_names:
            yield argument


def find_names_in_strings(names: CodeNames, values: Iterable[Any], namespace: Mapping[str, Any]) -> dict[str, bool]:
    """Map each global that a string names, as in `query("x > @limit")`, SQL or `eval`, to whether it is required.

    The strings are those in `names` and in the `values` that the code uses.
    """
    matches: dict[str, bool] = {}
    for text in (*names.strings, *_find_strings(values)):
        if names.identifiers & _EVALUATORS or "~" in text:  # A string with `~` may be a model formula.
            matches = dict.fromkeys(_IDENTIFIER.findall(text), False) | matches
        if "@" in text:
            matches |= dict.fromkeys(_QUERY_VARIABLE.findall(text), True)
        if _SQL.search(text):
            matches |= {name: True for name in _SQL_TABLE.findall(text) if _is_table(namespace.get(name))}
        elif names.identifiers & _SQL_METHODS and _is_table(namespace.get(text)):
            matches[text] = False
    return {
        name: is_required
        for name, is_required in matches.items()
        if name in namespace and name not in names.local and not name.startswith("__") and name not in IPYTHON_NAMES
    }


def find_submodules(module: ModuleType, identifiers: frozenset[str]) -> Iterator[str]:
    """Yield the submodules of `module` that `identifiers` can access: `import scipy.stats` binds only `scipy`."""
    if "__path__" in vars(module):
        for identifier in sorted(identifiers & vars(module).keys()):
            name = f"{module.__name__}.{identifier}"
            child = vars(module)[identifier]
            if isinstance(child, ModuleType) and sys.modules.get(name) is child is not module:
                yield name
                if child.__name__ == name:
                    yield from find_submodules(child, identifiers)


def _find_strings(values: Iterable[Any], depth: int = 2) -> Iterator[str]:
    for value in values:
        if type(value) is str and len(value) < _MAX_STRING_LENGTH:
            yield value
        elif depth and type(value) in (tuple, list, dict) and len(value) < 100:
            yield from _find_strings(value.values() if type(value) is dict else value, depth - 1)


def _is_table(value: Any) -> bool:
    return not isinstance(value, type) and type(value).__module__.partition(".")[0] in _TABLE_LIBRARIES
