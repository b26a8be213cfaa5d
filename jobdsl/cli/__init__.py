"""The `jobdsl` command. Each module adds its commands to the group in `app`, and may import any other package."""

import gc
import io
import sys


def main() -> None:
    """Run the command line."""
    # Imports allocate many objects and no garbage, so collect rarely, and skip the collection at exit.
    gc.set_threshold(100_000)
    from jobdsl.cli import app

    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":  # as with LANG=C; scripts are UTF-8
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app.main(prog_name="jobdsl")
    finally:
        gc.freeze()
