"""The installed kernel that a job's `kernel` option names. It needs only ipykernel."""

import base64
import enum
import os
import pickle
import signal
import string
import subprocess
import sys
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.manager import KernelManager

from jobdsl.api.execution import RunFailure
from jobdsl.api.parameters.binding import bind_python_values
from jobdsl.api.parameters.text import format_arguments
from jobdsl.errors import Error
from jobdsl.redaction import mask_secrets
from jobdsl.scheduling.states import Failure
from jobdsl.workers.bodies import pack_last_value
from jobdsl.workers.jupyter_kernels import bootstrap
from jobdsl.workers.jupyter_kernels.launcher import Kernel, KernelClient
from jobdsl.workers.jupyter_kernels.parameters import format_python_assignment
from jobdsl.workers.project_modules import record_if_project_module
from jobdsl.workers.tracebacks import format_process_death


class InstalledKernel(Kernel):
    """A kernel that is started from its kernelspec, and controlled by calls to the functions of `bootstrap.py`."""

    def _start(self) -> int:
        name = self._setup.task.options.kernel
        manager = KernelManager(kernel_name=name, connection_file=self._connection_file)
        try:
            spec: Any = manager.kernel_spec
            command = manager.format_kernel_cmd(["--HistoryManager.enabled=False"])
        except NoSuchKernel:
            raise RunFailure(Failure.ENVIRONMENT, f"The job's kernel, {name}, is no longer installed.") from None
        variables = {key: string.Template(value).safe_substitute(os.environ) for key, value in spec.env.items()}
        # Importing the debugger would otherwise log four lines about breakpoints.
        variables = {"PYDEVD_DISABLE_FILE_VALIDATION": "1", **os.environ, **variables}
        # ipykernel then exits by itself if the run and its worker are both killed.
        variables["JPY_PARENT_PID"] = str(os.getpid())
        self._log = os.dup(sys.stdout.fileno())
        # KernelManager.start_kernel would move the kernel out of the run's process group.
        try:
            self._process = subprocess.Popen(
                command, env=variables, stdout=self._file, stderr=self._file, pass_fds=[self._log]
            )
        except OSError as error:
            error_message = f"The job's kernel, {name}, cannot start: {command[0]}: {error.strerror}."
            raise RunFailure(Failure.ENVIRONMENT, error_message) from None
        return self._process.pid

    async def prepare(self, client: KernelClient) -> None:
        source = Path(bootstrap.__file__).read_text()
        await client.execute_silently(f"exec({source!r}, vars({bootstrap.MODULE_EXPRESSION}))")
        await _call_in_kernel(client, bootstrap.prepare, self._setup.path, format_arguments(self._setup.task.arguments))
        if self._setup.file_parts and self._setup.parameters:
            await _call_in_kernel(client, bootstrap.share_parameters, source, self._setup.path, self._setup.file_parts)

    async def set_parameters(self, client: KernelClient, names: list[str]) -> str:
        parameters = {name: self._setup.parameters[name] for name in names}
        defaults, enumerations = await _call_in_kernel(client, bootstrap.get_defaults, names)
        # An enumeration of the notebook cannot leave its kernel, so a copy selects the member's name.
        for name, member_values in enumerations.items():
            enumeration: Any = enum.Enum(name, member_values)  # type: ignore[misc]
            defaults[name] = next(iter(enumeration))
        values = bind_python_values(parameters, defaults)
        members = {name: values[name].name for name in enumerations if parameters[name].is_text and values[name]}
        try:
            await _call_in_kernel(client, bootstrap.set_variables, values | members, list(members))
        except pickle.PickleError as error:
            raise Error(f"The kernel {self._setup.task.options.kernel} cannot load the parameters: {error}") from None
        return "\n".join(format_python_assignment(name, values[name], parameters[name]) for name in parameters)

    async def finish(self, client: KernelClient) -> None:
        self._execution.packages = await _call_in_kernel(client, bootstrap.get_package_versions)
        for path in await _call_in_kernel(client, bootstrap.list_module_paths):
            record_if_project_module(path)
        try:
            value = await _call_in_kernel(client, bootstrap.get_last_value)
            self.value = pack_last_value(value, self._execution.write)
        except RunFailure:
            raise
        except Exception as error:
            self._execution.write(f"Note: the last value was not kept, since it cannot leave its kernel: {error}")
        await _call_in_kernel(client, bootstrap.redirect_output_to_log, self._log, os.fstat(self._log).st_ino)

    def describe_exit(self) -> str:
        self._file.seek(0)
        return format_process_death(
            super().describe_exit(), mask_secrets(self._file.read().decode(errors="replace"), self.secrets)
        )

    def _read_outcome(self) -> bool:
        """Return whether the kernel was not killed. Its value is already read, and ipykernel may exit uncleanly."""
        return self._status != -signal.SIGKILL


async def _call_in_kernel(client: KernelClient, function: Any, *arguments: object) -> Any:
    """Call `function` of `bootstrap.py` in the kernel, and return its result. Raise `PickleError` if it fails."""
    pickled = pickle.dumps(arguments, bootstrap.PICKLE_PROTOCOL)
    expression = f"{bootstrap.MODULE_EXPRESSION}.call({function.__name__!r}, get_ipython(), {pickled!r})"
    reply = await client.execute_silently("", result=expression)
    if (result := reply["user_expressions"]["result"])["status"] != "ok":
        raise pickle.PickleError(f"{result['ename']}: {result['evalue']}")
    return pickle.loads(base64.b64decode(result["data"]["text/plain"]))
