"""Built-ins that depend on the run's clock, zone and parallelism."""

import threading
from datetime import UTC, date, datetime

from jobdsl.lang import Interpreter
from jobdsl.values import to_text
from jobdsl.values.context import Context, get_context
from jobdsl.values.functions import NativeFunction


def test_the_clock_and_zone_come_from_the_context(tmp_path):
    clock = datetime(2024, 5, 6, 20, 0, 1, 500_000, UTC)
    context = Context(home=tmp_path, clock=lambda: clock, zone="Asia/Tokyo", run_date=lambda: date(2024, 5, 3))
    value = Interpreter(context).run("(now(), today(), gmtime(now()))")
    assert to_text(value) == "(2024.05.07T05:00:01.500,2024.05.03,2024.05.06T20:00:01.500)"


def test_peach_uses_all_the_threads_it_may_and_no_more(tmp_path):
    barrier = threading.Barrier(3, timeout=30)
    thread_ids = set()

    def await_barrier(item):
        barrier.wait()
        thread_ids.add(threading.get_ident())
        return f"{get_context().home.name} {get_context().parallelism}"

    interpreter = Interpreter(Context(home=tmp_path, parallelism=3))
    interpreter.variables["awaitBarrier"] = NativeFunction("awaitBarrier", await_barrier)
    assert list(interpreter.run("peach(awaitBarrier, 1..9)")) == [f"{tmp_path.name} 1"] * 9
    assert len(thread_ids) == 3
