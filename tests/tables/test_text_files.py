import csv
import gzip
import io
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobdsl import Error
from jobdsl.storage.files import csv_reader
from jobdsl.storage.files.columns import TextColumn
from jobdsl.values import are_equal, to_text

CLEAN = "sym,day,px,qty\n000001,2024.01.02,10.5,1200\n000002,2024.01.13,9.25,7\n600000,2024.02.03,1234.5,30\n"
HEADER, *ROWS = CLEAN.splitlines()
DAYS = ["2024.01.02", "2024.01.13", "2024.02.03"]


def with_days(*replacements):
    text = CLEAN
    for day, replacement in zip(DAYS, replacements, strict=True):
        text = text.replace(day, replacement)
    return text


@pytest.fixture
def load(run):
    def load(text, arguments="", name="t.csv"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(f'loadText("{name}"{arguments})')

    return load


def format_types(table):
    return " ".join(type.name for type in table.types)


def test_types_need_no_hints(load):
    table = load(CLEAN)
    assert format_types(table) == "SYMBOL DATE DOUBLE INT"
    assert list(table.get_column("sym")) == ["000001", "000002", "600000"]
    assert list(table.get_column("px")) == [10.5, 9.25, 1234.5]


FILE_VARIANTS = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": with_days("02.01.2024", "13.01.2024", "03.02.2024")
    .replace(",", ";")
    .replace("10.5", "10,5")
    .replace("9.25", "9,25")
    .replace("1234.5", "1.234,5")
    .replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("1234.5", '"1,234.5"'),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": f"\n{HEADER}\n\n{ROWS[0]}\n,,,\n   \n{ROWS[1]}\n{ROWS[2]}\n,,,\n\n",
    "title": f"Trades, as of Monday\n\n{CLEAN}",
    "padded title": f"Trades,,,\nExported,2024-02-04,,\n,,,\n{CLEAN}",
    "spare separator": CLEAN.replace("\n", ",\n"),
    "a separator after the header alone": CLEAN.replace("\n", ",\n", 1),
    "a separator after the rows alone": f"{HEADER}\n" + "".join(f"{row},\n" for row in ROWS),
    "a separator after some rows": CLEAN.replace("7\n", "7,,\n"),
    "spaces before quotes": CLEAN.replace(",1234.5", ', "1,234.5" '),
    "iso dates": with_days("2024-01-02", "2024-01-13", "2024-02-03"),
    "mixed dates": with_days("2024-01-02", "2024/1/13", "3 Feb 2024"),
    "month first": with_days("1/2/2024", "1/13/2024", "2/3/2024"),
    "day first": with_days("02/01/2024", "13/01/2024", "03/02/2024"),
    "compact dates": with_days("20240102", "20240113", "20240203"),
    "month names": with_days("02-JAN-2024", "13-jan-2024", '"February 3, 2024"'),
}


@pytest.mark.parametrize("text", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_a_file_as_people_save_it_loads_like_the_clean_one(load, text):
    loaded, clean = load(text), load(CLEAN)
    assert (loaded.names, loaded.types) == (clean.names, clean.types)
    assert are_equal(loaded, clean)


COLUMNS = {
    "whole": ["0", "-7", "", "2147483647"],
    "real": ["1e3", "", "-.5", "0.1"],
    "worded": ["1", "NA", "3", "null"],
    "day": ["2024.02.29", "1969.12.31", "", "2024.01.02"],
    "iso": ["2024-01-02 09:30:00.120", "", "1969-12-31 23:59:59.999", "2024-01-02 00:00:00.000"],
    "slashed": ["2024/01/02T09:30:00", "2037/01/02T09:30:01", "", "1902/01/02T00:00:00"],
    "fine": ["2024.01.02T09:30:00.000000001", "", "", "2024.01.02T09:30:00.999999999"],
    "micro": ["09:30:00.000001", "23:59:59.999999", "", "00:00:00.000000"],
    "minute": ["09:30", "23:59", "", "00:00"],
    "unpadded": ["9:30:00", "10:30:00", "", "0:00:01"],
    "flag": ["true", "FALSE", "", "true"],
    "sym": [" a", "a", "NULL", "e\u0301"],
    "text": ["x" * 40, "", " y ", "null"],
}


def test_a_cast_and_a_pattern_read_the_same_values(load, monkeypatch):
    text = "\n".join(",".join(row) for row in [COLUMNS, *zip(*COLUMNS.values(), strict=True)])
    by_cast = load(text)
    monkeypatch.setattr(TextColumn, "parsed_type", pa.string())
    monkeypatch.setattr(TextColumn, "_try_cast", lambda self, strings: None)
    by_pattern = load(text)
    expected = "INT DOUBLE INT DATE TIMESTAMP DATETIME NANOTIMESTAMP NANOTIME MINUTE SECOND BOOL SYMBOL STRING"
    assert format_types(by_cast) == format_types(by_pattern) == expected
    assert are_equal(by_cast, by_pattern)
    assert list(by_cast.get_column("sym")) == ["a", "a", "", "\u00e9"]


STRINGS = st.text('ab,;" \n', max_size=6).map(lambda text: f"x{text}y")
DATETIMES = st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1))


@given(
    rows=st.lists(st.tuples(STRINGS, st.integers(-(2**62), 2**62), st.floats(-1e15, 1e15), DATETIMES), min_size=1),
    date_format=st.sampled_from(["%Y-%m-%d %H:%M:%S.%f", "%Y.%m.%dT%H:%M:%S.%f", "%d %b %Y %I:%M:%S.%f %p"]),
    delimiter=st.sampled_from(",\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.sampled_from([1, 40, 2**20]),
)
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_what_pythons_csv_writes_is_read_in_blocks_of_any_size(
    load, monkeypatch, rows, date_format, delimiter, ending, quoting, block
):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block)
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([("word", "whole", "real", "at"), *((*row[:3], row[3].strftime(date_format)) for row in rows)])
    table = load(text.getvalue())
    columns = [list(table.get_column("word")), *(column.data.tolist() for column in table.columns[1:3])]
    datetimes = table.get_column("at").data.astype("M8[ns]").astype("M8[us]").tolist()
    assert list(zip(*columns, datetimes, strict=True)) == rows


def test_odd_file_names_and_compression(load):
    Path("a1.csv").write_text("other\n1\n")
    assert are_equal(load(CLEAN, name="a[1].csv"), load(gzip.compress(CLEAN.encode()), name="t.csv.gz"))


FILLER = "1,2024.01.02\n" * 100
INVALID_FILES = {
    with_days("01/02/2024", "01/03/2024", "02/03/2024"): "line 2: '01/02/2024' in the column day may have the day or",
    with_days("24.01.02", "24.01.13", "24.02.03"): "line 2: '24.01.02' in the column day has a two-digit year",
    with_days("13/01/2024", "01/14/2024", "03/02/2024"): "line 3: '01/14/2024' in the column day is not a valid DATE",
    "a;b\n1;700\n2;1.400\n": "line 3: '1.400' in the column b may have a decimal or a thousands point",
    'a,b\n1,"1,234"\n': "line 2: '1,234' in the column b may have a decimal or a thousands comma",
    f"n,day\n{FILLER}#DIV/0!,2024.01.02\n": "line 102: '#DIV/0!' in the column n is not a valid INT",
    f"n,day\n{FILLER}1,2024.02.30\n": "line 102: '2024.02.30' in the column day is not a valid DATE",
    f"n,day\n{FILLER}1,24.01.02\n": "line 102: '24.01.02' in the column day is not a valid DATE",
    f"n,day\n{FILLER}1,infinity\n": "line 102: 'infinity' in the column day is not a valid DATE",
    f"n,day\n{FILLER}1\n": "line 102: 1 fields where the table has 2",
    f"n,day\n{FILLER}1,2024.01.02,x\n": "line 102: 3 fields where the table has 2",
    f'n,day\n{FILLER}1,"2024\n': "line 102: a quote is not closed",
    "n,day,\n" + FILLER.replace("\n", ",\n") + "1,2024.01.02,x\n": "line 102: 3 fields",
    f"n,day\n{FILLER}0x1F,2024.01.02\n": "line 102: '0x1F' in the column n is not a valid INT",
    "sym,pnl\na,1.5\nb,(2.5)\nc,(3)\n": "line 3: '(2.5)' in the column pnl is not a valid DOUBLE",
    "sym,pnl\na,1.5\nb,2.5-\nc,−3\n": "line 3: '2.5-' in the column pnl is not a valid DOUBLE",
    "px,qty\nUSD,lots\n1.5,2\n2.5,3\n": "line 2: 'USD' in the column px",
    "sym,qty\nA,1\nB,2\nTotal,3\n": "line 4: 'Total' in the column sym looks like a row of totals",
    "a\nb\n银行\n".encode("gbk"): "line 3: not UTF-8",
    f"n,day\n{FILLER}".encode() + b"\xff,\n": "line 102: not UTF-8",
    "\n\n": "is empty",
    "sym,px\na,1.5\nb,inf\n": "line 3: 'inf' in the column px is not a valid DOUBLE",
    "sym,px\na,1.5\nb,1e999\n": "line 3: '1e999' in the column px is not a valid DOUBLE",
    "sym,px\na,1.5\nb,9007199254740993\n": "line 3: '9007199254740993' in the column px is not a valid DOUBLE",
    'a,b\n1,"x\n2,y\n3,"z"\n': "line 2: a quote is not closed at the field's end",
    'n,note\n1,"two\nlines"\n' + "1,x\n" * 100 + "oops,x\n": "line 104: 'oops' in the column n",
    "at\n2024-01-02T09:30:00Z\n2024-01-02T09:30:00Z\n2024-01-02T09:30:00\n": "line 4: '2024-01-02T09:30:00' in the",
    "tenor,1,2,5\nusd,4.5,4.6,4.7\neur,2.5,2.6,2.7\n": "line 1: 'tenor,1,2,5' may be a header or a row of data",
    "desk,2023\nfx,10\nrates,30\n": "Pass containHeader",
    "desk,2022,2023\nfx,1950,1960\nrates,1970,1980\n": "Pass containHeader",
    f"n,day\n{FILLER}Made at noon\n": "skipFooter for lines below it",
    "a,b\n1,2\n".encode("utf-16"): 'Pass encoding="utf-16"',
    b"PK\x03\x04\x14\x00": "is a workbook",
    "<!DOCTYPE html><p>Not found</p>\n": "is a web page",
    "desk,202401,202402\nfx,10,20\nrates,30,40\n": "line 1: 'desk,202401,202402' may be a header",
    "0,1,2\n5,25,3\n": "line 1: '0,1,2' may be a header",
}


@pytest.mark.parametrize(("text", "message"), INVALID_FILES.items(), ids=INVALID_FILES.values())
def test_invalid_or_ambiguous_input_is_located(load, text, message):
    with pytest.raises(Error) as raised:
        load(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("early", "late", "expected", "first", "last"),
    [
        ("1", "1.5", "DOUBLE", "1", "1.5"),
        ("1", "3000000000", "LONG", "1", "3000000000"),
        ("1", "-2147483648", "LONG", "1", "-2147483648"),
        ("600000", "000001", "SYMBOL", "600000", "000001"),
        ("1", "123456789012345678901", "STRING", "1", "123456789012345678901"),
        ("", "2.5", "DOUBLE", "", "2.5"),
        ("09:30", "10:00:01", "SECOND", "09:30:00", "10:00:01"),
        ("a", '"b"', "SYMBOL", "a", "b"),
        (
            "2024.01.02T09:30:00",
            "2099.01.02T09:30:00",
            "TIMESTAMP",
            "2024.01.02T09:30:00.000",
            "2099.01.02T09:30:00.000",
        ),
        ("null", "text", "SYMBOL", "", "text"),
        ("1.5", "N/A", "DOUBLE", "1.5", ""),
        ("2024.01.02", "2024.01.02 09:30:00.5", "TIMESTAMP", "2024.01.02T00:00:00.000", "2024.01.02T09:30:00.500"),
        ("9:30:00", "09:30:00.000000001", "NANOTIME", "09:30:00.000000000", "09:30:00.000000001"),
        ("2024.01.02 09:30", "2050.01.02 09:30", "TIMESTAMP", "2024.01.02T09:30:00.000", "2050.01.02T09:30:00.000"),
        ("01/02/2024", "25/02/2024", "DATE", "2024.02.01", "2024.02.25"),
        ("512345678", "45678E100", "SYMBOL", "512345678", "45678E100"),
        ("1e3", "23456E702", "SYMBOL", "1e3", "23456E702"),
        ("1.5", "007", "SYMBOL", "1.5", "007"),
        ("1.5", "007.5", "DOUBLE", "1.5", "7.5"),
        ("594918104", "38259P508", "SYMBOL", "594918104", "38259P508"),
        ("1.5", "12E3", "DOUBLE", "1.5", "12000"),
        ("4.25", ".", "DOUBLE", "4.25", ""),
        ("2024-01-02T09:30:00Z", "2024-01-02 21:30:00-05:00", "DATETIME", "2024.01.02T09:30:00", "2024.01.03T02:30:00"),
        ("20240102", "12345678", "INT", "20240102", "12345678"),
    ],
)
def test_a_late_value_decides_the_type_of_the_whole_column(load, run, early, late, expected, first, last):
    table = load("k,v\n" + f"x,{early}\n" * 100 + f"x,{late}\n")
    assert table.types[1].name == expected == run('extractTextSchema("t.csv").type[1]')
    assert list(run('string(loadText("t.csv").v)[0 100]')) == [first, last]


def test_a_column_that_only_begins_with_numbers_is_text(load):
    assert format_types(load("id\n" + "1\n" * 70 + "A7\n" * 30)) == "SYMBOL"


def test_schema_formats_positions_and_arrays(load, show):
    load("x\n1\n")
    Path("t.csv").write_text("skip me\nat|skip|day|px|bids\n93000500|x|01/02/24|1,234|[1.5;2]\n")
    show('s = table(`at`day`px`bids as name, ["TIME","DATE","DOUBLE","DOUBLE[]"] as type, 0 2 3 4 as col)')
    show('s[`format] = ["HHmmssSSS", "MM/dd/yy", ",", ""]')
    row = show('loadText("t.csv", "|", s, 1, ";", true, "[]")').splitlines()[-1]
    assert row.split() == ["09:30:00.500", "2024.01.02", "1.234", "[1.5,2]"]


def test_a_schema_rejects_values_invalid_for_its_type(load):
    with pytest.raises(Error, match=r"line 3: '2\.5' in the column n is not a valid INT"):
        load("n\n12.0\n2.5\n", ", schema=table([`n] as name, [`INT] as type)")


def test_a_schema_reads_amounts_of_money(load):
    text, schema = 'n,px\n2131,213.1\n"$2,131",-$213.1\nN/A,€ 5\n', ", schema=table(`n`px as name, `INT`DOUBLE as type)"
    assert format_types(load(text)) == "SYMBOL SYMBOL"
    assert [to_text(column) for column in load(text, schema).columns] == ["[2131,2131,]", "[213.1,-213.1,5]"]
    with pytest.raises(Error, match="'1,234' in the column px may have a decimal or a thousands comma"):
        load('n,px\n1,"€1,234"\n', schema)


def test_a_schema_follows_the_header_when_columns_move(load):
    table = load("b,a\n1,2\n", ", schema=table(`a`b as name, `INT`DOUBLE as type)")
    assert (table.get_column("a").item(0), table.get_column("b").item(0)) == (2, 1.0)


def test_headers(load):
    assert load("1,2\n3,4\n").names == ["col0", "col1"]
    assert load("1,2\n3,4\n", ", containHeader=true").names == ["c1", "c2"]
    assert load("[a],b-c!,b_c_,,价格\nx,y,z,w,v\n").names == ["c_a_", "b_c_", "b_c__2", "col3", "价格"]
    assert (len(load("a,b\n")), len(load("a::b\nx::y\n", ', "::"').names)) == (0, 2)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("2022,2023", ["c2022", "c2023"]),
        ("2023,2022", ["c2023", "c2022"]),
        ("2024-01,2024-02", ["c2024_01", "c2024_02"]),
    ],
)
@pytest.mark.parametrize("rows", ["fx,10.5,20.5\nrates,30.5,40.5\n", "fx,10,20\nrates,31,40\n"])
def test_years_and_months_above_numbers_are_a_header(load, header, names, rows):
    table = load(f"desk,{header}\n{rows}")
    assert (table.names, sum(table.columns[1].data)) == (["desk", *names], 41)


@pytest.mark.parametrize(("footer", "lines"), [("Made at 21:30||\nEnd", 2), ('Total,"1\r\n\r\n', 1), ("\nb\n\n\n", 1)])
def test_a_footer_is_skipped(load, footer, lines):
    assert are_equal(load(CLEAN + footer, f", skipFooter={lines}"), load(CLEAN))


def test_a_zone_is_converted_with_a_warning(load, context):
    context.log = (warnings := []).append
    assert to_text(load("at\n2024-07-01T09:30:00.5-04:00\n").columns[0]) == "[2024.07.01T13:30:00.500]"
    assert warnings == ["The column 'at' was converted from UTC-04:00 to UTC, because scripts have no zones."]


def test_a_zone_that_first_appears_late_gets_a_warning(load, context):
    context.log = (warnings := []).append
    load("at\n" + "2024-01-02T09:30:00+00:00\n" * 100 + "2024-07-01T09:30:00+01:00\n")
    assert warnings == ["The column 'at' was converted from UTC+01:00 to UTC, because scripts have no zones."]


def test_a_first_line_that_is_read_as_data_gets_a_warning(load, context):
    context.log = (warnings := []).append
    assert len(load("tenor,0.25,0.5\nusd,4.5,4.6\n")) == len(load("a,1\nb,2\n", ", containHeader=false")) == 2
    assert warnings == [
        "t.csv, line 1: 'tenor,0.25,0.5' was read as a row of data. If it is the header, pass containHeader=true."
    ]


def test_a_stored_load_takes_the_same_arguments(run):
    Path("t.csv").write_bytes("id,name\n1,é\n2,?\nThe end\n".encode("cp1252"))
    run('db = database("dfs://t", HASH, [INT, 1])')
    for _ in range(2):
        run('t = loadTextEx(db, `t, `id, "t.csv", skipFooter=1, nullValues="?", encoding="cp1252")')
    assert list(run("exec name from t")) == ["é", "", "é", ""]


def test_null_values_are_added_to_the_usual_ones(load):
    table = load("sym,px,n\n?,-999.00,NA\nb,1.5,2\nc,inf,?\n", ', nullValues=["?", "-999", "inf"]')
    assert [column.find_nulls().tolist() for column in table.columns] == [[1, 0, 0], [1, 0, 1], [1, 0, 1]]
    assert format_types(table) == "SYMBOL DOUBLE INT"


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8"])
def test_an_encoding(load, encoding):
    table = load("名称,px\r\n银行,1.5\r\n".encode(encoding), f', encoding="{encoding}"')
    assert (table.names, list(table.columns[0])) == (["名称", "px"], ["银行"])


def test_a_wrong_encoding_is_named(load):
    with pytest.raises(Error, match="line 3: not ascii text"):
        load("a\nb\né\n", ', encoding="ascii"')
    with pytest.raises(Error, match="no encoding 'hex'"):
        load("a\n", ', encoding="hex"')


def test_chunks_cover_a_file_whose_quoted_fields_contain_line_breaks(run):
    run('saveText(table(1..40000 as n, take(["a\\nb,\\"c\\"" + "........................."], 40000) as note), "t.csv")')
    assert run('ds = textChunkDS("t.csv", 1); size(ds)') == 2
    assert run("eqObj(mr(ds, t -> t.n, join), 1..40000)")


@pytest.mark.parametrize("columns", ["deltas(1 3 6) as a", "deltas(1 3 6) as a, prev(`x`y`z) as b"])
@pytest.mark.parametrize("delimiter", [",", "||"])
def test_a_first_row_of_nulls_is_saved_and_loaded(run, columns, delimiter):
    run(f't = table({columns}); saveText(t, "t.csv", "{delimiter}")')
    assert are_equal(run(f'loadText("t.csv", "{delimiter}").a'), run("t.a"))


def test_digits_around_an_underscore_are_no_number(load):
    with pytest.raises(Error, match="line 102: '2024_01'"):
        load("px\n" + "1.5\n" * 100 + "2024_01\n")
