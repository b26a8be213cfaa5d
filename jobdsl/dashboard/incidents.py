"""The rows of "Needs attention": the scheduler's incidents, and the runs and jobs that have no occurrence for one."""

import contextlib
from collections.abc import Iterator

from jobdsl.api.session import Session
from jobdsl.dashboard.messages import Row, UiContext, UiMessage
from jobdsl.dashboard.pipelines import Dependencies
from jobdsl.dashboard.serializers import get_outcome, is_editable, serialize_run
from jobdsl.errors import NotFound, Refused
from jobdsl.scheduling.clock import DAY
from jobdsl.scheduling.occurrence_requests import Incident, ListIncidents, ListOccurrences
from jobdsl.scheduling.overview import GetOverview
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.requests import GetRun, ListRuns
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime, to_instant

_RECENT_PERIOD = 7 * DAY
# A submission or an ad hoc run is no date's result, so its failure is listed only for this long.
_UNINDEXED_LOOKBACK = DAY
_FAILURE_STATES = (State.ERROR, State.MISSED)
_MAX_FAILURES = 1000
_MAX_OCCURRENCES = 50_000
_MAX_INCIDENTS = 200
_OUTCOME_ORDER = ("Error", "Aborted", "Missed", "Skipped", "Cancelled", "No run", "Problem", "Late", "Blocked", "Stale")


class IncidentList(UiMessage):
    """List one row for each cause. `is_complete` is false if older ones were omitted."""

    def handle(self, context: UiContext) -> Row:
        session = context.session
        now = to_instant(session.now())
        overview = session.request(GetOverview(with_stalled=True))
        incidents = session.request(ListIncidents(limit=_MAX_INCIDENTS + 1))
        failures = {run.id: run for run in session.request(ListRuns(states=_FAILURE_STATES, limit=_MAX_FAILURES))}
        blocked_names = {run.name for run in overview.delayed}
        rows = [_serialize_stalled_job(view.job, now, overview.user) for view in overview.stalled]
        rows += [
            _serialize_runs([run]) | {"outcome": "Blocked" if get_outcome(run) == "Blocked" else "Late"}
            for run in overview.delayed
            if not run.blocked_by or run.occurrence_slot is None
        ]
        # A run stored by an earlier format can be a cause, although its record has no `occurrence_slot`.
        cause_ids = {incident.cause.run for incident in incidents}
        other_failures = [run for run in failures.values() if run.id not in cause_ids]
        rows += map(_serialize_runs, _group_unindexed_failures(session, other_failures, now - _UNINDEXED_LOOKBACK))
        for incident in incidents[:_MAX_INCIDENTS]:
            if incident.outcome == "Stale":
                rows.append(_serialize_incident(incident) | {"action": "stale"})
                continue
            run = failures.get(incident.cause.run) or _find_run(session, incident.cause.run)
            is_old = bool(run and run.ended and run.ended < now - _RECENT_PERIOD)
            is_old = is_old and blocked_names.isdisjoint(incident.jobs)
            rows.append(_serialize_failure(session, incident, run) | {"is_old": is_old})
        pipeline_by_job = {name: names[0] for names in Dependencies(session).find_pipelines() for name in names}
        for row in rows:
            row["pipeline"] = pipeline_by_job.get(row["name"])
        rows.sort(key=lambda row: (row.get("is_old", False), _rank_outcome(row["outcome"])))
        return {"rows": rows, "is_complete": len(incidents) <= _MAX_INCIDENTS}


def find_superseding_run(session: Session, run: Run) -> Run | None:
    """Return the run that has replaced the ended `run`, if any. A range of Missed slots needs a run for each."""
    if run.active or not run.job:
        return None
    if run.occurrence_slot is None:
        return _find_repetition(session, run) if run.state in _FAILURE_STATES else None
    occurrences = session.request(ListOccurrences([run.name], run.first_date or run.date, run.date, _MAX_OCCURRENCES))
    if run.is_intraday and run.slots == 1:
        occurrences = [occurrence for occurrence in occurrences if occurrence.slot == run.occurrence_slot]
    if not occurrences or any(occurrence.number == run.number for occurrence in occurrences):
        return None
    # If any replacement has failed too, that is the one to report.
    current = max(occurrences, key=lambda occurrence: (occurrence.is_failed, occurrence.number))
    return _find_run(session, current.run) if current.number > run.number else None


def has_job(session: Session, run: Run) -> bool:
    """Return whether `run` belongs to a job that has not been deleted."""
    return bool(run.job and _find_job(session, run.job))


def _find_job(session: Session, name: str) -> Job | None:
    with contextlib.suppress(NotFound, Refused):
        job = session.job(name).view.job
        return None if job.deleted else job
    return None


def _find_run(session: Session, run_id: str) -> Run | None:
    """Return the run `run_id`, or None if it has been purged or the user may not read it."""
    with contextlib.suppress(NotFound, Refused):
        return session.request(GetRun(run_id)) if run_id else None
    return None


def _find_repetition(session: Session, run: Run) -> Run | None:
    """Return the newest run after `run`, which has no occurrence, with the same job, date and parameters."""
    runs = session.request(ListRuns(run.name, date=run.date, limit=_MAX_FAILURES))
    later_runs = (other for other in runs if other.number > run.number and other.state is not State.CANCELLED)
    identity = (run.job, run.is_ad_hoc, run.parameters)
    return next((other for other in later_runs if (other.job, other.is_ad_hoc, other.parameters) == identity), None)


def _group_unindexed_failures(session: Session, failures: list[Run], since: int) -> Iterator[list[Run]]:
    """Yield the unresolved `failures` that have no occurrence and ended after `since`, grouped by name and date."""
    groups: dict[tuple[object, ...], list[Run]] = {}
    for run in failures:
        if run.occurrence_slot is None and (run.ended or 0) >= since:
            groups.setdefault((run.name, run.job, run.date, run.job and run.describe_parameters()), []).append(run)
    for runs in groups.values():
        if not runs[0].job or (has_job(session, runs[0]) and not _find_repetition(session, runs[0])):
            yield runs


def _rank_outcome(outcome: str) -> int:
    return _OUTCOME_ORDER.index(outcome) if outcome in _OUTCOME_ORDER else len(_OUTCOME_ORDER)


def _serialize_runs(runs: list[Run]) -> Row:
    run = runs[0]
    action = "rerun" if run.job and not run.active else None
    return serialize_run(run) | {"key": run.id, "jobs": [run.name], "count": len(runs), "action": action}


def _serialize_incident(incident: Incident) -> Row:
    cause = incident.cause
    return {
        "key": f"{incident.outcome} {cause}",
        "id": cause.run,
        "name": cause.name or cause.table,
        "date": cause.date,
        "outcome": incident.outcome,
        "detail": incident.description,
        "first_date": incident.first_date,
        "last_date": incident.last_date,
        "count": incident.count,
        "jobs": incident.jobs,
    }


def _serialize_failure(session: Session, incident: Incident, run: Run | None) -> Row:
    """Return the row for `incident`, whose cause is `run` unless that does not exist or has been purged."""
    row = _serialize_incident(incident)
    if run:
        run_row = serialize_run(run)
        row = run_row | row | {"detail": run_row["detail"] or incident.description}
    else:
        row |= {"id": None, "has_occurrence": True}
    job = _find_job(session, incident.cause.name)
    if job is None:
        return row | {"job": None, "detail": f"There is no job '{incident.cause.name}' among your jobs."}
    action = "rerun"
    if incident.outcome == State.MISSED and job.ignores_date:
        action = "trigger"
    elif incident.outcome == State.MISSED and incident.first_date != incident.last_date:
        action = "backfill"
    elif incident.outcome == State.MISSED:
        row |= {"date": incident.first_date, "has_occurrence": True}
    return row | {"job": job.key, "action": action, "ignores_date": job.ignores_date}


def _serialize_stalled_job(job: Job, now: int, user: str) -> Row:
    row: Row = {"key": job.key, "name": job.name, "job": job.key, "jobs": [job.name], "detail": job.problem}
    if job.due is None or job.due > now:
        return row | {"outcome": "Problem", "action": "edit" if is_editable(job, user) else None}
    return row | {"outcome": "Missed", "date": to_datetime(job.due, job.options.timezone).date()}
