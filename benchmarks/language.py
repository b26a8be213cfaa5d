"""The language against CPython, NumPy and pandas: python benchmarks/language.py

A ratio is jobdsl's time over the peer's, so under 1 means that jobdsl is faster.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

STEPS = 200_000
VALUES = 10_000_000
WINDOWED_VALUES = 2_000_000

FUNCTIONS = """
def integers(n) { s = 0; for (i in 0:n) { s = (s + i * 3) % 1000 }; return s }
def longs(n) { s = 0l; for (i in 0:n) { s += i * 3 % 7 }; return s }
def congruence(n) { x = 1l; for (i in 0:n) { x = (x * 1103515245 + 12345) % 2147483648 }; return x }
def floats(n) { x = 0.0; for (i in 0:n) { if (i % 3 == 0) x += i * 0.5 else x -= 1.25 }; return x }
def fibonacci(n) { if (n < 2) return n; return fibonacci(n - 1) + fibonacci(n - 2) }
def mathematics(n) { x = 0.0; for (i in 0:n) { x += max(sin(i), 0.5) + exp(-i * 0.001) + round(sqrt(i), 2) }; return x }
def strings(n) {
    count = 0
    for (i in 0:n) { s = "k" + string(i); if (startsWith(s, "k1")) count += strlen(upper(substr(s, 1, 3))) }
    return count
}
def dictionaries(n) {
    d = dict(STRING, INT)
    for (i in 0:n) { k = "k" + string(i % 500); if (k in d) d[k] += 1 else d[k] = 1 }
    return d["k7"]
}
def appends(n) { v = array(DOUBLE, 0); for (i in 0:n) { v.append!(i * 0.5) }; return v[n - 1] }
def items(n) { v = array(DOUBLE, n); for (i in 1:n) { v[i] = v[i - 1] * 0.5 + i }; return v[n - 1] }
def totals(n) { v = take(0.5, n); s = 0.0; for (i in 0:n) { s += v[i] }; return s }
def inserts(n) { t = table(1:0, `id`px, [INT, DOUBLE]); for (i in 0:n) { t.tableInsert(i, 0.5) }; return size(t) }
"""


STOP_LOSS = """
def stopLoss(returns, limit) {
    level = 1.0; peak = 1.0; i = 0
    out = take(true, size(returns))
    do {
        out[i] = false
        level *= 1 + returns[i]
        if (level > peak) peak = level
        if (1 - level / peak >= limit) break
        i += 1
    } while (i < size(returns))
    return i
}
"""


def stop_loss(returns: list[float], limit: float) -> int:
    level = peak = 1.0
    out = [True] * len(returns)
    for i, change in enumerate(returns):
        out[i] = False
        level *= 1 + change
        if level > peak:
            peak = level
        if 1 - level / peak >= limit:
            return i
    return len(returns)


def integers(n: int) -> int:
    s = 0
    for i in range(n):
        s = (s + i * 3) % 1000
    return s


def longs(n: int) -> int:
    s = 0
    for i in range(n):
        s += i * 3 % 7
    return s


def congruence(n: int) -> int:
    x = 1
    for _ in range(n):
        x = (x * 1103515245 + 12345) % 2147483648
    return x


def floats(n: int) -> float:
    x = 0.0
    for i in range(n):
        if i % 3 == 0:
            x += i * 0.5
        else:
            x -= 1.25
    return x


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def mathematics(n: int) -> float:
    x = 0.0
    for i in range(n):
        x += max(math.sin(i), 0.5) + math.exp(-i * 0.001) + round(math.sqrt(i), 2)
    return x


def strings(n: int) -> int:
    count = 0
    for i in range(n):
        s = "k" + str(i)
        if s.startswith("k1"):
            count += len(s[1:4].upper())
    return count


def dictionaries(n: int) -> int:
    d: dict[str, int] = {}
    for i in range(n):
        k = "k" + str(i % 500)
        if k in d:
            d[k] += 1
        else:
            d[k] = 1
    return d["k7"]


def appends(n: int) -> float:
    v = []
    for i in range(n):
        v.append(i * 0.5)
    return v[n - 1]


def items(n: int) -> float:
    v = [0.0] * n
    for i in range(1, n):
        v[i] = v[i - 1] * 0.5 + i
    return v[n - 1]


def totals(n: int) -> float:
    v, s = [0.5] * n, 0.0
    for i in range(n):
        s += v[i]
    return s


def compare_timings(title: str, run_jobdsl: Callable[[], Any], run_peer: Callable[[], Any], repeats: int) -> list[str]:
    jobdsl_timing, peer_timing = measure_interleaved({"jobdsl": run_jobdsl, "peer": run_peer}, repeats).values()
    np.testing.assert_allclose(jobdsl_timing.result, peer_timing.result, 1e-6, err_msg=title)
    return [
        title,
        format_milliseconds(jobdsl_timing.median),
        format_milliseconds(peer_timing.median),
        f"{jobdsl_timing.median / peer_timing.median:.3g}",
    ]


def measure_scalars(session: jobdsl.Session) -> None:
    python_functions = [
        integers,
        longs,
        congruence,
        floats,
        fibonacci,
        mathematics,
        strings,
        dictionaries,
        appends,
        items,
        totals,
    ]
    sizes = dict.fromkeys(python_functions, STEPS) | {fibonacci: 25}
    rows = (
        compare_timings(call := f"{function.__name__}({size})", partial(session.run, call), partial(function, size), 5)
        for function, size in sizes.items()
    )
    print_table("Scalar work", ["Work", "jobdsl", "CPython", "Ratio"], rows)


def measure_jit(session: jobdsl.Session) -> None:
    """Time the same functions under `@jit`, with ten times the steps. Each is compiled before it is timed."""
    session.run((FUNCTIONS + STOP_LOSS).replace("\ndef ", "\n@jit def "))
    session["returns"] = returns = np.random.default_rng(1).normal(0, 1e-5, 10 * STEPS)
    sizes = dict.fromkeys([integers, longs, congruence, floats, mathematics, appends, items, totals], 10 * STEPS)
    peers = {
        f"{function.__name__}({size})": partial(function, size) for function, size in (sizes | {fibonacci: 28}).items()
    }
    peers["stopLoss(returns, 0.5)"] = partial(stop_loss, returns.tolist(), 0.5)
    for call in peers:
        session.run(call)
    rows = (compare_timings(call, partial(session.run, call), peer, 3) for call, peer in peers.items())
    print_table("Scalar work under @jit", ["Work", "jobdsl", "CPython", "Ratio"], rows)


def measure_vectors(session: jobdsl.Session) -> None:
    random = np.random.default_rng(1)
    x, y, k = 100 + random.normal(size=VALUES), 1 + random.random(VALUES), random.integers(1, 1000, VALUES, np.int32)
    session["x"], session["y"], session["k"] = x, y, k
    peers = {
        "x * y + 1.5": lambda: x * y + 1.5,
        "k * 3 + k": lambda: k * 3 + k,
        "sqrt(x)": lambda: np.sqrt(x),
        "log(x)": lambda: np.log(x),
        "iif(x > 100, x, y)": lambda: np.where(x > 100, x, y),
        "sum(x)": lambda: np.sum(x),
        "cumsum(x)": lambda: np.cumsum(x),
    }
    print_vectors(session, f"Vectors of {VALUES:,} values", "NumPy", peers)


def measure_windows(session: jobdsl.Session) -> None:
    session["x"] = x = 100 + np.random.default_rng(1).normal(size=WINDOWED_VALUES)
    windows = pd.Series(x).rolling(20)
    peers = {
        "msum(x, 20)": windows.sum,
        "mavg(x, 20)": windows.mean,
        "mstd(x, 20)": windows.std,
        "mmax(x, 20)": windows.max,
        "mmed(x, 20)": windows.median,
    }
    print_vectors(session, f"Moving windows over {WINDOWED_VALUES:,} values", "pandas", peers)


def print_vectors(session: jobdsl.Session, title: str, library: str, peers: Mapping[str, Callable[[], Any]]) -> None:
    def measure_row(code: str, peer: Callable[[], Any]) -> list[str]:
        np.testing.assert_allclose(session.run(code), peer(), 1e-6, err_msg=code)
        # Only the size is returned to Python, because a vector would be copied.
        return compare_timings(f"`{code}`", partial(session.run, f"size({code})"), lambda: np.size(peer()), 5)

    print_table(title, ["Work", "jobdsl", library, "Ratio"], (measure_row(code, peer) for code, peer in peers.items()))


def measure_growth(session: jobdsl.Session) -> None:
    def generate_script(lines: int) -> str:
        return "def unused() {\n" + "".join(f"a{line} = {line} * 2 + sum(1 2 3)\n" for line in range(lines)) + "}"

    def measure_row(title: str, code: Callable[[int], str], size: int) -> list[str]:
        candidates = {str(count): partial(session.run, code(count)) for count in (size, 10 * size)}
        small, large = (timing.median for timing in measure_interleaved(candidates, 1).values())
        return [title, f"{size:,}", format_milliseconds(small), format_milliseconds(large), f"{large / small:.1f}"]

    rows = [
        measure_row("Appends to a vector", "appends({})".format, 20_000),
        measure_row("Rows added to a table", "inserts({})".format, 2_000),
        measure_row("Lines parsed and compiled", generate_script, 200),
    ]
    print_table("Growth", ["Work", "Size", "Time", "At ten times the size", "Ratio"], rows)


def measure_startup() -> None:
    def make_runner(*command: str | Path) -> Callable[[], int]:
        return lambda: int(subprocess.check_output(command))

    run_jobdsl = make_runner(Path(sys.executable).with_name("jobdsl"), "run", "-c", "print 1")
    row = compare_timings(
        "`jobdsl run -c 'print 1'`", run_jobdsl, make_runner(sys.executable, "-c", "import pandas; print(1)"), 5
    )
    print_table("Start-up", ["Work", "jobdsl", "Importing pandas", "Ratio"], [row])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, jobdsl.connect(home) as session:
        session.run(FUNCTIONS)
        measure_scalars(session)
        measure_vectors(session)
        measure_windows(session)
        measure_growth(session)
        measure_jit(session)
    measure_startup()
