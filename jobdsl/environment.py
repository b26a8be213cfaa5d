"""The interpreter, directory, path and environment variables that are stored with a job."""

import os
import re
import sys
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.redaction import EMBEDDED_PASSWORD, MIN_SECRET_LENGTH, SECRET_VARIABLE_NAME

# Set in every run, so that a jobdsl process that it starts uses the run's home and permissions.
HOME_VARIABLE = "JOBDSL_HOME"
RUN_VARIABLE = "JOBDSL_RUN"

# Variables that programs and libraries read implicitly, and that contain no secret.
_CAPTURED_VARIABLES = re.compile(
    r"""
    PATH | TZ | HOME | USER | LOGNAME | LANG | LANGUAGE | LC_[A-Z]+ | TMPDIR | TEMP | TMP | XDG_(CACHE|CONFIG|DATA)_HOME
    | (DY)?LD_LIBRARY_PATH | VIRTUAL_ENV | CONDA_PREFIX | JAVA_HOME | SPARK_HOME | R_HOME
    | PYTHON(HASHSEED|UTF8|IOENCODING|NOUSERSITE|USERBASE|TZPATH) | JUPYTER_(PATH|DATA_DIR) | MPLCONFIGDIR
    | SSL_CERT_(FILE|DIR) | [A-Z]+_CA_BUNDLE | (?i:(HTTPS?|FTP|ALL|NO)_PROXY) | NETRC | KRB5_CONFIG | KRB5CCNAME
    | [A-Z_]+_(NUM|MAX|MAXIMUM)_THREADS | NUMBA_(THREADING_LAYER|CACHE_DIR) | LOKY_MAX_CPU_COUNT | CUDA_VISIBLE_DEVICES
    | AWS_(PROFILE|(DEFAULT_)?REGION|CONFIG_FILE|SHARED_CREDENTIALS_FILE|ENDPOINT_URL(_[A-Z0-9]+)?|ALLOW_HTTP)
    | AWS_(ROLE_ARN|WEB_IDENTITY_TOKEN_FILE) | GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_PROJECT) | CLOUDSDK_CONFIG
    | AZURE_(TENANT_ID|CLIENT_ID|STORAGE_ACCOUNT(_NAME)?) | HF_HOME | PROJ_(DATA|LIB) | GDAL_DATA
    | PG(HOST|PORT|DATABASE|USER|SERVICE|SERVICEFILE|PASSFILE|SSLMODE|SSLROOTCERT)
    | UV_(CACHE_DIR|CONFIG_FILE|OFFLINE|PYTHON|PYTHON_INSTALL_DIR) | R_LIBS(_USER|_SITE)?
    | ODBCINI | ODBCSYSINI | ORACLE_HOME | TNS_ADMIN | NLS_LANG
    | JOBDSL_(SANDBOX|MODULES|DATA|DASK|WORKERS|BACKGROUND|TIMEZONE|SMTP|SMTP_SENDER|SMTP_USER)
    """,
    re.VERBOSE,
)
# Variables that libraries also read implicitly, but that must not be stored with a job.
_CREDENTIALS = re.compile(
    r"""
    AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN) | AZURE_\w*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)
    | GOOGLE_(API_KEY|SERVICE_ACCOUNT_KEY) | PGPASSWORD | MYSQL_PWD | SNOWFLAKE_PASSWORD | SMTP_PASSWORD
    | (DATABRICKS|HF|(?i:MOTHERDUCK))_(?i:TOKEN) | (OPENAI|ANTHROPIC|FRED|NASDAQ_DATA_LINK|POLYGON)_API_KEY
    """,
    re.VERBOSE,
)
_READS_VARIABLES = re.compile(rb"environ|get[eE]nv|[sS]ecret|\$[{A-Z]")
_STANDARD_LIBRARY = re.compile(r"(.*)/lib(?:64)?/python(\d)\.?(\d+)t?(?:\.zip|/lib-dynload)?")


class Environment(Struct, frozen=True):
    """The execution environment of a job's author. Field names are a stored format."""

    python: str
    directory: str
    path: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]


def capture_environment(directory: str = "") -> Environment:
    """Return this process's environment without secrets, with `directory` or else the working directory."""
    try:
        directory = directory or os.getcwd()  # noqa: PTH109  This runs for every submission.
    except FileNotFoundError:
        raise Error("The working directory no longer exists.") from None
    variables = tuple([(name, os.environ.get(name, "")) for name in _select_captured_names(tuple(os.environ))])
    return _build_environment(sys.executable, directory, tuple(sys.path), variables)


@lru_cache(maxsize=1)
def _select_captured_names(names: tuple[str, ...]) -> list[str]:
    return sorted(filter(_CAPTURED_VARIABLES.fullmatch, names))


@lru_cache(maxsize=1)
def _build_environment(
    python: str, directory: str, path: tuple[str, ...], variables: tuple[tuple[str, str], ...]
) -> Environment:
    safe_variables = tuple((name, value) for name, value in variables if not _contains_password(name, value))
    # Python resolves a relative entry on its first use, when the working directory may have been different.
    path = tuple(getattr(sys.path_importer_cache.get(entry), "path", str(entry)) or directory for entry in path)
    return Environment(python, directory, path, safe_variables)


def _contains_password(name: str, value: str) -> bool:
    """Return whether `value` is a URL with credentials. A proxy URL may have only a token before its @."""
    is_url = "://" in value or name.upper().endswith("_PROXY")
    return is_url and ("@" in value or bool(EMBEDDED_PASSWORD.search(value)))


def resolve_interpreter(environment: Environment) -> str:
    """Return the interpreter of `environment`, or `python` beside it if its virtual environment was rebuilt.

    A virtual environment that is rebuilt for another Python version lacks the old versioned name, such as `python3.14`.
    """
    interpreter = Path(environment.python)
    is_rebuilt = not interpreter.exists() and (interpreter.parent.parent / "pyvenv.cfg").exists()
    return str(interpreter.with_name("python") if is_rebuilt else interpreter)


def get_path_additions(environment: Environment) -> tuple[list[str], list[str]]:
    """Return the entries that `environment` adds to `sys.path` before and after the interpreter's default entries.

    A run takes the default entries from its interpreter, which may have been upgraded.
    """
    variables = dict(environment.variables)
    prefixes = {match[1] for entry in environment.path if (match := _STANDARD_LIBRARY.fullmatch(entry))}
    prefixes |= {f"{prefix}/local" for prefix in prefixes} | {str(Path(environment.python).parent.parent)}
    prefixes.add(variables.get("PYTHONUSERBASE") or f"{variables.get('HOME', '')}/.local")
    default_prefixes = tuple(f"{prefix}/{directory}/python" for prefix in prefixes for directory in ("lib", "lib64"))
    # The path hooks of editable installs are not directories, and the interpreter adds them itself.
    entries = (entry for entry in environment.path if not entry.endswith(".__path_hook__"))
    path = [os.path.normpath(Path(environment.directory, entry)) for entry in entries]
    first = next((index for index, entry in enumerate(path) if _STANDARD_LIBRARY.fullmatch(entry)), len(path))
    before, after = (
        [entry for entry in part if not entry.startswith(default_prefixes)] for part in (path[:first], path[first:])
    )
    return before, after


def relocate_environment(
    environment: Environment, *, directory: str | None = None, python: str | None = None
) -> Environment:
    """Return `environment` with the interpreter `python` and the working directory `directory`.

    Path entries under the old directory move to the new one.
    """
    if python and python != environment.python:
        before, after = get_path_additions(environment)
        variables = tuple(
            variable for variable in environment.variables if variable[0] not in ("VIRTUAL_ENV", "CONDA_PREFIX")
        )
        bin_directory = str(Path(python).parent)
        variables = tuple((name, f"{bin_directory}:{value}" if name == "PATH" else value) for name, value in variables)
        # The standard library entries stay: they mark the position of the default entries and the author's Python
        # version.
        path = (*before, *filter(_STANDARD_LIBRARY.fullmatch, environment.path), *after)
        environment = replace(environment, python=python, path=path, variables=variables)
    if directory and directory != (old_directory := environment.directory):
        additions = {entry for part in get_path_additions(environment) for entry in part}
        moved_entries = {
            entry for entry in additions if entry == old_directory or entry.startswith(f"{old_directory}/")
        }
        path = tuple(
            directory + entry.removeprefix(old_directory) if entry in moved_entries else entry
            for entry in environment.path
        )
        environment = replace(environment, directory=directory, path=path)
    return environment


def get_python_version(environment: Environment) -> tuple[int, int] | None:
    """Return the author's Python version as (major, minor), or None if `environment.path` does not show it."""
    match = next(filter(None, map(_STANDARD_LIBRARY.fullmatch, environment.path)), None)
    return (int(match[2]), int(match[3])) if match else None


def list_variable_warnings(stored: bytes, saved: dict[str, str]) -> list[str]:
    """Return warnings about the environment variables that a job embeds or will lack.

    `stored` is the job's code and captured values, and `saved` is the contents of the home's `env` file.
    """
    warnings: list[str] = []
    credentials: list[str] = []
    captured = dict(capture_environment("/").variables)
    for name, value in {**os.environ, **saved}.items():
        is_secret = (name in saved or SECRET_VARIABLE_NAME.search(name)) and len(value) >= MIN_SECRET_LENGTH
        if is_secret and os.fsencode(value) in stored:
            warnings.append(
                f"The job stores a value equal to the secret {name}. Read the variable inside the job instead, "
                f"and save it with --env {name}."
            )
        elif name in saved or name in captured:
            continue
        elif _is_variable_read(stored, name):
            warnings.append(f"The environment variable {name} will not be set in the job. Save it with --env {name}.")
        elif _CREDENTIALS.fullmatch(name) or _CAPTURED_VARIABLES.fullmatch(name):
            credentials.append(name)
    if credentials:
        warnings.append(
            f"These credentials are set here and will be missing in the job: {', '.join(sorted(credentials))}. "
            f"If its libraries need them, save them with --env {','.join(sorted(credentials))}."
        )
    return warnings


def _is_variable_read(stored: bytes, name: str) -> bool:
    if len(name) < 3 or name.startswith("JOBDSL_") or (encoded_name := os.fsencode(name)) not in stored:
        return False
    return bool(
        _READS_VARIABLES.search(stored) and re.search(rb"(?<![A-Z_])%b(?![A-Z_])" % re.escape(encoded_name), stored)
    )
