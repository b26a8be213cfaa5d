"""The table of job options. Keywords, flags, help, validation, TOML keys and form fields are all derived from it.

Each row is an annotation of a `TypedDict`, so that type checkers and editors read the same declaration.
"""

import os
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, time, tzinfo
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from jobdsl.errors import Error
from jobdsl.scheduling import option_types as types
from jobdsl.scheduling.option_types import Duration, Names, OptionType
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.requests import Define

Scope = Literal["job", "trigger", "schedule", "creation", "environment", "body", "api"]

_DEFAULTS = Options()


@dataclass(frozen=True)
class Option:
    """One row of the table.

    Attributes:
        help: The text for `help()`, `--help` and the form.
        metavar: The placeholder for the value in `--help`.
        type: How the value is parsed and exported.
        expected: The valid values, if they are narrower than those of `type`.
        scope: Selects the commands that have the flag: see `api/click_options.py`. "api" has no flag.
        flag: The flag, if it is not the name with hyphens.
        in_form: Whether the dashboard's form has a field for it.
        in_toml: Whether a jobs file may set it.
        choices: The valid strings. `list_options` takes them from a `Literal` annotation.
    """

    help: str
    metavar: str | None = None
    type: OptionType = types.TEXT
    expected: str = ""
    scope: Scope = "job"
    flag: str = ""
    in_form: bool = True
    in_toml: bool = True
    choices: tuple[str, ...] = ()

    def describe_values(self) -> str:
        """Return a description of the valid values, for error messages."""
        if self.choices:
            *others, last = (f'"{choice}"' for choice in self.choices)
            return f"{', '.join(others)} or {last}"
        return self.expected or self.type.expected


class TriggerOptions(TypedDict, total=False):
    """The keywords of `parse_schedule`, which define a job's slots."""

    at: Annotated[
        str | time | datetime | Iterable[str | time] | None,
        Option("Times of day: 17:30, 09:25,12:00 or close+15m.", "TIMES", scope="trigger"),
    ]
    on: Annotated[
        str | int | Iterable[str | int] | None,
        Option("Days: mon-fri, 1,15, trading-day-4 or last-trading-day.", "DAYS", scope="trigger"),
    ]
    cron: Annotated[
        str | None, Option("A Quartz (6 or 7 fields) or Unix (5) expression.", "EXPRESSION", scope="trigger")
    ]
    every: Annotated[Duration | None, Option("A fixed interval, such as 90s or 15m.", "DURATION", scope="trigger")]
    between: Annotated[
        str | Iterable[str | time] | None,
        Option("The daily window of an interval: 09:00..16:00 or open..close.", "FROM..TO", scope="trigger"),
    ]
    start: Annotated[date | str | None, Option("The first date.", "DATE", scope="trigger")]
    end: Annotated[date | str | None, Option("The last date.", "DATE", scope="trigger")]
    calendar: Annotated[
        str | None, Option("Only on this exchange's trading days, e.g. XNYS.", "MARKET", scope="trigger")
    ]


class JobOptions(TypedDict, total=False):
    """The keywords accepted by every method that creates a job. None means the default.

    A duration is seconds, a timedelta, or text such as "10m". `check` may also be a function of (value, previous).
    """

    command: Annotated[
        str | None, Option("A shell command to run, in place of a file or function.", "TEXT", types.BLOCK, scope="body")
    ]
    shell: Annotated[str | None, Option("The shell of `command`. Default: /bin/sh.", "PROGRAM", scope="body")]
    stdin: Annotated[str | None, Option("The standard input of `command`.", "TEXT", types.BLOCK, scope="body")]
    arguments: Annotated[
        str | Iterable[Any] | None,
        Option(
            "Command-line arguments of a .py file, .sh file or command.",
            "TEXT",
            types.ARGUMENTS,
            scope="body",
            flag="--argument",
        ),
    ]
    description: Annotated[str | None, Option("Shown in listings and in the log.", "TEXT")]
    timezone: Annotated[
        str | tzinfo | None, Option("An IANA time zone. Default: the system's.", "ZONE", types.TIMEZONE)
    ]
    priority: Annotated[
        int | None, Option("0 to 8, higher first. Default: 4.", type=types.INTEGER, expected="an integer from 0 to 9")
    ]
    parallelism: Annotated[
        int | None,
        Option("Maximum threads per run. Default: 2.", type=types.INTEGER, expected="a non-negative integer"),
    ]
    retries: Annotated[
        int | None,
        Option("Additional attempts after a failure.", type=types.INTEGER, expected="an integer from 0 to 1000"),
    ]
    retry_delay: Annotated[
        Duration | None, Option("First retry delay, then doubled. Default: 10s.", "DURATION", types.DURATION)
    ]
    timeout: Annotated[
        Duration | None, Option("Kill an attempt that takes longer, e.g. 90s or 10m.", "DURATION", types.DURATION)
    ]
    memory: Annotated[
        int | str | None, Option("Kill an attempt whose processes together use more, e.g. 4G.", "SIZE", types.SIZE)
    ]
    overlap: Annotated[
        Literal["skip", "queue", "allow"] | None,
        Option("The policy for a slot while the last run is active. Default: skip.", scope="schedule"),
    ]
    missed: Annotated[
        Literal["latest", "skip", "all"] | None,
        Option("Which slots run late if no scheduler ran at the time. Default: latest.", scope="schedule"),
    ]
    grace: Annotated[
        Duration | None,
        Option("Maximum delay of the latest missed slot. Default: 1h.", "DURATION", types.DURATION, scope="schedule"),
    ]
    after: Annotated[
        Names | None,
        Option("Jobs that must succeed for the same date, or others: load@previous, load@month.", "JOBS", types.NAMES),
    ]
    wait_for: Annotated[
        str | os.PathLike[str] | None,
        Option("Wait for this file. Supports *, {date} and {previous}.", "PATH", types.FILE_PATTERN),
    ]
    deadline: Annotated[
        Duration | time | None,
        Option("Stop waiting: a time of day, or a duration from the slot.", "WHEN", types.TIME_OR_DURATION),
    ]
    due: Annotated[
        Duration | time | None,
        Option("Alert if the run has not succeeded: a time of day or a duration.", "WHEN", types.TIME_OR_DURATION),
    ]
    check: Annotated[
        str | Callable[[Any, Any], Any] | None,
        Option(
            "A condition on `value` and `previous`: value.rows() > 0.",
            "EXPRESSION",
            expected="a script expression or a function",
        ),
    ]
    alert: Annotated[
        Names | None, Option("Addresses or Apprise URLs to alert on failure and on recovery.", "WHO", types.ALERTS)
    ]
    email: Annotated[
        Names | None,
        Option("Email the report of each successful run, and alerts by default.", "ADDRESSES", types.ADDRESSES),
    ]
    topic: Annotated[str | None, Option("Notify of every outcome, under this topic.", "TEXT")]
    users: Annotated[
        Names | None, Option("Users to notify. They, and groups, may also read the runs.", "NAMES", types.NAMES)
    ]
    on_complete: Annotated[
        Callable[[str, str, bool, Any], object] | None,
        Option(
            "Called with the run's ID, its description, whether it succeeded, and its value or error.",
            scope="api",
            in_form=False,
        ),
    ]
    # A dashboard's user may not save the server's environment variables.
    env: Annotated[
        Names | None,
        Option(
            "Save this environment variable in the home's private env file.",
            "NAME",
            types.NAMES,
            in_form=False,
            in_toml=False,
        ),
    ]
    directory: Annotated[
        str | os.PathLike[str] | None, Option("The working directory of runs.", "DIR", scope="environment")
    ]
    python: Annotated[str | os.PathLike[str] | None, Option("The interpreter of runs.", "PROGRAM", scope="environment")]
    kernel: Annotated[str | None, Option("Run a notebook in this Jupyter kernel.", "NAME")]
    system: Annotated[
        bool | None,
        Option(
            "For administrators: runs first, and cannot be cancelled, paused or suspended.",
            type=types.FLAG,
            in_form=False,
        ),
    ]
    local: Annotated[bool | None, Option("Never run on the Dask cluster.", type=types.FLAG)]
    resources: Annotated[
        Mapping[str, float] | None,
        Option(
            "A resource to hold while running, from jobdsl.toml or of a Dask worker.",
            "NAME=N",
            types.AMOUNTS,
            flag="--resource",
        ),
    ]


class ScheduleOptions(TriggerOptions, JobOptions, total=False):
    """The keywords of `Session.schedule`."""

    repeat_count: Annotated[
        int | None,
        Option("Stop after this many slots.", type=types.INTEGER, expected="a non-negative integer", scope="schedule"),
    ]
    paused: Annotated[
        bool | None,
        Option(
            "Pause the job. By default, an existing job keeps its state.",
            type=types.FLAG,
            scope="creation",
            in_form=False,
        ),
    ]


def list_options(keywords: type) -> dict[str, Option]:
    """Return the rows of the `TypedDict` class `keywords`, by name."""
    options = {}
    for name, annotation in keywords.__annotations__.items():
        value_type, option = typing.get_args(annotation)
        literals = (member for member in typing.get_args(value_type) if typing.get_origin(member) is Literal)
        options[name] = replace(option, choices=typing.get_args(next(literals, None)))
    return options


def format_help(keywords: type) -> str:
    """Return the docstring lines for the rows of the `TypedDict` class `keywords`."""
    return "".join(
        f"\n    {name}: {option.help}" + (f" One of {option.describe_values()}." if option.choices else "")
        for name, option in list_options(keywords).items()
    )


OPTIONS = list_options(ScheduleOptions)
TRIGGER_KEYS = tuple(TriggerOptions.__annotations__)
JobOptions.__doc__ = f"{JobOptions.__doc__}\nAttributes:{format_help(JobOptions)}"


def parse_option(name: str, value: Any, keyword: str) -> Any:
    """Return `value` in the stored form of the option `name`. An `Error` names `keyword`, the caller's alias."""
    option = OPTIONS[name]
    try:
        if name not in Options.__struct_fields__:
            return msgspec.convert(value, Define.__annotations__[name])
        return getattr(msgspec.convert({name: option.type.parse(value)}, Options), name)
    except Error as error:
        raise Error(f"{keyword}: {error}") from error
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise Error(f"{keyword} must be {option.describe_values()}, not {value!r}.") from error


def export_options(options: Options) -> dict[str, Any]:
    """Return the time zone and the non-default fields of `options`, as keyword arguments."""
    return {
        name: OPTIONS[name].type.export(value)
        for name in Options.__struct_fields__
        if (value := getattr(options, name)) != getattr(_DEFAULTS, name) or name == "timezone"
    }
