import json
import subprocess
import sys
from pathlib import Path


def test_a_mutated_request_is_decoded_or_refused_within_the_resource_limits():
    command = [sys.executable, Path(__file__).with_name("fuzz_decoder.py"), "1", "10000"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert min(outcomes["accepted"], outcomes["refused"], outcomes["malformed"]) > 200
