"""The main function of a forked kernel, in which `current_job()` and `connect()` work as in any body."""

import atexit
import contextlib
import faulthandler
import fcntl
import functools
import importlib
import os
import pickle
import stat
import sys
import termios
import time
from pathlib import Path
from typing import Any, NoReturn

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from jobdsl.api import execution as executions
from jobdsl.api.execution import Execution, HomeChannel
from jobdsl.api.input_recorder import InputRecorder
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.pause_lock import delay_pause
from jobdsl.scheduling.records import Parameter
from jobdsl.workers import shutdown
from jobdsl.workers.bodies import pack_last_value
from jobdsl.workers.imports import PackageVersions, block_import, unload_modules
from jobdsl.workers.jupyter_kernels import bootstrap
from jobdsl.workers.jupyter_kernels.messages import SET_PARAMETERS, KernelOutcome, KernelSetup
from jobdsl.workers.jupyter_kernels.parameters import set_python_parameter
from jobdsl.workers.project_modules import install_import_hook

_NATIVE_OUTPUT_TIMEOUT_SECONDS = 10.0

# ipykernel would set this, but a template imports Matplotlib before the kernel starts.
os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
# Preload into the template what every kernel imports at startup. A run needs no debugpy, which is slow to import.
for _name in ("ipykernel.debugger", "IPython.core.debugger", "IPython.core.completerlib", "tornado.platform.asyncio"):
    with contextlib.suppress(ImportError), block_import("debugpy"):
        importlib.import_module(_name)


class _App(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        """Remove the high-water mark of `context`, at which output for a busy client is dropped."""
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)


class _PythonKernel(IPythonKernel):
    shell: Any

    def set_parameter(self, name: str, parameter: Parameter) -> str:
        return set_python_parameter(self.shell.user_ns, name, parameter)

    def packed_value(self) -> bytes | None:
        last_result = self.shell.last_execution_result
        value = bootstrap.to_run_value(last_result.result if last_result else None)
        return pack_last_value(value, print)


def main(connection_file: str, descriptor: str) -> NoReturn:
    """Serve as the run's kernel until the client shuts it down, and then exit as the interpreter would.

    The file `descriptor` holds the pickled `KernelSetup`, and receives the `KernelOutcome`.
    """
    shared_file = os.fdopen(int(descriptor), "r+b", closefd=False)
    shared_file.seek(0)
    setup: KernelSetup = pickle.load(shared_file)
    del sys.argv[1:]
    sys.path.insert(0, str(Path(setup.path).parent))
    # The client imported these with an optional dependency blocked.
    unload_modules(["jsonschema", "nbformat", "nbclient"])
    home = Home.find()
    defer_pause = functools.partial(delay_pause, home, setup.task.token)
    inputs = InputRecorder(home, setup.task.token)
    executions.current = execution = Execution(setup.task, HomeChannel(home), print, defer_pause, inputs)
    install_import_hook()

    config = Config({"HistoryManager": {"enabled": False}})
    app = _App.instance(kernel_class=_make_kernel_class(setup), connection_file=connection_file, config=config)
    # The kernel's streams reach the log through the client, and must not be logged twice.
    log = os.fdopen(os.dup(2), "w", buffering=1, encoding="utf-8", errors="backslashreplace")
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), 1)
        os.dup2(null_device.fileno(), 2)
    app.initialize([])
    if setup.language == "python":
        bootstrap.install_hooks(app.shell)
    faulthandler.enable(log)
    app.start()

    shutdown.flush_output()
    sys.stdout = sys.stderr = log
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        value = app.kernel.packed_value()
    except Error as error:
        value = None
        print(f"Note: the last cell's value was not kept. {error}")
    # Closing the sockets is slow, and can abort the process while another thread publishes.
    atexit.unregister(app.close)
    atexit.unregister(app.iopub_thread.stop)
    for thread in filter(None, [app.control_thread, app.shell_channel_thread]):
        with contextlib.suppress(RuntimeError):  # Its loop has closed already.
            thread.stop()
    shutdown.finish_program()
    shutdown.flush_files()
    outcome = KernelOutcome(execution.has_read_date, PackageVersions().update(), value)
    shared_file.seek(0)
    pickle.dump(outcome, shared_file)
    shared_file.flush()
    os._exit(0)


def _make_kernel_class(setup: KernelSetup) -> type:
    base: Any = _PythonKernel
    if setup.language == "jobdsl":
        from jobdsl_kernel.kernel import ScriptKernel

        base = ScriptKernel

    class RunKernel(base):
        async def do_execute(self, code: str, silent: bool, *args: Any, **kwargs: Any) -> Any:
            first_line, *names = code.split("\n")
            if first_line != SET_PARAMETERS:
                reply = await super().do_execute(code, silent, *args, **kwargs)
                _await_native_output()
                return reply
            try:
                lines = [self.set_parameter(name, setup.parameters[name]) for name in names]
            except Error as error:
                return {"status": "error", "ename": "Error", "evalue": str(error), "traceback": []}
            return {"status": "ok", "execution_count": None, "parameters": "\n".join(lines)}

        async def _progressively_terminate_all_children(self) -> None:
            """Do nothing. ipykernel would kill the children and wait 30 s, but the exit handlers join them."""

    return RunKernel


def _await_native_output() -> None:
    """Wait until ipykernel's threads have drained the pipes of descriptors 1 and 2, which can lag behind a cell."""
    deadline = time.monotonic() + _NATIVE_OUTPUT_TIMEOUT_SECONDS
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            while stat.S_ISFIFO(os.fstat(descriptor).st_mode) and time.monotonic() < deadline:
                if not any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
                    break
                time.sleep(0.01)
