"""Compressed text files, which are recognized by their suffix in any letter case."""

import lzma
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

CODECS: dict[str, Any] = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}


def get_codec(path: Path) -> Any:
    """Return the name of the compression that the suffix of `path` indicates, or None."""
    return CODECS.get(path.suffix.lower())


def open_stream(path: Path, mode: Literal["rb", "wb", "ab"]) -> Any:
    """Open `path` as a binary stream that compresses or decompresses according to its suffix."""
    codec = get_codec(path)
    if codec == "xz":  # Arrow lacks this codec
        return lzma.open(path, mode)
    if mode == "rb":
        return pa.input_stream(str(path), codec)
    return pa.output_stream(path.open(mode), codec)
