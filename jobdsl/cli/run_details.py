"""The output of `jobdsl show` for one run."""

import textwrap

import click

from jobdsl.api.handles import RunHandle
from jobdsl.api.listing_rows import build_run_row
from jobdsl.api.provenance import compare_with_baseline, describe_provenance, format_parameters
from jobdsl.cli.output import write_fields, write_json

_SUMMARY_FIELDS = ("id", "name", "date", "status", "started", "detail")
_PROVENANCE_FIELDS = ("git_commit", "git_dirty", "module_hashes", "packages", "results_read", "tables")


def write_run_details(handle: RunHandle, as_json: bool) -> None:
    """Print what the run of `handle` used, and what changed since its baseline."""
    run = handle.record()
    row = build_run_row(run)
    comparison = compare_with_baseline(handle)
    if as_json:
        changes = comparison and {"baseline": comparison.baseline.id, "changes": comparison.lines}
        write_json(row | {name: getattr(run, name) for name in _PROVENANCE_FIELDS} | (changes or {}))
        return
    packages = ", ".join(f"{name} {version}" for name, version in run.packages.items())
    write_fields({name: row[name] for name in _SUMMARY_FIELDS} | {"parameters": format_parameters(run)})
    sections = {label: "\n".join(lines) for label, lines in describe_provenance(handle).items()}
    sections["Packages"] = packages
    if comparison:
        sections[comparison.title] = comparison.text
    for title, text in sections.items():
        if text:
            click.echo(f"\n{title}\n{textwrap.indent(text, '  ')}")
