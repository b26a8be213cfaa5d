"""Pauses a run at a safe point. A signal requests the pause, so a running body has no polling overhead."""

import _thread
import contextlib
import signal
import time
from collections.abc import Callable, Iterator


class Pauser:
    """Handles pause requests. `await_writers` must return when no other process of the run is writing a table."""

    def __init__(
        self, is_requested: Callable[[], bool], await_writers: Callable[[], None], report: Callable[[bool], None]
    ) -> None:
        self._is_requested = is_requested
        self._await_writers = await_writers
        self._report = report
        # Held while paused, so that no other thread can start a write.
        self._lock = _thread.RLock()
        self._main_thread = _thread.get_ident()
        self._critical_sections: list[None] = []
        self._is_deferred = False
        self._is_paused = self._was_signalled = False
        signal.signal(signal.SIGUSR1, self._on_signal)

    def handle_pending_request(self) -> None:
        """Handle a pause that was requested after the run was claimed but before this process received it."""
        if self._was_signalled:
            self.pause_if_requested()

    def _on_signal(self, *_: object) -> None:
        self._was_signalled = True
        self.pause_if_requested()

    @contextlib.contextmanager
    def defer_pause(self) -> Iterator[None]:
        """Defer any pause until the end of the block."""
        with self._lock:
            self._critical_sections.append(None)
        try:
            yield
        finally:
            self._critical_sections.pop()
            if self._is_deferred and not self._critical_sections:
                signal.pthread_kill(self._main_thread, signal.SIGUSR1)

    def pause_if_requested(self) -> None:
        """Block until a requested pause ends. Inside a `defer_pause` block, defer the pause instead."""
        if self._is_paused:
            return
        with self._lock:
            self._is_deferred = True
            if self._critical_sections:
                return
            self._is_deferred = False
            if self._is_requested():
                self._is_paused = True
                self._await_writers()
                self._report(True)
                while self._is_requested():
                    time.sleep(0.01)
                self._report(False)
                self._is_paused = False
