"""Seeded random tables, and the execution modes in which queries on them are tested."""

import numpy as np
import pandas as pd
import pytest

from jobdsl.compute import jit, threads
from jobdsl.lang import Interpreter
from jobdsl.query import evaluation
from jobdsl.query.execute import row_operators, spill
from jobdsl.storage.tables import table, transactions
from jobdsl.values import from_python, to_python
from jobdsl.values.context import Context


def make_random_frame(seed, row_count):
    """Return a data frame with few distinct values, so that there are ties. All prices of symbol `d` are null."""
    rng = np.random.default_rng(seed)

    def sample_column(values, dtype):
        return pd.Series(rng.choice(values, row_count), dtype=dtype).mask(rng.random(row_count) < 0.15)

    frame = pd.DataFrame(
        {
            "id": np.arange(row_count, dtype=np.int32),
            "sym": sample_column(list("cabde"), pd.CategoricalDtype(list("edcba"))),
            "tag": sample_column(["x", "y", "yy", "é", "Z"], "str"),
            "k": sample_column(range(-3, 4), "Int32"),
            "wide": sample_column([-(2**63) + 1, 2**63 - 1, 2**63 - 2, *rng.integers(-(2**50), 2**50, 6)], "Int64"),
            "px": sample_column(np.arange(-8, 12) / 4, float),
            "x": sample_column(rng.normal(size=40), float),
            "huge": sample_column([3.4e38, -3.4e38, 1e30, 2.0**60, 1e22], float).where(
                rng.random(row_count) < 0.1, 0.1
            ),
            "qty": sample_column(range(1, 9), "Int32"),
            "ts": np.sort(rng.integers(0, 40, row_count)),
        }
    )
    return frame.assign(px=frame.px.mask(frame.sym == "d"))


def list_cells(frame):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame.astype(object).to_numpy().tolist()]


class Tables:
    """The tables `t` and `u`, as data frames and as script variables."""

    def __init__(self, home, seed, row_count, is_stored):
        self.t, self.u = make_random_frame(seed, row_count), make_random_frame(seed + 100, row_count // 3)
        self.interpreter = Interpreter(Context(home=home, parallelism=2))
        self.interpreter.variables.update(t=from_python(self.t), u=from_python(self.u))
        if is_stored:
            self.interpreter.run("""
                db = database("dfs://d", RANGE, 0 15 30 45)
                t = db.createPartitionedTable(t, "t", "ts").append!(t)
                u = db.createDimensionTable(u, "u").append!(u)""")

    def assert_result(self, script, expected):
        """Assert that `script` returns the rows of the data frame `expected`, in the same order."""
        result = self.interpreter.run(script)
        with self.interpreter.activate():
            actual_rows, expected_rows = list_cells(to_python(result)), list_cells(expected)
        assert len(actual_rows) == len(expected_rows), script
        for row_index, (row, expected_row) in enumerate(zip(actual_rows, expected_rows, strict=True)):
            approximate_row = [
                pytest.approx(cell, rel=1e-9, abs=1e-9) if isinstance(cell, float) else cell for cell in expected_row
            ]
            assert row == approximate_row, f"row {row_index} of {script}"


# (mode, seed, row count, batch size)
CONFIGURATIONS = [
    ("memory", 1, 150, None),
    ("memory", 2, 4, None),
    ("memory", 3, 0, None),
    ("memory", 5, 12, 1),
    ("compiled", 4, 130, 50),
    ("stored", 1, 150, None),
    ("spilled", 6, 45, 20),
    *(
        pytest.param(configuration, marks=pytest.mark.slow)
        for configuration in [("memory", 7, 60, 2), ("memory", 8, 90, 7), ("stored", 9, 40, 1), ("spilled", 10, 20, 3)]
    ),
]


def patch_thresholds(monkeypatch, mode, batch_rows):
    """Lower the engine's size thresholds so that a small table exercises the code paths of `mode`."""
    if batch_rows:
        monkeypatch.setattr(row_operators, "BATCH_ROWS", batch_rows)
        monkeypatch.setattr(spill, "BATCH_ROWS", batch_rows)
    if mode == "compiled":
        monkeypatch.setattr(jit, "MIN_ROWS_TO_IMPORT", 0)
        monkeypatch.setattr(jit, "MIN_ROWS_TO_LOAD", 0)
        monkeypatch.setattr(threads, "MIN_ROWS_PER_THREAD", 20)
        monkeypatch.setattr(threads, "BLOCK_ROWS", 32)
        monkeypatch.setattr(evaluation, "_MIN_ROWS_FOR_BLOCKS", 32)
    if mode in ("stored", "spilled"):
        monkeypatch.setattr(table, "BATCH_ROWS", 40)
        monkeypatch.setattr(transactions, "FILE_ROWS", 40)
    if mode == "spilled":
        monkeypatch.setenv("JOBDSL_MEMORY_LIMIT", "8B")


@pytest.fixture
def make_tables(tmp_path, monkeypatch):
    def create_tables(mode, seed, row_count, batch_rows):
        patch_thresholds(monkeypatch, mode, batch_rows)
        return Tables(tmp_path / mode, seed, row_count, mode in ("stored", "spilled"))

    return create_tables


@pytest.fixture(params=CONFIGURATIONS, ids=lambda configuration: "-".join(map(str, configuration)))
def tables(request, make_tables):
    return make_tables(*request.param)
