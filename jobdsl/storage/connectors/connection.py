"""Code common to the drivers: errors with passwords redacted, and lossless conversion of rows to script columns."""

import contextlib
import importlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from decimal import Decimal
from types import ModuleType
from typing import Any, NamedTuple

import pyarrow as pa

from jobdsl.errors import Error
from jobdsl.redaction import Secrets, mask_secrets
from jobdsl.values import DATETIME, NANOTIME, NANOTIMESTAMP, SECOND, TIME, TIMESTAMP, Column, Handle, Table, Type
from jobdsl.values.casts import LossyConversionError
from jobdsl.values.column_matching import match_columns
from jobdsl.values.lossless_conversion import column_from_arrow, convert_column_losslessly, track_conversion
from jobdsl.values.sequences import concat, make_null_column

BATCH_ROWS = 262_144
_FETCH_ROWS = 8_192


class ResultColumn(NamedTuple):
    """A result column, the script types to try for it in order, and a function to apply to driver values first."""

    name: str
    types: Sequence[Type]
    convert: Callable[[Any], Any] | None = None


def import_driver(module: str, extra: str) -> ModuleType:
    """Import the optional driver `module`. Raise `Error`, naming the `extra` to install, if that fails."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        requirement = (
            "the system's unixODBC library" if "libodbc" in str(error) else f'`pip install ".[{extra}]"` in its clone'
        )
        raise Error(f"The {extra} functions require {requirement}. ({error})") from None


def get_datetime_types(fraction_digits: int) -> list[Type]:
    """Return the types to try for a date and time with `fraction_digits` digits after the seconds."""
    if fraction_digits == 0:
        return [DATETIME, TIMESTAMP]
    return [TIMESTAMP] if fraction_digits <= 3 else [NANOTIMESTAMP, TIMESTAMP]


def get_time_types(fraction_digits: int) -> list[Type]:
    """Return the types to try for a time of day with `fraction_digits` digits after the seconds."""
    return [SECOND, TIME, NANOTIME][(fraction_digits > 0) + (fraction_digits > 3) :]


class Connection(Handle, ABC):
    """An open connection of a DB-API driver. A lock limits it to one thread at a time."""

    type_name = "RESOURCE"

    def __init__(self, module: ModuleType, secrets: Secrets, connect: Callable[[], Any]) -> None:
        self._module = module
        self._secrets = secrets
        self._lock = threading.RLock()
        with self.translate_errors():
            self._driver_connection = connect()

    def to_string(self) -> str:
        return f"{self._module.__name__} connection{'' if self._driver_connection else ' (closed)'}"

    def close(self) -> None:
        """Close the connection if it is open."""
        driver_connection, self._driver_connection = self._driver_connection, None
        if driver_connection:
            with contextlib.suppress(self._module.Error):
                driver_connection.close()

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the driver's errors into `Error`, with secrets redacted."""
        try:
            yield
        except self._module.Error as error:
            cause = str(error.args[-1] if error.args else error).strip() or "The connection is lost."
            raise Error(mask_secrets(cause, self._secrets)) from None

    @contextlib.contextmanager
    def open_cursor(self) -> Iterator[Any]:
        """Yield a cursor for one statement. Raise `Error` if the connection is closed."""
        with self._lock, self.translate_errors():
            if not self._driver_connection:
                raise Error("The connection is closed, or was lost. Connect again.")
            cursor = self._driver_connection.cursor()
            try:
                yield cursor
            finally:
                with contextlib.suppress(self._module.Error):
                    cursor.close()

    @abstractmethod
    def execute_query(self, cursor: Any, sql: str, parameters: Sequence[object]) -> list[ResultColumn]:
        """Execute `sql` with `parameters` on `cursor`, and return the columns of its first result, if it has one."""

    def load(self, sql: str, parameters: Sequence[object] = (), schema: Sequence[ResultColumn] = ()) -> Table:
        """Return the full result of `sql`. Each column gets the first of its types that represents all its values."""
        batches = list(self._fetch_batches(sql, parameters, schema, BATCH_ROWS))
        columns = batches[0][0]
        chunks = zip(*(table.columns for _, table in batches), strict=True)
        return Table([column.name for column in columns], list(map(_concat_chunks, columns, chunks, strict=False)))

    def iter_batches(
        self, sql: str, parameters: Sequence[object] = (), schema: Sequence[ResultColumn] = (), size: int = BATCH_ROWS
    ) -> Generator[Table]:
        """Yield the result of `sql` in at least one batch of up to `size` rows."""
        return (table for _, table in self._fetch_batches(sql, parameters, schema, size))

    def _fetch_batches(
        self, sql: str, parameters: Sequence[object], schema: Sequence[ResultColumn], size: int
    ) -> Iterator[tuple[list[ResultColumn], Table]]:
        with self.open_cursor() as cursor:
            if not (columns := self.execute_query(cursor, sql, parameters)):
                drain_results(cursor)
                raise Error("The statement returns no result set. Use execute for a statement that is not a query.")
            columns = _apply_schema(columns, schema)
            for start in itertools.count(0, size):
                rows: list[Any] = []
                # Fetch in small steps, so that a cancellation or an interrupt takes effect promptly.
                while len(rows) < size and (fetched := cursor.fetchmany(min(_FETCH_ROWS, size - len(rows)))):
                    rows += fetched
                if len(rows) < size:
                    drain_results(cursor)
                if rows or not start:
                    converted = [
                        _convert_column(column, [row[index] for row in rows], start)
                        for index, column in enumerate(columns)
                    ]
                    yield columns, Table([column.name for column in columns], converted)
                if len(rows) < size:
                    return


def drain_results(cursor: Any) -> None:
    """Discard the results after the current one of `cursor`. Only this raises the error of a later statement."""
    while cursor.nextset():
        discard_rows(cursor)


def discard_rows(cursor: Any) -> None:
    """Fetch the remaining rows of the current result of `cursor`, as the server may still report an error."""
    while cursor.description and cursor.fetchmany(_FETCH_ROWS):
        pass


def _apply_schema(columns: list[ResultColumn], schema: Sequence[ResultColumn]) -> list[ResultColumn]:
    if not schema:
        names = [column.name.casefold() for column in columns]
        if duplicates := [column.name for index, column in enumerate(columns) if names[index] in names[:index]]:
            raise Error(f"The result has two columns named '{duplicates[0]}'. Rename one with `as`.")
        return columns
    if len(schema) != len(columns):
        column_list = ", ".join(column.name for column in columns)
        raise Error(f"The result has {len(columns)} columns ({column_list}), but {len(schema)} are expected.")
    indices = match_columns([declared.name for declared in schema], [column.name for column in columns])
    declared_by_index = dict(zip(indices, schema, strict=True))
    schema = [declared_by_index[index] for index in range(len(columns))]
    return [
        ResultColumn(declared.name, declared.types, column.convert)
        for declared, column in zip(schema, columns, strict=True)
    ]


def _convert_column(column: ResultColumn, values: list[Any], first_row: int) -> Column:
    if not values:
        return make_null_column(column.types[0], 0)
    with track_conversion(column.name):
        try:
            if column.convert:
                values = [None if value is None else column.convert(value) for value in values]
            array = _to_arrow_array(values)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise Error(f"A value cannot be read: {error}.") from None
        try:
            return _convert_to_first_type(column.types, lambda type: column_from_arrow(array, type))
        except LossyConversionError as conversion_error:
            conversion_error.row = first_row + (conversion_error.row or 0)
            raise


def _to_arrow_array(values: list[Any]) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:  # an unsigned 64-bit integer
        return pa.array([None if value is None else Decimal(value) for value in values])


def _concat_chunks(column: ResultColumn, chunks: Sequence[Column]) -> Column:
    return _convert_to_first_type(
        column.types, lambda type: concat([convert_column_losslessly(column.name, chunk, type) for chunk in chunks])
    )


def _convert_to_first_type(types: Sequence[Type], convert: Callable[[Type], Column]) -> Column:
    for type in types[:-1]:
        with contextlib.suppress(Error):
            return convert(type)
    return convert(types[-1])
