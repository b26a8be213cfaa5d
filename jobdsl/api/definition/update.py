"""Applies a partial update to a job's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jobdsl.api.connection import Connection
from jobdsl.api.definition import options, validation
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.commands import COMMAND_KEYS, get_command_keywords, pop_command_keywords
from jobdsl.api.definition.interpreters import check_interpreter
from jobdsl.api.definition.options import get_schedule_keywords, parse_option_fields, to_snake_case
from jobdsl.api.definition.parameter_checks import attach_signature, check_parameters, find_signature
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.definition.required_modules import find_module_files
from jobdsl.api.parameters import pack_parameters
from jobdsl.environment import relocate_environment
from jobdsl.errors import Error
from jobdsl.scheduling.job_diff import Fingerprints
from jobdsl.scheduling.option_table import TRIGGER_KEYS, parse_option
from jobdsl.scheduling.option_types import normalize_names
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import Options, Parameter
from jobdsl.scheduling.requests import Define, Defined, GetDefinition
from jobdsl.serialization import pack
from jobdsl.triggers import Cron, Schedule, Times, parse_schedule


def edit_job(connection: Connection, key: str, keywords: Mapping[str, Any]) -> Defined:
    """Apply `keywords`, those of `JobHandle.update`, to the job `key` and return the host's response."""
    definition, warnings = build_edit(connection, key, keywords)
    options.save_variables(connection, keywords.get("env"))
    response = connection.request(definition)
    return replace(response, notices=response.notices + warnings)


def build_edit(connection: Connection, key: str, keywords: Mapping[str, Any]) -> tuple[Define, list[str]]:
    """Validate `keywords`, and return the request that applies them to the job `key`, with any warnings."""
    changes = {
        to_snake_case(name): None if isinstance(value, str) and not value else value for name, value in keywords.items()
    }
    job = replace(connection.request(GetDefinition(key)), edits=key)
    if required_names := [
        name for name in ("body", "command", "directory", "python") if changes.get(name, True) is None
    ]:
        raise Error(f"{required_names[0]} has no default, so it cannot be unset.")
    changes.pop("env", None)
    schedule_changes = {name: changes.pop(name) for name in TRIGGER_KEYS if name in changes}
    # None preserves the value that the host has when it handles the request.
    job.paused = changes.pop("paused", None)
    job.at = None
    directory = options.resolve_directory(changes.pop("directory", None))
    _update_environment(job, directory, options.resolve_interpreter(changes.pop("python", None)))
    options.resolve_wait_for(changes, directory)
    new_parameters = _update_arguments(job, changes)
    prepared_bodies = _update_functions(connection, job, changes)
    if "description" in changes:
        job.description = changes.pop("description") or (job.program.body.title if job.program else "")
    job.repeat_count = parse_option("repeat_count", changes.pop("repeat_count", job.repeat_count), "repeat_count")

    defaults = Options() if changes.get("timezone", True) else Options(connection.get_default_zone())
    fields = {
        name: getattr(defaults, name) if value is None else value
        for name, value in parse_option_fields(changes).items()
    }
    if job.options.system and not fields.get("system", True):
        fields.setdefault("priority", defaults.priority)
    job.options = replace(job.options, **fields)
    if job.kind == "once" and schedule_changes.keys() == {"at"}:
        job.at = connection.parse_instant(schedule_changes["at"], "at")
    else:
        job.schedule = _update_schedule(job.schedule, schedule_changes, job.options.timezone)

    warnings = (
        validation.validate_definition(connection, list(prepared_bodies.values()), job)
        if "body" in prepared_bodies
        else []
    )
    if job.program and new_parameters:
        check_parameters(find_signature(connection, job.program.body), new_parameters, job.program.body.title)
    if job.program and ("body" in prepared_bodies or "kernel" in fields):
        validation.check_kernel(job.program.body, job.options.kernel)
    if job.program:
        validation.check_process_inputs(job.program.body, job.arguments, job.parameters)
    if "resources" in fields:
        validation.check_resources(connection, job.options)
    if fields.keys() & {"email", "alert"}:
        warnings += options.get_mail_warnings(connection, job.options)
    return job, warnings


def _update_environment(job: Define, directory: str | None, python: str | None) -> None:
    """Set the `directory` and `python` of `job`. Paths under the old directory are rebased if it was moved."""
    if not (directory or python):
        return
    program = _get_program(job)
    old_directory = program.environment.directory
    job.program = replace(
        program, environment=relocate_environment(program.environment, directory=directory, python=python)
    )
    if python:
        check_interpreter(job.program.environment)
    if not directory:
        return

    def rebase_path(path: str) -> str:
        if not Path(path).is_relative_to(old_directory):
            return path
        return str(directory / Path(path).relative_to(old_directory))

    job.module_files = tuple(map(rebase_path, job.module_files))
    if job.options.wait_for and not Path(old_directory).exists():
        job.options = replace(job.options, wait_for=rebase_path(job.options.wait_for))
    if (file := job.program.body.path) and not file.exists() and (moved := Path(rebase_path(str(file)))).is_file():
        _set_function(job, "body", prepare_body(moved))


def _update_arguments(job: Define, changes: dict[str, Any]) -> dict[str, Parameter]:
    """Apply the arguments and parameters in `changes` to `job`, and return the parameters that were set."""
    if "args" in changes:
        job.arguments = tuple(map(pack, changes.pop("args") or ()))
    if "arguments" in changes:
        job.arguments = options.pack_arguments(changes.pop("arguments"))
    parameters = changes.pop("parameters", {})
    new_parameters = pack_parameters(parameters or {})
    job.parameters = {} if parameters is None else job.parameters | new_parameters
    for name in normalize_names(changes.pop("drop_parameters", None) or ()):
        if job.parameters.pop(name, None) is None:
            raise Error(f"'{job.name}' has no parameter '{name}'.")
    return new_parameters


def _update_functions(connection: Connection, job: Define, changes: dict[str, Any]) -> dict[str, PreparedBody]:
    """Replace the body, callback and check in `changes`. Return the new ones by role, the body first."""
    functions: dict[str, PreparedBody | None] = {}
    if changes.keys() & {"body", *COMMAND_KEYS}:
        if "body" not in changes:
            changes |= {**get_command_keywords(_get_program(job).body), **changes}
        command_keywords = pop_command_keywords(changes)
        if command_keywords or "body" in changes:
            functions["body"] = options.select_body(changes.pop("body", None), command_keywords)
    if "on_complete" in changes:
        functions["on_complete"] = None if (callback := changes.pop("on_complete")) is None else prepare_body(callback)
    if "check" in changes:
        changes["check"], functions["check"] = options.parse_check(connection, changes["check"])
    for role, prepared_body in functions.items():
        _set_function(job, role, prepared_body)
        if prepared_body and job.program:
            modules = find_module_files(connection, prepared_body, job.program.environment.directory)
            job.module_files = tuple(dict.fromkeys((*(() if role == "body" else job.module_files), *modules)))
    return {role: prepared_body for role, prepared_body in functions.items() if prepared_body}


def _set_function(job: Define, role: str, prepared_body: PreparedBody | None) -> None:
    program = _get_program(job)
    if role == "body" and prepared_body:
        job.problem = ""
        if job.description == program.body.title:
            job.description = prepared_body.body.title
    job.program = replace(program, **{role: prepared_body and attach_signature(prepared_body)})
    fingerprint = prepared_body.compute_fingerprint() if prepared_body else ""
    job.fingerprint = str(Fingerprints.parse(job.fingerprint)._replace(**{role: fingerprint}))


def _get_program(job: Define) -> Program:
    if job.program is None:
        raise Error(f"The stored body of '{job.name}' cannot be read. Schedule it again.")
    return job.program


def _update_schedule(old: Schedule | None, changes: dict[str, Any], zone: str) -> Schedule | None:
    if not changes:
        return old and replace(old, zone=zone)
    keywords: dict[str, Any] = get_schedule_keywords(old)
    is_trading_day_rule = "trading-day" in str(changes.get("on", keywords.get("on")))
    if changes.get("at") or changes.get("cron") or not changes.get("every", True):
        keywords |= {"every": None, "between": None}
    if changes.get("every"):
        if keywords.get("cron") and changes.get("cron", True) and "on" not in changes:
            _check_cron_is_daily(keywords["cron"])
        keywords |= {"at": None, "cron": None}
    elif changes.get("cron"):
        keywords |= {"at": None, "on": keywords.get("on") if is_trading_day_rule else None}
    elif keywords.get("cron") and "cron" not in changes:
        if changes.get("on") and not is_trading_day_rule:
            if not changes.get("at"):
                raise Error("The job has a cron expression. Pass `at` together with `on`, or a new `cron`.")
            keywords["cron"] = None
        elif changes.get("at"):
            changes = changes | {"at": None, "cron": _replace_cron_times(keywords["cron"], changes["at"], zone)}
    elif keywords.get("on") == "mon-fri" and str(changes.get("at")).lower().startswith(("open", "close")):
        # The calendar determines the days of a market time.
        keywords["on"] = None
    keywords |= changes
    if not (keywords.get("at") or keywords.get("cron") or keywords.get("every") or any(changes.values())):
        return None
    new = parse_schedule(zone=zone, **keywords)
    start_time = old.start_time if old and old.start == new.start else None
    return replace(new, start_time=start_time, end_time=old.end_time if old and old.end == new.end else None)


def _check_cron_is_daily(cron: str) -> None:
    """Raise `Error` if replacing `cron` by an interval would silently drop a restriction on its days."""
    if days := Cron(cron).describe()[1]:
        raise Error(
            f"The job's cron expression runs {days}. Pass `on` together with `every`, such as mon-fri or daily."
        )


def _replace_cron_times(cron: str, at: Any, zone: str) -> str:
    """Return `cron` with its times of day replaced by `at`. Raise `Error` if one expression cannot represent them."""
    times = parse_schedule(at=at, zone=zone).trigger
    fields = cron.split()
    if isinstance(times, Times) and len(fields) >= 5:
        hours = sorted({minute // 60 for minute in times.minutes})
        minutes = sorted({minute % 60 for minute in times.minutes})
        if len(hours) * len(minutes) == len(set(times.minutes)):
            time_fields = [",".join(map(str, part)) for part in (minutes, hours)]
            return " ".join([*time_fields, *fields[2:]] if len(fields) == 5 else ["0", *time_fields, *fields[3:]])
    raise Error(f"`at` cannot be merged into the job's cron expression, {cron}. Pass `on` too, or a new `cron`.")
