"""Registration of series functions. One kernel call processes a vector, all matrix columns, or all groups."""

import functools
import inspect
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np

from jobdsl.compute.segments import Segments
from jobdsl.errors import Error
from jobdsl.library.broadcasting import aggregating, are_all, columnwise
from jobdsl.values import LONG, ArrayVector, Groups, Matrix, Tuple, Value, Vector, as_column, as_vector, get_form
from jobdsl.values.factorize import find_items
from jobdsl.values.registry import Builtin, builtin


class Series(Segments):
    """Several concatenated series. `labels` has the label of each row if they are an indexed matrix's columns."""

    def __init__(self, offsets: np.ndarray, labels: Vector | None = None) -> None:
        super().__init__(offsets)
        self.labels = labels

    @classmethod
    def from_column(cls, x: Sized) -> Series:
        """Return a single series that spans all of `x`."""
        return cls(np.array([0, len(x)]))

    def as_groups(self) -> Groups:
        """Return `Groups` with one group for each series."""
        return Groups.from_offsets(self.offsets)


def register_series_function(
    count: int, *names: str, every: bool = False, is_shift: bool = False
) -> Callable[[Callable[..., Value]], Builtin]:
    """Register a kernel that takes `Series`, `count` vectors and options, and returns a result for each row.

    It receives only a table's numeric columns, unless `all_types` is set. A kernel with `is_shift` only moves items, so
    it also supports tuples and array vectors.
    """

    def register(kernel: Callable[..., Value]) -> Builtin:
        returns_tuple = kernel.__annotations__["return"] is Tuple

        def apply_to_vector(x: Vector, *rest: Value) -> Value:
            return kernel(Series.from_column(x), x, *rest)

        apply_to_columns = columnwise(count, every=every)(apply_to_vector)

        @functools.wraps(kernel)
        def dispatch(*args: Value) -> Value:
            if is_shift and isinstance(args[0], ArrayVector | Tuple):
                return args[0].take(as_vector(apply_to_vector(Vector(LONG, np.arange(len(args[0]))), *args[1:])).data)
            matrices = _align_matrix_arguments(args[:count])
            if (
                not matrices
                and returns_tuple
                and any(get_form(arg) and not isinstance(arg, Vector) for arg in args[:count])
            ):
                raise Error("The values must be vectors, or matrices of one shape.")
            if not matrices:
                return apply_to_columns(*args)
            result = kernel(_make_column_series(matrices[0]), *(matrix.values for matrix in matrices), *args[count:])
            if isinstance(result, Tuple):
                return Tuple([matrices[0].with_values(as_vector(part)) for part in result])
            return matrices[0].with_values(as_vector(result))

        def apply_grouped(groups: Groups, *args: Value) -> Value | tuple[Value, ...]:
            if any(column is None for column in args[:count]):
                return NotImplemented
            result = kernel(Series(groups.offsets), *args)
            return tuple(result) if isinstance(result, Tuple) else result

        vars(dispatch).update(spread_count=count, __signature__=_get_script_signature(kernel))
        function = builtin(*names)(dispatch)
        function.register_grouped(apply_grouped)
        return function

    return register


def register_series_aggregate(count: int) -> Callable[[Callable[..., Vector]], Builtin]:
    """Register an aggregate that depends on row order. Its kernel takes `Series`, `count` vectors and options.

    The kernel returns one result for each series.
    """

    def register(kernel: Callable[..., Vector]) -> Builtin:
        @functools.wraps(kernel)
        def apply_to_vector(x: Vector, *rest: Value) -> Value:
            return kernel(Series.from_column(x), x, *rest).item(0)

        def apply_grouped(groups: Groups, *args: Value) -> Value:
            if any(column is None for column in args[:count]):
                return NotImplemented
            columns = (as_column(column).take(groups.order) for column in args[:count])
            return kernel(Series(groups.offsets), *columns, *args[count:])

        vars(apply_to_vector)["__signature__"] = _get_script_signature(kernel)
        function = builtin(aggregating(count)(apply_to_vector))
        function.register_grouped(apply_grouped)
        return function

    return register


def _get_script_signature(kernel: Any) -> inspect.Signature:
    if hasattr(kernel, "__signature__"):
        return kernel.__signature__
    _, *parameters = inspect.signature(kernel).parameters.values()
    return inspect.Signature(parameters)


def _align_matrix_arguments(args: Sequence[Value]) -> list[Matrix]:
    """Return `args` with indexed matrices aligned to the first one's rows, or [] unless all are matrices of one
    shape.
    """
    if not are_all(args, Matrix):
        return []
    reference, *others = args
    if reference.indexed and reference.row_labels is not None:
        others = [
            other.select(find_items(other.row_labels, reference.row_labels), None)
            if other.indexed and other.row_labels is not None
            else other
            for other in others
        ]
    return [reference, *others] if all(other.data.shape == reference.data.shape for other in others) else []


def _make_column_series(matrix: Matrix) -> Series:
    labels = None
    if matrix.indexed and matrix.row_labels is not None:
        labels = as_vector(matrix.row_labels).take(np.tile(np.arange(matrix.rows), matrix.cols))
    return Series(np.arange(matrix.cols + 1) * matrix.rows, labels)
