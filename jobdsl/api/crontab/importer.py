"""Defines a job for each entry of a crontab, with the environment that cron gave it."""

import getpass
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jobdsl.api.admin import BaseSession
from jobdsl.api.crontab.names import derive_name, make_unique_name
from jobdsl.api.crontab.parser import Entry, RejectedLine, parse_crontab
from jobdsl.api.definition.options import get_mail_warnings
from jobdsl.api.job_spec import JobSpec
from jobdsl.api.parameters import pack_parameters
from jobdsl.environment import Environment
from jobdsl.errors import Error
from jobdsl.redaction import find_secrets
from jobdsl.scheduling.option_table import parse_option
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.requests import Define, DefineAll, Defined, GetDefinition
from jobdsl.triggers import Cron, Schedule, to_instant

_SOURCE_PREFIX = "crontab:"
_CRON_PATH = "/usr/bin:/bin"
# MAILTO and CRON_TZ become options, and cron does not let a crontab set LOGNAME.
_NON_PARAMETER_NAMES = ("MAILTO", "CRON_TZ", "LOGNAME")


class ImportedLine(NamedTuple):
    """The host's `result` for the job of one line."""

    line_number: int
    result: Defined


class CrontabImport(NamedTuple):
    """The lines that were imported, or would be in a dry run, and those that cannot be."""

    imported: list[ImportedLine]
    rejected: list[RejectedLine]


def import_crontab(session: BaseSession, content: bytes, path: Path | None, dry_run: bool) -> CrontabImport:
    """Create or update a job for each valid entry of `content`, in one commit. `path` is None for standard input."""
    entries, rejected = parse_crontab(content)
    converter = _EntryConverter(session, session.home.read_secrets())
    definitions: dict[int, Define] = {}
    for entry in entries:
        try:
            definitions[entry.line_number] = converter.build_definition(entry)
        except Error as error:
            rejected.append(RejectedLine(entry.line_number, str(error)))
    source = _SOURCE_PREFIX + (str(path.resolve()) if path else "")
    unmatched_names = _assign_names(session, list(definitions.values()), source)
    request = DefineAll(list(definitions.values()), source, dry_run=True)
    results = session.request(request).jobs
    if not dry_run:
        # The variables come first, because a slot may follow the commit immediately.
        for name, value in converter.new_secrets.items():
            session.home.write_secret(name, value)
        results = session.request(replace(request, dry_run=False)).jobs
    warnings = converter.warnings + [f"{job.view.job.name}: {text}" for job in results for text in job.notices]
    if converter.new_secrets:
        warnings.append(
            f"These variables look like secrets, so they go into {session.home.env_file}, which every job reads: "
            f"{', '.join(converter.new_secrets)}."
        )
    if unmatched_names:
        warnings.append(f"These jobs of an earlier import have no line, and are kept: {', '.join(unmatched_names)}.")
    session.emit_warnings(*dict.fromkeys(warnings))
    if results and not dry_run:
        session.emit_persistence_warning()
    return CrontabImport(list(map(ImportedLine, definitions, results, strict=True)), sorted(rejected))


@dataclass
class _EntryConverter:
    """Converts entries to definitions, and collects the warnings and the secrets that the env file lacks."""

    session: BaseSession
    saved_secrets: dict[str, str]
    new_secrets: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def build_definition(self, entry: Entry) -> Define:
        """Return the definition of `entry`. Raise `Error` if it cannot be a job."""
        if entry.cron.lower() == "@reboot":
            raise Error("@reboot has no equivalent, since a job runs at times and not at boot.")
        if (user := entry.command.partition(" ")[0].partition("\t")[0]) in ("root", getpass.getuser()):
            raise Error(f"It has the user field of a system crontab. Remove '{user}', and import it as that user.")
        variables = entry.variables
        spec = JobSpec.from_body(
            self.session,
            None,
            command=entry.command,
            shell=variables.get("SHELL") or None,
            stdin=entry.stdin,
            directory=variables.get("HOME") or Path.home(),
            timezone=variables.get("CRON_TZ") or None,
            alert=self._parse_recipients(variables.get("MAILTO", "")),
            overlap="allow",
            local=True,
        )
        spec.environment = _build_cron_environment(spec.environment)
        schedule = Schedule(Cron(entry.cron), spec.options.timezone)
        schedule.validate(to_instant(self.session.now()))
        parameters = pack_parameters(self._extract_secrets(variables))
        self.warnings += get_mail_warnings(self.session, spec.options)
        name = derive_name(spec.prepared_body.body.source)
        return spec.build_definition(name, "schedule", schedule, parameters=parameters, if_taken="force")

    def _parse_recipients(self, mail_to: str) -> list[str]:
        recipients: list[str] = []
        for recipient in filter(None, map(str.strip, mail_to.split(","))):
            if "@" in recipient:
                recipients += parse_option("email", recipient, "MAILTO")
                self.warnings.append("MAILTO became the option alert: failures are mailed, and output goes to the log.")
            else:
                self.warnings.append(f"MAILTO has {recipient}, which is not an email address, so it gets no alert.")
        return recipients

    def _extract_secrets(self, variables: dict[str, str]) -> dict[str, str]:
        """Add the secrets among `variables` to `new_secrets`, and return the variables that become parameters."""
        secrets = {name: value for name, value in variables.items() if find_secrets({name: value})}
        for name, value in secrets.items():
            if (self.saved_secrets | self.new_secrets).get(name, value) != value:
                raise Error(
                    f"{name} looks like a secret, and the home's env file or an earlier line has another value for it. "
                    "Rename the variable, or edit that file."
                )
        self.new_secrets |= {name: value for name, value in secrets.items() if name not in self.saved_secrets}
        return {name: value for name, value in variables.items() if name not in (*secrets, *_NON_PARAMETER_NAMES)}


def _build_cron_environment(environment: Environment) -> Environment:
    """Return `environment` with cron's defaults, so that an active virtual environment cannot change a command."""
    variables = {name: value for name, value in environment.variables if name not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
    variables["PATH"] = ":".join(filter(None, [_CRON_PATH, variables.get("PATH")]))
    variables |= {"SHELL": "/bin/sh", "HOME": str(Path.home()), "LOGNAME": getpass.getuser()}
    return replace(environment, variables=tuple(sorted(variables.items())))


def _assign_names(session: BaseSession, definitions: list[Define], source: str) -> list[str]:
    """Give each of `definitions` the name of its job from an earlier import, or else an unused name.

    Return the names of the jobs from `source` that no definition matches.
    """
    jobs = [view.job for view in session.jobs()]
    user = session.whoami()
    candidates = [
        (job, session.request(GetDefinition(job.key)))
        for job in jobs
        if job.source.startswith(_SOURCE_PREFIX) and job.owner == user
    ]
    unnamed = list(definitions)
    for is_match in _list_match_rules(source):
        for definition in list(unnamed):
            if match := next((candidate for candidate in candidates if is_match(*candidate, definition)), None):
                candidates.remove(match)
                unnamed = [other for other in unnamed if other is not definition]
                _inherit_settings(definition, match[1])
    used_names = {job.name for job in jobs}
    for definition in unnamed:
        definition.name = make_unique_name(definition.name, used_names)
        used_names.add(definition.name)
    return [job.name for job, _ in candidates if job.source == source]


def _list_match_rules(source: str) -> list[Callable[[Job, Define, Define], bool]]:
    """Return the predicates for whether a job was imported from a line of the crontab `source`, strictest first.

    Each takes the job, its definition `old`, and the line's definition `new`.
    """

    def has_same_command(job: Job, old: Define, new: Define) -> bool:
        return job.source == source and old.fingerprint == new.fingerprint

    def has_same_script_and_times(job: Job, old: Define, new: Define) -> bool:
        # Standard input may be any crontab, so a different command in it is a different job.
        is_same_file = job.source == source != _SOURCE_PREFIX
        old_name = old.program and derive_name(old.program.body.source)
        return is_same_file and old.schedule == new.schedule and old_name == new.name

    return [
        lambda _, old, new: (
            (old.fingerprint, old.schedule, old.parameters) == (new.fingerprint, new.schedule, new.parameters)
        ),
        lambda job, old, new: has_same_command(job, old, new) and old.schedule == new.schedule,
        has_same_command,
        has_same_script_and_times,
    ]


def _inherit_settings(new: Define, old: Define) -> None:
    """Copy to `new` the name of `old`, and the settings that a crontab does not define."""
    new.name = old.name
    new.options = replace(old.options, timezone=new.options.timezone, alert=new.options.alert or old.options.alert)
    if old.program and old.description != old.program.body.title:
        new.description = old.description
