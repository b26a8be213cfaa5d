"""ZIP archives, as in DolphinDB's zip plugin."""

import contextlib
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.storage.files.paths import parse_local_path, replace_atomically, require_file, translate_os_errors
from jobdsl.values import STRING, Function, Vector
from jobdsl.values.registry import builtin

MAX_EXPANDED_BYTES = 16 * 2**30
MAX_ENTRY_COUNT = 100_000


@builtin("zip::unzip")
def unzip(
    zip_file_path: str,
    output_dir: str = "",
    callback: Function | None = None,
    zip_encoding: str = "utf-8",
    password: str = "",
) -> Vector:
    """Extract zipFilePath into outputDir, by default its own directory, and return the paths of the files.

    callback is called with each path as soon as that file is complete.
    """
    archive_path = require_file(zip_file_path)
    output_directory = (parse_local_path(output_dir) if output_dir else archive_path.parent).resolve()
    with _translate_errors(archive_path):
        archive = zipfile.ZipFile(archive_path, metadata_encoding=zip_encoding)
    extracted_paths = []
    with archive:
        _validate_size(archive)
        targets = [_resolve_target(entry, output_directory) for entry in archive.infolist()]
        for entry, target in zip(archive.infolist(), targets, strict=True):
            with _translate_errors(archive_path):
                _extract_entry(archive, entry, target, password)
            if not entry.is_dir():
                extracted_paths.append(str(target))
                if callback is not None:
                    callback(str(target))
    return Vector.from_items(STRING, extracted_paths)


def _validate_size(archive: zipfile.ZipFile) -> None:
    """Raise `Error` if `archive` exceeds a limit. The declared sizes suffice, because zipfile reads no further."""
    entries = archive.infolist()
    if len(entries) > MAX_ENTRY_COUNT:
        raise Error(f"{archive.filename} has {len(entries):,} entries, and the limit is {MAX_ENTRY_COUNT:,}.")
    if (size := sum(entry.file_size for entry in entries)) > MAX_EXPANDED_BYTES:
        raise Error(f"{archive.filename} expands to {size:,} bytes, and the limit is {MAX_EXPANDED_BYTES:,}.")


def _resolve_target(entry: zipfile.ZipInfo, output_directory: Path) -> Path:
    """Return the path of `entry`. Raise `Error` if its name or a symbolic link leads out of `output_directory`."""
    target = (output_directory / entry.filename.replace("\\", "/")).resolve()
    if output_directory not in target.parents and not (entry.is_dir() and target == output_directory):
        raise Error(f"Nothing was extracted, because the entry {entry.filename[:200]!r} is outside {output_directory}.")
    return target


def _extract_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, target: Path, password: str) -> None:
    if entry.is_dir():
        with translate_os_errors(target):
            target.mkdir(parents=True, exist_ok=True)
        return
    with (
        archive.open(entry, pwd=password.encode() or None) as source,
        replace_atomically(target) as temp_path,
        temp_path.open("wb") as output,
    ):
        shutil.copyfileobj(source, output)


@contextlib.contextmanager
def _translate_errors(archive_path: Path) -> Iterator[None]:
    try:
        with translate_os_errors(archive_path):
            yield
    except (UnicodeError, LookupError) as error:
        raise Error(f'Cannot decode the names in {archive_path}: {error}. Pass zipEncoding, such as "gbk".') from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise Error(f"Cannot extract {archive_path}: {error}.") from None
