"""The script language's job handle."""

import functools
from datetime import datetime
from typing import Any, ClassVar

from jobdsl.api.builtins.common import get_session, make_string_vector, to_epoch_microseconds
from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.home import FIRST_RUN_SUFFIX
from jobdsl.scheduling.requests import GetJob, JobView
from jobdsl.serialization import pack_script, unpack_script
from jobdsl.triggers import to_datetime
from jobdsl.values import TIMESTAMP, Dictionary, Function, Handle, Value, Vector, convert, from_python, make_null
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.functions import NativeFunction, to_script_name
from jobdsl.values.registry import builtin


def pack_script_payload(payload: Value) -> bytes:
    """Serialize `payload`. Raise `Error` unless it is a script dictionary."""
    if not isinstance(payload, Dictionary):
        raise make_argument_error(payload, "payload", "a dictionary")
    return pack_script(payload)


class _ScriptPayloadJobHandle(JobHandle):
    def _pack_payload(self, payload: Any) -> bytes:
        return pack_script_payload(payload)

    def _unpack_payload(self, packed: bytes) -> Any:
        return unpack_script(packed)


_DELEGATED_METHODS = (
    "attach",
    "get_id",
    "get_name",
    "get_payload",
    "set_payload",
    "commit",
    "get_priority",
    "get_run_count",
    "get_status",
    "remove",
    "to_string",
)
_CONVERTING_METHODS = ("get_inputs", "get_run_date", "get_schedule_date", "reschedule", "reschedule_if_unique")


class ScriptJob(Handle):
    """The result of `getJob`, `createJob` and `currentJob`. It has the methods of `JobHandle`, in camel case."""

    type_name = "JOB"
    methods: ClassVar[dict[str, str]] = {
        to_script_name(name): name for name in (*_DELEGATED_METHODS, *_CONVERTING_METHODS)
    }

    def __init__(self, view: JobView) -> None:
        self._job = _ScriptPayloadJobHandle(get_session(), view)

    def to_string(self) -> str:
        return self._job.to_string()

    def get_method(self, name: str) -> Function | None:
        if self.methods.get(name) in _DELEGATED_METHODS:
            return NativeFunction(name, getattr(self._job, self.methods[name]))
        return super().get_method(name)

    def get_inputs(self) -> Dictionary:
        return Dictionary.from_fields({entry: _to_run_ids(runs) for entry, runs in self._job.inputs.items()})

    def get_run_date(self) -> Value:
        return _to_timestamp(self._job.get_run_date())

    def get_schedule_date(self) -> Value:
        return _to_timestamp(self._job.get_schedule_date())

    def reschedule(self, date: Value) -> None:
        self._job.reschedule(to_datetime(to_epoch_microseconds(date, "date"), "UTC"))

    def reschedule_if_unique(self, date: Value) -> bool:
        return self._job.reschedule_if_unique(to_datetime(to_epoch_microseconds(date, "date"), "UTC"))


def _to_run_ids(runs: RunHandle | list[RunHandle] | None) -> Value:
    if isinstance(runs, list):
        return make_string_vector([run.id.removesuffix(FIRST_RUN_SUFFIX) for run in runs])
    return runs.id.removesuffix(FIRST_RUN_SUFFIX) if runs else ""


def _to_timestamp(value: datetime | None) -> Value:
    if value is None:
        return make_null(TIMESTAMP)
    return convert(from_python(value.astimezone(get_context().tzinfo).replace(tzinfo=None)), TIMESTAMP)


@builtin(addition=True)
def get_job(name: str) -> ScriptJob:
    """Return the handle of the job whose name or key is `name`."""
    return ScriptJob(get_session().request(GetJob(name)))


@builtin(addition=True)
def current_job() -> ScriptJob:
    """Return the handle of the running job. Only valid inside a job."""
    return _get_script_handle(get_session().current_job)


@functools.lru_cache(maxsize=1)
def _get_script_handle(job: JobHandle) -> ScriptJob:
    """Return the same handle for `job` throughout a run, because it buffers uncommitted changes."""
    return ScriptJob(job.view)


@builtin(addition=True)
def slot_time() -> Value:
    """Return the slot of the current run in the job's time zone, however late the run started."""
    return _to_timestamp(get_session().get_execution().get_slot())


@builtin(addition=True)
def awaited_files() -> Vector:
    """Return the paths that the running job's `waitFor` option matched, in order."""
    return make_string_vector(get_session().current_job.files)
