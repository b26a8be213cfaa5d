"""The source names of call arguments, for the built-ins that name result columns after them."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar

from jobdsl.values.functions import Function
from jobdsl.values.types import Value

JOIN_BUILTINS = frozenset({"ej", "sej", "lj", "lsj", "fj", "cj", "aj", "wj", "pwj", "pj"})
LABELLED_BUILTINS = frozenset(
    {
        "table",
        "keyedTable",
        "indexedTable",
        "latestKeyedTable",
        "latestIndexedTable",
        "streamTable",
        "groupby",
        "stat",
        "toJson",
        "plot",
        "plotHist",
    }
    | JOIN_BUILTINS
)

_labels: ContextVar[Sequence[Value]] = ContextVar("jobdsl_labels", default=())


def get_argument_label(position: int) -> str:
    """Return the variable name, column name or alias of the argument at `position`, or "" if it has none.

    Labels are available only to the built-ins in `LABELLED_BUILTINS`.
    """
    labels = _labels.get()
    return label if position < len(labels) and isinstance(label := labels[position], str) else ""


def call_with_labels(
    function: Function, labels: Sequence[Value], args: Sequence[Value], kwargs: Mapping[str, Value]
) -> Value:
    """Call `function` with `args` and `kwargs`, making `labels` available to `get_argument_label`."""
    token = _labels.set(labels)
    try:
        return function(*args, **kwargs)
    finally:
        _labels.reset(token)
