"""Merges the `[defaults]` table of a jobs file into the table of each job."""

from collections.abc import Mapping
from typing import Any

from jobdsl.scheduling.option_table import TRIGGER_KEYS

# The keys that define times, which exclude each other, and the modifiers that each of them does not accept.
_INAPPLICABLE_MODIFIERS = {"at": ("between",), "cron": ("on", "between"), "every": ()}


def merge_defaults(defaults: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's `table` with the keys of `defaults` that it lacks. The value "" removes a default.

    Parameters are merged by name. A default that does not apply to the job's kind of schedule is omitted.
    """
    own_keys = [key for key in _INAPPLICABLE_MODIFIERS if table.get(key, "") != ""]
    time_keys = own_keys or [key for key in _INAPPLICABLE_MODIFIERS if key in defaults and key not in table]
    if time_keys:
        omitted_keys = {*(_INAPPLICABLE_MODIFIERS.keys() - time_keys), *_INAPPLICABLE_MODIFIERS[time_keys[0]]}
    else:
        omitted_keys = set(TRIGGER_KEYS)
    merged = {key: value for key, value in defaults.items() if key not in omitted_keys} | dict(table)
    if isinstance(defaults.get("parameters"), dict) and isinstance(table.get("parameters"), dict):
        merged["parameters"] = defaults["parameters"] | table["parameters"]
    return {key: value for key, value in merged.items() if value != "" or key not in defaults}
