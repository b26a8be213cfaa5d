"""The states of a run and the transitions between them."""

from enum import StrEnum


class State(StrEnum):
    """The state of a run. The first four are active, and the rest are terminal."""

    QUEUED = "Queued"
    RUNNING = "Running"
    PAUSING = "Pausing"
    PAUSED = "Paused"
    FINISHED = "Finished"
    ERROR = "Error"
    CANCELLED = "Cancelled"
    ABORTED = "Aborted"
    SKIPPED = "Skipped"
    MISSED = "Missed"


_POST_ATTEMPT_STATES = {State.FINISHED, State.ERROR, State.ABORTED, State.QUEUED}
TRANSITIONS = {
    State.QUEUED: {State.RUNNING, State.CANCELLED, State.ABORTED, State.ERROR, State.SKIPPED, State.MISSED},
    State.RUNNING: {State.PAUSING, *_POST_ATTEMPT_STATES},
    State.PAUSING: {State.PAUSED, State.RUNNING, *_POST_ATTEMPT_STATES},
    State.PAUSED: {State.RUNNING, *_POST_ATTEMPT_STATES},
}
ACTIVE_STATES = frozenset(TRANSITIONS)
STARTED_STATES = ACTIVE_STATES - {State.QUEUED}


class Failure(StrEnum):
    """Why a run is an Error."""

    BODY = "body"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    DIED = "died"
    VALUE = "value"
    ENVIRONMENT = "environment"
    BLOCKED = "blocked"
    CHECK = "check"
    # A permanent delivery failure, such as an address that does not exist.
    REFUSED = "refused"
