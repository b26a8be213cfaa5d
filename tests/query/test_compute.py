"""Kernels compared with NumPy and exact arithmetic. Compiled, threaded and interpreted runs must agree bitwise."""

import math
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jobdsl
from jobdsl.compute import jit, partitioning, ranks, take, threads
from jobdsl.compute.ranks import count_smaller_preceding, find_smallest_rows, rank_last_values
from jobdsl.compute.scans import scan_linear_recurrence
from jobdsl.compute.searching import find_first_after
from jobdsl.compute.segments import Segments
from jobdsl.compute.sorting import find_top_candidates
from jobdsl.compute.take import find_true_rows, scatter_items, take_or_fill
from jobdsl.compute.window_frames import Buckets, RunningFrames, SingleFrame
from jobdsl.compute.windows import Ranges
from jobdsl.values import DOUBLE, INT, LONG, Vector, argsort_rows, factorize, group_rows
from jobdsl.values.context import Context

ROWS = 3000


@pytest.fixture
def random():
    return np.random.default_rng(7)


@pytest.fixture
def run_in_both_modes(monkeypatch):
    """Return a function that asserts equal results when interpreted on one thread and compiled on three."""

    def run(function):
        results = []
        for rows, parallelism in ((math.inf, 1), (0, 3)):
            monkeypatch.setattr(jit, "MIN_ROWS_TO_LOAD", rows)
            monkeypatch.setattr(jit, "MIN_ROWS_TO_IMPORT", rows)
            monkeypatch.setattr(threads, "MIN_ROWS_PER_THREAD", 100)
            monkeypatch.setattr(threads, "BLOCK_ROWS", 700)
            with Context(parallelism=parallelism).activate():
                results.append(np.array(function()))
        assert_array_equal(*results)
        return results[0]

    return run


def make_floats(random, rows=ROWS):
    """Return `rows` floats of many magnitudes, with ties and nulls."""
    values = random.normal(size=rows // 3) * 10.0 ** random.integers(-3, 6, rows // 3)
    return np.where(random.random(rows) < 0.1, np.nan, random.choice(values, rows))


STATISTICS = {
    "total": (lambda f, x: f.compute_sum(x), lambda x: math.fsum(x)),
    "mean": (lambda f, x: f.mean(x), lambda x: math.fsum(x) / len(x)),
    "minimum": (lambda f, x: f.minimum(x), min),
    "variance": (lambda f, x: f.variance(x, 0), np.var),
    "covariance": (lambda f, x: f.compute_moments(x, -x).xy, lambda x: -len(x) * np.var(x)),
    "fourths": (lambda f, x: f.compute_power_sums(x).fourths, lambda x: ((x - x.mean()) ** 4).sum()),
    "weighted": (lambda f, x: f.weighted_mean(x, np.abs(x)), lambda x: np.average(x, weights=np.abs(x))),
    "quantile": (lambda f, x: f.quantile(x, 30), lambda x: np.percentile(x, 30)),
}
EXACT = ("total", "mean", "minimum")


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_of_groups_and_of_windows(run_in_both_modes, random, name):
    statistic, reference = STATISTICS[name]
    x, codes = make_floats(random), random.integers(0, 9, ROWS) ** 2 // 8
    starts = Segments(np.array([0, 700, 701, 1900, ROWS])).get_window_starts(12)
    cases = [
        (lambda: SingleFrame(ROWS), [x]),
        (lambda: Buckets(codes, 9), [x[codes == code] for code in range(9)]),
        (lambda: Ranges(starts), [x[start : row + 1] for row, start in enumerate(starts)]),
    ]
    for frames, parts in cases:
        actual = run_in_both_modes(lambda frames=frames: statistic(frames(), x))
        for result, part in list(zip(actual, parts, strict=True))[:: len(parts) // 100 + 1]:
            if len(valid := part[~np.isnan(part)]):
                assert_allclose(result, reference(valid), rtol=0 if name in EXACT else 1e-9)
            else:
                assert np.isnan(result) or name in ("covariance", "fourths")


@pytest.mark.parametrize("name", [name for name in STATISTICS if name != "quantile"])
def test_batches_change_no_bit(random, name):
    statistic, _ = STATISTICS[name]
    x, codes, carried = make_floats(random, 600), np.minimum(random.integers(0, 5, 600), np.arange(600) // 50), []
    with Context().activate():
        for start in range(0, 600, 7):
            batch = slice(start, start + 7)
            result = statistic(RunningFrames(Buckets(codes[batch], codes[: batch.stop].max() + 1), carried), x[batch])
        assert_array_equal(result, statistic(Buckets(codes, 5), x))


def test_integers_stay_exact(run_in_both_modes, random):
    x, codes = 2**62 // ROWS + random.integers(0, 99, ROWS), random.integers(0, 3, ROWS)
    x[::7] = LONG.null
    parts = [[int(value) for value in x[codes == code] if value != LONG.null] for code in range(3)]
    assert run_in_both_modes(lambda: Buckets(codes, 3).compute_sum(x)).tolist() == list(map(sum, parts))
    assert run_in_both_modes(lambda: Buckets(codes, 3).minimum(x)).tolist() == list(map(min, parts))


@pytest.mark.parametrize("short_window", [0, 128])
def test_windows_in_any_order(run_in_both_modes, random, monkeypatch, short_window):
    monkeypatch.setattr(ranks, "SHORT_WINDOW", short_window)
    x, starts = make_floats(random, 300), random.integers(0, 280, 300)
    stops = starts + random.integers(-2, 20, 300)
    series = [pd.Series(x[start : max(stop, start)]) for start, stop in zip(starts, stops, strict=True)]
    assert_allclose(
        run_in_both_modes(lambda: Ranges(starts, stops).compute_sum(x)), [s.sum(min_count=1) for s in series]
    )
    assert_array_equal(run_in_both_modes(lambda: Ranges(starts, stops).maximum(x)), [s.max() for s in series])
    assert_allclose(
        run_in_both_modes(lambda: Ranges(starts, stops).quantile(x, 50)), [s.dropna().median() for s in series]
    )


@pytest.mark.parametrize("max_hashed", [10, 2**16])
@pytest.mark.parametrize("step", [1, 1_000_003, -(2**50)])
def test_keys_are_found_and_grouped(run_in_both_modes, random, monkeypatch, step, max_hashed):
    monkeypatch.setattr(factorize, "MAX_HASHED_KEYS", max_hashed)
    keys, needles = (random.integers(-ROWS, ROWS, ROWS) * step for _ in range(2))
    needles[5] = LONG.null
    for haystack in (keys, np.append(keys, LONG.null)):
        first = pd.Series(np.arange(len(haystack)), haystack).groupby(level=0).first()
        actual = run_in_both_modes(
            lambda haystack=haystack: factorize.find_items(Vector(LONG, haystack), Vector(LONG, needles))
        )
        assert_array_equal(actual, first.reindex(needles, fill_value=-1))
    assert_array_equal(run_in_both_modes(lambda: group_rows([Vector(LONG, needles)]).codes), pd.factorize(needles)[0])
    pairs = [Vector(LONG, keys // step % 5 * step), Vector(LONG, needles)]
    ranks = np.unique(np.column_stack([key.data for key in pairs]), axis=0, return_inverse=True)[1]
    assert_array_equal(run_in_both_modes(lambda: factorize.group_rows_sorted(pairs).codes), ranks.ravel())


@pytest.mark.parametrize("ascending", [True, False])
def test_extreme_values_sort(run_in_both_modes, random, ascending):
    x = random.choice([-1e308, -1.0, 0.0, -0.0, 0.25, 1e308], ROWS) * (1 + random.integers(0, 50, ROWS) * 2.0**-52)
    wide = random.choice([LONG.null + 1, -1, 0, 2**63 - 99], ROWS) + random.integers(0, 99, ROWS)
    codes, sign = random.integers(0, 9, ROWS), 1 if ascending else -1
    for key in (Vector(DOUBLE, x), Vector(LONG, wide)):
        alone = run_in_both_modes(lambda key=key: argsort_rows([key], ascending))
        assert_array_equal(alone, np.argsort(sign * key.data, kind="stable"))
        within = run_in_both_modes(lambda key=key: argsort_rows([Vector(INT, codes), key], [True, ascending]))
        assert_array_equal(within, np.lexsort((sign * key.data, codes)))


def test_searches_and_scans(run_in_both_modes, random):
    segments = Segments(np.array([0, 0, 1000, 1001, ROWS]))
    times = np.concatenate([np.sort(random.integers(0, 500, size)) for size in segments.lengths])
    codes, targets = random.integers(0, 4, ROWS), np.sort(random.integers(-5, 505, ROWS)) + random.integers(-9, 9, ROWS)
    bounds = zip(segments.starts[codes], segments.ends[codes], targets, strict=True)
    expected = [start + times[start:end].searchsorted(time, "right") for start, end, time in bounds]
    assert_array_equal(run_in_both_modes(lambda: find_first_after(times, segments.offsets, codes, targets)), expected)
    halves = run_in_both_modes(lambda: scan_linear_recurrence(segments, 0.5, np.ones(ROWS)))
    assert halves[[0, 1, 999, 1000, 1001, 1003]].tolist() == [1, 1.5, 2, 1, 1, 1.75]
    counts = run_in_both_modes(
        lambda: count_smaller_preceding(np.array([1, 3, 2, 4, 5, 6]), np.int32([0, 0, 0, 0, 4, 4]))
    )
    assert counts.tolist() == [0, 1, 0, 3, 0, 1]


@pytest.mark.parametrize("ties", ["oldest", "latest", "all"])
def test_the_top_rows_of_windows(run_in_both_modes, random, ties):
    keys, starts = random.integers(0, 6, 200), Segments(np.array([0, 90, 200])).get_window_starts(9)
    keys[::11] = LONG.null
    expected = []
    for row, start in enumerate(starts):
        rows = [index for index in range(start, row + 1) if keys[index] != LONG.null]
        rows = sorted(rows[::-1] if ties == "latest" else rows, key=keys.__getitem__)
        expected += [
            index for rank, index in enumerate(rows) if rank < 3 or (ties == "all" and keys[index] == keys[rows[2]])
        ]
    assert run_in_both_modes(lambda: next(find_smallest_rows(keys, starts, 3, ties))[0]).tolist() == expected


@pytest.mark.parametrize("short_window", [0, 128])
def test_the_last_value_of_each_window_is_ranked(run_in_both_modes, random, monkeypatch, short_window):
    monkeypatch.setattr(ranks, "SHORT_WINDOW", short_window)
    keys, starts = 2**60 + random.integers(0, 6, 200), Segments(np.array([0, 90, 200])).get_window_starts(9)
    keys[::11] = LONG.null
    actual = run_in_both_modes(lambda: rank_last_values(keys, starts, np.arange(1, 201, dtype=np.int32))).T
    for row in np.flatnonzero(keys > 0):
        earlier = [key for key in keys[starts[row] : row] if key > 0]
        assert actual[row].tolist() == [sum(key < keys[row] for key in earlier), earlier.count(keys[row])]


def test_scattered_rows_are_permuted_in_two_passes(random):
    size = 2 * partitioning.MAX_LOCAL_ROWS + 77
    x, indices, codes = random.integers(0, 99, size) / 4, random.permutation(size), random.integers(0, size, size)
    assert partitioning.is_scattered(indices, 512) and not partitioning.is_scattered(np.sort(indices), 512)
    distinct, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    with Context(parallelism=2).activate():
        groups = Buckets(codes, size)
        assert_array_equal(groups.order, np.argsort(codes, kind="stable"))
        assert_array_equal(groups.unpermute(groups.permute(x)), x)
        assert_array_equal(groups.first[distinct], first)
        assert_array_equal(groups.compute_sum(x)[distinct], np.bincount(inverse, x))
        wide = 2 * indices - size // 2  # some are out of range
        assert_array_equal(take_or_fill(x, wide, -1), np.pad(x, size, constant_values=-1)[wide + size])
        assert_array_equal(scatter_items(x, indices)[indices], x)
        sparse = Vector(LONG, codes * 1_000_003)
        assert_array_equal(factorize.find_items(sparse, sparse), first[inverse])
        assert_array_equal(factorize.group_rows_sorted([sparse]).compute_sum(x), np.bincount(inverse, x))


@pytest.mark.parametrize("percent", [0, 0.01, 50, 99.99, 100])
def test_a_percentile_of_many_values_is_found_from_a_sample(random, percent):
    size = 300_000
    misleading = np.where(np.arange(size) % 18, random.normal(size=size), 1e9)  # in each row that is sampled
    for x in (make_floats(random, size), random.integers(0, 3, size) * 1.0, misleading):
        with Context().activate():
            assert_allclose(SingleFrame(size).quantile(x, percent), [np.nanpercentile(x, percent)], rtol=1e-12)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 1])
def test_true_rows_are_listed(run_in_both_modes, random, monkeypatch, fraction):
    monkeypatch.setattr(take, "BLOCK_ROWS", 700)
    flags = random.random(ROWS) < fraction
    assert_array_equal(run_in_both_modes(lambda: find_true_rows(flags)), np.flatnonzero(flags))


def test_the_ends_of_groups_are_found_across_threads(run_in_both_modes, random):
    codes = np.sort(random.integers(1, 9, ROWS))
    first, last = run_in_both_modes(lambda: (Buckets(codes, 10).first, Buckets(codes, 10).last))
    rows = [np.flatnonzero(codes == code).tolist() or [-1] for code in range(10)]
    assert list(zip(first, last, strict=True)) == [(group_rows[0], group_rows[-1]) for group_rows in rows]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("nulls", [0, 0.1, 0.9999])
def test_a_sample_drops_no_row_that_could_be_among_the_top(random, largest, nulls):
    size = 50_000
    codes, values = random.integers(2, size=size), np.where(random.random(size) < nulls, np.nan, random.random(size))
    codes[7] = 2
    candidates = set(find_top_candidates(Buckets(codes, 3), values, 3, largest))
    top = pd.Series(values).fillna(-1).sort_values(ascending=not largest, kind="stable").groupby(codes).head(3)
    assert candidates >= set(top.index) and (nulls or len(candidates) < size // 100)


def test_threads_stay_within_the_parallelism_and_stop_at_an_interrupt():
    seen, started = set(), []

    def map_nested(_):
        threads.map_parallel(lambda _: seen.add(threading.get_ident()), range(4))

    def raise_interrupt(item):
        started.append(item)
        raise KeyboardInterrupt

    with Context(parallelism=2).activate():
        threads.map_parallel(map_nested, range(8))
        with pytest.raises(KeyboardInterrupt):
            threads.map_parallel(raise_interrupt, range(100))
    assert len(seen) <= 2 and len(started) <= 2


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout


def test_the_thread_pool_works_after_a_fork_and_at_exit_and_idle_threads_end():
    code = """if True:
        import atexit, os, threading, jobdsl.values
        from jobdsl.compute.threads import map_parallel
        from jobdsl.values.context import Context

        def work():
            both = threading.Barrier(2, timeout=30)
            with Context(parallelism=2).activate():
                print(sorted(map_parallel(lambda _: both.wait(), [0, 1])), flush=True)

        work()
        if not os.fork():
            work()
            os._exit(0)
        os.wait()
        for thread in threading.enumerate()[1:]:
            thread.join(30)
        print(threading.active_count())
        atexit.register(work)"""
    assert run_python(code) == "[0, 1]\n[0, 1]\n1\n[0, 1]\n"


def test_small_queries_do_not_import_numba():
    script = """
        t = table(rand(`a`b`c, 2000) as sym, 1..2000 as ts, rand(1.0, 2000) as px)
        select std(px), med(px) from aj(t, t, `sym`ts) group by sym order by sym desc
        select mavg(px, 5), ema(px, 5) from t context by sym"""
    code = f"import sys, jobdsl.lang; jobdsl.lang.Interpreter().run({script!r}); print('numba' in sys.modules)"
    assert run_python(code) == "False\n"


@pytest.mark.slow
def test_kernels_are_cached_for_the_user_if_the_package_cannot_be_written_and_run_after_a_fork(tmp_path):
    package = tmp_path / "jobdsl"
    shutil.copytree(Path(jobdsl.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "compute" / "__pycache__").touch()  # a file in place of the directory blocks root too
    code = """if True:
        import os, numpy as np, jobdsl.values
        from jobdsl.compute.window_frames import Buckets
        print(Buckets(np.zeros(10**6, np.int32), 1).sizes, flush=True)
        if os.fork():
            os.wait()
        else:
            print(Buckets(np.zeros(10**6, np.int32), 1).compute_sum(np.ones(10**6)))"""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert run_python(code, cwd=tmp_path, env=environment) == "[1000000]\n[1000000.]\n"
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
