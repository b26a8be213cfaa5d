"""Each optimizer rule: its plan, and that the rows and their order are the same with and without it."""

import textwrap

import pytest

from jobdsl.errors import Error
from jobdsl.query import decorrelation, evaluation, statements
from jobdsl.query.plan import join_order, optimizer
from jobdsl.values import are_equal

PUSHDOWN_QUERIES = [
    "select * from t, u where t.k = u.k and t.qty > 2 and u.px < 1 and t.x < u.x",
    "select t.id, u.id from t, u where t.qty > 1, t.k = u.k, t.sym = u.tag or t.tag like 'y%', t.tag = u.tag",
    "select t.id, u.id from t, u where t.qty > 1, t.sym = u.sym, u.qty between 2 and 6",
    "select t.id, u.id from t left join u on t.k = u.k and u.qty > 3 and t.qty > 2 where u.px < 0 and t.ts < 30",
    "select t.id, u.id from t left semijoin u on t.k = u.k and u.tag not like 'y%'",
    "select t.id, u.id from t full join u on t.k = u.k and u.qty > 3 where t.x < u.x and t.qty < 4",
    "select t.id, u.id from t, u where t.k = u.k, t.x > prev(t.x), u.qty > 3",
    "select t.id, u.id from t, u where t.k = u.k and t.x > avg(t.x) and u.qty > 3",
]
DISJUNCTION_QUERIES = [
    "select t.id, u.id from t, u where (t.k = u.k and t.qty < 3 and u.px > 0) or (t.k = u.k and t.qty > 6)",
    "select t.id, u.id from t, u where (t.tag = u.tag and u.k in (0, 1)) or (t.tag = u.tag and not (u.px > 0))",
    "select t.id, u.id from t, u where t.k = u.k and ((t.tag like 'y%' and u.qty = 1) or (t.px < 0 and u.qty > 5))",
    "select t.id, u.id from t, u where (t.wide = u.wide and t.qty = 1) or (t.k = u.k and t.qty = 2 and u.ts < 9)",
]
JOIN_ORDER_QUERIES = [
    "select * from u a, u b, t where a.k = t.k and b.sym = t.sym and b.qty < 3 and a.x < b.x",
    "select first(a.id), last(t.x), sum(b.x) from u a, t, u b where a.k = t.k and t.tag = b.tag group by b.sym",
    "select * from ej(ej(u, t, `k), (select qty, id as other from u where px > 1), `qty)",
    "select top 9 a.id, b.id, t.id from u a join t on a.k = t.k and a.x < t.x, u b where b.id < 2 order by t.qty",
    "select a.id, t.id, b.id from u a, t, u b where a.k = t.k and exists(select * from u where u.qty = t.qty) "
    "and b.id = t.ts",
]
SUBQUERY_QUERIES = [
    "select id, (select first(sym) from u where u.qty = t.qty) as first_sym from t",
    "select id from t where x < (select 0.5 * avg(x) from u where u.k = t.k and qty > 2) and qty < 7",
    "select id, (select count(*) from u where u.sym = t.sym and t.qty = u.qty) as matches from t",
    "select id, (exec last(px) - sum(qty) from u where u.tag = t.tag, px > 0) as difference from t",
    "select id from t where qty >= (select max(a.qty) from u a, u b where a.wide = t.wide and a.k = b.k)",
    "select id from t where qty >= (select max(a.qty) from u a, u b where a.id = t.ts, a.k = b.k)",
    "select id from t where exists(select * from u where u.k = t.k and u.qty != t.qty and t.px > u.px)",
    "select id from t where not exists(select 1 from u where u.sym = t.sym and u.tag < t.tag and u.px > 1)",
]


def assert_same_without(tables, monkeypatch, scripts, module, name, replacement):
    """Assert that each of `scripts` returns the same table after `replacement` replaces `name` in `module`."""
    actual_tables = list(map(tables.interpreter.run, scripts))
    monkeypatch.setattr(module, name, replacement)
    for script, actual in zip(scripts, actual_tables, strict=True):
        expected = tables.interpreter.run(script)
        assert list(actual.names) == list(expected.names), script
        assert len(actual.columns[0]) == len(expected.columns[0]), script
        if len(expected.columns[0]):
            assert are_equal(actual, expected), script
            assert actual.types == expected.types, script


def keep_plan(plan, scope):
    return plan


@pytest.fixture(
    params=[
        ("memory", 1, 60, None),
        ("memory", 2, 4, None),
        ("memory", 3, 0, None),
        ("memory", 5, 30, 11),
        pytest.param(("stored", 1, 60, None), marks=pytest.mark.slow),
        pytest.param(("spilled", 6, 30, 20), marks=pytest.mark.slow),
    ],
    ids=lambda configuration: "-".join(map(str, configuration)),
)
def small_tables(request, make_tables):
    return make_tables(*request.param)


def test_pushdown_preserves_rows(small_tables, monkeypatch):
    assert_same_without(small_tables, monkeypatch, PUSHDOWN_QUERIES, optimizer, "push_down_predicates", keep_plan)


def test_factoring_preserves_rows(small_tables, monkeypatch):
    assert_same_without(small_tables, monkeypatch, DISJUNCTION_QUERIES, optimizer, "factor_disjunctions", keep_plan)


def test_join_ordering_preserves_rows(small_tables, monkeypatch):
    monkeypatch.setattr(join_order, "MIN_COST_TO_REORDER", 0)
    monkeypatch.setattr(join_order, "MAX_COST_RATIO", 1e9)
    assert_same_without(small_tables, monkeypatch, JOIN_ORDER_QUERIES, statements, "optimize_plan", keep_plan)


def test_decorrelation_preserves_rows(small_tables, monkeypatch):
    monkeypatch.setattr(decorrelation, "MAX_PAIRS_PER_CHUNK", 20)
    assert_same_without(
        small_tables, monkeypatch, SUBQUERY_QUERIES, evaluation, "decorrelate_subquery", lambda *_: None
    )


PLANS = {
    "select t.id from t, u where t.k = u.k and t.qty > 2 and u.px < 1 and t.x < u.x": """
        Project t.id as id
          Filter t.x < u.x
            Join cross on t.k == u.k
              Scan t where t.qty > 2
              Scan u where u.px < 1""",
    "select t.id from t left join u on t.k = u.k and u.qty > 3 and t.qty > 2": """
        Project t.id as id
          Join left on t.k == u.k, t.qty > 2
            Scan t
            Scan u where u.qty > 3""",
    "select t.id from t, u where t.k = u.k and log(t.x) > u.x and u.qty > 3": """
        Project t.id as id
          Filter log(t.x) > u.x, u.qty > 3
            Join cross on t.k == u.k
              Scan t
              Scan u""",
    "select t.id from t, u where (t.k = u.k and t.qty < 3 and u.px > 0) or (t.k = u.k and t.qty > 6)": """
        Project t.id as id
          Filter t.k == u.k, t.k == u.k && t.qty < 3 && u.px > 0 || t.k == u.k && t.qty > 6
            Join cross on nullFill(t.k, 0) == nullFill(u.k, 0)
              Scan t where t.qty < 3 || t.qty > 6
              Scan u""",
    "select t.x from t a, t b, t where a.id = t.id and b.id = t.ts and t.qty = 1": """
        Project t.x as x
          RestoreColumns
            Sort by rowNo(a) asc, rowNo(b) asc, rowNo(t) asc
              Join inner on b.id == t.ts
                NumberRows
                  Scan b
                Join inner on a.id == t.id
                  NumberRows
                    Scan a
                  NumberRows
                    Scan t where t.qty == 1""",
    "select t.id from t, u where t.k = u.k and t.x < (select avg(x) from t a where a.k = u.k) and u.qty = 1": """
        Project t.id as id
          Filter t.x < (select avg(x) from t as a where a.k == u.k) (on all rows at once)
            Join cross on t.k == u.k
              Scan t
              Scan u where u.qty == 1""",
}


@pytest.mark.parametrize("script", PLANS)
def test_plan(make_tables, script):
    plan = make_tables("memory", 1, 400, None).interpreter.run(f"explain(<{script}>)")
    assert plan == textwrap.dedent(PLANS[script]).strip()


@pytest.mark.parametrize("script", SUBQUERY_QUERIES)
def test_subquery_is_not_executed_per_key(make_tables, monkeypatch, script):
    tables = make_tables("memory", 1, 60, None)
    plans = []
    monkeypatch.setattr(statements, "optimize_plan", lambda plan, scope: plans.append(plan) or plan)
    tables.interpreter.run(script)
    assert len(plans) <= 3  # the outer query, the subquery, and its value for no rows


def test_later_condition_does_not_hide_an_error(make_tables):
    interpreter = make_tables("memory", 1, 4, None).interpreter
    interpreter.run("""
        a = table(1 2 as k, ["5d877a00-0000-0000-0000-000000000000", "invalid"] as text)
        b = table(1 2 as k, 1 2 as qty)""")
    with pytest.raises(Error, match="invalid"):
        interpreter.run("select a.k from a, b where a.k = b.k and isValid(uuid(text)) and qty = 1")
