"""Exports jobs to a TOML file."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from jobdsl.api.admin import BaseSession
from jobdsl.api.definition.commands import get_command_keywords
from jobdsl.api.definition.options import get_job_keywords
from jobdsl.api.jobfile.bodies import build_source_file
from jobdsl.api.jobfile.toml_values import encode_parameter, to_toml
from jobdsl.environment import Environment, capture_environment, get_path_additions, resolve_interpreter
from jobdsl.errors import Error
from jobdsl.home import escape_file_name, write_durably
from jobdsl.redaction import MIN_SECRET_LENGTH, Secrets, find_secrets, mask_secrets
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.requests import Define, GetDefinition

_FILE_HEADER = "# Jobs for jobdsl. `jobdsl apply FILE` makes a home match them. Paths are relative to this file.\n"
# Matches a string literal of six or more characters assigned to a name such as api_key, except paths and variables.
_SECRET_ASSIGNMENT = re.compile(
    r"""(?i)(\w*(?:token|secret|passw(?:or)?d|\bpwd|_pwd|credentials?|(?:api|access|private|secret)_?key))\b["']?\s*[:=]\s*"""
    r"""(?:\{\s*"\$text"\s*=\s*)?b?["'](?![/~$.{]|(?-i:[A-Z_]+)["'])[^"'\n]{6,}["']"""
)


@dataclass
class Exported:
    """The result of an export. `left_out` maps each job that could not be exported to the reason."""

    path: Path
    jobs: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def export_jobs(session: BaseSession, path: Path, names: Iterable[str] = ()) -> Exported:
    """Export the caller's jobs, or those in `names`, to `path`. Warn about each job that cannot be exported."""
    path = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100  Symlinks must not be resolved.
    _check_replaceable(path)
    exported = Exported(path)
    sections = []
    files: dict[Path, str] = {}
    # A short password is too likely to be an ordinary word of a job's code.
    variables = {**os.environ, **session.home.read_secrets()}
    secrets = tuple((name, secret) for name, secret in find_secrets(variables) if len(secret) >= MIN_SECRET_LENGTH)
    jobs, code_files = _select_jobs(session, [names] if isinstance(names, str) else list(names))
    for job in jobs:
        try:
            entry = _JobEntry(session, path, job)
            section = _format_job_section(job.name, entry.table)
            _check_entry(entry, section, secrets, code_files)
        except Error as error:
            exported.left_out[job.name] = reason = str(error).rstrip(".")
            session.emit_warnings(f"'{job.name}' is not exported: {reason}.")
            continue
        session.emit_warnings(*_get_export_warnings(job))
        exported.jobs.append(job.name)
        sections.append(section)
        files |= entry.files
    omitted = [f"# Not exported: {name!r}\n" for name in exported.left_out]
    try:
        for file, text in (*files.items(), (path, "\n".join(["".join([_FILE_HEADER, *omitted]), *sections]))):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_durably(file, text.encode())
    except OSError as error:
        raise Error(f"Cannot write {error.filename or path}: {error.strerror}.") from error
    exported.files = list(files)
    return exported


class _JobEntry:
    """One job's TOML table, and the source files that it references."""

    def __init__(self, session: BaseSession, path: Path, job: Job) -> None:
        self._session = session
        self._path = path
        self._job = job
        self.files: dict[Path, str] = {}
        if job.kind == "once":
            raise Error("it runs only once")
        self._definition = definition = session.request(GetDefinition(job.key))
        if (program := definition.program) is None:
            raise Error("its stored body cannot be read")
        self._root = self._find_project_root(program.environment.directory)
        self.table = self._export_body(program.body, "")
        if job.kind != program.body.default_job_kind:
            self.table["kind"] = job.kind
        if job.description != program.body.title:
            self.table["description"] = job.description
        self.table |= self._export_settings(definition)
        if not job.built_in:
            self.table |= self._export_environment(program.environment, program.body)
        for role, body in (("on_complete", program.on_complete), ("check", program.check)):
            self.table |= {role: self._export_body(body, f".{role}")} if body else {}
        if arguments := definition.arguments:
            self.table["arguments"] = [
                to_toml(session, value, f"argument {number}") for number, value in enumerate(arguments, 1)
            ]
        if parameters := definition.parameters:
            self.table["parameters"] = {
                name: encode_parameter(session, name, value) for name, value in parameters.items()
            }

    def _export_body(self, body: Body, name_suffix: str) -> dict[str, Any]:
        if body.path:
            return {"file": self._make_relative(str(body.path))}
        if command_keywords := get_command_keywords(body):
            _check_command(body)
            return dict(command_keywords)
        if body.is_service:
            return {"service": body.code.decode()}
        source = build_source_file(self._session, body, self._definition.parameters)
        file = (
            self._path.with_name(f"{self._path.stem}-bodies")
            / f"{escape_file_name(self._job.name)}{name_suffix}{source.suffix}"
        )
        self.files[file] = source.text
        return {source.kind: str(file.relative_to(self._path.parent))}

    def _export_settings(self, definition: Define) -> dict[str, Any]:
        settings = get_job_keywords(definition)
        if "wait_for" in settings:
            settings["wait_for"] = self._make_relative(settings["wait_for"])
        for bound in ("start", "end") if definition.schedule else ():
            if time := getattr(definition.schedule, f"{bound}_time"):
                settings[bound] = datetime.combine(getattr(definition.schedule, bound), time)
        # Built-in jobs are paused in a new home, so their flag is always exported.
        return settings | ({"paused": definition.paused} if definition.paused or self._job.built_in else {})

    def _export_environment(self, environment: Environment, body: Body) -> dict[str, Any]:
        table: dict[str, Any] = {}
        if (directory := self._make_relative(environment.directory)) != ".":
            table["directory"] = directory
        bin_directory = Path(resolve_interpreter(environment)).parent
        if bin_directory != Path(capture_environment("/").python).parent:
            table["python"] = self._make_relative(resolve_interpreter(environment))
        # Python, IPython and an editable install of jobdsl add these entries automatically.
        automatic = {str(bin_directory), str(Path(__file__).parents[3]), environment.directory}
        added = (entry for entries in get_path_additions(environment) for entry in entries if entry not in automatic)
        path = [self._make_relative(entry) for entry in added if Path(entry).exists() and "/.ipython" not in entry]
        return table | (
            {"path": list(dict.fromkeys(path))} if path and body.may_run_python and not body.runs_in_shell else {}
        )

    def _find_project_root(self, directory: str) -> Path:
        """Return the root for relative paths: the nearest common ancestor of the TOML file and `directory`."""
        common = Path(os.path.commonpath([self._path.parent, directory]))
        return self._path.parent if len(common.parts) <= 2 else common

    def _make_relative(self, path: str) -> str:
        return os.path.relpath(path, self._path.parent) if Path(path).is_relative_to(self._root) else path


def _select_jobs(session: BaseSession, names: list[str]) -> tuple[list[Job], set[str]]:
    """Return the jobs in `names` (by default, the user's exportable ones), and the code file paths of all jobs."""
    all_jobs, user = [view.job for view in session.jobs()], session.whoami()
    if names:
        return list(
            {job.key: job for job in (session.job(name).view.job for name in names)}.values()
        ), _collect_code_files(all_jobs)
    exportable_jobs = [
        job for job in all_jobs if not job.is_dormant and (job.kind != "once" or job.once_at is not None)
    ]
    if other_owners := sorted({job.owner for job in exportable_jobs} - {user}):
        session.emit_warnings(f"The jobs of {', '.join(other_owners)} are not exported, since they would become yours.")
    return sorted((job for job in exportable_jobs if job.owner == user), key=lambda job: job.name), _collect_code_files(
        all_jobs
    )


def _collect_code_files(jobs: list[Job]) -> set[str]:
    return {file for job in jobs for file in (job.file, *job.module_files)}


def _check_replaceable(path: Path) -> None:
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig")).keys()
        is_job_file = keys <= {"jobs", "defaults"} and path.suffix == ".toml"
    except FileNotFoundError:
        return
    except OSError, ValueError:
        is_job_file = False
    if not is_job_file:
        raise Error(f"{path} exists and is not a .toml file of jobs, so it is not overwritten.")


def _check_command(body: Body) -> None:
    if body.source.encode() != body.code:
        raise Error("its command contains a literal password or secret. Read that from a variable instead")


def _check_entry(entry: _JobEntry, section: str, secrets: Secrets, code_files: set[str]) -> None:
    for file in entry.files:
        if str(file) in code_files:
            raise Error(f"its source would replace {file}, which a job runs")
    for text in (section, *entry.files.values()):
        if match := _SECRET_ASSIGNMENT.search(text):
            raise Error(f"it contains a literal {match[1]}, which may be a secret. Read that from a variable instead")
        if mask_secrets(text, secrets) != text:
            raise Error("it contains a literal password or secret. Read that from a variable instead")


def _get_export_warnings(job: Job) -> list[str]:
    warnings = [f"The payload of '{job.name}' is state, and is not exported."] if job.payload else []
    if any("://***" in destination for destination in job.options.alert):
        warnings.append(
            f"The alert URL of '{job.name}' is a secret, and only its label is exported. For another home, "
            'write "$NAME" in its place and put the URL in that home\'s env file.'
        )
    return warnings


def _format_job_section(name: str, table: dict[str, Any]) -> str:
    """Format `table` as one TOML section with a line per key.

    `tomli_w` would put nested tables in separate sections.
    """
    parameters = table.get("parameters", {})
    lines = [
        f"[jobs.{_format_key(name)}]",
        *(f"{key} = {_format_inline_value(table[key])}" for key in table if key != "parameters"),
    ]
    lines += [f"parameters.{_format_key(key)} = {_format_inline_value(value)}" for key, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _format_key(name: str) -> str:
    return name if re.fullmatch("[A-Za-z0-9_-]+", name) else _format_inline_value(name)


def _format_inline_value(value: Any) -> str:
    import tomli_w

    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_format_key(key)} = {_format_inline_value(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_inline_value, value))}]"
    return str(tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip("\n"))
