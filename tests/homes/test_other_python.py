"""A home made under one supported version of Python opens under the other."""

import pytest
from homes.checks import assert_data_is_readable, assert_functions_are_callable, run_job

import jobdsl


@pytest.mark.slow
def test_a_home_of_the_other_python_opens(home, build_home, get_interpreter):
    build_home("build_current.py", get_interpreter("TEST_OTHER_PYTHON"))
    with jobdsl.connect(home) as session:
        assert_data_is_readable(session)
        assert_functions_are_callable(session)
        assert run_job(session, "tick") == ("Tick(legs=[Leg(size=2)])", ["text", "return"])
