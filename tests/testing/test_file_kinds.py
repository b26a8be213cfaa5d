import pytest
from click.testing import CliRunner
from support import run_jobdsl

from jobdsl.cli.app import main

PERIOD = ["--from", "2027-01-04", "--until", "2027-01-05"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "job.py"], "job.py is a Python file, not a script. Use `jobdsl submit --wait job.py`."),
        (["run", "jobs.TOML"], "jobs.TOML is a jobs file, not a script. Use `jobdsl apply jobs.TOML`."),
        (["rehearse", "eod.ipynb", *PERIOD], "eod.ipynb is a notebook, not a script, Python file or jobs file"),
        (["import", "jobs.toml"], "jobs.toml is a jobs file, not a Moqui XML file."),
        (["import", "crontab"], "Use `jobdsl import --crontab crontab`."),
    ],
)
def test_file_of_wrong_kind_is_named(home, tmp_path, arguments, expected):
    (tmp_path / arguments[1]).write_text("x = [")
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert expected in result.output


def test_rehearse_takes_jobs_file(home, tmp_path):
    (tmp_path / "eod.py").write_text("print(run_date)")
    (tmp_path / "jobs.toml").write_text('[jobs.eod]\nfile = "eod.py"\nat = "17:00"\n')
    assert run_jobdsl("rehearse", "jobs.toml", *PERIOD).stdout.count("Finished") == 2
    assert not (home / "jobs.duckdb").exists()
