"""The parts of the author's environment that a job captures."""

import importlib.util
import os
import sys

import pytest

from jobdsl.environment import (
    Environment,
    get_path_additions,
    get_python_version,
    relocate_environment,
    resolve_interpreter,
)

STDLIB_PATHS = ("/usr/lib/python311.zip", "/usr/lib/python3.11", "/usr/lib/python3.11/lib-dynload")
SITE_PATHS = (
    "/desk/.venv/lib/python3.11/site-packages",
    "/home/ann/.local/lib/python3.11/site-packages",
    "/usr/local/lib/python3.11/dist-packages",
    "/usr/lib/python3/dist-packages",
)
FOREIGN_SITE_PATH = "/shared/env/lib/python3.11/site-packages"
AUTHOR_ENVIRONMENT = Environment(
    "/desk/.venv/bin/python",
    "/desk",
    ("/desk", *STDLIB_PATHS, *SITE_PATHS, "/desk/lib", FOREIGN_SITE_PATH),
    (("HOME", "/home/ann"),),
)


def test_only_the_authors_own_additions_to_the_path_are_replayed():
    assert get_path_additions(AUTHOR_ENVIRONMENT) == (["/desk"], ["/desk/lib", FOREIGN_SITE_PATH])
    assert get_python_version(AUTHOR_ENVIRONMENT) == (3, 11)


def test_the_additions_follow_the_directory():
    assert get_path_additions(relocate_environment(AUTHOR_ENVIRONMENT, directory="/new")) == (
        ["/new"],
        ["/new/lib", FOREIGN_SITE_PATH],
    )
    assert get_path_additions(relocate_environment(AUTHOR_ENVIRONMENT, python="/other/bin/python")) == (
        ["/desk"],
        ["/desk/lib", FOREIGN_SITE_PATH],
    )


def test_a_rebuilt_environment_lacks_the_old_versions_name(tmp_path):
    environment = Environment(str(tmp_path / "bin/python3.11"), "/", (), ())
    assert resolve_interpreter(environment) == environment.python
    (tmp_path / "pyvenv.cfg").touch()
    assert resolve_interpreter(environment) == str(tmp_path / "bin/python")


@pytest.fixture
def variables(monkeypatch, tmp_path):
    captured = {
        "REQUESTS_CA_BUNDLE": "/etc/ca.pem",
        "TMPDIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "AWS_PROFILE": "a",
    }
    captured |= {"https_proxy": "http://proxy.invalid:3128", "JOBDSL_SMTP_SENDER": "jobs@example.com"}
    excluded = {"HTTP_PROXY": "ann:hunter2@proxy.invalid", "AWS_SECRET_ACCESS_KEY": "abcdef123456", "UNRELATED": "1"}
    for name, value in (captured | excluded).items():
        monkeypatch.setenv(name, value)
    return captured, excluded


def test_safe_variables_are_captured_and_credentials_are_reported(session, variables, capsys):
    captured, excluded = variables
    job = session.schedule("a", lambda: dict(os.environ))
    job_variables = session.get_run(job.run()).result(60)
    assert captured.items() <= job_variables.items() and not excluded.keys() & job_variables.keys()
    warning = capsys.readouterr().err.partition("will be missing in the job:")[2]
    assert "AWS_SECRET_ACCESS_KEY" in warning and "HTTP_PROXY" in warning and "UNRELATED" not in warning
    session.schedule("a", abs, 1, env=list(excluded))
    assert "HTTP_PROXY" not in capsys.readouterr().err


@pytest.mark.parametrize("later_directory", [".", "elsewhere"])
def test_a_relative_path_entry_resolves_against_the_authors_directory(session, tmp_path, monkeypatch, later_directory):
    for directory in ("lib", "elsewhere"):
        (tmp_path / directory).mkdir()
    (tmp_path / "lib/desk_rates.py").write_text("RATE = 5")
    monkeypatch.setattr(sys, "path", [*sys.path, "lib"])
    monkeypatch.setattr(sys, "path_importer_cache", {})
    assert importlib.util.find_spec("desk_rates")
    monkeypatch.chdir(later_directory)
    assert session.submit(lambda: __import__("desk_rates").RATE).result(60) == 5
