"""Creates jobs and runs from a body and options, for scripts, Python, magics and commands."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from jobdsl.api.admin import BaseSession
from jobdsl.api.definition import validation
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.commands import pop_command_keywords
from jobdsl.api.definition.interpreters import check_interpreter
from jobdsl.api.definition.options import (
    get_mail_warnings,
    make_options,
    pack_arguments,
    parse_check,
    resolve_directory,
    resolve_interpreter,
    resolve_wait_for,
    save_variables,
    select_body,
)
from jobdsl.api.definition.parameter_checks import attach_signature, check_body_parameters
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.definition.required_modules import find_module_files
from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.api.type_errors import report_type_errors
from jobdsl.environment import Environment, capture_environment, relocate_environment
from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.job_diff import Fingerprints
from jobdsl.scheduling.option_table import TRIGGER_KEYS, parse_option
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import Options, Parameter
from jobdsl.triggers import Schedule, parse_date, parse_schedule

JobKind = Literal["schedule", "service", "once"]


@dataclass
class JobSpec:
    """A body with its options and environment, ready to be submitted or defined as a job."""

    session: BaseSession
    prepared_body: PreparedBody
    callback: PreparedBody | None
    check: PreparedBody | None
    options: Options
    description: str
    environment: Environment
    # The serialized option `arguments`, which follow any positional arguments.
    arguments: tuple[bytes, ...] = ()

    @classmethod
    @report_type_errors
    def from_body(
        cls,
        session: BaseSession,
        body: Any,
        *,
        description: str | None = None,
        on_complete: Any = None,
        check: Any = None,
        env: str | Iterable[str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        python: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> JobSpec:
        """Validate `body` and the options, which are those of `JobOptions`, and return the spec."""
        prepared_body = select_body(body, pop_command_keywords(keywords))
        arguments = pack_arguments(keywords.pop("arguments", None))
        on_complete = keywords.pop("onComplete", on_complete)
        if keywords.pop("calendar", None):
            raise Error("calendar filters slots by trading day, so it needs a schedule.")
        callback = None if on_complete is None else prepare_body(on_complete)
        environment = capture_environment()
        check_function = None
        if directory or python:
            directory = resolve_directory(directory)
            python = resolve_interpreter(python)
            environment = relocate_environment(environment, directory=directory, python=python)
            check_interpreter(environment)
            resolve_wait_for(keywords, directory)
        if check is not None:
            keywords["check"], check_function = parse_check(session, check)
        options = make_options(keywords, session.get_default_zone)
        validation.check_kernel(prepared_body.body, options.kernel)
        validation.check_resources(session, options)
        save_variables(session, env)
        return cls(
            session,
            prepared_body,
            callback,
            check_function,
            options,
            description or prepared_body.body.title,
            environment,
            arguments,
        )

    @property
    def prepared_bodies(self) -> list[PreparedBody]:
        """The prepared body, followed by the callback and the check if they are set."""
        return [self.prepared_body, *filter(None, [self.callback, self.check])]

    def submit(
        self,
        name: str,
        calls: list[tuple[bytes, ...]],
        parameters: Mapping[str, Parameter] | None = None,
        *,
        has_dated_ids: bool = False,
        run_date: date | str | None = None,
    ) -> list[RunHandle]:
        """Submit one run for each tuple of serialized arguments in `calls`, and return the handles.

        Without `has_dated_ids`, the runs get DolphinDB's IDs. `run_date` defaults to today, or to the calling run's.
        """
        check_body_parameters(self.session, self.prepared_body, parameters or {})
        if self.arguments:
            calls = [(*call, *self.arguments) for call in calls]
        if calls:
            validation.check_process_inputs(self.prepared_body.body, calls[0], parameters or {})
        request = requests.Submit(
            name,
            self.description,
            self._build_program(self.prepared_body.body),
            self.options,
            calls,
            dict(parameters or {}),
            has_dated_ids,
            None if run_date is None else parse_date(run_date, "date"),
        )
        run_ids = self.session.request(request)
        return self.session.submissions.create_handles(self.session, run_ids)

    def build_definition(
        self, name: str, kind: JobKind, schedule: Schedule | None = None, **fields: Any
    ) -> requests.Define:
        """Return the `Define` request, with the extra `fields`, without validating or sending it."""
        fingerprints = Fingerprints(
            *(
                prepared.compute_fingerprint() if prepared else ""
                for prepared in (self.prepared_body, self.callback, self.check)
            )
        )
        files_per_body = (
            find_module_files(self.session, prepared_body, self.environment.directory)
            for prepared_body in self.prepared_bodies
        )
        modules = tuple(dict.fromkeys(path for paths in files_per_body for path in paths))
        fields |= {"schedule": schedule, "module_files": modules}
        fields["arguments"] = (*fields.get("arguments", ()), *self.arguments)
        return requests.Define(
            name,
            kind,
            self.description,
            self._build_program(attach_signature(self.prepared_body)),
            self.options,
            str(fingerprints),
            **fields,
        )

    def validate_definition(self, request: requests.Define) -> list[str]:
        """Return warnings about probable errors in `request`. Raise `Error` for a definite one."""
        return validation.validate_definition(self.session, self.prepared_bodies, request) + get_mail_warnings(
            self.session, self.options
        )

    def define_job(self, name: str, kind: JobKind, schedule: Schedule | None = None, **fields: Any) -> JobHandle:
        """Create the job `name`, emit any warnings, and return its handle."""
        request = self.build_definition(name, kind, schedule, **fields)
        warnings = self.validate_definition(request)
        response = self.session.request(request)
        self.session.emit_warnings(*response.notices, *warnings)
        if response.view.next_slots:
            self.session.emit_persistence_warning()
        return JobHandle(self.session, response.view, response.change, response.changes)

    def _build_program(self, body: Body) -> Program:
        callback, check = (
            prepared_body.body if prepared_body else None for prepared_body in (self.callback, self.check)
        )
        return Program(body, self.environment, callback, check)


def parse_schedule_options(
    session: BaseSession, body: Any, options: Mapping[str, Any]
) -> tuple[JobSpec, dict[str, Any]]:
    """Validate `body` and `options`, those of `ScheduleOptions`. Return the spec, and the fields for `define_job`."""
    keywords = dict(options)
    trigger = {key: value for key in TRIGGER_KEYS if (value := keywords.pop(key, None)) is not None}
    paused = keywords.pop("paused", None)
    repeat_count = parse_option("repeat_count", keywords.pop("repeat_count", None), "repeat_count")
    spec = JobSpec.from_body(session, body, **keywords)
    schedule = parse_schedule(zone=spec.options.timezone, **trigger) if trigger else None
    return spec, {"schedule": schedule, "paused": paused, "repeat_count": repeat_count}
