import shutil
import struct

import duckdb
import msgspec
import pytest
from simulation import PROGRAM, Simulation

from jobdsl import Error
from jobdsl.scheduling import requests, store
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.store import database, wal


def execute_in_store(sim, statement):
    sim.scheduler.checkpoint()
    sim.close()
    with duckdb.connect(sim.home.store) as connection:
        connection.execute(statement)


def lower_memory_limit(monkeypatch):
    monkeypatch.setitem(database._CONFIG, "memory_limit", "64MB")


def assert_refused_untouched(sim, message):
    before = sim.home.store.read_bytes()
    with pytest.raises(Error, match=message):
        store.Store(sim.home.store)
    assert sim.home.store.read_bytes() == before


def test_a_newer_store_is_refused_untouched(tmp_path):
    execute_in_store(sim := Simulation(tmp_path), "UPDATE format SET version = 99")
    assert_refused_untouched(sim, "format 99, from a newer jobdsl.*Upgrade")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:20_000], lambda data: b"x" * len(data)])
def test_a_damaged_store_is_refused_untouched(tmp_path, damage):
    (sim := Simulation(tmp_path)).close()
    sim.home.store.write_bytes(damage(sim.home.store.read_bytes()))
    assert_refused_untouched(sim, "damaged.*backup")


def test_an_older_store_is_migrated_with_its_contents(sim, monkeypatch):
    sim.finish(sim.submit("kept"))
    sim.scheduler.commit()
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "CREATE TABLE added AS SELECT 7 AS number"])
    sim.simulate_crash()
    sim.simulate_crash()
    assert [run.id for run in sim.list_runs()] == ["kept"]
    with duckdb.connect(sim.home.store, config=database._CONFIG) as connection:
        assert connection.execute("SELECT * FROM format, added").fetchall() == [(len(database.MIGRATIONS), 7)]


def test_a_job_that_cannot_be_loaded_is_kept_and_shown(tmp_path):
    (sim := Simulation(tmp_path)).schedule("odd", at="01:00")
    execute_in_store(sim, """UPDATE journal SET record = replace(record, '"times"', '"unheard-of"')""")
    sim = Simulation(tmp_path)
    (view,) = sim.send_request(requests.ListJobs("odd"))
    assert "Cannot be loaded" in view.job.problem
    execute_in_store(sim, """UPDATE journal SET record = replace(record, '"unheard-of"', '"times"')""")
    sim = Simulation(tmp_path)
    sim.move_clock("2027-01-04T01:00")
    sim.close()
    assert sim.list_started_ids() == ["odd"]


def test_a_command_sent_again_after_a_crash_takes_effect_once(sim):
    request = requests.Submit("once", "", PROGRAM, Options(), [()])
    first = sim.scheduler.handle_command("client", 1, request, "", "")
    sim.scheduler.commit()
    sim.simulate_crash()
    assert sim.scheduler.handle_command("client", 1, request, "", "") == first
    assert [run.id for run in sim.list_runs()] == msgspec.msgpack.decode(first)


def test_a_crash_anywhere_in_a_commit_or_checkpoint_loses_and_doubles_nothing(sim):
    log = wal.get_wal_path(sim.home.store)
    sim.finish(sim.submit("first"))
    sim.scheduler.commit()
    intact = log.read_bytes().rstrip(b"\0")
    log.write_bytes(intact + intact[:40] + bytes(99))
    sim.simulate_crash()
    sim.submit("second")
    sim.simulate_crash()
    uncleared = log.read_bytes()
    sim.scheduler.checkpoint()
    log.write_bytes(uncleared)
    sim.simulate_crash()
    sim.scheduler.checkpoint()
    assert [(run.id, run.state) for run in sim.list_runs()] == [("first", "Finished"), ("second", "Running")]


@pytest.mark.parametrize(
    ("damage", "problem", "remaining"),
    [
        (lambda data: data.replace(b"first", b"fir5t"), "is damaged", []),
        (lambda data: data.replace(b"second", b"sec0nd"), "is damaged", ["first"]),
        (lambda data: data[: data.index(b"second")], "has been truncated", ["first"]),
        (lambda data: data[: data.index(b"\n") + 1], "has been truncated", ["first"]),
        (lambda data: b"", "has been truncated", []),
        (None, "is missing", []),
    ],
)
def test_a_log_that_lost_commits_is_refused_until_it_is_repaired(tmp_path, damage, problem, remaining):
    sim = Simulation(tmp_path, workers=0)
    sim.submit("old")
    sim.scheduler.checkpoint()
    sim.submit("first")
    sim.submit("second")
    sim.close()
    log = wal.get_wal_path(sim.home.store)
    damaged = damage and damage(log.read_bytes())
    if damage:
        log.write_bytes(damaged)
    else:
        log.unlink()
    assert_refused_untouched(sim, f"write-ahead log .* {problem}.*jobdsl repair")
    backup = store.repair(sim.home.store)
    assert (backup and backup.read_bytes()) == damaged
    sim = Simulation(tmp_path, workers=0)
    assert [run.id for run in sim.list_runs()] == ["old", *remaining]
    sim.close()


def test_a_store_older_than_its_log_is_refused(tmp_path):
    Simulation(tmp_path).close()
    older = (tmp_path / "jobs.duckdb").read_bytes()
    (sim := Simulation(tmp_path)).scheduler.checkpoint()
    sim.submit("newer")
    sim.close()
    sim.home.store.write_bytes(older)
    assert_refused_untouched(sim, "must be an older copy")


def test_a_store_whose_home_was_replaced_leaves_the_new_one_alone(tmp_path):
    (old := Simulation(tmp_path / "home")).submit("old")
    shutil.rmtree(old.home.path)
    old.home.create()
    (log := wal.get_wal_path(old.home.store)).write_text("the new home's")
    with pytest.raises(Error, match="deleted or replaced"):
        old.scheduler.checkpoint()
    old.close()
    assert log.read_text() == "the new home's"


def test_the_file_of_a_newer_duckdb_is_not_called_damaged(tmp_path):
    (sim := Simulation(tmp_path)).close()
    data = sim.home.store.read_bytes()
    assert data[8:20] == b"DUCK" + (64).to_bytes(8, "little"), "the storage version of format 2"
    header, checksum = b"DUCK" + (500).to_bytes(8, "little") + data[20:4096], 5381
    for (word,) in struct.iter_unpack("<Q", header):
        checksum ^= word * 0xBF58476D1CE4E5B9 % 2**64
    sim.home.store.write_bytes(checksum.to_bytes(8, "little") + header + data[4096:])
    assert_refused_untouched(sim, "written by a newer DuckDB")


def test_format_1_becomes_what_a_new_store_is_and_keeps_its_log(tmp_path):
    sim = Simulation(tmp_path / "it's new")
    sim.schedule("eod")
    sim.finish(sim.send_request(requests.Trigger("eod")))
    sim.scheduler.checkpoint()
    sim.submit("logged")
    sim.close()
    (old := tmp_path / "it's old").mkdir()
    with duckdb.connect(str(old / "jobs.duckdb")) as connection:  # In this DuckDB's own storage version.
        connection.execute(f"{database.MIGRATIONS[0]}; INSERT INTO format VALUES (1)")
        connection.execute(f"ATTACH $${sim.home.store}$$ AS new (READ_ONLY)")
        for table, columns in (("journal", "*"), ("blobs", "*"), ("runs", "* EXCLUDE (origin, holds_value)")):
            connection.execute(f"INSERT INTO {table} SELECT {columns} FROM new.{table}")
    (old / "jobs.duckdb.intake").write_bytes(wal.get_wal_path(sim.home.store).read_bytes().rstrip(b"\0"))
    migrated = Simulation(old)
    assert [run.id for run in migrated.list_runs()] == ["eod", "logged"]
    migrated.close()

    def read_contents(path):
        with duckdb.connect(str(path)) as connection:
            return [connection.execute(query).fetchall() for query in ("FROM runs", "DESCRIBE runs", "FROM format")]

    assert read_contents(migrated.home.store) == read_contents(sim.home.store)
    assert migrated.home.store.read_bytes()[8:20] == sim.home.store.read_bytes()[8:20]


def test_compaction_keeps_every_record(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_COMPACT_AFTER_ROWS", 10)
    monkeypatch.setattr(store, "_MAX_LOG_BYTES", 2000)
    sim = Simulation(tmp_path)
    sim.schedule("eod", at="01:00")
    sim.submit("many", count=40)
    sim.finish_all()
    sim.submit("active")
    sim.simulate_crash()
    assert [run.state for run in sim.list_runs()] == ["Finished"] * 40 + ["Running"]
    assert sim.get_status("eod") == "New"
    sim.close()


def test_one_commit_may_hold_more_than_the_memory_limit(tmp_path, monkeypatch):
    lower_memory_limit(monkeypatch)
    open_store = store.Store(tmp_path / "jobs.duckdb")
    for number in range(100):
        open_store.blobs.put(str(number), bytes([number]) * 2**20)
    open_store.commit()
    assert open_store.blobs.get("99") == b"c" * 2**20
    open_store.close()


def test_a_long_queue_of_runs_with_many_arguments_can_be_opened_again(tmp_path, monkeypatch):
    lower_memory_limit(monkeypatch)
    sim = Simulation(tmp_path, workers=0)
    arguments = tuple(bytes([number]) * 15_000 for number in range(8))
    sim.send_request(requests.Submit("wide", "", PROGRAM, Options(), [arguments] * 500))
    sim.scheduler.checkpoint()
    sim.simulate_crash()
    sim.pool.workers = 1
    sim.run_step()
    sim.close()
    assert sim.pool.started[0].arguments == arguments


def test_a_run_or_notification_that_cannot_be_loaded_does_not_close_the_home(tmp_path):
    sim = Simulation(tmp_path)
    sim.fail(sim.submit("failed"))
    sim.send_request(requests.SuspendQueue())
    odd_id, healthy_id = sim.submit("odd", priority=7), sim.submit("healthy")
    replacements = """replace(replace(record, '"priority":7', '"priority":"x"'), '"event"', '"unheard-of"')"""
    execute_in_store(sim, f"UPDATE journal SET record = {replacements}")
    sim = Simulation(tmp_path)
    sim.send_request(requests.ResumeQueue())
    assert (sim.get_run(odd_id).state, sim.list_started_ids()) == ("Error", [healthy_id])
    assert '"priority":"x"' in sim.get_run(odd_id).error
    assert sim.list_notifications() == [("failed", "Problem")]
    sim.close()
