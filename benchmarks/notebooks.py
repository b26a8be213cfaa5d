"""A small pandas notebook as a job beside papermill, and `%load_ext jobdsl` beside importing pandas."""

import contextlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile

import nbformat
import papermill
from nbformat.v4 import new_code_cell, new_notebook
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

REPEATS = 5
CELLS = (
    "import numpy as np\nimport pandas as pd",
    "# A kernel that had been used before would fail here.\nassert not hasattr(pd, 'used')\npd.used = True",
    "random = np.random.default_rng(seed)\n"
    "trades = pd.DataFrame({'sym': random.choice(list('ABCD'), 10_000), 'px': random.random(10_000)})",
    "means = trades.groupby('sym').px.mean().to_frame()\nmeans",
    "print(means.px.sum())",
)
LOAD = """
import time, IPython
shell = IPython.InteractiveShell.instance()
start = time.perf_counter()
shell.run_line_magic("load_ext", "jobdsl")
print(time.perf_counter() - start)
"""


def get_last_output(notebook: nbformat.NotebookNode) -> str:
    return "".join(output.text for output in notebook.cells[-1].outputs)


def measure_notebook(session: jobdsl.Session) -> None:
    cells = [new_code_cell("seed = 0", metadata={"tags": ["parameters"]}), *map(new_code_cell, CELLS)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), "small.ipynb")

    def run_jobdsl(session: jobdsl.Session) -> str:
        run = session.submit("small.ipynb", parameters={"seed": 1})
        run.result()
        return get_last_output(nbformat.reads(run.read_file(".ipynb").decode(), 4))

    def run_papermill() -> str:
        return get_last_output(papermill.execute_notebook("small.ipynb", "out.ipynb", {"seed": 1}, progress_bar=False))

    with contextlib.ExitStack() as stack:
        # Each has a scheduler and no worker yet.
        unused = [stack.enter_context(jobdsl.connect(f"home{number}")) for number in range(REPEATS + 1)]
        for unused_session in unused:
            unused_session.status()
        candidates = {
            "The first run, which starts a worker": lambda: run_jobdsl(unused.pop()),
            "Later runs": lambda: run_jobdsl(session),
            "papermill": run_papermill,
        }
        timings = measure_interleaved(candidates, REPEATS)
    peer = timings.pop("papermill")
    assert all(timing.result == peer.result != "" for timing in timings.values())
    rows = [
        [
            title,
            format_milliseconds(timing.median),
            format_milliseconds(peer.median),
            f"{timing.median / peer.median:.2f}",
        ]
        for title, timing in timings.items()
    ]
    print_table("A small pandas notebook as a job", ["", "jobdsl", "papermill", "Share of its time"], rows)


def measure_extension_load(title: str) -> list[str]:
    loads: list[float] = []
    candidates = {
        "jobdsl": lambda: loads.append(float(subprocess.check_output([sys.executable, "-c", LOAD]))),
        "pandas": lambda: subprocess.check_call([sys.executable, "-c", "import pandas"]),
    }
    peer = measure_interleaved(candidates, REPEATS)["pandas"].median
    median = statistics.median(loads[1:])
    return [title, format_milliseconds(median), format_milliseconds(peer), f"{median / peer:.2f}"]


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(JOBDSL_HOME=f"{directory}/home", JOBDSL_BACKGROUND="false", JOBDSL_WORKERS="2")
        rows = [measure_extension_load("A new home")]
        with jobdsl.connect() as session:
            measure_notebook(session)
            rows.append(measure_extension_load("A home whose scheduler is running"))
        rows.append(measure_extension_load("A home with history and no scheduler"))
    print_table("%load_ext jobdsl", ["", "jobdsl", "import pandas", "Share of its time"], rows)


if __name__ == "__main__":
    main()
