"""Reads the code and the metadata of a notebook, without importing nbformat."""

from pathlib import Path
from typing import Any

import msgspec

from jobdsl.errors import Error

INJECTED_TAG = "injected-parameters"


class _CellMetadata(msgspec.Struct):
    tags: list[str] = []


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""
    metadata: _CellMetadata = msgspec.field(default_factory=_CellMetadata)


class Notebook(msgspec.Struct):
    """The parts of a notebook that a job's definition depends on."""

    nbformat: int
    cells: list[_Cell] = []
    metadata: dict[str, Any] = {}

    @property
    def code(self) -> list[str]:
        """The source of each cell, or "" for one that is not code or that an earlier run injected."""
        return [
            "".join(cell.source) if cell.cell_type == "code" and INJECTED_TAG not in cell.metadata.tags else ""
            for cell in self.cells
        ]

    @property
    def tagged_index(self) -> int | None:
        """The index of the first cell tagged `parameters`, or None."""
        return next((index for index, cell in enumerate(self.cells) if "parameters" in cell.metadata.tags), None)

    @property
    def is_script(self) -> bool:
        """Whether it is written in the script language."""
        spec = self.metadata.get("kernelspec")
        return isinstance(spec, dict) and str(spec.get("language")).lower() == "jobdsl"


def read_notebook(path: Path) -> Notebook:
    """Read the notebook at `path`. Raise `Error` if its format is invalid."""
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Notebook)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not a notebook in a valid format: {error}.") from None
