import pytest

from jobdsl.values import are_equal

COLUMNS = {
    "BOOL": "true false",
    "CHAR": "['a', ',']",
    "SHORT": "1 -32767",
    "INT": "1 2147483647",
    "LONG": "1 9223372036854775807",
    "FLOAT": "[0.1, 3e38]",
    "DOUBLE": "[0.1 + 0.2, 1e-300]",
    "DATE": "1969.12.31 9999.12.31",
    "MONTH": "1969.12M 2024.02M",
    "TIME": "00:00:00.001 23:59:59.999",
    "MINUTE": "00:00m 23:59m",
    "SECOND": "00:00:00 23:59:59",
    "DATETIME": "1969.12.31T23:59:59 2024.01.02T03:04:05",
    "TIMESTAMP": "1969.12.31T23:59:59.999 9999.01.02T03:04:05.006",
    "NANOTIME": "00:00:00.000000001 23:59:59.999999999",
    "NANOTIMESTAMP": "1969.12.31T23:59:59.999999999 2024.01.02T03:04:05.000000006",
    "DATEHOUR": "1969.12.31T23:00:00 2024.01.02T03:00:00",
    "SYMBOL": '["000001", "平安"]',
    "STRING": '["a,\\"b\\"", "two\\nlines"]',
    "BLOB": '["a", "b"]',
    "UUID": '["5d212a78-cc48-e3b1-4235-b4d91473ee87", "9d457e79-1bed-d6c2-3612-b0d31c1881f6"]',
}
ARRAYS = ("DOUBLE", "DATE", "NANOTIMESTAMP", "SECOND")
ROUTES = {
    "stored": 'database("dfs://d", VALUE, 1..2).createTable(t, `t).append!(t); select * from loadTable("dfs://d", `t)',
    "shared": "share(select * from t, `s); select * from objByName(`s)",
    "parquet": 'parquet::saveParquet(t, "t.parquet"); parquet::loadParquet("t.parquet")',
    "text": 'saveText(t, "t.csv"); loadText("t.csv", schema=select name, typeString as type from schema(t).colDefs)',
}


@pytest.mark.parametrize("repeats", [1, 500])
@pytest.mark.parametrize("route", ROUTES)
def test_every_type_round_trips_with_its_nulls(run, route, repeats):
    columns = [f"cast({values}, {type})[0 1 2] as c{type}" for type, values in COLUMNS.items()]
    columns += [f"arrayVector(2 3 4, cast({COLUMNS[type]}, {type})[0 1 1 2]) as a{type}" for type in ARRAYS]
    original = run(f"t = table({', '.join(columns)})[take(0 1 2, {3 * repeats})]; t")
    loaded = run(ROUTES[route])
    assert (loaded.names, loaded.types) == (original.names, original.types)
    assert [name for name in loaded.names if not are_equal(loaded.get_column(name), original.get_column(name))] == []


def test_saved_text_loads_without_a_schema(run):
    type_names = [type for type in COLUMNS if type not in ("SHORT", "FLOAT", "STRING", "BLOB", "UUID")]
    original = run(f"t = table({', '.join(f'cast({COLUMNS[type]}, {type}) as c{type}' for type in type_names)}); t")
    loaded = run('saveText(t, "t.csv"); loadText("t.csv")')
    assert loaded.types == original.types
    assert are_equal(loaded, original)
