"""Checks that the interpreter of a job can run it."""

import functools
import sys

from jobdsl.environment import Environment, get_path_additions
from jobdsl.errors import Error
from jobdsl.version import VERSION

_TIMEOUT_SECONDS = 60
# Imports what a worker imports first, with the same additions to `sys.path`.
_PROBE = (
    "import sys; sys.path += sys.argv[1:]; import jobdsl.workers.template; "
    "from jobdsl.version import VERSION; print('\\njobdsl', VERSION)"
)


@functools.lru_cache(maxsize=32)
def check_interpreter(environment: Environment) -> None:
    """Raise `Error` unless the interpreter of `environment` can import this version of jobdsl's worker."""
    if (python := environment.python) == sys.executable:
        return
    import subprocess

    before, after = get_path_additions(environment)
    try:
        result = subprocess.run(
            [python, "-P", "-c", _PROBE, *before, *after],
            cwd="/",
            env=dict(environment.variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        cause = error.strerror
    except subprocess.TimeoutExpired:
        cause = f"no response in {_TIMEOUT_SECONDS} s"
    else:
        if f"jobdsl {VERSION}" in result.stdout.splitlines():
            return
        cause = (result.stderr.strip() or result.stdout.strip() or "no output").splitlines()[-1][:200]
    raise Error(
        f"python: {python} cannot run jobs ({cause}). Install jobdsl {VERSION} there, "
        f"or run the file as a command, which needs no jobdsl: --command '{python} FILE'."
    )
