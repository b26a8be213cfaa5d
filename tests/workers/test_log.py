import functools
import os
import re
import subprocess
import sys

import pytest

from jobdsl.redaction import find_secrets
from jobdsl.workers import log as logs

TIMESTAMP = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}", re.MULTILINE)


def open_log(path, save_progress=lambda _: None):
    open_file = functools.partial(os.open, path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
    return logs.Log(open_file, save_progress, "UTC", 0, find_secrets({"API_KEY": "s3cret/word"}))


@pytest.fixture
def write_log(tmp_path):
    def write_chunks(*chunks):
        log = open_log(tmp_path / "log")
        for chunk in chunks:
            log.write_output(chunk.encode() if isinstance(chunk, str) else chunk)
        log.finish_line()
        log.close()
        return TIMESTAMP.sub("T", (tmp_path / "log").read_bytes().decode())

    return write_chunks


def test_every_printed_line_has_a_timestamp_so_columns_stay_aligned(write_log):
    assert write_log("   a  b\n0  1  2", "\n", "\nend") == "T    a  b\nT 0  1  2\nT\nT end\n"


def test_a_message_starts_a_line_and_has_one_timestamp(write_log):
    assert (
        write_log("50%", logs.encode_log_message("a b\n1 2"), logs.encode_log_message("x"))
        == "T 50%\nT\na b\n1 2\nT x\n"
    )


def test_a_secret_or_a_character_may_span_chunks(write_log):
    assert write_log("key s3c", "ret%2Fword ", "é".encode()[:1], "é".encode()[1:]) == "T key <API_KEY> é\n"


def test_truncation_retains_the_last_lines_and_counts_the_removed_bytes(write_log, monkeypatch):
    monkeypatch.setattr(logs, "HEAD_BYTES", 34 * 100)
    monkeypatch.setattr(logs, "TAIL_BYTES", 2_000)
    lines = [f"{number:06}\n" for number in range(5_000)]
    write_log(*lines[:2_500])
    head, removed_bytes, tail = re.split(r"\n\[\.\.\. .*?(\d+) bytes.*\n", write_log(*lines[2_500:]).replace("T ", ""))
    assert head == "".join(lines[:100])
    assert "".join(lines).endswith(tail) and tail
    assert len(head) + int(removed_bytes) + len(tail) == 7 * 5_000


@pytest.mark.parametrize(
    "text", ["a\x1eb", "\x1fa", "\x1ea", "\x1dvariable 41", "a\rb", "1/2/2027,3\r1/3/2027,4", "a\r"]
)
def test_printed_control_characters_are_retained(write_log, text):
    assert write_log(f"{text}\n") == f"T {text}\n"


def test_invalid_utf8_is_escaped(write_log):
    assert write_log(b"caf\xe9\n") == "T caf\\xe9\n"


@pytest.mark.parametrize("text", ["word " * 50, "é" * 150], ids=["words", "multibyte"])
def test_an_overlong_line_is_broken_without_loss(write_log, monkeypatch, text):
    monkeypatch.setattr(logs, "_MAX_PARTIAL_LINE_BYTES", 100)
    data = text.encode()
    lines = write_log(*(data[start : start + 7] for start in range(0, len(data), 7))).splitlines()
    assert len(lines) > 1 and "".join(line[2:] for line in lines) == text


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (["\r  0%", "\r 50%", "\r100%", "\n", "next\n"], "T 100%\nT next\n"),
        (["1/3\r", "2/3\r", "3/3\r", "\n"], "T 3/3\r\n"),
        (["\r 50%", "\r    \r", "message\n", "\r 60%"], "T message\nT  60%\n"),
        (["\router 0", "\n", "\rinner 0", "\x1b[A", "\n", "\rinner 1", "\x1b[A", "\router 1", "\n"], "T outer 1\n"),
    ],
)
def test_a_progress_bar_leaves_one_line(write_log, chunks, expected):
    assert write_log(*chunks) == expected


def test_the_live_progress_line_is_masked_and_is_removed_at_the_end(tmp_path):
    saved = []
    log = open_log(tmp_path / "log", saved.append)
    for chunk in (b"\r1% s3cret/word", b"\r2% s3cre", b"t/word\n"):
        log.write_output(chunk)
        log.refresh()
    log.close()
    assert [TIMESTAMP.sub("T", line.decode()) for line in saved] == ["T 1% <API_KEY>", "T 2%", ""]


def test_text_that_cannot_be_written_is_retried_after_the_log_is_closed(tmp_path):
    path = tmp_path / "missing" / "log"
    log = open_log(path)
    log.write_output(b"one\ntwo\n")
    log.close()
    assert logs.flush_closed_logs()
    path.parent.mkdir()
    assert not logs.flush_closed_logs()
    assert TIMESTAMP.sub("T", path.read_text()) == "T one\nT two\n"


def test_a_forked_child_does_not_write_the_buffered_logs_of_its_parent(tmp_path):
    program = """if True:
        import os
        from jobdsl.workers import log as logs
        log = logs.Log(lambda: os.open("missing/log", os.O_RDWR | os.O_APPEND | os.O_CREAT), print, "UTC", 0, ())
        log.write("one")
        log.close()
        os.mkdir("missing")
        if os.fork():
            os.wait()
        logs.flush_closed_logs()
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert TIMESTAMP.sub("T", (tmp_path / "missing/log").read_text()) == "T one\n"
