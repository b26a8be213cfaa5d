"""Applies the rule of `statements.py` to cells that run in a kernel: finds where each parameter must be assigned."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jobdsl.api.parameters.python_statements import list_cell_statements
from jobdsl.api.parameters.statements import Signature, Statement, build_signature, find_defaults
from jobdsl.errors import Error


class Chunk(NamedTuple):
    """A part of a cell's `source` that starts after `line_offset` lines, and the parameters to assign after it."""

    source: str
    line_offset: int
    names: list[str]


def pad_source(source: str, line_offset: int, is_script: bool = False) -> str:
    """Return `source` after `line_offset` comment lines, so that each line of a chunk keeps its number."""
    return ("//\n" if is_script else "#\n") * line_offset + source


class CellProgram:
    """The code cells `sources`. `tagged_index` is the index of the one tagged `parameters`, if there is one."""

    def __init__(self, sources: Sequence[str], is_script: bool = False, tagged_index: int | None = None) -> None:
        self._sources = sources = [source.replace("\r\n", "\n").replace("\r", "\n") for source in sources]
        self._tagged_index = tagged_index
        self._cells = [_list_script_cell(source) if is_script else list_cell_statements(source) for source in sources]
        statements = [statement for cell in self._cells for statement in cell]
        tagged_cell = [] if tagged_index is None else self._cells[tagged_index]
        self._defaults = find_defaults(statements)
        self._tagged_names = [name for statement in tagged_cell for name in (*statement.targets, *statement.writes)]
        self.signature: Signature = build_signature(statements, is_script)
        tagged_defaults = dict.fromkeys(self._tagged_names) | build_signature(tagged_cell, is_script).defaults
        self.signature.defaults = tagged_defaults | self.signature.defaults | tagged_defaults

    @property
    def input_names(self) -> set[str]:
        """The names that the tagged cell assigns and, in Python, those that can receive a value and are read."""
        return {*self._tagged_names, *(() if self.signature.is_script else self.signature.input_names)}

    def list_leading_names(self, names: Collection[str]) -> list[str]:
        """Return those of `names` that must be assigned before the first cell, because they have no default."""
        return [name for name in names if name not in self._defaults] if self._tagged_index is None else []

    def split_cell(self, index: int, names: Collection[str]) -> Iterator[Chunk]:
        """Yield the cell `index` in chunks, so that each of `names` is assigned between its default and its use."""
        source = self._sources[index]
        pending: list[str] = []
        assigned_names = set()
        start = 0
        previous_end = 0
        for statement in self._cells[index]:
            is_independent = statement.is_inert and {*statement.reads, *statement.writes}.isdisjoint(pending)
            if pending and not is_independent:
                line_end = source.find("\n", previous_end, statement.start)
                next_start = statement.start if line_end < 0 else line_end + 1
                yield Chunk(source[start:next_start].rstrip(), source.count("\n", 0, start), pending)
                pending = []
                start = next_start
            pending += [name for name in names if self._defaults.get(name) is statement]
            assigned_names.update(pending)
            previous_end = statement.end
        if index == self._tagged_index:
            # As in papermill, the tagged cell is followed by all parameters that have no other default.
            remaining = (name for name in names if name in self._tagged_names or name not in self._defaults)
            unassigned_names = {name for name in remaining if name not in assigned_names}
            pending = [name for name in names if name in pending or name in unassigned_names]
        yield Chunk(source[start:], source.count("\n", 0, start), pending)


def _list_script_cell(source: str) -> list[Statement]:
    from jobdsl.api.parameters.script_statements import list_script_statements

    with contextlib.suppress(Error):
        return list_script_statements(source, "<cell>")
    # The run reports the syntax error.
    return [Statement(1, 0, len(source), runs_other_code=True)]
