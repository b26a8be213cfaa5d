"""Real PostgreSQL and MariaDB servers, each on a separate loopback port."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import wait_until


def find_program(name):
    directories = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    return skip_or_fail(f"{name} is not installed")


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{reason}; .ci/run lists the packages")


def build_odbc_string(driver, settings):
    try:
        import pyodbc
    except ImportError as error:
        skip_or_fail(error)
    if driver not in pyodbc.drivers():
        skip_or_fail(f"the ODBC driver {driver} is not installed")
    return f"Driver={{{driver}}};Server=127.0.0.1;{settings}"


def can_connect(connection_string):
    import pyodbc

    with contextlib.suppress(pyodbc.Error):
        pyodbc.connect(connection_string).close()
        return True
    return False


@contextlib.contextmanager
def prepare_server_directory():
    """Yield a temporary directory, a free port, and `Popen` options for a server. Neither server runs as root."""
    with tempfile.TemporaryDirectory(prefix="jobdsl-") as directory, socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        popen_options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        probe.close()
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
            popen_options["user"] = "nobody"
        yield Path(directory), port, popen_options


@contextlib.contextmanager
def run_server(command, popen_options, connection_string, stop_signal):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **popen_options) as server:
        try:
            assert (
                wait_until(lambda: server.poll() is not None or can_connect(connection_string))
                and server.poll() is None
            )
            yield
        finally:
            server.send_signal(stop_signal)


@pytest.fixture(scope="session")
def postgres():
    """The ODBC connection string of a server whose zone is New York's."""
    with prepare_server_directory() as (directory, port, popen_options):
        connection_string = build_odbc_string(
            "PostgreSQL Unicode", f"Port={port};Database=postgres;Uid=desk;Pwd=a-long-phrase"
        )
        (directory / "password").write_text("a-long-phrase")
        options = ["-D", "data", "-U", "desk", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "--no-sync"]
        subprocess.run([find_program("initdb"), *options, "--locale", "C"], check=True, **popen_options)
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F", "-c", "timezone=America/New_York"]
        with run_server([find_program("postgres"), *options], popen_options, connection_string, signal.SIGINT):
            yield connection_string


@pytest.fixture(scope="session")
def mariadb_port():
    with prepare_server_directory() as (directory, port, popen_options):
        options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        subprocess.run([find_program("mariadb-install-db"), *options, "--skip-test-db"], check=True, **popen_options)
        (directory / "start.sql").write_text(
            "CREATE DATABASE market CHARACTER SET utf8mb4;\n"
            "GRANT ALL ON *.* TO desk@'127.0.0.1' IDENTIFIED BY 'a-long-phrase';\n"
        )
        options += [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={directory}/socket", "--skip-name-resolve"]
        command = [find_program("mariadbd"), *options, f"--init-file={directory}/start.sql"]
        with run_server(command, popen_options, build_mariadb_string(port), signal.SIGKILL):
            yield port


def build_mariadb_string(port):
    return build_odbc_string("MariaDB Unicode", f"Port={port};Database=market;Uid=desk;Pwd=a-long-phrase")


@pytest.fixture
def mariadb(mariadb_port):
    return build_mariadb_string(mariadb_port)


@pytest.fixture
def sqlite(tmp_path):
    """The ODBC connection string of a new SQLite database."""
    return build_odbc_string("SQLite3", f"Database={tmp_path / 'market.db'}")
