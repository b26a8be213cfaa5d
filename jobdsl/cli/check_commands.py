"""Commands that check or rehearse scripts."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jobdsl.api.click_options import parameter_flag
from jobdsl.api.definition.validation import check_names, read_code
from jobdsl.api.file_kinds import check_file_kind
from jobdsl.api.session import Session
from jobdsl.cli.app import register_command
from jobdsl.cli.list_commands import write_runs
from jobdsl.cli.run_command import SCRIPT_PATH
from jobdsl.errors import Error
from jobdsl.scheduling.clock import get_day_bounds
from jobdsl.triggers import to_datetime
from jobdsl.workers.bodies.main_module import create_main_namespace
from jobdsl.workers.tracebacks import format_exception

if TYPE_CHECKING:
    from jobdsl.lang import Interpreter


@register_command("check", "eod.dos", "--syntax modules/*.dos")
@click.argument("files", type=SCRIPT_PATH, nargs=-1, required=True)
@click.option("--syntax", is_flag=True, help="Only parse; do not resolve names.")
@parameter_flag
def check_files(session: Session, files: tuple[Path, ...], syntax: bool, parameters: dict[str, Any] | None) -> None:
    """Check scripts for errors without running them."""
    failure_count = 0
    for file in files:
        try:
            read_code(file)
            check_names(file, session, parameters or (), syntax, is_strict=True)
        except Error as error:
            failure_count += 1
            click.echo(str(error), err=True)
    click.echo(f"{len(files) - failure_count} of {len(files)} files passed.", err=True)
    sys.exit(1 if failure_count else 0)


@register_command(
    "rehearse",
    "jobs.toml --from 2027-01-04 --until 2027-01-08",
    "jobs.dos --from 2027-01-04T00:00 --until 2027-01-08T23:59 --then 'print getJobReturn(`eod)'",
)
@click.argument("file", type=SCRIPT_PATH)
@click.option("--from", "start", metavar="TIME", required=True, help="The virtual time at which FILE runs.")
@click.option("--until", metavar="TIME", required=True, help="The virtual end time. A date is inclusive.")
@click.option("--then", metavar="CODE", help="Run this at the end, instead of listing the runs.")
def rehearse_file(session: Session, file: Path, start: str, until: str, then: str | None) -> None:
    """Run the jobs of a jobs file, or those that a .dos or .py file creates, on a virtual clock, in a temporary home.

    CODE is script code. After a .py file it may be Python instead, which sees the file's variables and `session`.
    """
    from jobdsl import simulation
    from jobdsl.lang import read_script

    check_file_kind(file, [".dos", ".py", ".toml"], "a script, Python file or jobs file that creates jobs")
    start_instant = session.parse_instant(start, "--from")
    end_instant = session.parse_instant(until, "--until")
    if ":" not in until:
        end_date = to_datetime(end_instant, session.zone).date()
        end_instant = get_day_bounds(end_date, end_date, session.zone)[1]
    if end_instant < start_instant:
        raise click.UsageError("--until is before --from.")
    session.emit_warnings(
        "In a rehearsal, stored tables are copies and no mail is sent, but `shell`, HTTP and file writes are real."
    )
    with simulation.rehearse(session.home, start_instant) as rehearsal, rehearsal.redirect_connections():
        interpreter = rehearsal.session.interpreter
        namespace = None
        if file.suffix.lower() == ".py":
            sys.path[0] = str(file.resolve().parent)
            sys.argv[:] = [str(file)]
            namespace = create_main_namespace()
            namespace["__file__"] = str(file.absolute())
            _run_python(read_code(file), namespace["__file__"], namespace)
        elif file.suffix.lower() == ".toml":
            rehearsal.session.apply(file)
        else:
            interpreter.run(read_script(file), str(file))
        rehearsal.advance_clock(end_instant)
        if then is None:
            write_runs(rehearsal.session.runs(), as_json=False)
        elif namespace is None or _is_script(interpreter, then):
            interpreter.run(then, "--then")
        else:
            _run_python(then, "<python -c>", namespace | {"session": rehearsal.session})


def _is_script(interpreter: Interpreter, code: str) -> bool:
    try:
        interpreter.check(code, "--then")
    except Error:
        return False
    return True


def _run_python(code: str | bytes, filename: str, namespace: dict[str, Any]) -> None:
    try:
        exec(compile(code, filename, "exec"), namespace)
    except SystemExit as error:
        if error.code:
            raise
    except Exception as error:
        raise Error(format_exception(error)) from error
