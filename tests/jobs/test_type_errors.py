"""Wrongly typed arguments to the Python API."""

import re

import pytest

import jobdsl

EXPECTED_ERRORS = {
    'session.runs(limit="3")': "`limit` must be int or None, not str.",
    'session.runs(states=["error", 1])': "`states` must be str or a list of str, not a list of int and str.",
    "session.runs(limt=3)": "runs: got an unexpected keyword argument 'limt'.",
    "session.map(abs, 3)": "`items` must be a list, not int.",
    'session.submit(abs, parameters=["a"])': "`parameters` must be a dictionary or None, not a list of str.",
    'session.submit(abs, 1).result("5")': "`timeout` must be float or None, not str.",
    'session.schedule("a", abs, 1).parameters("b")': "`values` must be a dictionary, not str.",
    "session.submit(abs, env=3)": "`env` must be str or a list of str or None, not int.",
    "session.run(None)": "`source` must be str, not None.",
    "session[3]": "`name` must be str, not int.",
    "session.import_jobs(3)": "`path` must be str or a path, not int.",
    "jobdsl.connect(3)": "`home` must be str or a path or None, not int.",
}


def test_a_wrongly_typed_argument_is_named(session):
    for call, message in EXPECTED_ERRORS.items():
        with pytest.raises(jobdsl.Error, match=re.escape(message)):
            eval(call)


def test_a_type_error_in_caller_code_propagates_unchanged(session):
    with pytest.raises(TypeError, match="has no len") as raised:
        session.map(abs, (len(item) for item in [1]))
    assert not isinstance(raised.value, jobdsl.Error)
