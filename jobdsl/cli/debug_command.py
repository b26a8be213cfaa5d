"""The command that repeats a run under a debugger."""

import sys

import click

from jobdsl.api.click_options import as_run_flag, date_option
from jobdsl.api.session import Session
from jobdsl.cli.app import complete_job_names, register_command


@register_command("debug", "eod", "eod --date 2027-01-04 --as-run")
@click.argument("name", shell_complete=complete_job_names)
@date_option
@as_run_flag
def debug_run(session: Session, name: str, day: str | None, as_run: bool) -> None:
    """Repeat a job's run in the foreground, and open the debugger where it fails.

    It has the run's date, parameters, inputs and table versions. Table writes go to a copy, and nothing is sent or
    recorded. NAME may also be a run's ID.
    """
    from jobdsl.workers.debugging.launcher import debug_job

    if not debug_job(session, name, day, as_run, relays_input=False):
        sys.exit(1)
