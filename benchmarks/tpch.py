"""TPC-H against DuckDB: python benchmarks/tpch.py [SCALE_FACTOR [QUERY_NUMBER ...]]

Both engines run the 22 queries of tpch_queries.sql on tables in memory, with decimals as DOUBLE and low-cardinality
text as SYMBOL or ENUM. The answers must agree, in the same order. Times include making a data frame of the result, and
exclude each engine's first call. A ratio above 1 means that jobdsl is faster.

The queries use the specification's validation parameters and its order of tables and conditions. Date arithmetic is
precomputed, and a subquery qualifies outer columns. Q20 tests `a - b > 0`, because `a > NULL` is true in a script.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

REPEATS = 3
CATEGORICAL_COLUMNS = {
    "c_mktsegment", "l_linestatus", "l_returnflag", "l_shipinstruct", "l_shipmode", "n_name", "o_orderpriority",
    "o_orderstatus", "p_brand", "p_container", "p_mfgr", "p_type", "r_name",
}  # fmt: skip


def load_table(path: Path, session: jobdsl.Session, connection: duckdb.DuckDBPyConnection) -> None:
    """Load the Parquet file `path` into `session` and `connection`, as a table named after the file."""
    source = connection.read_parquet(str(path))
    casts = []
    for name, column_type in zip(source.columns, map(str, source.types), strict=True):
        if name in CATEGORICAL_COLUMNS:
            connection.execute(f"create type {name}_enum as enum (select distinct {name} from source order by 1)")
            column_type = f"{name}_enum"
        elif column_type.startswith("DECIMAL"):
            column_type = "DOUBLE"
        casts.append(f"{name}::{column_type} as {name}")
    source.select(", ".join(casts)).to_table(path.stem)
    session[path.stem] = connection.table(path.stem).to_arrow_table()


def translate_literals(sql: str) -> str:
    """Return `sql` with the script language's date and string literals."""
    return re.sub(r"date '(\d+)-(\d+)-(\d+)'", r"\1.\2.\3", sql).replace("'", '"')


def record_cpu_time(function: Callable[[], pd.DataFrame], cpu_seconds: list[float]) -> pd.DataFrame:
    """Call `function` and append the CPU time of all threads to `cpu_seconds`."""
    start = time.process_time()
    result = function()
    cpu_seconds.append(time.process_time() - start)
    return result


def measure_query(sql: str, session: jobdsl.Session, connection: duckdb.DuckDBPyConnection) -> list[float]:
    """Check that both engines agree on `sql`. Return the wall times of jobdsl and DuckDB, then their CPU times."""
    engines = {"jobdsl": partial(session.run, translate_literals(sql)), "DuckDB": lambda: connection.sql(sql).df()}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in engines}
    timings = measure_interleaved(
        {name: partial(record_cpu_time, function, cpu_seconds[name]) for name, function in engines.items()}, REPEATS
    )
    actual, expected = (timing.result for timing in timings.values())
    expected = expected.astype(dict.fromkeys(expected.select_dtypes("category"), "str"))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-9, obj=sql)
    cpu_medians = [statistics.median(seconds[1:]) for seconds in cpu_seconds.values()]
    return [*(timing.median for timing in timings.values()), *cpu_medians]


def main(scale_factor: str = "1", *query_numbers: str) -> None:
    queries = Path(__file__).with_name("tpch_queries.sql").read_text().split(";")[:-1]
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as connection:
        subprocess.run(["tpchgen-cli", "parquet", "-s", scale_factor, "--output-dir", directory], check=True)
        with jobdsl.connect(Path(directory, "home")) as session:
            for path in Path(directory).glob("*.parquet"):
                load_table(path, session, connection)
            times = {
                f"Q{number}": measure_query(queries[number - 1].strip(), session, connection)
                for number in map(int, query_numbers or range(1, len(queries) + 1))
            }
    times["Geometric mean"] = list(map(statistics.geometric_mean, zip(*times.values(), strict=True)))
    rows = [
        [
            name,
            *map(format_milliseconds, seconds[:2]),
            f"{seconds[1] / seconds[0]:.2f}",
            f"{seconds[3] / seconds[2]:.2f}",
        ]
        for name, seconds in times.items()
    ]
    print_table(f"TPC-H, scale factor {scale_factor}", ["Query", "jobdsl", "DuckDB", "Ratio", "CPU time ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
