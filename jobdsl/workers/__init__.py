"""Runs bodies outside the host's process. This package may import `api` and all packages below it.

    in the host      local.py (the pool), worker_proxy.py (one worker), ledger.py, processes.py; dask/ for Dask
    in a template    template.py, child.py, messages.py, preload.py, imports.py, log.py, recorder.py
    in a run         runner.py, shutdown.py, pause.py, result_checks.py, tracebacks.py, matplotlib_capture.py,
                     bodies/, jupyter_kernels/

Every module that a template imports makes each fork slower, so these modules defer imports that few runs need.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobdsl.home import Home
    from jobdsl.scheduling.pool import Pool


def make_pools(home: Home) -> dict[str, Pool]:
    """Return the pools for a host of `home`, keyed by `local` or `cluster`."""
    from jobdsl.workers.local import LocalPool

    if not home.settings.dask:
        return {"local": LocalPool(home)}
    from jobdsl.workers.dask.pool import ClusterPool

    return {"local": LocalPool(home), "cluster": ClusterPool(home)}
