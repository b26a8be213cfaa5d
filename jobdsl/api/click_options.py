"""The Click option for every job option, shared by the CLI and the cell magics."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from jobdsl.scheduling.option_table import OPTIONS, Scope
from jobdsl.serialization import TextParameter

Decorator = Callable[[Any], Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_KEYWORD_OF_FLAG = {"file": "body", "parameter": "parameters"} | {
    option.flag.removeprefix("--"): name for name, option in OPTIONS.items() if option.flag
}
_CONSTANTS = {"True": True, "False": False, "None": None}
_LEADING_ZERO = re.compile(r"\s*[+-]?0[\d_]")


def infer_value(text: str) -> Any:
    """Parse `text`, which has no default to supply a type, as a constant or number (as papermill does) or JSON.

    Return anything else, including digits with leading zeros such as 000001, as a string.
    """
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for parse in () if _LEADING_ZERO.match(text) else (int, float, msgspec.json.decode):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _parse_assignments(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, Any] | None:
    return {
        name: typed_value.inferred_value
        for name, typed_value in (_parse_parameters(context, option, pairs) or {}).items()
    } or None


def _parse_parameters(
    context: click.Context, option: click.Parameter, pairs: Sequence[str]
) -> dict[str, TextParameter] | None:
    values = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"'{pair}' is not NAME=VALUE.")
        # `book = fx` has spaces for layout, whereas `prefix=a ` may need its space.
        text = text if name == name.rstrip() else text.strip()
        values[name.strip()] = TextParameter(text, infer_value(text))
    return values or None


def _collect_values(context: click.Context, option: click.Parameter, values: Sequence[str]) -> list[str] | None:
    return list(values) or None


def split_names(context: click.Context, option: click.Parameter, values: Sequence[str]) -> list[str] | None:
    """Return the comma-separated names in the `values` of a repeatable option, or None if there are none."""
    return [name.strip() for text in values for name in text.split(",")] or None


def _combine_options(*options: Decorator) -> Decorator:
    def apply_options(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


_CLICK_SETTINGS: dict[str, dict[str, Any]] = {
    "string": {},
    "block": {},
    "integer": {"type": int},
    "flag": {"is_flag": True, "default": None},
    "names": {"multiple": True, "callback": split_names},
    "lines": {"multiple": True, "callback": _collect_values},
    "assignments": {"multiple": True, "callback": _parse_assignments},
}


def make_flag(name: str) -> Decorator:
    """Return the decorator that adds the flag of the option `name` to a command."""
    option = OPTIONS[name]
    settings = {"type": click.Choice(option.choices)} if option.choices else _CLICK_SETTINGS[option.type.syntax]
    flag = option.flag or f"--{name.replace('_', '-')}"
    return click.option(flag, name, metavar=option.metavar, help=option.help, **settings)


def _make_flags(*scopes: Scope) -> Decorator:
    return _combine_options(*(make_flag(name) for name, option in OPTIONS.items() if option.scope in scopes))


parameter_flag = click.option(
    "-p",
    "--parameter",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_parameters,
    help="A parameter of the body.",
)
date_option = click.option("--date", "day", metavar="DATE", help="Select the run for this date, not the latest.")
timezone_flag = make_flag("timezone")
trigger_flags = _make_flags("trigger")
_slot_flags = _make_flags("trigger", "schedule")
schedule_flags = _combine_options(
    _slot_flags,
    _make_flags("creation"),
    click.option("--replace", is_flag=True, help="Replace a job of this name created in another directory."),
)
job_flags = _combine_options(parameter_flag, _make_flags("job"))
environment_flags = _make_flags("environment")
run_date_flag = click.option("--date", metavar="DATE", help="The run's date. Default: today.")
submit_flags = _combine_options(run_date_flag, job_flags, environment_flags)
as_run_flag = click.option("--as-run", is_flag=True, help="Use the source that the run recorded, not the present one.")
_body_flags = _make_flags("body")
body_arguments = _combine_options(click.argument("file", type=EXISTING_FILE, required=False), _body_flags)
edit_flags = _combine_options(
    click.option("--file", "body", type=EXISTING_FILE, help="Run this file instead."),
    _body_flags,
    _slot_flags,
    job_flags,
    environment_flags,
    click.option(
        "--unset", metavar="OPTIONS", multiple=True, callback=split_names, help="Reset these options to defaults."
    ),
    click.option(
        "--drop-parameter",
        "drop_parameters",
        metavar="NAMES",
        multiple=True,
        callback=split_names,
        help="Remove these parameters.",
    ),
)
dry_run_flag = click.option("--dry-run", is_flag=True, help="Only list the runs that would start.")
downstream_flag = click.option("--downstream", is_flag=True, help="Also run the jobs that depend on this one.")


def require_body(file: Path | None, flag_values: Mapping[str, Any]) -> Path | None:
    """Return `file`. Raise `UsageError` if neither it nor a command in `flag_values` is set."""
    if file is None and flag_values.get("command") is None:
        raise click.UsageError("Missing argument 'FILE', or the option --command.")
    return file


def build_job_changes(flag_values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `flag_values`, the values of `edit_flags`, to keyword arguments for `JobHandle.update`."""
    changes = {option: value for option, value in flag_values.items() if value is not None}
    for flag in changes.pop("unset", ()):
        option = flag.lstrip("-").replace("-", "_")
        if changes.setdefault(_KEYWORD_OF_FLAG.get(option, option), None) is not None:
            raise click.UsageError(f"{option} is both set and unset.")
    if not changes:
        raise click.UsageError("Specify at least one option to change, such as --at 17:30.")
    return changes
