"""Every command and magic that ends by itself, on a home with 100 jobs and 10,000 runs."""

import contextlib
import functools
import io
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from timing import format_milliseconds, measure_interleaved, print_table
from traitlets.config import Config

import jobdsl

COMMANDS = (
    *(
        "--version",
        "run -c 'print 1'",
        "check job.dos",
        "init project",
        "status",
        "jobs",
        "runs",
        "runs -n 10000 --json",
    ),
    *("log job", "result job", "notifications", "actions", "next job", "next --at close --calendar XNYS"),
    *("schedule job job.dos --at 17:00", "submit job.dos", "trigger job --wait", "pause job", "resume job"),
    *("backfill job --from 2024-01-01 --until 2024-12-31 --dry-run", "rerun job --date 2024-01-02", "import jobs.xml"),
    *("suspend", "unsuspend", "purge 2000-01-01", "autostart --print", "kernel install --prefix kernels"),
    "rehearse job.dos --from 2027-01-01 --until 2027-01-02",
)
MAGICS = (
    *("%dos sum 1..10", "%%dos\nselect * from table(1..1000 as n)", "%%submitJob\n1", "%%submitJob --python\n1"),
    *("%%scheduleJob cell --at 17:00\n1", "%%scheduleJob python --at 17:00 --python\n1"),
    "%scheduleJob `line, '', now, 17:00m, 2027.01.01, 2099.01.01, 'D'",
    *("%getJobMessage job", "%getJobReturn job", "%job job", "%jobs"),
)


def populate_home(session: jobdsl.Session) -> None:
    Path("job.dos").write_text("table(1..1000 as n)")
    Path("jobs.xml").write_text('<moqui.service.job.ServiceJob jobName="imported" serviceName="time.time"/>')
    for number in range(100):
        session.schedule(f"daily {number}", abs, number, at="03:00")
    session.map(abs, range(10_000))[-1].wait()
    session.get_run(session.schedule("job", "job.dos", at="17:00").run()).wait()


def run_command(arguments: list[str]) -> None:
    subprocess.run(arguments, check=True, capture_output=True)


def run_cell(shell: InteractiveShell, text: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        shell.run_cell(text).raise_error()


def main() -> None:
    with jobdsl.connect() as session:
        populate_home(session)
        program = str(Path(sys.executable).with_name("jobdsl"))
        candidates = {
            f"jobdsl {line}": functools.partial(run_command, [program, *shlex.split(line)]) for line in COMMANDS
        }
        candidates["python -c 'import pandas'"] = functools.partial(
            run_command, [sys.executable, "-c", "import pandas"]
        )
        run_cell(
            shell := InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}})),
            "%load_ext jobdsl",
        )
        candidates |= {text.partition("\n")[0]: functools.partial(run_cell, shell, text) for text in MAGICS}
        rows = [
            (name, format_milliseconds(timing.median))
            for name, timing in measure_interleaved(candidates, repeats=3).items()
        ]
    print_table("Commands and magics", ["", "Median"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ |= {"JOBDSL_HOME": f"{directory}/home", "JOBDSL_BACKGROUND": "false", "IPYTHONDIR": directory}
        main()
