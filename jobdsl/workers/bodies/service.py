"""Runs a service: a function that is looked up by name for each run."""

import sys

from jobdsl.api.execution import Execution
from jobdsl.api.services import find_service
from jobdsl.scheduling.programs import Body
from jobdsl.workers.bodies import python


def run(body: Body, execution: Execution) -> bytes | None:
    """Find the Python or script function that `body` names, call it, and return its packed value."""
    function = find_service(body.code.decode(), execution.session)
    if (values := sys.modules.get("jobdsl.values")) and isinstance(function, values.Function):
        from jobdsl.workers.bodies import script

        with execution.session.interpreter.context.activate():
            return script.call(function, execution)
    return python.call_function(function, execution)
