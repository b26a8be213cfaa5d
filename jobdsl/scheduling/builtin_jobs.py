"""The maintenance jobs that every home starts with, paused."""

import msgspec

from jobdsl.environment import capture_environment
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import ADMIN, Job, Options, Parameter
from jobdsl.triggers import Cron, Schedule, get_local_timezone

_JOBS: list[tuple[str, str, str, str, dict[str, int]]] = [
    (
        "clean_ArtifactData_daily",
        "Delete old log and result files",
        "org.moqui.impl.ServerServices.clean#ArtifactData",
        "0 0 2 * * ?",
        {"daysToKeep": 90},
    ),
    (
        "clean_ServiceJobRun_daily",
        "Purge old history",
        "org.moqui.impl.ServiceServices.clean#ServiceJobRun",
        "0 0 2 * * ?",
        {"daysToKeep": 30},
    ),
    (
        "send_AllProducedSystemMessages_frequent",
        "Send undelivered notifications",
        "org.moqui.impl.SystemMessageServices.send#AllProducedSystemMessages",
        "0 0/15 * * * ?",
        {},
    ),
]
BUILT_IN_SERVICES = {service.encode() for _, _, service, _, _ in _JOBS}


def add_builtin_jobs(live: LiveState) -> None:
    """Add the maintenance jobs to `live`, the state of a new home."""
    zone = get_local_timezone(default="UTC")
    environment = capture_environment(str(live.home.path))
    for name, description, service, cron, parameters in _JOBS:
        job = Job(
            live.allocate_job_key(),
            name,
            ADMIN,
            "service",
            description,
            live.add_program(Program(Body("service", service.encode(), service), environment)),
            options=Options(zone, local=True),
            parameters={key: _make_parameter(number) for key, number in parameters.items()},
            schedule=Schedule(Cron(cron), zone),
            built_in=True,
            paused=True,
        )
        live.add_job_to_indexes(job)
        live.save_job(job)


def _make_parameter(number: int) -> Parameter:
    """Encode `number` as in docs/formats.md, without `serialization`, which depends on the language."""
    return Parameter(b"J" + msgspec.msgpack.encode(number), str(number))
