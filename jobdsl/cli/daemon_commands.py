"""Commands about the home and the process that hosts it."""

import getpass
import os
import socket
import sys
import time
from pathlib import Path

import click
import msgspec

from jobdsl.api.session import Session
from jobdsl.cli.app import get_home_option, json_flag, register_command, register_sessionless_command
from jobdsl.cli.output import write_json
from jobdsl.errors import Error
from jobdsl.home import PROJECT_DIRECTORY, Home
from jobdsl.host import autostart as units
from jobdsl.host.identity import adopt_copy, find_original
from jobdsl.host.lock import wait_for_host_exit
from jobdsl.host.persistence_checks import (
    PersistenceStatus,
    check_persistence,
    claim_persistence_notice,
    format_persistence_warning,
)
from jobdsl.scheduling.requests import Status, Stop
from jobdsl.triggers import format_instant, to_datetime
from jobdsl.workers import make_pools

_SETTINGS_TEMPLATE = """\
# Each setting can be overridden by JOBDSL_<NAME>.
# workers = 2          # concurrent runs; by default, the number of cores
# background = true    # keep a background process while work is pending
# modules = "modules"  # where `use` looks, besides the script's directory
# data = "data"        # the location of stored tables
# notify = ["jsons://alerts.example.com/hook"]  # Apprise URLs that get every notification
# smtp = "mail.example.com:587"                 # its password is SMTP_PASSWORD in the file `env`
# smtp_sender = "jobs@example.com"
# heartbeat = "https://monitor.example.com/ping"  # called every minute while the scheduler is healthy
# keep_alive = false   # keep a Jupyter server from being culled while work is pending
"""
_SHUTDOWN_TIMEOUT_SECONDS = 30.0
_ROLE_DESCRIPTIONS = {
    "in-process": "inside a notebook or program",
    "background": "in the background",
    "serve": "jobdsl serve",
}


@register_command("init", "", "~/research")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path), default=".")
def init_home(session: Session, directory: Path) -> None:
    """Create a home for a project directory and its subdirectories."""
    home = Home((directory / PROJECT_DIRECTORY).resolve())
    home.create()
    for path, text in ((home.settings_file, _SETTINGS_TEMPLATE), (home.path / ".gitignore", "*\n")):
        if not path.exists():
            path.write_text(text)
    click.echo(home.path)


@register_sessionless_command("serve")
@click.option("--until-idle", is_flag=True, help="Wait for the current host to exit; exit when nothing is pending.")
def serve_home(until_idle: bool) -> None:
    """Run the scheduler in the foreground, until Ctrl-C or SIGTERM."""
    from jobdsl.host import serve as serving  # It loads DuckDB.

    # No session is opened: it would log in as JOBDSL_USER, which a standby inherits.
    home = Home.find(get_home_option())
    if until_idle:
        serving.run_standby(home, make_pools)
        return
    click.echo(f"Serving {home.path}", err=True)
    serving.serve(home, make_pools)
    click.echo("Stopped serving. `jobdsl status` shows whether another scheduler is running.", err=True)


@register_command("start", lasting=True)
def start_scheduler(session: Session) -> None:
    """Start the scheduler in the background, as after a stop or a reboot."""
    if not session.home.settings.background:
        raise Error("The setting `background` is off. Run the scheduler in the foreground, with `jobdsl serve`.")
    if original_path := adopt_copy(session.home):
        session.emit_warnings(f"This home was a copy of {original_path}, and now runs its jobs independently.")
    status = session.status()
    if status.fault:
        raise Error(status.fault)
    click.echo("Started." if status.pending else "Nothing is pending, so no scheduler is needed.")
    warning = format_persistence_warning(session.home) if status.pending and status.role != "serve" else ""
    if warning and claim_persistence_notice(session.home):
        session.emit_warnings(warning)


@register_command("stop", "", "--wait")
@click.option("--wait", is_flag=True, help="Wait until the active runs have ended, as before a backup.")
def stop_scheduler(session: Session, wait: bool) -> None:
    """Stop the scheduler after the runs in progress finish. Queued work is preserved."""
    if find_original(session.home):
        click.echo("No scheduler was running.")
        return
    last_status = session.status()
    was_running = last_status.scheduling or last_status.standby or last_status.state == "draining"
    session.request(Stop())
    # Without a background process, only this command can supervise the runs.
    if wait or (last_status.pid == os.getpid() and not session.home.settings.background):
        if last_status.running:
            click.echo(f"Waiting for {_format_run_count(last_status.running)} in progress.", err=True)
        last_status = _wait_until_drained(session)
    session.close()
    if wait and last_status.role != "in-process":
        wait_for_host_exit(session.home, _SHUTDOWN_TIMEOUT_SECONDS, last_status.pid)
    click.echo("Stopped." if was_running else "No scheduler was running.")
    if last_status.running:
        click.echo(
            f"The scheduler ends after {_format_run_count(last_status.running)} in progress. "
            "`jobdsl cancel` ends a run."
        )
    if last_status.paused:
        click.echo(f"{_format_run_count(last_status.paused)} paused: `jobdsl resume` or `jobdsl cancel` ends that.")


def _wait_until_drained(session: Session) -> Status:
    while not (status := session.status()).scheduling:
        if not status.running and status.state != "draining":
            return status
        time.sleep(0.1)
    raise Error("Another program has restarted the scheduler. Close that program, then run `jobdsl stop` again.")


@register_command("repair")
def repair_store(session: Session) -> None:
    """Recover a home whose write-ahead log is corrupt, truncated or missing."""
    from jobdsl.host.serve import repair_home  # These two load DuckDB.
    from jobdsl.scheduling.store.wal import LostCommits

    if not (fault := session.status().fault):
        click.echo("The store is intact. Nothing was changed.")
        return
    # A repair stops the host, which recovers from any other fault automatically.
    if not fault.endswith(LostCommits.REMEDY):
        raise Error(f"Nothing was changed, because `repair` does not apply to this error: {fault}")
    session.close()
    backup_path = repair_home(session.home)
    click.echo("Repaired." + (f" The damaged log is kept as {backup_path}." if backup_path else ""))
    click.echo(
        "The newest jobs and outcomes may be missing, and a slot whose record was lost can run again. "
        "Check `jobdsl jobs` and `jobdsl runs`, and then run `jobdsl start`."
    )


@register_command("status", "", "--json")
@json_flag
def show_status(session: Session, as_json: bool) -> None:
    """Show the scheduler's health. Exits with 1 if due work is not being done, or an alert is undelivered."""
    state = session.status()
    # The persistence of a host in another container cannot be inspected from this one.
    persistence = check_persistence(session.home, state.pid) if state.machine == socket.gethostname() else {}
    if as_json:
        fields = msgspec.structs.asdict(state)
        for name in ("last_tick", "next_slot", "next_event"):
            fields[name] = to_datetime(fields[name], session.zone) if fields[name] else None
        survives = {event: persistence_status.survives for event, persistence_status in persistence.items()}
        write_json({"home": str(session.home.path), **fields, "stalled": state.is_stalled, "survives": survives})
    else:
        for label, text in _build_status_fields(session, state, persistence).items():
            if text:
                click.echo(f"{label:<11}{text}")
        for problem in state.problems:
            if problem != state.fault:
                click.echo(f"{'Problem':<11}{problem}")
    sys.exit(1 if state.problems or state.fault else 0)


def _build_status_fields(
    session: Session, state: Status, persistence: dict[str, PersistenceStatus]
) -> dict[str, object]:
    queue = f"{state.running} running, {state.queued} queued, {state.held} held, {state.paused} paused"
    host = f"process {state.pid} on {state.machine}, {_ROLE_DESCRIPTIONS[state.role]}"
    if state.state == "draining":
        host += "; stopped, and ends after the runs in progress"
    elif not state.scheduling:
        host = "none"
    return {
        "Home": session.home.path,
        "Host": host,
        "Standby": state.standby and f"process {state.standby}",
        "Last tick": state.last_tick and format_instant(state.last_tick, session.zone),
        "Queue": state.workers and f"{queue}; {state.workers} workers{'; SUSPENDED' if state.suspended else ''}",
        "Next slot": state.next_slot and f"{format_instant(state.next_slot, session.zone)} {state.next_job}",
        "Unread": state.unread and f"{state.unread} notifications; see `jobdsl notifications`",
        **{event.capitalize(): persistence_status.text for event, persistence_status in persistence.items()},
        "Fault": state.fault,
        "Log": state.fault and session.home.log_file,
    }


@register_command("autostart", "", "--jupyter", "--print", "--remove")
@click.option("--jupyter", is_flag=True, help="Start with the Jupyter server, as on JupyterHub or in a container.")
@click.option("--print", "only_print", is_flag=True, help="Print the unit and change nothing.")
@click.option("--remove", is_flag=True, help="Remove the autostart entry.")
@click.option("--folder", "directory", type=click.Path(file_okay=False, path_type=Path), help="The unit's directory.")
def configure_autostart(
    session: Session, jupyter: bool, only_print: bool, remove: bool, directory: Path | None
) -> None:
    """Configure systemd, launchd or Jupyter to start this home's scheduler after a reboot."""
    home = session.home
    if jupyter and (only_print or directory):
        raise click.UsageError("--print and --folder are for a unit, not for --jupyter.")
    if jupyter and remove:
        units.get_jupyter_entry(home).unlink(missing_ok=True)
        click.echo(f"The Jupyter server no longer starts {home.path}")
    elif jupyter:
        home.create()
        click.echo(f"Installed {units.install_for_jupyter(home)}")
        click.echo("The scheduler starts with the Jupyter server from its next start, if jobdsl is installed there.")
    elif only_print:
        click.echo(units.render_unit(home), nl=False)
    elif remove:
        click.echo(f"Removed {units.remove_unit(home, directory)}\nA running scheduler continues until `jobdsl stop`.")
    else:
        path = units.install_unit(home, directory)
        description = _describe_autostart(directory is None)
        click.echo(f"Installed {path}\n{description}\nTo start it now: {units.format_start_command(path)}")


def _describe_autostart(may_enable_lingering: bool) -> str:
    if units.IS_MAC:
        return "It starts when you log in."
    if units.is_lingering_enabled() or (may_enable_lingering and units.enable_lingering()):
        return "Lingering is on, so it starts at boot and continues after a logout."
    if not units.has_systemd():
        return (
            "But systemd is not running here, and lingering is off, so nothing starts it. "
            "Under JupyterHub or in a container, use `jobdsl autostart --jupyter`."
        )
    return (
        "Lingering is off, so it starts only when you log in, and JOBS STOP WHEN YOU LOG OUT. "
        f"Have an administrator run: loginctl enable-linger {getpass.getuser()}"
    )


def _format_run_count(count: int) -> str:
    return f"{count} run{'' if count == 1 else 's'}"
