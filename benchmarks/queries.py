"""Queries on a day of trades, against pandas and Polars: python benchmarks/queries.py [--others] [ROWS ...]

Each library holds the data in its own form, with symbols as categories. jobdsl is timed through `session.run`, up to
its result as a data frame. A cold query has a new text and tables just passed from pandas. A warm one is that query
again, when a key column remembers its grouping and a text column its codes. No results or file contents are kept.
A ratio above 1 means that jobdsl is faster. With --others, a wider range of queries is timed instead.
"""

import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from polars.testing import assert_frame_equal
from timing import milliseconds, print_table, race

import jobdsl

SYMBOLS = 500
OPEN = np.datetime64("2024-01-02T09:30", "ms")
SESSION_MILLISECONDS = 390 * 60_000


class Query(NamedTuple):
    """`keys` put the rows of the answers in one order, where the libraries may differ in that."""

    script: str
    pandas: Callable[[], pd.DataFrame]
    polars: Callable[[], pl.DataFrame]
    keys: tuple[str, ...] = ()


Tables = dict[str, pd.DataFrame]


def ticks(rows: int, seed: int, prices: list[str]) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    names = [f"S{number:03}" for number in range(min(SYMBOLS, rows // 20))]
    return pd.DataFrame(
        {
            "sym": pd.Categorical.from_codes(random.integers(len(names), size=rows), names),
            "ts": OPEN + np.sort(random.integers(SESSION_MILLISECONDS, size=rows)),
            **{name: random.uniform(10, 500, rows).round(2) for name in prices},
        }
    )


def day_of_trades(rows: int) -> pd.DataFrame:
    return ticks(rows, 1, ["px"]).assign(qty=np.random.default_rng(3).integers(1, 1000, rows, np.int32))


def everyday(session: jobdsl.Session, rows: int, folder: Path) -> tuple[Tables, dict[str, Query]]:
    trades, quotes = day_of_trades(rows), ticks(rows, 2, ["bid", "ask"])
    pl_trades, pl_quotes = pl.from_pandas(trades), pl.from_pandas(quotes)
    csv, parquet = folder / "trades.csv", folder / "trades.parquet"
    pl_trades.write_csv(csv, datetime_format="%Y-%m-%dT%H:%M:%S%.3f")
    trades.to_parquet(parquet)
    session["trades"], session["csv"] = trades, str(csv)
    session.run("""
        db = database("dfs://market", VALUE, 2024.01.01..2024.01.31)
        db.createPartitionedTable(trades, "trades", "ts").append!(trades);
        stored = loadTable(db, "trades")
        size(stored)
    """)
    px, qty, minute = pl.col("px"), pl.col("qty"), pl.col("ts").dt.truncate("1m")

    def by_symbol(frame: pd.DataFrame, *more: Any) -> Any:
        return frame.groupby(["sym", *more], observed=True, sort=False)

    def vwap(frame: pd.DataFrame) -> pd.DataFrame:
        sums = by_symbol(frame.assign(value=frame.px * frame.qty))[["value", "qty"]].sum()
        return (sums.value / sums.qty).reset_index(name="vwap")

    def polars_vwap(frame: pl.LazyFrame) -> pl.DataFrame:
        sums = frame.with_columns(value=px * qty).group_by("sym").agg(pl.sum("value"), qty.sum())
        return sums.select("sym", vwap=pl.col("value") / qty).collect()

    bar = {"open": "first", "high": "max", "low": "min", "close": "last"}
    return {"trades": trades, "quotes": quotes}, {
        "VWAP": Query(
            "select wavg(px, qty) as vwap from trades group by sym",
            lambda: vwap(trades),
            lambda: polars_vwap(pl_trades.lazy()),
            ("sym",),
        ),
        "OHLC bars": Query(
            """select first(px) as open, max(px) as high, min(px) as low, last(px) as close, sum(qty) as volume
               from trades group by sym, bar(ts, 1m) as ts""",
            lambda: (
                by_symbol(trades, trades.ts.dt.floor("min"))
                .agg(**{name: ("px", how) for name, how in bar.items()}, volume=("qty", "sum"))
                .reset_index()
            ),
            lambda: pl_trades.group_by("sym", minute).agg(
                **{name: getattr(px, how)() for name, how in bar.items()}, volume=qty.sum()
            ),
            ("sym", "ts"),
        ),
        "Moving average": Query(
            "select sym, ts, mavg(px, 20) as ma from trades context by sym",
            lambda: trades[["sym", "ts"]].assign(ma=by_symbol(trades).px.transform(lambda x: x.rolling(20).mean())),
            lambda: pl_trades.select("sym", "ts", ma=px.rolling_mean(20).over("sym")),
            ("sym",),
        ),
        "As-of join": Query(
            "select sym, ts, px, qty, bid, ask from aj(trades, quotes, `sym`ts)",
            lambda: pd.merge_asof(trades, quotes, on="ts", by="sym"),
            lambda: pl_trades.join_asof(pl_quotes, on="ts", by="sym", check_sortedness=False),
        ),
        "Pivot": Query(
            "select last(px) from trades pivot by bar(ts, 1m) as ts, sym",
            lambda: by_symbol(trades, trades.ts.dt.floor("min")).px.last().unstack("sym").reset_index(),
            lambda: pl_trades.group_by(minute, "sym").agg(px.last()).pivot("sym", index="ts", values="px"),
            ("ts",),
        ),
        "Filter and sort": Query(
            "select * from trades where qty > 500 order by px desc",
            lambda: trades[trades.qty > 500].sort_values("px", ascending=False, kind="stable"),
            lambda: pl_trades.lazy().filter(qty > 500).sort("px", descending=True, maintain_order=True).collect(),
        ),
        "CSV load": Query(
            "loadText(csv)",
            lambda: pd.read_csv(csv, engine="pyarrow"),
            lambda: pl.scan_csv(csv).with_columns(pl.col("ts").str.to_datetime(time_unit="ms", cache=False)).collect(),
        ),
        "Stored-table scan": Query(
            "select wavg(px, qty) as vwap from stored where qty > 500 group by sym",
            lambda: vwap(pd.read_parquet(parquet, columns=["sym", "px", "qty"])[lambda read: read.qty > 500]),
            lambda: polars_vwap(pl.scan_parquet(parquet).filter(qty > 500)),
            ("sym",),
        ),
    }


def others(session: jobdsl.Session, rows: int, folder: Path) -> tuple[Tables, dict[str, Query]]:
    random, count = np.random.default_rng(4), rows // 5
    t = day_of_trades(rows).assign(account=random.integers(count, size=rows), score=random.normal(size=rows))
    t = t.assign(name=t.sym.astype("str"), venue=t.qty % 50, ticket=random.permutation(rows) * 1_000_003)
    lots = pd.DataFrame({"name": t.name.unique()}).assign(lot=lambda names: names.index * 10)
    fees = pd.DataFrame({"ticket": t.ticket[:count], "fee": random.random(count)})
    p, pl_lots, pl_fees = (pl.from_pandas(frame).lazy() for frame in (t, lots, fees))
    px, qty = pl.col("px"), pl.col("qty")

    def totals(*keys: str) -> Query:
        return Query(
            f"select sum(qty) as qty, avg(px) as px from t group by {', '.join(keys)}",
            lambda: t.groupby(list(keys), sort=False).agg({"qty": "sum", "px": "mean"}).reset_index(),
            p.group_by(keys).agg(qty.sum(), px.mean()).collect,
            keys,
        )

    return {"t": t, "lots": lots, "fees": fees}, {
        "Group by a string": totals("name"),
        "Many groups": totals("account"),
        "Group by two keys": totals("sym", "venue"),
        "Distinct": Query(
            "select distinct sym, qty from t",
            lambda: t[["sym", "qty"]].drop_duplicates(),
            p.select("sym", "qty").unique(maintain_order=True).collect,
        ),
        "Top 10": Query(
            "select top 10 ts, score from t order by score desc",
            lambda: t[["ts", "score"]].nlargest(10, "score"),
            p.select("ts", "score").sort("score", descending=True).head(10).collect,
        ),
        "Top 3 of each group": Query(
            "select sym, score from t context by sym csort score desc limit 3",
            lambda: t.groupby("sym").score.nlargest(3).reset_index("sym"),
            p.group_by("sym").agg(pl.col("score").top_k(3)).explode("score").collect,
            ("score",),
        ),
        "Filter on a string": Query(
            'select ts, px from t where name = "S003"',
            lambda: t.loc[t.name == "S003", ["ts", "px"]],
            p.filter(pl.col("name") == "S003").select("ts", "px").collect,
        ),
        "Left join on a string": Query(
            "select px, lot from lj(t, lots, `name)",
            lambda: t[["name", "px"]].merge(lots, "left")[["px", "lot"]],
            p.join(pl_lots, "name", "left", maintain_order="left").select("px", "lot").collect,
        ),
        "Join on a sparse key": Query(
            "select px, fee from ej(t, fees, `ticket)",
            lambda: t[["ticket", "px"]].merge(fees)[["px", "fee"]],
            p.join(pl_fees, "ticket", maintain_order="left").select("px", "fee").collect,
        ),
        "Update by context": Query(
            "update t set change = px / prev(px) - 1 context by sym; select change from t",
            lambda: (t.px / t.groupby("sym", sort=False).px.shift() - 1).to_frame("change"),
            p.select(change=px / px.shift().over("sym") - 1).collect,
        ),
        "Sort by reals": Query(
            "select ts, score from t order by score",
            lambda: t[["ts", "score"]].sort_values("score"),
            p.select("ts", "score").sort("score").collect,
        ),
    }


def comparable(answer: Any, keys: tuple[str, ...]) -> pl.DataFrame:
    frame = answer if isinstance(answer, pl.DataFrame) else pl.from_pandas(answer.rename(columns=str))
    kinds = {"sym": pl.String, "ts": pl.Datetime("ms")}
    frame = frame.select(pl.col(name).cast(kinds.get(name, frame[name].dtype)) for name in sorted(frame.columns))
    return frame.sort(keys, maintain_order=True) if keys else frame


def timed(session: jobdsl.Session, tables: Tables, query: Query, repeats: int) -> list[float]:
    """The medians of jobdsl cold, jobdsl warm, pandas and Polars, whose answers must agree."""
    texts, again = itertools.tee(f"{query.script} // {number}" for number in itertools.count())

    def pass_tables() -> None:
        for name, frame in tables.items():
            session[name] = frame

    def run(source: Iterator[str]) -> Any:
        return session.run(next(source))

    rivals = {"cold": partial(run, texts), "warm": partial(run, again), "pandas": query.pandas, "Polars": query.polars}
    _, *timings = race({"set-up": pass_tables, **rivals}, repeats).values()
    expected, *rest = (comparable(timing.answer, query.keys) for timing in timings)
    for answer in rest:
        assert_frame_equal(answer, expected, check_dtypes=False, rel_tol=1e-9)
    return [timing.median for timing in timings]


def measure(suite: Callable[..., tuple[Tables, dict[str, Query]]], rows: int) -> None:
    def spelled(ratios: Iterable[float]) -> list[str]:
        return [f"{ratio:.2f}×" for ratio in ratios]

    table, ratios = [], []
    with tempfile.TemporaryDirectory() as folder, jobdsl.connect(Path(folder) / "home") as session:
        tables, queries = suite(session, rows, Path(folder))
        for name, query in queries.items():
            cold, warm, pandas, polars = medians = timed(session, tables, query, 5 if rows > 100_000 else 50)
            ratios.append([peer / ours for peer in (pandas, min(pandas, polars)) for ours in (cold, warm)])
            table.append([name, *map(milliseconds, medians), *spelled(ratios[-1])])
    means = spelled(map(statistics.geometric_mean, zip(*ratios, strict=True)))
    against = [f"Against {peer}, {state}" for peer in ("pandas", "the faster") for state in ("cold", "warm")]
    header = ["Query", "jobdsl, cold", "jobdsl, warm", "pandas", "Polars", *against]
    print_table(f"{rows:,} trades", header, [*table, ["Geometric mean", "", "", "", "", *means]])


if __name__ == "__main__":
    for size in [int(word) for word in sys.argv[1:] if word != "--others"] or [5_000_000, 100]:
        measure(others if "--others" in sys.argv else everyday, size)
