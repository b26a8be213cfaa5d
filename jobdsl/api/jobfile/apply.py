"""Synchronizes a home's jobs with a TOML file."""

import contextlib
import os
import sys
import tomllib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace as with_fields

from jobdsl.api.admin import BaseSession
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.commands import pop_command_keywords
from jobdsl.api.definition.options import select_body
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.handles import pack_payload
from jobdsl.api.job_spec import JobSpec
from jobdsl.api.jobfile.bodies import build_source_file, prepare_source_body, read_source_file
from jobdsl.api.jobfile.defaults import merge_defaults
from jobdsl.api.jobfile.toml_values import decode_parameter, encode_parameter, from_toml, to_toml
from jobdsl.errors import Error, suggest_name
from jobdsl.pickling.sources import is_user_file
from jobdsl.scheduling.builtin_jobs import BUILT_IN_SERVICES
from jobdsl.scheduling.job_diff import Fingerprints
from jobdsl.scheduling.option_table import OPTIONS, TRIGGER_KEYS, parse_option
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Job, Options, Parameter
from jobdsl.scheduling.requests import Define, DefineAll, GetDefinition
from jobdsl.triggers import Schedule, parse_schedule

_BODY_KEYS = ("file", "function", "cell", "service")


class JobChange(NamedTuple):
    """The change that `apply` made, or would make, to one job. `details` lists the differences of an updated job."""

    name: str
    change: Literal["new", "updated", "unchanged", "deleted"]
    details: list[str]


class _Fields(msgspec.Struct):
    """The keys of a job's table that are not passed on unchanged as options."""

    kind: Literal["schedule", "service"] | None = None
    description: str | None = None
    directory: str = "."
    python: str | None = None
    path: list[str] = []
    on_complete: dict[str, str] | None = None
    check: str | dict[str, str] | None = None
    wait_for: str | None = None
    arguments: list[Any] = []
    parameters: dict[str, Any] = {}
    payload: dict[str, Any] | None = None
    paused: bool | None = None
    repeat_count: int | None = None


_VALID_KEYS = (*_BODY_KEYS, *_Fields.__struct_fields__, *(name for name, option in OPTIONS.items() if option.in_toml))


def apply_jobs(
    session: BaseSession, path: Path, *, dry_run: bool = False, prune: bool = False, replace: bool = False
) -> list[JobChange]:
    """Validate every job in the file `path`, then apply them all in one commit. See `Session.apply`."""
    path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100  Symlinks must not be resolved.
    tables = _read_job_tables(path)
    source = str(path.resolve())
    existing_jobs = {view.job.name: view.job for view in session.jobs() if view.job.kind != "once"}
    definitions, warnings, error_messages = [], [], []
    for name, table in tables.items():
        try:
            job = existing_jobs.get(name)
            definition, job_warnings = _JobTableParser(session, path.parent, name, table, job).parse_definition()
        except Error as error:
            error_messages.append(f"{name}: {error}")
            continue
        is_managed_by_file = job is not None and (job.source == source or job.built_in)
        definitions.append(with_fields(definition, if_taken="force" if replace or is_managed_by_file else "replace"))
        warnings += [f"{name}: {warning}" for warning in job_warnings]
    if error_messages:
        raise Error("\n".join([f"{path.name} has errors, so nothing was changed.", *error_messages]))
    response = session.request(DefineAll(definitions, source, prune, dry_run))
    session.emit_warnings(
        *(f"{result.view.job.name}: {warning}" for result in response.jobs for warning in result.notices), *warnings
    )
    if not dry_run and any(result.view.next_slots for result in response.jobs):
        session.emit_persistence_warning()
    changes = [JobChange(result.view.job.name, result.change, result.changes) for result in response.jobs]
    return changes + [JobChange(name, "deleted", []) for name in response.pruned]


def _read_job_tables(path: Path) -> dict[str, dict[str, Any]]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"{path.name} is not valid TOML: {error}.") from error
    jobs = content.pop("jobs", {})
    defaults = content.pop("defaults") if isinstance(content.get("defaults"), dict) else {}
    if content or not isinstance(jobs, dict) or not all(isinstance(table, dict) for table in jobs.values()):
        detail = f", and '{next(iter(content))}' is not one" if content else ""
        raise Error(f"{path.name} may hold only tables such as [jobs.NAME] and [defaults]{detail}.")
    try:
        _check_keys(defaults)
        if body_key := next((key for key in (*_BODY_KEYS, "command") if key in defaults), None):
            raise Error(f"'{body_key}' is a job's body, which cannot have a default.")
    except Error as error:
        raise Error(f"{path.name}, [defaults]: {error}") from error
    return {name: merge_defaults(defaults, table) for name, table in jobs.items()}


def _check_keys(table: dict[str, Any]) -> None:
    for key in table:
        if key not in _VALID_KEYS:
            hint = " Put variables in the home's env file." if key == "env" else suggest_name(key, _VALID_KEYS)
            raise Error(f"There is no key '{key}'.{hint}")


class _JobTableParser:
    """A parser from one job's TOML table to its definition. `job` is the existing job with that name, if any.

    A part of `job` whose export equals the file's content keeps its stored form, so it is reported as unchanged.
    """

    def __init__(
        self, session: BaseSession, base_directory: Path, name: str, table: dict[str, Any], job: Job | None
    ) -> None:
        self._session = session
        self._base_directory = base_directory
        self._name = name
        self._table = table
        _check_keys(table)
        try:
            self._fields = msgspec.convert(table, _Fields)
        except msgspec.ValidationError as error:
            message, _, location = str(error).partition(" - at `$.")
            raise Error(f"{location.rstrip('`')}: {message}.") from None
        self._existing_definition = session.request(GetDefinition(job.key)) if job else None
        self._retained_fingerprints: dict[str, str] = {}

    def parse_definition(self) -> tuple[Define, list[str]]:
        """Return the job's definition and the warnings about it."""
        fields = self._fields
        table = self._table
        is_built_in = str(table.get("service")).encode() in BUILT_IN_SERVICES
        directory = self._session.home.path if is_built_in else self._resolve_path(fields.directory)
        if not directory.is_dir():
            raise Error(f"directory must be an existing directory, not {directory}.")
        python = str(self._resolve_path(fields.python)) if fields.python and "/" in fields.python else fields.python
        options = {key: table[key] for key in Options.__struct_fields__ if key in table}
        if fields.wait_for:
            options["wait_for"] = self._resolve_path(fields.wait_for)
        with _enter_job_directory(directory, [str(self._resolve_path(entry)) for entry in fields.path]):
            body_keys = {key: table[key] for key in _BODY_KEYS if key in table}
            command_keywords = pop_command_keywords(dict(table))
            code = None if command_keywords and not body_keys else self._prepare_body("body", body_keys)
            body = select_body(code, command_keywords)
            if isinstance(fields.check, dict):
                options["check"] = self._prepare_body("check", fields.check)
            callback = None if fields.on_complete is None else self._prepare_body("on_complete", fields.on_complete)
            spec = JobSpec.from_body(
                self._session, body, description=fields.description, on_complete=callback, python=python, **options
            )
            definition = spec.build_definition(
                self._name,
                fields.kind or body.body.default_job_kind,
                self._parse_schedule(spec.options.timezone),
                arguments=self._parse_arguments(),
                parameters={
                    name: self._parse_parameter(name, toml_value) for name, toml_value in fields.parameters.items()
                },
                payload=None if fields.payload is None else pack_payload(fields.payload),
                paused=fields.paused,
                repeat_count=parse_option("repeat_count", fields.repeat_count, "repeat_count"),
            )
            definition.fingerprint = str(
                Fingerprints.parse(definition.fingerprint)._replace(**self._retained_fingerprints)
            )
            return definition, spec.validate_definition(definition)

    def _resolve_path(self, text: str) -> Path:
        return Path(os.path.normpath(self._base_directory / Path(text).expanduser()))

    def _prepare_body(self, role: str, keys: dict[str, Any]) -> PreparedBody:
        if (
            len(keys) != 1
            or not keys.keys() <= set(_BODY_KEYS)
            or not isinstance(text := next(iter(keys.values())), str)
        ):
            subject, valid_keys = ("A job", (*_BODY_KEYS, "command")) if role == "body" else (role, _BODY_KEYS)
            raise Error(f"{subject} needs exactly one of {', '.join(valid_keys)}, as text.")
        if "service" in keys:
            return PreparedBody(Body("service", text.encode(), text))
        if "file" in keys:
            return prepare_body(self._resolve_path(text))
        source = read_source_file("cell" if "cell" in keys else "function", self._resolve_path(text))
        names = self._fields.parameters
        old = self._existing_definition
        stored = getattr(old and old.program, role, None)
        # In another directory, the same source may import different modules.
        is_same_directory = old and old.program and Path(old.program.environment.directory).resolve() == Path.cwd()
        if old and stored and is_same_directory and stored.has_stored_code:
            with contextlib.suppress(Error):
                if build_source_file(self._session, stored, names) == source:
                    self._retained_fingerprints[role] = getattr(Fingerprints.parse(old.fingerprint), role)
                    return PreparedBody(stored, module_files=old.module_files)
        return prepare_source_body(self._session, source, self._resolve_path(text), self._name, names)

    def _parse_schedule(self, zone: str) -> Schedule | None:
        if not (schedule_keywords := {key: self._table[key] for key in TRIGGER_KEYS if key in self._table}):
            return None
        times = {
            f"{key}_time": bound.time()
            for key in ("start", "end")
            if isinstance(bound := schedule_keywords.get(key), datetime)
        }
        return with_fields(parse_schedule(zone=zone, **schedule_keywords), **times)

    def _parse_arguments(self) -> tuple[bytes, ...]:
        with contextlib.suppress(Error):
            if self._existing_definition and _is_identical(
                [to_toml(self._session, argument, "") for argument in self._existing_definition.arguments],
                self._fields.arguments,
            ):
                return self._existing_definition.arguments
        return tuple(from_toml(self._session, toml_value) for toml_value in self._fields.arguments)

    def _parse_parameter(self, name: str, toml_value: Any) -> Parameter:
        with contextlib.suppress(Error):
            stored = self._existing_definition.parameters.get(name) if self._existing_definition else None
            if stored and _is_identical(encode_parameter(self._session, name, stored), toml_value):
                return stored
        try:
            return decode_parameter(self._session, name, toml_value)
        except Error as error:
            raise Error(f"The parameter {name}: {error}") from error


def _is_identical(first: Any, second: Any) -> bool:
    """Compare `first` and `second` by `repr`, because `==` treats 1, 1.0 and True as equal."""
    return repr(first) == repr(second)


@contextlib.contextmanager
def _enter_job_directory(directory: Path, additions: list[str]) -> Iterator[None]:
    """Change to `directory`, and put it and `additions` first in `sys.path`.

    On exit, unload the user modules imported from there, because the next job may have modules with the same names.
    """
    original_path = list(sys.path)
    initial_modules = set(sys.modules)
    # The first entry is the directory of this program, which is unrelated to the job.
    inherited = [
        entry
        for entry in original_path[0 if sys.flags.safe_path or original_path[0].endswith(".zip") else 1 :]
        if entry
    ]
    with contextlib.chdir(directory):
        sys.path[:] = dict.fromkeys([str(directory), *additions, *inherited])
        try:
            yield
        finally:
            sys.path[:] = original_path
            for name in sys.modules.keys() - initial_modules:
                file = vars(sys.modules[name]).get("__file__") or ""
                if file.startswith((str(directory), *additions)) and is_user_file(file):
                    del sys.modules[name]
