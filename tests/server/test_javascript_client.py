"""The `dolphindb` package from npm against a real server, over WebSocket."""

import json
import os
import shutil
import subprocess
from datetime import date
from pathlib import Path

import pytest
from listening import PASSWORD

pytestmark = pytest.mark.slow

INSTALL_DIRECTORY = Path(__file__).parents[2] / ".node"


@pytest.fixture
def client_module():
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("npm is not on PATH.")
    module_path = INSTALL_DIRECTORY / "node_modules/dolphindb/index.js"
    if not module_path.exists():
        options = ["--no-package-lock", "--ignore-scripts", "--legacy-peer-deps", "--no-audit"]
        subprocess.run(["npm", "install", "--prefix", INSTALL_DIRECTORY, *options, "dolphindb"], check=True)
    return module_path


@pytest.mark.timeout(600)
def test_the_client_and_the_calls_of_the_editor_extension_work(client_module, server):
    command = ["node", Path(__file__).with_name("client.mjs"), client_module, str(server.port), PASSWORD]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads(next(line for line in process.stdout.splitlines() if line.startswith("{")))
    assert "Unknown function 'missing'" in results.pop("error")
    assert results == {
        "sum": 50_000,
        "call": 3,
        "invoke": "ABC",
        "table": [{"sym": "a", "px": 1.5, "venue": "c"}, {"sym": "b", "px": None, "venue": "c"}],
        "printed": ["summing"],
        "user": "admin",
        "nodeType": 3,
        "controller": "local",
        "isClientAuth": True,
        "nodes": [{"name": "local", "mode": 3, "state": 1}],
        "expiration": (date.max - date(1970, 1, 1)).days,
        "variables": ["prices"],
        "syntax": "getClusterDFSTables([includeSysTable])",
        "tables": ["dfs://market/bars"],
        "catalogs": [],
    }
