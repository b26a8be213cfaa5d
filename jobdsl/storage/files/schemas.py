"""Schema tables, with which a script inspects and declares the columns of a file."""

from collections.abc import Iterable

from jobdsl.errors import Error
from jobdsl.values import STRING, Table, Type, Vector
from jobdsl.values.arguments import as_type


def build_schema_table(names: Iterable[str], types: Iterable[Type]) -> Table:
    """Return a table with a row for each column, built from `names` and `types`."""
    return Table.from_columns(
        {"name": Vector.from_items(STRING, names), "type": Vector.from_items(STRING, [type.name for type in types])}
    )


def parse_schema_table(schema: Table) -> list[tuple[str, Type]]:
    """Return the name and the type in each row of `schema`. Raise `Error` if it is malformed."""
    if schema.find_column_index("name") is None or schema.find_column_index("type") is None or not len(schema):
        raise Error(
            "The schema must be a table with the columns name and type, and a row for each column to load, but has "
            f"{len(schema)} rows and the columns {', '.join(schema.names):.80}."
        )
    rows = zip(schema.get_column("name"), schema.get_column("type"), strict=True)
    return [(str(name), as_type(type, "A type in the schema")) for name, type in rows]
