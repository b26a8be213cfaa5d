import subprocess
import sys
import textwrap

import pytest
from support import run_jobdsl

import jobdsl
from jobdsl.pytest_plugin import jobdsl_home, jobdsl_session  # noqa: F401

PRODUCTION_SCRIPT = (
    'database("dfs://market", VALUE, 1..3).createTable(table(1..3 as px), `bars).append!(table(1..3 as px))'
)
COUNT_SCRIPT = 'exec count(*) from loadTable("dfs://market", `bars)'
EXISTS_SCRIPT = 'existsDatabase("dfs://market")'


@pytest.fixture
def production(home, tmp_path):
    """A session on a home whose `data` setting is a directory outside it, with one table."""
    home.mkdir()
    (home / "jobdsl.toml").write_text(f'data = "{tmp_path / "tables"}"')
    with jobdsl.connect(home) as session:
        session.run(PRODUCTION_SCRIPT)
        yield session


def test_every_connection_is_redirected(production, request, monkeypatch):
    home, data = production.home.path, production.home.data
    sandbox = request.getfixturevalue("jobdsl_home")
    with monkeypatch.context() as patch:
        patch.setenv("JOBDSL_HOME", str(home))
        patch.setenv("JOBDSL_DATA", data)
        for session in (jobdsl.connect(), jobdsl.connect(home)):
            assert (session.home.path, session.run(EXISTS_SCRIPT)) == (sandbox, False)
        assert run_jobdsl("run", "--home", home, "-c", f"print {EXISTS_SCRIPT}").stdout == "false\n"
        run = request.getfixturevalue("jobdsl_session").submit(lambda: jobdsl.connect(home).home.data)
        assert run.result() == str(sandbox / "data")


def test_session_opened_before_the_fixture_is_refused(production, request):
    production.run('bars = loadTable("dfs://market", `bars)')
    request.getfixturevalue("jobdsl_home")
    for script in (COUNT_SCRIPT, "bars.append!(table(4 5 as px))", 'dropDatabase("dfs://market")', "getRecentJobs()"):
        with pytest.raises(jobdsl.Error, match="only the temporary home"):
            production.run(script)


def test_no_alert_is_sent(jobdsl_session):  # noqa: F811
    jobdsl_session.submit(lambda: 1 / 0, alert="oncall@example.com").wait()
    (notification,) = jobdsl_session.notifications()
    assert (notification.email, notification.undelivered) == (("oncall@example.com",), ())


def test_plugin_imports_nothing_heavy():
    code = """
        import sys, pytest
        before = set(sys.modules)
        import jobdsl.pytest_plugin
        print(*sorted(set(sys.modules) - before))
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    modules = [name for name in output.split() if name not in sys.stdlib_module_names]
    assert modules == ["jobdsl", "jobdsl.errors", "jobdsl.pytest_plugin", "jobdsl.version"]
