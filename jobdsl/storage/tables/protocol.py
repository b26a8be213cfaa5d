"""Delta Lake's table features, which other tools may enable. Each is either honoured or rejected by name."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder, TableFeatures, write_deltalake

from jobdsl.errors import Error

_READER_FEATURES = {
    "columnMapping",  # Only while its mode is "none".
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",  # Only while no column has that type.
    "variantType-preview",
}
_WRITER_FEATURES = {
    *_READER_FEATURES,
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "domainMetadata",
    "generatedColumns",
    "invariants",
}
# The features that each writer version before 7 implies, in addition to those of earlier versions.
_LEGACY_WRITER_FEATURES = {
    2: [TableFeatures.AppendOnly, TableFeatures.Invariants],
    3: [TableFeatures.CheckConstraints],
    4: [TableFeatures.ChangeDataFeed, TableFeatures.GeneratedColumns],
}
_CONSTRAINT_PREFIX = "delta.constraints."


@dataclass(frozen=True)
class WriteRules:
    """What the protocol requires of a writer of the table `label`. `constraints` maps descriptions to SQL."""

    label: str = ""
    unsupported_features: list[str] = field(default_factory=list)
    is_append_only: bool = False
    constraints: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_table(cls, table: DeltaTable, schema: pa.Schema, label: str) -> WriteRules:
        """Return the rules of `table`, whose columns are `schema`."""
        configuration = table.metadata().configuration
        features = set(table.protocol().writer_features or ())
        # Writer version 6 has identity columns without a list of features.
        if any(b"delta.identity.start" in (column.metadata or {}) for column in schema):
            features.add("identityColumns")
        return cls(
            label,
            sorted(features - _WRITER_FEATURES),
            configuration.get("delta.appendOnly", "").lower() == "true",
            dict(_list_constraints(configuration, schema)),
        )

    def validate_features(self) -> None:
        """Raise `Error` if the table has a writer feature that jobdsl does not implement."""
        if self.unsupported_features:
            raise Error(
                f"{self.label} cannot be written, because jobdsl does not support its Delta table features: "
                f"{', '.join(self.unsupported_features)}."
            )

    def validate_removal(self) -> None:
        """Raise `Error` if stored rows must not be changed or deleted."""
        if self.is_append_only:
            raise Error(f"The rows of {self.label} cannot be changed or deleted, because it has delta.appendOnly=true.")

    def validate_rows(self, rows: pa.Table) -> None:
        """Raise `Error` unless each constraint is true for all `rows`. A null result is a violation."""
        if not self.constraints:
            return
        # deltalake's SQL engine defines the expressions, and it queries only Delta tables.
        with tempfile.TemporaryDirectory() as directory:
            nullable_rows: Any = pa.Table.from_arrays(rows.columns, rows.column_names)
            write_deltalake(directory, nullable_rows)
            engine = QueryBuilder().register("candidates", DeltaTable(directory))
            for description, expression in self.constraints.items():
                prefix = f"Nothing was written to {self.label}, because {description} ({expression})"
                try:
                    result = engine.execute(f"SELECT * FROM candidates WHERE ({expression}) IS NOT TRUE LIMIT 1")
                    violations = pa.table(result.read_all()).to_pylist()
                except Exception as error:  # An error during evaluation has no more specific class.
                    raise Error(f"{prefix} cannot be evaluated: {' '.join(str(error).split())}") from None
                if violations:
                    values = (f"{name}={value}" for name, value in violations[0].items() if name in expression)
                    raise Error(f"{prefix} is violated by a row with {', '.join(values)}.")


def validate_reader_features(table: DeltaTable, label: str) -> None:
    """Raise `Error` if `table`, which messages call `label`, has a reader feature that jobdsl does not implement."""
    features = set(table.protocol().reader_features or ()) - _READER_FEATURES
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        features.add("columnMapping")
    if any(column.type.type == "variant" for column in table.schema().fields):
        features.add("variantType")
    if features:
        raise Error(
            f"{label} cannot be read, because jobdsl does not support its Delta table features: "
            f"{', '.join(sorted(features))}."
        )


def list_implied_features(writer_version: int) -> list[TableFeatures]:
    """Return the features that `writer_version` implies, which an upgrade to version 7 must list."""
    versions = range(writer_version + 1) if writer_version < 7 else ()
    return [feature for version in versions for feature in _LEGACY_WRITER_FEATURES.get(version, ())]


def _list_constraints(configuration: dict[str, str], schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield the description and the SQL expression of each constraint in `configuration` and `schema`."""
    for key, expression in sorted(configuration.items()):
        if key.startswith(_CONSTRAINT_PREFIX):
            yield f"the CHECK constraint '{key.removeprefix(_CONSTRAINT_PREFIX)}'", expression
    for column in schema:
        identifier = "`{}`".format(column.name.replace("`", "``"))
        metadata = column.metadata or {}
        if not column.nullable:
            yield f"the NOT NULL constraint of '{column.name}'", f"{identifier} IS NOT NULL"
        if invariant := metadata.get(b"delta.invariants"):
            yield f"the invariant of '{column.name}'", json.loads(invariant)["expression"]["expression"]
        if generation := metadata.get(b"delta.generationExpression"):
            yield f"the generated column '{column.name}'", f"{identifier} IS NOT DISTINCT FROM ({generation.decode()})"
