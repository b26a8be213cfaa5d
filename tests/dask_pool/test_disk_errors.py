import errno
from collections import Counter

import pytest

from jobdsl.workers.dask import pool

pytestmark = pytest.mark.slow


def test_a_disk_error_on_the_host_loses_no_log_line_or_value(session, monkeypatch):
    open_run_file = pool.open_run_file
    call_counts = Counter()

    def open_or_fail(home, run_id, suffix, flags):
        call_counts[suffix] += 1
        if call_counts[suffix] <= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_run_file(home, run_id, suffix, flags)

    def print_lines():
        for number in range(50):
            print("line", number)
        return "value" * 1000

    monkeypatch.setattr(pool, "open_run_file", open_or_fail)
    run = session.submit(print_lines)
    assert run.result(60) == "value" * 1000
    assert run.log().count("line ") == 50
    assert min(call_counts[".msg"], call_counts[".object"]) > 3
