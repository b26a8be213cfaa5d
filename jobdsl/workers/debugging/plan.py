"""What the launcher passes to the process that it starts."""

from msgspec import Struct

from jobdsl.scheduling.debug_target import DebugTarget

# Without a terminal, the process requests a line of input by writing its prompt between two of these.
PROMPT_DELIMITER = "\0"


class DebugPlan(Struct):
    """The `target` to repeat, and the real `home`, which is read with the login `user_token`."""

    target: DebugTarget
    home: str
    user_token: str
    # The recorded content of source files, by path, which replaces their present content.
    sources: dict[str, bytes]
    relays_input: bool
