"""Assertions on what `definitions.py` stored in a sample home."""

from homes.values import VALUES


def run_job(session, name):
    """Start a run of the job `name`, and return its result."""
    return session.get_run(session.job(name).run(), latest=False).result(120)


def assert_data_is_readable(session):
    """Assert that the stored results, arguments and payloads have their original data."""
    for name, value in VALUES.items():
        assert repr(session.get_run(name).result()) == repr(value)
    assert repr(session.get_run("dataclass").result()) == "Trade(size=3, day=None, tags=[])"
    assert session.get_run("instance").result().size == 4
    payload = session.job("inputs").get_payload()
    assert (payload["trade"].size, payload["book"].size) == (5, 6)
    assert run_job(session, "inputs") == 8


def assert_functions_are_callable(session):
    """Assert that the functions in the stored results, arguments and payloads run."""
    assert session.get_run("lambda").result()(4) == 8
    assert session.get_run("instance").result().get_size() == 4
    assert session.job("inputs").get_payload()["lambda"](5) == 10
    assert run_job(session, "callback") == 4
    expected = "(Trade(size=1, day=None, tags=[]), Quote(bid=1.5, day=None), <Side.BUY: 1>)"
    assert run_job(session, "definitions") == (expected, ["size", "day", "tags"], True, [True, False])
