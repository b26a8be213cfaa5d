"""The memory limit, the recorded usage of a run, and its live progress bar."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import wait_until

import jobdsl
from jobdsl.sizes import format_exact_size, parse_size

MEGABYTE = 10**6


def allocate(megabytes):
    return len(b"x" * (megabytes * MEGABYTE))


@pytest.mark.parametrize(
    ("text", "expected"), [("4G", "4GB"), ("1.5 gb", "1500MB"), ("2GiB", "2GiB"), ("1234567", "1234567B")]
)
def test_a_size_survives_an_export(text, expected):
    assert format_exact_size(parse_size(text)) == expected


@pytest.mark.parametrize("memory", ["much", 4, "-1G", True])
def test_an_invalid_limit_is_refused(shared_session, memory):
    with pytest.raises(jobdsl.Error, match="memory must be a size"):
        shared_session.submit(abs, 1, memory=memory)


def test_the_limit_counts_all_processes_together(shared_session):
    def start_allocators():
        command = [sys.executable, "-c", "import time; data = b'x' * 60_000_000; time.sleep(60)"]
        for process in [subprocess.Popen(command) for _ in range(3)]:
            process.wait()

    record = shared_session.submit(start_allocators, memory="150M").wait(50)
    assert record.failure == "memory" and record.peak_memory > 150 * MEGABYTE
    assert record.error.endswith("which exceeds the job's memory limit of 150MB.")


@pytest.mark.skipif(sys.platform != "linux", reason="needs proportional set sizes")
def test_pages_that_forks_share_count_once(shared_session):
    def fork_readers():
        data = b"x" * (80 * MEGABYTE)
        for _ in range(3):
            if not os.fork():
                time.sleep(0.4)
                os._exit(0)
        for _ in range(3):
            os.wait()
        return len(data)

    assert shared_session.submit(fork_readers, memory="200M").result(60) == 80 * MEGABYTE


def test_a_peak_between_two_samples_exceeds_the_limit(shared_session):
    assert shared_session.submit(allocate, 60, memory="60M").wait(60).failure == "memory"


@pytest.mark.skipif(sys.platform != "linux", reason="needs to reset the peak")
def test_each_item_of_a_map_has_its_own_peak(shared_session):
    large, small = (run.wait(60).peak_memory for run in shared_session.map(allocate, [100, 1]))
    assert small < 100 * MEGABYTE < large


def test_cpu_time_includes_subprocesses(shared_session):
    source = "import time\nwhile time.process_time() < 0.2: pass"
    record = shared_session.submit(lambda: subprocess.call([sys.executable, "-c", source])).wait(60)
    assert record.cpu_seconds >= 0.2


def test_a_progress_bar_is_live_and_leaves_one_line(shared_session):
    def draw_bar():
        print("\r10%\r50%", end="", file=sys.stderr, flush=True)
        while not Path("release").exists():
            time.sleep(0.01)
        print("\r100%", file=sys.stderr)

    run = shared_session.submit(draw_bar)
    wait_until(lambda: run.log().endswith(" 50%"))
    chunks = run.follow(progress=True)
    assert next(chunk for chunk in chunks if chunk.startswith("\r")) == "\r50%"
    Path("release").touch()
    assert "".join(chunks).startswith("\r   \r")
    assert [line[27:] for line in run.log().splitlines()[1:]] == ["100%", "The job is done."]
