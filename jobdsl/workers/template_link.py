"""A child's side of its socket and output pipe. A body may close either descriptor, and reuse its number."""

import _thread
import contextlib
import fcntl
import os
import socket
import termios

import msgspec

from jobdsl.home import Home
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import FrameReader, encode_frame
from jobdsl.scheduling.run_files import write_all
from jobdsl.workers.descriptors import GuardedDescriptor
from jobdsl.workers.messages import Assignment, Completion, PauseChanged, get_report_path

_READ_BYTES = 2**16
decode_assignment = msgspec.msgpack.Decoder(Assignment).decode


class TemplateLink:
    """Exchanges messages with the template. It is created in the template, and each child calls `connect`."""

    _socket: GuardedDescriptor

    def __init__(self, home: Home) -> None:
        self._home = home
        self._frames = FrameReader()
        # A separate descriptor for the log, since a body may redirect or close the standard ones.
        self._log = GuardedDescriptor(os.dup(2))
        self._log_lock = _thread.RLock()

    def connect(self, template: int, output: int) -> None:
        """Use the socket `template` for messages, and redirect stdout, stderr and the log to `output`."""
        self._socket = close_in_child(GuardedDescriptor(template))
        os.dup2(output, 1)
        os.dup2(output, 2)
        self._log = GuardedDescriptor(os.dup2(output, self._log.number, inheritable=False))
        os.close(output)

    def warm_up(self, assignment: bytes, report: Completion) -> None:
        """Exchange the frame `assignment` and `report` over a temporary socket. Call this in the template.

        That fills Python's caches once, instead of in each child, where every write copies a page.
        """
        template_socket, child_socket = socket.socketpair()
        with template_socket, contextlib.closing(close_in_child(GuardedDescriptor(child_socket.detach()))) as guard:
            self._socket = guard
            template_socket.sendall(assignment)
            self.receive_assignment(b"\0")
            self.is_intact()
            self.send_final_report(report)

    def is_intact(self) -> bool:
        """Return whether the body has left both descriptors open."""
        return self._socket.is_intact() and self._log.is_intact()

    def has_unread_output(self) -> bool:
        """Return whether the pipe has output that the template has not read."""
        return any(fcntl.ioctl(self._log.number, termios.FIONREAD, bytes(4)))

    def receive_assignment(self, reply: bytes) -> Assignment | None:
        """Send the frame `reply`, and return the next assignment, or None if the template has disconnected."""
        try:
            write_all(self._socket.number, reply)
            while (encoded := self._frames.pop_message()) is None:
                self._frames.feed(os.read(self._socket.number, _READ_BYTES))
            return decode_assignment(encoded)
        except ConnectionError:
            return None

    def send_pause_state(self, is_paused: bool) -> None:
        """Report that the run has paused or, if `is_paused` is False, resumed."""
        with contextlib.suppress(OSError):
            self._socket.write(encode_frame(PauseChanged(is_paused)))

    def send_final_report(self, report: Completion) -> None:
        """Send `report`, or write it to a file if the socket is lost. If both fail, exit with status 1."""
        try:
            self._socket.write(encode_frame(report))
        except ConnectionError:
            return  # The template has exited, so the host has ended the run or is about to.
        except OSError:
            try:
                get_report_path(self._home, os.getpid()).write_bytes(msgspec.msgpack.encode(report))
            except OSError:
                os._exit(1)

    def write_to_log(self, text: bytes) -> None:
        """Write `text` to the output pipe, without interleaving it with the text of other threads."""
        with self._log_lock:
            self.write_without_lock(text)

    def write_without_lock(self, text: bytes) -> None:
        """Write `text` to the output pipe, through a standard descriptor if the log's own is lost."""
        for number in (self._log.number, 2, 1):
            if self._log.is_same_file(number):
                with contextlib.suppress(OSError):
                    write_all(number, text)
                return

    def close_output(self) -> None:
        """Close stdout, stderr and the log."""
        os.closerange(1, 3)
        self._log.close()
