"""The command group, with the shared options, session handling and error reporting."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from jobdsl.api import click_command
from jobdsl.errors import Error
from jobdsl.version import VERSION

if TYPE_CHECKING:
    from jobdsl.api.session import Session

Command = Callable[..., Any]

# Imported in order until one defines the command, so the most frequently used come first.
_MODULES = (
    "run_command",
    "list_commands",
    "daemon_commands",
    "schedule_commands",
    "rerun_commands",
    "control_commands",
    "check_commands",
    "debug_command",
    "jobfile",
    "import_command",
    "ui",
    "listen",
    "kernels",
)


def _store_option(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"jobdsl.{option.name}"] = value


def _add_shared_options(function: Command) -> Command:
    home = click.option("--home", metavar="DIR", expose_value=False, callback=_store_option, help="The home to use.")
    user = click.option(
        "--user", metavar="NAME", expose_value=False, callback=_store_option, help="Log in as this user."
    )
    return home(user(function))


class _Group(click.Group):
    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        for module in _MODULES:
            if name not in self.commands:
                importlib.import_module(f"jobdsl.cli.{module}")
        return super().get_command(context, name)

    def list_commands(self, context: click.Context) -> list[str]:
        for module in _MODULES:
            importlib.import_module(f"jobdsl.cli.{module}")
        return super().list_commands(context)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Error as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}" if error.filename else str(error)
            ) from error


@click.group(cls=_Group, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="jobdsl")
@_add_shared_options
@click.pass_context
def main(context: click.Context) -> None:
    """Schedule functions, scripts and notebooks, with no server to install.

    With no command, jobdsl starts a REPL. It exits with 0 on success, 1 on an error and 2 on a usage error.
    """
    if context.invoked_subcommand is None:
        from jobdsl.cli.repl import run_repl

        with open_session(lasting=True) as session:
            run_repl(session)


def get_home_option() -> str | None:
    """Return the value of --home, which may precede or follow the command name."""
    return click.get_current_context().meta.get("jobdsl.home")


def get_user_option() -> str | None:
    """Return the value of --user, or else of JOBDSL_USER."""
    return click.get_current_context().meta.get("jobdsl.user") or os.environ.get("JOBDSL_USER")


@contextlib.contextmanager
def open_session(lasting: bool) -> Iterator[Session]:
    """Yield a session on the home from --home, logged in as the user from --user. See `connect` for `lasting`."""
    from jobdsl.api.session import connect  # Scripts that use no jobs skip this import.

    with connect(get_home_option(), lasting=lasting) as session:
        if user := get_user_option():
            session.login(
                user, os.environ.get("JOBDSL_PASSWORD") or click.prompt("Password", hide_input=True, err=True)
            )
        yield session


def register_sessionless_command(name: str, *examples: str) -> Callable[[Command], click.Command]:
    """Return a decorator that registers the command `name`, with the shared options and `examples`."""
    epilog = "\b\nExamples:\n" + "\n".join(f"  jobdsl {name} {example}".rstrip() for example in examples or [""])
    return lambda function: main.command(name, cls=click_command.Command, epilog=epilog)(_add_shared_options(function))


def register_command(name: str, *examples: str, lasting: bool = False) -> Callable[[Command], click.Command]:
    """Return a decorator that registers the command `name` and passes it a session as its first argument."""

    def register(function: Command) -> click.Command:
        @functools.wraps(function)
        def call_with_session(**arguments: Any) -> Any:
            with open_session(lasting) as session:
                return function(session, **arguments)

        return register_sessionless_command(name, *examples)(call_with_session)

    return register


def complete_job_names(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the job names that start with `prefix`, for shell completion."""
    from jobdsl.api.session import connect

    with contextlib.suppress(Error), connect(context.meta.get("jobdsl.home"), lasting=False) as session:
        views = session.jobs(f"{prefix}%") if session.home.store.exists() else []
        return [view.job.name for view in views if prefix or not view.job.is_dormant]
    return []


json_flag = click.option("--json", "as_json", is_flag=True, help="Write JSON.")
