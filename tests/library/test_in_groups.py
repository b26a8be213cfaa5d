"""Grouped implementations of built-ins other than the window variants, against one call for each group."""

import pytest

from jobdsl.lang import Interpreter
from jobdsl.values.context import Context

DATA = """
setRandomSeed(3)
t = table(rand(9, 90) as id, iif(rand(5, 90) == 0, NULL, rand(4, 90) * 0.5) as x, cumsum(rand(3, 90)) as ts)
t["k"] = rand(2, 90)
"""
CALLS = [
    "sort(x, false)",
    "isort(x)",
    "reverse(x)",
    "segment(k)",
    "segment(x, false)",
    "isDuplicated(x, LAST)",
    "denseRank(x, percent=true)",
    "segmentby(cumsum, x, k)",
    "eachPre(sub, x)",
    "eachPost(add, x)",
    "moving(avg, x, 3, 2)",
    "tmoving(sum, ts, x, 20)",
    "window(max, x, -1:2)",
    "twindow(sum, x, ts, -9:5, 1)",
    "twindow(count, x, ts, 3:12)",
    "aggrTopN(sum, ts, x, 3, false)",
    "aggrTopN(avg, ts, x, 0.4)",
    "linearTimeTrend(x, 3)[1]",
    "mslr(x, ts, 4, 2)[0]",
    "sumbars(k, 2)",
    "talib(mavg, move(x, 2), 3)",
    "talib(mcorr, x, move(ts, 9), 3)",
    "talib(linearTimeTrend, prev(x), 3)[1]",
    "contextby(avg, x, k)",
    "contextby(cumsum, ts, k, x)",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_in_context_by_equals_a_function_that_makes_it(call, tmp_path):
    query = "(exec {} from t context by id)".format
    # The `if` prevents the function from being inlined into the query.
    definition = f"def perGroup(x, ts, k) {{ if (true) return {call} }}"
    script = f"{DATA}{definition}\neqObj({query(call)}, {query('perGroup(x, ts, k)')}, 9)"
    assert Interpreter(Context(home=tmp_path)).run(script) is True
