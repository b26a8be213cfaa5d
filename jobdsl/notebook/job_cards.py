"""Cards for jobs and runs."""

import re
import shlex
from collections.abc import Mapping

from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.api.listing_rows import build_run_row, describe_job_dates, describe_schedule, format_usage
from jobdsl.api.provenance import compare_with_baseline, describe_provenance, format_parameters
from jobdsl.api.reruns import format_planned_runs
from jobdsl.api.session import Session
from jobdsl.dashboard.incidents import find_superseding_run, has_job
from jobdsl.dashboard.links import build_page_url
from jobdsl.dashboard.pipelines import find_blocking_jobs
from jobdsl.dashboard.serializers import clean_log, format_job_options, get_outcome, strip_ansi_codes
from jobdsl.display.text import format_job_status
from jobdsl.errors import NotFound
from jobdsl.home import FIRST_RUN_SUFFIX
from jobdsl.notebook.cards import Card, CardField, Section, truncate_middle
from jobdsl.notebook.hints import replace_commands_with_magics
from jobdsl.scheduling import requests
from jobdsl.scheduling.records import Run, format_run_id
from jobdsl.scheduling.states import State
from jobdsl.triggers import format_instant

_MAX_LIST_ITEMS = 10
_MAX_PLANNED_RUNS = 50
_MAX_NOTIFICATIONS = 500


def build_job_card(handle: JobHandle) -> Card:
    """Return a card with the schedule, next slots, options and latest changes of the job of `handle`."""
    job = handle.view.job
    zone = job.options.timezone
    fields = [
        CardField("Schedule", describe_schedule(job)),
        CardField("Zone", zone),
        CardField("Next", "\n".join(format_instant(slot, zone) for slot in handle.view.next_slots)),
        CardField("File", job.file),
        CardField("Directory", job.directory),
        CardField("Options", _format_assignments(format_job_options(job))),
        CardField("Parameters", _format_assignments(format_parameters(job))),
        CardField("Changed", "\n".join(handle.changes)),
        CardField(
            "Latest run",
            format_run_id(job.latest_run, [job.name]),
            build_page_url(handle.session.home, run=job.latest_run),
        ),
        CardField("Attention", describe_job_dates(handle.view)),
        CardField("Problem", replace_commands_with_magics(job.problem)),
    ]
    badges = [handle.change or format_job_status(handle.view.status)]
    if job.paused:
        badges.append("paused")
    return Card(job.name, badges, fields, handle=handle, link=build_page_url(handle.session.home, job=job.key))


def build_run_card(handle: RunHandle) -> Card:
    """Return a card with the state, times and first error line of the run of `handle`."""
    run = handle.record()
    zone = run.options.timezone
    seconds = build_run_row(run)["seconds"]
    usage = format_usage(run)
    fields = [
        CardField("Date", str(run.date)),
        CardField("Slot", format_instant(run.slot, zone) if run.slot else ""),
        CardField("Started", format_instant(run.started, zone) if run.started else ""),
        CardField("Took", "" if seconds is None else f"{seconds:,.2f} s"),
        CardField("Peak memory", usage["memory"]),
        CardField("CPU time", usage["cpu"]),
        CardField("Attempt", str(run.attempt) if run.attempt > 1 else ""),
        CardField("Parameters", _format_assignments(format_parameters(run))),
        CardField("Files", "\n".join(run.files)),
        CardField("Stale", run.stale and f"{run.stale}. To run it again: `%rerunJob --stale`."),
        CardField("Waits", run.held_by),
        CardField("Error" if run.state is State.ERROR else "Reason", strip_ansi_codes(run.error).partition("\n")[0]),
    ]
    link = build_page_url(handle.session.home, run=run.id)
    return Card(run.id, [get_outcome(run), *_list_marks(run)], fields, handle=handle, link=link)


def build_submission_card(handle: RunHandle) -> Card:
    """Return a card for the newly submitted run of `handle`."""
    run = handle.record()
    fields = [
        CardField("Date", str(run.date) if run.job else ""),
        CardField("Parameters", _format_assignments(format_parameters(run)) if run.is_ad_hoc else ""),
        CardField("Follow", f"%getJobMessage {shlex.quote(run.id)} -f"),
    ]
    link = build_page_url(handle.session.home, run=run.id)
    return Card(run.id, ["submitted", *_list_marks(run)], fields, handle=handle, link=link)


def build_plan_card(session: Session, title: str, plan: requests.BackfillPlan, is_dry_run: bool) -> Card:
    """Return a card named `title` with the planned runs of `plan`, a backfill or re-run, and those that it started."""
    lines = format_planned_runs(plan, _MAX_PLANNED_RUNS)
    fields = [
        CardField("Plan", _join_truncated(lines, len(plan.planned), "\n") or "Nothing is left to run."),
        CardField("Runs", _join_truncated(plan.runs[:_MAX_LIST_ITEMS], len(plan.runs), ", ")),
        CardField("Released", _join_truncated(plan.released[:_MAX_LIST_ITEMS], len(plan.released), ", ")),
    ]
    badges = ["submitted"] if plan.runs else []
    if is_dry_run:
        badges = ["dry run"]
    return Card(title, badges, fields, handle=plan, link=build_page_url(session.home))


def build_run_report(session: Session, handle: RunHandle) -> Card:
    """Return the full report for the run of `handle`: results, log, changes, source and packages."""
    # It imports NumPy and Arrow, which would delay `%load_ext`.
    from jobdsl.notebook.results import build_result_sections

    card = build_run_card(handle)
    run = handle.record()
    for relation, others in find_blocking_jobs(session, run).items():
        card.fields.append(CardField(relation.replace("_", " ").capitalize(), ", ".join(job["name"] for job in others)))
    if superseding_run := find_superseding_run(session, run):
        card.fields.append(
            CardField(
                "Run again as",
                f"{superseding_run.id} ({get_outcome(superseding_run)})",
                build_page_url(session.home, run=superseding_run.id),
            )
        )
    elif run.state is not State.FINISHED:
        card.fields.append(CardField("Next", _find_remediation_hint(session, run)))
    if run.job and has_job(session, run):
        card.fields.append(CardField("Job", describe_job_dates(session.job(run.job).view)))
    card.fields += [CardField(label, "\n".join(lines)) for label, lines in describe_provenance(handle).items()]
    comparison = compare_with_baseline(handle)
    results = build_result_sections(session, handle)
    sections = [
        *results,
        Section(
            "Log",
            truncate_middle(_read_log(handle)),
            is_collapsed=any(section.title == "Notebook" for section in results),
        ),
        comparison and Section(comparison.title, truncate_middle(comparison.text)),
        Section("Source", truncate_middle(handle.source().strip()), is_collapsed=True),
        Section(
            "Packages", ", ".join(f"{name} {version}" for name, version in run.packages.items()), is_collapsed=True
        ),
    ]
    card.sections = [section for section in sections if section and section.text]
    return card


def _list_marks(run: Run) -> list[str]:
    return [mark for mark, applies in (("ad hoc", run.is_ad_hoc), ("stale", run.stale)) if applies]


def _join_truncated(strings: list[str], count: int, separator: str) -> str:
    omitted_count = count - len(strings)
    return separator.join([*strings, f"and {omitted_count:,} more"] if omitted_count > 0 else strings)


def _find_remediation_hint(session: Session, run: Run) -> str:
    notifications = session.request(requests.ListNotifications(limit=_MAX_NOTIFICATIONS))
    run_id = run.id.removesuffix(FIRST_RUN_SUFFIX)
    step = next((notification.next_step for notification in reversed(notifications) if notification.run == run_id), "")
    # Remove the reference to the log, which this card includes.
    return re.sub(r"^See `.*?`\.\s*", "", replace_commands_with_magics(step))


def _read_log(handle: RunHandle) -> str:
    try:
        return clean_log(handle.log()).rstrip()
    except NotFound as error:
        return str(error)


def _format_assignments(strings: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in strings.items())
