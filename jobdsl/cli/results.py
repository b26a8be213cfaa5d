"""The output of `jobdsl result`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from jobdsl.api.handles import RunHandle
from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.serialization import format_packed
from jobdsl.storage.files.paths import replace_atomically

if TYPE_CHECKING:
    from jobdsl.display import views
else:
    views = import_lazily("jobdsl.display.views")  # It imports NumPy.


def write_result(run: RunHandle, *, output: Path | None, notebook: Path | None, as_json: bool) -> None:
    """Save the executed notebook of `run` to `notebook`, and its table to `output`.

    Print its value if neither path is set, or as JSON if `as_json` is set.
    """
    for path in filter(None, (output, notebook)):
        _check_is_not_source(run, path)
    if notebook:
        if (notebook_json := run.read_file(".ipynb")) is None:
            raise Error(f"The run {run.id} has no executed notebook.")
        _save_file(notebook, notebook_json)
    if output:
        _save_file(output, _export_table(run, output.suffix.lower()))
    if as_json:
        click.echo(
            msgspec.json.format(
                msgspec.json.encode(views.to_json_value(views.load_view(run.get_packed_result(check=False))))
            )
        )
    elif not (notebook or output) and (text := format_packed(run.get_packed_result(check=False))):
        click.echo(text.encode(errors="backslashreplace").decode())


def save_attachments(run: RunHandle, directory: Path) -> None:
    """Save the files that `run` attached in `directory`, and print their paths."""
    attachments = run.attachments()
    if not attachments:
        raise Error(f"The run {run.id} has no attachments.")
    directory.expanduser().mkdir(parents=True, exist_ok=True)
    for name, content in attachments.items():
        path = directory / Path(name).name
        _check_is_not_source(run, path)
        _save_file(path, content)
        click.echo(path)


def _check_is_not_source(run: RunHandle, path: Path) -> None:
    # If the run's body is a file, the first line of its source is the file's path.
    try:
        is_source = path.expanduser().samefile(run.source().partition("\n")[0])
    except OSError, ValueError:
        return
    if is_source:
        raise Error(f"{path} is the job's own source file, so it was left as it is. Give another name.")


def _export_table(run: RunHandle, suffix: str) -> bytes:
    if suffix not in (".csv", ".parquet", ".pq"):
        raise Error(f"--output takes the name of a .csv or .parquet file, not one with the extension '{suffix}'.")
    all_tables = views.find_tables(views.load_view(run.get_packed_result(check=False)))
    tables = [(path, table) for path, table in all_tables if table.form != "vector"] or all_tables
    if not tables:
        raise Error(f"The value of the run {run.id} holds no table. Print it with --json.")
    if len(tables) > 1:
        names = ", ".join(".".join(path) for path, _ in tables[:10])
        raise Error(f"The value of the run {run.id} holds {len(tables)} tables ({names}). Print them with --json.")
    ((path, table),) = tables
    if path:
        click.echo(f"Only the table '{'.'.join(path)}' of the value is saved.", err=True)
    write_table = table.write_csv if suffix == ".csv" else table.write_parquet
    write_table(file := io.BytesIO())
    return file.getvalue()


def _save_file(path: Path, content: bytes) -> None:
    with replace_atomically(path.expanduser()) as temp_path:
        temp_path.write_bytes(content)
