"""Parses the format of crontab(5)."""

import re
from typing import NamedTuple

from jobdsl.errors import Error

MAX_CRONTAB_BYTES = 2**20
_VARIABLE = re.compile(r"""(?P<name>"[^"=]+"|'[^'=]+'|[^\s=]+)[ \t]*=[ \t]*(?P<value>.*)""")
# cronie allows a leading hyphen, which suppresses logging, and the option -n, which mails only failures.
_ENTRY = re.compile(r"-?(?P<times>@\S+|[^\s@]\S*(?:[ \t]+\S+){4})[ \t]+(?:-n[ \t]+)?(?P<command>\S.*)")
_ESCAPE_OR_PERCENT = re.compile(r"\\.|%")


class Entry(NamedTuple):
    """A line that schedules `command`, with the `variables` that the lines above it set."""

    line_number: int
    cron: str
    command: str
    stdin: str
    variables: dict[str, str]


class RejectedLine(NamedTuple):
    """A line that was not imported. Its text is omitted, since it may contain a password."""

    line_number: int
    reason: str


def parse_crontab(content: bytes) -> tuple[list[Entry], list[RejectedLine]]:
    """Return the entries of `content` and its malformed lines. The time fields are not validated."""
    if len(content) > MAX_CRONTAB_BYTES:
        raise Error(f"The crontab is over the limit of {MAX_CRONTAB_BYTES:,} bytes.")
    entries = []
    rejected = []
    variables: dict[str, str] = {}
    for line_number, encoded_line in enumerate(content.splitlines(), 1):
        if encoded_line.lstrip()[:1] in (b"", b"#"):
            continue
        try:
            line = encoded_line.decode("utf-8-sig").lstrip()
            if variable := _VARIABLE.fullmatch(line.rstrip()):
                variables = variables | _parse_variable(variable["name"], variable["value"])
            elif entry := _ENTRY.fullmatch(line):
                command, stdin = _split_command(entry["command"])
                entries.append(Entry(line_number, " ".join(entry["times"].split()), command, stdin, variables))
            elif line and not line.startswith("#"):
                raise Error("The line is neither NAME=VALUE nor five time fields and a command.")
        except UnicodeDecodeError:
            rejected.append(RejectedLine(line_number, "It is not UTF-8 text."))
        except Error as error:
            rejected.append(RejectedLine(line_number, str(error)))
    return entries, rejected


def _parse_variable(name: str, value: str) -> dict[str, str]:
    if not (name := _unquote(name)).isidentifier():
        raise Error(f"The variable name {name[:40]!r} is not a valid identifier.")
    return {name: _unquote(value)}


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _split_command(text: str) -> tuple[str, str]:
    """Split `text` into a command and its standard input. An unescaped % is a newline; the first ends the command."""
    unescaped = _ESCAPE_OR_PERCENT.sub(lambda match: {"%": "\n", r"\%": "%"}.get(match[0], match[0]), text)
    command, _, stdin = unescaped.partition("\n")
    return command, stdin.removesuffix("\n") + "\n" if stdin else ""
