"""Converting a job to the `Define` request that would recreate it, and diffing two such requests."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.scheduling.option_table import export_options
from jobdsl.scheduling.option_types import format_option_value
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import Job, Options, Parameter
from jobdsl.scheduling.requests import Define

if TYPE_CHECKING:
    from jobdsl.scheduling.live_state import LiveState

_CHECK_PREFIX = "check:"


class Fingerprints(NamedTuple):
    """Hashes of a job's functions that do not depend on where they were defined. `str` returns the stored form."""

    body: str = ""
    on_complete: str = ""
    check: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, the stored form."""
        others, _, check = text.partition(f" {_CHECK_PREFIX}")
        body, _, on_complete = others.partition(" ")
        return cls(body, on_complete, check)

    def __str__(self) -> str:
        text = f"{self.body} {self.on_complete}".rstrip()
        return f"{text} {_CHECK_PREFIX}{self.check}" if self.check else text


class Change(NamedTuple):
    """One difference between two definitions. An empty `before` or `after` means that the setting is absent."""

    name: str
    before: str
    after: str

    def __str__(self) -> str:
        if self.before == self.after:
            return f"{self.name}: changed"
        if not self.after:
            return f"{self.name}: dropped (was {self.before})"
        return f"{self.name}: {self.after} (was {self.before})" if self.before else f"{self.name}: {self.after} (new)"


def to_definition(live: LiveState, job: Job) -> Define:
    """Return the request that would recreate `job`. Its `program` is None if the stored one cannot be read."""
    program = None
    with contextlib.suppress(Error):
        program = live.load_program(job.program)
    return Define(
        job.name,
        job.kind,
        job.description,
        program,
        job.options,
        job.fingerprint,
        schedule=job.schedule,
        at=job.once_at,
        arguments=tuple(map(live.load_value, job.arguments)),
        parameters={
            name: replace(parameter, packed=live.load_value(parameter.packed))
            for name, parameter in job.parameters.items()
        },
        paused=job.paused,
        problem=job.problem,
        repeat_count=job.repeat_count,
        module_files=job.module_files,
    )


def iter_changes(old: Define, new: Define) -> Iterator[Change]:
    """Yield the changes from `old` to `new`. A `program`, `at` or `paused` that is None in `new` is unchanged."""
    if new.program:
        yield from _iter_program_changes(old, new, new.program)
    if (old.schedule and replace(old.schedule, zone="")) != (new.schedule and replace(new.schedule, zone="")):
        yield Change("schedule", *(side.schedule.describe() if side.schedule else "" for side in (old, new)))
    if new.at not in (None, old.at):
        yield Change("time", "", "")
    exported = [export_options(side.options) for side in (old, new)]
    for name in Options.__struct_fields__:
        if getattr(old.options, name) != getattr(new.options, name):
            yield Change(name, *(format_option_value(keywords.get(name)) for keywords in exported))
    for name in old.parameters | new.parameters:
        before, after = old.parameters.get(name), new.parameters.get(name)
        if before != after:
            yield Change(f"parameter {name}", _format_parameter(before), _format_parameter(after))
    if old.description != new.description:
        yield Change("description", old.description, new.description)
    if old.repeat_count != new.repeat_count:
        counts = ("" if side.repeat_count is None else str(side.repeat_count) for side in (old, new))
        yield Change("repeat_count", *counts)
    if new.paused not in (None, old.paused):
        yield Change("paused", *("yes" if side.paused else "no" for side in (old, new)))


def _iter_program_changes(old: Define, new: Define, program: Program) -> Iterator[Change]:
    fingerprints = zip(
        Fingerprints._fields, Fingerprints.parse(old.fingerprint), Fingerprints.parse(new.fingerprint), strict=True
    )
    for part, old_fingerprint, new_fingerprint in fingerprints:
        before, after = getattr(old.program, part, None), getattr(program, part)
        has_changed = old_fingerprint != new_fingerprint if old_fingerprint and new_fingerprint else before != after
        if has_changed:
            yield Change("check function" if part == "check" else part, describe_body(before), describe_body(after))
    if old.arguments != new.arguments:
        counts = (f"{len(side.arguments)} given" if side.arguments else "" for side in (old, new))
        yield Change("arguments", *counts)
    for name in ("directory", "python") if old.program else ():
        old_value, new_value = (getattr(version.environment, name) for version in (old.program, program) if version)
        if old_value != new_value:
            yield Change(name, old_value, new_value)


def _format_parameter(parameter: Parameter | None) -> str:
    if parameter is None:
        return ""
    return parameter.text or "''"


def describe_body(body: Body | None) -> str:
    """Return the file path or function name of `body`, or an empty string for None."""
    return body.label if body else ""
