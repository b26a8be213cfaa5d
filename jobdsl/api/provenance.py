"""What produced a run's value, and what changed since its baseline. `jobdsl show --date` and `%job` display both."""

import difflib
import os
import zlib
from collections.abc import Iterator, Mapping
from datetime import date
from typing import NamedTuple

from jobdsl.api.handles import RunHandle
from jobdsl.redaction import find_secrets, mask_passwords, mask_secrets
from jobdsl.scheduling.module_sources import load_source
from jobdsl.scheduling.option_table import export_options
from jobdsl.scheduling.option_types import format_option_value
from jobdsl.scheduling.records import Job, Run, TableUse, format_run_id
from jobdsl.scheduling.requests import ListJobs

_NO_CHANGE_TEXT = "Nothing: the source, modules, commit, parameters, options, packages and inputs are the same."
_MAX_LISTED_ITEMS = 20
_SHORT_HASH_LENGTH = 10


class Comparison(NamedTuple):
    """The run that another is compared with, and a line for each difference."""

    baseline: Run
    lines: list[str]

    @property
    def title(self) -> str:
        """The heading of `text`."""
        return f"Changed since {self.baseline.id}"

    @property
    def text(self) -> str:
        """The differences, or a sentence that says that there are none."""
        return "\n".join(self.lines) or _NO_CHANGE_TEXT


def describe_provenance(handle: RunHandle) -> dict[str, list[str]]:
    """Return the lines that describe the code and the inputs of the run of `handle`, for each label that has any."""
    run = handle.record()
    lines_by_label = {
        "Commit": [_format_commit(run)] if run.git_commit else [],
        "Modules": [f"{path} ({digest[:_SHORT_HASH_LENGTH]})" for path, digest in run.module_hashes.items()],
        "Runs read": _list_input_runs(handle),
        "Tables read": [f"{use.table}, {_format_table_use(use)}" for use in run.tables if use.access == "read"],
        "Tables written": [f"{use.table}, {_format_table_use(use)}" for use in run.tables if use.access != "read"],
    }
    return {label: _truncate_list(lines) for label, lines in lines_by_label.items() if lines}


def compare_with_baseline(handle: RunHandle) -> Comparison | None:
    """Compare the ended run of `handle` with `handle.previous()`. Return None if it has no baseline or did not run."""
    run = handle.record()
    if run.active or run.started is None or (baseline_handle := handle.previous()) is None:
        return None
    baseline = baseline_handle.record()
    lines = [
        *_diff_mappings("Outcome", {"": baseline.state}, {"": run.state}),
        *_diff_mappings("Date", {"": str(baseline.date)}, {"": str(run.date)}),
        *_diff_mappings("Parameter", format_parameters(baseline), format_parameters(run)),
        *_diff_mappings("Option", _format_options(baseline), _format_options(run)),
    ]
    # A run that was killed has reported nothing, and one that failed may not have reached its inputs.
    if run.packages:
        # A worker reports the imports of all jobs that it ran, so only the shared packages are compared.
        shared_names = sorted(baseline.packages.keys() & run.packages.keys())
        old_packages, new_packages = (
            {name: record.packages[name] for name in shared_names} for record in (baseline, run)
        )
        lines += _diff_mappings("Package", old_packages, new_packages)
        lines += _diff_mappings("Commit", {"": _format_commit(baseline)}, {"": _format_commit(run)})
        old_runs = ", ".join(_truncate_list(_list_input_runs(baseline_handle)))
        new_runs = ", ".join(_truncate_list(_list_input_runs(handle)))
        lines += _diff_mappings("Runs read", {"": old_runs}, {"": new_runs})
        lines += _diff_mappings("Table", _format_tables_read(baseline), _format_tables_read(run))
        lines += _diff_modules(baseline_handle, handle)
    lines += _diff_sources("Source", baseline_handle.source(), handle.source())
    return Comparison(baseline, lines)


def read_module_source(handle: RunHandle, path: str) -> str:
    """Return the source of the module at `path` as the run of `handle` imported it, with secrets masked."""
    home = handle.session.home
    source = load_source(home, handle.record().module_hashes[path])
    if source is None:
        return "(The source was not stored.)"
    secrets = find_secrets({**os.environ, **home.read_secrets()})
    return mask_secrets(mask_passwords(source.decode(errors="replace")), secrets)


def format_parameters(record: Job | Run) -> dict[str, str]:
    """Format the parameters of `record` so that a value has the same text whether it was entered as text or passed.

    An abbreviated value gets a checksum, so that different values differ.
    """
    formatted = {}
    for name, parameter in record.parameters.items():
        checksum = f" (#{zlib.crc32(parameter.packed):08x})" if "..." in parameter.text else ""
        formatted[name] = parameter.text.strip("'") + checksum
    return formatted


def _format_options(run: Run) -> dict[str, str]:
    return {name: format_option_value(value) for name, value in export_options(run.options).items()}


def _format_commit(run: Run) -> str:
    return run.git_commit[:_SHORT_HASH_LENGTH] + (", with uncommitted changes" if run.git_dirty else "")


def _list_input_runs(handle: RunHandle) -> list[str]:
    """Return the IDs of the upstream runs of the run of `handle`, and of the runs whose results it read."""
    run = handle.record()
    if not (run.inputs or run.results_read):
        return []
    job_names = {view.job.name for view in handle.session.request(ListJobs("")) if view.job.kind != "once"}
    upstream_ids = [run_input.run for run_inputs in run.inputs.values() for run_input in run_inputs]
    return [format_run_id(run_id, job_names) for run_id in dict.fromkeys([*upstream_ids, *run.results_read])]


def _format_table_use(use: TableUse) -> str:
    ranges = [_format_date_range(first, last) for first, last in use.date_ranges or ()]
    return ", ".join([f"version {use.version}", *_truncate_list(ranges)])


def _format_date_range(first: date, last: date) -> str:
    if first == date.min:
        return f"until {last}"
    if last == date.max:
        return f"from {first}"
    return str(first) if first == last else f"{first} to {last}"


def _format_tables_read(run: Run) -> dict[str, str]:
    return {use.table: _format_table_use(use) for use in reversed(run.tables) if use.access == "read"}


def _truncate_list(items: list[str]) -> list[str]:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return [*items[:_MAX_LISTED_ITEMS], f"and {omitted_count:,} more"] if omitted_count > 0 else items


def _diff_mappings(kind: str, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            yield f"{f'{kind} {name}'.strip()}: {before.get(name) or 'none'} → {after.get(name) or 'none'}"


def _diff_modules(baseline: RunHandle, handle: RunHandle) -> Iterator[str]:
    old_hashes = baseline.record().module_hashes
    new_hashes = handle.record().module_hashes
    for path in old_hashes | new_hashes:
        if path not in old_hashes or path not in new_hashes:
            yield f"Module {path}: {'newly imported' if path in new_hashes else 'not imported'}"
        elif old_hashes[path] != new_hashes[path]:
            difference = _diff_sources(
                f"Module {path}", read_module_source(baseline, path), read_module_source(handle, path)
            )
            yield from difference or [f"Module {path}: changed in a masked secret, or in its line endings"]


def _diff_sources(label: str, old: str, new: str) -> list[str]:
    difference = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=1, lineterm=""))[2:]
    return [f"{label}:", *difference] if difference else []
