"""Runs a notebook cell by cell in a dedicated kernel, and stores the executed copy whatever the outcome.

A Python file whose job has the option `kernel` also runs here.
"""

import asyncio
import os
from pathlib import Path
from typing import Any, NoReturn

from jobdsl.api.definition.notebook_files import INJECTED_TAG
from jobdsl.api.execution import Execution, RunFailure
from jobdsl.api.parameters.binding import RUN_DATE, get_run_parameters
from jobdsl.api.parameters.cells import CellProgram, pad_source
from jobdsl.errors import Error
from jobdsl.redaction import Secrets, find_secrets, mask_secrets
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Parameter
from jobdsl.scheduling.states import Failure
from jobdsl.workers.bodies.file import get_runnable_path, save_run_source
from jobdsl.workers.bodies.notebook_images import embed_local_images
from jobdsl.workers.imports import block_import
from jobdsl.workers.jupyter_kernels.bootstrap import CELL_FAILED
from jobdsl.workers.jupyter_kernels.cell_errors import CellSource, describe_cell_error
from jobdsl.workers.jupyter_kernels.kernelspec import InstalledKernel
from jobdsl.workers.jupyter_kernels.launcher import ForkedKernel, Kernel, KernelClient
from jobdsl.workers.jupyter_kernels.messages import SET_PARAMETERS, KernelSetup, Language
from jobdsl.workers.jupyter_kernels.python_file import split_at_defaults
from jobdsl.workers.preload import MAX_NOTEBOOK_BYTES

# jsonschema would spend a second on building its grammar of IRIs, which no notebook needs.
with block_import("rfc3987_syntax"):
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError
    from nbformat import NotebookNode

_MAX_STREAM_CHARACTERS = 4 * 2**20
# A timeout or a cancel kills the run without warning, so the copy is saved periodically.
_SAVE_INTERVAL_SECONDS = 0.25
# By default nbclient drops a cell's output 4 s after its reply, which a busy machine can exceed.
_IOPUB_TIMEOUT_SECONDS = 10**9
# Marks the continuation of a cell that was split, with the number of lines before it.
_LINE_OFFSET_KEY = "jobdsl_line_offset"


def run(body: Body, execution: Execution) -> bytes | None:
    """Run the notebook or file of `body` for `execution`, and return the packed value of its last cell."""
    path = get_runnable_path(body, execution)
    kernel_name = execution.task.options.kernel
    parts: list[str | list[str]] = []
    if is_notebook := path.suffix.lower() == ".ipynb":
        notebook = read_notebook(path)
        embed_local_images(notebook, path.parent)
        save_run_source("\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"), execution)
        parameters = inject_parameters(notebook, path, execution)
    else:
        parts, parameters = split_at_defaults(path, execution)
        cells = [
            nbformat.v4.new_code_cell(part) if isinstance(part, str) else _make_injected_cell(part) for part in parts
        ]
        notebook = nbformat.v4.new_notebook(cells=cells)
    setup = KernelSetup(execution.task, get_language(notebook, path), str(path), parameters, tuple(parts))
    if kernel_name and setup.language != "python":
        raise Error(f"{path.name} is a script notebook, so it cannot run in the kernel {kernel_name}.")
    client = _NotebookRun(notebook, execution, setup, is_notebook)
    client.save()
    kernel = (InstalledKernel if kernel_name else ForkedKernel)(setup, execution)
    try:
        return asyncio.run(client.run(kernel))
    finally:
        client.set_widgets_metadata()
        client.save(sync=True)


class _NotebookRun(NotebookClient):
    def __init__(self, notebook: NotebookNode, execution: Execution, setup: KernelSetup, is_notebook: bool) -> None:
        super().__init__(notebook, iopub_timeout=_IOPUB_TIMEOUT_SECONDS, on_cell_executed=self._record_cell_error)
        self.log.disabled = True
        self._execution = execution
        self._setup = setup
        self._is_notebook = is_notebook
        self._kernel: Kernel | None = None
        # The kernel's description of the last cell's exception. Empty if there is none.
        self._cell_error: dict[str, Any] = {}
        self._has_exited = False
        self._executed: dict[int, CellSource] = {}
        self._has_changed = False
        self._stream_length = 0

    async def run(self, kernel: Kernel) -> bytes | None:
        self._kernel = kernel
        saver = asyncio.create_task(self._save_periodically())
        try:
            async with kernel.connect() as client:
                self.kc = client
                for index, cell in enumerate(self.nb.cells):
                    if self._execution.channel.is_pause_requested(self._execution.task):
                        self.save()
                    with self._execution.uninterruptible():
                        await self._run_cell(cell, index, kernel, client)
                    if self._has_exited:
                        break
                await kernel.finish(client)
        finally:
            saver.cancel()
        return None if self._has_exited else kernel.value

    def save(self, sync: bool = False) -> None:
        self._has_changed = False
        if self._is_notebook:
            secrets = self._kernel.secrets if self._kernel else find_secrets(os.environ)
            text = nbformat.v4.writes(nbformat.from_dict(_mask_node(self.nb, secrets)))
            self._execution.channel.save_file(self._execution.task, ".ipynb", text.encode(errors="replace"), sync)

    def output(self, outs: list[Any], msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        self._has_changed = True
        content = msg["content"]
        if msg["msg_type"] == "display_data" and not self._is_notebook:
            self._execution.record_display_bundle(content["data"])
        if msg["msg_type"] == "stream":
            text = content["text"]
            remaining_length = _MAX_STREAM_CHARACTERS - self._stream_length
            self._stream_length += len(text)
            if remaining_length < 0:
                return None
            if len(text) > remaining_length:
                truncated = text[:remaining_length].rpartition("\n")[0]
                content["text"] = f"{truncated}\n[... the rest of what the notebook prints is left out ...]\n"
        new_output = super().output(outs, msg, display_id, cell_index)
        # Merge adjacent stream outputs, so that a secret is masked even if it arrived in two chunks.
        if msg["msg_type"] == "stream" and new_output and len(outs) > 1 and outs[-2].get("name") == new_output.name:
            outs[-2].text += new_output.text
            outs.pop()
        return new_output

    async def _run_cell(self, cell: NotebookNode, index: int, kernel: Kernel, client: KernelClient) -> None:
        self._has_changed = True
        if INJECTED_TAG in get_tags(cell):
            cell.source = await kernel.set_parameters(client, cell.metadata.pop("names"))
            return
        # Errors in the continuation of a cell get the line numbers of the whole cell.
        unpadded_source = cell.source
        cell.source = pad_source(cell.source, cell.metadata.get(_LINE_OFFSET_KEY, 0), self._setup.language == "jobdsl")
        padded_source = cell.source
        self._cell_error = {}
        failure = None
        try:
            await self.async_execute_cell(cell, index)
        except CellExecutionError as error:
            failure = error.ename, error.evalue
        except DeadKernelError:
            cause = f"{self._format_location(index)}: {kernel.describe_exit()}"
            cell.outputs.append(nbformat.v4.new_output("error", ename="DeadKernel", evalue=cause, traceback=[cause]))
            raise RunFailure(Failure.DIED, cause) from None
        finally:
            cell.source = unpadded_source
        source = CellSource(self._format_location(index), padded_source)
        if "raises-exception" not in get_tags(cell):
            self._check_cell(cell, source, failure)
        self._executed[cell.get("execution_count") or 0] = source

    def _format_location(self, index: int) -> str:
        """Return the file's name and the number of the cell at `index`, with its execution count if that differs."""
        filename = Path(self._setup.path).name
        if not self._is_notebook:
            return filename
        number = sum(map(_is_original_cell, self.nb.cells[: index + 1]))
        count = self.nb.cells[index].get("execution_count") or self.code_cells_executed
        return f"{filename}, cell {number}" if count == number else f"{filename}, cell {number} (In[{count}])"

    def _check_cell(self, cell: NotebookNode, source: CellSource, failure: tuple[str, str] | None) -> None:
        """Raise `RunFailure` if `cell` failed, or record an exit. `failure` is the type and message in its reply."""
        cell_error = self._cell_error
        if cell_error.get("is_clean_exit"):
            self._has_exited = True
            return
        errors = [output for output in cell.get("outputs", ()) if output.output_type == "error"]
        # The reply names no exception if a formatter raised it, and is "ok" if an Output widget caught the exit.
        if cell_error and ((failure and failure[0] == "NoneType") or cell_error["type"] == "SystemExit"):
            failure = cell_error["type"], cell_error["message"]
        # A magic such as %%time or %run may display its exception without raising it.
        elif errors and not failure:
            failure = errors[0].ename, errors[0].evalue
        if failure:
            self._raise_failure(source, *failure, trace="\n".join(line for error in errors for line in error.traceback))

    def _raise_failure(self, source: CellSource, error_type: str, message: str, trace: str) -> NoReturn:
        is_python = self._setup.language == "python"
        cause = f"{error_type}: {message}".removesuffix(": ") if is_python else message
        frames = self._cell_error.get("frames", [])
        raise RunFailure(Failure.BODY, describe_cell_error(source, cause, trace, frames, self._executed, is_python))

    def _record_cell_error(self, execute_reply: dict[str, Any], **_: object) -> None:
        payloads = execute_reply["content"].get("payload", ())
        self._cell_error = next((payload for payload in payloads if payload.get("source") == CELL_FAILED), {})

    async def _save_periodically(self) -> None:
        clock = asyncio.get_running_loop().time
        save_seconds = 0.0
        while True:
            await asyncio.sleep(max(_SAVE_INTERVAL_SECONDS, 10 * save_seconds))
            if self._has_changed:
                start_time = clock()
                self.save()
                save_seconds = clock() - start_time


def _mask_node(node: Any, secrets: Secrets) -> Any:
    """Return a copy of `node` with `secrets` masked in every string but base64 images."""
    if isinstance(node, dict):
        return {
            key: item if key in ("image/png", "image/jpeg") else _mask_node(item, secrets) for key, item in node.items()
        }
    if isinstance(node, list):
        return [_mask_node(item, secrets) for item in node]
    return mask_secrets(node, secrets) if isinstance(node, str) else node


def read_notebook(path: Path) -> NotebookNode:
    """Read the notebook at `path`, without the outputs and injected parameters of an earlier run."""
    if path.stat().st_size > MAX_NOTEBOOK_BYTES:
        raise Error(f"{path.name} is over the limit of {MAX_NOTEBOOK_BYTES >> 20} MB. Clear its outputs.")
    try:
        notebook = nbformat.convert(nbformat.reader.reads(path.read_text(encoding="utf-8-sig")), 4)
        notebook.cells = [cell for cell in notebook.cells if INJECTED_TAG not in get_tags(cell)]
        notebook.metadata.pop("widgets", None)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.update(source=str(cell.source), outputs=[], execution_count=None)
    except Exception as error:
        raise Error(f"{path.name} is not a notebook that can be read: {str(error)[:200]}") from error
    return notebook


def get_language(notebook: NotebookNode, path: Path) -> Language:
    """Return the language of `notebook`. Raise `Error`, which names `path`, if it is not supported."""
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if language.lower() not in ("python", "jobdsl"):
        raise Error(f"{path.name} is written in {language}. Only Python and jobdsl notebooks can be jobs.")
    return "jobdsl" if language.lower() == "jobdsl" else "python"


def inject_parameters(notebook: NotebookNode, path: Path, execution: Execution) -> dict[str, Parameter]:
    """Insert a placeholder cell in `notebook` after the default of each parameter, and return the parameters.

    A cell that goes on to use a parameter is split after its default.
    """
    sources = [cell.source if cell.cell_type == "code" else "" for cell in notebook.cells]
    if not (execution.task.parameters or any(RUN_DATE in source for source in sources)):
        return {}
    tagged_index = next((index for index, cell in enumerate(notebook.cells) if "parameters" in get_tags(cell)), None)
    program = CellProgram(sources, get_language(notebook, path) == "jobdsl", tagged_index)
    program.signature.check_names(execution.task.parameters, path.name)
    parameters = get_run_parameters(execution, program.input_names)
    leading_names = program.list_leading_names(parameters)
    cells = [_make_injected_cell(leading_names)] if leading_names else []
    for index, cell in enumerate(notebook.cells):
        for number, chunk in enumerate(program.split_cell(index, parameters)):
            if number:
                tags = [tag for tag in get_tags(cell) if tag != "parameters"]
                metadata = {"tags": tags, _LINE_OFFSET_KEY: chunk.line_offset}
                cells.append(nbformat.v4.new_code_cell(chunk.source, metadata=metadata))
            else:
                cell.source = chunk.source or cell.source
                cells.append(cell)
            cells += [_make_injected_cell(chunk.names)] if chunk.names else []
    for cell in cells if notebook.nbformat_minor < 5 else ():
        cell.pop("id", None)
    notebook.cells = cells
    return parameters


def _make_injected_cell(names: list[str]) -> Any:
    return nbformat.v4.new_code_cell(SET_PARAMETERS, metadata={"tags": [INJECTED_TAG], "names": names})


def _is_original_cell(cell: NotebookNode) -> bool:
    return INJECTED_TAG not in get_tags(cell) and _LINE_OFFSET_KEY not in cell.metadata


def get_tags(cell: NotebookNode) -> list[str]:
    """Return the tags in the metadata of `cell`."""
    return list(cell.metadata.get("tags", ()))
