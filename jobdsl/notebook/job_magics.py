"""The magics that schedule files and edit, run, export and apply jobs. Each takes the session as its first argument."""

from pathlib import Path
from typing import Any

import click

from jobdsl.api.click_options import (
    EXISTING_FILE,
    body_arguments,
    build_job_changes,
    downstream_flag,
    dry_run_flag,
    edit_flags,
    environment_flags,
    job_flags,
    parameter_flag,
    require_body,
    schedule_flags,
    submit_flags,
)
from jobdsl.api.reruns import add_rerun_flags, force_flag, request_rerun
from jobdsl.api.session import Session
from jobdsl.dashboard.open_notebook import find_open_notebook
from jobdsl.display.text import format_count
from jobdsl.errors import Error
from jobdsl.notebook.argument_parser import name_argument
from jobdsl.notebook.cards import Card, CardField
from jobdsl.notebook.job_cards import build_job_card, build_plan_card, build_submission_card

_file_argument = click.argument("file", type=EXISTING_FILE)


@name_argument
@body_arguments
@schedule_flags
@job_flags
@environment_flags
def schedule_file(session: Session, name: str, file: Path | None, **options: Any) -> Card:
    """Schedule a notebook, .py, .dos or .sh file, which is read afresh at each run, or a shell command.

    %scheduleJob report report.ipynb --at 18:00 --on mon-fri
    """
    return build_job_card(session.schedule(name, require_body(file, options), **options))


@click.argument("name", default="")
@schedule_flags
@job_flags
@environment_flags
def schedule_notebook(session: Session, name: str, **options: Any) -> Card:
    """Schedule this notebook, to run in its own directory: %scheduleNotebook --at 17:30

    NAME defaults to the file's name. Each run reads the saved file.
    """
    calling_notebook = session.notebook_guard.get_notebook()
    path = Path(calling_notebook.path) if calling_notebook else find_open_notebook()
    if path is None:
        raise Error("This kernel's notebook file was not found. Save it, or name it: %scheduleJob NAME FILE --at TIME")
    options["directory"] = options.get("directory") or path.parent
    card = schedule_file(session, name or path.stem, path, **options)
    card.warnings.append(f"Each run reads the saved file, so save {path.name} after you change it.")
    return card


@body_arguments
@click.option("--name", default="", help="The requested run ID. Default: the file's name.")
@submit_flags
def submit_file(session: Session, file: Path | None, **options: Any) -> Card:
    """Run a notebook, .py, .dos or .sh file, or a shell command, now, in the background."""
    return build_submission_card(session.submit(require_body(file, options), **options))


@name_argument
@edit_flags
def edit_job(session: Session, name: str, **options: Any) -> Card:
    """Change the specified options, and keep the others: %editJob eod --at 17:30 --unset retries"""
    return build_job_card(session.job(name).update(**build_job_changes(options)))


@name_argument
@parameter_flag
@click.option("--date", "day", metavar="DATE", help="The run's date. Default: today.")
@downstream_flag
def run_job(session: Session, name: str, parameters: dict[str, Any] | None, day: str | None, downstream: bool) -> Card:
    """Run a job now, outside its schedule. With other parameters than the job's, the run is ad hoc."""
    run_id = session.job(name).parameters(parameters or {}).run(day, downstream=downstream)
    return build_submission_card(session.get_run(run_id, latest=False))


@click.argument("name", default="")
@add_rerun_flags
def rerun_job(session: Session, name: str, **flags: Any) -> Card:
    """Run a job's slots again, even those that succeeded. NAME can also be a run's ID.

    %rerunJob load --date 2027-01-04 --downstream

    %rerunJob --stale
    """
    name = name.removeprefix("`")
    return build_plan_card(session, name or "Stale results", request_rerun(session, name, **flags), flags["dry_run"])


@name_argument
@click.option("--from", "first", metavar="DATE", required=True, help="The first day.")
@click.option("--until", "last", metavar="DATE", required=True, help="The last day.")
@downstream_flag
@force_flag
@dry_run_flag
def backfill_job(session: Session, name: str, first: str, last: str, **flags: bool) -> Card:
    """Run the past slots that have not succeeded, oldest first, in the background."""
    job = session.job(name)
    return build_plan_card(session, job.get_name(), job.backfill(first, last, **flags), flags["dry_run"])


@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
def export_jobs(session: Session, file: Path, names: tuple[str, ...]) -> Card:
    """Write your jobs, or those named, to a TOML file. The source of functions and cells goes beside it."""
    exported = session.export(file, names)
    sources = (str(source.relative_to(exported.path.parent)) for source in exported.files)
    fields = [
        CardField("Jobs", ", ".join(exported.jobs) or "None"),
        CardField("Source", "\n".join(sources)),
        CardField("Not exported", ", ".join(exported.left_out)),
    ]
    return Card(str(file), ["needs attention" if exported.left_out else "exported"], fields)


@_file_argument
@click.option("--dry-run", is_flag=True, help="Only report what would change.")
@click.option("--prune", is_flag=True, help="Delete the jobs that this file once made and no longer has.")
@click.option("--replace", is_flag=True, help="Also replace jobs of these names that were made in another directory.")
def apply_jobs(session: Session, file: Path, **flags: bool) -> Card:
    """Make the home's jobs match a TOML file. Everything is checked first, and then changed in one commit."""
    changes = session.apply(file, **flags)
    fields = [CardField(name, "\n".join([change, *details])) for name, change, details in changes]
    return Card(f"{file}, {format_count(len(changes), 'job')}", ["dry run" if flags["dry_run"] else "applied"], fields)
