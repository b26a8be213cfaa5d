"""Checks of whether jobs survive a logout, a reboot or culling in this environment, with a remedy where not."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from jobdsl.home import Home
from jobdsl.host import autostart

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container")
_LINGER_COMMAND = "`loginctl enable-linger`"


class PersistenceStatus(NamedTuple):
    """Whether jobs survive an event, and a sentence for the user that includes any remedy."""

    survives: bool
    text: str


_BROWSER_LOGOUT = PersistenceStatus(True, "Jobs go on, unless the hub stops servers at logout.")
_CONTAINER_STOPS = PersistenceStatus(
    False, "Jobs stop when this container does, unless another one runs `jobdsl serve`."
)
_CONTAINER_RESTARTS = "After a restart, they need `jobdsl serve` as its command, or `jobdsl autostart --jupyter`."
_SERVER_RESTARTS = "After a restart of your server, jobs run only if you set up `jobdsl autostart --jupyter`."
_NO_BACKGROUND = PersistenceStatus(
    False, "`background` is off, so jobs run only while a notebook or `jobdsl serve` is open."
)


def check_persistence(home: Home, host_pid: int | None = None) -> dict[str, PersistenceStatus]:
    """Return the status for each event: "logout", "reboot" and, under JupyterHub, "culling".

    `host_pid` defaults to this process.
    """
    if "JUPYTERHUB_USER" in os.environ or "JUPYTERHUB_API_URL" in os.environ:
        return {
            "culling": _check_culling(home),
            "logout": _BROWSER_LOGOUT,
            "reboot": _check_restart(home, _SERVER_RESTARTS),
        }
    is_container = any(Path(file).exists() for file in _CONTAINER_FILES) or any(map(os.getenv, _CONTAINER_VARIABLES))
    if is_container and not autostart.has_systemd():
        return {"logout": _CONTAINER_STOPS, "reboot": _check_restart(home, _CONTAINER_RESTARTS)}
    has_unit = autostart.get_unit_path(home).exists()
    if not (home.settings.background or has_unit):
        return {"logout": _NO_BACKGROUND, "reboot": _check_reboot(has_unit)}
    return {"logout": _check_logout(has_unit, host_pid or os.getpid()), "reboot": _check_reboot(has_unit)}


def format_persistence_warning(home: Home) -> str:
    """Return a warning about the events that will stop the jobs of `home`, or an empty string."""
    return " ".join(status.text for status in check_persistence(home).values() if not status.survives)


def format_background_message(home: Home) -> str:
    """Return the message that is shown when a user first leaves work pending in `home`."""
    message = "Jobs go on in a background process when this one ends (`jobdsl stop` ends it)."
    return f"{message} {format_persistence_warning(home)}".strip()


def claim_persistence_notice(home: Home) -> bool:
    """Return True only the first time that it is called for `home`, so that the notice is shown once."""
    try:
        (home.path / "persistence-notice").touch(exist_ok=False)
    except OSError:
        return False
    return True


def _check_culling(home: Home) -> PersistenceStatus:
    if home.settings.keep_alive and autostart.get_jupyter_entry(home).exists():
        return PersistenceStatus(
            False,
            "On most JupyterHubs jobs stop when your server does. `keep_alive` keeps it from being culled as idle "
            "while work is pending, but not from a limit on its age.",
        )
    return PersistenceStatus(
        False,
        "On most JupyterHubs jobs stop when your server does, as when it is culled for being idle. To prevent that, "
        "if your administrator agrees, set `keep_alive = true` and run `jobdsl autostart --jupyter`.",
    )


def _check_restart(home: Home, fallback_text: str) -> PersistenceStatus:
    if autostart.get_jupyter_entry(home).exists():
        return PersistenceStatus(True, "Jobs resume when the Jupyter server starts.")
    return PersistenceStatus(False, fallback_text)


def _check_logout(has_unit: bool, host_pid: int) -> PersistenceStatus:
    if autostart.IS_MAC:
        return PersistenceStatus(False, "Jobs may stop when you log out, and wait while the machine sleeps.")
    cgroup = _read_cgroup(host_pid)
    # A desktop's programs belong to the account's own systemd too, which ends with the last session.
    if (has_unit or "/user@" in cgroup) and not autostart.is_lingering_enabled():
        return PersistenceStatus(False, f"Jobs stop when you log out, because lingering is off: run {_LINGER_COMMAND}.")
    if "/session-" in cgroup and autostart.does_logout_kill_processes():
        remedy = "start the unit of `jobdsl autostart`" if has_unit else "set up `jobdsl autostart`"
        return PersistenceStatus(
            False, f"This machine ends your processes when you log out, and the jobs with them: {remedy}."
        )
    return PersistenceStatus(True, "Jobs go on after you log out.")


def _read_cgroup(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cgroup").read_text()
    return ""


def _check_reboot(has_unit: bool) -> PersistenceStatus:
    if not has_unit:
        return PersistenceStatus(False, "After a reboot, jobs will not run unless you set up `jobdsl autostart`.")
    if not autostart.IS_MAC and not autostart.has_systemd():
        return PersistenceStatus(
            False, "After a reboot, jobs will not run: systemd is not running here to start their unit."
        )
    if autostart.is_lingering_enabled():
        return PersistenceStatus(True, "Jobs resume at boot.")
    return PersistenceStatus(False, "After a reboot, jobs resume only when you log in.")
