"""A post-mortem debugger for scripts. pdb cannot serve, since compiled scripts have no Python source or lines."""

import cmd
import traceback
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.runtime_errors import SPANS_KEY
from jobdsl.syntax.errors import format_location, get_line_number
from jobdsl.syntax.nodes import EMPTY_SPAN, Span
from jobdsl.values import Value, to_text

_HELP_TEXT = "Enter script code, or where, up, down, list, locals or quit. `p NAME` prints a variable of such a name."
_CONTEXT_LINE_COUNT = 5
_ALIASES = {"w": "where", "bt": "where", "u": "up", "d": "down", "l": "list", "q": "quit", "c": "quit", "EOF": "quit"}


class ScriptFrame(NamedTuple):
    """The location and the variables of one call."""

    span: Span
    variables: dict[str, Value]


def list_script_frames(error: BaseException | None) -> list[ScriptFrame]:
    """Return the script's calls in the tracebacks of `error` and its causes, outermost first."""
    frames: dict[object, ScriptFrame] = {}
    while error is not None:
        for frame, index in traceback.walk_tb(error.__traceback__):
            if SPANS_KEY in frame.f_builtins and (span := frame.f_builtins[SPANS_KEY][index]) is not EMPTY_SPAN:
                # The names of the compiler's temporaries are not identifiers.
                variables = {**frame.f_globals, **frame.f_locals}
                names = (name for name in variables if name.isidentifier() and name != "__builtins__")
                frames[frame] = ScriptFrame(span, {name: variables[name] for name in names})
        error = error.__cause__
    return list(frames.values())


class ScriptDebugger(cmd.Cmd):
    """Evaluates script code with the variables of one of `frames`. Its commands are named as in pdb."""

    prompt = "(dos) "

    def __init__(self, frames: list[ScriptFrame], interpreter: Interpreter) -> None:
        super().__init__()
        self._frames = frames
        self._index = len(frames) - 1
        self._interpreter = interpreter

    def run(self) -> None:
        """Read and execute commands until the user quits."""
        self._print_frame(self._index)
        self.cmdloop(_HELP_TEXT)

    def onecmd(self, line: str) -> bool:
        """Execute `line`, which is a command only if it is one word. Return whether to quit."""
        line = line.strip()
        command = _ALIASES.get(line, line)
        if hasattr(self, f"do_{command}"):
            return bool(super().onecmd(command))
        self._evaluate_code(line.removeprefix("p "))
        return False

    def do_help(self, argument: str) -> None:
        """Print the commands."""
        print(_HELP_TEXT)

    def do_where(self, argument: str) -> None:
        """Print the calls that led to the error."""
        for index in range(len(self._frames)):
            self._print_frame(index)

    def do_up(self, argument: str) -> None:
        """Select the caller."""
        self._index = max(self._index - 1, 0)
        self._print_frame(self._index)

    def do_down(self, argument: str) -> None:
        """Select the callee."""
        self._index = min(self._index + 1, len(self._frames) - 1)
        self._print_frame(self._index)

    def do_list(self, argument: str) -> None:
        """Print the source around the selected line."""
        span = self._frames[self._index].span
        current_number = get_line_number(span)
        for number, line in enumerate(span.source.text.splitlines(), span.source.first_line):
            if abs(number - current_number) <= _CONTEXT_LINE_COUNT:
                print(f"{number:4} {'->' if number == current_number else '  '} {line}")

    def do_locals(self, argument: str) -> None:
        """Print the names of the selected call's variables."""
        print(", ".join(self._frames[self._index].variables))

    def do_quit(self, argument: str) -> bool:
        """End the session."""
        return True

    def _print_frame(self, index: int) -> None:
        span = self._frames[index].span
        line = span.source.text.split("\n")[get_line_number(span) - span.source.first_line]
        print(f"{'>' if index == self._index else ' '} {format_location(span)}: {line.strip()}")

    def _evaluate_code(self, code: str) -> None:
        interpreter = Interpreter(self._interpreter.context)
        interpreter.namespace = self._interpreter.namespace
        interpreter.global_scope = self._interpreter.global_scope
        interpreter.variables = self._frames[self._index].variables
        try:
            if (value := interpreter.run(code, "<debugger>")) is not None:
                with interpreter.activate():
                    print(to_text(value))
        except Error as error:
            print(error)
