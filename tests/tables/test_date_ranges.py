"""The dates that reads and commits report, from which stale results are found."""

from datetime import date

import pytest

from jobdsl.scheduling.records import TableUse

SCHEMES = {
    "day": 'database("dfs://d", VALUE, [2024.01.01]).createPartitionedTable(rows, `t, `day)',
    "month": 'database("dfs://d", VALUE, [2024.01M]).createPartitionedTable(rows, `t, `day)',
    "range": 'database("dfs://d", RANGE, 2024.01.01 2024.02.01 2025.01.01).createPartitionedTable(rows, `t, `day)',
    "composite": (
        'database("dfs://d", COMPO, [database(, HASH, [SYMBOL, 2]), database(, VALUE, [2024.01.01])])'
        ".createPartitionedTable(rows, `t, `sym`day)"
    ),
    "symbol": 'database("dfs://d", VALUE, `A`B).createPartitionedTable(rows, `t, `sym)',
    "none": 'database("dfs://d", VALUE, 1 2).createDimensionTable(rows, `t)',
}


@pytest.fixture
def trace(run, context):
    """A function that runs a script and returns the access and date ranges of each distinct table use."""
    context.records_reads = True

    def trace_script(source):
        uses = []
        context.record_table_access = lambda *fields: uses.append(TableUse(*fields))
        run(source)
        return list(dict.fromkeys((use.access, format_ranges(use.date_ranges)) for use in uses))

    return trace_script


def format_ranges(ranges):
    def format_date(day):
        return "" if day in (date.min, date.max) else f"{day:%m%d}"

    return None if ranges is None else " ".join(f"{format_date(first)}-{format_date(last)}" for first, last in ranges)


def create_table(run, scheme, type_name="date"):
    run(f"rows = table({type_name}(2024.01.02 2024.01.03 2024.02.05) as day, `A`B`A as sym, 1 2 3 as px)")
    run(f"t = {SCHEMES[scheme]}; t.append!(rows)")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_read_covers_the_dates_of_its_filter(run, trace, scheme):
    create_table(run, scheme)
    expected = {
        "day = 2024.01.09": "0109-0109",
        'day = "2024-01-09"': "0109-0109",
        "day between 2024.01.03:2024.01.10, sym = `A": "0103-0110",
        "day > 2024.01.02 and day < 2024.02.01": "0103-0131",
        "day <= 2024.01.02": "-0102",
        "2024.01.02 < day": "0103-",
        "day in 2024.01.02 2024.01.03 2024.03.01": "0102-0103 0301-0301",
        "month(day) = 2024.02M": "0201-0229",
        "px > 1": None,
    }
    actual = {where: trace(f"select sum(px) from t where {where}") for where in expected}
    assert actual == {where: [("read", dates)] for where, dates in expected.items()}


def test_a_filter_on_timestamps_covers_whole_days(run, trace):
    create_table(run, "day", "timestamp")
    assert trace("select * from t where date(day) = 2024.01.03") == [("read", "0103-0103")]
    where = "day >= 2024.01.02T10:00:00, day < 2024.01.04T00:00:00.000"
    assert trace(f"select * from t where {where}") == [("read", "0102-0103")]


@pytest.mark.parametrize(
    "query",
    [
        "select count(*) from t where day = 2024.01.03",
        "exec px from t where day = 2024.01.03",
        "select top 1 * from t where day = 2024.01.03 order by px",
        "select cumsum(px) from t where day = 2024.01.03 context by sym",
        "select * from t where day = 2024.01.03 map",
        "select * from ej(t, table(`A`B as sym), `sym) where day = 2024.01.03",
        "select * from t left join table(`A`B as sym) as u on t.sym = u.sym where day = 2024.01.03",
        "select * from loadTable('dfs://d', `t) where day = 2024.01.03",
        "mr(sqlDS(<select * from t where day = 2024.01.03>), size)",
    ],
)
def test_no_query_reads_more_than_its_filter(run, trace, query):
    create_table(run, "month")
    assert trace(query) == [("read", "0103-0103")]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_a_change_of_existing_rows_is_a_rewrite(run, trace, scheme):
    create_table(run, scheme)
    assert trace("for (i in 1..9) t.append!(select * from rows where px = 3)") == [("append", None)]
    assert trace("delete from t where day = 2024.01.09") == [("write", None)]
    assert trace("update t set px = 0 where day = 2024.01.02") == [("rewrite", "0102-0102")]
    upsert = "upsert!(t, table([{}] as day, [`B] as sym, [9] as px), keyColNames=`day`sym)"
    assert trace(upsert.format("2024.01.04")) == [("write", None)]
    assert trace(upsert.format("2024.01.03")) == [("rewrite", "0103-0103")]
    assert trace("delete from t where day = 2024.01.03") == [("rewrite", "0103-0103")]


def test_an_update_of_the_date_column_rewrites_every_date(run, trace):
    create_table(run, "none")
    assert trace("update t set day = 2024.03.01 where day = 2024.01.02") == [("rewrite", None)]


def test_maintenance_functions_rewrite_whole_partitions(run, trace, tmp_path):
    create_table(run, "month")
    run(f'backup("{tmp_path}/backup", <select * from t>)')
    assert trace('dropPartition(database("dfs://d"), 2024.02M, `t)') == [("rewrite", "0201-0229")]
    assert ("rewrite", "0101-0131") in trace(f'restore("{tmp_path}/backup", "dfs://d", `t, "%", true)')
    assert trace('truncate("dfs://d", `t)') == [("rewrite", "0101-0229")]
    assert trace('renameTable(database("dfs://d"), `t, `u)') == [("rewrite", None)]
    assert trace('dropDatabase("dfs://d")') == [("rewrite", None)]


def test_commit_order_increases_when_a_table_is_created_again(run, context):
    uses = []
    context.record_table_access = lambda *fields: uses.append(TableUse(*fields))
    create_table(run, "day")
    run('dropDatabase("dfs://d")')
    create_table(run, "day")
    assert [use.version for use in uses] == [1, 2, 1]
    assert uses[0].commit_order < uses[1].commit_order < uses[2].commit_order


def test_a_change_of_a_shared_table_is_not_a_read(run, trace):
    run("share(table(2024.01.02 2024.01.03 as day), `days)")
    assert trace("delete from days where day = 2024.01.02") == [("rewrite", None)]
