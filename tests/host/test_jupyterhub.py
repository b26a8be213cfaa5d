"""The server extension under a real JupyterHub with its idle culler, all on the loopback address."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
from support import kill_home_processes, run_jobdsl, wait_until

pytest.importorskip("jupyterhub")
CONFIG = """
import sys

c.JupyterHub.bind_url = "http://127.0.0.1:{ports[0]}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{ports[1]}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{ports[2]}"
c.JupyterHub.authenticator_class = "null"
c.Authenticator.allowed_users = {{"kept", "culled"}}
c.JupyterHub.spawner_class = "simple"
c.SimpleLocalProcessSpawner.home_dir_template = "{directory}/{{username}}"
c.Spawner.args = ["--allow-root", "--ServerApp.jpserver_extensions=jupyterlab=False"]
c.Spawner.environment = {{"JUPYTERHUB_ACTIVITY_INTERVAL": "1"}}
c.Spawner.http_timeout = c.Spawner.start_timeout = 120
culler = [sys.executable, "-m", "jupyterhub_idle_culler", "--timeout={idle}", "--cull-every=1"]
c.JupyterHub.services = [{{"name": "culler", "command": culler}}, {{"name": "test", "api_token": "{token}"}}]
scopes = ["list:users", "read:users:activity", "admin:servers"]
c.JupyterHub.load_roles = [{{"name": "servers", "scopes": scopes, "services": ["culler", "test"]}}]
"""
IDLE_SECONDS = 12


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def hub(home, tmp_path):
    """A function that calls the hub's API."""
    ports = [find_free_port() for _ in range(3)]
    token = secrets.token_hex()
    Path("jupyterhub_config.py").write_text(
        CONFIG.format(ports=ports, token=token, directory=tmp_path, idle=IDLE_SECONDS)
    )
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    process = psutil.Popen([sys.executable, "-m", "jupyterhub"], env=variables, stdin=subprocess.DEVNULL)
    http_session = requests.Session()
    http_session.trust_env = False
    http_session.headers["Authorization"] = f"token {token}"

    def call_api(method, path):
        with contextlib.suppress(requests.ConnectionError):
            return http_session.request(method, f"http://127.0.0.1:{ports[1]}/hub/api/{path}", timeout=120)

    yield call_api
    for descendant in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()
    for user in ("kept", "culled"):
        kill_home_processes(tmp_path / user / "jobs")


@pytest.mark.slow
def test_the_server_starts_the_scheduler_and_keep_alive_outlasts_the_culler(hub, tmp_path):
    def run_as_user(user, *arguments):
        variables = {"HOME": str(tmp_path / user), "JOBDSL_HOME": str(tmp_path / user / "jobs"), "PATH": "/usr/bin"}
        return run_jobdsl(*arguments, cwd=tmp_path / user, env=variables | {"JOBDSL_BACKGROUND": "false"})

    def has_server(user):
        return bool(hub("GET", f"users/{user}").json()["servers"])

    for user in ("kept", "culled"):
        (tmp_path / user / "jobs").mkdir(parents=True)
        (tmp_path / user / "jobs/jobdsl.toml").write_text("keep_alive = true" if user == "kept" else "")
        (tmp_path / user / "tick.dos").write_text('saveTextFile("x", "ticked")')
        run_as_user(user, "schedule", "tick", "tick.dos", "--cron", "0/2 * * * * ?")
        run_as_user(user, "autostart", "--jupyter")
        (tmp_path / user / "ticked").unlink(missing_ok=True)
    wait_until(lambda: hub("GET", "users/kept"))
    for user in ("kept", "culled"):
        assert hub("POST", f"users/{user}/server").ok
        wait_until((tmp_path / user / "ticked").exists)
    # It started first, so it would have been culled first.
    wait_until(lambda: not has_server("culled"))
    assert has_server("kept")
    run_as_user("kept", "pause", "tick")
    wait_until(lambda: not has_server("kept"))
