"""Table features that another Delta writer enables, judged by deltalake and Polars."""

import json
import os
import struct
import time
import uuid
import zlib
from base64 import z85encode
from collections import Counter

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, TableFeatures, write_deltalake

from jobdsl import Error

CREATE = """pt = database("dfs://d", VALUE, `a`b).createPartitionedTable(
    table(1:0, `part`n`Px, [STRING, INT, DOUBLE]), `t, `part)
def put(mutable t, n) { return t.tableInsert(table(take("a b%", size(n)) as part, n as n, 2.0 * n as Px)) }"""


@pytest.fixture
def path(run, context):
    """The directory of the table `pt`, which has the rows 0 to 4."""
    run(f"{CREATE}; put(pt, 0..4)")
    return context.home / "data/d/t"


def open_table(path):
    return DeltaTable(path.as_uri())


def read_externally(path):
    return sorted(pa.table(open_table(path).scan().read_all())["n"].to_pylist())


def list_actions(path, kind):
    entries = sorted((path / "_delta_log").glob("*.json"))
    actions = [json.loads(line) for entry in entries for line in entry.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def commit_actions(path, *actions):
    entry = path / f"_delta_log/{open_table(path).version() + 1:020}.json"
    entry.write_text("\n".join(map(json.dumps, actions)))


def change_column(path, name, **entries):
    metadata = list_actions(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    column = next(column for column in schema["fields"] if column["name"] == name)
    column.update(entries | {"metadata": column["metadata"] | entries.get("metadata", {})})
    commit_actions(path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def delete_with_vector(path, row_index):
    """Mark `row_index` of the table's only file in a deletion vector file."""
    open_table(path).alter.set_table_properties({"delta.enableDeletionVectors": "true"})
    (add,) = list_actions(path, "add")
    bitmap = struct.pack("<IQI IIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, row_index)
    identifier = uuid.uuid4()
    content = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (path / f"deletion_vector_{identifier}.bin").write_bytes(content)
    location = {"storageType": "u", "pathOrInlineDv": z85encode(identifier.bytes).decode(), "offset": 1}
    vector = location | {"sizeInBytes": len(bitmap), "cardinality": 1}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": add["modificationTime"]}
    commit_actions(path, {"remove": remove}, {"add": add | {"deletionVector": vector}})


def age_files(path, day_count):
    for file in path.rglob("*"):
        os.utime(file, (time.time() - day_count * 86400,) * 2)


def test_rows_under_a_deletion_vector_are_skipped(run, path):
    delete_with_vector(path, 2)
    assert (list(run("exec n from pt")), run("size(pt)"), run("exec count(*) from pt")) == ([0, 1, 3, 4], 4, 4)
    age_files(path, 30)
    run("for (i in 5:16) put(pt, [i])")
    expected = [0, 1, *range(3, 16)]
    assert list(run("exec n from pt")) == read_externally(path) == expected
    with pytest.raises(Error, match="deletionVectors"):
        run("delete from pt where n = 0")
    run("pt.dropColumns!(`Px)")
    assert list(run("exec n from pt")) == read_externally(path) == expected


@pytest.mark.parametrize(
    "statement", ["put(pt, 7 -1)", "put(pt, [7, NULL])", "update pt set n = -n", "pt.dropColumns!(`n)"]
)
def test_a_check_constraint_rejects_the_whole_write(run, path, statement):
    open_table(path).alter.add_constraint({"positive": "n >= 0 and Px < 100"})
    with pytest.raises(Error, match="CHECK constraint 'positive'"):
        run(statement)
    run("put(pt, [5])")
    assert read_externally(path) == [*range(6)]


@pytest.mark.parametrize(
    ("entries", "statement", "message"),
    [
        ({"nullable": False}, "update pt set Px = NULL", "NOT NULL constraint of 'Px'"),
        (
            {"metadata": {"delta.invariants": '{"expression": {"expression": "Px < 20"}}'}},
            "put(pt, [10])",
            "invariant of 'Px'.* Px=20",
        ),
        ({"metadata": {"delta.generationExpression": "n * 2"}}, "update pt set n = 1", "generated column 'Px'"),
    ],
)
def test_a_column_constraint_is_enforced(run, path, entries, statement, message):
    commit_actions(path, {"protocol": {"minReaderVersion": 1, "minWriterVersion": 4}})
    change_column(path, "Px", **entries)
    with pytest.raises(Error, match=message):
        run(statement)
    run("for (i in 0:8) put(pt, [5])")
    assert read_externally(path) == [*range(5), *[5] * 8]


def test_replacing_a_shared_table_keeps_its_constraints(run, context):
    run("share table([1] as n) as s")
    path = context.home / "data/.shared/s"
    open_table(path).alter.add_constraint({"positive": "n > 0"})
    run("share keyedTable(`n, [2] as n, [2024.01.02T09:30:00.000] as at) as s; insert into s values(2, now())")
    with pytest.raises(Error, match="'positive'"):
        run("share table([-1] as n) as s")
    assert read_externally(path) == [2]
    assert "checkConstraints" in open_table(path).protocol().writer_features


@pytest.mark.parametrize("statement", ["delete from pt where n = 1", "update pt set n = 1", "pt.dropColumns!(`Px)"])
def test_an_append_only_table_accepts_only_appends(run, path, statement):
    open_table(path).alter.set_table_properties({"delta.appendOnly": "true"})
    run("for (i in 5:14) put(pt, [i])")
    with pytest.raises(Error, match=r"delta\.appendOnly"):
        run(statement)
    assert list(run("exec n from pt")) == read_externally(path) == [*range(14)]
    assert len(open_table(path).file_uris()) < 8


def test_the_change_feed_omits_compaction(run, path):
    open_table(path).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    start = open_table(path).version() + 1

    def read_changes():
        feed = pa.table(open_table(path).load_cdf(starting_version=start).read_all())
        return Counter(zip(feed["_change_type"].to_pylist(), feed["n"].to_pylist(), strict=True))

    run("for (i in 5:25) put(pt, [i])")
    assert read_changes() == {("insert", n): 1 for n in range(5, 25)}
    run("delete from pt where n > 9")
    changes = read_changes()
    assert [(n < 5) + changes["insert", n] - changes["delete", n] for n in range(25)] == [1] * 10 + [0] * 15
    sizes = {add["path"]: add["size"] for add in list_actions(path, "add")}
    assert all(remove["size"] == sizes[remove["path"]] for remove in list_actions(path, "remove"))


@pytest.mark.parametrize("feature", ["identityColumns", "icebergCompatV1", "rowTracking"])
def test_an_unsupported_writer_feature_is_named(run, path, feature):
    open_table(path).alter.add_feature(getattr(TableFeatures, feature[0].upper() + feature[1:]), True)
    for statement in ("put(pt, [5])", "pt.addColumn(`x, INT)", "pt.dropColumns!(`Px)"):
        with pytest.raises(Error, match=feature):
            run(statement)
    assert list(run("exec n from pt")) == [*range(5)]


@pytest.mark.parametrize("feature", ["typeWidening", "futureFeature"])
def test_an_unsupported_reader_feature_is_named(run, path, feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    commit_actions(path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(Error, match=f"(?i){feature}"):
        run("select * from pt")


def test_column_mapping_is_named(run, context):
    run(CREATE)
    path = context.home / "data/d/mapped"
    write_deltalake(path.as_uri(), pa.table({"_sequence": [0]}), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(Error, match="columnMapping"):
        run('select * from loadTable("dfs://d", `mapped)')


def test_a_file_without_statistics_is_counted(run, path):
    (add,) = list_actions(path, "add")
    commit_actions(path, {"add": add | {"stats": None}})
    assert run("size(pt)") == 5


def test_an_append_follows_an_external_delete(run, path):
    open_table(path).delete("n = 1")
    run("put(pt, [5])")
    assert list(run("exec n from pt")) == read_externally(path) == [0, 2, 3, 4, 5]
    assert sorted(pl.read_delta(open_table(path))["n"]) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("last_version", [38, 39])  # Versions 19 and 39 have checkpoints.
def test_a_version_is_retained_after_it_is_replaced(run, path, last_version):
    table = run(f"for (i in 1:{last_version}) put(pt, [i]); pt")
    age_files(path, 30)
    run("delete from pt where n > 0; put(pt, [1])")
    snapshot = table.store.load_snapshot_at(last_version)
    assert len(table.store.read(snapshot, list(snapshot.partitions.values()), ["n"], [])) == last_version + 4
    with pytest.raises(Error, match="vacuumed"):
        table.store.load_snapshot_at(3)
    assert not (path / f"_delta_log/{3:020}.json").exists()
