"""The language-specific part of the kernel. ipykernel implements the messaging protocol."""

import functools
import sys
from typing import Any

from ipykernel.iostream import OutStream
from ipykernel.kernelbase import Kernel

from jobdsl.api.session import connect
from jobdsl.errors import Error
from jobdsl.lang import Interpreter, is_complete
from jobdsl.notebook import script_completion
from jobdsl.notebook.cell_output import CellOutput
from jobdsl.notebook.notification_card import build_notification_card
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import pack_script
from jobdsl.values import Value
from jobdsl.version import VERSION
from jobdsl.workers.jupyter_kernels.parameters import set_script_parameter

Reply = dict[str, Any]


class ScriptKernel(Kernel):
    """Executes, completes and inspects script cells."""

    implementation = "jobdsl"
    implementation_version = VERSION
    banner = f"jobdsl {VERSION}"
    language_info: dict[str, object] = {  # noqa: RUF012
        "name": "jobdsl",
        "version": VERSION,
        "file_extension": ".dos",
        "pygments_lexer": "jobdsl",
        # Groovy is the closest built-in editor mode: it has def, braces and C comments, and ignores backticks.
        "codemirror_mode": "groovy",
        "mimetype": "text/x-groovy",
    }
    _last_value: Value = None
    _has_displayed_notifications = False

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        """The interpreter, created with its session on first use."""
        interpreter = connect().interpreter
        interpreter.context.show = lambda bundle: self._publish_message("display_data", data=bundle, metadata={})
        # Log messages would otherwise go to stderr, which Jupyter shows in red.
        interpreter.context.log = interpreter.context.write
        return interpreter

    def set_parent(self, ident: Any, parent: Any, channel: str = "shell") -> None:
        super().set_parent(ident, parent, channel)
        for stream in (sys.stdout, sys.stderr):
            if channel == "shell" and isinstance(stream, OutStream):
                stream.set_parent(parent)

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> Reply:
        try:
            self._execute_cell(code, silent)
        except (Exception, KeyboardInterrupt) as exception:
            # Every request needs a reply, or the cell would appear busy indefinitely.
            error = _to_error(exception)
            failure = {"ename": type(exception).__name__, "evalue": str(error), "traceback": error._render_traceback_()}
            self._publish_message("error", **failure)
            return {"status": "error", "execution_count": self.execution_count, **failure}
        return {"status": "ok", "execution_count": self.execution_count, "payload": [], "user_expressions": {}}

    async def do_complete(self, code: str, cursor_pos: int) -> Reply:
        prefix, matches = script_completion.complete_script(self.interpreter, code[:cursor_pos], code)
        span = {"start": cursor_pos - len(prefix), "end": cursor_pos}
        kinds = [{**span, "text": name, "type": kind} for name, kind in matches.items()]
        return {
            "status": "ok",
            "matches": list(matches),
            "cursor_start": span["start"],
            "cursor_end": span["end"],
            "metadata": {"_jupyter_types_experimental": kinds},
        }

    async def do_inspect(self, code: str, cursor_pos: int, detail_level: int = 0, omit_sections: Any = ()) -> Reply:
        text = script_completion.get_help_at_cursor(self.interpreter, code, cursor_pos)
        return {"status": "ok", "found": bool(text), "data": {"text/plain": text} if text else {}, "metadata": {}}

    async def do_is_complete(self, code: str) -> Reply:
        if is_complete(code):
            return {"status": "complete"}
        return {"status": "incomplete", "indent": script_completion.compute_indent(code)}

    def set_parameter(self, name: str, parameter: Parameter) -> str:
        """Set the variable `name` to `parameter`, when this notebook runs as a job."""
        with self.interpreter.activate():
            return set_script_parameter(self.interpreter.variables, name, parameter)

    def packed_value(self) -> bytes | None:
        """Return the last cell's packed value, which is the result when this notebook runs as a job."""
        with self.interpreter.activate():
            return None if self._last_value is None else pack_script(self._last_value)

    def _execute_cell(self, code: str, silent: bool) -> None:
        if not (silent or self._has_displayed_notifications):
            self._has_displayed_notifications = True
            if card := build_notification_card(has_magics=False):
                self._publish_message("display_data", data=card._repr_mimebundle_(), metadata={})
        self._last_value = self.interpreter.run(code, f"In[{self.execution_count}]")
        if self._last_value is not None and not silent:
            with self.interpreter.activate():
                bundle = CellOutput(self._last_value)._repr_mimebundle_()
            self._publish_message("execute_result", data=bundle, metadata={}, execution_count=self.execution_count)

    def _publish_message(self, message_type: str, **content: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.send_response(self.iopub_socket, message_type, content)


def _to_error(exception: BaseException) -> Error:
    if isinstance(exception, Error):
        return exception
    return Error("Interrupted." if isinstance(exception, KeyboardInterrupt) else f"jobdsl failed: {exception!r}")
