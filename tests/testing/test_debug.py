import sys
import textwrap
from pathlib import Path

import nbformat
import pandas as pd
import pexpect
import pytest
from jupyter_client import run_kernel
from support import run_jobdsl

import jobdsl

DAY = "2027-01-04"


def run_debug(*arguments, commands=""):
    """Run `jobdsl debug` with the debugger `commands` as its input, and return its exit status and output."""
    result = run_jobdsl("debug", *arguments, input=commands, check=False)
    return result.returncode, result.stdout + result.stderr


def write_source(name, text):
    Path(name).write_text(textwrap.dedent(text).lstrip())
    return Path(name)


def run_job(session, name, body, **options):
    session.schedule(name, body, **options)
    return session.get_run(session.job(name).run(DAY)).wait()


def test_failure_opens_debugger_and_changes_nothing(session):
    def compute_pnl(run_date, book="rates"):
        job = jobdsl.current_job()
        job.set_payload({"count": 1})
        job.commit()
        child_date = jobdsl.connect().submit(lambda run_date: run_date).result()
        return len(book), child_date, job.get_payload()["count"] / 0

    run_job(session, "pnl", compute_pnl, parameters={"book": "fx"}, topic="desk")
    job = session.job("pnl")
    job.set_payload({"count": 5})
    job.commit()
    runs, notifications = session.runs(), session.notifications()
    status, output = run_debug("pnl", commands="p f'{book} {run_date} {child_date}'\nlist\nquit\n")
    assert status == 1
    assert f"'fx {DAY} {DAY}'" in output
    assert "->\t        return len(book)" in output
    assert (session.runs(), len(session.notifications())) == (runs, len(notifications))
    assert session.job("pnl").get_payload() == {"count": 5}


@pytest.mark.slow
def test_as_run_reproduces_value_after_code_and_data_change(session):
    bars = session.create_table("dfs://market", "bars", pd.DataFrame({"px": [1]}))
    bars.append(pd.DataFrame({"px": [1, 2]}))
    run_job(session, "load", lambda: 1000)
    write_source("rates.py", "RATE = 10")
    source = """
        import jobdsl, pandas, rates
        session = jobdsl.connect()
        bars = session.table("dfs://market", "bars")
        bars.append(pandas.DataFrame({"px": [4]}))
        upstream = jobdsl.current_job().inputs["load"].result() + session.get_run("load", run_date).result()
        f"total {bars.read().px.sum() * rates.RATE + upstream}"
    """
    assert run_job(session, "pnl", write_source("pnl.py", source), after="load").state == "Finished"
    assert session.get_run("pnl").result() == "total 2070"
    for _ in range(21):  # This passes a checkpoint of the Delta log.
        bars.replace(pd.DataFrame({"px": [500]}), "true")
    session.job("pnl").update(paused=True)
    run_job(session, "load", lambda: 0)
    write_source("rates.py", "RATE = 100")
    write_source("pnl.py", source.replace("total", "sum"))
    assert "sum 2700" in run_debug("pnl", "--date", DAY)[1]
    Path("rates.py").unlink()
    status, output = run_debug("pnl", "--date", DAY, "--as-run")
    assert (status, "total 2070" in output) == (0, True)
    assert list(bars.read().px) == [500]


@pytest.mark.slow
def test_breakpoint_in_job_that_has_not_run(session):
    session.schedule("eod", write_source("eod.py", "day = run_date\nbreakpoint()\nf'done {day}'"))
    status, output = run_debug("eod", "--date", DAY, commands="p day.year\ncontinue\n")
    assert status == 0
    assert "(Pdb) 2027" in output
    assert f"done {DAY}" in output
    assert session.runs() == []


@pytest.mark.slow
def test_exit_status_opens_debugger_but_quit_does_not(session):
    session.schedule("eod", write_source("eod.py", "import sys\nbreakpoint()\nsys.exit(3)"))
    status, output = run_debug("eod", commands="continue\np 6 * 7\n")
    assert (status, "The job exited with 3." in output, "(Pdb) 42" in output) == (1, True, True)
    assert "exited with" not in run_debug("eod", commands="quit\ny\n")[1]


def test_script_debugger_evaluates_script_code(session):
    source = """
        def scale(values, factor) {
            total = sum(values)
            throw "bad total"
        }
        limit = 7
        scale(1..4, limit)
    """
    run_job(session, "eod", write_source("eod.dos", source))
    status, output = run_debug("eod", commands="total * factor + size(values)\nlocals\nup\nlimit\nnope\nlist\n")
    assert status == 1
    for expected in ('line 3: throw "bad total"', "(dos) 74\n", "values, factor, total\n", "(dos) 7\n", "6 -> scale"):
        assert expected in output


@pytest.mark.slow
def test_notebook_is_debugged_with_its_parameters(session):
    sources = ["%matplotlib inline\nbook = 'rates'", "def divide(n):\n    return 1 / n", "divide(len(book) - 2)"]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), "eod.ipynb")
    run_job(session, "eod", Path("eod.ipynb"), parameters={"book": "fx"})
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("book = ''\nbook * 2")]), "eod.ipynb")
    assert "(Pdb) ('fx', 0)" in run_debug("eod", "--as-run", commands="p book, n\n")[1]
    assert "fxfx" in run_debug("eod")[1]


@pytest.mark.slow
def test_target_without_inputs_or_source_is_refused(session):
    session.schedule("load", print)
    session.schedule("pnl", print, after="load")
    assert f"pnl has no inputs for {DAY}" in run_debug("pnl", "--date", DAY)[1]
    session.schedule("shell", command="true")
    assert "is a shell command, which has no debugger" in run_debug("shell")[1]
    assert "has not run yet" in run_debug("load", "--as-run")[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*forkpty")
def test_terminal_interrupt_opens_debugger(session):
    source = "import time\nfor count in [41]:\n    print('waiting'); time.sleep(600)"
    session.schedule("eod", write_source("eod.py", source))
    with pexpect.spawn(sys.executable, ["-m", "jobdsl", "debug", "eod"], encoding="utf-8", timeout=90) as terminal:
        terminal.expect_exact("waiting")
        terminal.sendintr()
        terminal.expect_exact("(Pdb)")
        terminal.sendline("p count + 1")
        terminal.expect_exact("42")
        terminal.sendline("quit")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 1


@pytest.mark.slow
def test_magic_prompts_in_kernel(session, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    session.schedule("eod", write_source("eod.py", "day = run_date\nbreakpoint()\nday.year / 0"))
    commands = iter(["p day.month", "continue", "p f'é{day.year}'", "quit"])
    prompts = []
    outputs = []

    def answer_prompt(message):
        prompts.append(message["content"]["prompt"])
        client.input(next(commands))

    with run_kernel() as client:
        for cell in ("%load_ext jobdsl", f"%debugJob eod --date {DAY}"):
            reply = client.execute_interactive(
                cell,
                timeout=90,
                allow_stdin=True,
                stdin_hook=answer_prompt,
                output_hook=lambda message: outputs.append(message["content"].get("text", "")),
            )
            assert reply["content"]["status"] == "ok"
    assert prompts == ["(Pdb) "] * 4
    assert {"1", "'é2027'"} <= set("".join(outputs).splitlines())
