"""Built-ins that render charts, if the session has a display."""

import base64
import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import (
    Column,
    Dictionary,
    Matrix,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    format_vector,
    is_truthy,
    to_python,
)
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.arguments import as_str, make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.values.temporal import as_datetime64
from jobdsl.values.types import CHART_TYPES

_CHART_TYPE_NAMES = {number: name for name, number in CHART_TYPES.items()}
_MAX_SERIES = 100
_MAX_BARS = 5_000
_MAX_TICKS = 30
_MAX_LABEL_LENGTH = 60


class ChartSeries(NamedTuple):
    """The data of one line or one set of bars."""

    name: str
    values: np.ndarray


@builtin
def plot(
    data: Value,
    labels: Value = None,
    title: Value = None,
    chart_type: int = CHART_TYPES["LINE"],
    stacking: bool = False,
    extras: Dictionary | None = None,
) -> None:
    """Draw data as a chart. chartType is LINE, AREA, SCATTER, COLUMN, BAR, PIE or SURFACE."""
    if (kind := _CHART_TYPE_NAMES.get(chart_type)) is None:
        raise Error(f"chartType must be one of {', '.join(CHART_TYPES)}, not {chart_type}.")
    options = dict(extras.items()) if extras is not None else {}
    if options.keys() - {"multiYAxes"}:
        raise Error(f"extras takes only the key multiYAxes, not {', '.join(map(str, options)):.80}.")
    if kind == "SURFACE":
        if not isinstance(data, Matrix):
            raise make_argument_error(data, "data", "a matrix, for a SURFACE")
        return _render_chart(lambda axes: _draw_surface(axes, data), title, projection="3d")
    series = _extract_series(data)
    labels = _validate_labels(
        data.row_labels if labels is None and isinstance(data, Matrix) else labels, len(series[0].values)
    )
    if kind in ("LINE", "AREA", "SCATTER"):
        has_multiple_y_axes = is_truthy(options.get("multiYAxes", False))
        return _render_chart(
            lambda axes: _draw_curves(axes, series, labels, kind, stacking, has_multiple_y_axes), title
        )
    if len(series) * len(series[0].values) > _MAX_BARS:
        raise Error(f"A {kind} chart takes at most {_MAX_BARS:,} values. Aggregate them, or draw a LINE.")
    if kind == "PIE":
        return _render_chart(lambda axes: _draw_pie(axes, series, labels), title)
    return _render_chart(lambda axes: _draw_bars(axes, series, labels, kind == "BAR", stacking), title)


@builtin
def plot_hist(data: Value, bin_num: int | None = None, range_: Value = None, title: Value = None) -> None:
    """Draw a histogram of the vector data, with binNum bins over range."""
    series = _extract_series(data)
    if len(series) > 1:
        raise make_argument_error(data, "data", "a vector, or one column")
    if bin_num is not None and not 1 <= bin_num <= _MAX_BARS:
        raise Error(f"binNum must be from 1 to {_MAX_BARS:,}, not {bin_num}.")
    if range_ is not None and not (isinstance(range_, Pair | Vector) and len(list(range_)) == 2):
        raise make_argument_error(range_, "range", "a pair such as -2:2")
    values = series[0].values[np.isfinite(series[0].values)]
    counts, edges = np.histogram(values, bin_num or "sturges", None if range_ is None else tuple(to_python(range_)))
    _render_chart(
        lambda axes: axes.bar(edges[:-1], counts, np.diff(edges), align="edge", edgecolor="white", lw=0.3), title
    )


def _extract_series(data: Value) -> list[ChartSeries]:
    columns: Sequence[Value]
    if isinstance(data, Table):
        names, columns = data.names, data.columns
    elif isinstance(data, Matrix):
        columns = list(data.columns)
        names = [f"#{i}" for i in range(data.cols)] if data.col_labels is None else format_vector(data.col_labels)
    elif isinstance(data, Tuple):
        names, columns = [f"#{i}" for i in range(len(data))], list(data)
    else:
        names, columns = [get_argument_label(0)], [data]
    if not 1 <= len(columns) <= _MAX_SERIES:
        raise Error(f"A chart takes from 1 to {_MAX_SERIES} series, not {len(columns)}.")
    series = [
        ChartSeries(name[:_MAX_LABEL_LENGTH], _to_floats(name, column))
        for name, column in zip(names, columns, strict=True)
    ]
    if len({len(values) for _, values in series}) > 1:
        raise Error(f"The series in data must have the same length, not {[len(values) for _, values in series]}.")
    return series


def _to_floats(name: str, column: Value) -> np.ndarray:
    if not isinstance(column, Vector) or column.type.is_temporal or column.type.dtype.kind == "O":
        raise make_argument_error(column, f"The series '{name}'" if name else "data", "a vector of numbers")
    return column.to_floats()


def _validate_labels(labels: Value, count: int) -> Vector | None:
    if labels is not None and not isinstance(labels, Vector):
        raise make_argument_error(labels, "labels", "a vector")
    if labels is not None and len(labels) != count:
        raise Error(f"labels must have one item per point ({count}), not {len(labels)}.")
    return labels


def _format_labels(labels: Vector | None, indices: np.ndarray) -> list[str]:
    strings = map(str, indices) if labels is None else format_vector(labels.take(indices))
    return [text[:_MAX_LABEL_LENGTH] for text in strings]


def _set_tick_labels(axis: Any, labels: Vector | None, count: int, max_ticks: int = _MAX_TICKS) -> np.ndarray:
    """Label at most `max_ticks` of `count` points on `axis`, and return the points' coordinates."""
    tick_indices = np.arange(0, count, -(-count // max_ticks) or 1)
    tick_labels = _format_labels(labels, tick_indices)
    is_crowded = axis.axis_name == "x" and sum(map(len, tick_labels)) > 60
    axis.set_ticks(tick_indices, tick_labels, **({"rotation": 45, "ha": "right"} if is_crowded else {}))
    return np.arange(count)


def _compute_x_coordinates(axes: Any, labels: Vector | None, count: int) -> np.ndarray:
    if labels is None:
        return np.arange(count)
    if labels.type.dtype.kind == "O":
        return _set_tick_labels(axes.xaxis, labels, count)
    if labels.type.is_time_of_day:
        from matplotlib.dates import DateFormatter

        axes.xaxis.set_major_formatter(DateFormatter("%H:%M" if labels.type.unit == "m" else "%H:%M:%S"))
    return as_datetime64(labels.data, labels.type) if labels.type.is_temporal else labels.to_floats()


def _draw_curves(
    axes: Any, series: list[ChartSeries], labels: Vector | None, kind: str, stacked: bool, has_multiple_y_axes: bool
) -> None:
    point_count = len(series[0].values)
    x = _compute_x_coordinates(axes, labels, point_count)
    baseline = np.zeros(point_count)
    for index, (name, values) in enumerate(series):
        target = axes.twinx() if has_multiple_y_axes and index else axes
        colour = f"C{index}"
        y = baseline + values
        if has_multiple_y_axes:
            target.tick_params("y", colors=colour)
            target.spines.right.set_position(("axes", 0.9 + 0.1 * max(index, 1)))
        target.plot(x, y, "." if kind == "SCATTER" else "-", color=colour, label=name)
        if kind == "AREA":
            target.fill_between(x, baseline, y, color=colour, alpha=0.35)
        baseline = baseline + np.nan_to_num(values) if stacked else baseline


def _draw_bars(axes: Any, series: list[ChartSeries], labels: Vector | None, horizontal: bool, stacked: bool) -> None:
    x = _set_tick_labels(axes.yaxis if horizontal else axes.xaxis, labels, len(series[0].values))
    width = 0.8 if stacked else 0.8 / len(series)
    draw = axes.barh if horizontal else axes.bar
    above, below = np.zeros(len(x)), np.zeros(len(x))
    for index, (name, values) in enumerate(series):
        shift = 0 if stacked else (index + 0.5) * width - 0.4
        draw(x + shift, values, width, np.where(values < 0, below, above), label=name)
        if stacked:
            above, below = above + np.fmax(values, 0), below + np.fmin(values, 0)
    axes.yaxis.set_inverted(horizontal)


def _draw_pie(axes: Any, series: list[ChartSeries], labels: Vector | None) -> None:
    values = np.nan_to_num(series[0].values)
    if len(series) > 1 or (values < 0).any() or not values.any():
        raise Error("A PIE takes one series, with no negative value and at least one positive.")
    axes.pie(values, labels=_format_labels(labels, np.arange(len(values))), autopct="%.0f%%")


def _draw_surface(axes: Any, matrix: Matrix) -> None:
    heights = _to_floats("", matrix.values).reshape(matrix.cols, matrix.rows)
    x = _set_tick_labels(axes.xaxis, matrix.row_labels, matrix.rows, max_ticks=5)
    y = _set_tick_labels(axes.yaxis, matrix.col_labels, matrix.cols, max_ticks=5)
    axes.plot_surface(*np.meshgrid(x, y), heights, cmap="viridis")


def _render_chart(draw: Callable[[Any], object], title: Value, projection: str | None = None) -> None:
    """Call `draw` on new axes and display the figure. `title` is a string, or a vector of chart and axis titles."""
    titles = [as_str(element, "title") for element in (title if isinstance(title, Column) else [title or ""])]
    context = get_context()
    if context.show is None:
        context.log("Note: a chart was left out, since there is no screen here. In a notebook, it is shown.")
        return
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "date.converter": "concise", "agg.path.chunksize": 10_000}):
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.add_subplot(projection=projection)
        draw(axes)
        axes.set(**dict(zip(("title", "xlabel", "ylabel", "zlabel")[: 4 if projection else 3], titles, strict=False)))
        if not axes.texts and any(subplot.get_legend_handles_labels()[1] for subplot in figure.axes):
            figure.legend(loc="outside right upper", frameon=False)
        _set_fallback_fonts(figure)
        figure.savefig(image := io.BytesIO(), format="png", dpi=96)
    text = f"<chart: {titles[0]}>" if titles and titles[0] else "<chart>"
    context.show({"image/png": base64.b64encode(image.getvalue()).decode(), "text/plain": text})


def _set_fallback_fonts(figure: Any) -> None:
    """Add fallback fonts to `figure`. Matplotlib uses only listed fonts, and its bundled ones lack CJK glyphs."""
    from matplotlib.text import Text

    text_artists = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    characters = frozenset(
        ord(character) for text in text_artists for character in text.get_text() if character.isprintable()
    )
    for text in text_artists:
        text.set_fontfamily([*text.get_fontfamily(), *_find_font_families(characters)])


@functools.lru_cache(maxsize=16)
def _find_font_families(characters: frozenset[int]) -> list[str]:
    """Return the installed font families that cover the `characters` missing from the default font."""
    from matplotlib import font_manager

    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {code for code in characters if not default.get_char_index(code)}
    families = []
    # Matplotlib's cached font list omits fonts that were installed after the cache was built.
    paths = font_manager.findSystemFonts() if missing else []
    for path in sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path)):
        with contextlib.suppress(OSError, RuntimeError):
            font = font_manager.get_font(path)
            if covered := {code for code in missing if font.get_char_index(code)}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        if not missing:
            break
    return families
