"""The command that runs a script."""

import functools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jobdsl.api.file_kinds import check_file_kind
from jobdsl.cli.app import get_home_option, get_user_option, open_session, register_sessionless_command
from jobdsl.environment import RUN_VARIABLE
from jobdsl.home import Home
from jobdsl.host.pause_lock import delay_pause

if TYPE_CHECKING:
    from jobdsl.api.session import Session
    from jobdsl.lang import Interpreter

SCRIPT_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)


@register_sessionless_command("run", "eod.dos", "-c 'print sum 1..10'")
@click.argument("file", type=SCRIPT_PATH, required=False)
@click.option("-c", "code", metavar="CODE", help="Run this code instead of a file.")
def run_script(file: Path | None, code: str | None) -> None:
    """Run a script. Only `print` writes to stdout."""
    from jobdsl.lang import read_script

    if (file is None) == (code is None):
        raise click.UsageError("Specify either a file or -c CODE.")
    if file:
        check_file_kind(file, [".dos"], "a script")
    # In an ASCII locale, non-ASCII bytes arrive as surrogates.
    text = read_script(file) if file else (code or "").encode(errors="surrogateescape").decode(errors="replace")
    with ExitStack() as stack:
        _create_interpreter(stack).run(text, str(file or "-c"))


def _create_interpreter(stack: ExitStack) -> Interpreter:
    """Return an interpreter that opens its session on `stack` only if the script uses jobs or a login is required."""
    from jobdsl.lang import Interpreter
    from jobdsl.values.context import Context

    home = Home.find(get_home_option())
    click_context = click.get_current_context()

    @functools.cache
    def connect() -> Session:
        with click_context.scope(cleanup=False):  # The script may connect from another thread.
            session = stack.enter_context(open_session(lasting=False))
        session.interpreter = interpreter
        return session

    interpreter = Interpreter(Context(home.path, home.data, [home.modules], connect=connect))
    if token := os.environ.get(RUN_VARIABLE):
        interpreter.context.uninterruptible = functools.partial(delay_pause, Home.find(), token)
    if get_user_option():
        connect()
    return interpreter
