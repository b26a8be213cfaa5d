"""A call that the host has received, and what a failed step means for it."""

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from jobdsl.errors import Error
from jobdsl.host.listener import Peer
from jobdsl.ipc.protocol import Call
from jobdsl.scheduling.quarantine import describe_exception, get_record_failure
from jobdsl.scheduling.requests import Request, Submit, Trigger

# Enough for a job and one of its runs to be quarantined in turn.
_MAX_ATTEMPTS = 4
_MAX_LISTED_RUN_IDS = 5
# Less than a client's timeout, so that the run receives the cause.
_RECOVERY_TIMEOUT_SECONDS = 60.0


@dataclass(slots=True)
class IncomingCall:
    """A call that has no reply yet. A long poll may be deferred until `deadline`."""

    peer: Peer
    call: Call
    request: Request[Any]
    deadline: float = 0.0
    # The encoded response of a command that the current scheduler has handled.
    response: bytes | None = None
    # The encoded response of a command that a failed commit may have stored.
    uncertain_response: bytes | None = None
    # If set, the call gets this error and is not handled again.
    error_message: str = ""
    failure_count: int = 0
    last_error: Exception | None = None
    recovery_deadline: float | None = None

    def record_handler_failure(self, error: Exception) -> None:
        """Record that the handler raised the unexpected `error`. It is retried only if a record can be quarantined."""
        self.failure_count += 1
        self.last_error = error
        if self.failure_count >= _MAX_ATTEMPTS or get_record_failure(error) is None:
            self.error_message = (
                f"The scheduler could not handle the request {type(self.request).__name__} "
                f"({describe_exception(error)}). The home's host.log has the traceback."
            )

    def record_step_failure(self, may_be_committed: bool) -> None:
        """Discard the response of a failed step, but retain it for `make_error` if it `may_be_committed`."""
        if may_be_committed and self.response is not None:
            self.uncertain_response = self.response
        self.response = None

    def should_await_recovery(self) -> bool:
        """Return whether to defer the call while the scheduler cannot be rebuilt, since an error would fail its run."""
        if not self.call.run_token or self.peer.closed:
            return False
        self.recovery_deadline = self.recovery_deadline or time.monotonic() + _RECOVERY_TIMEOUT_SECONDS
        return time.monotonic() < self.recovery_deadline

    def make_error(self, message: str) -> Error:
        """Return an error with `message`, which also says whether the command may take effect, and with which IDs."""
        if self.uncertain_response is None:
            return Error(message)
        message = f"{message.rstrip('.')}. The request may still take effect"
        if not isinstance(self.request, Submit | Trigger):
            return Error(f"{message}.")
        response = msgspec.msgpack.decode(self.uncertain_response)
        run_ids = [response] if isinstance(response, str) else response
        listed_ids = ", ".join(run_ids[:_MAX_LISTED_RUN_IDS])
        if len(run_ids) > _MAX_LISTED_RUN_IDS:
            listed_ids += f" … {run_ids[-1]}"
        return Error(f"{message}, as {listed_ids}. Check `jobdsl runs` before you repeat it.")
