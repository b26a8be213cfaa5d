"""Fuzzes the request decoder under a cap on memory and CPU time. Usage: fuzz_decoder.py SEED COUNT."""

import collections
import io
import json
import random
import resource
import struct
import sys

import psutil

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.server.byte_reader import ByteReader, ProtocolError
from jobdsl.server.encoder import encode_value
from jobdsl.server.messages import read_request
from jobdsl.values.registry import load_builtins

MAX_REQUEST_BYTES = 2**20
MAX_ADDED_MEMORY_BYTES = 2**28
CPU_SECONDS_PER_INPUT = 0.002
SAMPLE_SOURCES = """
(1, 2.5, `a, NULL, blob("xy"), 2020.01.01, 5m, true, sum)
table(1 2 as a, [1.5, NULL] as b, symbol(`x`y) as c, `p`q as d, blob(`r`s) as e)
table(array(DOUBLE[]).append!([1 2, 3 4 5]) as a, uuid(["", "00112233-4455-6677-8899-aabbccddeeff"]) as b)
dict(`a`b, (1 2 3, dict(1 2, 3.5 4.5)))
(1..6$2:3).rename!(`a`b, 1 2 3)
(set(`a`b), 1:2, 1s:2s, [true, false], [1.5f], 1h 2h)
""".strip().splitlines()
BOUNDARY_INTEGERS = (0, 1, -1, 255, 65535, 2**20, 2**31 - 1, -(2**31))
TYPE_AND_FORM_BYTES = (*range(40), 68, 80, 83, 101, 145)


def mutate_request(generator, samples):
    data = bytearray(generator.choice(samples))
    for _ in range(generator.randint(1, 3)):
        index = generator.randrange(len(data))
        match generator.randrange(6):
            case 0:
                data[index] = generator.randrange(256)
            case 1 | 2:
                data[index] = generator.choice(TYPE_AND_FORM_BYTES)
            case 3:
                data[index : index + 4] = struct.pack("<i", generator.choice(BOUNDARY_INTEGERS))
            case 4:
                del data[index + 1 : index + generator.randint(2, 20)]
            case 5:
                data[index:index] = generator.choice(samples)[-generator.randint(1, 60) :]
    return bytes(data)


def decode_request(data, interpreter):
    """Return the outcome of decoding `data` and encoding its values again. Any other exception is a fault."""
    try:
        reader = ByteReader(io.BufferedReader(io.BytesIO(data)), MAX_REQUEST_BYTES)
        request = read_request(reader, interpreter.get_function)
    except ProtocolError:
        return "malformed"
    try:
        for build in request.argument_builders:
            encode_value(build())
    except ProtocolError:
        raise
    except Error:
        return "refused"
    return "accepted"


def main(seed, input_count):
    interpreter = Interpreter()
    load_builtins()  # A mutated function name may need any topic, which must be imported before the memory cap.
    header = b"API2 0 14 / 32_1_4_2__0\nvariable\nx\n1\n1"
    samples = [header + b"".join(encode_value(interpreter.run(source))) for source in SAMPLE_SOURCES]
    assert {decode_request(sample, interpreter) for sample in samples} == {"accepted"}
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + MAX_ADDED_MEMORY_BYTES,) * 2)
    resource.setrlimit(
        resource.RLIMIT_CPU, (int(process.cpu_times().user + input_count * CPU_SECONDS_PER_INPUT) + 20,) * 2
    )
    generator = random.Random(seed)
    outcomes = collections.Counter()
    for _ in range(input_count):
        data = mutate_request(generator, samples)
        try:
            outcomes[decode_request(data, interpreter)] += 1
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
