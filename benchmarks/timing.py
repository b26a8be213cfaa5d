"""Shared by the benchmarks: interleaved timing, and Markdown tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Timing(NamedTuple):
    """Wall times in seconds. The median excludes the first call, which warms caches and imports."""

    first: float
    median: float
    result: Any


def measure_interleaved(candidates: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Timing]:
    """Call each of `candidates` `repeats` + 1 times, interleaved so that system load affects them equally."""
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    results: dict[str, Any] = {}
    for _ in range(repeats + 1):
        for name, function in candidates.items():
            results[name] = None
            start = time.perf_counter()
            results[name] = function()
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing(first, statistics.median(rest), results[name]) for name, (first, *rest) in seconds.items()}


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print("|", " | ".join(row), "|", flush=True)
