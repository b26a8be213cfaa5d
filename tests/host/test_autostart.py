"""Autostart and the persistence warnings. A shell script mocks logind."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobdsl.cli.app import main
from jobdsl.home import Home
from jobdsl.host import autostart, persistence_checks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd")
LOGINCTL = """#!/bin/sh
case "$*" in
  *enable-linger) [ -e forbidden ] || : > lingering;;
  show-user*) [ -e lingering ] && echo Linger=yes || echo Linger=no;;
  show-session*) [ -e killing ] && echo KillUserProcesses=yes || echo KillUserProcesses=no;;
esac
"""


@pytest.fixture(autouse=True)
def server(background, tmp_path, monkeypatch):
    """A machine with systemd, and no container."""
    (tmp_path / "loginctl").write_text(LOGINCTL)
    (tmp_path / "loginctl").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path / "jupyter"))
    for name in ("JUPYTERHUB_USER", "JUPYTERHUB_API_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(autostart, "_SYSTEMD_RUNTIME_DIRECTORY", tmp_path)
    monkeypatch.setattr(
        persistence_checks, "_read_cgroup", lambda pid: "0::/user.slice/user-1000.slice/session-4.scope"
    )


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def get_survival_by_event(home):
    return {event: status.survives for event, status in persistence_checks.check_persistence(Home(home)).items()}


def test_autostart_enables_lingering(home):
    assert get_survival_by_event(home) == {"logout": True, "reboot": False}
    assert "Lingering is on" in run_cli("autostart")
    assert get_survival_by_event(home) == {"logout": True, "reboot": True}
    assert persistence_checks.format_persistence_warning(Home(home)) == ""


def test_without_lingering_the_warning_stays(home):
    Path("forbidden").touch()
    assert "Lingering is off" in run_cli("autostart")
    assert get_survival_by_event(home) == {"logout": False, "reboot": False}
    assert "Logout     Jobs stop when you log out, because lingering is off" in run_cli("status")


def test_a_logout_can_end_jobs_that_have_no_unit(home, monkeypatch):
    Path("killing").touch()
    assert not get_survival_by_event(home)["logout"]
    Path("killing").unlink()
    monkeypatch.setattr(
        persistence_checks, "_read_cgroup", lambda pid: "0::/user.slice/user@1000.service/app.slice/code.scope"
    )
    assert not get_survival_by_event(home)["logout"]


def test_without_a_background_process_jobs_survive_nothing(home, monkeypatch):
    monkeypatch.setenv("JOBDSL_BACKGROUND", "false")
    assert get_survival_by_event(home) == {"logout": False, "reboot": False}


def test_a_hub_and_a_container_get_their_own_warnings(home, monkeypatch):
    monkeypatch.setattr(autostart, "_SYSTEMD_RUNTIME_DIRECTORY", Path("absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "example.com")
    assert "stop when this container does" in persistence_checks.format_background_message(Home(home))
    monkeypatch.setenv("JUPYTERHUB_USER", "ana")
    assert "culled" in persistence_checks.format_background_message(Home(home))
    run_cli("autostart", "--jupyter")
    assert (
        [registered.path for registered in autostart.list_jupyter_homes()],
        get_survival_by_event(home)["reboot"],
    ) == ([home], True)
    run_cli("autostart", "--jupyter", "--remove")
    assert (autostart.list_jupyter_homes(), get_survival_by_event(home)["reboot"]) == ([], False)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's own checker")
def test_systemd_accepts_awkward_paths(tmp_path, monkeypatch):
    (directory := tmp_path / "o'neil $HOME 5%").mkdir()
    (directory / "python").symlink_to(sys.executable)
    monkeypatch.setattr("jobdsl.host.upgrades.PYTHON", str(directory / "python"))
    unit = autostart.install_unit(Home(directory), tmp_path)
    assert f"{tmp_path}/o'neil $$HOME 5%%/python" in unit.read_text()
    checked = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert unit.name not in checked.stderr
