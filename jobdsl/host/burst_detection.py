"""Detecting a burst of submissions, so that their runs can be dispatched in batches."""

# A burst is at least `_MIN_BURST_LENGTH` submissions, each within `_MAX_GAP_SECONDS` of the previous one.
_MAX_GAP_SECONDS = 0.002
_MIN_BURST_LENGTH = 4
_MAX_DEFERRAL_SECONDS = 0.02


class BurstDetector:
    """During a burst, each run is committed immediately but its dispatch is deferred briefly.

    Short runs then reach a worker in batches, which costs far less than dispatching them one by one.
    """

    def __init__(self) -> None:
        self._length = 0
        self._last_call_at = self._deferred_since = 0.0
        # The monotonic time until which dispatch is deferred, or 0.
        self.deferred_until = 0.0

    def record_calls(self, only_submissions: bool, now: float) -> None:
        """Record calls that arrived at `now`.

        Unless `only_submissions`, the burst ends, because the sender may be waiting for a run.
        """
        self._length = self._length + 1 if only_submissions and now < self._last_call_at + _MAX_GAP_SECONDS else 0
        self._last_call_at = now
        if self._length < _MIN_BURST_LENGTH:
            self.deferred_until = 0.0
            return
        if not self.deferred_until:
            self._deferred_since = now
        self.deferred_until = min(now + _MAX_GAP_SECONDS, self._deferred_since + _MAX_DEFERRAL_SECONDS)

    def should_defer(self, now: float) -> bool:
        """Return whether dispatch is still deferred at `now`."""
        if now >= self.deferred_until:
            self.deferred_until = 0.0
        return bool(self.deferred_until)
