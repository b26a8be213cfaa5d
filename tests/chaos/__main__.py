"""Run the chaos harness and print its report. Usage: PYTHONPATH=tests python -m chaos --faults 1000 --seed 1"""

import json
import shutil
import tempfile
from pathlib import Path

import click

from chaos.harness import run_chaos_test


@click.command(help=__doc__)
@click.option("--faults", "fault_count", default=1000)
@click.option("--seed", default=1)
def main(fault_count, seed):
    directory = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    click.echo(f"Running in {directory}, which is retained if an invariant is violated.", err=True)
    report = run_chaos_test(directory, fault_count, seed)
    click.echo(json.dumps(report, indent=1))
    if report["violations"]:
        raise SystemExit(1)
    shutil.rmtree(directory)


main()
