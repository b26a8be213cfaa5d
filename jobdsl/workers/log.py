"""A run's log: the output of its processes, with secrets masked, a timestamp on each line, and a size limit."""

import contextlib
import fcntl
import functools
import os
import re
import time
from collections.abc import Callable

from jobdsl.redaction import Secrets, find_secrets, mask_secrets
from jobdsl.scheduling.clock import SECOND, format_log_timestamp, wall_clock
from jobdsl.workers.progress import split_complete_lines

HEAD_BYTES = 4 * 2**20
TAIL_BYTES = 2 * 2**20
_MAX_PARTIAL_LINE_BYTES = 2**20
# The retained states of a redrawn line are scanned again on each write.
_MAX_REDRAWN_BYTES = 2**13
_LAST_OUTPUT_CHARACTERS = 16_000
_MAX_PROGRESS_CHARACTERS = 1_000
# A progress line that ends with this many characters of a secret is cut before them.
_MIN_SECRET_PREFIX_LENGTH = 3
_RETRY_SECONDS = 0.2
_MAX_UNFLUSHED_LOGS = 256
_TRUNCATION_MARKER = b"\n[... the log is capped: %d bytes were cut here ...]\n"
_TRUNCATION_PATTERN = re.compile(rb"\n\[\.\.\. the log is capped: (\d+) bytes were cut here \.\.\.\]\n")
_TIMESTAMP = re.compile(rb"\n\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6} ")
# A log message is sent in-band with the printed lines, which preserves their order. These mark its first line and its
# continuation lines. They are longer than one control character, which a body may print.
_MESSAGE_START = "\x1ejobdsl\x1e"
_CONTINUATION = "\x1fjobdsl\x1f"
# A secret that the run puts in a variable is sent in-band too, so it arrives before any line that contains it.
_NEW_VARIABLE = re.compile(rb"\x1djobdsl variable ([0-9a-f]*)\n")
_unflushed_logs: list[Log] = []
# The parent still writes these, so a forked child must not write them too.
os.register_at_fork(after_in_child=_unflushed_logs.clear)


def encode_log_message(message: str) -> str:
    """Encode `message` for the run's output, so that it starts a line and has one timestamp for all its lines."""
    if "\n" in message:
        message = f"\n{message}".replace("\n", f"\n{_CONTINUATION}")
    return f"{_MESSAGE_START}{message}\n"


def merge_secrets(secrets: Secrets, name: str, value: str) -> Secrets:
    """Return `secrets` together with those in the variable `name` with `value`."""
    return tuple(sorted({*secrets, *find_secrets({name: value})}, key=lambda secret: (-len(secret[1]), secret)))


def encode_secret_marker(name: str, value: str) -> bytes:
    """Return the in-band marker that makes the log mask the variable `name`, or no bytes if it is not a secret."""
    return (
        b"\x1djobdsl variable %b\n" % os.fsencode(f"{name}={value}").hex().encode()
        if find_secrets({name: value})
        else b""
    )


def flush_closed_logs(timeout_seconds: float = 0.0) -> bool:
    """Retry the closed logs that could not be written, for up to `timeout_seconds`. Return whether any remains."""
    deadline = time.monotonic() + timeout_seconds
    while _unflushed_logs:
        logs = _unflushed_logs[:]
        _unflushed_logs.clear()
        for log in logs:
            log.close()
        if not _unflushed_logs or time.monotonic() >= deadline:
            break
        time.sleep(_RETRY_SECONDS)
    return bool(_unflushed_logs)


@functools.lru_cache(maxsize=4)
def _format_second(second: int, zone: str) -> str:
    return format_log_timestamp(second * SECOND, zone)[:-6]


class Log:
    """A run's log file. Only the template writes it, so a crash of the run's process cannot lose a line.

    A log that cannot be written must not fail the run, so its text is buffered until a write succeeds.

    Args:
        open_file: Returns a descriptor of the file, open for reading and appending.
        save_progress: Stores the current line of a progress bar, or removes it if that is empty.
    """

    def __init__(
        self,
        open_file: Callable[[], int],
        save_progress: Callable[[bytes], None],
        zone: str,
        clock_shift: int,
        secrets: Secrets,
    ) -> None:
        # The tail of the run's output, for the error of a run that dies.
        self.last_output = ""
        self.secrets = secrets
        self._open_file = open_file
        self._save_progress = save_progress
        self._descriptor = -1
        # The descriptor's position after the last write.
        self._position = 0
        self._zone = zone
        self._clock_shift = clock_shift
        self._partial_line = b""
        self._progress_line = ""
        self._unwritten = bytearray()

    def write_output(self, output: bytes, is_final: bool = False) -> None:
        """Write the complete lines of `output`. Buffer the rest, because a partial secret cannot be masked."""
        output = self._partial_line + output
        if b"\x1d" in output:
            output = _NEW_VARIABLE.sub(self._add_secrets, output)
        lines, self._partial_line = split_complete_lines(output, is_final)
        if lines:
            self._write_lines(lines[:-1])
        if end := _find_line_break(self._partial_line):
            self._write_lines(self._partial_line[:end])
            self._partial_line = self._partial_line[end:]

    def refresh(self) -> None:
        """Write the buffered lines, and store the current state of a progress bar. Call this periodically."""
        self.write_output(b"", is_final=True)
        self.flush()
        is_progress = b"\r" in self._partial_line
        line = self._format_progress() if is_progress else ""
        if line != self._progress_line:
            with contextlib.suppress(OSError):
                self._save_progress(f"{self._format_timestamp()} {line}".encode() if line else b"")
                self._progress_line = line

    def finish_line(self) -> None:
        """Write the buffered output that follows the last newline."""
        if self._partial_line or self._progress_line:
            self.write_output(b"", is_final=True)
            if self._partial_line:
                self.write_output(b"\n", is_final=True)
            self.refresh()

    def write(self, message: str) -> None:
        """Write a `message` from the template itself."""
        separator = "\n" if "\n" in message else " "
        self._append(f"{self._format_timestamp()}{separator}{mask_secrets(message, self.secrets)}\n")

    def flush(self) -> bool:
        """Write the buffered text, and return whether all of it has been written."""
        try:
            while self._unwritten:
                if not self._is_open():
                    self._descriptor = self._open_file()
                    self._position = 0
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
                self._position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
                if self._position > HEAD_BYTES + 2 * TAIL_BYTES and not self._unwritten:
                    self._truncate_middle(self._descriptor, self._position)
        except OSError:
            self._close_file()
        return not self._unwritten

    def close(self) -> None:
        """Close the file. If text is still buffered, `flush_closed_logs` writes it later."""
        if not self.flush():
            _unflushed_logs.append(self)
            del _unflushed_logs[:-_MAX_UNFLUSHED_LOGS]
        self._close_file()

    def _is_open(self) -> bool:
        """Return whether the descriptor is still the log's. In a shared child, a body may have closed or reused it.

        This compares its position and mode, because `fstat` makes Linux update the inode on the next write.
        """
        try:
            return (
                self._descriptor >= 0
                and os.lseek(self._descriptor, 0, os.SEEK_CUR) == self._position
                and bool(fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & os.O_APPEND)
            )
        except OSError:
            return False

    def _close_file(self) -> None:
        if self._is_open():
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = -1

    def _format_progress(self) -> str:
        """Return the last state of the partial line, masked and without a trailing prefix of a secret."""
        state = self._partial_line.rstrip(b"\r").rpartition(b"\r")[2]
        line = mask_secrets(state.decode(errors="ignore"), self.secrets)[:_MAX_PROGRESS_CHARACTERS]
        for _, secret in self.secrets:
            for length in range(min(len(secret), len(line)), _MIN_SECRET_PREFIX_LENGTH - 1, -1):
                line = line.removesuffix(secret[:length])
        return line.rstrip()

    def _add_secrets(self, marker: re.Match[bytes]) -> bytes:
        with contextlib.suppress(ValueError):
            name, _, value = os.fsdecode(bytes.fromhex(marker[1].decode())).partition("=")
            self.secrets = merge_secrets(self.secrets, name, value)
        return b""

    def _format_timestamp(self) -> str:
        second, microseconds = divmod(wall_clock() + self._clock_shift, SECOND)
        return f"{_format_second(second, self._zone)}{microseconds:06}"

    def _write_lines(self, lines: bytes) -> None:
        text = f"\n{lines.decode(errors='backslashreplace')}"
        timestamp = f"\n{self._format_timestamp()} "
        text = mask_secrets(text.replace(f"\n{_MESSAGE_START}", "\n").replace(_MESSAGE_START, "\n"), self.secrets)
        self.last_output = (self.last_output + text.replace(_CONTINUATION, ""))[-_LAST_OUTPUT_CHARACTERS:]
        text = text.replace("\n", timestamp).replace(timestamp + _CONTINUATION, "\n")
        self._append(f"{text[1:]}\n".replace(f"{timestamp[1:]}\n", f"{timestamp[1:-1]}\n"))

    def _append(self, text: str) -> None:
        self._unwritten += text.encode(errors="backslashreplace")
        if not self.flush() and len(self._unwritten) > HEAD_BYTES + 2 * TAIL_BYTES:
            self._unwritten[HEAD_BYTES:] = _truncate_start(self._unwritten[HEAD_BYTES:])

    def _truncate_middle(self, descriptor: int, size: int) -> None:
        """Truncate a file of `size` bytes to its head, and buffer the marker and the tail that follow that."""
        tail = _truncate_start(os.pread(descriptor, size - HEAD_BYTES, HEAD_BYTES))
        os.ftruncate(descriptor, HEAD_BYTES)
        self._unwritten += tail


def _truncate_start(text: bytes | bytearray) -> bytes:
    """Return `text` with all but its last `TAIL_BYTES` replaced by a marker.

    The marker counts the removed output, without timestamps, over all truncations and attempts.
    """
    end = len(text) - TAIL_BYTES
    end = text.find(b"\n", end, end + TAIL_BYTES // 8) + 1 or end
    removed = bytes(text[:end])
    removed_bytes = sum(map(int, _TRUNCATION_PATTERN.findall(removed)))
    removed_bytes += len(_TIMESTAMP.sub(b"\n", b"\n" + _TRUNCATION_PATTERN.sub(b"", removed))) - 1
    return _TRUNCATION_MARKER % removed_bytes + text[end:]


def _find_line_break(line: bytes) -> int:
    """Return the index at which to break the partial `line` because of its length, or 0."""
    if (end := line.rfind(b"\r") + 1) > _MAX_REDRAWN_BYTES:
        return end
    if len(line) <= _MAX_PARTIAL_LINE_BYTES:
        return 0
    if end := line.rfind(b" ", len(line) // 2) + 1:
        return end
    # A UTF-8 character has at most three continuation bytes.
    return max(len(line.rstrip(bytes(range(0x80, 0xC0)))) - 1, len(line) - 4)
