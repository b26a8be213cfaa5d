"""A job body that is ready to be stored."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jobdsl.scheduling.programs import Body


@dataclass(frozen=True)
class PreparedBody:
    """A serialized body, with the warnings for its author."""

    body: Body
    # Returns bytes that depend only on the body's behavior, not on where or when it was defined.
    get_canonical_form: Callable[[], bytes] = bytes
    warnings: tuple[str, ...] = ()
    # The callable that a Python body was created from.
    function: Callable[..., Any] | None = None
    # The files of the user modules that the body imports at run time.
    module_files: tuple[str, ...] = ()

    def compute_fingerprint(self) -> str:
        """Return a hash that is equal for equivalent bodies."""
        return hashlib.blake2b(self.get_canonical_form() or self.body.code, digest_size=16).hexdigest()
