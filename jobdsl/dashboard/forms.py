"""The form that creates or edits a job. Its fields are the flags of `jobdsl schedule`, so it has every option."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from jobdsl.api.click_options import make_flag, split_names
from jobdsl.api.definition.bodies import FILE_SUFFIXES, prepare_body
from jobdsl.api.definition.commands import get_command_keywords
from jobdsl.api.definition.options import get_job_keywords, get_schedule_keywords
from jobdsl.api.definition.parameter_checks import find_signature
from jobdsl.api.definition.update import build_edit
from jobdsl.api.job_spec import parse_schedule_options
from jobdsl.api.parameters.text import format_arguments
from jobdsl.api.session import Session
from jobdsl.dashboard.messages import Row, Text, UiContext, UiMessage, capture_warnings
from jobdsl.dashboard.parameter_fields import (
    FieldText,
    diff_parameter_lines,
    format_parameter_lines,
    list_suggestions,
    parse_parameter_lines,
)
from jobdsl.errors import Error
from jobdsl.scheduling.option_table import OPTIONS, TRIGGER_KEYS, parse_option
from jobdsl.scheduling.option_types import format_option_value
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.requests import Define, DefineAll, GetDefinition
from jobdsl.triggers import Schedule, parse_schedule, read_holidays, to_datetime, to_instant

Fields = dict[Text, FieldText]

_MAX_PREVIEW_SLOTS = 5
_MAX_COMPLETIONS = 50


class FormFields(UiMessage):
    """List the form's fields, with the current values of `job` if it is set."""

    job: Text = ""

    def handle(self, context: UiContext) -> list[Row]:
        session = context.session
        job = session.job(self.job).view.job if self.job else None
        definition = session.request(GetDefinition(job.key)) if job else None
        current_values = _get_option_values(job, definition) if job and definition else {}
        fields = [_describe_field(name, flag, current_values.get(name)) for name, flag in _get_flags().items()]
        lines = format_parameter_lines(definition.parameters) if definition else ""
        fields.append({"name": "parameters", "help": "One NAME=VALUE on each line.", "choices": [], "value": lines})
        if job and job.file:
            fields.append({"name": "file", "help": "It is read afresh at each run.", "choices": [], "value": job.file})
        return fields


class PathCompletions(UiMessage):
    """List the directories, notebooks and scripts whose paths begin with `prefix`."""

    prefix: Text = ""

    def handle(self, context: UiContext) -> list[str]:
        directory, slash, name_prefix = self.prefix.rpartition("/")
        try:
            with os.scandir(_resolve_path(context, directory + slash)) as entries:
                matches = (entry for entry in entries if entry.name.startswith(name_prefix))
                names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in matches]
        except OSError, ValueError, Error:
            return []
        candidates = (name for name in names if name.lower().endswith((*FILE_SUFFIXES, "/")) and name[0] not in "._")
        return [directory + slash + name for name in sorted(candidates, key=str.casefold)[:_MAX_COMPLETIONS]]


class BodyParameters(UiMessage):
    """List the parameters that `file` or, if that is empty, the body of `job` declares, with their defaults."""

    job: Text = ""
    file: Text = ""

    def handle(self, context: UiContext) -> list[Row]:
        session = context.session
        # The preview reports an invalid file.
        with contextlib.suppress(Error):
            if self.file.strip():
                body = prepare_body(_resolve_path(context, self.file.strip())).body
                return list_suggestions(find_signature(session, body))
            if self.job and (definition := session.request(GetDefinition(self.job))).program:
                return list_suggestions(find_signature(session, definition.program.body), len(definition.arguments))
        return []


class NextSlots(UiMessage):
    """Describe the schedule that `fields` define, and list its next slots. It is the preview until there is a file."""

    fields: Fields

    def handle(self, context: UiContext) -> Row:
        session = context.session
        keywords = _parse_job_keywords(context, self.fields)
        trigger = {name: keywords[name] for name in TRIGGER_KEYS if keywords.get(name)}
        schedule = parse_schedule(zone=keywords.get("timezone") or session.zone, **trigger) if trigger else None
        repeat_count = parse_option("repeat_count", keywords.get("repeat_count"), "repeat_count")
        return _describe_slots(session, schedule, keywords.get("after") or (), repeat_count)


class ScheduleFile(UiMessage):
    """Schedule `file` as a job that runs in the file's directory, as a notebook does in Jupyter.

    Without `file`, schedule the field `command`. With `preview`, validate it in the same way, and describe its slots.
    """

    file: Text
    fields: Fields
    name: Text = ""
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        session = context.session
        path = _resolve_path(context, self.file.strip()) if self.file.strip() else None
        if not (path or self.fields.get("command", "").strip()):
            raise Error("Choose the notebook or file to schedule, or enter a command.")
        if not (name := self.name.strip() or (path and path.stem)):
            raise Error("Enter a name for the job.")
        if any(view.job.name == name for view in session.jobs(name)):
            raise Error(f"A job named '{name}' exists. Choose another name, or edit that job.")
        keywords = {
            name: value for name, value in _parse_job_keywords(context, self.fields).items() if value is not None
        }
        keywords.setdefault("directory", path.parent if path else context.directory)
        with capture_warnings(session) as warnings:
            if path and not keywords.keys() & {"kernel", "python"} and (kernel := _find_external_kernel(path)):
                keywords["kernel"] = kernel
                warnings.append(f"It will run in the kernel {kernel}, in which the notebook was saved.")
            parameters = parse_parameter_lines(self.fields.get("parameters", ""))
            spec, fields = parse_schedule_options(session, path, keywords)
            if self.preview:
                definition = spec.build_definition(name, "schedule", parameters=parameters, **fields)
                return _preview_definition(session, definition, warnings + spec.validate_definition(definition))
            handle = spec.define_job(name, "schedule", parameters=parameters, **fields)
        return {"job": handle.get_id(), "warnings": warnings}


class EditJob(UiMessage):
    """Update only the options of `job` that are in `fields`. An empty field resets its option to the default.

    Only the parameters that differ from `original_parameters`, the text that the form was filled with, are changed.
    With `preview`, validate the edit in the same way, and describe the resulting slots.
    """

    job: Text
    fields: Fields
    original_parameters: FieldText | None = None
    preview: bool = False

    def handle(self, context: UiContext) -> Row:
        session = context.session
        handle = session.job(self.job)
        key = handle.get_id()
        old = session.request(GetDefinition(key))
        changes = _parse_job_keywords(context, self.fields)
        _check_times_remain(old.schedule, changes)
        if "parameters" in self.fields:
            original = self.original_parameters
            if original is None:
                original = format_parameter_lines(old.parameters)
            signature = find_signature(session, old.program.body) if old.program else None
            changes |= diff_parameter_lines(original, self.fields["parameters"], old.parameters, signature)
        if self.preview:
            return _preview_definition(session, *build_edit(session, key, changes))
        with capture_warnings(session) as warnings:
            handle = handle.update(**changes)
        return {"job": self.job, "warnings": list(dict.fromkeys([*handle.changes, *warnings]))}


def _check_times_remain(schedule: Schedule | None, changes: Mapping[str, Any]) -> None:
    """Raise `Error` if `changes` remove the times of `schedule`, and so the other trigger fields that are still set."""
    keywords = {**get_schedule_keywords(schedule), **changes}
    remaining_names = [name for name in TRIGGER_KEYS if keywords.get(name)]
    if remaining_names and not (keywords.get("at") or keywords.get("cron") or keywords.get("every")):
        raise Error(
            f"Enter a time in At, Cron or Every or, to remove the schedule, also empty: {', '.join(remaining_names)}."
        )


def _preview_definition(session: Session, definition: Define, warnings: list[str]) -> Row:
    """Have the host validate `definition` without applying it, and describe its slots."""
    try:
        (result,) = session.request(DefineAll([definition], dry_run=True)).jobs
    except Error as error:
        raise Error(str(error).removeprefix(f"{definition.name}: ")) from error
    repeat_count = definition.repeat_count
    remaining_count = None if repeat_count is None else repeat_count - result.view.job.slots_run
    preview = _describe_slots(session, definition.schedule, definition.options.after, remaining_count)
    if definition.kind == "once" and not definition.schedule:
        preview["description"] = "once"
    return preview | {"warnings": list(dict.fromkeys([*preview["warnings"], *result.notices, *warnings]))}


def _describe_slots(session: Session, schedule: Schedule | None, after: Sequence[str], max_count: int | None) -> Row:
    """Describe `schedule`, or else the upstream jobs `after`, and list at most `max_count` of its next slots."""
    if schedule is None:
        description = f"after {', '.join(after)}" if after else "only when triggered"
        return {"description": description, "slots": [], "warnings": []}
    now = to_instant(session.now())
    holidays = read_holidays(session.home.path, schedule.calendar)
    warnings = schedule.validate(now, holidays)
    count = _MAX_PREVIEW_SLOTS if max_count is None else min(max_count, _MAX_PREVIEW_SLOTS)
    slots = [now]
    while len(slots) <= count and (slot := schedule.find_next_slot(slots[-1], holidays)) is not None:
        slots.append(slot)
    return {
        "description": schedule.describe(),
        "timezone": schedule.zone,
        "slots": [to_datetime(slot, schedule.zone) for slot in slots[1:]],
        "remaining_count": None if max_count is None else max(max_count, 0),
        "warnings": warnings,
    }


def parse_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Parse `fields` like the command-line flags of the same names, and return keyword arguments for the Python API.

    An empty field becomes None. Raise `Error` for an unknown name or an invalid value.
    """
    flags = _get_flags()
    arguments = []
    for name, text in fields.items():
        if name not in flags:
            raise Error(f"There is no job option '{name}'.")
        flag = flags[name]
        lines = [text] if OPTIONS[name].type.syntax == "block" else map(str.strip, text.splitlines())
        for line in filter(str.strip, lines):
            arguments.append(flag.opts[-1] if flag.is_flag else f"{flag.opts[-1]}={line}")
    try:
        parsed = click.Command("", params=list(flags.values())).make_context("", arguments).params
    except click.BadParameter as error:
        raise Error(f"{error.param.name if error.param else 'A field'}: {error.message}") from error
    return {name: parsed[name] for name in fields}


def _parse_job_keywords(context: UiContext, fields: Mapping[str, str]) -> dict[str, Any]:
    """Parse `fields` like `parse_fields`, but omit `parameters`, map `file` to `body`, and make paths absolute."""
    keywords = parse_fields({name: text for name, text in fields.items() if name not in ("file", "parameters")})
    if keywords.get("directory"):
        keywords["directory"] = _resolve_path(context, keywords["directory"])
    if "/" in (keywords.get("python") or ""):
        keywords["python"] = _resolve_path(context, keywords["python"])
    if "file" in fields:
        keywords["body"] = _resolve_path(context, fields["file"].strip()) if fields["file"].strip() else None
    return keywords


def _describe_field(name: str, flag: click.Option, value: object) -> Row:
    # A value that may contain a comma, such as a URL, needs its own line.
    is_multiline = flag.multiple and flag.callback is not split_names
    item_format = flag.metavar if "=" in (flag.metavar or "") else ""
    return {
        "name": name,
        "help": f"{flag.help} {' '.join(filter(None, ['One', item_format]))} on each line."
        if is_multiline
        else flag.help,
        "choices": ["yes"] if flag.is_flag else list(getattr(flag.type, "choices", ())),
        "is_multiline": is_multiline or OPTIONS[name].type.syntax == "block",
        "value": format_option_value(value, "\n" if is_multiline else ","),
    }


@functools.cache
def _get_flags() -> dict[str, click.Option]:
    command = click.Command("")
    for name, option in OPTIONS.items():
        if option.in_form:
            make_flag(name)(command)
    return {flag.name: flag for flag in command.params if isinstance(flag, click.Option)}


def _find_external_kernel(path: Path) -> str:
    """Return the Python kernel named by the notebook at `path`, or "" if it is this interpreter.

    The server's environment seldom has the notebook's libraries.
    """
    from jupyter_client.kernelspec import NoSuchKernel, get_kernel_spec

    try:
        name: str = json.loads(path.read_bytes())["metadata"]["kernelspec"]["name"]
        spec = get_kernel_spec(name)
    except OSError, ValueError, KeyError, TypeError, NoSuchKernel:
        return ""
    is_current_interpreter = spec.argv[:1] in (["python"], ["python3"], [sys.executable])
    return name if spec.language == "python" and not is_current_interpreter else ""


def _get_option_values(job: Job, definition: Define) -> dict[str, Any]:
    body = definition.program.body if definition.program else None
    arguments = format_arguments(definition.arguments) if body and body.takes_argv else None
    paths = {"directory": job.directory, "python": job.interpreter}
    return (
        get_job_keywords(job)
        | paths
        | {"description": job.description, "arguments": arguments, **get_command_keywords(body)}
    )


def _resolve_path(context: UiContext, path: str) -> Path:
    return context.directory / os.path.expanduser(path)  # noqa: PTH111  It does not raise for an unknown user.
