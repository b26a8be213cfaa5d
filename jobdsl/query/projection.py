"""Evaluation of a select list into result columns, for each kind of grouping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jobdsl.errors import Error
from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.column_names import derive_column_name, make_unique_name
from jobdsl.query.evaluation import Evaluator, broadcast_to_column
from jobdsl.query.group_evaluation import Constant, GroupEvaluator, Result
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import Column, Dictionary, Matrix, Table, Value, as_column, get_form, iterate_items, typestr


class SelectItem(NamedTuple):
    """An expression and the names of its output columns. An empty name discards that component of its value."""

    node: n.Node
    names: tuple[str, ...]

    @property
    def is_hidden(self) -> bool:
        """Whether the item exists only as a sort key."""
        return self.names[0].startswith(HIDDEN_PREFIX)


def build_select_items(nodes: Sequence[n.Node], batch: Batch) -> list[SelectItem]:
    """Return the items of the select list `nodes`, with stars expanded and default names made unique."""
    used_names = {name.lower() for node in nodes if isinstance(node, n.Alias) for name in node.names}
    items = []
    for node in nodes:
        if isinstance(node, n.Alias):
            items.append(SelectItem(node.value, node.names))
            continue
        for part in _expand_star(node, batch):
            name = derive_column_name(part)
            if name.lower() in used_names and isinstance(part, n.Attribute):
                name = f"{derive_column_name(part.target)}_{name}"
            name = make_unique_name(name, used_names)
            used_names.add(name.lower())
            items.append(SelectItem(part, (name,)))
    return items


def _expand_star(node: n.Node, batch: Batch) -> list[n.Node]:
    if not isinstance(node, n.Star):
        return [node]
    if node.table is None:
        return [n.Name(name) for name in batch]
    return [n.Attribute(n.Name(node.table), name) for name in batch.list_column_names(node.table)]


def get_component(value: Value, position: int, names: Sequence[str]) -> Value:
    """Return the component of `value` for `names[position]`, as in ``value as `low`high``."""
    parts: Sequence[Value]
    if isinstance(value, Table | Matrix):
        parts = value.columns
    elif isinstance(value, Dictionary):
        parts = list(value.values())
    else:
        parts = list(iterate_items(value)) if get_form(value) else [value]
    if len(parts) != len(names):
        raise Error(f"Cannot unpack a {typestr(value)} of {len(parts)} parts into the names {', '.join(names)}.")
    return parts[position]


def project_batch(items: Sequence[SelectItem], batch: Batch, scope: QueryScope) -> Batch:
    """Evaluate `items` on `batch`. Scalars are broadcast to the longest column, or form one row if all are scalars."""
    evaluator = Evaluator(batch, scope)
    outputs: list[tuple[str, n.Node, Value]] = []
    for node, names in items:
        value = evaluator.evaluate(node)
        parts: Sequence[Value]
        if isinstance(value, Table) and len(names) == 1:
            names = tuple(value.names) if len(value.names) > 1 else names
            parts = list(value.columns)
        else:
            parts = (
                [value]
                if len(names) == 1
                else [get_component(value, part_index, names) for part_index in range(len(names))]
            )
        for name, part in zip(names, parts, strict=True):
            if name:
                evaluator.aliases[name.lower()] = part
                outputs.append((name, node, as_column(part) if isinstance(part, Matrix) else part))
    sizes = [
        len(value) for name, _, value in outputs if isinstance(value, Column) and not name.startswith(HIDDEN_PREFIX)
    ]
    result = _build_batch(outputs, lambda value, node: broadcast_to_column(value, max(sizes, default=1), node))
    result.is_scalar = not sizes or (batch.is_scalar and result.size == 1)
    return result


def _build_batch[T](outputs: Sequence[tuple[str, n.Node, T]], to_column: Callable[[T, n.Node], Column]) -> Batch:
    return Batch.from_columns([name for name, _, _ in outputs], [to_column(value, node) for _, node, value in outputs])


def evaluate_items(items: Sequence[SelectItem], evaluator: GroupEvaluator) -> list[tuple[str, n.Node, Result]]:
    outputs = []
    for node, names in items:
        item_result = evaluator.evaluate(node)
        for position, name in enumerate(names):
            if name:
                result = item_result
                if len(names) > 1 and evaluator.groups.count:
                    result = evaluator.map_groups(partial(get_component, position=position, names=names), [item_result])
                evaluator.aliases[name.lower()] = result
                outputs.append((name, node, result))
    return outputs


def project_rows(items: Sequence[SelectItem], evaluator: GroupEvaluator) -> Batch:
    """Evaluate `items` to one row per input row, as under `context by`."""
    return _build_batch(evaluate_items(items, evaluator), evaluator.to_row_column)


def project_groups(items: Sequence[SelectItem], evaluator: GroupEvaluator, having: n.Node | None = None) -> Batch:
    """Evaluate `items` to one row per group, or several if an item such as `distinct(x)` has several values."""
    outputs = evaluate_items(items, evaluator)
    visible_lengths = (
        evaluator.count_group_values(result) for name, _, result in outputs if not name.startswith(HIDDEN_PREFIX)
    )
    counts = [lengths for lengths in visible_lengths if lengths is not None]
    if counts:
        result = _build_batch(
            outputs, lambda value, node: evaluator.flatten_result(value, np.max(counts, axis=0), node)
        )
    else:
        result = _build_batch(outputs, evaluator.to_group_column)
    if having is None:
        return result
    mask = evaluator.evaluate_group_mask(having)
    return result.select_rows(np.flatnonzero(np.repeat(mask, np.max(counts, axis=0)) if counts else mask))


def project_cells(items: Sequence[SelectItem], evaluator: GroupEvaluator) -> Batch:
    """Evaluate `items` to exactly one row per group. Several values of an item are stored in one cell."""
    return _build_batch(
        evaluate_items(items, evaluator),
        lambda result, node: (
            evaluator.to_group_column(result, node) if isinstance(result, Constant) else evaluator.as_items(result)
        ),
    )
