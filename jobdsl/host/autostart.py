"""Starting a home's scheduler automatically: with a systemd user unit, a launchd agent, or the Jupyter server."""

import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from jobdsl.home import Home
from jobdsl.host.upgrades import build_serve_command

IS_MAC = sys.platform == "darwin"
_SYSTEMD_RUNTIME_DIRECTORY = Path("/run/systemd/system")
_SYSTEMD_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%", "$": "$$"})
# Uses a shell, because systemd accepts neither a quote nor an escaped dollar sign in the executable's path.
_UNIT_TEMPLATE = """\
[Unit]
Description=jobdsl scheduler

[Service]
ExecStart=/bin/sh -c "exec \\"$$@\\"" jobdsl {command}
SyslogIdentifier=jobdsl
Restart=on-failure
RestartSec=5
# Runs in progress outlive a restart of the scheduler.
KillMode=process

[Install]
WantedBy=default.target
"""


def get_unit_path(home: Home, directory: Path | None = None) -> Path:
    """Return the path of the unit or agent of `home`, in `directory` or else in the default location."""
    if IS_MAC:
        return (directory or Path.home() / "Library/LaunchAgents") / f"{_get_unit_name(home)}.plist"
    config_directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return (directory or config_directory / "systemd/user") / f"{_get_unit_name(home)}.service"


def render_unit(home: Home) -> str:
    """Return the text of a unit or agent that runs `jobdsl serve` for `home` with this interpreter."""
    command = build_serve_command(home)
    if IS_MAC:
        import plistlib

        agent = {"Label": _get_unit_name(home), "ProgramArguments": command, "RunAtLoad": True}
        return plistlib.dumps(agent | {"KeepAlive": {"SuccessfulExit": False}, "AbandonProcessGroup": True}).decode()
    return _UNIT_TEMPLATE.format(command=" ".join(f'"{argument.translate(_SYSTEMD_ESCAPES)}"' for argument in command))


def install_unit(home: Home, directory: Path | None = None) -> Path:
    """Write and enable the unit of `home`, and return its path."""
    path = get_unit_path(home, directory)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render_unit(home))
    if not IS_MAC:
        link = _get_wants_link(path)
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path.absolute())
    return path


def remove_unit(home: Home, directory: Path | None = None) -> Path:
    """Disable and delete the unit of `home`, and return its path."""
    path = get_unit_path(home, directory)
    _get_wants_link(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return path


def format_start_command(unit: Path) -> str:
    """Return the shell command that starts the installed `unit` without a new login."""
    return shlex.join(["launchctl", "load", str(unit)] if IS_MAC else ["systemctl", "--user", "start", unit.name])


def has_systemd() -> bool:
    """Return whether systemd manages this machine. Containers often have its binaries without running it."""
    return _SYSTEMD_RUNTIME_DIRECTORY.is_dir()


def is_lingering_enabled() -> bool:
    """Return whether this account's units start at boot and survive a logout."""
    return _run_loginctl("show-user", str(os.getuid()), "--property=Linger") == "Linger=yes"


def enable_lingering() -> bool:
    """Enable lingering for this account. Return False if the machine's policy forbids it."""
    _run_loginctl("--no-ask-password", "enable-linger")
    return is_lingering_enabled()


def does_logout_kill_processes() -> bool:
    """Return whether logind kills a login session's processes at logout."""
    return _run_loginctl("show-session", "--property=KillUserProcesses") == "KillUserProcesses=yes"


def get_jupyter_entry(home: Home) -> Path:
    """Return the path of the file that makes the Jupyter server start the scheduler of `home`.

    The file contains the home's path.
    """
    return _get_jupyter_config_directory() / "jobdsl" / _get_unit_name(home)


def install_for_jupyter(home: Home) -> Path:
    """Enable the server extension for this account and register `home` with it. Return the entry's path."""
    entry = get_jupyter_entry(home)
    config_path = _get_jupyter_config_directory() / "jupyter_server_config.d/jobdsl.json"
    bundled_config = Path(__file__).parents[1] / "jupyter/jobdsl.json"
    for path, content in ((config_path, bundled_config.read_bytes()), (entry, bytes(home.path))):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return entry


def list_jupyter_homes() -> list[Home]:
    """Return the homes that are registered with the Jupyter server."""
    return [
        Home(Path(os.fsdecode(entry.read_bytes())))
        for entry in sorted(_get_jupyter_config_directory().glob("jobdsl/jobdsl-*"))
    ]


def _get_jupyter_config_directory() -> Path:
    from jupyter_core.paths import jupyter_config_dir

    return Path(jupyter_config_dir())


def _get_unit_name(home: Home) -> str:
    return f"jobdsl-{hashlib.blake2b(bytes(home.path), digest_size=4).hexdigest()}"


def _get_wants_link(unit: Path) -> Path:
    return unit.parent / "default.target.wants" / unit.name


def _run_loginctl(*arguments: str) -> str:
    if not has_systemd():
        return ""
    try:
        return subprocess.run(["loginctl", *arguments], capture_output=True, text=True, timeout=5).stdout.strip()
    except OSError, subprocess.TimeoutExpired:
        return ""
