"""Built-ins that create jobs and runs."""

import dataclasses
import functools
import itertools
from datetime import date, time
from typing import Any

from msgspec import structs

from jobdsl.api.builtins.common import (
    build_table,
    get_session,
    make_string_vector,
    register_job_builtin,
    to_epoch_microseconds,
    to_local_datetime,
    to_option_value,
)
from jobdsl.api.builtins.job_handle import ScriptJob, pack_script_payload
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.api.definition.parameter_checks import check_trigger_parameters
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.handles import JobHandle
from jobdsl.api.job_spec import JobSpec
from jobdsl.errors import Error
from jobdsl.scheduling.records import Parameter
from jobdsl.scheduling.requests import BackfillPlan, Trigger
from jobdsl.serialization import pack_script
from jobdsl.triggers import Cron, Interval, Schedule, Times, to_datetime
from jobdsl.triggers.parsing import parse_interval
from jobdsl.triggers.types import Frequency
from jobdsl.values import (
    DATE,
    MINUTE,
    PINNED,
    STRING,
    TIMESTAMP,
    Dictionary,
    Function,
    LazyTable,
    Pair,
    Partial,
    Table,
    Value,
    Vector,
    as_vector,
    get_value_type,
    is_scalar,
    to_python,
    to_text,
    typestr,
)
from jobdsl.values.arguments import as_int, as_str, make_argument_error
from jobdsl.values.functions import NativeFunction
from jobdsl.values.registry import builtin

_FREQUENCIES: dict[str, Frequency] = {"D": "D", "W": "W", "M": "M"}
_CALLBACK_ARGUMENTS = {"onComplete": "4 arguments", "check": "the value and the previous one"}
_FIXED_TIME_WARNING = (
    "today() or now() in the braces was evaluated just now, so every run will get that same value. "
    "Call it inside the function instead."
)


def define_schedule(
    job_id: str,
    job_desc: Value,
    job_func: Value,
    schedule_time: Value,
    start_date: Value,
    end_date: Value,
    frequency: str,
    days: Value = None,
    on_complete: Value = None,
    priority: int = 4,
    parallelism: int = 2,
    replace: bool = False,
    **options: Any,
) -> JobHandle:
    """Run `jobFunc` at `scheduleTime`, with a daily ('D'), weekly ('W') or monthly ('M') `frequency`.

    Return the job ID.
    """
    first = _parse_date(start_date, "startDate")
    last = _parse_date(end_date, "endDate")
    if last < first:
        raise Error(f"endDate, {last}, is before startDate, {first}.")
    if (interval := _pop_interval(options, first)) is None:
        trigger: Times | Interval = _parse_times(schedule_time, frequency, days)
    elif schedule_time is None:
        frequency_code, sorted_days = _parse_days(frequency, days)
        trigger = structs.replace(interval, frequency=frequency_code, days=() if frequency == "D" else sorted_days)
    else:
        raise Error("With `every`, leave scheduleTime empty, and pass the times of day as `between`.")
    if not 0 <= parallelism <= 8:
        raise Error(f"parallelism must be from 0 to 8, not {parallelism}.")
    _check_fixed_arguments(job_func)
    calendar = options.pop("calendar", None)
    if_taken = options.pop("if_taken")
    options |= {"onComplete": on_complete, "priority": priority, "parallelism": parallelism}
    spec = _build_spec(job_desc, _prepare_job_function(job_func, "jobFunc", options), options)
    schedule = Schedule(trigger, spec.options.timezone, first, last, calendar)
    return spec.define_job(job_id, "schedule", schedule, if_taken="force" if replace else if_taken)


@register_job_builtin()
@functools.wraps(define_schedule, assigned=["__doc__"])
def schedule_job(*arguments: Any, **options: Any) -> str:
    return define_schedule(*arguments, if_taken="suffix", **options).get_name()


@register_job_builtin()
def submit_job(job_id: str, job_desc: Value, job_def: Value, *args: Value, **options: Any) -> str:
    """Run `jobDef` with `args` in the background. Return the run ID."""
    run_date = options.pop("date", None)
    spec = _build_spec(job_desc, _prepare_job_function(job_def, "jobDef", options, args), options)
    (handle,) = spec.submit(job_id, [tuple(map(pack_script, args))], run_date=run_date)
    return get_session().submissions.cache_handle(handle)


@register_job_builtin()
def submit_job_ex(
    job_id: str, job_desc: Value, priority: int, parallelism: int, job_def: Value, *args: Value, **options: Any
) -> str:
    """Submit a run as `submitJob` does, with a `priority` and a `parallelism`."""
    if parallelism < 1:
        raise Error(f"parallelism must be positive, not {parallelism}.")
    options |= {"priority": priority, "parallelism": parallelism}
    return str(submit_job.implementation(job_id, job_desc, job_def, *args, **options))


@register_job_builtin()
def submit_job_ex2(
    job_id: str,
    job_desc: Value,
    priority: int,
    parallelism: int,
    on_complete: Value,
    job_def: Value,
    *args: Value,
    **options: Any,
) -> str:
    """Submit a run as `submitJobEx` does, and call `onComplete` when it ends."""
    options["onComplete"] = on_complete
    return str(submit_job_ex.implementation(job_id, job_desc, priority, parallelism, job_def, *args, **options))


@register_job_builtin(addition=True)
def create_job(
    name: str, func: Value, at: Value = None, payload: Value = None, priority: int = 4, **options: Any
) -> ScriptJob:
    """Create a job that runs `func` once, at the time `at` or immediately. Return its handle."""
    due = None if at is None else to_epoch_microseconds(at, "at")
    packed = None if payload is None else pack_script_payload(payload)
    spec = _build_spec(None, _prepare_job_function(func, "func", options), options | {"priority": priority})
    return ScriptJob(spec.define_job(name, "once", at=due, payload=packed).view)


@register_job_builtin(addition=True)
def service_job(
    name: str,
    service: Value,
    cron: str = "",
    parameters: Dictionary | None = None,
    topic: str = "",
    users: Value = None,
    paused: bool | None = None,
    from_date: Value = None,
    thru_date: Value = None,
    repeat_count: int | None = None,
    replace: bool = False,
    **options: Any,
) -> str:
    """Create the job `name` with default `parameters`. It runs through `runJob`, on `cron`, or after other jobs."""
    prepared_body = (
        prepare_body(service) if isinstance(service, str) else _prepare_job_function(service, "service", options, None)
    )
    first, start_time = _parse_date_bound(from_date, "fromDate")
    last, end_time = _parse_date_bound(thru_date, "thruDate")
    if (interval := _pop_interval(options, first)) and cron:
        raise Error("Give either `cron` or `every`, not both.")
    trigger = Cron(cron) if cron else interval
    calendar = options.pop("calendar", None) if trigger else None
    spec = _build_spec(None, prepared_body, options | {"topic": topic, "users": to_option_value(users)})
    schedule = None
    if trigger:
        schedule = Schedule(trigger, spec.options.timezone, first, last, calendar, None, start_time, end_time)
    elif first or last or repeat_count is not None:
        raise Error("fromDate, thruDate and repeatCount require cron, which is empty, or every.")
    fields = {"parameters": _pack_parameters(parameters), "paused": paused, "repeat_count": repeat_count}
    return spec.define_job(name, "service", schedule, if_taken="force" if replace else "replace", **fields).get_name()


@register_job_builtin(addition=True)
def update_job(
    name: str,
    at: Value = None,
    on: Value = None,
    cron: Value = None,
    start: Value = None,
    end: Value = None,
    **options: Any,
) -> Vector:
    """Update only the specified settings of the job `name`; "" resets one. Return a description of each change."""
    schedule_arguments = {"at": at, "on": on, "cron": cron, "start": start, "end": end}
    options |= {keyword: to_option_value(value) for keyword, value in schedule_arguments.items() if value is not None}
    return make_string_vector(get_session().job(name).update(**_prepare_callbacks(options)).changes)


@builtin(addition=True)
def run_job(name: str, parameters: Dictionary | None = None, downstream: bool = False) -> str:
    """Start a run of the job `name`, with `parameters` overriding its defaults. Return the run ID."""
    packed_parameters = _pack_parameters(parameters)
    check_trigger_parameters(get_session(), name, packed_parameters)
    return get_session().request(Trigger(name, packed_parameters, downstream=downstream))


@builtin(addition=True)
def backfill_job(
    name: str, from_date: Value, until_date: Value, downstream: bool = False, force: bool = False, dry_run: bool = False
) -> Table:
    """Run the slots from `fromDate` to `untilDate` that have not succeeded, oldest first. Return the runs."""
    days = _parse_date(from_date, "fromDate"), _parse_date(until_date, "untilDate")
    return _build_plan_table(
        get_session().job(name).backfill(*days, downstream=downstream, force=force, dry_run=dry_run)
    )


@builtin(addition=True)
def rerun_job(
    name: str,
    from_date: Value,
    until_date: Value = None,
    downstream: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> Table:
    """Run the slots of `fromDate`, or up to `untilDate`, again, even those that succeeded. Return the runs."""
    first = _parse_date(from_date, "fromDate")
    last = first if until_date is None else _parse_date(until_date, "untilDate")
    job = get_session().job(name)
    return _build_plan_table(job.rerun(first, last, downstream=downstream, force=force, dry_run=dry_run))


@builtin(addition=True)
def rerun_stale(name: str = "", dry_run: bool = False) -> Table:
    """Run the stale results of the job `name`, or of all jobs, again in dependency order. Return the runs."""
    return _build_plan_table(get_session().rerun_stale(name, dry_run=dry_run))


def _build_plan_table(plan: BackfillPlan) -> Table:
    return build_table(
        plan.planned,
        {
            "slot": (TIMESTAMP, lambda planned: to_local_datetime(planned.slot, plan.timezone)),
            "jobName": (STRING, lambda planned: planned.name),
            "runDate": (DATE, lambda planned: planned.date),
        },
    )


def _build_spec(description: Value, prepared_body: PreparedBody | None, options: dict[str, Any]) -> JobSpec:
    if description is not None:
        options["description"] = as_str(description, "jobDesc")
    return JobSpec.from_body(get_session(), prepared_body, **_prepare_callbacks(options))


def _prepare_callbacks(options: dict[str, Any]) -> dict[str, Any]:
    if (callback := options.get("onComplete")) is not None:
        options["onComplete"] = _prepare_function(callback, "onComplete", ("", "", True, None))
    if isinstance(check := options.get("check"), Function):
        options["check"] = _prepare_function(check, "check", (None, None))
    return options


def _prepare_job_function(
    function: Value, name: str, options: dict[str, Any], arguments: tuple[Value, ...] | None = ()
) -> PreparedBody | None:
    """Call `_prepare_function`, or return None if `function` is omitted because `options` has a command."""
    return None if function is None and "command" in options else _prepare_function(function, name, arguments)


def _pop_interval(options: dict[str, Any], start: date | None) -> Interval | None:
    """Remove `every` and `between` from `options`, and return the trigger that they define, or None."""
    every, between = (options.pop(name, None) for name in ("every", "between"))
    return None if every is None and between is None else parse_interval(every, between, None, start)


def _prepare_function(function: Value, name: str, arguments: tuple[Value, ...] | None = ()) -> PreparedBody:
    """Validate and prepare `function`, the argument for the parameter `name`.

    `arguments` are those that it will be called with, or None if they are unknown.
    """
    from jobdsl.lang import has_bound_clock_value

    if not isinstance(function, Function):
        raise make_argument_error(function, name, "a function")
    if native := _get_python_callable(function):
        return dataclasses.replace(
            prepare_body(native), warnings=(_FIXED_TIME_WARNING,) if has_bound_clock_value(function) else ()
        )
    if arguments is not None:
        try:
            function.bind(arguments, {})
        except Error as error:
            hint = _CALLBACK_ARGUMENTS.get(name, "" if arguments else "no arguments; fix them with braces, as in f{x}")
            raise Error(
                f"{name} has the wrong signature: {error}{f' It is called with {hint}.' if hint else ''}"
            ) from None
    _reject_mutable_table_arguments(function, dict(enumerate(arguments or ())))
    prepared_body = prepare_body(function)
    return (
        dataclasses.replace(prepared_body, warnings=(_FIXED_TIME_WARNING,))
        if has_bound_clock_value(function)
        else prepared_body
    )


class PythonFunction(NativeFunction):
    """A Python function from a notebook, which a script can use as a job's body."""


def _get_python_callable(function: Function) -> Any:
    """Return the Python callable behind `function`, with partial arguments applied, or None for a script function."""
    if isinstance(function, PythonFunction):
        return function.implementation
    if not (isinstance(function, Partial) and isinstance(function.function, PythonFunction)):
        return None
    native = function.function
    fixed = {index: to_python(value) for index, value in function.fixed.items()}
    if max(fixed, default=0) >= len(native.declared) and len(fixed) <= max(fixed, default=-1):
        raise Error(f"The braces after {native.name} skip one of its variadic arguments.")
    leading = [fixed.pop(index) for index in itertools.takewhile(fixed.__contains__, itertools.count())]
    keyword_arguments = {native.declared[index].name: value for index, value in fixed.items()}
    return functools.partial(native.implementation, *leading, **keyword_arguments)


def _reject_mutable_table_arguments(function: Function, arguments: dict[int, Value]) -> None:
    for index, parameter in enumerate(function.parameters):
        argument = arguments.get(index)
        if parameter.mutable and isinstance(argument, Table) and not isinstance(argument, LazyTable):
            raise Error(
                f"The job would change its own copy of the table passed as '{parameter.name}', and the change "
                "would be lost. Share the table, or use a stored one."
            )
    if isinstance(function, Partial):
        _reject_mutable_table_arguments(function.function, function.fixed)


def _check_fixed_arguments(function: Value) -> None:
    fixed: list[Value] = []
    while isinstance(function, Partial):
        fixed.extend(function.fixed.values())
        function = function.function
    if isinstance(function, NativeFunction):
        return
    for value in fixed:
        if not (is_scalar(value) or isinstance(value, Pair | Vector | Function) or value is PINNED):
            raise Error(
                f"jobFunc can have only scalars, pairs and regular vectors as fixed arguments, not {typestr(value)}. "
                "Load it inside the function."
            )


def _parse_times(schedule_time: Value, frequency: str, days: Value) -> Times:
    is_minutes = (is_scalar(schedule_time) or isinstance(schedule_time, Vector)) and get_value_type(
        schedule_time
    ) is MINUTE
    if not is_minutes or not len(minutes := as_vector(schedule_time)) or minutes.has_nulls:
        raise make_argument_error(
            schedule_time, "scheduleTime", "a MINUTE such as 17:23m, or a vector of them without nulls"
        )
    times = Times(tuple(sorted(minutes.data.tolist())), *_parse_days(frequency, days))
    try:
        times.validate()
    except Error as error:
        raise Error(str(error).replace("The times of a job", "The times in scheduleTime")) from None
    return times


def _parse_days(frequency: str, days: Value) -> tuple[Frequency, tuple[int, ...]]:
    if frequency not in _FREQUENCIES:
        raise Error(f"frequency must be 'D', 'W' or 'M', not '{frequency}'.")
    sorted_days = () if days is None else tuple(sorted({as_int(day, "days") for day in as_vector(days)}))
    return _FREQUENCIES[frequency], sorted_days


def _parse_date(value: Value, name: str) -> date:
    if not is_scalar(value) or get_value_type(value) is not DATE or not isinstance(day := to_python(value), date):
        raise make_argument_error(value, name, "a DATE such as 2027.01.04")
    return day


def _parse_date_bound(value: Value, name: str) -> tuple[date | None, time | None]:
    """Return the date and time of `value`. The time is None for a DATE, which includes the entire day."""
    if value is None:
        return None, None
    timestamp = to_datetime(to_epoch_microseconds(value, name), get_session().zone)
    return timestamp.date(), None if get_value_type(value) is DATE else timestamp.time()


def _pack_parameters(parameters: Dictionary | None) -> dict[str, Parameter]:
    items = parameters.items() if parameters is not None else ()
    return {
        as_str(name, "A parameter's name"): Parameter(pack_script(value), to_text(value)[:100]) for name, value in items
    }
