"""Makes `show()` in a Python job store Matplotlib's and Plotly's figures with the run, for any backend."""

import functools
import io
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from jobdsl.api import execution as executions
from jobdsl.workers.preload import KERNEL_MODULE

_PYPLOT = "matplotlib.pyplot"
# The PNG that was last stored for each figure, so that showing it again does not store a duplicate.
_stored_images: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def install_pyplot_hook() -> None:
    """Install a hook that patches the plotting modules when the program imports them. This imports none."""
    sys.meta_path.insert(0, _PlottingFinder())


def record_open_figures() -> None:
    """Store the figures that pyplot has open, as Jupyter displays them at the end of a cell."""
    if pyplot := sys.modules.get(_PYPLOT):
        for number in pyplot.get_fignums():
            _record_figure(pyplot.figure(number))


class _PlottingFinder:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        # A kernel displays figures itself.
        if name not in _PATCHES or KERNEL_MODULE in sys.modules:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _record_figure(figure: Any, warn: bool = True) -> None:
    """Store the Matplotlib `figure`. `warn` is the unused parameter of `Figure.show`, which this replaces."""
    if executions.current is None:
        return
    figure.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
    if _stored_images.get(figure) != png.getvalue():
        _stored_images[figure] = png.getvalue()
        executions.current.record_chart(png.getvalue())


def _patch_pyplot(pyplot: Any) -> None:
    savefig = pyplot.savefig
    last_displayed: list[Any] = []

    @functools.wraps(pyplot.show)
    def show(*_: object, **__: object) -> None:
        if executions.current is None or not pyplot.get_fignums():
            return
        last_displayed[:] = [pyplot.gcf()]
        record_open_figures()
        # As on a screen or in a notebook, the next plot starts a new figure.
        pyplot.close("all")

    @functools.wraps(savefig)
    def save_figure(*args: Any, **kwargs: Any) -> Any:
        """Pass `args` to `savefig` of the current or last displayed figure, which headless Python would leave open."""
        return (last_displayed[0].savefig if last_displayed and not pyplot.get_fignums() else savefig)(*args, **kwargs)

    pyplot.show = show
    pyplot.savefig = save_figure


def _patch_figure(module: Any) -> None:
    module.Figure.show = _record_figure


def _patch_plotly(plotly_io: Any) -> None:
    def show(fig: Any, renderer: object = None, validate: bool = True, **_: object) -> None:
        if executions.current:
            executions.current.record_chart(plotly_io.to_json(fig, validate).encode())

    plotly_io.show = show


_PATCHES: dict[str, Callable[[Any], None]] = {
    _PYPLOT: _patch_pyplot,
    "matplotlib.figure": _patch_figure,
    "plotly.io": _patch_plotly,
}
