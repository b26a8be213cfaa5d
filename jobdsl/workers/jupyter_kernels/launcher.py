"""The client side of a kernel: starts it, logs its output, and reports how it exited."""

import abc
import asyncio
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import AsyncIterator, Callable
from queue import Empty
from typing import Any

import zmq
from jupyter_client.asynchronous import AsyncKernelClient
from jupyter_client.channels import AsyncZMQSocketChannel
from jupyter_client.connect import write_connection_file

from jobdsl.api.execution import Execution, RunFailure
from jobdsl.errors import Error
from jobdsl.redaction import find_secrets
from jobdsl.scheduling.states import Failure
from jobdsl.workers import processes
from jobdsl.workers.jupyter_kernels.bootstrap import VARIABLE_SET
from jobdsl.workers.jupyter_kernels.messages import SET_PARAMETERS, KernelOutcome, KernelSetup
from jobdsl.workers.log import encode_secret_marker, merge_secrets
from jobdsl.workers.preload import KERNEL_MODULE

_POLL_INTERVAL_SECONDS = 0.002


class _ShellChannel(AsyncZMQSocketChannel):
    def send(self, msg: dict[str, Any]) -> None:
        """Send `msg`, and wake any task that awaits a reply which has already arrived.

        jupyter_client sends through a blocking shadow of the socket, which consumes its edge-triggered read event.
        An Output widget sends while a cell's reply is awaited. Reading `EVENTS` makes pyzmq dispatch the event.
        """
        super().send(msg)
        assert self.socket
        self.socket.get(zmq.EVENTS)


class KernelClient(AsyncKernelClient):
    """The client of a kernel that is a child of this process."""

    is_running: Callable[[], bool]

    async def is_alive(self) -> bool:
        """Return whether the process is running. Heartbeats would report a busy kernel as dead."""
        return self.is_running()

    def execute(self, *args: Any, **kwargs: Any) -> str:
        """Send an execute request with `stop_on_error` off in `kwargs`, so that a failure does not abort the next."""
        return super().execute(*args, **kwargs | {"stop_on_error": False})

    async def execute_silently(self, code: str, **expressions: str) -> dict[str, Any]:
        """Execute `code` outside the notebook's history and evaluate `expressions`. Return the reply, or raise."""
        request = self.execute(code, silent=True, store_history=False, user_expressions=expressions)
        while self.is_running():
            with contextlib.suppress(Empty):
                if (reply := await self.shell_channel.get_msg(timeout=0.2))["parent_header"].get("msg_id") == request:
                    if reply["content"]["status"] != "ok":
                        raise Error(reply["content"].get("evalue", "The kernel refused a request."))
                    return dict(reply["content"])
        raise RunFailure(Failure.DIED, "The kernel died between two cells.")


class Kernel(abc.ABC):
    """A kernel process. It uses Unix sockets in a private directory, so two kernels cannot race for a port."""

    def __init__(self, setup: KernelSetup, execution: Execution) -> None:
        self.value: bytes | None = None
        # The secrets in the run's environment variables, including those that the notebook sets.
        self.secrets = find_secrets(os.environ)
        self._setup = setup
        self._execution = execution
        # A socket's path is limited to about a hundred bytes, and TMPDIR may be long.
        self._directory = tempfile.mkdtemp(prefix="jobdsl-kernel-", dir="/tmp")
        self._connection_file = f"{self._directory}/kernel.json"
        # An anonymous file, so that a killed run leaves nothing on disk.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._status: int | None = None
        key = os.urandom(16).hex().encode()
        write_connection_file(self._connection_file, ip=f"{self._directory}/socket", key=key, transport="ipc")
        try:
            self._pid = self._start()
        except BaseException:
            shutil.rmtree(self._directory)
            raise

    @abc.abstractmethod
    def _start(self) -> int:
        """Start the kernel as a child process, and return its PID."""

    @abc.abstractmethod
    async def set_parameters(self, client: KernelClient, names: list[str]) -> str:
        """Set the parameters in `names`, and return their assignments as source for the executed copy."""

    async def prepare(self, client: KernelClient) -> None:  # noqa: B027
        """Prepare the kernel of `client` for the first cell."""

    async def finish(self, client: KernelClient) -> None:  # noqa: B027
        """Collect the results through `client` after the last cell, if no cell has failed."""

    @abc.abstractmethod
    def _read_outcome(self) -> bool:
        """Read the outcome of a kernel that has exited, and return whether it exited successfully."""

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[KernelClient]:
        """Yield a client once the kernel responds. On exit, shut the kernel down and wait for its process."""
        client = KernelClient(connection_file=self._connection_file, shell_channel_class=_ShellChannel)
        client.is_running = self._is_running
        client.allow_stdin = False
        client.load_connection_file()
        # Never drop output, and connect as soon as the kernel listens.
        client.context.setsockopt(zmq.RCVHWM, 0)
        client.context.setsockopt(zmq.RECONNECT_IVL, 2)
        client.start_channels(stdin=False, hb=False)
        self._copy_to_log(client.iopub_channel)
        try:
            try:
                await self._await_channels(client)
            finally:
                shutil.rmtree(self._directory)
            await self.prepare(client)
            yield client
        finally:
            if self._is_running():
                client.shutdown()
            await self._await_exit(client)
            client.stop_channels()
            error_message = "" if self._read_outcome() else self.describe_exit()
            self._file.close()
        if error_message:
            raise RunFailure(Failure.DIED, f"After the last cell: {error_message}")

    def describe_exit(self) -> str:
        """Return a sentence that describes how the kernel's process exited."""
        return processes.describe_exit_status(self._status, "kernel")

    def _copy_to_log(self, channel: Any) -> None:
        """Log all stream output on `channel`, including what a thread prints after its cell has finished."""
        receive = channel.get_msg

        async def get_msg(timeout: float | None = None) -> Any:
            message = await receive(timeout)
            content = message["content"]
            if message["msg_type"] == "stream":
                sys.stdout.write(content["text"])
            elif message["msg_type"] == VARIABLE_SET:
                self.secrets = merge_secrets(self.secrets, content["name"], content["value"])
                sys.stdout.write(encode_secret_marker(content["name"], content["value"]).decode())
            return message

        channel.get_msg = get_msg

    async def _await_channels(self, client: KernelClient) -> None:
        """Wait for a message on each channel of `client`, which is the only proof that its socket has connected.

        Output that is published before then is lost. `wait_for_ready` would idle for 0.2 s.
        """
        client.kernel_info()
        client.control_channel.send(client.session.msg("kernel_info_request"))
        pending_channels = [client.control_channel, client.shell_channel, client.iopub_channel]
        while pending_channels:
            if not self._is_running():
                raise RunFailure(Failure.DIED, f"The notebook did not start. {self.describe_exit()}")
            try:
                await pending_channels[0].get_msg(timeout=0.05)
                del pending_channels[0]
            except Empty:
                if len(pending_channels) == 1:
                    client.kernel_info()

    async def _await_exit(self, client: KernelClient) -> None:
        """Wait without a timeout for the kernel of `client` to exit; log what its threads and exit handlers print."""
        delay_seconds = _POLL_INTERVAL_SECONDS
        while True:
            is_running = self._is_running()
            while await client.iopub_channel.msg_ready():
                await client.iopub_channel.get_msg()
            if not is_running:
                return
            await asyncio.sleep(delay_seconds := min(1.1 * delay_seconds, 0.1))

    def _is_running(self) -> bool:
        if self._status is None and (wait_result := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(wait_result[1])
        return self._status is None


class ForkedKernel(Kernel):
    """A kernel in the job's interpreter, forked from the run's process where the platform allows."""

    def _start(self) -> int:
        pickle.dump(self._setup, self._file)
        arguments = self._connection_file, str(self._file.fileno())
        if not processes.can_fork():
            command = processes.build_python_command(sys.executable, KERNEL_MODULE, arguments, sys.path)
            self._process = subprocess.Popen(command, pass_fds=[self._file.fileno()])
            return self._process.pid
        if pid := os.fork():
            return pid
        try:
            from jobdsl.workers.jupyter_kernels.forked import main

            main(*arguments)
        except BaseException:
            self._execution.write(traceback.format_exc())
        os._exit(1)

    async def set_parameters(self, client: KernelClient, names: list[str]) -> str:
        """Send only `names`, because the kernel has the values in its setup."""
        return str((await client.execute_silently("\n".join([SET_PARAMETERS, *names])))["parameters"])

    def _read_outcome(self) -> bool:
        self._file.seek(0)
        if self._status != 0 or not isinstance(outcome := pickle.loads(self._file.read()), KernelOutcome):
            return False
        execution = self._execution
        execution.has_read_date |= outcome.read_date
        execution.packages = outcome.packages
        self.value = outcome.value
        return True
