"""Commands that export jobs to a TOML file and apply one."""

from pathlib import Path

import click

from jobdsl.api.jobfile import apply_jobs, export_jobs
from jobdsl.api.session import Session
from jobdsl.cli.app import complete_job_names, json_flag, register_command
from jobdsl.cli.output import write_json


@register_command("export", "jobs.toml", "eod.toml load report")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, shell_complete=complete_job_names)
def export_job_file(session: Session, file: Path, names: tuple[str, ...]) -> None:
    """Write your jobs, or those in NAMES, to a TOML file, and their functions and cells to source files."""
    exported = export_jobs(session, file, names)
    count = len(exported.jobs)
    sources = exported.files
    source_location = f", with their source in {file.with_name(sources[0].parent.name)}" if sources else ""
    omitted = f" Not exported: {', '.join(exported.left_out)}." if exported.left_out else ""
    click.echo(f"Wrote {count} job{'' if count == 1 else 's'} to {file}{source_location}.{omitted}")


@register_command("apply", "jobs.toml --dry-run", "jobs.toml --prune")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="List the changes without applying them.")
@click.option("--prune", is_flag=True, help="Delete the jobs that this file created and no longer lists.")
@click.option(
    "--replace", is_flag=True, help="Also replace jobs of these names that were created in another directory."
)
@json_flag
def apply_job_file(session: Session, file: Path, as_json: bool, **flags: bool) -> None:
    """Synchronize the home's jobs with a TOML file. All jobs are validated, then changed in one commit."""
    rows = apply_jobs(session, file, **flags)
    if as_json:
        write_json([row._asdict() for row in rows])
        return
    for name, change, details in rows:
        click.echo("\n  ".join([f"{name}: {change}", *details]))
    if flags["dry_run"] or not rows:
        click.echo("This was a dry run, so nothing was changed." if rows else f"{file} has no jobs.", err=True)
