import sys

import pytest
from chaos.harness import run_chaos_test

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the injector needs LD_PRELOAD")]


def test_the_invariants_hold_through_random_faults(home, tmp_path):
    (directory := tmp_path / "chaos").mkdir()
    report = run_chaos_test(directory, fault_count=200, seed=1)
    assert report["violations"] == []
    assert report["states"]["Finished"] > 20
