"""Formats the error of a failed run.

The first line has the failing line of user code, since listings show only that.
"""

import linecache
import os
import re
import traceback
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.pickling.sources import COPY_PREFIX, is_user_file
from jobdsl.redaction import find_secrets, mask_passwords, mask_secrets

_MAX_EXCERPT_LENGTH = 100
_MAX_LAST_OUTPUT_LENGTH = 2_000
_CRASHED_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
# Sections of a `faulthandler` dump that would displace the run's own output. The log keeps them.
_NATIVE_DUMP_SECTIONS = re.compile(r"\n+(Extension modules: .*|Current thread's C stack trace.*(\n  .*)*)")
_PACKAGE_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"
_SCRIPT_ERROR = re.compile(r"([^\n]+?), line (\d+): (.*?)\n    ([^\n]+)", re.DOTALL)


def format_headline(location: str, line: int, text: str, cause: str) -> str:
    """Return a line such as `eod.py, line 3: x = 1 / n -> ZeroDivisionError: division by zero`.

    `text` is the source line. `cause` may have several lines.
    """
    # Mask before truncating, because a partial secret would not match.
    text = mask_secrets(mask_passwords(text.strip()), find_secrets(os.environ))
    if len(text) > _MAX_EXCERPT_LENGTH:
        text = f"{text[: _MAX_EXCERPT_LENGTH - 3]}..."
    return f"{location}, line {line}: {text} -> {cause}" if text else f"{location}, line {line}: {cause}"


def format_exception(error: BaseException) -> str:
    """Return a headline for `error` and its traceback without jobdsl's frames. The caller masks the result."""
    report = traceback.TracebackException.from_exception(error)
    _drop_internal_frames(report)
    cause = str(error) if isinstance(error, Error) else _format_cause(report)
    if isinstance(error, SystemExit):
        cause = f"The job exited with {error.code!r}."
    frames = [frame for frame in report.stack if is_user_file(frame.filename)]
    if isinstance(error, SyntaxError) and error.lineno and is_user_file(error.filename or "<>"):
        first_line = format_headline(_get_display_name(error.filename or ""), error.lineno, error.text or "", cause)
    elif frames:
        first_line = format_frame_headline(frames[-1], cause)
    else:
        first_line = _format_script_error(cause) if isinstance(error, Error) else cause
    if isinstance(error, Error | SystemExit):
        # The message is complete, so add only the calls that led to it.
        return f"{first_line}\n{''.join(traceback.format_list(frames))}".strip() if len(frames) > 1 else first_line
    return f"{first_line}\n{''.join(report.format())}".strip() if report.stack else first_line


def format_process_death(cause: str, last_output: str) -> str:
    """Return the error of a process that died, from `cause` and `last_output`.

    After a crash, `last_output` has a `faulthandler` dump, which supplies the failing line.
    """
    output = _NATIVE_DUMP_SECTIONS.sub("", last_output).strip()
    _, crash_marker, stack = output.rpartition("Current thread 0x")
    for filename, number in _CRASHED_FRAME.findall(stack.partition("\n\n")[0]) if crash_marker else ():
        if is_user_file(filename):
            linecache.checkcache(filename)
            cause = format_frame_headline(traceback.FrameSummary(filename, int(number), ""), cause)
            break
    return f"{cause} Its last output:\n{output[-_MAX_LAST_OUTPUT_LENGTH:]}" if output else cause


def format_command_failure(cause: str, last_output: str) -> str:
    """Return the error of a failed command. Its first line has `cause` and the last line of `last_output`."""
    if not (output := last_output.strip()[-_MAX_LAST_OUTPUT_LENGTH:]):
        return cause
    last_line = output.rpartition("\n")[2].strip()[:_MAX_EXCERPT_LENGTH]
    headline = f"{cause.removesuffix('.')}: {last_line}"
    return headline if last_line == output else f"{headline}\nIts last output:\n{output}"


def format_frame_headline(frame: traceback.FrameSummary, cause: str) -> str:
    """Return the headline for `frame`, which is in a Python file or in stored source that this process has loaded."""
    return format_headline(_get_display_name(frame.filename), frame.lineno or 0, _get_source_line(frame), cause)


def _get_display_name(filename: str) -> str:
    return Path(filename.removeprefix(COPY_PREFIX).strip("<>")).name


def _get_source_line(frame: traceback.FrameSummary) -> str:
    """Return the source line of `frame`. The whole file is redacted, since a call with a password can span lines."""
    lines = mask_passwords("".join(linecache.getlines(frame.filename))).split("\n")
    return lines[frame.lineno - 1] if frame.lineno and frame.lineno <= len(lines) else ""


def _format_cause(report: traceback.TracebackException) -> str:
    """Return the exception type and message of `report`, without the source excerpt of a SyntaxError."""
    return "".join(part for part in report.format_exception_only() if not part.startswith("  ")).strip()


def _drop_internal_frames(report: traceback.TracebackException) -> None:
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE_DIRECTORY)]
    for chained in filter(None, [report.__cause__, report.__context__, *(report.exceptions or ())]):
        _drop_internal_frames(chained)


def _format_script_error(message: str) -> str:
    """Reformat a script error `message`, which has its location and then its source line, as a headline."""
    match = _SCRIPT_ERROR.match(message)
    return (
        format_headline(_get_display_name(match[1]), int(match[2]), match[4], message[match.start(3) :])
        if match
        else message
    )
