"""The connection to one agent. It goes through Dask's scheduler, so the host needs no route to a worker."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from jobdsl.errors import Error, Refused
from jobdsl.home import Home
from jobdsl.ipc.protocol import PROTOCOL, Call, Hello, encode_error_reply, encode_frame, resolve_socket_address
from jobdsl.workers.dask import agent, file_transfer
from jobdsl.workers.dask import messages as m
from jobdsl.workers.dask.streams import read_message
from jobdsl.workers.git_status import get_git_status

_RESPONSE_TIMEOUT_SECONDS = 300.0
_MAX_COMMAND_DELAY_SECONDS = 1.0
_RECONNECT_DELAY_SECONDS = 0.1
_NO_RUN_TOKEN_REPLY = encode_error_reply(Refused("On a Dask worker, only a run can reach the home."))
_decode_updates = msgspec.msgpack.Decoder(m.Updates).decode


class AgentConnection:
    """Sends the pool's commands to an agent, and receives the agent's updates and its runs' requests."""

    def __init__(self, home: Home, name: str, client: Any, address: str, pool: asyncio.StreamWriter) -> None:
        self._home = home
        self._name = name
        self._client = client
        self._address = address
        self._pool = pool
        self._is_open = False
        self._conversation = ""
        self._commands: list[m.ToAgent] = []
        self._is_urgent = asyncio.Event()
        self._sent_home_files: file_transfer.FileVersions | None = None

    def open(self, on_disconnect: Callable[[], None]) -> None:
        """Begin a conversation. After each disconnection, call `on_disconnect` and begin another."""
        self._is_open = True
        self._task = asyncio.create_task(self._maintain_connection(on_disconnect))

    def close(self) -> None:
        """End the conversation."""
        self._is_open = False  # A task group that fails while it is cancelled raises only the failure.
        self._task.cancel()

    def post(self, post: m.Post) -> None:
        """Queue the command in `post`, unless it belongs to an earlier conversation."""
        if post.conversation == self._conversation:
            self._commands += self._attach_files(post.order) if isinstance(post.order, m.Grant) else [post.order]
            if not post.can_wait:
                self._is_urgent.set()

    def get_unsent_drops(self) -> list[m.Drop]:
        """Return the queued `Drop` commands, which are valid in any conversation."""
        return [command for command in self._commands if isinstance(command, m.Drop)]

    async def send_commands(self, commands: Sequence[m.ToAgent], conversation: str) -> None:
        """Send `commands` to the agent immediately."""
        await self._call_agent("apply", conversation, commands=msgspec.msgpack.encode(commands))

    async def _maintain_connection(self, on_disconnect: Callable[[], None]) -> None:
        while self._is_open:
            # After any error, either a new conversation recovers, or the next worker listing removes this worker.
            with contextlib.suppress(Exception):
                await self._run_conversation()
            self._conversation = ""
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)
            on_disconnect()

    async def _run_conversation(self) -> None:
        responses = await self._client.run(agent.open_conversation, self._name, workers=[self._address])
        identity, self._conversation = responses[self._address]
        self._commands = []
        self._sent_home_files = None
        self._pool.write(encode_frame(m.Joined(self._address, identity, self._conversation)))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._send_queued_commands())
            while True:
                updates = _decode_updates(await self._call_agent("listen", self._conversation))
                self._pool.write(encode_frame(m.Received(self._address, updates.updates)))
                for connection, request in updates.calls.items():
                    group.create_task(self._forward_request(connection, request))
                await self._pool.drain()

    async def _send_queued_commands(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_COMMAND_DELAY_SECONDS):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            commands, self._commands = self._commands, []
            if commands:
                await self.send_commands(commands, self._conversation)

    async def _call_agent(self, operation: str, conversation: str, **arguments: bytes) -> bytes:
        message = {"op": f"{self._name}-{operation}", "conversation": conversation, **arguments}
        async with asyncio.timeout(_RESPONSE_TIMEOUT_SECONDS):
            response: bytes | None = await self._client.scheduler.proxy(worker=self._address, msg=message)
        if response is None:
            raise ConnectionResetError(f"the conversation {conversation} has ended")
        return response

    async def _forward_request(self, connection: int, request: bytes) -> None:
        call = msgspec.msgpack.decode(request, type=Call)
        # Without a run token, the host would authenticate the caller as the owner of the home.
        reply = await self._call_host(call) if call.run_token else _NO_RUN_TOKEN_REPLY
        self._commands.append(m.Answer(connection, reply))
        self._is_urgent.set()

    async def _call_host(self, call: Call) -> bytes:
        with resolve_socket_address(self._home) as address:
            reader, writer = await asyncio.open_unix_connection(address)
        with contextlib.closing(writer):
            writer.write(encode_frame(Hello(PROTOCOL)) + encode_frame(call))
            await read_message(reader)
            return encode_frame(msgspec.Raw(await read_message(reader)))

    def _attach_files(self, grant: m.Grant) -> list[m.ToAgent]:
        commands: list[m.ToAgent] = []
        try:
            grant.files = file_transfer.collect_run_files(grant.program, grant.tasks)
            home = file_transfer.apply_author_settings(self._home, grant.program)
            grant.data = file_transfer.mark_data_location(home, self._name)
            grant.git_status = get_git_status(self._home, grant.program, map(os.fsdecode, grant.files))
            grant.smtp = home.settings.smtp
            if (file_versions := file_transfer.list_home_files(home)) != self._sent_home_files:
                commands.append(m.SetHomeFiles(file_transfer.read_home_files(file_versions)))
                self._sent_home_files = file_versions
        except (Error, OSError) as error:
            grant.problem = f"The job's files cannot be sent to the cluster: {error}"
        return [*commands, grant]
