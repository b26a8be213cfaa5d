"""The server's limits, logins and processes, through plain sockets."""

import contextlib
import datetime
import ipaddress
import multiprocessing
import os
import signal
import socket
import ssl
import struct
import threading
from types import SimpleNamespace

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from listening import PASSWORD, pack_request, pack_vector, start_server
from support import is_alive, run_jobdsl, wait_until
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as connect_websocket

from jobdsl.errors import Refused
from jobdsl.server import login

pytestmark = pytest.mark.slow

LOGIN = f"connect\nlogin\nadmin\n{PASSWORD}\nfalse"
ORIGIN = "https://notebooks.example"


class RawClient:
    def __init__(self, port, tls_context=None):
        self.socket = socket.create_connection(("127.0.0.1", port))
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.stream = self.socket.makefile("rb")

    def send_request(self, command, objects=b"", result_bytes=0):
        """Return the status line of the response, followed by `result_bytes` of its object."""
        self.socket.sendall(pack_request(command, objects))
        self.stream.readline()
        return self.stream.readline() + self.stream.read(result_bytes)

    def log_in(self):
        assert self.send_request(LOGIN, result_bytes=3) == b"OK\n\x01\x00\x01"

    def start_shell_command(self, pid_file):
        """Start a long shell command that writes `pid_file`, and return its process."""
        self.socket.sendall(pack_request(f'script\nshell("echo $$ > {pid_file}; exec sleep 600")'))
        return wait_for_process(pid_file)

    def close(self):
        self.stream.close()
        self.socket.close()


def wait_for_process(pid_file):
    return psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text())))


@pytest.fixture
def open_client():
    with contextlib.ExitStack() as clients:
        yield lambda *arguments: clients.enter_context(contextlib.closing(RawClient(*arguments)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("server") / "home"
    with start_server(home, "--origin", ORIGIN, "--max-request-size", "1MB") as server:
        yield server


def test_the_server_does_not_start_without_a_password(home):
    result = run_jobdsl("listen", "--port", 0, check=False)
    assert result.returncode == 1 and "admin has no password" in result.stderr


def test_another_address_requires_a_certificate(home):
    result = run_jobdsl("listen", "--port", 0, "--address", "0.0.0.0", check=False)
    assert result.returncode == 1 and "requires --certificate" in result.stderr


def test_the_default_address_is_loopback(server):
    sockets = psutil.Process(server.pid).net_connections("tcp")
    assert [tuple(item.laddr) for item in sockets if item.status == "LISTEN"] == [("127.0.0.1", server.port)]


def test_nothing_runs_without_a_login(server, open_client, tmp_path):
    client = open_client(server.port)
    script = f'mkdir("{tmp_path}/created")'
    assert client.send_request("connect\n") == b"OK\n"
    assert b"not logged in" in client.send_request(f"script\n{script}")
    assert b"not logged in" in client.send_request(f"function\n{script}\n0\n1")
    assert b"not logged in" in client.send_request(f"script\nlogin(`admin, {script})")
    assert b"not logged in" in client.send_request("variable\nx\n1\n1", b"\x01\x00\x01")
    assert b"not logged in" in client.send_request("function\nlogin\n1\n1", b"\x14\x00\x00module::name\x00")
    assert b"password is wrong" in client.send_request(f"script\nlogin(`admin, 'wrong'); {script}")
    assert client.send_request(f"script\nlogin(`admin, '{PASSWORD}'); logout()") == b"OK\n"
    assert b"not logged in" in client.send_request(f"script\n{script}")
    assert not (tmp_path / "created").exists()


def test_a_failed_login_pauses_all_logins(monkeypatch):
    throttle = login.LoginThrottle()
    pauses = []
    sleep = lambda seconds: pauses.append((seconds, throttle._lock.locked()))  # noqa: E731
    monkeypatch.setattr(login, "time", SimpleNamespace(sleep=sleep))
    connection_pipe, listener_pipe = multiprocessing.Pipe()
    results = []
    thread = threading.Thread(target=lambda: results.extend(throttle.grant_permit(connection_pipe) for _ in range(2)))
    thread.start()
    with pytest.raises(Refused), login.acquire_login_permit(listener_pipe):
        raise Refused
    with login.acquire_login_permit(listener_pipe):
        assert pauses == [(1.0, True)]
    thread.join()
    assert results == [False, True] and len(pauses) == 1


def test_the_size_limit_rises_with_a_login(server, open_client):
    upload = "variable\nx\n1\n1"
    assert b"limit of 65,536 bytes" in open_client(server.port).send_request(upload, pack_vector(2, 10**5, b""))
    client = open_client(server.port)
    client.log_in()
    assert client.send_request(upload, pack_vector(2, 10**5, bytes(10**5))) == b"OK\n"
    assert b"limit of 1,000,000 bytes" in client.send_request(upload, pack_vector(2, 10**6, b""))
    assert client.stream.read() == b""


def test_the_websocket_size_limit_rises_with_a_login(server):
    upload = pack_request("variable\nx\n1\n1", pack_vector(2, 10**5, bytes(10**5)))
    with connect_websocket(f"ws://127.0.0.1:{server.port}", proxy=None) as websocket:
        with pytest.raises(ConnectionClosed):
            websocket.send(upload)
            websocket.recv()
        assert websocket.close_code == 1009
    with connect_websocket(f"ws://127.0.0.1:{server.port}", proxy=None) as websocket:
        for request in (pack_request(LOGIN), upload):
            websocket.send(request)
            assert b"\nOK\n" in websocket.recv()


def test_a_websocket_needs_a_listed_origin(server):
    url = f"ws://127.0.0.1:{server.port}"
    for origin in ("https://other.example", f"http://127.0.0.1:{server.port}", "null"):
        with pytest.raises(InvalidStatus, match="403"), connect_websocket(url, origin=origin, proxy=None):
            pass
    with connect_websocket(url, origin=ORIGIN, proxy=None) as websocket:
        websocket.send(pack_request("connect\n"))
        assert websocket.recv().endswith(b"\nOK\n")


def test_a_disconnect_cancels_the_request(server, open_client, tmp_path):
    client = open_client(server.port)
    client.log_in()
    command = client.start_shell_command(tmp_path / "tcp")
    client.close()
    wait_until(lambda: not is_alive(command.pid))
    with connect_websocket(f"ws://127.0.0.1:{server.port}", proxy=None) as websocket:
        websocket.send(pack_request(LOGIN))
        websocket.recv()
        websocket.send(pack_request(f'script\nshell("echo $$ > {tmp_path}/websocket; exec sleep 600")'))
        command = wait_for_process(tmp_path / "websocket")
    wait_until(lambda: not is_alive(command.pid))


def test_a_long_request_or_a_crash_affects_no_other_connection(server, open_client, tmp_path):
    busy_client = open_client(server.port)
    busy_client.log_in()
    command = busy_client.start_shell_command(tmp_path / "pid")
    client = open_client(server.port)
    client.log_in()
    command.parent().kill()
    assert busy_client.stream.read() == b""
    assert client.send_request("script\n6 * 7", result_bytes=6) == b"OK\n\x04\x00" + struct.pack("<i", 42)
    wait_until(lambda: not is_alive(command.pid))


def test_an_error_has_the_line_number_of_the_editor(server, open_client):
    client = open_client(server.port)
    client.log_in()
    assert b"line 41: Unknown" in client.send_request("script\nline://40\n1\nmissing(2)")


def test_connections_are_limited_and_must_log_in(home, open_client):
    with start_server(home, "--max-connections", 1, "--login-timeout", 1) as server:
        idle_client = open_client(server.port)
        assert b"limit of 1 connections" in open_client(server.port).stream.read()
        assert idle_client.stream.read() == b""
        assert open_client(server.port).send_request("connect\n") == b"OK\n"


def write_certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "jobdsl test")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, datetime.datetime(2020, 1, 1), datetime.datetime.max)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private_key)


def test_a_certificate_makes_tls_mandatory(home, open_client, tmp_path):
    write_certificate(tmp_path / "server.pem")
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls_context.load_verify_locations(tmp_path / "server.pem")
    with start_server(home, "--certificate", tmp_path / "server.pem") as server:
        with contextlib.suppress(ConnectionResetError):
            assert b"OK" not in open_client(server.port).send_request(LOGIN)
        with connect_websocket(f"wss://127.0.0.1:{server.port}", ssl=tls_context, proxy=None) as websocket:
            websocket.send(pack_request(LOGIN))
            assert b"\nOK\n" in websocket.recv()
        open_client(server.port, tls_context).log_in()


def test_no_process_outlives_a_killed_server(home, open_client, tmp_path):
    with start_server(home) as server:
        client = open_client(server.port)
        client.log_in()
        client.start_shell_command(tmp_path / "pid")
        descendants = psutil.Process(server.pid).children(recursive=True)
        os.kill(server.pid, signal.SIGKILL)
        wait_until(lambda: not any(is_alive(process.pid) for process in descendants))
