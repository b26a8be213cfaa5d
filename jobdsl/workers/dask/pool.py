"""The pool of a Dask cluster's threads.

It makes all decisions on the host's thread, and never blocks on the network.
"""

import contextlib
import itertools
import os
import secrets
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from jobdsl.home import Home
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.module_sources import store_source
from jobdsl.scheduling.pool import Ended, Event, Returned, Started, Task
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.run_files import open_run_file, save_progress
from jobdsl.scheduling.states import Failure, State
from jobdsl.workers.dask import messages as m
from jobdsl.workers.dask.client_process import ClientProcess
from jobdsl.workers.dask.leases import GrantedRun, GrantLog, GrantRecord
from jobdsl.workers.dask.write_retries import RETRY_SECONDS, WriteRetries
from jobdsl.workers.worker_proxy import make_start_failure

_MAX_FINAL_DROPS = 1_000
_IDLE_RESERVATION_SECONDS = 0.05
_decode_updates = msgspec.msgpack.Decoder(list[m.FromAgent]).decode


class _PendingOffer(NamedTuple):
    program: Program
    tasks: list[Task]
    resources: m.Resources


class ClusterPool:
    """A `Pool` whose capacity is the thread count of the cluster's usable workers. `Pool` documents the methods."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._grants = GrantLog(home)
        self._client = ClientProcess(home)
        # None while Dask's scheduler is unreachable.
        self._members: dict[str, m.Member] | None = None
        self._outage = ""
        self._connections: dict[str, m.Joined] = {}
        self._offers: dict[str, _PendingOffer] = {}
        self._ticket_by_run: dict[int, str] = {}
        # The latest ticket of each reservation that uses capacity. One that waits for resources uses none.
        self._reservations: dict[str, str] = {}
        # The worker address and expiry time of each idle reservation.
        self._idle_reservations: dict[str, tuple[str, float]] = {}
        self._has_new_capacity = False
        self._active_grants = {number: grant for grant in self._grants.by_ticket.values() for number in grant.runs}
        # Any of these may have started. One that has not is returned when its agent reports that.
        self._events: list[Event] = [
            _make_started_event(grant, number) for number, grant in self._active_grants.items()
        ]
        self._uncommitted: dict[str, list[int]] = {}
        self._aborted: deque[m.FinalDrop] = deque(maxlen=_MAX_FINAL_DROPS)
        self._write_retries = WriteRetries(self._apply_update, self._on_write_failure)

    @property
    def error_message(self) -> str:
        cluster = f"The Dask cluster at {self._home.settings.dask}"
        if self._members is None:
            return self._outage and f"{cluster} cannot be reached, so its runs wait: {self._outage}."
        messages = [member.problem for member in self._members.values() if member.problem]
        if not self._members and self._offers:
            messages.append(f"{cluster} has no workers, so its runs wait.")
        for required in {offer.resources for offer in self._offers.values() if offer.resources}:
            if not any(_has_resources(member, required) for member in self._get_usable_members().values()):
                messages.append(f"Runs wait for a Dask worker with the resources {dict(required)}.")
        return " ".join(messages)

    def get_capacity(self) -> int:
        # An adaptive cluster starts a worker only after it has received a task.
        return (
            0
            if self._members is None
            else max(1, sum(member.threads for member in self._get_usable_members().values()))
        )

    def list_occupants(self) -> list[int]:
        first_runs = {grant.ticket: number for number, grant in reversed(self._active_grants.items())}
        return [*first_runs.values(), *(0 for ticket in self._reservations.values() if ticket not in first_runs)]

    def start(self, program: Program, tasks: list[Task]) -> None:
        usable, members = self._get_usable_members(), self._members or {}
        if members and not usable:
            self._events += [make_start_failure(task, next(iter(members.values())).problem) for task in tasks]
            return
        for resources, group in itertools.groupby(tasks, lambda task: task.options.resources):
            ticket = secrets.token_hex(8)
            offer = _PendingOffer(program, list(group), resources)
            if self._idle_reservations and not resources:
                reservation, (address, _) = self._idle_reservations.popitem()
                self._grant(self._connections[address], ticket, reservation, offer)
                continue
            self._offers[ticket] = offer
            self._ticket_by_run.update((task.number, ticket) for task in offer.tasks)
            if resources:
                self._has_new_capacity = True
            else:
                self._reservations[ticket] = ticket
            workers = list(usable) if len(usable) < len(members) else []
            self._client.send(m.Offer(ticket, offer.tasks[0].options.priority, resources, workers))

    def prepare(self, program: Program, runs: int) -> None:
        """Do nothing: the worker to warm up for `program` is unknown until Dask schedules the reservation."""

    def poll(self) -> list[Event]:
        self._write_retries.retry()
        for message in self._client.receive():
            match message:
                case m.Received() if message.address in self._connections:
                    self._receive(self._connections[message.address], _decode_updates(message.updates))
                case m.Released():
                    self._cancel_reservation(message.ticket)
                case m.Joined():
                    self._reconcile(message)
                case m.Members():
                    self._set_members(message.members)
                case m.Unreachable():
                    self._members = None
                    self._outage = message.reason
                    for ticket in [*self._offers, *self._reservations, *self._idle_reservations]:
                        self._cancel_reservation(ticket)
        for reservation, (address, expires_at) in list(self._idle_reservations.items()):
            if time.monotonic() > expires_at:
                del self._idle_reservations[reservation]
                self._reservations[reservation] = ""
                self._post(address, m.Refuse(reservation))
        events, self._events = self._events, []
        self._has_new_capacity = False
        return events

    def revoke(self, number: int) -> None:
        if number in self._ticket_by_run:
            self._cancel_reservation(self._ticket_by_run[number])
        elif grant := self._active_grants.get(number):
            self._events.append(_make_started_event(grant, number))

    def abort(self, number: int, reason: str) -> None:
        if grant := self._active_grants.get(number):
            self._end_run(grant, Ended(number, grant.runs[number].attempt, State.ABORTED, None, reason, forced=True))
            self._aborted.append(m.FinalDrop(grant.address, m.Drop(grant.ticket, [number])))

    def pause(self, number: int) -> None:
        self._set_paused(number, paused=True)

    def resume(self, number: int) -> None:
        self._set_paused(number, paused=False)

    def acknowledge(self) -> None:
        if self._events or not self._uncommitted:
            return
        grants = [self._grants.by_ticket[ticket] for ticket in self._uncommitted]
        aborted = {final_drop.order.ticket for final_drop in self._aborted}
        for grant in grants:
            numbers = self._uncommitted.pop(grant.ticket)
            grant.runs = {number: run for number, run in grant.runs.items() if number not in numbers}
            self._post(grant.address, m.Drop(grant.ticket, numbers), can_wait=grant.ticket not in aborted)
        self._grants.save(grants, sync=False)

    def get_poll_timeout(self) -> float | None:
        if self._events or self._has_new_capacity:
            return 0.0
        if self._idle_reservations:
            return _IDLE_RESERVATION_SECONDS
        return RETRY_SECONDS if self._write_retries.has_waiting_updates else None

    def fileno(self) -> int:
        return self._client.fileno()

    def close(self) -> None:
        # With no active run, there may be no next host to kill the aborted ones.
        final_drops = [final_drop for final_drop in self._aborted if final_drop.order.ticket not in self._uncommitted]
        for final_drop in final_drops:
            self._client.send(final_drop)
        self._client.close(kill=self._members is None and not final_drops)

    def _get_usable_members(self) -> dict[str, m.Member]:
        return {address: member for address, member in (self._members or {}).items() if not member.problem}

    def _set_members(self, members: dict[str, m.Member]) -> None:
        self._members = members
        # The offers were made to a different set of workers.
        for ticket in list(self._offers):
            self._cancel_reservation(ticket)
        usable = self._get_usable_members()
        self._connections = {
            address: connection for address, connection in self._connections.items() if address in members
        }
        self._idle_reservations = {
            reservation: idle for reservation, idle in self._idle_reservations.items() if idle[0] in members
        }
        self._fail_lost_runs([number for number, grant in self._active_grants.items() if grant.address not in usable])

    def _reconcile(self, connection: m.Joined) -> None:
        self._connections[connection.address] = connection
        worker_grants = {
            number: grant for number, grant in self._active_grants.items() if grant.address == connection.address
        }
        self._fail_lost_runs([number for number, grant in worker_grants.items() if grant.agent != connection.agent])
        grants = (grant for grant in self._grants.by_ticket.values() if grant.agent == connection.agent)
        awaited = {grant.ticket: {number: run.paused for number, run in grant.runs.items()} for grant in grants}
        self._post(connection.address, m.Reconcile(awaited))

    def _fail_lost_runs(self, numbers: list[int]) -> None:
        for number in numbers:
            grant = self._active_grants[number]
            error = f"The Dask worker {grant.address} was lost without reporting the run's outcome."
            self._events.append(_make_started_event(grant, number))
            self._end_run(
                grant, Ended(number, grant.runs[number].attempt, State.ERROR, None, error, Failure.DIED, True)
            )

    def _cancel_reservation(self, ticket: str) -> None:
        self._reservations.pop(ticket, None)
        self._idle_reservations.pop(ticket, None)
        if offer := self._take_offer(ticket):
            self._events += [Returned(task.number, task.attempt) for task in offer.tasks]
            self._client.send(m.Withdraw(ticket))

    def _take_offer(self, ticket: str) -> _PendingOffer | None:
        offer = self._offers.pop(ticket, None)
        for task in offer.tasks if offer else ():
            del self._ticket_by_run[task.number]
        return offer

    def _receive(self, connection: m.Joined, updates: list[m.FromAgent]) -> None:
        for update in updates:
            if isinstance(update, m.Reserved):
                self._on_reserved(connection, update)
            else:
                self._write_retries.submit(_get_run_number(update), update)

    def _apply_update(self, update: m.Chunk | m.RunEvent) -> None:
        number = _get_run_number(update)
        grant = self._active_grants.get(number)
        if grant is None or grant.ticket != update.ticket:
            return
        if isinstance(update, m.Chunk):
            self._write_chunk(grant, update)
        elif isinstance(update.event, Ended):
            self._store_modules(update.event, update.module_sources)
            self._end_run(grant, update.event)
        elif isinstance(update.event, Returned):
            self._events.append(Returned(number, grant.runs.pop(number).attempt))
            self._grants.save([self._active_grants.pop(number)], sync=False)
        else:
            self._events.append(update.event)

    def _store_modules(self, outcome: Ended, sources: list[bytes]) -> None:
        """Store `sources`, and resolve the module paths of `outcome` that are relative to the home."""
        for source in sources:
            store_source(self._home, source)
        outcome.module_hashes = {str(self._home.path / path): digest for path, digest in outcome.module_hashes.items()}

    def _on_reserved(self, connection: m.Joined, reserved: m.Reserved) -> None:
        if offer := self._take_offer(reserved.reservation):
            self._grant(connection, reserved.reservation, reserved.reservation, offer)
        elif reserved.spare and self._reservations.pop(reserved.reservation, ""):
            self._idle_reservations[reserved.reservation] = (
                connection.address,
                time.monotonic() + _IDLE_RESERVATION_SECONDS,
            )
        else:
            self._post(connection.address, m.Refuse(reserved.reservation))

    def _grant(self, connection: m.Joined, ticket: str, reservation: str, offer: _PendingOffer) -> None:
        tasks = offer.tasks
        runs = {task.number: GrantedRun(task.attempt, task.id, self._get_log_size(task)) for task in tasks}
        grant = GrantRecord(ticket, connection.address, connection.agent, wall_clock() + tasks[0].clock_shift, runs)
        self._active_grants.update(dict.fromkeys(runs, grant))
        self._reservations[reservation] = ticket
        self._grants.save([grant], sync=True)
        self._post(connection.address, m.Grant(ticket, reservation, offer.program, tasks))

    def _get_log_size(self, task: Task) -> int:
        with contextlib.suppress(FileNotFoundError):
            return Path(self._home.get_run_file(task.id, ".msg")).stat().st_size
        return 0

    def _write_chunk(self, grant: GrantRecord, chunk: m.Chunk) -> None:
        run = grant.runs[chunk.number]
        start = run.log_start if chunk.suffix == ".msg" else 0
        if chunk.suffix == ".progress":
            save_progress(self._home, run.id, chunk.data)
            return
        descriptor = open_run_file(self._home, run.id, chunk.suffix, os.O_WRONLY)
        with os.fdopen(descriptor, "wb") as file:
            if file.seek(0, os.SEEK_END) > start + chunk.size:
                file.truncate(start + chunk.size)
            file.seek(start + chunk.offset)
            file.write(chunk.data)
            if chunk.sync:
                file.flush()
                os.fsync(descriptor)

    def _on_write_failure(self, chunk: m.Chunk, error: OSError) -> None:
        # A log that cannot be written must not fail the run, and a small value is in the outcome too.
        if chunk.suffix == ".object" and chunk.sync:
            grant = self._active_grants[chunk.number]
            attempt = grant.runs[chunk.number].attempt
            error_message = f"The job's value cannot be stored: {error.strerror}."
            self._end_run(grant, Ended(chunk.number, attempt, State.ERROR, None, error_message, Failure.VALUE, True))

    def _end_run(self, grant: GrantRecord, outcome: Ended) -> None:
        del self._active_grants[outcome.number]
        self._uncommitted.setdefault(grant.ticket, []).append(outcome.number)
        self._events.append(outcome)

    def _set_paused(self, number: int, paused: bool) -> None:
        if grant := self._active_grants.get(number):
            grant.runs[number].paused = paused
            self._grants.save([grant], sync=True)
            self._post(grant.address, m.SetPaused(grant.ticket, number, paused))

    def _post(self, address: str, command: m.ToAgent, can_wait: bool = False) -> None:
        """Send `command` to the agent at `address`. A lost command is reconciled when the next conversation opens."""
        if connection := self._connections.get(address):
            self._client.send(m.Post(address, connection.conversation, command, can_wait))


def _get_run_number(update: m.Chunk | m.RunEvent) -> int:
    return update.number if isinstance(update, m.Chunk) else update.event.number


def _make_started_event(grant: GrantRecord, number: int) -> Started:
    return Started(number, grant.runs[number].attempt, grant.at, urlsplit(grant.address).hostname or grant.address)


def _has_resources(member: m.Member, required: m.Resources) -> bool:
    return all(member.resources.get(name, 0) >= amount for name, amount in required)
