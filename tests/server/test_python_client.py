"""The `dolphindb` package from PyPI against a real server."""

import asyncio
import decimal
import sys

import numpy as np
import pandas as pd
import pytest
from listening import PASSWORD
from support import wait_until

if sys.version_info >= (3, 15):
    pytest.skip("dolphindb has no wheel for Python 3.15", allow_module_level=True)

import dolphindb

pytestmark = pytest.mark.slow


@pytest.fixture
def client(server):
    client = dolphindb.Session("127.0.0.1", server.port, "admin", PASSWORD)
    yield client
    client.close()


@pytest.fixture
def database(client, request):
    """The path of a new database whose table `bars` is partitioned by `id`."""
    path = f"dfs://{request.node.name}"
    client.run(
        f'database("{path}", HASH, [INT, 2]).createPartitionedTable(table(1:0, `id`px, [INT, DOUBLE]), `bars, `id)'
    )
    return path


def create_bars(ids, price):
    return pd.DataFrame({"id": np.array(ids, np.int32), "px": price})


def read_bars(client, database):
    return client.run(f'select * from loadTable("{database}", `bars) order by id').to_numpy().tolist()


def test_login_is_required(server):
    client = dolphindb.Session()
    assert client.connect("127.0.0.1", server.port)
    with pytest.raises(RuntimeError, match="not logged in"):
        client.run("1")
    with pytest.raises(RuntimeError, match="password is wrong"):
        client.login("admin", "wrong")
    client.login("admin", PASSWORD)
    session_id, user, address, port = client.run("getCurrentSessionAndUser()")
    assert (str(session_id), user, address) == (client.getSessionId(), "admin", "127.0.0.1")
    assert port not in (None, server.port)
    client.close()


def test_run_takes_scripts_and_functions(client, capfd):
    assert client.run("def scale(x, factor=10) { print('scaling'); return x * factor }") is None
    assert client.run("scale", np.array([1, 2])).tolist() == [10, 20]
    assert client.run("scale{, 3}", 2) == 6
    assert capfd.readouterr().out.count("scaling") == 2
    with pytest.raises(RuntimeError, match="line 2: Unknown function 'scael'"):
        client.run("1\nscael(1)")
    client.run("temporary = 1", clearMemory=True)
    assert not client.run("defined(`temporary)")


def test_a_frame_returns_unchanged(client):
    frame = pd.DataFrame(
        {
            "flag": [True, False],
            "small": np.array([1, -2], np.int16),
            "large": [2**63 - 1, -(2**63) + 1],
            "price": [0.1, np.nan],
            "single": np.array([np.nan, 1.5], np.float32),
            "text": ["数据", ""],
            "time": pd.to_datetime(["2027-01-04 09:30:00.123456789", None]),
        }
    )
    client.upload({"frame": frame})
    assert client.run("exec count(price) from frame") == 1
    pd.testing.assert_frame_equal(client.run("frame"), frame)


def test_a_refused_value_leaves_the_connection_usable(client):
    client.upload({"kept": 1})
    with pytest.raises(RuntimeError, match="Column 'px': The type DECIMAL64 is not supported"):
        client.upload({"kept": 2, "frame": pd.DataFrame({"px": [decimal.Decimal("1.25")] * 50_000})})
    assert client.run("kept") == 1


def test_fetch_size_returns_blocks(client):
    reader = client.run("table(1..20000 as id, symbol(string(1..20000)) as name)", fetchSize=8192)
    blocks = [reader.read() for _ in iter(reader.hasNext, False)]
    assert [len(block) for block in blocks] == [8192, 8192, 3616]
    assert blocks[2].iloc[-1].tolist() == [20000, "20000"]
    with pytest.raises(RuntimeError, match="must be a table"):
        client.run("1", fetchSize=8192)


def test_appender_upserter_and_load_table(client, database):
    assert dolphindb.TableAppender(database, "bars", client).append(create_bars([1, 2], 1.5)) == 2
    dolphindb.TableUpserter(database, "bars", client, key_cols=["id"]).upsert(create_bars([2, 3], 2.5))
    assert client.run(f'append!{{loadTable("{database}", `bars)}}', create_bars([4], 0.5)).shape == (0, 2)
    assert read_bars(client, database) == [[1, 1.5], [2, 2.5], [3, 2.5], [4, 0.5]]
    assert sorted(client.loadTable("bars", database).where("px > 2").toDF().id) == [2, 3]


def test_a_pool_appends_and_runs(client, database, server):
    pool = dolphindb.DBConnectionPool("127.0.0.1", server.port, 2, "admin", PASSWORD)
    try:
        assert dolphindb.PartitionedTableAppender(database, "bars", "id", pool).append(create_bars(range(4), 1.0)) == 4
        assert asyncio.run(pool.run("1 + 1")) == 2
    finally:
        pool.shutDown()
    assert read_bars(client, database) == [[index, 1] for index in range(4)]


def test_the_multithreaded_writer_inserts(client, database, server):
    writer = dolphindb.MultithreadedTableWriter(
        "127.0.0.1", server.port, "admin", PASSWORD, database, "bars", batchSize=50, threadCount=2, partitionCol="id"
    )
    for index in range(100):
        writer.insert(index, 0.5)
    writer.waitForThreadCompletion()
    assert not writer.getStatus().hasError()
    assert read_bars(client, database) == [[index, 0.5] for index in range(100)]


def test_an_asynchronous_request_gets_no_response(client, database, server):
    sender = dolphindb.Session("127.0.0.1", server.port, "admin", PASSWORD, enableASYNC=True)
    sender.run(f'tableInsert{{loadTable("{database}", `bars)}}', create_bars([1], 1.0))
    sender.close()
    assert wait_until(lambda: read_bars(client, database)) == [[1, 1]]


def test_jobs_belong_to_the_logged_in_user(client, server):
    client.run("createUser(`ann, `annPassword)")
    ann = dolphindb.Session("127.0.0.1", server.port, "ann", "annPassword")
    ann.run("def answer() { return 42 }; scheduleJob(`daily, `desc, answer, 09:00m, 2090.01.01, 2090.01.02, 'D')")
    run_id = ann.run("submitJob(`once, `desc, answer)")
    with pytest.raises(RuntimeError, match="Only an administrator"):
        ann.run("createUser(`bob, `bobPassword)")
    ann.close()
    assert client.run("getScheduledJobs(`daily)").userId.tolist() == ["ann"]
    assert client.run("getJobReturn", run_id, True) == 42
