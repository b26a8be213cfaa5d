"""The binary object format, checked against bytes that are written by hand."""

import io
import math
import struct
import sys

import pytest
from listening import pack_request, pack_vector

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.server.byte_reader import ByteReader, ProtocolError
from jobdsl.server.decoder import Decoder
from jobdsl.server.encoder import encode_value
from jobdsl.server.messages import format_error, read_request
from jobdsl.values import codec, to_python

ONE_AND_TWO = pack_vector(4, 2, struct.pack("<2i", 1, 2))
UUID_TEXT = "00112233-4455-6677-8899-aabbccddeeff"
ENCODINGS = {
    "7": b"\x04\x00\x07\x00\x00\x00",
    "true": b"\x01\x00\x01",
    "00h": b"\x03\x00\x00\x80",
    '"é"': b"\x12\x00\xc3\xa9\x00",
    'blob("ab")': b"\x20\x00\x02\x00\x00\x00ab",
    "1970.02M": b"\x07\x00" + struct.pack("<i", 1970 * 12 + 1),
    "sum": b"\x14\x00\x00sum\x00",
    "5m": b"\x24\x00" + struct.pack("<2i", 5, 4),
    f'uuid("{UUID_TEXT}")': b"\x13\x00" + bytes.fromhex("ffeeddccbbaa99887766554433221100"),
    f'uuid(["", "{UUID_TEXT}"])': pack_vector(19, 2, bytes(16) + bytes.fromhex("ffeeddccbbaa99887766554433221100")),
    "[1.5, NULL]": pack_vector(16, 2, struct.pack("<2d", 1.5, -sys.float_info.max)),
    "[1.5f, NULL]": pack_vector(15, 2, struct.pack("<f", 1.5) + b"\xff\xff\x7f\xff"),
    '["a", "", "bc"]': pack_vector(18, 3, b"a\0\0bc\0"),
    'symbol(["x", "", "x"])': pack_vector(145, 3, struct.pack("<2i3s3i", 0, 2, b"\0x\0", 1, 0, 1)),
    "(NULL, 1 2)": pack_vector(25, 2, b"\x00\x00\x01" + ONE_AND_TWO),
    "1:2": pack_vector(4, 2, struct.pack("<2i", 1, 2), form=2),
    "set([7])": b"\x04\x04" + pack_vector(4, 1, struct.pack("<i", 7)),
    "dict(`a`b, 1 2)": b"\x04\x05" + pack_vector(18, 2, b"a\0b\0") + ONE_AND_TWO,
    "(1..2$1:2).rename!(1 2)": b"\x04\x03\x02" + ONE_AND_TWO + b"\x04\x03" + struct.pack("<4i", 1, 2, 1, 2),
    "table(1 2 as a)": b"\x00\x06" + struct.pack("<2i", 2, 1) + b"\0a\0" + ONE_AND_TWO,
    "array(INT[]).append!([1 2, [3]])": struct.pack("<BB2iHBx2I3i", 68, 1, 2, 3, 2, 4, 2, 1, 1, 2, 3),
}


def create_reader(data, max_bytes=2**24):
    return ByteReader(io.BufferedReader(io.BytesIO(data), 64), max_bytes)


def decode_object(data):
    return Decoder(create_reader(data), Interpreter().get_function).read_object()()


def encode_script(source, fetch_size=0):
    return b"".join(encode_value(Interpreter().run(source), fetch_size))


@pytest.mark.parametrize(("source", "expected"), ENCODINGS.items(), ids=list(ENCODINGS))
def test_a_value_has_the_documented_encoding(source, expected):
    assert encode_script(source) == expected
    assert b"".join(encode_value(decode_object(expected))) == expected


@pytest.mark.parametrize(
    "source",
    [
        "string(1..1000)",
        "symbol(string(1..1000))[5:7]",
        "arrayVector(1..70000 * 2, 1..140000 * 0.5)",
        "table(1:0, `a`b`c`d, [SYMBOL, UUID, INT[], BLOB])",
        "1s:2m",
    ],
)
def test_a_value_survives_a_round_trip(source):
    value = Interpreter().run(source)
    assert codec.encode(decode_object(b"".join(encode_value(value)))) == codec.encode(value)


def test_symbol_vectors_may_share_an_unordered_dictionary():
    first = pack_vector(145, 2, struct.pack("<2i5s2i", 9, 3, b"b\0\0a\0", 2, 1))
    second = pack_vector(145, 1, struct.pack("<3i", 9, 0, 0))
    assert [list(vector) for vector in decode_object(pack_vector(25, 2, first + second))] == [["a", ""], ["b"]]


def test_fetch_size_splits_a_table():
    blocks = decode_object(encode_script("table(1..5 as a)", fetch_size=2))
    assert [to_python(block).a.tolist() for block in blocks] == [[1, 2], [3, 4], [5]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x26\x00" + struct.pack("<iq", 2, 150), "DECIMAL64 is not supported"),
        (pack_vector(37, 2, struct.pack("<3i", 2, 1, 2)), "DECIMAL32 is not supported"),
        (pack_vector(39 + 64, 1, struct.pack("<iHBxB16x", 2, 1, 1, 1)), "DECIMAL128 is not supported"),
        (pack_vector(30, 1, bytes(16)), "IPADDR is not supported"),
        (b"\x1a\x01" + struct.pack("<i24x3x", 23), "Compressed columns"),
        (pack_vector(16, 2, struct.pack("<2d", 1, math.inf)), "index 1 is inf"),
        (b"\x20\x00\x01\x00\x00\x00\xff", "must be UTF-8"),
        (pack_vector(145, 1, struct.pack("<2ixi", 0, 1, 1)), "outside its dictionary"),
        (b"\x00\x06" + struct.pack("<2i", 1, 1) + b"\0px\0" + pack_vector(31, 1, bytes(16)), "Column 'px': .* INT128"),
    ],
)
def test_a_refused_value_is_read_to_its_end(data, message):
    request = read_request(create_reader(pack_request("function\nadd\n2\n1", data + ENCODINGS["7"])), None)
    with pytest.raises(Error, match=message):
        request.argument_builders[0]()
    assert request.argument_builders[1]() == 7


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pack_vector(5, 2**31 - 1, b""), "size limit"),
        (pack_vector(4, -1, b""), "negative count"),
        (b"\x20\x00\xff\xff\xff\xff", "negative size"),
        (pack_vector(18, 2, b"a\0b"), "truncated"),
        (pack_vector(25, 1, b"") * 66, "nested more than 64"),
        (b"\x00\x26", "unknown form 38"),  # a pickled table
        (pack_vector(68, 1, bytes(4)), "invalid block"),
    ],
)
def test_a_malformed_object_is_a_protocol_error(data, message):
    with pytest.raises(ProtocolError, match=message):
        decode_object(data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("[-1.7976931348623157e308]", "would read as null"),
        ("table(fromStdJson('[\"a\\\\u0000\"]') as s)", "Column 's': .* zero byte"),
        ("x = (1, `a); for (i in 1..70) { x = (x, `a) }; x", "nested more than 64"),
    ],
)
def test_an_inexact_result_is_refused(source, message):
    with pytest.raises(Error, match=message):
        encode_script(source)


def test_an_error_cannot_forge_a_response():
    assert format_error(5, "first\r\n   ^^\nOK\n") == [b"5 0 1\nfirst | OK\n"]
    assert format_error(5, "OK") == [b"5 0 1\n'OK'\n"]
