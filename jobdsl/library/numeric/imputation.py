"""Null imputation and outlier clipping for series."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.core.mutation import register_in_place
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_numeric
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.values import INT, Vector, argsort_rows, cast, to_text
from jobdsl.values.arguments import require_at_least


@register_series_function(1)
def interpolate(
    series: Series,
    x: Vector,
    method: str = "linear",
    limit: int | None = None,
    inplace: bool = False,
    limit_direction: str = "forward",
    limit_area: str = "",
    index: Vector | None = None,
) -> Vector:
    """Fill the nulls in X from the neighbouring values. method is "linear", "pad" or "nearest"."""
    if inplace:
        raise Error("inplace is not supported. Assign the result instead.")
    if index is not None and (len(index) != len(x) or index.has_nulls):
        raise Error(f"index must have the length of X, {len(x)}, and no nulls, not {to_text(index):.60}.")
    values = require_numeric(x).to_floats()
    rows = np.arange(len(x))
    nulls = x.get_null_mask()
    before = np.maximum.accumulate(np.where(nulls, -1, rows))
    after = np.minimum.accumulate(np.where(nulls, len(x), rows)[::-1])[::-1]
    has_before, has_after = before >= series.row_starts, after < series.repeat(series.ends)

    max_distance = len(x) if limit is None else min(require_at_least(1, limit, "limit"), len(x))
    forward, backward = has_before & (rows - before <= max_distance), has_after & (after - rows <= max_distance)
    directions = {"forward": forward, "backward": backward, "both": forward | backward}
    areas = {"inside": has_before & has_after, "outside": has_before != has_after}
    is_fillable = nulls & directions[require_choice(directions, limit_direction, "limitDirection")]
    gaps = np.flatnonzero(
        is_fillable & areas[require_choice(areas, limit_area, "limitArea")] if limit_area else is_fillable
    )

    low, high = np.where(has_before, before, after)[gaps], np.where(has_after, after, before)[gaps]
    coordinates = rows if index is None else index.data
    fraction = np.nan_to_num(
        (coordinates[gaps] - coordinates[low]) / (coordinates[high] - coordinates[low]), posinf=0, neginf=0
    )
    weights = {"linear": fraction, "pad": 0, "nearest": fraction > 0.5}
    filled = values.copy()
    filled[gaps] = values[low] + (values[high] - values[low]) * weights[require_choice(weights, method, "method")]
    return make_double_vector(filled)


@register_series_function(1)
def lfill(series: Series, obj: Vector) -> Vector:
    """Fill the nulls of obj that lie between two values by linear interpolation."""
    filled = interpolate.call_grouped(series.as_groups(), obj, limitArea="inside")
    return Vector(obj.type, np.where(obj.get_null_mask(), cast(filled, obj.type).data, obj.data))


@register_series_function(1)
def winsorize(
    series: Series, x: Vector, limit: Vector, inclusive: Vector | None = None, nan_policy: str = "upper"
) -> Vector:
    """Clip the lowest and highest fractions of X, given by limit, to the nearest remaining values."""
    require_choice(["upper", "lower", "raise", "omit"], nan_policy, "nanPolicy")
    fractions = require_numeric(limit).to_floats()
    should_truncate = np.array([True]) if inclusive is None else inclusive.to_bool_mask()
    if not (
        len(fractions) in (1, 2) and len(should_truncate) in (1, 2) and ((fractions >= 0) & (fractions <= 1)).all()
    ):
        raise Error(
            "limit must be one or two fractions from 0 to 1, and inclusive must be one or two booleans, "
            f"but limit is {to_text(limit):.60} and inclusive has {len(should_truncate)} items."
        )
    if nan_policy == "raise" and x.has_nulls:
        raise Error('X has nulls, which nanPolicy="raise" does not allow.')
    series_ids = series.repeat(np.arange(len(series)))
    order = argsort_rows([Vector(INT, series_ids), require_numeric(x)], True, [None, nan_policy == "lower"])
    counts = (
        np.bincount(series_ids[~x.get_null_mask()], minlength=len(series)) if nan_policy == "omit" else series.lengths
    )
    low, high = (
        (np.floor if should_truncate[side] else np.rint)(counts * fractions[side]).astype(np.intp) for side in (0, -1)
    )
    lowest, highest = series.starts + np.minimum(low, counts - 1), series.starts + np.maximum(counts - 1 - high, 0)
    sources = np.empty(len(x), np.intp)
    sources[order] = order[np.clip(np.arange(len(x)), series.repeat(lowest), series.repeat(highest))]
    return Vector.from_masked(x.type, x.data[sources], x.find_nulls() if nan_policy == "omit" else None)


register_in_place(lfill)
register_in_place(winsorize)
