"""The exception classes that jobdsl raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """An error that the user can correct. Its message names the cause and is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays in place of a traceback."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class NotFound(Error):
    """No job or run has that name."""


class Refused(Error):
    """The caller lacks the required permission."""


class JobFailed(Error):
    """The result of a run was requested, but the run did not finish successfully."""


class Timeout(Error, TimeoutError):
    """The timeout expired before a response arrived."""


class WrongType(Error, TypeError):
    """An argument of a Python API function has the wrong type."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the item of `valid_names` closest to `name`, or "" if none is close."""
    by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1, cutoff=0.7)
    return f" Did you mean '{by_casefold[matches[0]]}'?" if matches else ""
