"""Bundling of the front end into one script and one style sheet, as a widget requires."""

import re
from pathlib import Path

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import [^;]* from "\./(\w+)\.js";\n', re.MULTILINE)


def bundle_script(entry: str) -> str:
    """Concatenate the module `entry` and its imports, dependencies first. They then share one top-level scope."""
    sources: dict[str, str] = {}

    def add_module(name: str) -> None:
        if name not in sources:
            source = _read_asset(f"{name}.js")
            for imported in _IMPORT.findall(source):
                add_module(imported)
            sources[name] = _IMPORT.sub("", source)

    add_module(entry)
    return "\n".join(sources.values())


def read_styles() -> str:
    """Return the dashboard's style sheet."""
    return _read_asset("dashboard.css")


def _read_asset(name: str) -> str:
    return (_STATIC_DIRECTORY / name).read_text(encoding="utf-8")
