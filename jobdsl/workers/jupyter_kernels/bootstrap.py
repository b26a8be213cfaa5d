"""Code that runs inside a notebook's kernel.

An installed kernel receives this module as source, and may have an older Python and no jobdsl. Arguments and results
are then pickled.
"""

import asyncio
import base64
import codeop
import contextlib
import datetime
import decimal
import enum
import os
import pathlib
import pickle
import platform
import sys
import traceback
import types
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

PICKLE_PROTOCOL = 4
# The type of the message that reports a new environment variable.
VARIABLE_SET = "jobdsl_variable"
# The source of the reply payload that describes a cell's exception.
CELL_FAILED = "jobdsl_failure"
# An expression for this module in a process that has no jobdsl.
MODULE_EXPRESSION = (
    "__import__('sys').modules.setdefault('_jobdsl_bootstrap', type(__import__('sys'))('_jobdsl_bootstrap'))"
)
_SESSION_BOUND_MODULES = ("jobdsl.api.handles", "jobdsl.dashboard.widget", "jobdsl.notebook.cards")
_SPAWN_MODULE_NAME = "_jobdsl_main"
_PARSABLE_TYPES = (str, int, float, decimal.Decimal, pathlib.PurePath, datetime.date, datetime.time)
# Pickled when they are set, so that a spawned child does not see the parent's later mutations.
_pickled_parameters: dict[str, bytes] = {}


def call(function_name: str, shell: Any, arguments: bytes) -> str:
    """Call a function of this module with the pickled `arguments`, and return its pickled result in base64."""
    result = globals()[function_name](shell, *pickle.loads(arguments))
    return base64.b64encode(pickle.dumps(result, PICKLE_PROTOCOL)).decode()


def install_hooks(shell: Any) -> None:
    """Hook `shell` to report exceptions and new environment variables to the client, and make `exit` raise.

    The variables may be secrets.
    """
    putenv = os.putenv
    kernel = shell.kernel
    standard_library = f"{pathlib.Path(os.__file__).parent}/"
    reported_error = None

    def put_variable(name: Any, value: Any) -> None:
        putenv(name, value)
        kernel.session.send(kernel.iopub_socket, VARIABLE_SET, {"name": os.fsdecode(name), "value": os.fsdecode(value)})

    def report_error(result: Any) -> None:
        nonlocal reported_error
        # The last exception that IPython displayed. A magic, a formatter or an Output widget may not re-raise it.
        error = getattr(sys, "last_value", None)
        if error is None or (error is reported_error and result.success):
            return
        reported_error = error
        stack = traceback.extract_tb(error.__traceback__)
        frames = [(get_label(frame.filename), frame.lineno, frame.name) for frame in stack]
        payload = {
            "source": CELL_FAILED,
            "type": type(error).__name__,
            "message": str(error),
            "frames": [frame for frame in frames if not frame[0].startswith(standard_library)],
            "is_clean_exit": isinstance(error, SystemExit) and error.code in (0, None),
        }
        shell.payload_manager.write_payload(payload)

    def get_label(filename: str) -> str:
        """Return `In[3]` for a cell, if this version of IPython supports that, and otherwise `filename`."""
        parts = hasattr(shell.compile, "format_code_name") and shell.compile.format_code_name(filename)
        return parts[1] if parts else filename

    vars(os).update(putenv=put_variable)
    shell.events.register("post_run_cell", report_error)
    # IPython's `exit` only schedules a shutdown, and IPython hides the built-in one from imported modules.
    type(shell.exiter).__call__ = _raise_system_exit
    for name in ("exit", "quit"):
        shell.builtin_trap.auto_builtins.pop(name, None)
    warnings.filterwarnings("ignore", "To exit: use")


def _raise_system_exit(exiter: object, code: object = None, keep_kernel: bool = False) -> None:
    raise SystemExit(code)


def prepare(shell: Any, path: str, arguments: list[str]) -> None:
    """Configure an installed kernel to behave like a forked one for the notebook or Python file at `path`."""
    install_hooks(shell)
    sys.path.insert(0, str(pathlib.Path(path).parent))
    if not path.lower().endswith(".ipynb"):
        shell.user_ns["__file__"] = path
        sys.argv[:] = [path, *arguments]
        # Python does not render the last expression of a file.
        shell.displayhook.compute_format_data = lambda result: ({}, {})
        _accumulate_annotations(shell)
    # By default, output is dropped once a thousand messages are queued for a busy client.
    publisher = shell.kernel.iopub_thread
    publisher.schedule(lambda: setattr(publisher.socket, "sndhwm", 0))
    # ipykernel would kill the kernel's children and wait 30 s. A program's exit handlers join them instead.
    shell.kernel._progressively_terminate_all_children = lambda: asyncio.sleep(0)


def _accumulate_annotations(shell: Any) -> None:
    """Give `__main__` the deferred annotations of all statements that `shell` has run.

    IPython compiles each statement as a module, so from Python 3.14 each would replace the previous `__annotate__`.
    """
    namespace = shell.user_ns
    run_code = shell.run_code
    # Each statement's annotate function, and the set of its annotations that were executed.
    recorded: list[tuple[Any, Any]] = []

    def annotate_module(annotation_format: Any) -> dict[str, Any]:
        from annotationlib import Format, call_annotate_function

        annotations: dict[str, Any] = {}
        for annotate, executed in recorded:
            namespace["__conditional_annotations__"] = executed
            annotations.update(call_annotate_function(annotate, Format(annotation_format)))
        return annotations

    async def run_and_record(*args: Any, **kwargs: Any) -> Any:
        has_failed = await run_code(*args, **kwargs)
        if namespace.get("__annotate__") not in (None, annotate_module):
            recorded.append((namespace["__annotate__"], namespace.get("__conditional_annotations__")))
            namespace["__annotate__"] = annotate_module
        return has_failed

    shell.run_code = run_and_record


def get_defaults(shell: Any, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of the variables in `names` that have a text form, and the members of enumerations."""
    defaults: dict[str, Any] = {}
    enumerations = {}
    for name in names:
        value = shell.user_ns.get(name)
        if isinstance(value, enum.Enum):
            enumerations[name] = {key: str(member.value) for key, member in type(value).__members__.items()}
        elif _is_parsable(value):
            defaults[name] = value
        elif isinstance(value, dict):
            defaults[name] = {}
        elif type(value) in (list, tuple, set, frozenset):
            defaults[name] = value if all(map(_is_parsable, value)) else type(value)()
    return defaults, enumerations


def _is_parsable(value: Any) -> bool:
    return isinstance(value, _PARSABLE_TYPES) and type(value).__module__ != "__main__"


def set_variables(shell: Any, values: dict[str, Any], enumeration_names: list[str]) -> None:
    """Assign the parameter `values` to global variables. Each of `enumeration_names` has a member's name as value."""
    values.update({name: type(shell.user_ns[name])[values[name]] for name in enumeration_names})
    shell.user_ns.update(values)
    if isinstance(getattr(shell.user_ns.get("__spec__"), "loader", None), _MainLoader):
        _pickled_parameters.update({name: pickle.dumps(value) for name, value in values.items()})


def share_parameters(shell: Any, bootstrap_source: str, path: str, parts: list[Any]) -> None:
    """Make children that multiprocessing spawns run the file's `parts` with the run's parameters, not its defaults."""
    shell.user_ns["__spec__"] = _MainLoader(bootstrap_source, path, parts).spec


def install_main_loader(state: bytes) -> str:
    """Make the parent's file importable in a spawned child from the pickled `state`, and return its module name."""
    arguments, parameters = pickle.loads(state)
    _pickled_parameters.update(parameters)
    module = sys.modules[_SPAWN_MODULE_NAME] = types.ModuleType(_SPAWN_MODULE_NAME)
    module.__spec__ = _MainLoader(*arguments).spec
    return _SPAWN_MODULE_NAME


class _MainModuleName(str):
    """multiprocessing pickles the name of `__main__` for each child. Unpickling this one installs its loader."""

    loader: "_MainLoader"  # noqa: UP037  The kernel's Python may evaluate annotations eagerly.

    def __reduce__(self) -> tuple[Any, ...]:
        loader = self.loader
        state = pickle.dumps(((loader.bootstrap_source, loader.path, loader.parts), _pickled_parameters))
        expression = f"exec(source, vars({MODULE_EXPRESSION})) or {MODULE_EXPRESSION}.install_main_loader(state)"
        return eval, (expression, {"source": loader.bootstrap_source, "state": state})


class _MainLoader:
    """Runs a file as `__mp_main__`. Each of `parts` is source, or the names of the parameters to assign there."""

    def __init__(self, bootstrap_source: str, path: str, parts: list[Any]) -> None:
        self.bootstrap_source = bootstrap_source
        self.path = path
        self.parts = parts
        name = _MainModuleName(_SPAWN_MODULE_NAME)
        name.loader = self
        self.spec = ModuleSpec(name, self, origin=path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> types.CodeType:
        return compile("__loader__.run_parts(globals())", "<jobdsl>", "exec")

    def run_parts(self, namespace: dict[str, Any]) -> None:
        compile_part = codeop.Compile()  # It applies a `__future__` import to the later parts too.
        for part in self.parts:
            if isinstance(part, str):
                exec(compile_part(f"{part}\n", self.path, "exec"), namespace)
            else:
                namespace.update({name: pickle.loads(_pickled_parameters[name]) for name in part})


def get_package_versions(shell: Any) -> dict[str, Any]:
    """Return the versions of Python and of the imported packages."""
    versions = {"python": platform.python_version()}
    for name, module in list(sys.modules.items()):
        is_public_package = name.isidentifier() and not name.startswith("_")
        if is_public_package and "-packages" in str(getattr(module, "__file__", "")):
            version = vars(module).get("__version__")
            if isinstance(version, str):
                versions[name] = version
    return versions


def list_module_paths(shell: Any) -> list[str]:
    """Return the paths of the imported source files, except the standard library and the main file of `shell`."""
    standard_library = f"{pathlib.Path(os.__file__).parent}/"
    paths = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    main_path = shell.user_ns.get("__file__")
    return [
        path for path in paths if path.endswith(".py") and path != main_path and not path.startswith(standard_library)
    ]


def redirect_output_to_log(shell: Any, descriptor: int, inode: int) -> None:
    """Redirect the standard streams to the log `descriptor`, if it still refers to `inode`.

    ipykernel closes its own streams before threads and exit handlers have finished printing.
    """
    # A command that wraps the kernel may not have passed the descriptor on.
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_ino == inode:
            sys.stdout.flush()
            sys.stderr.flush()
            log = os.fdopen(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace")
            for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
                setattr(sys, name, log)


def get_last_value(shell: Any) -> Any:
    """Return the value of the last expression of the last cell that `shell` ran."""
    return to_run_value(shell.user_ns["Out"].get(shell.execution_count - 1))


def to_run_value(value: Any) -> Any:
    """Return `value`, or None if it is a card, a handle or the dashboard, which are bound to a live session."""
    return None if type(value).__module__ in _SESSION_BOUND_MODULES else value
