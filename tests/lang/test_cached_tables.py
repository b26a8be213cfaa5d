import datetime as dt

import pytest

from jobdsl.errors import Error


def test_a_cached_table_is_computed_again_after_its_retention(interpreter):
    start = dt.datetime(2027, 1, 4, tzinfo=dt.UTC)
    interpreter.context.clock = lambda: start
    interpreter.run("""def increment(mutable t) { update t set id = id + 1; return t }
        counter = table([0] as id); cached = cachedTable(increment{counter}, 60)""")
    for seconds, expected in [(0, 1), (59, 1), (60, 2), (119, 2), (500, 3)]:
        interpreter.context.clock = lambda seconds=seconds: start + dt.timedelta(seconds=seconds)
        assert interpreter.run("exec first(id) from cached") == expected
    for source in ("cached.append!(counter)", "update cached set id = 0", "delete from cached", "share cached as s"):
        with pytest.raises(Error, match="cannot be"):
            interpreter.run(source)
