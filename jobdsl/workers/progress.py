"""Reduces the redraws of a progress bar, which end with carriage returns, to its last state."""

import re

# tqdm draws a nested bar on a lower line, and then moves the cursor back up.
_NESTED_BAR = re.compile(rb"\n{1,16}(\r[^\r\n]*?)(?:\x1b\[A)+")
# A bar, followed by what may be the beginning of a nested bar.
_OPEN_BAR = re.compile(rb"(?<![^\n])\r[^\n]*+\n{1,16}(?:\r[^\r\n]*+)?\Z")
_PROGRESS = re.compile(rb"\d ?%|(?<![\d/])\d+ ?/ ?\d++(?!/)|\[\d+:\d\d")


def split_complete_lines(output: bytes, is_final: bool) -> tuple[bytes, bytes]:
    """Split `output` into complete lines and the rest, both without the overwritten states of progress bars.

    Unless `is_final`, the rest includes a last bar whose newline may belong to a nested bar.
    """
    if b"\r" not in output:
        end = output.rfind(b"\n") + 1
        return output[:end], output[end:]
    if b"\x1b[A" in output:
        output = _NESTED_BAR.sub(rb"\1", output)
    open_bar = None if is_final else _OPEN_BAR.search(output)
    end = open_bar.start() if open_bar else output.rfind(b"\n") + 1
    lines = b"\n".join(_drop_redraws(line).removeprefix(b"\r") for line in output[:end].split(b"\n"))
    return lines, b"\n".join(map(_drop_redraws, output[end:].split(b"\n")))


def _drop_redraws(line: bytes) -> bytes:
    """Return `line` without the states of a progress bar that later text overwrites.

    They are all the states of a line that starts with a carriage return, and otherwise only those that show progress.
    """
    content = line.rstrip(b"\r")
    *overwritten, last = content.split(b"\r")
    if line.startswith(b"\r"):
        retained = overwritten[:1]
    else:
        retained = [state for state in overwritten if state.strip() and not _PROGRESS.search(state)]
    return b"\r".join([*retained, last]) + line[len(content) :][:1]
