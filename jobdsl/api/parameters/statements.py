"""The rule for the parameters of a file, a cell or a notebook, in both languages.

A parameter is a global variable. Its default is a top-level assignment that is the first use of its name.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jobdsl.errors import Error, suggest_name


@dataclass(eq=False)
class Statement:
    """The use that one top-level statement makes of global variables.

    Attributes:
        line: The number of its first line.
        start: The offset of its first character in the source.
        end: The offset after its last character.
        targets: If it is a plain assignment, each assigned name with its value, or None if that is not a constant.
        reads: The names that it reads before assigning them.
        writes: The names that it assigns.
        deferred_reads: The names that are read by the functions that it defines, or by code in its strings.
        is_inert: Whether it calls nothing, so that it cannot read a name other than `reads`.
        runs_other_code: Whether it runs another file, which may read any name.
    """

    line: int
    start: int
    end: int
    targets: Mapping[str, Any] = field(default_factory=dict)
    reads: Collection[str] = ()
    writes: Collection[str] = ()
    deferred_reads: Collection[str] = ()
    is_inert: bool = False
    runs_other_code: bool = False


@dataclass
class Signature:
    """The parameters that a body accepts.

    Attributes:
        defaults: The declared parameters, each with its default, or None if that is unknown before the run.
        examples: For a function's parameter without a default, a value of its annotated type, or None.
        positional_names: A function's parameters that positional arguments fill, in order.
        other_names: The names that the body reads, with or without a default.
        overwritten: The names that the body assigns before it reads them, each with the line number.
        accepts_any: Whether the body may read a name that is not listed.
        is_script: Whether the values are script values.
        ignores_case: Whether names match regardless of case and underscores, as a script function's keywords do.
    """

    defaults: dict[str, Any] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)
    positional_names: list[str] = field(default_factory=list)
    other_names: set[str] = field(default_factory=set)
    overwritten: dict[str, int] = field(default_factory=dict)
    accepts_any: bool = False
    is_script: bool = False
    ignores_case: bool = False

    @property
    def input_names(self) -> set[str]:
        """The names that the program reads, except those that it overwrites without a default."""
        return self.other_names - (self.overwritten.keys() - self.defaults.keys())

    def resolve_name(self, name: str) -> str:
        """Return the declared parameter that `name` refers to, or else `name`."""
        if name in self.defaults or not self.ignores_case:
            return name
        return next((declared for declared in self.defaults if declared.lower() == name.replace("_", "").lower()), name)

    def get_examples(self, names: Iterable[str]) -> dict[str, Any]:
        """Return for each of `names` a value of the type that its text must have, or None if any text is valid."""
        return {name: self.examples.get(name, self.defaults.get(self.resolve_name(name))) for name in names}

    def check_names(self, names: Iterable[str], title: str) -> None:
        """Raise `Error` if one of `names` would have no effect on the body `title`."""
        for name in names:
            if self.resolve_name(name) in self.defaults:
                continue
            if name in self.overwritten:
                raise Error(
                    f"The parameter {name} would have no effect: {title} assigns it in the statement at line "
                    f"{self.overwritten[name]}. Set its default in a top-level line, `{name} = ...`, instead."
                )
            if not (self.accepts_any or name in self.other_names):
                hint = suggest_name(name, self.defaults) or suggest_name(name, self.other_names)
                if self.defaults and not hint:
                    hint = f" Its parameters include {', '.join(list(self.defaults)[:10])}."
                raise Error(f"{title} has no parameter '{name}'.{hint}")


def find_defaults(statements: Iterable[Statement]) -> dict[str, Statement]:
    """Return each name that has a default in `statements`, with the statement that assigns it."""
    return {
        name: statement
        for name, statement in _iter_first_uses(statements)
        if name in statement.targets and name not in statement.reads
    }


def build_signature(statements: Collection[Statement], is_script: bool) -> Signature:
    """Return the signature of the program that consists of `statements`."""
    return Signature(
        defaults={name: statement.targets[name] for name, statement in find_defaults(statements).items()},
        other_names={name for statement in statements for name in (*statement.reads, *statement.deferred_reads)},
        overwritten={
            name: statement.line for name, statement in _iter_first_uses(statements) if name not in statement.reads
        },
        accepts_any=any(statement.runs_other_code for statement in statements),
        is_script=is_script,
    )


def _iter_first_uses(statements: Iterable[Statement]) -> Iterator[tuple[str, Statement]]:
    seen_names = set()
    for statement in statements:
        for name in (*statement.reads, *statement.targets, *statement.writes):
            if name not in seen_names:
                seen_names.add(name)
                yield name, statement
