"""Schedule functions, scripts and notebooks from a notebook, with no server to install."""

import importlib
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error, JobFailed, NotFound, Refused, Timeout
from jobdsl.version import VERSION

if TYPE_CHECKING:
    from jobdsl.api.handles import JobHandle, RunHandle
    from jobdsl.api.session import Session, connect, current_job
    from jobdsl.dashboard.widget import JobsWidget
    from jobdsl.scheduling.option_table import JobOptions
    from jobdsl.triggers import next_times

__version__ = VERSION
__all__ = [
    "Error",
    "JobFailed",
    "JobHandle",
    "JobOptions",
    "JobsWidget",
    "NotFound",
    "Refused",
    "RunHandle",
    "Session",
    "Timeout",
    "connect",
    "current_job",
    "next_times",
]

# Imported on first use: every worker imports this package, and most need none of these names.
_MODULE_BY_NAME = {
    "JobHandle": "api.handles",
    "JobOptions": "scheduling.option_table",
    "JobsWidget": "dashboard.widget",
    "RunHandle": "api.handles",
    "Session": "api.session",
    "connect": "api.session",
    "current_job": "api.session",
    "next_times": "triggers",
    "load_ipython_extension": "notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'jobdsl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jobdsl.{_MODULE_BY_NAME[name]}"), name)
