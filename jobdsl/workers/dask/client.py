"""The host's Dask client process. It relays messages and makes no decisions about runs."""

import asyncio
import contextlib
import hashlib
import logging
import os
import pkgutil
import platform
import secrets
import socket
import time
from collections.abc import Coroutine
from operator import call
from pathlib import Path
from typing import Any

import msgspec

from jobdsl.home import Home
from jobdsl.ipc.protocol import encode_frame
from jobdsl.version import VERSION
from jobdsl.workers.dask import agent
from jobdsl.workers.dask import messages as m
from jobdsl.workers.dask.connection import AgentConnection
from jobdsl.workers.dask.streams import DISCONNECT_ERRORS, read_message

_MEMBER_POLL_SECONDS = 1.0
_PUBLISH_INTERVAL_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 30.0
_CONNECT_TIMEOUT_SECONDS = 3.0
_RESPONSE_TIMEOUT_SECONDS = 30.0
_SHUTDOWN_TIMEOUT_SECONDS = 10.0
_decode = msgspec.msgpack.Decoder(m.ToClient).decode


def main(home_path: str, address: str, descriptor: str) -> None:
    """Serve the host on the socket `descriptor` with the Dask scheduler at `address`, until the host disconnects."""
    asyncio.run(_serve(Home(Path(home_path)), address, socket.socket(fileno=int(descriptor))))


async def _serve(home: Home, address: str, host: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=host)
    dask_client = DaskClient(home, address, writer)
    connection = asyncio.create_task(dask_client.maintain_connection())
    with contextlib.suppress(*DISCONNECT_ERRORS):
        while True:
            dask_client.apply(_decode(await read_message(reader)))
    connection.cancel()
    with contextlib.suppress(Exception):
        await asyncio.wait_for(dask_client.finish(), _SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(0)  # Dask's own shutdown would wait for the pending long polls of the agents.


class DaskClient:
    """Submits reservations, monitors the cluster's workers, and maintains a connection to the agent of each."""

    def __init__(self, home: Home, address: str, pool: asyncio.StreamWriter) -> None:
        self._home = home
        self._address = address
        self._pool = pool
        self._name = _get_cluster_name(home)
        self._client: Any = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: dict[str, AgentConnection] = {}
        # For each probed worker that cannot run jobs: the reason, and the time of the probe.
        self._worker_errors: dict[str, tuple[str, float]] = {}
        self._members_due = asyncio.Event()
        self._futures: dict[str, Any] = {}
        # The worker address of each reservation that has received a grant.
        self._granted: dict[str, str] = {}
        self._published: set[str] | None = None
        self._final_drops: list[m.FinalDrop] = []

    def apply(self, message: m.ToClient) -> None:
        """Handle a `message` from the pool."""
        match message:
            case m.Offer() if self._client:
                self._submit_reservation(message)
            case m.Offer():
                self._send(m.Released(message.ticket))
            case m.Withdraw():
                self._release_reservation(message.ticket)
            case m.Post() if message.address in self._connections:
                self._connections[message.address].post(message)
                if isinstance(message.order, m.Grant) and message.order.reservation in self._futures:
                    self._granted[message.order.reservation] = message.address
            case m.FinalDrop():
                self._final_drops.append(message)

    async def maintain_connection(self) -> None:
        """Connect to Dask's scheduler. Report each outage to the pool, and reconnect."""
        while True:
            try:
                await self._connect()
                await self._adopt_published()
                self._start_task(self._publish_periodically())
                await self._watch_members()
            except ModuleNotFoundError as error:
                self._send(m.Unreachable(f"{error}. Install jobdsl[dask] where the host runs"))
            except Exception as error:
                self._send(m.Unreachable(_describe_root_cause(error)))
            self._stop_tasks()
            self._futures = {}
            self._granted = {}
            self._published = None
            self._worker_errors = {}
            client, self._client = self._client, None
            if client:
                with contextlib.suppress(Exception):
                    await client.close(timeout=_CONNECT_TIMEOUT_SECONDS)
            await asyncio.sleep(_MEMBER_POLL_SECONDS)

    async def finish(self) -> None:
        """Deliver the final drops and publish the reservations for the next host, before this process exits."""
        unsent = [
            m.FinalDrop(address, drop)
            for address, connection in self._connections.items()
            for drop in connection.get_unsent_drops()
        ]
        self._stop_tasks()
        if self._client is None:
            await self._connect()
        workers = (await self._client.scheduler.identity(n_workers=-1))["workers"]
        final_drops = [final_drop for final_drop in self._final_drops + unsent if final_drop.address in workers]
        for address in {final_drop.address for final_drop in final_drops}:
            connection = AgentConnection(self._home, self._name, self._client, address, self._pool)
            await connection.send_commands(
                [final_drop.order for final_drop in final_drops if final_drop.address == address], conversation=""
            )
        if self._published is not None:
            await self._publish()

    async def _connect(self) -> None:
        from distributed import Client

        # `status` reports the reason for an outage. Logging it at every attempt would fill the disk.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self._client = await Client(self._address, asynchronous=True, timeout=_CONNECT_TIMEOUT_SECONDS, name=self._name)

    async def _watch_members(self) -> None:
        last_sent_members = None
        stream = self._client.scheduler_comm
        # Dask's client reconnects by itself, without its futures.
        while self._client.scheduler_comm is stream:
            self._members_due.clear()
            identity = await asyncio.wait_for(self._client.scheduler.identity(n_workers=-1), _RESPONSE_TIMEOUT_SECONDS)
            workers = identity["workers"]
            self._worker_errors = {
                address: probe_result for address, probe_result in self._worker_errors.items() if address in workers
            }
            for address in self._connections.keys() - workers.keys():
                self._connections.pop(address).close()
            # Dask would leave these pending forever if no other worker is eligible.
            for ticket in [ticket for ticket, address in self._granted.items() if address not in workers]:
                self._release_reservation(ticket)
            await asyncio.gather(
                *(self._probe_worker(address) for address in workers if address not in self._connections)
            )
            members = {
                address: m.Member(
                    details["nthreads"], details["resources"], self._worker_errors.get(address, ("", 0))[0]
                )
                for address, details in workers.items()
            }
            if members != last_sent_members:
                self._send(m.Members(last_sent_members := members))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._members_due.wait(), _MEMBER_POLL_SECONDS)
        raise ConnectionError("the connection to its scheduler was lost")

    async def _probe_worker(self, address: str) -> None:
        if (
            address in self._worker_errors
            and time.monotonic() < self._worker_errors[address][1] + _PROBE_INTERVAL_SECONDS
        ):
            return
        # A worker that does not respond is slow or dying, and is probed again at the next worker listing.
        with contextlib.suppress(OSError):
            if error_message := await asyncio.wait_for(self._get_worker_error(address), _CONNECT_TIMEOUT_SECONDS):
                self._worker_errors[address] = f"The Dask worker {address} {error_message}.", time.monotonic()
            else:
                self._worker_errors.pop(address, None)
                connection = self._connections[address] = AgentConnection(
                    self._home, self._name, self._client, address, self._pool
                )
                connection.open(on_disconnect=self._members_due.set)

    async def _get_worker_error(self, address: str) -> str:
        """Return why the worker at `address` cannot run jobs, or an empty string.

        Only the standard library is called until the worker is known to have jobdsl.
        """

        async def call_on_worker(function: Any, *arguments: str) -> Any:
            return (await self._client.run(function, *arguments, workers=[address]))[address]

        remote_version = await call_on_worker(platform.python_version)
        local_version = platform.python_version()
        if remote_version.split(".")[:2] != local_version.split(".")[:2]:
            return f"runs Python {remote_version} and the host runs {local_version}: their pickles are incompatible"
        try:
            remote_version = await call_on_worker(pkgutil.resolve_name, "jobdsl:__version__")
            if remote_version != VERSION:
                return f"has jobdsl {remote_version}: install {VERSION} there and restart it"
            return str(await call_on_worker(agent.install, self._name))
        except OSError:
            raise
        except Exception as error:
            return f"cannot import jobdsl ({error}): install jobdsl {VERSION} there and restart it"

    def _submit_reservation(self, offer: m.Offer) -> None:
        from dask.task_spec import Task

        # Resolved by name, so that Dask's scheduler, which unpickles every task, needs no jobdsl.
        reserve = Task(None, pkgutil.resolve_name, f"{agent.__name__}:{agent.reserve.__name__}")
        future = self._client.submit(
            call,
            reserve,
            self._name,
            offer.ticket,
            key=f"jobdsl-{offer.ticket}",
            priority=offer.priority,
            resources=dict(offer.resources),
            workers=offer.workers,
        )
        self._track_reservation(offer.ticket, future)

    def _track_reservation(self, ticket: str, future: Any) -> None:
        async def await_end() -> None:
            from distributed import wait

            with contextlib.suppress(Exception):
                await wait([future])
            self._release_reservation(ticket)
            self._send(m.Released(ticket))

        self._futures[ticket] = future
        self._start_task(await_end())

    def _release_reservation(self, ticket: str) -> None:
        self._granted.pop(ticket, None)
        if ticket in self._futures:
            self._futures.pop(ticket).release()

    async def _adopt_published(self) -> None:
        reservations = await self._client.get_dataset(self._name, default={})
        self._published = set(reservations)
        for ticket, (address, future) in reservations.items():
            self._granted[ticket] = address
            self._track_reservation(ticket, future)

    async def _publish_periodically(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)
            with contextlib.suppress(OSError):
                await self._publish()

    async def _publish(self) -> None:
        """Publish the reservations. Otherwise Dask would drop them when this process exits, and see idle workers."""
        if (granted := set(self._granted)) == self._published:
            return
        if granted:
            reservations = {ticket: (address, self._futures[ticket]) for ticket, address in self._granted.items()}
            await self._client.publish_dataset(reservations, name=self._name, override=True)
        else:
            await self._client.unpublish_dataset(self._name)
        self._published = granted

    def _send(self, message: m.ToPool) -> None:
        self._pool.write(encode_frame(message))

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _stop_tasks(self) -> None:
        for work in self._tasks:
            work.cancel()
        while self._connections:
            self._connections.popitem()[1].close()


def _get_cluster_name(home: Home) -> str:
    """Return the name of `home` in the cluster. It includes the path, so that a copy of the home has another."""
    id_path = home.runtime / "cluster.id"
    if not id_path.exists():
        id_path.write_text(secrets.token_hex(16))
    return f"jobdsl-{hashlib.blake2b(id_path.read_bytes() + bytes(home.path), digest_size=8).hexdigest()}"


def _describe_root_cause(error: BaseException) -> str:
    """Return the root cause of `error`. Dask wraps a refused connection or a rejected certificate in a timeout."""
    while error.__cause__:
        error = error.__cause__
    return str(error).rstrip(".") or "it does not respond"
