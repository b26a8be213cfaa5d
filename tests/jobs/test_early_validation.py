"""Parameters that must be preserved, and errors that must be reported before the first slot."""

from datetime import date

import pytest

import jobdsl
from jobdsl.api.definition.bodies import prepare_script_body
from jobdsl.lang import serialize_script
from jobdsl.redaction import mask_passwords
from jobdsl.serialization import TextParameter

TYPED_PARAMETERS = {
    "book": TextParameter("1.10", 1.1),
    "day": TextParameter("2026-12-01", "2026-12-01"),
    "size": TextParameter("4", 4),
}


def test_a_parameter_overrides_the_default_in_a_file_or_cell(session, tmp_path):
    script = 'def f(book): book\nbook = "all"; day = today()\nsize = size * 2\nbook += "!"\n(book, day, size)'
    (tmp_path / "a.dos").write_text(script)
    (tmp_path / "a.py").write_text(
        "from datetime import date\nbook:str='all'\nday = date.today()\nsize = size * 2\nbook += '!'\nbook, day, size"
    )
    cell = prepare_script_body(serialize_script(session.interpreter, script, parameter_names=TYPED_PARAMETERS), "cell")
    for body in ("a.dos", "a.py", cell):
        assert list(session.submit(body, parameters=TYPED_PARAMETERS).result()) == ["1.10!", date(2026, 12, 1), 8]


@pytest.mark.parametrize(("name", "text"), [("a.dos", "1\nx = (1"), ("a.py", "1\ndef f(:"), ("a.ipynb", "{")])
def test_a_file_that_cannot_be_parsed_is_not_scheduled(session, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(jobdsl.Error, match=f"{name}(, line 2| is not a notebook)"):
        session.schedule("a", name, at="12:00")


def test_scheduling_warns_about_undefined_names_variables_and_users(session, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VENDOR_URL", "x")
    (tmp_path / "a.dos").write_text('book + getEnv("VENDOR_URL") + lodText("a.csv")')
    session.schedule("a", "a.dos", parameters={"book": "fx"}, users="nobody")
    stderr = capsys.readouterr().err
    assert (
        "Did you mean 'loadText'" in stderr and "VENDOR_URL will not be set" in stderr and "no user 'nobody'" in stderr
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"at": "12:00"}, "'book' has no value"),
        ({"parameters": {"bok": 1}}, "'bok'"),
        ({"email": "desk"}, "'desk' is not a mail address"),
        ({"email": "a@example.com, desk"}, "'desk' is not a mail address"),
        ({"wait_for": "{yyyy-MM-dd}.csv"}, "not {yyyy-MM-dd}"),
    ],
)
def test_a_job_that_could_never_work_is_refused(session, keywords, message):
    with pytest.raises(jobdsl.Error, match=message):
        session.schedule("a", lambda book, run_date: 1, **keywords)


def test_one_string_may_list_several_recipients(session):
    job = session.schedule("a", abs, 1, email='a@example.com, "Desk, FX" <b@example.com>; c@example.com')
    assert job.view.job.options.email == ("a@example.com", "b@example.com", "c@example.com")


def test_an_error_redacts_a_secret_and_names_an_invalid_env_line(session, home):
    session.home.create()
    (home / "env").write_text("API_KEY=hunter2hunter2\n\nforgot the sign\n")
    run = session.get_run(session.run('submitJob(`a, "", def(): loadText(getSecret("API_KEY")))'))
    assert "<API_KEY>" in run.wait().error
    assert "hunter2" not in run.log() + session.notifications()[0].message
    assert "env, line 3 is not NAME=value" in run.log()
    assert [record.id for record in session.runs(states="error")] == ["a"]


def test_a_password_is_redacted_on_any_line():
    assert mask_passwords('login(getEnv("U)"),\n  "hunter2")\nnext(1)') == "login(...\n\nnext(1)"
    assert mask_passwords('login("u", "hunter2\n  ^^^') == "login(...\n  ^^^"


def test_a_backfill_skips_a_date_that_a_triggered_run_covered(stage):
    session = stage.session
    job = session.schedule("load", lambda run_date, book="all": 1, at="12:00", start="2090-01-01")
    for timestamp, parameters in (("04T13:00", {}), ("05T11:00", {}), ("06T13:00", {"book": "fx"})):
        stage.advance_clock(session.parse_instant(f"2027-01-{timestamp}", ""))
        session.get_run(session.job("load").parameters(parameters).run()).wait()
    session.purge("2100-01-01")
    slots = job.backfill("2027-01-04", "2027-01-06", dry_run=True).slots
    assert slots == [session.parse_instant(f"2027-01-0{day}T12:00", "") for day in (5, 6)]
