import pytest

import jobdsl

JOBS = """
[defaults]
timezone = "Asia/Tokyo"
retries = 2
on = "mon-fri"
calendar = "XNYS"
parameters = { book = "fx", days = 1 }

[jobs.load]
file = "job.py"
at = "17:00"
parameters.days = 5

[jobs.hourly]
file = "job.py"
cron = "0 * * * *"
calendar = ""
retries = 0

[jobs.report]
file = "job.py"
after = "load"
"""


def test_defaults_apply_unless_overridden_or_inapplicable(session, tmp_path):
    (tmp_path / "job.py").write_text("book = ''\ndays = 0")
    (path := tmp_path / "jobs.toml").write_text(JOBS)
    session.apply(path)
    zone = {"timezone": "Asia/Tokyo"}
    assert session.job("load").settings() == zone | {"at": "17:00", "on": "mon-fri", "calendar": "XNYS", "retries": 2}
    assert session.job("hourly").settings() == zone | {"cron": "0 * * * *"}
    assert session.job("report").settings() == zone | {"after": ["load"], "retries": 2}
    parameters = session.job("load").view.job.parameters
    assert {name: parameter.text for name, parameter in parameters.items()} == {"book": "'fx'", "days": "5"}
    session.export(path)
    assert {change.change for change in session.apply(path)} == {"unchanged"}


@pytest.mark.parametrize(
    ("line", "expected"), [("retrys = 1", "There is no key 'retrys'"), ("file = 'a.py'", "'file' is a job's body")]
)
def test_invalid_default_is_refused(session, tmp_path, line, expected):
    (path := tmp_path / "jobs.toml").write_text(f"[defaults]\n{line}")
    with pytest.raises(jobdsl.Error, match=rf"jobs.toml, \[defaults\]: {expected}"):
        session.apply(path)
