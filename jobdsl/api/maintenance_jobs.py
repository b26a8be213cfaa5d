"""The services of every home's built-in jobs. Their parameter names are Moqui's."""

from datetime import timedelta

from jobdsl.api import execution
from jobdsl.api.admin import BaseSession
from jobdsl.errors import Error
from jobdsl.scheduling.requests import Redeliver


def clean_artifact_data(daysToKeep: int = 90) -> int:
    """Delete the logs and values, but not the records, of runs older than `daysToKeep`. Return the run count."""
    return _purge_runs(daysToKeep, files_only=True)


def clean_service_job_run(daysToKeep: int = 30) -> int:
    """Delete the runs older than `daysToKeep`. Return the run count."""
    return _purge_runs(daysToKeep, files_only=False)


def send_all_produced_system_messages() -> int:
    """Resend undelivered notifications. Return their count."""
    return _get_session().request(Redeliver())


def _purge_runs(days: int, files_only: bool) -> int:
    if days < 0:
        raise Error(f"daysToKeep must not be negative, not {days}.")
    session = _get_session()
    count = session.purge(session.now() - timedelta(days=days), files_only=files_only)
    prefix = "the files of " if files_only else ""
    print(f"Removed {prefix}{count} runs that ended over {days} days ago.")
    return count


def _get_session() -> BaseSession:
    if execution.current is None:
        raise Error("A maintenance service can run only as the body of a job.")
    return execution.current.session
