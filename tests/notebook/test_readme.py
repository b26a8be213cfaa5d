"""The README's cells and the bundled notebooks, in real kernels, as a new user runs them."""

import copy
import re
from pathlib import Path

import nbformat
import pytest
from jobdsl_kernel import spec
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

import jobdsl

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture
def run_all(home, tmp_path, monkeypatch):
    """Return a function that runs a notebook in a new kernel, and fails on an error or on any stderr output."""
    spec.install(prefix=str(tmp_path))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share/jupyter"))
    for name in ("IPYTHONDIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))

    def run_all(notebook):
        outputs = [output for cell in NotebookClient(notebook).execute().cells for output in cell.get("outputs", ())]
        assert [output.text for output in outputs if output.get("name") == "stderr"] == []
        return outputs

    return run_all


def test_the_readme_works_in_the_evening_and_in_a_new_notebook_next_morning(run_all):
    evening, morning = (
        new_notebook(cells=[new_code_cell(cell) for cell in re.findall(r"```ipython\n(.*?)```", part, re.DOTALL)])
        for part in re.split(r"(?m)^The next morning", (ROOT / "README.md").read_text(), maxsplit=1)
    )
    run_all(evening)
    with jobdsl.connect() as session:
        (view,) = (view for view in session.jobs() if not view.job.is_dormant)
        session.get_run(session.job(view.job.key).run()).result()
    output = str(run_all(morning))
    assert "The job is done" in output and "17.5" in output


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_run_all_works_a_second_time(run_all, path):
    notebook = nbformat.read(path, 4)
    repeated_cells = copy.deepcopy(notebook.cells)
    for cell in repeated_cells:
        cell.id = f"again-{cell.id}"
    notebook.cells += repeated_cells
    assert run_all(notebook)
