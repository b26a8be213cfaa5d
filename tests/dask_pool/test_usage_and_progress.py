"""The memory limit, the recorded usage and the live progress bar of a run on a Dask worker."""

import sys
import time

import pytest
from support import wait_until

pytestmark = pytest.mark.slow


def test_a_remote_run_has_a_memory_limit_and_records_its_usage(session):
    record = session.submit(lambda: (b"x" * 200_000_000, time.sleep(60)), memory="100M").wait(50)
    assert record.failure == "memory" and record.peak_memory > 100_000_000 and record.cpu_seconds > 0


def test_a_remote_progress_bar_is_live_and_leaves_one_line(session, tmp_path):
    def draw_bar(release_path):
        print("\r10%\r50%", end="", file=sys.stderr, flush=True)
        while not release_path.exists():
            time.sleep(0.01)
        print("\r100%", file=sys.stderr)

    run = session.submit(draw_bar, tmp_path / "release")
    wait_until(lambda: run.log().endswith(" 50%"))
    (tmp_path / "release").touch()
    run.wait(60)
    assert [line[27:] for line in run.log().splitlines()[1:]] == ["100%", "The job is done."]
    assert run.read_file(".progress") is None
