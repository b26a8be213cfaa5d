"""Registers the kernel with Jupyter."""

import json
import sys
import tempfile
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

NAME = "jobdsl"


def install(*, user: bool = False, prefix: str | None = None) -> str:
    """Install a kernel spec that starts this interpreter, and return its directory.

    `user` and `prefix` are Jupyter's.
    """
    spec = {
        # Without -P, a file in the notebook's directory could shadow a module that the kernel imports.
        "argv": [sys.executable, "-P", "-m", "jobdsl_kernel", "-f", "{connection_file}"],
        "display_name": NAME,
        "language": NAME,
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        (spec_directory := Path(temp_directory, NAME)).mkdir()
        (spec_directory / "kernel.json").write_text(json.dumps(spec, indent=1))
        return str(KernelSpecManager().install_kernel_spec(str(spec_directory), NAME, user=user, prefix=prefix))
