"""Detects, when a job is scheduled, errors that would otherwise occur at its first slot."""

import ast
import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jobdsl.api.connection import Connection
from jobdsl.api.definition.notebook_files import read_notebook
from jobdsl.api.definition.parameter_checks import check_body_parameters
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.definition.stale_value_warnings import list_stale_value_warnings
from jobdsl.api.parameters.binding import RUN_DATE
from jobdsl.api.parameters.text import format_arguments, format_variables
from jobdsl.api.services import get_service_error
from jobdsl.environment import list_variable_warnings
from jobdsl.errors import Error, suggest_name
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Options, Parameter
from jobdsl.scheduling.requests import Define
from jobdsl.scheduling.resources import check_capacities
from jobdsl.serialization import is_pickled, is_script, unpack


def validate_definition(connection: Connection, prepared_bodies: Sequence[PreparedBody], request: Define) -> list[str]:
    """Return warnings about probable errors in the job `request`. Raise `Error` for a definite one.

    `prepared_bodies` holds the body, followed by the callback and the check if they are set.
    """
    body = prepared_bodies[0].body
    function = prepared_bodies[0].function
    code = body.code
    warnings = [warning for prepared_body in prepared_bodies for warning in prepared_body.warnings]
    check_body_parameters(connection, prepared_bodies[0], request.parameters)
    check_process_inputs(body, request.arguments, request.parameters)
    if function:
        is_automatic = bool(request.schedule or request.options.after) or request.kind == "once"
        check_call(function, len(request.arguments), request.parameters, is_automatic)
    if path := body.path:
        code = read_code(path)
        try:
            check_names(path, connection, request.parameters)
        except Error as error:
            # Only a warning: a later parameter or module may define the name.
            warnings.append(f"The job will fail as currently defined. {error}")
        if body.is_notebook:
            warnings += _get_kernel_warnings(path, request.options.kernel)
    if body.is_service and (message := get_service_error(body.title, connection)):
        warnings.append(f"{message} Runs will fail until it exists.")
    packed_values = {f"Argument {number}": value for number, value in enumerate(request.arguments, 1)}
    packed_values |= {f"The parameter {name}": value.packed for name, value in request.parameters.items()}
    small_values = {
        name: value
        for name, value in packed_values.items()
        if len(value) < 2000 and not (is_script(value) or is_pickled(value))
    }
    warnings += list_stale_value_warnings((name, unpack(value)) for name, value in small_values.items())
    stored_bytes = b"\n".join(
        [code, *(prepared_body.body.code for prepared_body in prepared_bodies[1:]), *packed_values.values()]
    )
    return warnings + list_variable_warnings(stored_bytes, connection.home.read_secrets())


def check_process_inputs(body: Body, arguments: Sequence[bytes], parameters: Mapping[str, Parameter]) -> None:
    """Raise `Error` if the file or command `body` cannot receive `arguments` or `parameters`."""
    if body.takes_argv:
        format_arguments(arguments)
    elif body.path and arguments:
        raise Error(f"{body.title} takes parameters by name and no arguments. Only .py and .sh files take arguments.")
    if body.runs_in_shell:
        format_variables(parameters)


def check_resources(connection: Connection, options: Options) -> None:
    """Raise `Error` if `options` requires more of a resource than the home has."""
    if options.resources:
        check_capacities(options, connection.home.reload_settings().resources)


def check_kernel(body: Body, kernel: str) -> None:
    """Raise `Error` unless `kernel` is empty, or is an installed Python kernel and `body` is a notebook or .py file."""
    if not kernel:
        return
    if not body.accepts_kernel:
        raise Error("kernel: only a notebook or a .py file can run in another kernel.")
    kernels = _get_installed_kernels()
    python_kernels = sorted(name for name, spec in kernels.items() if spec["language"].lower() == "python")
    if kernel.lower() not in python_kernels:
        message = "is not a Python kernel" if kernel.lower() in kernels else "is not installed"
        hint = (
            suggest_name(kernel, python_kernels) or f" The Python kernels are: {', '.join(python_kernels) or 'none'}."
        )
        raise Error(f"kernel: '{kernel}' {message}.{hint}")


def read_code(path: Path) -> bytes:
    """Return the code in `path`. Raise `Error` if it does not parse. For a notebook, only the format is validated."""
    match path.suffix.lower():
        case ".py":
            return _read_python_file(path)
        case ".sh":
            return path.read_bytes()
        case ".ipynb":
            return "\n".join(read_notebook(path).code).encode()
    from jobdsl.syntax.parser import make_source, parse, read_script

    parse(make_source(text := read_script(path), str(path)))
    return text.encode()


def check_names(
    path: Path,
    connection: Connection,
    parameters: Collection[str] = (),
    syntax_only: bool = False,
    is_strict: bool = False,
) -> None:
    """Resolve the names in the script `path`, with `parameters` defined. Other kinds of file are skipped."""
    if path.suffix.lower() not in (".py", ".ipynb", ".sh"):
        from jobdsl.lang import Interpreter, read_script

        interpreter = Interpreter(connection.interpreter.context)
        interpreter.variables |= dict.fromkeys(parameters)
        interpreter.check(read_script(path), str(path), syntax_only, is_strict)


def check_call(
    function: Callable[..., Any], argument_count: int, parameters: Collection[str], is_complete: bool
) -> None:
    """Raise `Error` unless `function` accepts `argument_count` positional arguments and the keywords `parameters`.

    Missing arguments are an error only if `is_complete`. Otherwise the caller that triggers the job may supply them.
    """
    try:
        # A decorator may supply arguments of its own.
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        return
    try:
        bound_arguments = signature.bind_partial(*[None] * argument_count, **dict.fromkeys(parameters)).arguments
    except TypeError as error:
        raise Error(f"The job's function takes {signature}, and the arguments do not match: {error}.") from None
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        )
        if is_complete and is_required and name not in (*bound_arguments, RUN_DATE):
            raise Error(f"The job's function takes {signature}, and '{name}' has no value.")


def _read_python_file(path: Path) -> bytes:
    try:
        ast.parse(code := path.read_bytes(), path)
    except SyntaxError as error:
        raise Error(f"{path}, line {error.lineno or 1}: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Error(f"{path} cannot be parsed: {error}.") from None
    return code


def _get_installed_kernels() -> dict[str, dict[str, Any]]:
    from jupyter_client.kernelspec import KernelSpecManager

    return {name: kernel["spec"] for name, kernel in KernelSpecManager().get_all_specs().items()}


def _get_kernel_warnings(path: Path, selected_kernel: str) -> list[str]:
    """Return a warning if the Python notebook `path` declares a different kernel from the one that will run it."""
    spec = read_notebook(path).metadata.get("kernelspec")
    if not isinstance(spec, dict) or str(spec.get("language") or "python").lower() != "python":
        return []
    # Every environment names its default kernel python3, so that name matters only if it is installed elsewhere.
    declared_kernel = str(spec.get("name") or "").lower()
    if (
        not declared_kernel
        or declared_kernel == selected_kernel.lower()
        or (selected_kernel and declared_kernel == "python3")
    ):
        return []
    if selected_kernel:
        return [f"{path.name} names the kernel '{declared_kernel}', and will run in '{selected_kernel}'."]
    installed = _get_installed_kernels().get(declared_kernel)
    if installed is None:
        is_current_interpreter = declared_kernel == "python3"
        hint = "That kernel is not installed here."
    else:
        directory = Path(installed["argv"][0]).parent
        is_current_interpreter = directory in (Path(), Path(sys.executable).parent) and "ipykernel" in " ".join(
            installed["argv"]
        )
        hint = f"To use that kernel, add --kernel {declared_kernel}."
    return (
        []
        if is_current_interpreter
        else [f"{path.name} names the kernel '{declared_kernel}', but will run with {sys.executable}. {hint}"]
    )
