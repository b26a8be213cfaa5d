"""The process of one connection, which runs the client's requests in a session of its own."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from jobdsl.api.session import Session
from jobdsl.errors import Error, Refused
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.server.byte_reader import ProtocolError
from jobdsl.server.decoder import decode_text
from jobdsl.server.encoder import Chunk, encode_value
from jobdsl.server.login import acquire_login_permit, require_admin_password
from jobdsl.server.messages import Request, RequestFlag, format_error, format_output, format_result, read_request
from jobdsl.server.settings import ServerSettings
from jobdsl.server.transports import Transport, open_transport
from jobdsl.values import Value, call_function

# A login with two literals at the start of a script, which is recognized without running anything.
_STRING_LITERAL = r"""(`\w+|"[^"\\]*"|'[^'\\]*')"""
_LEADING_LOGIN = re.compile(rf"\s*login\s*\(\s*{_STRING_LITERAL}\s*,\s*{_STRING_LITERAL}\s*\)")
# Editors prefix a selection with the number of its first line.
_FIRST_LINE_DIRECTIVE = re.compile(r"line://(\d{1,6})\r?\n")
_FUNCTION_NAME = re.compile(r"[^\W\d][\w:]*!?")


def serve_connection(
    client_socket: socket.socket,
    client_address: tuple[str, int],
    listener_pipe: Pipe,
    home_path: Path,
    settings: ServerSettings,
) -> None:
    """Serve `client_socket`, whose peer is `client_address`, until it closes. `listener_pipe` permits logins."""
    os.setsid()  # Ctrl-C is for the listener, which ends this process.
    threading.Thread(target=_exit_with_listener, daemon=True).start()
    try:
        transport = open_transport(client_socket, settings)
        with _RemoteSession(Home(home_path), listener_pipe) as session:
            session.interpreter.context.client_address = client_address
            _RequestHandler(session, transport, settings.max_request_bytes).serve_requests()
    except (Error, OSError) as error:
        print(f"Closed the connection from {client_address[0]} port {client_address[1]}: {error}", file=sys.stderr)


def _exit_with_listener() -> None:
    listener = multiprocessing.parent_process()
    assert listener
    listener.join()
    os.killpg(0, signal.SIGKILL)


class _RemoteSession(Session):
    """A session with rate-limited logins. It never becomes the host, so its scripts cannot delay other sessions."""

    def __init__(self, home: Home, listener_pipe: Pipe) -> None:
        super().__init__(home, Client(home, is_persistent=True))
        self.is_logged_in = False
        self._listener_pipe = listener_pipe
        self._login_lock = threading.Lock()

    def login(self, user: str, password: str) -> None:
        with self._login_lock, acquire_login_permit(self._listener_pipe):
            require_admin_password(self._link)
            super().login(user, password)
        self.is_logged_in = True

    def logout(self) -> None:
        super().logout()
        self.is_logged_in = False


class _RequestHandler:
    def __init__(self, session: _RemoteSession, transport: Transport, max_request_bytes: int) -> None:
        self._session = session
        self._interpreter = session.interpreter
        self._transport = transport
        self._max_request_bytes = max_request_bytes
        self._accepts_output = False
        self._output_lock = threading.Lock()
        self._interpreter.context.write = session.listener = self._send_output

    def serve_requests(self) -> None:
        while reader := self._transport.receive():
            try:
                request = read_request(reader, self._resolve_function)
            except ProtocolError as error:
                hint = "" if self._session.is_logged_in else " The connection is not logged in."
                with contextlib.suppress(OSError):
                    self._transport.send(format_error(self._interpreter.session_id, f"{error}{hint}"))
                raise
            self._accepts_output = request.accepts_output and request.expects_response
            response = self._create_response(request)
            if request.expects_response:
                self._transport.send(response)
            del request, response  # They may hold large buffers while the connection is idle.

    def _send_output(self, text: str) -> None:
        if self._accepts_output:
            with self._output_lock:  # The threads of `peach` may print at the same time.
                self._transport.send(format_output(text))

    def _create_response(self, request: Request) -> list[Chunk]:
        variables = self._interpreter.variables
        retained_names = set(variables) if RequestFlag.CLEAR_VARIABLES in request.flags else None
        try:
            with self._interpreter.activate():
                result = self._execute(request)
                encoded_value = [] if result is None else encode_value(result, request.fetch_size)
            return format_result(self._interpreter.session_id, encoded_value)
        except Error as error:
            if not request.expects_response:
                print(f"An asynchronous request failed: {error}", file=sys.stderr)
            return format_error(self._interpreter.session_id, str(error))
        finally:
            if retained_names is not None:
                for name in variables.keys() - retained_names:
                    del variables[name]

    def _execute(self, request: Request) -> Value:
        text = decode_text(request.text)
        if request.flags & (RequestFlag.PYTHON_PARSER | RequestFlag.KDB_PARSER):
            raise Error("The Python and kdb parsers are not supported. Use the client's default parser.")
        if request.command == "connect":
            return self._connect(text)
        if request.command == "function" and text == "login":
            return self._log_in([build() for build in request.argument_builders[:2]])
        if request.command == "script" and not self._session.is_logged_in and (match := _LEADING_LOGIN.match(text)):
            self._log_in([literal[1:].removesuffix(literal[0]) for literal in match.groups()])
        self._require_login()
        if request.command == "script":
            return self._run_script(text)
        arguments = [build() for build in request.argument_builders]
        if request.command == "function":
            return self._call_function(text, arguments)
        return self._assign_variables([name.strip() for name in text.split(",")], arguments)

    def _require_login(self) -> None:
        if not self._session.is_logged_in:
            raise Refused("The connection is not logged in. Pass a user and a password to connect, or call login.")

    def _resolve_function(self, name: str) -> Value:
        self._require_login()  # Resolving may load a module, and the arguments of `login` precede any other check.
        return self._interpreter.get_function(name)

    def _connect(self, text: str) -> Value:
        if not text.startswith("login\n"):
            return None
        self._log_in([*text.split("\n")[1:3]])
        return True

    def _log_in(self, credentials: list[Value]) -> Value:
        match credentials:
            case [str(user), str(password)]:
                self._session.login(user, password)
                self._transport.set_request_limit(self._max_request_bytes)
                return None
        raise Error("login requires a user name and a password, both strings.")

    def _run_script(self, source: str) -> Value:
        if directive := _FIRST_LINE_DIRECTIVE.match(source):
            source = "\n" * (int(directive[1]) - 1) + source[directive.end() :]
        return self._interpreter.run(source)

    def _call_function(self, expression: str, arguments: list[Value]) -> Value:
        is_name = _FUNCTION_NAME.fullmatch(expression) and expression not in self._interpreter.variables
        function = self._resolve_function(expression) if is_name else self._interpreter.run(expression)
        return call_function(function, *arguments)

    def _assign_variables(self, names: list[str], values: list[Value]) -> Value:
        if len(names) != len(values):
            raise Error(f"The upload has {len(names)} names for {len(values)} values.")
        for name in names:
            if not name.isidentifier():
                raise Error(f"{name[:80]!r} is not a valid variable name.")
            if name in self._interpreter.constants:
                raise Error(f"The constant '{name}' cannot be assigned.")
        self._interpreter.variables.update(zip(names, values, strict=True))
        return None
