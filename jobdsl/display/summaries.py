"""One-line summaries and item traversal for the values that `views.load_view` returns."""

import itertools
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from jobdsl.display.cells import format_value
from jobdsl.display.tables import TableView
from jobdsl.display.text import format_count, truncate_text
from jobdsl.serialization.tree_codec import Opaque

MAX_CELL_LENGTH = 1000
_COLLECTION_NAMES: dict[type, str] = {dict: "dictionary", list: "list", tuple: "tuple", set: "set", frozenset: "set"}


def summarize_value(value: Any) -> str:
    """Return the text of a scalar `value`, or the type and size of a table or collection."""
    if isinstance(value, TableView):
        if value.form == "vector":
            return f"A vector of {format_count(len(value), 'item')}"
        return f"A {value.form} of {value.describe_shape()}"
    if isinstance(value, Opaque):
        return truncate_cell(value.text) or f"A Python {value.kind}"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"An array of {' × '.join(f'{size:,}' for size in value.shape)}"
    if type(value) in _COLLECTION_NAMES:
        return f"A {_COLLECTION_NAMES[type(value)]} of {format_count(len(value), 'item')}"
    return "None" if value is None else truncate_cell(format_value(value))


def iter_items(collection: Collection[Any], start: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the items of `collection` from index `start`, each with its key or index as a string."""
    if isinstance(collection, dict):
        return ((format_value(key), item) for key, item in itertools.islice(collection.items(), start, None))
    # The iteration order of a set differs between processes.
    items: Any = sorted(collection, key=format_value) if isinstance(collection, set | frozenset) else collection
    return ((str(index), items[index]) for index in range(start, len(items)))


def is_collection(value: Any) -> bool:
    """Return whether `value` is a container other than a `TableView`."""
    return type(value) in _COLLECTION_NAMES or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_number(value: Any) -> bool:
    """Return whether `value` is a real number and not a boolean."""
    return isinstance(value, int | float | Decimal | np.integer | np.floating) and not isinstance(value, bool)


def truncate_cell(text: str, max_length: int = MAX_CELL_LENGTH) -> str:
    """Truncate `text` to `max_length`, and replace lone surrogates, which UTF-8 cannot encode."""
    return truncate_text(text, max_length).encode(errors="replace").decode()
