"""Converts between keyword arguments and a job's stored options. `scheduling/option_table.py` declares the options."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from jobdsl.api.connection import Connection
from jobdsl.api.definition import validation
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.check_hints import format_python_hint
from jobdsl.api.definition.commands import prepare_command_body
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.errors import Error, suggest_name
from jobdsl.scheduling.alert_urls import is_address
from jobdsl.scheduling.option_table import (
    TRIGGER_KEYS,
    JobOptions,
    Option,
    ScheduleOptions,
    export_options,
    parse_option,
)
from jobdsl.scheduling.option_types import Names, format_duration, normalize_names
from jobdsl.scheduling.records import Job, Options
from jobdsl.scheduling.requests import Define
from jobdsl.serialization import pack
from jobdsl.triggers import Cron, Interval, Market, Schedule, Times
from jobdsl.triggers.descriptions import format_time

# A function, a file path, a service name, or a body that a front end has prepared from a cell.
JobBody = Callable[..., Any] | str | os.PathLike[str] | PreparedBody

_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")


class JobChanges(ScheduleOptions, total=False):
    """The keywords of `JobHandle.update`."""

    body: Annotated[JobBody, Option("The new function or file.")]
    args: Annotated[Iterable[Any] | None, Option("The body's positional arguments.")]
    parameters: Annotated[Mapping[str, Any] | None, Option("Keyword arguments to merge into the job's parameters.")]
    drop_parameters: Annotated[Names | None, Option("The names of parameters to remove.")]


def make_options(keywords: Mapping[str, Any], default_zone: Callable[[], str]) -> Options:
    """Build `Options` from `keywords`, in snake case (`retry_delay`) or camel case. None selects the default."""
    fields = {name: value for name, value in parse_option_fields(keywords).items() if value is not None}
    return Options(**{"timezone": fields.pop("timezone", None) or default_zone(), **fields})


def parse_option_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `keywords` and return them as fields of `Options`. None values are preserved."""
    fields = {}
    for keyword, value in keywords.items():
        name = to_snake_case(keyword)
        if name not in Options.__struct_fields__:
            raise Error(f"There is no job option '{keyword}'.{_suggest_option(name)}")
        fields[name] = None if value is None else parse_option(name, value, keyword)
    return fields


def to_snake_case(keyword: str) -> str:
    """Convert `keyword` to snake case: `retryDelay` becomes `retry_delay`."""
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", keyword)


def _suggest_option(name: str) -> str:
    if name == "payload":
        return " `schedule` takes a job's first payload, and `set_payload` changes it."
    if name in TRIGGER_KEYS:
        return " Pass times to `schedule`, or to `create_job` for one run."
    valid_names = JobOptions.__annotations__
    similar_names = [candidate for candidate in valid_names if candidate.startswith(name[:4])]
    return (
        suggest_name(name, similar_names)
        or suggest_name(name, valid_names)
        or " Pass the body's arguments in `parameters`."
    )


def get_job_keywords(job: Job | Define) -> dict[str, Any]:
    """Return the schedule, time zone and non-default options of `job` as strings, numbers, lists and dictionaries."""
    keywords = get_schedule_keywords(job.schedule) | export_options(job.options)
    if job.options.system:
        keywords.pop("priority", None)
    return keywords | ({} if job.repeat_count is None else {"repeat_count": job.repeat_count})


def get_schedule_keywords(schedule: Schedule | None) -> dict[str, Any]:
    """Return the `TriggerOptions` that `schedule` sets."""
    if schedule is None:
        return {}
    keywords: dict[str, object] = {}
    match schedule.trigger:
        case Cron(expression):
            keywords["cron"] = expression
        case Market() as market_time:
            keywords["at"] = _format_time_option(market_time)
        case Times(minutes, frequency, days):
            keywords["at"] = ",".join(map(_format_time_option, minutes))
            keywords["on"] = _format_days_option(frequency, days)
        case Interval(seconds, window, frequency, days):
            keywords["every"] = format_duration(seconds)
            keywords["between"] = "..".join(map(_format_time_option, window or ()))
            keywords["on"] = _format_days_option(frequency, days)
    if trading_day := schedule.trading_day:
        keywords["on"] = "last-trading-day" if trading_day == -1 else f"trading-day-{trading_day}"
    keywords |= {"start": schedule.start, "end": schedule.end, "calendar": schedule.calendar}
    return {name: str(value) for name, value in keywords.items() if value}


def _format_time_option(time: int | Market) -> str:
    if isinstance(time, int):
        return format_time(time)
    sign = "-" if time.offset < 0 else "+"
    return f"{time.anchor}{sign}{format_duration(abs(time.offset))}" if time.offset else time.anchor


def _format_days_option(frequency: str, days: tuple[int, ...]) -> str:
    names = ",".join(_WEEKDAYS[day] if frequency == "W" else str(day) for day in days if frequency != "D")
    return "mon-fri" if names == "mon,tue,wed,thu,fri" else names


def select_body(body: Any, command_keywords: Mapping[str, Any]) -> PreparedBody:
    """Return the prepared `body`, or else the command that `command_keywords` define."""
    if body is not None and "command" in command_keywords:
        raise Error("Give either `command`, or a file or function, not both.")
    return prepare_command_body(**command_keywords) if command_keywords else prepare_body(body)


def pack_arguments(arguments: Any) -> tuple[bytes, ...]:
    """Serialize the option `arguments`. A string is split into words as a shell does, without any expansion."""
    try:
        items = shlex.split(arguments) if isinstance(arguments, str) else list(() if arguments is None else arguments)
    except (TypeError, ValueError) as error:
        raise Error(f"arguments must be a list or a command line, not {arguments!r}: {error}.") from None
    return tuple(map(pack, items))


def parse_check(connection: Connection, check: Any) -> tuple[str | None, PreparedBody | None]:
    """Validate the option `check` and return (expression, None) or (None, prepared function), or two Nones."""
    if check is None or (isinstance(check, str) and not check.strip()):
        return None, None
    if isinstance(check, str):
        _validate_check_expression(connection, check)
        return check, None
    if not (callable(check) or isinstance(check, PreparedBody)):
        raise Error(f"check must be a script expression or a function, not {check!r}.")
    prepared_body = prepare_body(check)
    if prepared_body.function:
        try:
            validation.check_call(prepared_body.function, 2, (), is_complete=True)
        except Error as error:
            raise Error(f"check is called with the value and the previous one. {error}") from None
    return None, prepared_body


def _validate_check_expression(connection: Connection, text: str) -> None:
    from jobdsl.lang import Interpreter

    interpreter = Interpreter(connection.interpreter.context)
    interpreter.variables |= dict.fromkeys(("value", "previous"))
    python_hint = format_python_hint(text)
    try:
        interpreter.check(text, "check")
    except Error as error:
        hint = python_hint or "A check string is a script expression over `value`, `previous` and the built-ins."
        raise Error(f"{error}\n{hint} For anything else, pass a function of (value, previous).") from None
    # It is valid script, and `value.shape` may be a column.
    if python_hint:
        connection.emit_warnings(python_hint)


def resolve_directory(directory: Any) -> str | None:
    """Return `directory` as an absolute path. Raise `Error` if it is not an existing directory."""
    if directory is None:
        return None
    if not isinstance(directory, str | os.PathLike):
        raise Error(f"directory must be a path, not {directory!r}.")
    path = os.path.abspath(Path(directory).expanduser())  # noqa: PTH100  Symlinks must not be resolved.
    if not Path(path).is_dir():
        raise Error(f"directory must be an existing directory, not {path}.")
    return path


def resolve_wait_for(keywords: dict[str, Any], directory: str | None) -> None:
    """Resolve a relative `wait_for` in `keywords` against `directory`, if both are set."""
    for keyword in ("wait_for", "waitFor"):
        if directory and isinstance(pattern := keywords.get(keyword), str | os.PathLike):
            keywords[keyword] = Path(directory, Path(pattern).expanduser())


def resolve_interpreter(python: Any) -> str | None:
    """Return the absolute path of the executable `python`. Symlinks, as in a virtual environment, are not resolved."""
    if python is None:
        return None
    if not (isinstance(python, str | os.PathLike) and (executable := shutil.which(os.path.expanduser(python)))):  # noqa: PTH111  Path would drop a leading "./".
        raise Error(f"python: there is no program {python}.")
    return os.path.abspath(executable)  # noqa: PTH100


def save_variables(connection: Connection, names: Names | None) -> None:
    """Save the environment variables `names` to the home's env file, for the option `env`."""
    for name in normalize_names(names or ()):
        connection.home.save_secret(name)


def get_mail_warnings(connection: Connection, options: Options) -> list[str]:
    """Return a warning if `options` has email recipients and the home has no mail server."""
    if not (options.email or any(map(is_address, options.alert))) or connection.is_rehearsal:
        return []
    from jobdsl import mail

    try:
        mail.get_server(connection.home, mail.get_sender(connection.home.settings), connection.home.settings.smtp)
    except Error as error:
        return [f"{'The report' if options.email else 'Alerts'} cannot be mailed yet. {error}"]
    return []
