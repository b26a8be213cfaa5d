"""The command that imports the jobs of another scheduler."""

import sys
from pathlib import Path

import click

from jobdsl.api.click_options import EXISTING_FILE
from jobdsl.api.crontab.importer import import_crontab
from jobdsl.api.crontab.parser import MAX_CRONTAB_BYTES
from jobdsl.api.file_kinds import check_file_kind
from jobdsl.api.listing_rows import build_job_row, describe_schedule
from jobdsl.api.session import Session
from jobdsl.cli.app import json_flag, register_command
from jobdsl.cli.output import write_json, write_rows


@register_command("import", "--crontab crontab.txt --dry-run", "--crontab -", "ServiceJobData.xml")
@click.argument("file", type=EXISTING_FILE, required=False)
@click.option(
    "--crontab",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="A crontab, or - for standard input. Exits with 1 if a line cannot be imported.",
)
@click.option("--dry-run", is_flag=True, help="With --crontab: list the jobs without creating them.")
@json_flag
def import_jobs(session: Session, file: Path | None, crontab: str | None, dry_run: bool, as_json: bool) -> None:
    """Create a job for each line of a crontab, or merge the service jobs of a Moqui XML file into the home."""
    if crontab and not file:
        _import_crontab(session, crontab, dry_run, as_json)
    elif file and not (crontab or dry_run):
        rows = [{"change": handle.change, **build_job_row(handle.view)} for handle in session.import_jobs(file)]
        write_rows(rows, ("name", "change", "status", "schedule", "next_slot"), as_json, "", ["problem"])
    else:
        raise click.UsageError("Specify either a Moqui XML file, or --crontab FILE and optionally --dry-run.")


def _import_crontab(session: Session, filename: str, dry_run: bool, as_json: bool) -> None:
    check_file_kind(Path(filename), [".cron", ".crontab"], "a crontab")
    with click.open_file(filename, "rb") as stream:
        content = stream.read(MAX_CRONTAB_BYTES + 1)
    imported, rejected = import_crontab(session, content, None if filename == "-" else Path(filename), dry_run)
    if as_json:
        write_json([{"line": number, "change": job.change, **build_job_row(job.view)} for number, job in imported])
    for line_number, result in () if as_json else imported:
        job = result.view.job
        summary = f"line {line_number}: {job.name} ({result.change}): {describe_schedule(job)}, {job.options.timezone}"
        click.echo("\n  ".join([summary, *result.changes]))
    for line_number, reason in rejected:
        click.echo(f"line {line_number} is not imported. {reason}", err=True)
    if not imported:
        click.echo("The crontab has no line that can be a job.", err=True)
    elif dry_run:
        click.echo("This was a dry run, so nothing was changed.", err=True)
    else:
        click.echo("Now remove the imported lines from cron (crontab -e), or each will run twice.", err=True)
    sys.exit(1 if rejected else 0)
