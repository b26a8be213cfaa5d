"""The notification card and the run report."""

import re
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import pytest
from support import wait_until

import jobdsl
from jobdsl.dashboard.links import PAGE_VARIABLE
from jobdsl.home import Home
from jobdsl.notebook.notification_card import build_notification_card
from jobdsl.simulation import Rehearsal
from jobdsl.triggers import to_instant


def get_sections(card):
    return {section.title: section for section in card.sections}


def test_failures_come_first_and_only_what_was_shown_is_read(session):
    Path("load.dos").write_text('x = 1\nthrow "no file"')
    session.get_run(session.schedule("load", "load.dos").run()).wait()
    Path("fine.dos").write_text("1")
    for number in range(12):
        session.submit("fine.dos", name=f"fine{number}", topic="desk").wait()

    card = build_notification_card()
    assert [field.label for field in card.fields] == ["load", *(f"fine{number}" for number in range(11, 2, -1))]
    assert re.search(r"line 2: .*no file.*\nSee `%job load-\d{8}-1`.*`%runJob load --date 20", card.fields[0].text)
    assert card.warnings == ["3 more stay unread. `%jobs` lists them."]
    assert [field.label for field in build_notification_card().fields] == ["fine2", "fine1", "fine0"]
    assert build_notification_card() is None


def test_slots_missed_while_the_scheduler_is_stopped_are_reported(home):
    with Rehearsal(Home(home), to_instant(datetime(2021, 1, 4, tzinfo=UTC))).session as past_session:
        past_session.schedule("eod", abs, 1, at="17:00")
    card = build_notification_card()
    assert "missed its slot of Mon 2021-01-04 17:00" in card.fields[0].text
    assert "scheduler is stopped" in card.warnings[0]
    with jobdsl.connect(lasting=False) as session:
        assert session.runs() == []


def test_job_reports_how_the_value_differs(notebook):
    bodies = (
        "dict(`t`n, (table(1 2 as qty, 1.5 2.5 as px, `a`b as sym), 10))",
        "dict(`t`n, (table(1 2 1000 as qty, 1.5 2.5 NULL as px, 1 1 1 as fee), 7))",
    )
    for body in bodies:
        notebook.magics.session.get_run(notebook(f"%%scheduleJob bars\n{body}").handle.run(), latest=False).wait()
    (changes,) = [
        section.text for title, section in get_sections(notebook("%job bars")).items() if "against bars" in title
    ]
    assert changes.splitlines() == [
        "t: Rows: 2 → 3 (+1)",
        "t: New columns: fee",
        "t: Columns gone: sym",
        "t: Total of qty: 3 → 1,003 (+1,000)",
        "n: 10 → 7 (-3)",
    ]


def test_job_shows_charts_and_exact_numbers(notebook):
    notebook("%%submitJob chart\nplot(1 2 3)\ntable([123456789.55] as total)").handle.wait()
    sections = get_sections(notebook("%job chart"))
    assert sections["Charts"].html.count('<img src="data:image/png') == 1
    assert "<td>123456789.55</td>" in sections["Value"].html


def test_job_shows_an_executed_notebook_in_a_sandbox(notebook):
    cell = nbformat.v4.new_code_cell("print('$' + str(6 * 7) + '<b>')")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "report.ipynb")
    notebook.magics.session.submit("report.ipynb").wait()
    (frame,) = re.findall("<iframe[^>]*>", notebook.html(notebook("%job report")))
    assert 'sandbox="allow-scripts"' in frame and "$42&amp;lt;b&amp;gt;" in frame


def test_cards_link_to_the_page_only_where_there_is_one(notebook, home, monkeypatch):
    assert "href" not in notebook.html(notebook("%%submitJob first\n1"))
    monkeypatch.setenv(PAGE_VARIABLE, "/user/quant/jobdsl/")
    assert re.fullmatch(
        r"/user/quant/jobdsl/\?home=.*home&view=run%3Da%2526b-\d{8}-1", notebook("%%submitJob a&b\n1").link
    )


def test_the_newer_options_are_flags_and_changes_are_listed(notebook):
    flags = "--alert desk@example.com --due 18:00 --check 'value > 0' --retries 2"
    options = notebook(f"%%scheduleJob eod --at 17:00 {flags}\n1").handle.view.job.options
    assert (options.alert, options.due, options.check) == (("desk@example.com",), "18:00", "value > 0")
    card = notebook("%%scheduleJob eod --at 17:30\n1")
    assert "retries" in dict(field[:2] for field in card.fields)["Changed"]


@pytest.mark.parametrize(
    "cell",
    [
        "import pandas as pd\npd.read_csv('x')",
        "frame.describe()",
        "for n in (1, 2):\n    print(n)",
        "len([1])",
        "%matplotlib inline\nfrom os import sep",
        "np.arange(3)",
    ],
)
def test_a_python_cell_without_its_flag_gets_a_hint(notebook, cell):
    notebook("frame = 1")
    with pytest.raises(jobdsl.Error, match=r"looks like Python, and was read as script\. Add --python\.$"):
        notebook(f"%%scheduleJob j --at 17:00\n{cell}")


def test_a_scripts_error_is_not_detected_as_python(notebook):
    notebook("total = 1\nfrom math import sqrt")
    with pytest.raises(jobdsl.Error, match="Did you mean 'sum'"):
        notebook("%%scheduleJob j --at 17:00\ntotal = sqrt(summ(4))")


def test_a_cause_comes_before_the_many_runs_that_it_blocks(session):
    Path("load.dos").write_text('throw "no file"')
    load = session.schedule("load", "load.dos")
    for number in range(11):
        session.schedule(f"dependent{number}", "load.dos", after="load")
    session.get_run(load.run()).wait()
    wait_until(lambda: session.status().unread == 12)
    card = build_notification_card()
    assert card.fields[0].label == "load" and card.warnings[0].startswith(
        "2 more stay unread, 2 of them about failures"
    )


def test_what_has_been_resolved_is_not_to_be_run_again(session):
    Path("load.dos").write_text('throw "no file"')
    load = session.schedule("load", "load.dos")
    session.get_run(load.run()).wait()
    Path("load.dos").write_text("1")
    resolving_run = session.get_run(load.run()).wait()
    card = build_notification_card()
    assert card.badges == [] and card.fields[-1].text.endswith(f"It has since succeeded, as {resolving_run.id}.")
