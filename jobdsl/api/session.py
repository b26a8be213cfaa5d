"""`Session`, the facade through which every front end runs scripts and creates jobs."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from jobdsl.api import execution as executions
from jobdsl.api.admin import BaseSession
from jobdsl.api.definition.options import JobBody
from jobdsl.api.handles import JobHandle, RunHandle, pack_payload
from jobdsl.api.job_spec import JobSpec, parse_schedule_options
from jobdsl.api.map_items import pack_map_items
from jobdsl.api.parameters import pack_parameters
from jobdsl.api.signatures import expand_keyword_signatures
from jobdsl.api.type_errors import report_method_type_errors, report_type_errors
from jobdsl.environment import HOME_VARIABLE, RUN_VARIABLE
from jobdsl.errors import Error, suggest_name
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.lazy import import_lazily
from jobdsl.scheduling.clock import Clock
from jobdsl.scheduling.option_table import JobOptions, ScheduleOptions
from jobdsl.scheduling.pool import Pool
from jobdsl.serialization import pack

# Annotations name these modules, so they must resolve at run time too, for `help()` and `inspect.signature`.
if TYPE_CHECKING:
    from jobdsl.api import jobfile, tables
else:
    jobfile = import_lazily("jobdsl.api.jobfile")
    tables = import_lazily("jobdsl.api.tables")

StrPath = str | os.PathLike[str]

# The home and clock that `connect` uses while `jobdsl rehearse` runs a file.
rehearsal: tuple[Home, Clock] | None = None


@report_type_errors
def connect(home: StrPath | None = None, *, lasting: bool = True) -> Session:
    """Open a session on a home. Nothing is created or started until a job needs it.

    Args:
        home: The home directory. Defaults to `JOBDSL_HOME`, the nearest `.jobdsl` directory, or the user's home.
            Inside a body it is the run's home.
        lasting: If False, as for a short-lived command, read-only requests never start the scheduler.
    """
    if rehearsal:
        temporary_home, clock = rehearsal
        return Session(temporary_home, Client(temporary_home), clock=clock)
    resolved_home = Home.find(home)
    execution = executions.current
    if execution and (home is None or resolved_home.path == execution.channel.home.path):
        return Session(execution.channel.home, execution, execution)
    if RUN_VARIABLE in os.environ and str(resolved_home.path) == os.environ.get(HOME_VARIABLE):
        return Session(resolved_home, Client(resolved_home, run_token=os.environ[RUN_VARIABLE]))
    return Session(resolved_home, Client(resolved_home, create_pools, is_persistent=lasting))


def create_pools(home: Home) -> dict[str, Pool]:
    """Create the pools for a host of `home`. The factory is resolved by name because `workers` is a higher layer."""
    return pkgutil.resolve_name("jobdsl.workers:make_pools")(home)


def current_job() -> JobHandle:
    """Return the handle of the running job. Only valid inside a body."""
    return (executions.current.session if executions.current else connect()).current_job


@expand_keyword_signatures
@report_method_type_errors
class Session(BaseSession):
    """A connection to one home, with its own script variables. `jobdsl.connect` opens one.

    `session["name"]` sets and gets a script variable. Use a `with` block or call `close`. Jobs outlive the session.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Scripts

    def run(self, source: str, filename: str = "<input>") -> Any:
        """Run the script `source` and return its last expression as a Python value. Errors name `filename`."""
        from jobdsl.values import to_python

        return self._convert_value(to_python, self.interpreter.run(source, filename))

    def display(self, source: str) -> str:
        """Run the script `source` and return its last expression formatted as console text."""
        from jobdsl.values import to_text

        value = self.interpreter.run(source)
        return "" if value is None else self._convert_value(to_text, value)

    def __setitem__(self, name: str, value: Any) -> None:
        from jobdsl.values import from_python

        self.interpreter.variables[name] = from_python(value)

    def __getitem__(self, name: str) -> Any:
        from jobdsl.values import to_python

        variables = self.interpreter.variables
        if name not in variables:
            raise Error(f"The session has no variable '{name}'.{suggest_name(name, variables)}")
        return self._convert_value(to_python, variables[name])

    def __contains__(self, name: str) -> bool:
        return name in self.interpreter.variables

    def table(self, database: str, name: str) -> tables.TableHandle:
        """Return the handle of the stored table `name` in `database`, such as "dfs://market"."""
        return tables.TableHandle(self.interpreter.context, database, name)

    def create_table(
        self,
        database: str,
        name: str,
        like: Any,
        *,
        partition_by: str | Sequence[str] = (),
        key: str | Sequence[str] = (),
    ) -> tables.TableHandle:
        """Create an empty stored table, and its database if needed. Open the table if an identical one exists.

        Args:
            database: A name such as "dfs://market".
            name: The table's name.
            like: A pandas, Polars or Arrow table that supplies the schema.
            partition_by: The partition columns, such as "date" or "month(date)".
            key: The key columns. The table retains only the latest row for each key.
        """
        return tables.create_table(self.interpreter.context, database, name, like, partition_by, key)

    # Jobs

    def submit(
        self,
        function: JobBody | None = None,
        /,
        *args: Any,
        name: str = "",
        parameters: Mapping[str, Any] | None = None,
        date: date | str | None = None,
        **options: Unpack[JobOptions],
    ) -> RunHandle:
        """Run a function or file in the background, and return the run's handle without waiting.

        Args:
            function: A function, the path of a .py, .ipynb, .dos or .sh file, or a service's name. None with `command`.
            *args: Its positional arguments.
            name: The requested run ID, which gets a suffix if it exists. Defaults to the function's name.
            parameters: Its keyword arguments.
            date: The run date. Defaults to today or, inside a body, to that run's date.
            **options: Those of `JobOptions`.
        """
        spec = JobSpec.from_body(self, function, **options)
        return spec.submit(
            name or _get_default_run_name(spec),
            [tuple(map(pack, args))],
            pack_parameters(parameters or {}),
            has_dated_ids=True,
            run_date=date,
        )[0]

    def map(
        self, function: JobBody, items: Iterable[Any], /, *, name: str = "", **options: Unpack[JobOptions]
    ) -> list[RunHandle]:
        """Submit one run per item in a single commit, and return their handles in order.

        Args:
            function: The body, which each run calls with its item.
            items: One argument per run.
            name: The prefix of the run IDs. Defaults to the function's name.
            **options: Those of `JobOptions`.
        """
        spec = JobSpec.from_body(self, function, **options)
        return spec.submit(name or _get_default_run_name(spec), pack_map_items(items), has_dated_ids=True)

    def schedule(
        self,
        name: str,
        function: JobBody | None = None,
        /,
        *args: Any,
        parameters: Mapping[str, Any] | None = None,
        payload: Mapping[str, Any] | None = None,
        replace: bool = False,
        **options: Unpack[ScheduleOptions],
    ) -> JobHandle:
        """Schedule a function, file or service, and return the job's handle.

        This replaces your job of that name, keeping its history; `JobHandle.update` changes only some settings.
        Without a schedule, the job runs when triggered, or after the jobs that the option `after` names.

        Args:
            name: The job's name.
            function: A function, the path of a .py, .ipynb, .dos or .sh file, or a service's name. None with `command`.
            *args: Its positional arguments.
            parameters: The function's keyword arguments.
            payload: The initial payload. An existing payload is not overwritten.
            replace: Also replace a job of this name that was created in another directory.
            **options: Those of `ScheduleOptions`.
        """
        spec, slot_fields = parse_schedule_options(self, function, options)
        return spec.define_job(
            name,
            spec.prepared_body.body.default_job_kind,
            if_taken="force" if replace else "replace",
            arguments=tuple(map(pack, args)),
            parameters=pack_parameters(parameters or {}),
            payload=None if payload is None else pack_payload(payload),
            **slot_fields,
        )

    def create_job(
        self,
        name: str,
        function: JobBody | None = None,
        at: datetime | None = None,
        payload: Mapping[str, Any] | None = None,
        **options: Unpack[JobOptions],
    ) -> JobHandle:
        """Create a job that runs once, however late, and return its handle. Such jobs may share a name.

        Args:
            name: The job's name.
            function: A function or the path of a file.
            at: The time to run. Defaults to now.
            payload: A dictionary that its runs can read and modify.
            **options: Those of `JobOptions`.
        """
        due = None if at is None else self.parse_instant(at, "at")
        packed = None if payload is None else pack_payload(payload)
        return JobSpec.from_body(self, function, **options).define_job(name, "once", at=due, payload=packed)

    def import_jobs(self, path: StrPath) -> list[JobHandle]:
        """Merge the service jobs of the Moqui XML file `path` into the home, and return their handles."""
        from jobdsl.api.moqui import import_jobs

        return import_jobs(self, Path(path))

    def export(self, path: StrPath, names: Iterable[str] = ()) -> jobfile.Exported:
        """Write your jobs, or those in `names`, to the TOML file `path`, and their functions to source files."""
        return jobfile.export_jobs(self, Path(path), names)

    def apply(
        self, path: StrPath, *, dry_run: bool = False, prune: bool = False, replace: bool = False
    ) -> list[jobfile.JobChange]:
        """Synchronize the jobs with a TOML file in one commit. Return each job's `name`, `change` and `details`.

        Args:
            path: The file, in the format that `export` writes.
            dry_run: Report the changes without applying them.
            prune: Delete the jobs that this file created and no longer lists.
            replace: Also replace jobs that were created in another directory.
        """
        return jobfile.apply_jobs(self, Path(path), dry_run=dry_run, prune=prune, replace=replace)

    def _convert_value(self, convert: Callable[[Any], Any], value: Any) -> Any:
        # The conversion reads stored tables, which requires an active context.
        with self.interpreter.context.activate():
            return convert(value)


def _get_default_run_name(spec: JobSpec) -> str:
    body = spec.prepared_body.body
    if body.kind == "command":
        from jobdsl.api.crontab.names import derive_name

        return derive_name(body.source)
    return body.path.stem if body.path else body.title.strip("<>")
