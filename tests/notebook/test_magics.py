import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.completer import provisionalcompleter

import jobdsl


def test_dos_keeps_variables_and_passes_values_both_ways(notebook):
    notebook("import numpy, pandas\nframe = pandas.DataFrame({'sym': ['000001'], 'px': [2.0]})\nv = numpy.arange(3)")
    notebook("%%dos -i frame,v\nfactor = sum(v)")
    output = notebook("%%dos -o scaled\nscaled = select sym, px * factor as px from frame\nscaled;")
    assert notebook("scaled.values.tolist()") == output.value.values.tolist() == [["000001", 6.0]]
    assert notebook("x = %dos 1..factor\nx.tolist()") == [1, 2, 3]


def test_dollars_and_braces_are_the_scripts(notebook):
    notebook("x = 'python'")
    assert notebook('%dos "$x {x}"') == "$x {x}"
    card = notebook("%%scheduleJob j --at 17:00 --description '$x {x}'\n1")
    assert card.handle.view.job.description == "$x {x}"


def test_a_table_shows_its_ends_as_escaped_html(notebook):
    html = notebook('%%dos\ntable(1..1000 as n, take("<b>", 1000) as s)').html
    assert "<td>1000</td><td>&lt;b&gt;</td>" in html
    assert "<td>500</td>" not in html
    assert "1,000 rows × 2 columns" in html


def test_a_stored_table_shows_its_first_rows(notebook):
    output = notebook("%%dos\nshare table(1..500 as n) as big\nbig")
    assert "<td>10</td></tr><tr><td>…</td></tr></tbody>" in output.html
    assert "500 rows" in output.html
    assert len(output.value) == 500


def test_running_all_again_leaves_one_job_with_its_history_and_pause(notebook):
    cells = ["%%dos\ndef twice(x): 2 * x", "%%scheduleJob eod --at 17:23 --on mon-fri -p n=4 -p s=a\ns + twice(n)"]
    card = [notebook(cell) for cell in cells][-1]
    assert card.badges == ["new"]
    assert "at 17:23 on Monday to Friday" in repr(card)
    assert repr(card).count("17:23:00 UTC") == 3
    card.handle.run()
    assert notebook("%getJobReturn eod --wait") == "a8"
    card.handle.pause()

    notebook.restart()
    assert [notebook(cell) for cell in cells][-1].badges == ["unchanged", "paused"]
    notebook("%%dos\ndef twice(x): x + x")
    assert notebook(cells[1]).badges == ["updated", "paused"]
    assert [view.job.run_count for view in notebook.magics.session.jobs("eod%")] == [1]


def test_the_line_magic_takes_script_and_python_functions(notebook):
    notebook("def report(book, days=1, fee=0):\n    return book, days, fee")
    notebook("%%dos\ndef three(): 3")
    line = "%scheduleJob `j, 'A job', {}, 17:23m, 2018.01.01, 2099.12.31, 'D', retries=2"
    for function, change, value in [("three", "new", 3), ("report{`fx, , 5}", "updated", ("fx", 1, 5))]:
        handle = notebook(line.format(function))
        assert (handle.change, handle.view.job.options.retries) == (change, 2)
        assert notebook.magics.session.get_run(handle.run()).result() == value
    assert notebook(line.format("report{`fx, , 5}")).change == "unchanged"
    assert "retries = 2" in notebook.html(handle)


def test_a_jobs_output_appears_only_on_request(notebook, capsys):
    run = notebook("%%submitJob talk\nprint 'from ' + 'afar'\ntable(1 2 as n)").handle
    run.wait()
    assert "from afar" not in "".join(capsys.readouterr())
    notebook("%getJobMessage `talk --follow")
    assert "from afar" in capsys.readouterr().out
    assert notebook("%getJobReturn talk").n.tolist() == [1, 2]
    assert "Finished" in notebook.html(run)


def test_job_reports_what_changed_since_the_run_before(notebook):
    notebook("%%dos\nshare table([1] as n) as numbers")
    for factor in (2, 3):
        notebook("%%dos\ninsert into numbers values(1)")
        handle = notebook(
            f"%%scheduleJob total -p unit={factor}\nprint '<i>', unit\n{factor} * exec sum(n) from numbers"
        ).handle
        notebook.magics.session.get_run(handle.run()).wait()
    card = notebook("%job total")
    sections = {section.title: section.text for section in card.sections}
    assert sections["Value"] == "9"
    assert "python 3." in sections["Packages"]
    assert "3 * exec" in sections["Source"]
    for change in ("Parameter unit: 2 → 3", "numbers: version", "-2 * exec", "+3 * exec"):
        assert change in sections[f"Changed since {notebook.magics.session.runs()[0].id}"]
    assert "<i>" not in card._repr_html_()


def test_job_shows_a_file_as_it_was_when_it_ran(notebook):
    Path("answer.py").write_text("6 * 7")
    notebook.magics.session.submit("answer.py").wait()
    Path("answer.py").write_text("0")
    assert "6 * 7" in repr(notebook("%job answer"))


def test_job_shows_the_schedule_before_the_first_run(notebook):
    notebook("%%scheduleJob later --at 17:00\n1")
    assert "has not run yet" in repr(notebook("%job later"))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%scheduleJob j --att 17:00\n1", "No such option"),
        ("%%scheduleJob j --cron 0 0 17 ? * MON\n1", "Quote a value that has spaces"),
        ("%%scheduleJob j --at '17:00\n1", "a quote is not closed"),
        ("%%scheduleJob j --wait-for ~nobody-at-all/x\n1", "must be a path"),
        ("%%scheduleJob j --at 17:00\nsumm(1)", "Did you mean 'sum'"),
        ("%%dos -i missing\n1", "no variable 'missing'"),
        ("%scheduleJob `j, 'x'", "needs a value for 'jobFunc'"),
        ("%getJobReturn", "Missing argument"),
        ("%job nothing", "There is no run 'nothing'"),
    ],
)
def test_errors_are_short(notebook, capsys, cell, message):
    with pytest.raises(jobdsl.Error, match=message):
        notebook(cell)
    output = capsys.readouterr().out
    assert message in output
    assert len(output.splitlines()) <= 3


def test_help_lists_the_flags(notebook):
    assert "--retry-delay DURATION" in notebook.shell.object_inspect("%%scheduleJob")["docstring"]


def test_completion(notebook):
    def complete(text):
        with provisionalcompleter():
            completions = notebook.shell.Completer.completions(text, len(text))
            return [text[: completion.start] + completion.text for completion in completions]

    notebook("%%scheduleJob end-of-day --at 17:00\n1")
    notebook("%%dos\nquotes = table(1 2 as bidPrice)")
    assert complete("x = %getJobReturn end-o") == ["x = %getJobReturn end-of-day"]
    assert complete("%%scheduleJob j --retry") == ["%%scheduleJob j --retry-delay"]
    assert complete("%%dos\nquotes.bid") == ["%%dos\nquotes.bidPrice"]
    assert complete("%%submitJob --python\nzi")[0] == "%%submitJob --python\nzip"


def test_loading_makes_no_store_and_imports_nothing_heavy(home, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    code = (
        "import gc, sys, IPython; before = gc.get_threshold()\n"
        "IPython.InteractiveShell.instance().run_line_magic('load_ext', 'jobdsl')\n"
        "print(sys.modules.keys() & {'numpy', 'pandas', 'duckdb', 'lark'}, gc.get_threshold() == before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() True\n"
    assert not home.exists()
