"""Every built-in that works on data, on small and large inputs: python benchmarks/width.py [NAME ...]

Each is timed on 100 rows and on 200,000, and, if it gives a value for a group or for each row, inside `context by` with
5,000 groups. The slowest are listed, or else those named. Functions for jobs, files, databases and the session are left
to the other benchmarks.
"""

import re
import statistics
import sys
import tempfile
import timeit
from functools import partial
from typing import NamedTuple

from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl
from jobdsl.values.registry import Builtin, load_builtins

SMALL, LARGE, GROUPS = 100, 200_000, 5_000
MAX_LISTED = 25
TOPICS = ("core", "higher_order", "matrices", "numeric", "tables", "temporal", "text", "queries")

DATA = """
setRandomSeed(1)
x = 100 + norm(0, 1, n); y = 1 + rand(1.0, n); p = rand(1.0, n); k = 1 + rand(1000, n); b = x > 100
gappy = iif(k < 100, NULL, x); ordered = sort(x)
ts = 2024.01.02T09:30:00.000 + cumsum(k); day = 2020.01.01 + k; clock = time(ts); dayText = string(day)
s = "item_" + string(rand(n, n)); id = rand(min(n / 10, groupCount), n)
t = table(id, x, y, p, k, b, gappy, ordered, ts, day, clock, dayText, s)
prefixes = table(`item_1`item_2 as s, 1 2 as z)
u = table(id, ts, y as z); keyed = select last(y) as z from t group by id
m = x $ (n / 10):10; square = rand(1.0, 100) $ 10:10; series = indexedSeries(ts, x)
rows = fixedLengthArrayVector(x, y, p); d = dict(k, x); json = toStdJson(x)
levels = fixedLengthArrayVector(x, y, p - 1)
"""

# An argument for each name of a required parameter. The first that is called X takes the first of FIRST that suits.
FIRST = ["x", "k", "ts", "s", "m", "square", "t"]
ARGUMENTS = {
    "Y": "y", "S": "y", "T": "ts", "W": "y", "Z": "101.0", "window": "20", "top": "5", "percent": "30", "q": "0.3",
    "n": "2", "steps": "2", "lag": "2", "alpha": "0.3", "beta": "2", "maType": "1", "str": "s", "pattern": '"_1"',
    "replacement": '"-"', "length": "12", "offset": "2", "func": "max", "funcArgs": "x", "args": "x", "count": "n",
    "mean": "2", "std": "1", "stdev": "1", "df": "3", "trials": "9", "p": "0.3", "shape": "2", "scale": "1", "s": "1",
    "numeratorDF": "3", "denominatorDF": "4", "lower": "0", "upper": "1", "high": "x", "low": "y", "close": "x",
    "value": "x", "weight": "y", "location": "y", "groupingCol": "id", "leftTable": "t", "rightTable": "keyed",
    "matchingCols": "`id", "table": "copy(t)", "limit": "0.1", "sessionGap": "900", "bits": "2", "a": "2",
    "vector": "x", "dataRange": "90:110", "bucketNum": "10", "binNum": "10", "buckets": "10", "interval": "60000",
    "oldValue": "1", "newValue": "2", "range": "-5:5", "rule": '"H"', "sortingCol": "y", "index": "0", "size": "100",
    "colNames": "`x", "obj1": "x", "obj2": "x", "x1": "gappy", "x2": "y", "newData": "x", "rowRep": "2", "colRep": "2",
}  # fmt: skip
CALLS = {
    "accumulate": "add, x", "reduce": "add, x", "each": "abs, x", "peach": "sum, m", "loop": "sum, m",
    "ploop": "sum, m", "eachLeft": "add, x, 1", "eachRight": "add, 1, x", "eachPre": "sub, x", "eachPost": "sub, x",
    "cross": "add, x, 1 2", "pcross": "add, x, 1 2", "byRow": "sum, m", "byColumn": "sum, m", "all": "b", "any": "b",
    "nullCompare": "lt, x, y", "withNullFill": "add, gappy, y, 0", "talib": "mavg, x, 5", "unifiedCall": "add, (x, y)",
    "segmentby": "cumsum, x, b", "pivot": "sum, x, id, b", "panel": "ts, b, x", "iif": "b, x, y", "mask": "x, b",
    "ffill": "gappy", "bfill": "gappy", "lfill": "gappy", "interpolate": "gappy", "nullFill": "gappy, 0",
    "mrank": "x, true, 20", "tmrank": "ts, x, true, 10s", "sumbars": "y, 10", "iterate": "1, 0.5, x",
    "between": "x, 99:101", "notBetween": "x, 99:101", "in": "k, 1..9", "notIn": "k, 1..9", "cast": "x, INT",
    "asof": "ordered, x", "binsrch": "ordered, x", "lowerBound": "ordered, x", "take": "x, n", "stretch": "x, 2 * n",
    "til": "n", "seq": "1, n", "pair": "1, 2", "array": "DOUBLE, n", "bigarray": "DOUBLE, n", "arrayVector": "1..n, x",
    "eachAt": "x, k", "at": "x, b", "subarray": "x, 1:50", "slice": "x, 1:50", "drop": "x, 1", "dict": "k, x",
    "keys": "d", "values": "d", "erase!": "copy(d), k", "dictUpdate!": "copy(d), add, k, x", "fill!": "copy(x), 0, 1",
    "appendTuple!": "(x, y), (x, y)", "setColumnarTuple!": "(x, y)", "duration": '"5m"', "eye": "10", "rand": "1.0, n",
    "uuid": 'take("5d212a78-cc48-e3b1-4235-b4d91473ee87", n)', "randDiscrete": "x, y, n", "diag": "square",
    "det": "square", "drop!": "copy(x), 1", "now": "", "pj": "t, prefixes, `s", "groups": "k", "inverse": "square",
    "call": "sum, x", "solve": "square, 1..10", "rowAt": "rows, k % 3", "align": "series, series, 'fj', true",
    "merge": "series, series", "loc": "m, take(true, n / 10)", "indexedSeries": "ts, x",
    "setIndexedMatrix!": "copy(series)", "col": "m, 0", "concatMatrix": "[m, m]", "resample": 'series, "H", sum',
    "temporalSeq": 'ts[0], last(ts), "min"', "temporalAdd": "ts, 1M", "temporalDiff": 'day, 2020.01.01, "B"',
    "concatDateTime": "day, clock", "convertTZ": 'ts, "UTC", "Asia/Tokyo"',
    "dailyAlignedBar": "ts, 09:30:00.000, 60000", "format": 'x, "0.00"', "decimalFormat": 'x, "#,##0.00"',
    "temporalFormat": 'ts, "yyyy-MM-dd HH:mm"', "stringFormat": '"%i", n',
    "temporalParse": 'dayText, "yyyy.MM.dd"', "startsWith": 's, "item_1"', "endsWith": 's, "1"', "strpos": 's, "_"',
    "concat": 's, ","', "split": 's, "_"', "convertEncode": 's, "gbk", "utf-8"', "fromStdJson": "json",
    "keyedTable": "`ts, t", "indexedTable": "`ts, t", "unionAll": "t, t", "unpivot": "t, `id, `x`y",
    "ungroup": "table(k, rows)", "tableInsert": "copy(t), t", "upsert!": "keyedTable(`ts, t), t",
    "update!": "copy(t), `x, <y>", "sortBy!": "copy(t), `x", "rename!": "copy(t), `x, `z",
    "addColumn": "copy(t), `z, INT", "replaceColumn!": "copy(t), `x, k", "reorderColumns!": "copy(t), `y`x",
    "cj": "t, table(1 2 as z)", "aj": "t, u, `id`ts", "wj": "t, u, -5:0, <max(z)>, `id`ts",
    "pwj": "t, u, -5:0, <max(z)>, `id`ts", "acf": "x, 5", "asFreq": 'series, "H"', "base64Decode": "base64Encode(s)",
    "cell": "m, 0, 0", "cells": "m, k % 10, k % 10", "charAt": "s, 1", "cholesky": "dot(square, transpose(square))",
    "eig": "square + transpose(square)", "conditionalFilter": "k, b, dict([true], [1 2 3])", "searchK": "x, 1",
    "conditionalIterate": "b, x, ffill", "digitize": "x, 99 100 101", "fromJson": "toJson(x[0:99])", "qcut": "x, 4",
    "dynamicGroupCumcount": "k % 3, prev(k % 3), 3", "dynamicGroupCumsum": "x, prev(x), k % 3, prev(k % 3), 3",
    "hmac": '"key", json', "isort!": "x, true, til(n)", "latestKeyedTable": "`ts, `day, t", "member": "t, `x",
    "nanInfFill": "x, 0.0", "oneHot": "t, `b", "parseInteger": "string(k), INT", "parseJsonTable": "toStdJson(t)",
    "pca": "sqlDS(<select x, y, p from t>)", "percentileRank": "x, 100", "predict": "ridge(t, `x, `y`p), t",
    "randMultivariateNormal": "0 0, eye(2), n", "regroup": "m, til(n / 10) % 5, sum", "residual": "y, x, 1 2",
    "rowAlign": 'levels, levels, "bid"', "setIndexedSeries!": "copy(series)", "subtuple": "(x, y), 1:50",
    "sliceByKey": "keyedTable(`id, keyed), 1", "tableUpsert": "keyedTable(`ts, t), t",
    **dict.fromkeys(["valueAtRisk", "condValueAtRisk"], 'p - 0.5, "historical"'),
    **dict.fromkeys(["firstHit", "ifirstHit"], "gt, x, 103"),
    **dict.fromkeys(["nothrowCall", "pcall"], "abs, x"),
    **dict.fromkeys(["qr", "lu", "svd"], "square"), "polyPredict": "1 2 3, x",
    **dict.fromkeys(["lasso", "ridge"], "t, `x, `y`p"),
    **dict.fromkeys(["ewmMean", "ewmVar", "ewmStd"], "x, span=9"),
    **dict.fromkeys(["bitAnd", "bitOr", "bitXor"], "k, id"),
    **dict.fromkeys(["ewmCov", "ewmCorr"], "x, span=9, other=y"),
}  # fmt: skip
WITHOUT_DATA = {
    "print", "writeLog", "sleep", "setRandomSeed", "interval", "brentq", "compose", "evalTimer", "explain", "linprog",
    "quadprog",
}  # fmt: skip


class Row(NamedTuple):
    call: str
    small: float
    large: float
    grouped: float


def list_candidate_calls(function: Builtin) -> list[str]:
    if function.name in CALLS:
        return [f"{function.name}({CALLS[function.name]})"]
    names = [parameter.name for parameter in function.parameters[: max(function.arity, 1)]]
    firsts = [f"copy({first})" for first in FIRST] if function.is_mutating else FIRST
    if function.name.startswith("row") and function.arity < 2:
        firsts, names = ["m"], ["X"]
    if function.name.startswith("inv"):
        firsts = ["p", *firsts]
    return [f"{function.name}({', '.join(ARGUMENTS.get(name, first) for name in names)})" for first in firsts]


def can_run(session: jobdsl.Session, code: str) -> bool:
    try:
        session.run(f"result = {code}")
    except jobdsl.Error:
        return False
    return True


def measure_seconds(session: jobdsl.Session, code: str) -> float:
    """Return the time of one run of `code`, or the median of three more if compilation may have dominated it."""
    work = partial(session.run, f"result = {code}")
    once = timeit.timeit(work, number=1)
    return once if once > 0.01 else measure_interleaved({code: work}, 3)[code].median


def measure_builtin(function: Builtin, small: jobdsl.Session, large: jobdsl.Session) -> Row:
    call = next((call for call in list_candidate_calls(function) if can_run(small, call)), None)
    if call is None:
        sys.exit(f"Add a call of {function.signature} to CALLS.")
    is_two_columns = small.run("type(result) == ANY && size(result) == 2")
    query = f"select {call} as {'`one`two' if is_two_columns else 'answer'} from t context by id"
    fits_a_query = is_two_columns or small.run("form(result) == SCALAR || form(result) == VECTOR && size(result) == n")
    reads_columns = not {"n", "m", "t", "d", "square", "rows", "json", "copy"} & set(re.findall(r"\w+", call))
    is_grouped = fits_a_query and reads_columns and can_run(small, query)
    return Row(
        call,
        measure_seconds(small, call),
        measure_seconds(large, call),
        measure_seconds(large, query) if is_grouped else 0,
    )


def main(names: list[str]) -> None:
    functions = {load_builtins()[name] for name in names} or {
        function
        for function in load_builtins().values()
        if function.topic.split(".")[2] in TOPICS and function.name not in WITHOUT_DATA
    }
    with tempfile.TemporaryDirectory() as home, jobdsl.connect(home) as small, jobdsl.connect(home) as large:
        small.run(f"n = {SMALL}; groupCount = {GROUPS}\n{DATA}")
        large.run(f"n = {LARGE}; groupCount = {GROUPS}\n{DATA}")
        rows = [measure_builtin(function, small, large) for function in sorted(functions, key=lambda item: item.name)]
    rows.sort(key=lambda row: -max(row.large, row.grouped))
    medians = Row(
        f"median of {len(rows)}",
        *(statistics.median([*filter(None, times)] or [0]) for times in [*zip(*rows, strict=True)][1:]),
    )
    print_table(
        "Built-ins, slowest first",
        ["Call", f"{SMALL} rows", f"{LARGE:,} rows", f"In {GROUPS:,} groups"],
        (
            [f"`{call}`", *(format_milliseconds(item) if item else "" for item in times)]
            for call, *times in [*rows[: len(names) or MAX_LISTED], medians]
        ),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
