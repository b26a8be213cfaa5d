"""The plans of queries, and that results are bitwise identical in every execution mode."""

import textwrap

import pytest

from jobdsl.errors import Error
from jobdsl.query.execute import row_operators, spill
from jobdsl.values import are_equal

MINUTES = 'interval(min(datetime(ts)), 1m, "prev", NULL, false, "left", "left", "start_day")'
PLANS = {
    "select wavg(px, qty) as vwap from t where ts >= 30, qty > 1 group by sym having count(*) > 2": """
        Project sym, wavg(px, qty) as vwap
          Filter count(*) > 2
            Aggregate wavg(px, qty), count(*) by sym
              Scan t [sym, px, qty, ts] in 1 of 3 partitions where ts >= 30, qty > 1""",
    "select top 3 t.id, u.px from ej(t, u, `k) where t.ts < 9, u.qty = 2, t.x > u.x order by u.px desc": """
        Limit rows 0:3
          Sort by px desc keeping 3
            Project t.id as id, u.px as px
              Filter t.x > u.x
                Join inner on k == k
                  Scan t [id, k, px, x, qty, ts] in 1 of 3 partitions where t.ts < 9
                  Scan u [id, k, px, x, qty, ts] in 1 of 1 partitions where u.qty == 2""",
    "select id from lj(t, u, `k) where u.qty = 2": """
        Project id
          Filter u.qty == 2
            Join left on k == k
              Scan t [id, k, qty] in 3 of 3 partitions
              Scan u [id, k, qty] in 1 of 1 partitions""",
    "select sum(qty) from (select * from t) where ts < 9": """
        Project sum(qty) as sum_qty
          Aggregate sum(qty)
            Subquery
              Project qty, ts
                Scan t [qty, ts] in 1 of 3 partitions where ts < 9""",
    "select id from t where qty > 1, x > prev(x), ts < 9": """
        Project id
          Filter ts < 9
            Filter x > prev(x) (on all rows at once)
              Scan t [id, x, qty, ts] in 3 of 3 partitions where qty > 1""",
    "select id from t where qty > 1, ts = max(ts)": """
        Project id
          Scan t [id, qty, ts] in 1 of 3 partitions where qty > 1, ts == max(ts)""",
    "select count(distinct k) from t group by sym": """
        Project sym, nunique(k, true) as count
          Aggregate count(k) by sym
            Aggregate by sym, k
              Scan t [sym, k] in 3 of 3 partitions""",
    "select sum(k) from (select k from t union all select k from u)": """
        Project sum(k) as sum_k
          Aggregate sum(k)
            Subquery
              Union
                Project k
                  Scan t [k] in 3 of 3 partitions
                Project k
                  Scan u [k] in 1 of 1 partitions""",
    'select max(px) from t group by interval(datetime(ts), 1m, "prev") as m': f"""
        Intervals {MINUTES} as m, first(max(px)) as max_px by {MINUTES}
          Aggregate max(px), min(datetime(ts)) by bar(datetime(ts), 1m, "left")
            Scan t [px, ts] in 3 of 3 partitions""",
    "select width(px) from t group by sym": """
        Project sym, (max(px) - min(px)) / 2 as width_px
          Aggregate max(px), min(px) by sym
            Scan t [sym, px] in 3 of 3 partitions""",
    "select looping(px) from t group by sym": """
        Apply sym, looping(px) as looping_px by sym
          Scan t [sym, px] in 3 of 3 partitions""",
    "select score(px) as z from t context by sym csort ts limit -2": """
        Window (px - mavg(px, 3)) / mstd(px, 3) as z by sym csort ts asc last 2
          Scan t [sym, px, ts] in 3 of 3 partitions""",
    "select id from t context by sym limit -1": """
        Project id
          GroupLimit last 1 by sym
            Scan t [id, sym] in 3 of 3 partitions""",
}
FUNCTIONS = """
    defg width(x) { extent = max(x) - min(x); return extent / 2 }
    defg looping(x) { total = 0.0; for (item in x) total += item; return total }
    def score(x, window = 3): (x - mavg(x, window)) / mstd(x, window)
"""


def test_plans(make_tables):
    interpreter = make_tables("stored", 1, 150, None).interpreter
    interpreter.run(FUNCTIONS)
    for query, plan in PLANS.items():
        assert interpreter.run(f"explain(<{query}>)") == textwrap.dedent(plan).lstrip("\n")


QUERIES = [
    "select sum(x), avg(x), std(x), corr(x, px), kurtosis(x), wavg(x, qty), sum(huge) from t group by k",
    "select sum(x), avg(wide), var(x), beta(x, px) from t",
    "select msum(huge, 3), mstd(x, 4), cumsum(x), ema(x, 3), tmavg(ts, x, 9) from t context by k",
    "select * from wj(t, u, -9:0, <[sum(huge), avg(x), max(tag)]>, `k`ts)",
    "select * from wj(t, u, 0:0, <sum(x)>, `k`ts)",
    "select * from sej(t, u, `tag)",
    "select avg(x) from t group by k cgroup by ts order by k, ts",
]


def test_results_are_identical_in_every_execution_mode(make_tables, monkeypatch):
    spills = []
    monkeypatch.setattr(
        spill._Sorter, "_add_batch", lambda *args, add=spill._Sorter._add_batch: spills.append(add(*args))
    )
    expected = list(map(make_tables("memory", 1, 90, None).interpreter.run, QUERIES))
    for mode, batch_rows in (("memory", 7), ("compiled", 60), ("spilled", 25)):
        assert not spills
        interpreter = make_tables(mode, 1, 90, batch_rows).interpreter
        for query, expected_result in zip(QUERIES, expected, strict=True):
            assert are_equal(interpreter.run(query), expected_result), f"{mode}: {query}"
    assert spills


@pytest.mark.parametrize("mode", ["memory", "compiled", "spilled"])
@pytest.mark.parametrize("finer_type", ["datetime", "nanotimestamp"])
def test_dates_of_two_types_join_by_timestamp(make_tables, mode, finer_type):
    tables = make_tables(mode, 1, 90, 25)
    tables.interpreter.run(f"""
        def day(k): iif(k == 3, 9999.12.31, 2020.01.01 + k)
        def toTimestamp(k): {finer_type}(2020.01.01 + k)""")
    days, timestamps = "(select id, day(k) as d from t)", "(select id as other, toTimestamp(k) as d from u)"
    pairs = tables.t[tables.t.k < 3].merge(tables.u.dropna(subset="k"), on="k")[["id_x", "id_y"]]
    assert len(pairs)
    for left, right in ((days, timestamps), (timestamps, days)):
        query = f"select id, other from ej({left}, {right}, `d) order by id, other"
        tables.assert_result(query, pairs.sort_values(["id_x", "id_y"]))


def test_a_group_result_is_independent_of_other_groups(make_tables):
    interpreter = make_tables("memory", 1, 150, None).interpreter
    for query in (QUERIES[0], QUERIES[2].replace("select", "select k,")):
        isolated_result = interpreter.run(query.replace("from t", "from t where k = 1"))
        assert are_equal(interpreter.run(f"every = {query}; select * from every where k = 1"), isolated_result)


def test_a_limit_stops_the_scan(make_tables, monkeypatch):
    interpreter = make_tables("memory", 1, 150, 10).interpreter
    batch_sizes = []
    monkeypatch.setattr(row_operators, "filter_batch", lambda batch, *_: batch_sizes.append(batch.size) or batch)
    assert len(interpreter.run("select top 12 px * 2 from t")) == 12 and batch_sizes == [10, 10]


def test_an_invalid_memory_limit_is_rejected(make_tables, monkeypatch):
    interpreter = make_tables("memory", 1, 20, 5).interpreter
    monkeypatch.setenv("JOBDSL_MEMORY_LIMIT", "plenty")
    with pytest.raises(Error, match="such as 400MB"):
        interpreter.run("select * from t order by x")
