"""Previews of pickled results, which a run stores so that readers can display them without running code."""

import contextlib
import dataclasses
import datetime as dt
import enum
import importlib
import io
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set
from types import SimpleNamespace
from typing import Any

PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
_MAX_TEXT_LENGTH = 100_000
_MAX_SHORT_TEXT_LENGTH = 1000
_MAX_MEDIA_BYTES = 16 * 2**20


def build_preview(value: Any, has_full_preview: bool) -> tuple[str, list[Any], Any]:
    """Return the text of `value`, a tree node of its images by MIME type, and its contents as primitive values.

    Unless `has_full_preview` is set, the text is short and there are no images.
    """
    has_custom_text = type(value).__repr__ is not object.__repr__ or type(value).__str__ is not object.__str__
    text = (_try_call(str, value) or "") if has_custom_text else ""
    max_length = _MAX_TEXT_LENGTH if has_full_preview else _MAX_SHORT_TEXT_LENGTH
    text = (text if len(text) <= max_length else f"{text[:max_length]}…").encode(errors="replace").decode()
    media = (_try_call(_render_media, value) or {}) if has_full_preview else {}
    media_to_store = {mime_type: data for mime_type, data in media.items() if data and len(data) <= _MAX_MEDIA_BYTES}
    return text, ["dict", list(media_to_store), list(media_to_store.values())], _try_call(_extract_contents, value)


def _try_call(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `function(value)`, or None if it raises: a failed preview must not fail the run."""
    with contextlib.suppress(Exception):
        return function(value)
    return None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Return whether `value` is an instance of `module.name`, without importing `module`."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _render_media(value: Any) -> dict[str, Any]:
    if _is_instance(value, "plotly.basedatatypes", "BaseFigure"):
        return {PLOTLY_MIME_TYPE: value.to_json()}
    if _is_instance(value, "matplotlib.artist", "Artist"):
        value.figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
        return {"image/png": image.getvalue()}
    if _is_instance(value, "pandas.io.formats.style", "Styler"):
        return {"text/html": _replace_surrogates(value.to_html(max_rows=1000))}
    if _is_instance(value, "pandas", "DataFrame") or isinstance(value, type):
        return {}
    png, html = (getattr(value, method, lambda: None)() for method in ("_repr_png_", "_repr_html_"))
    return {
        "image/png": png if type(png) is bytes else None,
        "text/html": _replace_surrogates(html) if type(html) is str else None,
    }


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _extract_contents(value: Any) -> Any:
    if _is_instance(value, "pandas.io.formats.style", "Styler"):  # Hidden rows and columns are excluded.
        rows, columns = (
            sorted(set(range(size)) - set(hidden))
            for size, hidden in zip(value.data.shape, (value.hidden_rows, value.hidden_columns), strict=True)
        )
        return value.data.iloc[rows, columns]
    for name in ("DataFrame", "Series"):
        if _is_instance(value, "pandas", name):
            return getattr(sys.modules["pandas"], name)(value)
    if _is_instance(value, "numpy", "recarray"):
        return {name: value[name] for name in value.dtype.names}
    if _is_instance(value, "pandas.api.extensions", "ExtensionArray") or _is_instance(value, "numpy", "ndarray"):
        return value.tolist()
    if _is_instance(value, "pyarrow", "Table") or _is_instance(value, "pyarrow", "RecordBatch"):
        return importlib.import_module("pandas").DataFrame(value.to_pydict(), dtype=object)
    if _is_instance(value, "pyarrow", "ChunkedArray") or _is_instance(value, "pyarrow", "Array"):
        return value.to_pylist()
    if _is_instance(value, "pyarrow", "Scalar"):
        return value.as_py()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, dt.datetime):
        offset = value.utcoffset()
        return dt.datetime.combine(value.date(), value.time(), None if offset is None else dt.timezone(offset))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, Mapping | SimpleNamespace):
        return dict(value if isinstance(value, Mapping) else vars(value))
    if isinstance(value, list | tuple | Set | deque):
        return list(value)
    return next((cls(value) for cls in (int, float, str) if isinstance(value, cls)), None)
