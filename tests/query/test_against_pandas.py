"""Queries compared with a pandas reference model of DolphinDB's null and ordering rules, one group at a time."""

import math

import numpy as np
import pandas as pd
import pytest

from jobdsl.values import to_python

KEYS = [["sym"], ["tag"], ["k"], ["wide"], ["px"], ["ts"], ["tag", "k"], ["wide", "x", "sym"]]


def fill_nulls_low(column):
    """Return `column` as floats, with -inf for null so that it compares as the smallest value."""
    return column.astype(float).fillna(-np.inf)


def split_groups(frame, keys):
    """Return the groups of `frame` sorted by `keys`, with nulls first."""
    frame = sort_frame(frame, *keys)
    group_codes = frame.groupby(keys, dropna=False, observed=True, sort=False).ngroup()
    return [frame[group_codes == group_code] for group_code in group_codes.unique()]


def concat_frames(frames):
    return pd.concat(frames) if frames else pd.DataFrame()


def sort_frame(frame, *terms):
    for term in reversed(terms):
        name, *modifiers = term.split()
        is_ascending = "desc" not in modifiers
        default_nulls = "first" if is_ascending else "last"
        nulls = modifiers[-1] if "nulls" in modifiers else default_nulls
        frame = frame.sort_values(
            name, ascending=is_ascending, na_position=nulls, kind="stable", key=lambda column: column.astype(object)
        )
    return frame


def find_first_valid(column):
    return next(iter(column.dropna()), None)


def compute_weighted_average(group):
    combined = group[["px", "qty"]].dropna()
    return (combined.px * combined.qty).sum() / combined.qty.sum() if len(combined) else None


AGGREGATES = {
    "count(*)": len,
    "count(px)": lambda g: g.px.count(),
    "sum(qty)": lambda g: g.qty.sum(min_count=1),
    "sum(px * qty)": lambda g: (g.px * g.qty).sum(min_count=1),
    "sum(k / 2)": lambda g: (g.k // 2).sum(min_count=1),
    "avg(px)": lambda g: g.px.mean(),
    "max(px) - min(k)": lambda g: g.px.max() - g.k.min(),
    "max(tag)": lambda g: g.tag.dropna().max(),
    "first(px)": lambda g: g.px.iloc[0],
    "last(tag)": lambda g: g.tag.iloc[-1],
    "firstNot(x)": lambda g: find_first_valid(g.x),
    "lastNot(qty)": lambda g: find_first_valid(g.qty[::-1]),
    "std(x)": lambda g: g.x.std(),
    "med(px)": lambda g: g.px.dropna().median(),
    "nunique(k)": lambda g: g.k.nunique(dropna=False),
    "wavg(px, qty)": compute_weighted_average,
    "sum(huge)": lambda g: math.fsum(g.huge.dropna()) if g.huge.count() else None,
    "min(wide)": lambda g: g.wide.min(),
}

CONDITIONS = {
    "px < 0.5": lambda t: t[fill_nulls_low(t.px) < 0.5],
    "k >= -1 and qty != 3": lambda t: t[(fill_nulls_low(t.k) >= -1) & (fill_nulls_low(t.qty) != 3)],
    "k = NULL or tag = `yy": lambda t: t[t.k.isna() | (t.tag == "yy")],
    'tag < "y", sym != `a': lambda t: t[(t.tag.fillna("") < "y") & (t.sym != "a")],
    "sym in `a`d, ts between 10:30": lambda t: t[t.sym.isin(["a", "d"]) & t.ts.between(10, 30)],
    'tag in ["x", ""], tag not like "y%"': lambda t: t[t.tag.isna() | (t.tag == "x")],
    "qty > 4, x > avg(x)": lambda t: (rows := t[fill_nulls_low(t.qty) > 4])[rows.x > rows.x.mean()],
    "k % 3 = 2, ts > 14": lambda t: t[(fill_nulls_low(t.k % 3) == 2) & (t.ts > 14)],
    "qty > 2, px <= 1, k != 0": lambda t: t[
        (fill_nulls_low(t.qty) > 2) & (fill_nulls_low(t.px) <= 1) & (fill_nulls_low(t.k) != 0)
    ],
    "ts > 3, qty = max(qty), x <= avg(x)": lambda t: (
        top := (u := t[t.ts > 3])[fill_nulls_low(u.qty) == fill_nulls_low(u.qty).max()]
    )[fill_nulls_low(top.x) <= (top.x.mean() if top.x.count() else -np.inf)],
    "ts > 99": lambda t: t[:0],
}


def test_where(tables):
    for condition, reference in CONDITIONS.items():
        tables.assert_result(f"select * from t where {condition}", reference(tables.t))


@pytest.mark.parametrize("keys", KEYS[:3] + KEYS[5:7], ids=",".join)
def test_every_aggregate_by_group(tables, keys):
    rows = [
        [*g[keys].iloc[0], *(reference(g) for reference in AGGREGATES.values())] for g in split_groups(tables.t, keys)
    ]
    expected = pd.DataFrame(rows, columns=[*keys, *AGGREGATES], dtype=object)
    for excluded in ([], ["nunique(k)"], ["nunique(k)", "med(px)"]):  # each exclusion changes the plan
        items = [item for item in AGGREGATES if item not in excluded]
        tables.assert_result(
            f"select {', '.join(items)} from t group by {', '.join(keys)}", expected.drop(columns=excluded)
        )


def test_aggregates_of_all_rows_and_of_none(tables):
    query, t = f"select {', '.join(AGGREGATES)} from t", tables.t
    if len(t):
        tables.assert_result(query, pd.DataFrame([[reference(t) for reference in AGGREGATES.values()]], dtype=object))
        merged = [item for item in AGGREGATES if item not in ("nunique(k)", "med(px)")]
        expected = pd.DataFrame([[AGGREGATES[item](t) for item in merged]], dtype=object)
        tables.assert_result(f"select {', '.join(merged)} from t", expected)
    tables.assert_result(f"{query} where id < 0", pd.DataFrame([[0, 0, *[None] * 12, 0, None, None, None]]))
    tables.assert_result(f"{query} where id < 0 group by sym", pd.DataFrame())


def test_having_with_a_user_defined_function(tables):
    selected = [g for g in split_groups(tables.t[tables.t.ts > 5], ["k"]) if len(g) > 15]
    query = "select {} as width from t where ts > 5 group by k having count(*) > 15 order by width desc, k"
    expected = pd.DataFrame([[g.k.iloc[0], g.x.max() - g.x.min()] for g in selected], columns=["k", "width"])
    for item in ("max(x) - min(x)", "spanOf(x)"):
        tables.assert_result(
            "defg spanOf(v): max(v) - min(v)\n" + query.format(item), sort_frame(expected, "width desc", "k")
        )


def test_distinct(tables):
    for keys in KEYS:
        tables.assert_result(f"select distinct {', '.join(keys)} from t", tables.t[keys].drop_duplicates())


def test_order_by(tables):
    orders = ["px", "px desc", "x desc", "wide", "tag", "sym desc", "ts", "ts desc", "k asc nulls last", "sym, ts"]
    for order in [*orders, "tag desc, x", "k, wide desc, px", "x desc nulls first, sym", "ts, x desc"]:
        expected = sort_frame(tables.t, *order.split(", "))
        tables.assert_result(f"select * from t order by {order}", expected)
        tables.assert_result(f"select id from t order by {order} limit 1, 3", expected[["id"]][1:4])
    expected = sort_frame(tables.t[fill_nulls_low(tables.t.qty) > 2], "px desc")
    tables.assert_result("select * from t where qty > 2 order by px desc", expected)


def compute_window_columns(g):
    windows = g.px.rolling(3, min_periods=1).mean().where(np.arange(len(g)) >= 2)
    ranks = g.x.rank(method="min") - 1
    return g[["id"]].assign(a=g.px.shift(), b=g.qty.cumsum().ffill(), c=windows, d=g.x - g.x.mean(), e=ranks)


@pytest.mark.parametrize("keys", [["sym"], ["wide"], ["ts"], ["tag", "k"]], ids=",".join)
def test_context_by(tables, keys):
    parts, by = split_groups(tables.t, keys), ", ".join(keys)
    items = "id, prev(px), cumsum(qty), mavg(px, 3), x - avg(x), rank(x)"
    expected = concat_frames([compute_window_columns(g) for g in parts])
    tables.assert_result(f"select {items} from t context by {by}", expected)
    tables.assert_result(f"select [HINT_KEEPORDER] {items} from t context by {by}", expected.sort_index())
    by_x = [sort_frame(g, "x desc") for g in parts]
    tables.assert_result(
        f"select {items} from t context by {by} csort x desc", concat_frames([compute_window_columns(g) for g in by_x])
    )
    tables.assert_result(f"select * from t context by {by} csort x desc limit 2", concat_frames([g[:2] for g in by_x]))
    tables.assert_result(
        f"select * from t context by {by} csort x desc limit -2", concat_frames([g[-2:] for g in by_x])
    )
    tables.assert_result(f"select * from t context by {by} limit -1", concat_frames([g[-1:] for g in parts]))
    tables.assert_result(f"select * from t context by {by} limit 1", concat_frames([g[:1] for g in parts]))
    tables.assert_result(
        f"select * from t context by {by} having count(*) > 4", concat_frames([g for g in parts if len(g) > 4])
    )
    cheapest = [
        g[fill_nulls_low(g.px) == fill_nulls_low(g.px).where(g.px.notna() | g.px.isna().all()).min()] for g in parts
    ]
    tables.assert_result(f"select * from t context by {by} having px = min(px)", concat_frames(cheapest))


def test_cgroup_by(tables):
    t = tables.t
    rows = [[ts, t.qty[t.ts <= ts].sum(min_count=1), t.px[t.ts <= ts].dropna().median()] for ts in t.ts.unique()]
    tables.assert_result("select sum(qty), med(px) from t cgroup by ts order by ts", pd.DataFrame(rows))


def test_pivot_by(tables):
    t = tables.t.dropna(subset=["k", "tag"])
    for item, aggregate in {"px": lambda px: px.iloc[-1], "sum(px)": lambda px: px.sum(min_count=1)}.items():
        expected = t.groupby(["k", "tag"]).px.agg(aggregate).unstack().sort_index(axis=1).reset_index()
        tables.assert_result(f"select {item} from t where isValid(k), isValid(tag) pivot by k, tag", expected)


@pytest.mark.parametrize("keys", KEYS[:5] + KEYS[6:7] + [["id"]], ids=",".join)
def test_equi_joins(tables, keys):
    t, u = tables.t, tables.u
    t, u = (frame[keys].astype(object).fillna(null).assign(row=frame.id) for frame, null in [(t, "?"), (u, "!")])
    left = t.merge(u, "left", keys).sort_values(["row_x", "row_y"])[["row_x", "row_y"]]
    unmatched = pd.DataFrame({"row_y": u.row[~u.row.isin(left.row_y)]})
    models = {"lj": left, "ej": left.dropna(), "lsj": left.drop_duplicates("row_x"), "fj": pd.concat([left, unmatched])}
    for join, expected in models.items():
        tables.assert_result(f"select t.id, u.id from {join}(t, u, `{'`'.join(keys)})", expected)
    on = " and ".join(f"t.{key} = u.{key}" for key in keys)
    tables.assert_result(f"select t.id, u.id from t left join u on {on}", left)
    tables.assert_result(f"select t.id, u.id from t, u where {on}", left.dropna())
    right = pd.concat([left.dropna(), unmatched]).sort_values("row_y", kind="stable")
    tables.assert_result(f"select t.id, u.id from t right join u on {on}", right)
    selected = left[(left.row_x > 20) & (fill_nulls_low(left.row_y) < 30)]
    tables.assert_result(f"select t.id, u.id from t left join u on {on} where t.id > 20, u.id < 30", selected)


def test_joins_on_time(tables):
    t, u = (frame.assign(tag=frame.tag.fillna(null)) for frame, null in ((tables.t, "?"), (tables.u, "!")))
    expected = pd.merge_asof(t, u, on="ts", by="tag")[["id_x", "id_y"]]
    tables.assert_result("select id, u.id from aj(t, u, `tag`ts)", expected)
    tables.assert_result("select id, u.id from aj(t, u, `ts)", pd.merge_asof(t, u, on="ts")[["id_x", "id_y"]])
    by_x = sort_frame(t.assign(later=expected.id_y), "x")[["id", "later"]]
    tables.assert_result("v = select * from t order by x; select id, u.id from aj(v, u, `tag`ts)", by_x)


def test_window_join(tables):
    t, u = tables.t, tables.u
    keys = list(zip(t.tag.fillna(""), t.ts, strict=True))[::5]
    windows = [u[(u.tag.fillna("!") == tag) & u.ts.between(ts - 6, ts + 1)] for tag, ts in keys]
    sums = ["count(px)", "sum(px * qty)", "avg(px)", "max(px) - min(k)", "first(px)", "last(tag)", "wavg(px, qty)"]
    empty = {"count(px)": 0}
    for items in (sums, ["std(x)", "sum(qty)"]):
        rows = [[AGGREGATES[item](window) if len(window) else empty.get(item) for item in items] for window in windows]
        aggs = ", ".join(f"{item} as r{index}" for index, item in enumerate(items))
        names = ", ".join(f"r{index}" for index in range(len(items)))
        tables.assert_result(
            f"select {names} from wj(t, u, -6:1, <[{aggs}]>, `tag`ts) where id % 5 = 0", pd.DataFrame(rows)
        )


def test_nested_queries(tables):
    t = tables.t
    rows = [[g.k.iloc[0], (2 * g.px).sum(min_count=1)] for g in split_groups(t[t.ts > 9], ["k"])]
    inner = "select *, px * 2 as twice from t"
    tables.assert_result(f"select sum(twice) from ({inner}) where ts > 9 group by k", pd.DataFrame(rows))
    firsts = concat_frames([g[:1] for g in split_groups(t, ["sym"])])
    expected = pd.DataFrame({"id": sorted(firsts.id) if len(t) else []})
    tables.assert_result("select id from (select * from t context by sym limit 1) order by id", expected)
    count = len(t[["k", "tag"]].drop_duplicates())
    tables.assert_result("select count(*) from (select distinct k, tag from t)", pd.DataFrame([[count]]))
    combined = pd.concat([t[["k", "tag"]], tables.u[["k", "tag"]]])
    tables.assert_result("select * from (select k, tag from t union all select k, tag from u)", combined)
    tables.assert_result("select * from (select k, tag from t union select k, tag from u)", combined.drop_duplicates())
    chain = "with a as (select * from t where ts > 9), b as (select a.id, k from a) select id from b where k = 1"
    tables.assert_result(chain, t[(t.ts > 9) & (fill_nulls_low(t.k) == 1)][["id"]])


def test_exists(tables):
    t, u = tables.t, tables.u
    pairs = [list(zip(fill_nulls_low(frame.k), frame.tag.fillna(""), strict=True)) for frame in (t, u[u.ts > 9])]
    has_match = np.array([pair in pairs[1] for pair in pairs[0]], bool)
    for test in ("u.k = t.k", "u.k - 0 = t.k"):  # The second runs once for each key.
        query = f"exists(select 1 from u where ts > 9 and {test} and t.tag = u.tag)"
        tables.assert_result(f"select id from t where {query}", t[has_match][["id"]])
        tables.assert_result(f"select id from t where not {query}", t[~has_match][["id"]])


def test_distinct_values_in_groups(tables):
    t, parts = tables.t, split_groups(tables.t, ["tag"])
    tables.assert_result("select nunique(px) from t", pd.DataFrame([[t.px.nunique(dropna=False)]]))
    rows = [[g.tag.iloc[0], g.qty.nunique()] for g in parts]
    tables.assert_result("select count(distinct qty) from t group by tag", pd.DataFrame(rows))
    rows = [[g.tag.iloc[0], g.qty.mode().min(), g.px.mode().min()] for g in parts]
    tables.assert_result("select mode(qty), mode(px) from t group by tag", pd.DataFrame(rows))


def test_an_expression_of_several_symbols(make_tables):
    tables = make_tables("compiled", 1, 300, None)
    t = tables.t.assign(both=tables.t.sym.astype(object).fillna("") + "_" + tables.t.tag.fillna(""))
    query = "v = select sym, symbol(tag) as tag from t; select count(*) from v group by sym + '_' + tag"
    tables.assert_result(query.replace("'", '"'), t.groupby("both").size().reset_index())


def test_over(tables):
    def compute_analytics(g):
        g = sort_frame(g, "qty desc")
        keys, indices = -fill_nulls_low(g.qty), np.arange(len(g))
        return g[["id"]].assign(
            a=indices + 1,
            b=keys.rank(method="min"),
            c=keys.rank(method="dense"),
            d=keys.rank(method="max", pct=True),
            e=g.px.shift(2),
            f=[g.px[keys <= key].sum(min_count=1) for key in keys],
            g=[g.x[max(index - 1, 0) : index + 3].max() for index in indices],
            h=[keys.between(key - 2, key + 1).sum() for key in keys],
            i=g.x.mean(),
        )

    over = "over (partition by tag order by qty desc{})".format
    items = [
        *(f"{call}() {over('')}" for call in ("row_number", "rank", "dense_rank", "cume_dist")),
        *(f"{call} {over('')}" for call in ("lag(px, 2)", "sum(px)")),
        f"max(x) {over(' rows between 1 preceding and 2 following')}",
        f"count(*) {over(' range between 2 preceding and 1 following')}",
        "avg(x) over (partition by tag)",
    ]
    expected = concat_frames([compute_analytics(g) for g in split_groups(tables.t, ["tag"])]).sort_index()
    tables.assert_result(f"select id, {', '.join(items)} from t", expected)


def test_intervals(tables):
    rows = []
    for g in split_groups(tables.t, ["tag"]):
        for start in range(g.ts.min() // 7 * 7, g.ts.max() + 1, 7):
            rows.append([g.tag.iloc[0], start, g.px[g.ts.between(start, start + 6)].max()])
    tables.assert_result('select max(px) from t group by tag, interval(ts, 7, "null")', pd.DataFrame(rows))


@pytest.mark.parametrize("options", ['"prev"', '0, closed="right", label="right"', '"none"'])
def test_intervals_that_are_bars(tables, options):
    """A duration that divides a day is planned as an aggregate by bars, and a number is not."""
    query = """select count(*), max(px) - min(k) as gap, last(tag) from t where ts > 2
        group by sym, interval(datetime(ts), {}, {}) as bar having count(*) != 2""".format
    expected = tables.interpreter.run(query(6, options))
    with tables.interpreter.activate():
        expected = to_python(expected)
    tables.assert_result(query("6s", options), expected)


def test_update_and_delete(tables):
    t = tables.t.copy()
    selected = t[fill_nulls_low(t.k) < 2]
    t.loc[selected.index, "x"] = selected.groupby(["ts", "tag"], dropna=False).px.shift()
    tables.assert_result("update t set x = prev(px) where k < 2 context by ts, tag; select * from t", t)
    t.loc[t.sym == "a", ["qty", "tag"]] = [0, "new"]
    tables.assert_result("update t set qty = 0, tag = `new where sym = `a; select * from t", t)
    tables.assert_result("delete from t where px < 0; select * from t", t[fill_nulls_low(t.px) >= 0])
