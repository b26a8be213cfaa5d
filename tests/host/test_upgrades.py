"""Upgrading jobdsl under a running host."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from support import is_alive, run_jobdsl, wait_until

import jobdsl
from jobdsl.host import client, upgrades
from jobdsl.ipc import protocol


def test_a_client_replaces_a_host_of_an_older_protocol(background, program, session, monkeypatch):
    old = program("session.suspend_queue(); session.submit(abs, -7); print(session.status().standby); input()")
    standby = int(old.stdout.readline())
    monkeypatch.setattr(client, "PROTOCOL", protocol.PROTOCOL + 1)
    monkeypatch.setattr("jobdsl.host.listener.PROTOCOL", protocol.PROTOCOL + 1)
    # The standby that it would start has the real protocol.
    monkeypatch.setattr("jobdsl.host.standby.Standby.ensure", lambda *_: None)
    assert session.status().pid == os.getpid()
    assert not is_alive(standby)
    session.resume_queue()
    assert session.get_run("abs").result(60) == 7


@pytest.mark.parametrize(("client_protocol", "host_protocol"), [(1, protocol.PROTOCOL), (2, 2)])
def test_the_host_accepts_clients_from_protocol_2(session, client_protocol, host_protocol):
    session.status()
    with socket.socket(socket.AF_UNIX) as peer, protocol.resolve_socket_address(session.home) as address:
        peer.connect(address)
        peer.sendall(protocol.encode_frame({"protocol": client_protocol}))
        frames = protocol.FrameReader()
        assert msgspec.msgpack.decode(frames.receive(peer))["protocol"] == host_protocol
        if client_protocol == host_protocol:
            peer.sendall(protocol.encode_frame(["c", 1, "", "", {"type": "WhoAmI"}]))
            assert msgspec.msgpack.decode(frames.receive(peer))[0] == "admin"
        else:
            assert peer.recv(1) == b""


def test_a_rebuilt_environment_is_an_upgrade_once_jobdsl_is_in_it(tmp_path, monkeypatch):
    module, command = tmp_path / "python3.11/version.py", tmp_path / "jobdsl"
    monkeypatch.setattr(upgrades, "_INSTALLED_FILES", (module, command))
    monkeypatch.setattr(upgrades, "_LOADED_MTIMES", {module: 1.0, command: 1.0})
    monkeypatch.setattr(upgrades, "_INSTALL_GRACE_SECONDS", -1)
    assert not upgrades.is_outdated()
    command.touch()
    assert upgrades.is_outdated()
    monkeypatch.setattr(upgrades, "_INSTALL_GRACE_SECONDS", 600)
    assert not upgrades.is_outdated()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["start", "serve"])
def test_a_host_detects_its_own_upgrade(background, home, tmp_path, command):
    package = shutil.copytree(Path(jobdsl.__file__).parent, tmp_path / "site/jobdsl")
    with jobdsl.connect() as session:
        session.schedule("tick", Path("ticked").touch, cron="* * * * * ?")
        session.request(jobdsl.scheduling.requests.Stop())
    process = subprocess.Popen(
        [sys.executable, "-m", "jobdsl", command, "--home", home], env=os.environ | {"PYTHONPATH": str(package.parent)}
    )
    role = {"start": "background", "serve": "serve"}[command]
    log = home / "host.log"
    wait_until(lambda: f", {role}." in log.read_text())
    with (package / "version.py").open("a") as file:
        file.write('VERSION = "9.9"\n')
    wait_until(lambda: f"jobdsl 9.9 on {socket.gethostname()}, {role}." in log.read_text())
    (tmp_path / "ticked").unlink(missing_ok=True)
    wait_until((tmp_path / "ticked").exists)
    process.kill()
    process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["reinstall", "newer client"])
def test_jobs_continue_when_a_host_of_release_0_2_0_is_replaced(background, home, tmp_path, cause):
    package = Path(jobdsl.__file__).parent
    site = tmp_path / "site"
    site.mkdir()
    archive = subprocess.run(["git", "archive", "bee1605", "jobdsl"], cwd=package.parent, capture_output=True)
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    variables = os.environ | {"PYTHONPATH": str(site)}
    Path("tick.dos").write_text('saveTextFile("x", "ticked")')
    run_jobdsl("schedule", "tick", "tick.dos", "--cron", "* * * * * ?", env=variables)
    wait_until((tmp_path / "ticked").exists)
    old_host = int((home / "runtime/host.lock").read_text())
    if cause == "reinstall":
        shutil.copytree(package, tmp_path / "new")
        (site / "jobdsl").rename(tmp_path / "old")
        (tmp_path / "new").rename(site / "jobdsl")
    else:
        run_jobdsl("jobs")
    wait_until(lambda: not is_alive(old_host))
    (tmp_path / "ticked").unlink()
    wait_until((tmp_path / "ticked").exists)
    assert json.loads((home / "runtime/host.holder").read_text())["protocol"] == protocol.PROTOCOL
