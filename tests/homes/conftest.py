"""Fixtures that build sample homes with earlier releases, under the versions of Python that those ran on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("homes.checks")

HOMES_DIRECTORY = Path(__file__).parent
REPOSITORY = HOMES_DIRECTORY.parent.parent


@pytest.fixture
def get_interpreter():
    """A function that returns the interpreter in an environment variable. Without it, the test skips except in CI."""

    def get_interpreter(variable):
        if not os.environ.get(variable):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{variable} is not set")
        return REPOSITORY / os.environ[variable]

    return get_interpreter


@pytest.fixture
def install_release(get_interpreter, tmp_path):
    """A function that returns the interpreter of a cached virtual environment with the release at `commit`."""

    def install_release(commit, variable):
        interpreter = get_interpreter(variable)
        environment = REPOSITORY / f".venv-{commit}"
        python = environment / "bin/python"
        if not (environment / "installed").exists():
            archive = tmp_path / "release.tar"
            subprocess.run(["git", "archive", "--prefix=jobdsl/", "-o", archive, commit], cwd=REPOSITORY, check=True)
            subprocess.run([interpreter, "-m", "venv", "--clear", environment], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", archive], check=True)
            (environment / "installed").touch()
        return python

    return install_release


@pytest.fixture
def build_home(home, tmp_path):
    """A function that runs the build `script` under `python`, and then upgrades that interpreter in place."""

    def build_home(script, python):
        directory = tmp_path / "author"
        directory.mkdir()
        for name in (script, "values.py", "definitions.py"):
            shutil.copy(HOMES_DIRECTORY / name, directory)
        # Jobs record their author's interpreter, so the author uses a link that can be redirected.
        environment = tmp_path / "environment"
        environment.symlink_to(python.parent.parent)
        subprocess.run([environment / "bin/python", directory / script, home], check=True)
        environment.unlink()
        environment.symlink_to(sys.prefix)
        shutil.rmtree(directory)

    return build_home
