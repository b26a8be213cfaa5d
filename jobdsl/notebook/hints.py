"""Rewrites hints for a notebook. They are also mailed and printed in a terminal, so they name CLI commands."""

import re

# These magics take the same arguments as the commands.
_MAGIC_BY_COMMAND = {
    "log": "%job",
    "trigger": "%runJob",
    "rerun": "%rerunJob",
    "backfill": "%backfillJob",
    "debug": "%debugJob",
    "edit": "%editJob",
    "schedule": "%scheduleJob",
    "export": "%exportJobs",
    "apply": "%applyJobs",
}
_COMMAND = re.compile(rf"`jobdsl ({'|'.join(_MAGIC_BY_COMMAND)})(?=[ `])")


def replace_commands_with_magics(hint: str) -> str:
    """Replace each CLI command in `hint` by its equivalent magic, if it has one."""
    return _COMMAND.sub(lambda match: f"`{_MAGIC_BY_COMMAND[match[1]]}", hint)
