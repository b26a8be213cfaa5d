"""Fast runs are sent in batches, and a shared process records those without output itself."""

import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

import jobdsl

ITEM_COUNT = 1_500


def read_log_messages(run):
    return [line[27:] for line in run.log().splitlines()]


def run_item(case):
    number, kind = case
    with Path("starts").open("a") as starts_file:
        starts_file.write(f"{number}\n")
    if kind == "print":
        print("item", number, end="")
    elif kind == "flood":
        os.write(2, f"{number}\n".encode() * 30_000)
    elif kind == "raise":
        raise KeyError(number)
    elif kind == "die":
        os._exit(3)
    elif kind == "sleep":
        time.sleep(0.08)
    elif kind == "kill template":
        os.kill(os.getppid(), signal.SIGKILL)
    return number


def count_starts():
    return Counter(map(int, Path("starts").read_text().split()))


def test_each_item_has_its_own_log_and_outcome(session):
    weights = {"silent": 300, "print": 10, "flood": 1, "raise": 5, "die": 2, "sleep": 1}
    kinds = random.Random(1).choices([*weights], [*weights.values()], k=ITEM_COUNT)
    runs = session.map(run_item, enumerate(kinds))
    for number, (kind, run) in enumerate(zip(kinds, runs, strict=True)):
        record, (first, *lines) = run.wait(60), read_log_messages(run)
        assert first == f"Start the job [{run.id}]: run_item"
        if kind in ("raise", "die"):
            assert (f"KeyError: {number}" if kind == "raise" else "exited with status 3") in record.error
            assert run.log().count("The job failed") == 1 and "The job is done." not in lines
        else:
            expected = {"print": [f"item {number}"], "flood": [str(number)] * 30_000}.get(kind, [])
            assert (run.result(), lines) == (number, [*expected, "The job is done."])
    assert count_starts() == Counter(range(ITEM_COUNT))


def test_no_item_starts_twice_when_its_template_dies(session):
    runs = session.map(
        run_item, [(number, "silent" if number % 300 < 299 else "kill template") for number in range(ITEM_COUNT)]
    )
    failed = [record for run in runs if (record := run.wait(60)).state != "Finished"]
    assert len(failed) <= ITEM_COUNT // 300 and all(record.failure == "died" for record in failed)
    assert set(count_starts().values()) == {1} and len(count_starts()) >= ITEM_COUNT - len(failed)


def test_scripts_that_print_intermittently(session):
    session.run("def f(n) { if (n % 7 == 0) print n; return n }")
    session.suspend_queue()
    ids = session.run('each(def(n): submitJob("f", "", f, n), 0..399)')
    session.resume_queue()
    for number, run_id in enumerate(ids):
        assert session.run(f'getJobReturn("{run_id}", true)') == number
        lines = read_log_messages(session.get_run(run_id, latest=False))[1:]
        assert lines == ([str(number), "The job is done."] if number % 7 == 0 else ["The job is done."])


def test_an_outcome_that_was_prefetched_is_not_returned_after_a_logout(session):
    third, fourth = session.run('each(submitJob{"sum", "", sum}, 3 4)')
    session.get_run(fourth, latest=False).wait(60)
    assert session.run(f'getJobReturn("{third}", true)') == 3
    session.logout()
    with pytest.raises(jobdsl.Error, match="not logged in"):
        session.run(f'getJobReturn("{fourth}")')
