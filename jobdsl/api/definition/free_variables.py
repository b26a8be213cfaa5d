"""Finds the global names that a piece of Python code needs from outside."""

import ast
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

from jobdsl.pickling.global_names import find_accesses

_LineRange = range


@dataclass
class GlobalUsage:
    """`external` maps each name that may be read before it is assigned to whether it definitely is."""

    external: dict[str, bool] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)


def analyze_globals(tree: ast.Module, code: types.CodeType) -> GlobalUsage:
    """Return the names that a module reads and assigns, from its `tree` and its `code`."""
    branches = list(_find_branches(tree))
    accesses = list(find_accesses(code))
    usage = GlobalUsage(assigned={access.name for access in accesses if access.is_store})
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    # For each name, the branches that have assigned it so far. None represents an unconditional assignment.
    covered: dict[str, list[_LineRange | None]] = {}
    for name, is_store, line, is_nested, is_deferred in accesses:
        if is_store:
            branch = min((lines for lines in branches if line in lines), key=len, default=None)
            covered.setdefault(name, []).append(branch)
        elif (is_nested and name in defined) or (is_deferred and name in usage.assigned):
            continue
        elif all(lines and line not in lines for lines in covered.get(name, ())):
            may_be_assigned = name in usage.assigned and (is_nested or name in covered or _is_inside_loop(tree, line))
            usage.external[name] = usage.external.get(name, False) or not (may_be_assigned or is_deferred)
    return usage


def _find_branches(tree: ast.Module) -> Iterator[_LineRange]:
    """Yield the line ranges of the blocks in `tree` that may be skipped."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.ExceptHandler | ast.match_case):
            blocks = filter(None, (node.body, getattr(node, "orelse", [])))
            yield from (range(block[0].lineno, (block[-1].end_lineno or 0) + 1) for block in blocks)


def _is_inside_loop(tree: ast.Module, line: int) -> bool:
    """Return whether `line` is in a loop body, where a later assignment can run before a read."""
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    return any(loop.lineno < line <= (loop.end_lineno or 0) for loop in loops)
