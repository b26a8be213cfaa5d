"""Converts a shell command into a body that can be stored."""

import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

import msgspec

from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.errors import Error
from jobdsl.redaction import find_secrets, mask_secrets
from jobdsl.scheduling.programs import Body

COMMAND_KEYS = ("command", "shell", "stdin")
# Linux limits one argument of a process to 128 KiB.
_MAX_COMMAND_BYTES = 100_000
_MAX_TITLE_LENGTH = 200
_ASSIGNMENT = re.compile(r"""\b(\w+)=["']?([^\s"'$;][^\s"';]*)""")


def prepare_command_body(command: Any = None, shell: Any = None, stdin: Any = None) -> PreparedBody:
    """Return the body that runs `command` in `shell`, with the text `stdin` as its standard input."""
    if command is None:
        raise Error("shell and stdin apply only to a job that has a command.")
    if not isinstance(command, str) or not command.strip() or "\0" in command:
        raise Error(f"command must be non-empty text without NUL characters, not {repr(command)[:80]}.")
    if len(code := os.fsencode(command)) > _MAX_COMMAND_BYTES:
        raise Error(f"command has {len(code):,} bytes, over the limit of {_MAX_COMMAND_BYTES:,}. Use a .sh file.")
    if not isinstance(stdin, str | None):
        raise Error(f"stdin must be text, not {repr(stdin)[:80]}.")
    if shell is not None and not (isinstance(shell, str | os.PathLike) and shutil.which(shell)):
        raise Error(f"shell: there is no program {shell}.")
    source = mask_secrets(code.decode(errors="replace"), find_secrets(dict(_ASSIGNMENT.findall(command))))
    title = " ".join(source.split())[:_MAX_TITLE_LENGTH]
    body = Body("command", code, title, source, shell=os.fspath(shell or ""), stdin=os.fsencode(stdin or ""))
    return PreparedBody(body, lambda: msgspec.msgpack.encode([body.code, body.shell, body.stdin]))


def pop_command_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove `COMMAND_KEYS` from `keywords`, and return those that are not None."""
    return {name: value for name in COMMAND_KEYS if (value := keywords.pop(name, None)) is not None}


def get_command_keywords(body: Body | None) -> Mapping[str, str]:
    """Return the keywords that recreate `body`, or none if it is not a command."""
    if body is None or body.kind != "command":
        return {}
    keywords = {"command": os.fsdecode(body.code), "shell": body.shell, "stdin": os.fsdecode(body.stdin)}
    return {name: value for name, value in keywords.items() if value}
