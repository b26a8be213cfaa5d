"""Parsing of a magic's arguments with the same click declarations as the `jobdsl` command."""

import re
import shlex
from collections.abc import Callable
from typing import Any

import click

from jobdsl.api.click_command import Command
from jobdsl.errors import Error

_MAX_LINE_LENGTH = 100_000
# A comment is a # outside quotes and surrounded by whitespace, since a URL or a name may contain one.
_COMMENT = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*'|\\.)|(?<!\S)#(?!\S).*""")

# Matches the arguments of `%scheduleJob NAME FILE`. The script form would have a comma between its arguments.
NAME_AND_FILE = re.compile(r"""\s*(?:[^\s,("']+|"[^"]*"|'[^']*')\s+[^\s,]""")

name_argument = click.argument("name", callback=lambda context, argument, name: name.removeprefix("`"))


class MagicParser:
    """A parser for the arguments and flags that click decorators declare on `function`."""

    def __init__(self, magic: str, function: Callable[..., Any]) -> None:
        self._magic = magic
        self._function = function
        parameters = list(reversed(getattr(function, "__click_params__", [])))
        self._command = Command(magic, params=parameters, help=function.__doc__, add_help_option=False)

    @property
    def help(self) -> str:
        """The help text that `?` shows for the magic."""
        return self._command.get_help(click.Context(self._command, info_name=self._magic, terminal_width=100))

    @property
    def flags(self) -> list[str]:
        """The long name of each flag."""
        return [flag for parameter in self._command.params for flag in parameter.opts if flag.startswith("--")]

    def call(self, receiver: object, line: str, *cell: str) -> Any:
        """Call the function with `receiver`, the `cell` if there is one, and the arguments in `line` as keywords.

        Raise `Error` if `line` is too long or invalid.
        """
        if len(line) > _MAX_LINE_LENGTH:
            raise Error(f"{self._magic}: the line is longer than {_MAX_LINE_LENGTH:,} characters.")
        try:
            tokens = shlex.split(_COMMENT.sub(lambda match: match[1] or "", line))
        except ValueError as error:
            raise Error(f"{self._magic}: a quote is not closed, or the line ends in a backslash.") from error
        try:
            return self._function(receiver, *cell, **self._command.make_context(self._magic, tokens).params)
        except click.ClickException as error:
            message = error.format_message().removesuffix(".")
            hint = "Quote a value that has spaces" if "extra argument" in message else f"See {self._magic}? for help"
            if not message.endswith(("?", ")")):
                message += "."
            raise Error(f"{self._magic}: {message} {hint}.") from error
