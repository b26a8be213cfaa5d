"""Starts interpreters, and configures and signals the processes of runs."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from jobdsl.environment import HOME_VARIABLE, RUN_VARIABLE, Environment, get_path_additions
from jobdsl.workers.process_tree import list_processes

# A template imports this module, and every import makes each fork slower.
if TYPE_CHECKING:
    import subprocess

# jobdsl itself may be only on the added path. That comes last, so that no user file shadows a library.
_BOOTSTRAP = (
    "import sys; sys.path += [entry for entry in sys.argv.pop().split('\\n') if entry and entry not in sys.path]; "
    "from {} import main; main(*sys.argv[1:])"
)
TEMPLATE_MODULE = "jobdsl.workers.template"
# If this is "spawn", each run starts a new interpreter even where forking is safe.
START_METHOD_VARIABLE = "JOBDSL_START_METHOD"


def can_fork() -> bool:
    """Return whether runs are forked. On macOS the system libraries are not fork-safe."""
    return sys.platform == "linux" and os.environ.get(START_METHOD_VARIABLE) != "spawn"


def build_python_command(python: str, module: str, arguments: Sequence[object], path: Sequence[str]) -> list[str]:
    """Return the command that calls `module.main(*arguments)` in `python`, with `path` appended to `sys.path`."""
    return [python, "-P", "-c", _BOOTSTRAP.format(module), *map(str, arguments), "\n".join(path)]


@functools.lru_cache(maxsize=1)
def get_search_paths(environment: Environment) -> tuple[list[str], list[str]]:
    """Return the directories that `environment` prepends to `sys.path`, and the run's full `sys.path`."""
    before, after = get_path_additions(environment)
    return before, list(dict.fromkeys([*before, *sys.path, *after]))


def spawn(
    environment: Environment, module: str, arguments: Sequence[object], descriptors: Sequence[int], output: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Call `module.main(*arguments)` in a child process with its own session, which this one's signals do not reach."""
    import subprocess

    return subprocess.Popen(
        build_python_command(environment.python, module, arguments, environment.path),
        cwd="/",
        env=dict(environment.variables),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        start_new_session=True,
    )


def get_process_environment(variables: Mapping[str, str]) -> Environment:
    """Return an environment with this process's interpreter and `sys.path`, and with `variables`."""
    path = tuple(str(Path(entry).absolute()) for entry in sys.path)
    return Environment(sys.executable, "/", path, tuple(variables.items()))


def reset_signals() -> None:
    """Restore the default handling of signals that the parent process ignored or blocked, as `nohup` does."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores those two itself.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def signal_group(pid: int, number: signal.Signals) -> None:
    """Send the signal `number` to the process group that `pid` leads, if it still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def prefer_for_oom_kill() -> None:
    """Make the kernel kill this process and its descendants before any other when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")


def has_others_in_group() -> bool:
    """Return whether any other process is in this process's group."""
    return any(process.group == os.getpid() != process.pid and not process.is_zombie for process in list_processes())


def find_marked_pids(token: str, ledger_path: Path) -> list[int]:
    """Return the processes that have a run's `token` in their environment, or were forked from its template.

    This finds the detached processes that no template has adopted: on macOS, or after the template was killed.
    """
    import psutil

    # An adopted copy of the home issues the same tokens.
    home_path = str(ledger_path.parent.parent)
    pids = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            command = process.cmdline()
            is_fork = _BOOTSTRAP.format(TEMPLATE_MODULE) in command and str(ledger_path) in command
            variables = {} if is_fork else process.environ()
            if is_fork or (variables.get(RUN_VARIABLE), variables.get(HOME_VARIABLE, home_path)) == (token, home_path):
                pids.append(process.pid)
    return pids


def describe_exit_status(status: int | None, process: str = "worker") -> str:
    """Return a sentence for the exit `status`, which is negative for a signal and None if unknown."""
    if status is None:
        return f"The {process} died before the run ended."
    if status >= 0:
        return f"The {process} exited with status {status} before the run ended."
    hint = ", which often means that the machine ran out of memory" if -status == signal.SIGKILL else ""
    name = {member.value: member.name for member in signal.Signals}.get(-status, f"signal {-status}")
    return f"The {process} was killed by {name}{hint}."
