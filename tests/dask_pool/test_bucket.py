"""Stored tables in an S3 bucket."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

import jobdsl
from jobdsl.storage.tables import shared
from jobdsl.storage.tables.delta import OrderedTable
from jobdsl.values import Table, pack_column

CREATE = 'pt = database("dfs://d", VALUE, 0..1).createPartitionedTable(table(1:0, `part`n, [INT, INT]), `t, `part)'


@pytest.fixture(scope="module")
def credentials():
    """A complete set of variables, so that no client searches for credentials elsewhere."""
    variables = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [sys.executable, Path(__file__).parents[1] / "bucket_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as server:
        yield variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}"}
        server.kill()


@pytest.fixture
def home(home, credentials, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {**credentials, "JOBDSL_DATA": f"s3://tables/{tmp_path.name} 100%"}.items():
        monkeypatch.setenv(name, value)
    return home


def test_two_workers_append_at_once(session, credentials):
    def append(first):
        os.environ.update(credentials)
        run_session = jobdsl.connect()
        run_session.run('pt = loadTable("dfs://d", `t)')
        Path(f"ready{first}").touch()
        run_session.run('do { sleep(5) } while (!(exists("ready0") && exists("ready10")))')
        run_session.run(f"for (i in 0:3) pt.append!(table([0] as part, [{first} + i] as n))")
        return os.environ["WORKER"]

    session.run(CREATE)
    assert {run.result(60) for run in session.map(append, [0, 10])} == {"plain", "gpu"}
    numbers = session.run("exec n from pt").tolist()
    assert ([n for n in numbers if n < 10], [n for n in numbers if n >= 10]) == ([0, 1, 2], [10, 11, 12])


def test_a_commit_whose_response_is_lost_is_not_repeated(session, monkeypatch):
    commit = DeltaTable.create_write_transaction

    def commit_and_lose_response(*arguments, **keywords):
        monkeypatch.setattr(DeltaTable, "create_write_transaction", commit)
        commit(*arguments, **keywords)
        raise CommitFailedError

    session.run(CREATE)
    monkeypatch.setattr(DeltaTable, "create_write_transaction", commit_and_lose_response)
    assert session.run("pt.append!(table([0] as part, [1] as n)); size(pt)") == 1


def test_losing_a_race_to_create_a_table_raises_already_exists(session, monkeypatch):
    start = OrderedTable._initialize
    monkeypatch.setattr(OrderedTable, "_initialize", lambda *arguments: [start(*arguments) for _ in range(2)])
    with pytest.raises(jobdsl.Error, match="The table dfs://d/t already exists"):
        session.run(CREATE)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("JOBDSL_DATA", "s3://absent/x", "bucket does not exist"),
        ("JOBDSL_DATA", "s3://tables//x", "not an address of the form"),
        ("AWS_ALLOW_HTTP", "false", "has no TLS. Set AWS_ALLOW_HTTP"),
    ],
)
def test_a_bad_setting_is_named(home, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(jobdsl.Error, match=message):
        jobdsl.connect(home).run(CREATE)


@pytest.mark.parametrize("change", ["rename!(s, `m)", "update s set at = 2024.01.02T09:30:00.000"])
def test_changing_the_columns_of_a_shared_table_preserves_a_concurrent_append(session, monkeypatch, change):
    commit = DeltaTable.create_write_transaction

    def commit_after_concurrent_append(*arguments, **options):
        monkeypatch.setattr(DeltaTable, "create_write_transaction", commit)
        shared.find_table("s").append(Table(["n"], [pack_column([2])]))
        commit(*arguments, **options)

    session.run("share table([1] as n) as s")
    monkeypatch.setattr(DeltaTable, "create_write_transaction", commit_after_concurrent_append)
    with pytest.raises(jobdsl.Error, match="changed by another job"):
        session.run(change)
    assert session.run("select * from s").to_dict("list") == {"n": [1, 2]}
    session.run(change)
    changed = session.run("select * from s")
    assert changed.iloc[:, 0].tolist() == [1, 2]
    assert list(changed) != ["n"]
