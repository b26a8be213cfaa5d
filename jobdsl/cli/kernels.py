"""The command that installs the Jupyter kernel."""

import sys

import click

from jobdsl.cli.app import main


@main.group()
def kernel() -> None:
    """Manage the Jupyter kernel for the script language."""


@kernel.command(epilog="\b\nExamples:\n  jobdsl kernel install\n  jobdsl kernel install --sys-prefix")
@click.option("--user", is_flag=True, help="For your account. This is the default.")
@click.option("--sys-prefix", is_flag=True, help="For this Python environment.")
@click.option("--prefix", metavar="DIR", help="Under DIR/share/jupyter.")
def install(user: bool, sys_prefix: bool, prefix: str | None) -> None:
    """Register the kernel with Jupyter."""
    from jobdsl_kernel import spec

    if user + sys_prefix + bool(prefix) > 1:
        raise click.UsageError("Specify only one of --user, --sys-prefix and --prefix.")
    prefix = sys.prefix if sys_prefix else prefix or None
    click.echo(f"Installed the kernel '{spec.NAME}' in {spec.install(user=not prefix, prefix=prefix)}")
