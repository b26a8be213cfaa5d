"""Tab completion for the magics: flags, job names, and script code in a script cell."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error
from jobdsl.notebook.argument_parser import NAME_AND_FILE, MagicParser

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from jobdsl.notebook.magics import Magics

_MAGIC = re.compile(r"\s*(?:[\w, ]+=\s*)?(%%?\w+)\s")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_MAGICS_WITH_JOB_NAME = (
    *("%getJobMessage", "%getJobReturn", "%job", "%%scheduleJob", "%%submitJob"),
    *("%editJob", "%runJob", "%rerunJob", "%backfillJob"),
)


class Completer:
    """An IPython completion matcher."""

    matcher_api_version = 2
    matcher_priority = 200

    def __init__(self, magics: Magics, parsers: Mapping[str, MagicParser]) -> None:
        self.__qualname__ = "jobdsl"  # IPython identifies matchers by this name.
        self._magics = magics
        self._parsers = parsers

    def install(self, shell: InteractiveShell) -> None:
        """Add this matcher to `shell`, replacing any from an earlier `%load_ext`."""
        matchers = shell.Completer.custom_matchers
        matchers[:] = [*(matcher for matcher in matchers if not isinstance(matcher, Completer)), self]

    def __call__(self, context: Any) -> dict[str, Any]:
        from IPython.core.completer import SimpleCompletion

        cell_lines = context.full_text.split("\n")
        before_cursor = "\n".join([*cell_lines[: context.cursor_line], context.text_until_cursor])
        with contextlib.suppress(Error):
            if result := self._find_completions(before_cursor, context.full_text):
                fragment, matches = result
                completions = [SimpleCompletion(text, type=kind) for text, kind in matches.items()]
                return {"completions": completions, "matched_fragment": fragment, "suppress": True}
        return {"completions": []}

    def _find_completions(self, before_cursor: str, cell: str) -> tuple[str, dict[str, str]] | None:
        """Return the fragment at the end of `before_cursor` and its completions with their kinds, or None to defer."""
        first_line, is_in_body, _ = before_cursor.lstrip().partition("\n")
        line = before_cursor.rpartition("\n")[2]
        cell_magic, magic = (match[1] if (match := _MAGIC.match(text)) else "" for text in (f"{first_line}\n", line))
        is_script_cell = cell_magic.startswith("%%") and cell_magic in self._parsers and "--python" not in first_line
        is_call = magic == "%scheduleJob" and not NAME_AND_FILE.match(line.partition(magic)[2])
        if magic == "%dos" or is_call or (is_in_body and is_script_cell):
            from jobdsl.notebook.script_completion import complete_script

            return complete_script(self._magics.interpreter, before_cursor, cell)
        if magic not in self._parsers:
            return None
        prefix = re.split(r"[\s,`]", line)[-1]
        if prefix.startswith("-"):
            return prefix, _filter_by_prefix(prefix, self._parsers[magic].flags, "keyword")
        # IPython completes file names.
        if magic not in _MAGICS_WITH_JOB_NAME or re.search(r"--(file|directory|wait-for)\s+\S*$", line):
            return None
        from jobdsl.notebook.script_completion import list_job_names

        return _complete_job_name(line, list_job_names(self._magics.session))


def _complete_job_name(line: str, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Return the last fragment of `line`, and the `names` that complete it, quoted where necessary."""
    unclosed = re.search(r"""(['"])(.*)""", _QUOTED.sub("", line))
    if unclosed:
        quote, prefix = unclosed.groups()
        return prefix, {name + quote: "instance" for name in names if name.startswith(prefix) and quote not in name}
    prefix = re.split(r"[\s,`]", line)[-1]
    matches = (name for name in names if name.startswith(prefix))
    return prefix, {shlex.quote(name) if re.search(r"""[\s'"\\]""", name) else name: "instance" for name in matches}


def _filter_by_prefix(prefix: str, names: Iterable[str], kind: str) -> dict[str, str]:
    return {name: kind for name in names if name.startswith(prefix)}
