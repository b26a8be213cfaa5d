"""Imported by the fork server, so that the process of each connection starts with the libraries and parser loaded."""

import gc
import importlib

from jobdsl.lang import Interpreter
from jobdsl.values.registry import load_builtins

for _module_name in ("jobdsl.server.handler", "deltalake", "numba", "pandas", "pyarrow.compute", "pyarrow.parquet"):
    importlib.import_module(_module_name)
load_builtins()
Interpreter().check("1", syntax_only=True)
gc.freeze()
