"""The home: the directory that contains everything jobdsl stores, and its settings."""

import contextlib
import errno
import io
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jobdsl.errors import Error, suggest_name
from jobdsl.system_resources import count_usable_cores

# A script job's first run has the job's name as its ID. Outside scripts this is appended, as the name means the latest.
FIRST_RUN_SUFFIX = "@first"
PROJECT_DIRECTORY = ".jobdsl"
# On a Dask worker, runs use a proxy home, which contains this file.
PROXY_HOME_MARKER = "stand-in"
# In a proxy home, this prefixes the setting `data` if the worker cannot access that directory.
UNSHARED_DATA_PREFIX = "unshared://"
# In a test, a rehearsal or a debugging session, this variable names the temporary home that replaces every other.
SANDBOX_VARIABLE = "JOBDSL_SANDBOX"
# The errors of a disk or a system limit, which say nothing about the data.
SYSTEM_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
# The settings that lead out of a home, which a sandbox ignores.
_EXTERNAL_SETTINGS = ("data", "dask", "heartbeat")
_UNSAFE_IN_FILE_NAME = re.compile(r"[^\w .,+=@-]|^[.-]")


class Settings(msgspec.Struct, frozen=True):
    """The contents of `jobdsl.toml`. `JOBDSL_<NAME>` overrides each."""

    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] = min(max(2, count_usable_cores()), 1024)
    background: bool = True
    modules: str = "modules"
    data: str = "data"
    dask: str = ""
    notify: list[str] = []
    smtp: str = ""
    smtp_sender: str = ""
    smtp_user: str = ""
    heartbeat: Annotated[str, msgspec.Meta(pattern=r"^(https?://\S+)?$")] = ""
    keep_alive: bool = False
    resources: dict[str, Annotated[float, msgspec.Meta(gt=0, le=1e18)]] = {}


class Home:
    """The paths and settings of one home. Nothing is written to disk before `create` is called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "jobs.duckdb"
        self.run_files = path / "batchJobs"
        self.module_sources = path / "sources"
        self.runtime = path / "runtime"
        self.log_file = path / "host.log"
        self.env_file = path / "env"
        self.settings_file = path / "jobdsl.toml"

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None = None) -> Home:
        """Return the home at `path`, else at `JOBDSL_HOME`, else the nearest project home, else the user's home.

        A sandbox takes precedence over all of them.
        """
        path = os.environ.get(SANDBOX_VARIABLE) or path
        selected_path = path or os.environ.get("JOBDSL_HOME") or _find_project_home() or _get_user_home()
        return cls(Path(selected_path).expanduser().resolve())

    def create(self) -> None:
        """Create the directory with mode 0700 if it does not exist. Raise `Error` if another account owns it."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.stat().st_uid != os.getuid():
                raise Error(f"The home {self.path} belongs to another account. Use a directory that you own.")
            self.path.chmod(0o700)
            for directory in (self.run_files, self.runtime, self.path / "modules"):
                directory.mkdir(exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot use {self.path} as a home: {error.strerror}.") from error

    def get_run_file(self, run_id: str, suffix: str) -> str:
        """Return the path of the file with `suffix`, such as the log or result, of the run `run_id`."""
        return f"{self.run_files}/{escape_file_name(run_id.removesuffix(FIRST_RUN_SUFFIX))}{suffix}"

    @property
    def is_sandbox(self) -> bool:
        """Whether it is the temporary home that replaces every other, and from which nothing is sent."""
        return os.environ.get(SANDBOX_VARIABLE) == str(self.path)

    @cached_property
    def modules(self) -> Path:
        """The directory of script modules."""
        return self.path / Path(self.settings.modules).expanduser()

    @cached_property
    def data(self) -> str:
        """The directory or URL of stored tables."""
        location = self.settings.data
        return location if "://" in location else str(self.path / Path(location).expanduser())

    @cached_property
    def settings(self) -> Settings:
        """The settings as this process first read them."""
        return self.load_settings(os.environ)

    def load_settings(self, variables: Mapping[str, str]) -> Settings:
        """Return the settings file's values, overridden by the `JOBDSL_<NAME>` entries of `variables`."""
        values = self._read_settings_file()
        for name in Settings.__struct_fields__:
            variable = f"JOBDSL_{name.upper()}"
            if variable in variables:
                values[name] = _validate_setting(name, variables[variable], variable)
        for name in _EXTERNAL_SETTINGS if self.is_sandbox else ():
            values.pop(name, None)
        return Settings(**values)

    def reload_settings(self) -> Settings:
        """Reload the settings for a long-lived process. While the file is invalid, return the last valid settings."""
        with contextlib.suppress(Error):
            self.settings = Home(self.path).settings
        return self.settings

    def _read_settings_file(self) -> dict[str, Any]:
        try:
            values = tomllib.loads(self.settings_file.read_text(encoding="utf-8-sig"))
        except FileNotFoundError, NotADirectoryError:
            return {}
        except (OSError, ValueError) as error:
            raise Error(f"Cannot read {self.settings_file}: {error}") from error
        return {name: _validate_setting(name, value, self.settings_file) for name, value in values.items()}

    def read_secrets(self) -> dict[str, str]:
        """Return the variables in the private `env` file, which every run receives."""
        if not os.access(self.env_file, os.F_OK):
            return {}
        try:
            text = self.env_file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise Error(f"Cannot read {self.env_file}: {getattr(error, 'strerror', 'it is not UTF-8 text')}.") from None
        variables, invalid_line_numbers = _parse_variables(text)
        # An error would stop every job and its alerts. The line is not printed because it may contain a secret.
        for line_number in invalid_line_numbers:
            print(f"Note: {self.env_file}, line {line_number} is not NAME=value, and is ignored.", file=sys.stderr)
        return variables

    def save_secret(self, name: str) -> None:
        """Copy the environment variable `name` from this process to the `env` file."""
        if name not in os.environ:
            raise Error(f"Cannot save the environment variable {name}: it is not set.")
        self.write_secret(name, os.environ[name])

    def write_secret(self, name: str, value: str) -> None:
        """Set the variable `name` to `value` in the `env` file."""
        import dotenv

        self.create()
        self.env_file.touch(mode=0o600)
        dotenv.set_key(self.env_file, name, value)


def require_writable_home(home: Path) -> Path:
    """Return `home`, or raise `Error` if it is a proxy home, whose changes never reach the real home."""
    if (home / PROXY_HOME_MARKER).exists():
        raise Error("A run on a Dask worker cannot change the home's views or holidays. Give the job the option local.")
    return home


def check_sandbox(home: Path) -> None:
    """Raise `Error` if a sandbox is active and is not `home`, as for a session that was opened before it."""
    if (sandbox := os.environ.get(SANDBOX_VARIABLE)) and sandbox != str(home):
        raise Error(
            f"This session uses {home}, but only the temporary home {sandbox} is allowed now. "
            "Call jobdsl.connect() inside the test or function, not at import."
        )


def escape_file_name(run_id: str) -> str:
    """Return `run_id` with the characters that are unsafe in a file name percent-encoded."""
    return _UNSAFE_IN_FILE_NAME.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), run_id)


def is_open_file(path: Path, descriptor: int) -> bool:
    """Return whether `path` still refers to the file open as `descriptor`.

    It does not after the home is deleted, moved or replaced.
    """
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError, NotADirectoryError:
        return False


def sync_data(descriptor: int) -> None:
    """Flush the contents of the file `descriptor` to disk."""
    getattr(os, "fdatasync", os.fsync)(descriptor)


def sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Replace the contents of `path` with `data` atomically, and flush them to disk."""
    with (temp_path := path.with_suffix(".draft")).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temp_path.replace(path)
    sync_directory(path.parent)


def _parse_variables(text: str) -> tuple[dict[str, str], list[int]]:
    """Parse the `env` file `text`. Return its variables and the line numbers of its invalid statements."""
    import logging

    import dotenv

    # dotenv reports an invalid statement only by a warning, which names the first of any blank lines before it.
    warnings: list[str] = []

    def intercept(record: logging.LogRecord) -> bool:
        warnings.append(record.getMessage())
        return False

    logger = logging.getLogger(dotenv.dotenv_values.__module__)
    logger.addFilter(intercept)
    try:
        values = dotenv.dotenv_values(stream=io.StringIO(text), interpolate=False)
    finally:
        logger.removeFilter(intercept)
    lines = [(number, line.split()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    starts = [int(start) for warning in warnings for start in re.findall(r"line (\d+)", warning)]
    invalid = [next((number for number, _ in lines if number >= start), start) for start in starts]
    invalid += [number for number, tokens in lines if values.get(tokens[0], "") is None]
    return {name: value for name, value in values.items() if value is not None}, sorted(invalid)


def _validate_setting(name: str, value: Any, source: object) -> Any:
    if name not in Settings.__struct_fields__:
        raise Error(f"{source}: there is no setting '{name}'.{suggest_name(name, Settings.__struct_fields__)}")
    if name == "notify" and isinstance(value, str):
        value = value.split()
    if name == "resources" and isinstance(value, str):
        value = dict(entry.partition("=")[::2] for entry in value.split())
    try:
        return getattr(msgspec.convert({name: value}, Settings, strict=False), name)
    except msgspec.ValidationError as error:
        raise Error(f"{source}: invalid value for '{name}': {str(error).partition(' - at ')[0]}.") from error


def _find_project_home() -> Path | None:
    working_directory = Path.cwd()
    candidates = (directory / PROJECT_DIRECTORY for directory in (working_directory, *working_directory.parents))
    return next((path for path in candidates if path.is_dir() and path.stat().st_uid == os.getuid()), None)


def _get_user_home() -> Path:
    import platformdirs

    return platformdirs.user_data_path("jobdsl")
