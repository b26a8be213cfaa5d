"""Tries an installed jobdsl as a new user would: the quick start, the kernel and the dashboard.

Run it with the Python of an environment that has nothing else: ENV/bin/python tests/installed.py
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import nbformat
from nbclient import NotebookClient

import jobdsl

CHECKOUT = Path(__file__).resolve().parent.parent
COMMAND = str(Path(sys.executable).with_name("jobdsl"))


def check_kernel(directory):
    subprocess.run([COMMAND, "kernel", "install", "--prefix", directory], check=True, capture_output=True)
    os.environ["JUPYTER_PATH"] = f"{directory}/share/jupyter"
    cell = nbformat.v4.new_code_cell('getJobReturn(submitJob(`sum, "", sum, 1..10), true)')
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="jobdsl").execute()
    assert cell.outputs[-1].data["text/plain"] == "55", cell.outputs


def check_dashboard():
    with subprocess.Popen([COMMAND, "ui"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address, browser = server.stdout.readline().strip(), build_opener(ProxyHandler({}))
            assert b"Suspend queue" in browser.open(address).read()
        finally:
            server.terminate()


def main():
    assert not Path(jobdsl.__file__).is_relative_to(CHECKOUT / "jobdsl"), "this is the checkout, not an installation"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ |= {"JOBDSL_HOME": f"{directory}/home", "JOBDSL_BACKGROUND": "false", "IPYTHONDIR": directory}
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        NotebookClient(nbformat.read(CHECKOUT / "notebooks/quickstart.ipynb", as_version=4)).execute()
        check_kernel(directory)
        check_dashboard()
    print(f"The installed jobdsl {jobdsl.__version__} works on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
