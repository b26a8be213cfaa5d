"""The messages between the pool, its Dask client and the agents."""

from typing import Literal

from msgspec import Raw, Struct

from jobdsl.scheduling.pool import Ended, Halted, Returned, Started, Task
from jobdsl.scheduling.programs import Program
from jobdsl.workers.git_status import GitStatus

Suffix = Literal[".msg", ".object", ".ipynb", ".source", ".charts", ".progress", ".attachments"]
Resources = tuple[tuple[str, float], ...]


class Message(Struct, tag=True, omit_defaults=True):
    """The base of the messages. The class name is the tag on the wire."""


# To an agent


class Reconcile(Message):
    """Opens a conversation. `awaited` has the runs that the host awaits, by ticket, and whether each is paused."""

    awaited: dict[str, dict[int, bool]]


class Grant(Message):
    """Assigns `tasks` to a reservation. The Dask client adds the files and settings, or else `problem`, an error."""

    ticket: str
    reservation: str
    program: Program
    tasks: list[Task]
    files: dict[bytes, bytes] = {}
    data: str = ""
    smtp: str = ""
    git_status: GitStatus = GitStatus()
    problem: str = ""


class Refuse(Message):
    """The host has no tasks for `reservation`."""

    reservation: str


class SetPaused(Message):
    """Pause or resume a run."""

    ticket: str
    number: int
    paused: bool


class Drop(Message):
    """The host has committed the outcomes of these runs. Any that is still running is killed."""

    ticket: str
    numbers: list[int]


class SetHomeFiles(Message):
    """The home's modules, views and holidays, by their paths in the proxy home."""

    files: dict[bytes, bytes]


class Answer(Message):
    """The host's framed reply to a run's request."""

    connection: int
    reply: bytes


ToAgent = Reconcile | Grant | Refuse | SetPaused | Drop | SetHomeFiles | Answer


# From an agent


class Reserved(Message):
    """A reservation has started. Its ID is its first ticket. `spare` is set once that ticket's runs have ended."""

    reservation: str
    spare: bool = False


class Chunk(Message):
    """Part of a run's file, whose total length is now `size`."""

    ticket: str
    number: int
    suffix: Suffix
    offset: int
    size: int
    data: bytes
    sync: bool = False


class RunEvent(Message):
    """An event from the worker's local pool for one of the ticket's runs."""

    ticket: str
    event: Started | Halted | Returned | Ended
    # For an outcome: the sources of its project modules.
    module_sources: list[bytes] = []


FromAgent = Reserved | Chunk | RunEvent


class Updates(Struct):
    """`updates` is a list of FromAgent, for the pool. `calls` are the runs' requests to the host, by connection."""

    updates: Raw
    calls: dict[int, bytes]


# From the pool to its Dask client


class Offer(Message):
    """Submits a reservation. `workers` is empty if any worker is eligible."""

    ticket: str
    priority: int
    resources: Resources
    workers: list[str]


class Withdraw(Message):
    """Cancels an offer."""

    ticket: str


class Post(Message):
    """A command for an agent, valid only in `conversation`. With `can_wait`, it is sent with the next command."""

    address: str
    conversation: str
    order: ToAgent
    can_wait: bool = False


class FinalDrop(Message):
    """A `Drop` that must be delivered even though the host is shutting down."""

    address: str
    order: Drop


ToClient = Offer | Withdraw | Post | FinalDrop


# From the Dask client to the pool


class Member(Struct):
    """A Dask worker. One with an error message in `problem` cannot run jobs."""

    threads: int
    resources: dict[str, float]
    problem: str = ""


class Members(Message):
    """The cluster's workers, by address."""

    members: dict[str, Member]


class Unreachable(Message):
    """Dask's scheduler does not respond."""

    reason: str


class Joined(Message):
    """A conversation has begun. `agent` changes if the worker at `address` restarts."""

    address: str
    agent: str
    conversation: str


class Received(Message):
    """An encoded list of `FromAgent` from the worker at `address`."""

    address: str
    updates: Raw


class Released(Message):
    """Dask has released the reservation."""

    ticket: str


ToPool = Members | Unreachable | Joined | Received | Released
