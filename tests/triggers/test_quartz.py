"""quartz.jsonl holds expressions with the fire times that Quartz 2.3.2 computes, or says that it refuses them."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from jobdsl import Error
from jobdsl.triggers import Cron, Schedule, next_times

CASES = [json.loads(line) for line in Path(__file__).with_name("quartz.jsonl").read_text().splitlines()]


def test_fire_times_agree_with_quartz():
    for case in CASES:
        if "next" in case:
            times = next_times(case["expr"], datetime.fromisoformat(case["after"]), case["zone"])
            assert [time.isoformat() for time in times] == case["next"], case["expr"]
            assert Schedule(Cron(case["expr"]), case["zone"]).describe().startswith(("at ", "every "))


@pytest.mark.parametrize("expression", [case["expr"] for case in CASES if "invalid" in case])
def test_what_quartz_refuses_is_refused(expression):
    with pytest.raises(Error, match=r"Invalid cron expression .* field"):
        next_times(expression)
