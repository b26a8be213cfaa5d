"""A stored record that cannot be decoded is repaired, and does not close the home."""

from datetime import date

import duckdb
import pytest
from simulation import PROGRAM, Simulation

from jobdsl import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.record_repair import DamagedRecord
from jobdsl.scheduling.records import Options

TRUNCATED = "left(record, 5)"


def corrupt_records(sim, kind, expression):
    """Replace the JSON of each record of `kind` by the SQL `expression`, and return the reopened simulation."""
    sim.scheduler.checkpoint()
    sim.close()
    with duckdb.connect(sim.home.store) as connection:
        connection.execute(f"UPDATE journal SET record = {expression} WHERE kind = '{kind}'")
    sim.simulate_crash()
    return sim


def patch_json(patch):
    return f"json_merge_patch(record, '{patch}')"


@pytest.mark.parametrize("kind", ["Stem", "Totals"])
def test_no_id_or_number_is_reused_after_a_repair(tmp_path, kind):
    sim = Simulation(tmp_path)
    sim.submit("load", count=4)
    sim.finish_all()
    corrupt_records(sim, kind, TRUNCATED).submit("load", count=4)
    sim.finish_all()
    sim.simulate_crash()
    runs = sim.list_runs()
    assert len({run.id for run in runs}) == len({run.number for run in runs}) == 8
    retained = sim.store.load(DamagedRecord, salvage=None)
    assert {(damaged.kind, len(damaged.text)) for damaged in retained} == {(kind, 5)}
    assert sim.list_notifications() == [(kind, "Problem")] * len(retained)
    sim.close()


def test_an_account_retains_its_intact_fields(sim):
    sim.send_request(requests.CreateAccount("desk", password="a long phrase"))
    corrupt_records(sim, "Account", patch_json('{"max_priority": "high"}'))
    assert sim.send_request(requests.WhoAmI(), sim.send_request(requests.Login("desk", "a long phrase"))) == "desk"
    assert not sim.scheduler.accounts.get("desk").is_admin


@pytest.mark.parametrize("expression", [TRUNCATED, patch_json('{"password": 7}')])
def test_an_account_whose_password_is_damaged_is_locked(sim, expression):
    sim.send_request(requests.CreateAccount("desk", password="a long phrase"))
    corrupt_records(sim, "Account", expression)
    with pytest.raises(Error, match="password is wrong"):
        sim.send_request(requests.Login("desk", ""))
    assert sim.submit("other") == "other"


def test_a_command_whose_receipt_is_damaged_is_not_repeated(sim):
    request = requests.Submit("once", "", PROGRAM, Options(), [()])
    sim.scheduler.handle_command("client", 1, request, "", "")
    corrupt_records(sim, "Receipt", patch_json('{"answer": 7}'))
    with pytest.raises(Error, match="has taken effect"):
        sim.scheduler.handle_command("client", 1, request, "", "")
    assert [run.id for run in sim.list_runs()] == ["once"]


def test_a_damaged_backfill_ends_with_its_last_run(sim):
    sim.schedule("load", at="17:00")
    plan = sim.send_request(requests.StartBackfill("load", date(2026, 1, 5), date(2026, 1, 7)))
    corrupt_records(sim, "Backfill", TRUNCATED).run_step()
    assert sim.send_request(requests.GetBackfill(plan.key)).ended is None
    sim.finish_all()
    backfill = sim.send_request(requests.GetBackfill(plan.key))
    assert (backfill.finished, backfill.total, backfill.ended) == (3, 3, sim.clock())
