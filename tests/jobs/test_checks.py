"""The option `check`, in real runs."""

import numpy as np
import pandas as pd
import pytest

import jobdsl

PRICES = pd.DataFrame({"px": [1.0, 2.0]})


def get_check_error(session, value, check, name="value"):
    run = session.submit(lambda: value, check=check, name=name).wait()
    assert run.failure in (None, "check"), run.error
    return run.error


@pytest.mark.parametrize(
    ("value", "check", "message"),
    [
        (PRICES, "value.rows() > 0", ""),
        (PRICES[:0], "value.rows() > 0", "`value.rows() > 0` failed. The value is a table of 0 rows and 1 column."),
        (PRICES, "value.px > 1", "failed"),
        (PRICES.assign(band=pd.cut([1, 9], [0, 2])), "value.px > 0 and value.band == ['(0, 2]', '']", ""),
        (
            {"t": PRICES.groupby(pd.cut([1, 3], [0, 2, 4]), observed=True).sum().rename_axis("band")},
            "value.t.rows() == 2",
            "",
        ),
        (PRICES, "value.qty > 0", "qty"),
        (PRICES, lambda value, previous: value.px > 0, ""),
        (1, lambda value, previous: None, "returned no value, expected"),
        (1, lambda value, previous: "no", "expected true or false"),
        (np.nan, lambda value, previous: value, "failed"),
        (None, "value.rows() > 0", "The run returned no value"),
        (PRICES[:0], lambda value, previous: value, "expected true or false"),
    ],
)
def test_only_a_true_result_passes(shared, value, check, message):
    error = get_check_error(shared, value, check)
    assert message in error and bool(error) == bool(message)


@pytest.mark.parametrize(
    ("name", "check"),
    [("text", "value < 2 * previous"), ("function", lambda value, previous: value < 2 * previous)],
)
def test_previous_is_the_last_successful_value(shared, name, check):
    assert [bool(get_check_error(shared, value, check, name)) for value in (10, 30, 25, 19)] == [
        False,
        True,
        True,
        False,
    ]


def test_a_run_that_fails_its_check_keeps_its_value(shared):
    run_id = shared.run("""
        def load(): table(1..3 as px)
        def enough(value, previous): value.rows() > 5
        submitJob(`few, "", load, check=enough)""")
    with pytest.raises(jobdsl.Error, match="The check `enough` failed"):
        shared.get_run(run_id).result()
    assert shared.get_run(run_id).result(check=False).px.tolist() == [1, 2, 3]
    assert shared.run("getJobReturn(`few, check=false).rows()") == 3


def test_a_check_that_requires_a_change_explains_how_to_pass_the_first_run(shared):
    newer = "max(value.px) > max(previous.px)"
    assert "`isVoid(previous) ? true :`" in get_check_error(shared, PRICES, newer, "fresh")
    errors = [get_check_error(shared, PRICES, f"isVoid(previous) ? true : {newer}", "fresh") for _ in range(2)]
    assert list(map(bool, errors)) == [False, True]
