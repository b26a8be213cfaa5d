from pathlib import Path

import pytest

from jobdsl.notebook.script_completion import complete_script


@pytest.fixture
def complete_cell(session):
    """Return a function that lists the completions at the | in a cell."""

    def list_completions(cell):
        return list(complete_script(session.interpreter, cell.partition("|")[0], cell.replace("|", ""))[1])

    return list_completions


def test_columns_after_an_alias(session, complete_cell):
    session.run("""
        trades = table(1 2 as zPrice, `A`B as sym); quotes = table(1 2 as zBid, `A`B as sym)
        database("dfs://market", VALUE, `A`B).createPartitionedTable(table(1 2 as zClose, `A`B as sym), `bars, `sym)
    """)
    assert complete_cell("select t.zP| from trades t") == ["zPrice"]
    assert complete_cell("select * from trades as t\nleft join quotes q on t.sym = q.sym where q.z|")[0] == "zBid"
    assert complete_cell("select q.zP| from trades t, quotes q") == []
    assert complete_cell('select b.zC| from loadTable("dfs://market", `bars) b') == ["zClose"]


def test_job_names_where_a_call_takes_one(session, complete_cell):
    assert complete_cell("getJobReturn(`e|") == [] and not session.home.store.exists()
    session.schedule("end-of-day", abs, 1, at="17:00")
    for cell in ("getJobReturn(`en|", 'x = latestRun("end-|")', "deleteScheduledJob('|", "f(1, after=`a`e|"):
        assert complete_cell(cell) == ["end-of-day"]


def test_file_names_in_a_string(complete_cell):
    Path("data/old").mkdir(parents=True)
    for name in ("data/trades 1.csv", "data/.hidden"):
        Path(name).touch()
    assert complete_cell('loadText("da|")') == ["data/"]
    assert complete_cell('f("x", \'data/|') == ["old/", "trades 1.csv"]
    assert complete_cell('loadText("data/trades |') == ["trades 1.csv"]
    assert complete_cell('loadText("absent/|') == []
    assert "loadText" in complete_cell('print("closed") + loadTe|')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('cancelJob(["x", "eo|', ["eod"]),
        ('getJobReturn(jobId="eo|', ["eod"]),
        ('submitJob("x", "eo|', []),
        ('trades["p|', ["px"]),
        ("select t.px from trades t;\nselect t.| from quotes t", ["bid"]),
        ("select s.| from (select sym, max(px) as top_px from trades) s", ["sym", "top_px"]),
        ("select s.| from (select *, 1 as one from quotes) as s", ["bid", "one"]),
        ('select f.| from loadText("fills.csv") f', ["qty", "fee"]),
        ('fills = loadText("fills.csv")\nselect f.| from fills f', ["qty", "fee"]),
    ],
)
def test_names_are_found_where_they_are_not_plain_variables(session, complete_cell, text, expected):
    Path("fills.csv").write_text("qty,fee\n1,2\n")
    session.schedule("eod", abs, 1)
    session.run("trades = table(`a as sym, 1 as px); quotes = table(1 as bid)")
    assert complete_cell(text) == expected
