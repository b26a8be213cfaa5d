"""`jobdsl listen` with the `dolphindb` client, beside a plain copy of the same bytes over a loopback socket."""

import contextlib
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import pandas as pd
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

ROW_COUNT = 1_000_000
REPEATS = 7
LATENCY_REPEATS = 1000
PASSWORD = "benchmark"
COPY_HEADER = struct.Struct("<qq")  # the byte counts of the request and the response


@contextlib.contextmanager
def start_server() -> Iterator[int]:
    """Yield the port of a server on a temporary home."""
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"JOBDSL_HOME": home, "JOBDSL_BACKGROUND": "false"}
        with jobdsl.connect() as session:
            session.change_password("", PASSWORD)
        command = [sys.executable, "-m", "jobdsl", "listen", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield int(process.stdout.readline().split()[-1])
            finally:
                process.terminate()


def serve_copies(listener: socket.socket, payload: bytes) -> None:
    """Read each request on one connection of `listener`, and respond with a prefix of `payload`."""
    connection, _ = listener.accept()
    stream = connection.makefile("rb")
    while header := stream.read(COPY_HEADER.size):
        request_bytes, response_bytes = COPY_HEADER.unpack(header)
        stream.read(request_bytes)
        connection.sendall(memoryview(payload)[:response_bytes])


def main() -> None:
    import dolphindb

    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "time": np.arange(ROW_COUNT).astype("datetime64[ns]"),
            "id": generator.integers(5000, size=ROW_COUNT, dtype=np.int32),
            "price": generator.random(ROW_COUNT),
            "quantity": generator.integers(10**6, size=ROW_COUNT),
        }
    )
    payload = b"".join(frame[name].to_numpy().tobytes() for name in frame)
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve_copies, args=[listener, payload], daemon=True).start()
    connection = socket.create_connection(listener.getsockname())
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    stream = connection.makefile("rb")

    def copy_bytes(request: bytes, response_bytes: int) -> bytes:
        connection.sendall(COPY_HEADER.pack(len(request), response_bytes))
        connection.sendall(request)
        return stream.read(response_bytes)

    with start_server() as port, contextlib.closing(dolphindb.Session("127.0.0.1", port, "admin", PASSWORD)) as client:
        timings = measure_interleaved(
            {
                "Upload": lambda: client.upload({"trades": frame}),
                "Upload copy": lambda: copy_bytes(payload, 1),
                "Download": lambda: client.run("trades"),
                "Download copy": lambda: copy_bytes(b"", len(payload)),
            },
            REPEATS,
        )
        timings |= measure_interleaved(
            {'run("1")': lambda: client.run("1"), 'run("1") copy': lambda: copy_bytes(b"", 1)}, LATENCY_REPEATS
        )
    pd.testing.assert_frame_equal(timings["Download"].result, frame)
    rows = []
    for name in ("Upload", "Download", 'run("1")'):
        seconds = timings[name].median
        copy_seconds = timings[f"{name} copy"].median
        rows.append([name, *map(format_milliseconds, (seconds, copy_seconds)), f"{seconds / copy_seconds:.1f}×"])
    title = f"{ROW_COUNT:,} rows, {len(payload) / 10**6:.0f} MB"
    print_table(title, ["Work", "jobdsl listen", "Plain copy", "Time ratio"], rows)


if __name__ == "__main__":
    if sys.version_info >= (3, 15):
        print("The server benchmark needs Python 3.14, because dolphindb has no wheel for 3.15.")
    else:
        main()
