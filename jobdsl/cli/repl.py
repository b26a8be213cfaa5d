"""The REPL that `jobdsl` starts when it has no command."""

import base64
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer

from jobdsl import __version__
from jobdsl.api.session import Session
from jobdsl.errors import Error
from jobdsl.lang import Interpreter, is_complete
from jobdsl.lang.lexer import ScriptLexer
from jobdsl.notebook import script_completion
from jobdsl.redaction import mask_passwords

_EXIT_COMMANDS = ("exit", "quit")


def run_repl(session: Session) -> None:
    """Prompt for statements and run them in `session` until the user exits. Run piped input as one script."""
    session.interpreter.context.show = _save_chart
    if not sys.stdin.isatty():
        if text := session.display(sys.stdin.buffer.read().decode(errors="replace")):
            click.echo(text)
        return
    click.echo(f"jobdsl {__version__}. Tab completes, NAME? shows help, and Ctrl-D exits.")
    run_prompt_loop(session, create_prompt(session).prompt)


def run_prompt_loop(session: Session, read: Callable[[], str]) -> None:
    """Run each statement that `read` returns, and print its value or error."""
    with contextlib.suppress(EOFError):
        while True:
            try:
                if (text := read()).strip() in _EXIT_COMMANDS:
                    return
                if output := _evaluate_input(session, text):
                    click.echo(output)
            except Error as error:
                click.secho(str(error), fg="red", err=True)
            except KeyboardInterrupt:
                click.echo("Interrupted.", err=True)


def create_prompt(session: Session) -> PromptSession[str]:
    """Return a prompt for `session` with history, completion and highlighting. Enter runs only a complete statement."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def handle_enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_complete(buffer.text) or _parse_help_query(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.insert_text(f"\n{script_completion.compute_indent(buffer.document.text_before_cursor)}")

    session.home.create()
    return PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=bindings,
        history=_History(session.home.path / "history"),
        completer=_Completer(session.interpreter),
        complete_while_typing=False,
        lexer=PygmentsLexer(ScriptLexer),
    )


def _evaluate_input(session: Session, text: str) -> str:
    if name := _parse_help_query(text):
        return script_completion.get_help_at_cursor(session.interpreter, name, 0) or f"Nothing is named '{name}'."
    return session.display(text)


def _parse_help_query(text: str) -> str:
    name, last_character = text.strip()[:-1], text.strip()[-1:]
    return name if last_character == "?" and name.removesuffix("!").isidentifier() else ""


def _save_chart(bundle: dict[str, Any]) -> None:
    with tempfile.NamedTemporaryFile(prefix="jobdsl-chart-", suffix=".png", delete=False) as file:
        file.write(base64.b64decode(bundle["image/png"]))
    click.echo(f"The chart is in {file.name}")


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(mask_passwords(string))


class _Completer(Completer):
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        prefix, matches = script_completion.complete_script(
            self._interpreter, document.text_before_cursor, document.text
        )
        return [Completion(name, -len(prefix)) for name in matches]
