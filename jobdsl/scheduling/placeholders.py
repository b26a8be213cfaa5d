"""Placeholders for stored records that cannot be decoded, so that one such record does not close the home.

Each function takes the record's `key`, its stored JSON `text`, and the decoder's `reason`.
"""

import re

from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.records import ADMIN, Job, Notification, Options, Run
from jobdsl.scheduling.states import Failure, State
from jobdsl.triggers import to_datetime


def make_placeholder_job(key: str, text: str, reason: str) -> Job:
    """Return a paused job for the record `text`, which cannot be loaded for `reason`. The record is left unchanged."""
    name = _find_string(text, "name") or key
    return Job(key, name, ADMIN, "schedule", paused=True, problem=f"Cannot be loaded: {reason}")


def make_placeholder_run(key: str, text: str, reason: str) -> Run:
    """Return a run that has ended as an Error. It replaces the stored record, whose `text` its error retains."""
    number = re.search(r'"number":(\d{1,18})', text)
    now = wall_clock()
    return Run(
        int(number[1]) if number else 0,
        key,
        _find_string(text, "name") or key,
        _find_string(text, "owner") or ADMIN,
        description="",
        program="",
        options=Options(),
        received=now,
        date=to_datetime(now, "UTC").date(),
        state=State.ERROR,
        ended=now,
        failure=Failure.ENVIRONMENT,
        error=f"Cannot be loaded: {reason}\nThe stored record was: {text}",
    )


def make_placeholder_notification(key: str, text: str, reason: str) -> Notification:
    """Return a notification for the administrator whose message retains `text`."""
    name = _find_string(text, "name") or key
    return Notification(int(key), wall_clock(), name, "", "Problem", f"Cannot be loaded: {reason}\n{text}", (ADMIN,))


def _find_string(text: str, field_name: str) -> str:
    match = re.search(rf'"{field_name}":"([^"]*)"', text)
    return match[1] if match else ""
