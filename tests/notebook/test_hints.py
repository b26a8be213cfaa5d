"""The wording of cards and errors in a notebook, and the completion of job names."""

import pytest
from IPython.core.completer import provisionalcompleter

from jobdsl.notebook.cards import Card, CardField


def test_commands_are_rendered_as_code_and_symbols_keep_their_backticks():
    html = Card("eod", fields=[CardField("Error", "x = `IBM`MSFT, `A")], warnings=["See `%job <b>`."])._repr_html_()
    assert "x = `IBM`MSFT, `A" in html and "See <code>%job &lt;b&gt;</code>." in html


def test_a_warning_names_the_magic(notebook):
    notebook("%%scheduleJob eod --at 17:00 --retries 2\n1")
    warnings = " ".join(notebook("%%scheduleJob eod --at 17:00\n1").warnings)
    assert "`%editJob`" in warnings and "jobdsl edit" not in warnings


def test_a_job_that_awaits_its_next_slot_is_scheduled(notebook):
    notebook("%%scheduleJob eod --at 17:00\n1")
    notebook("%runJob eod").handle.wait()
    assert ">Scheduled<" in notebook.html(notebook.magics.session.job("eod"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [("%job my", "%job 'my pnl'"), ("%job 'my p", "%job 'my pnl'"), ('%job "my', '%job "my pnl"')],
)
def test_tab_quotes_a_name_with_a_space(notebook, line, expected):
    notebook("%%scheduleJob 'my pnl'\n1")
    with provisionalcompleter():
        (completion,) = notebook.shell.Completer.completions(line, len(line))
    assert line[: completion.start] + completion.text == expected
