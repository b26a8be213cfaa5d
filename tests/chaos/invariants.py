"""Compares what a home reports with the records of the clients, the bodies and the mail server."""

import re
from collections import Counter, defaultdict

from deltalake import DeltaTable

import jobdsl

RETRIED_KINDS = ("retry", "load", "report")
INJECTED_ERROR = re.compile("No space left on device|Input/output error|Too many open files")


def read_records(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def get_kind(token):
    return token.partition("-")[0]


class Invariants:
    """The checks of `directory`/home, which `session` has open and whose faults have ended."""

    def __init__(self, directory, session, messages):
        self._directory = directory
        self._session = session
        self._messages = messages
        self.runs = {run.id: run for run in session.runs()}
        self.acknowledged = dict(read_records(directory / "acknowledged"))
        self._acknowledged_runs = {
            token: self.runs[run_id] for token, run_id in self.acknowledged.items() if run_id in self.runs
        }
        # The IDs of the process and the template of each execution of a token.
        self._executions = defaultdict(list)
        for token, *pids in read_records(directory / "executed"):
            self._executions[token].append(set(pids))
        signals = read_records(directory / "signalled")
        self._signalled_pids = {pid for pid, _ in signals}
        self._killed_pids = {pid for pid, name in signals if name == "SIGKILL"}

    def list_violations(self):
        checks = [self._check_runs, self._check_refusals, self._check_slots, self._check_pipeline, self._check_table]
        return [violation for check in [*checks, self.check_alerts] for violation in check()]

    def list_unmailed_alerts(self):
        mailed_tokens = set(re.findall(r"alert-\w+-\d+x", "\n".join(self._messages)))
        return [token for token in self._acknowledged_runs if get_kind(token) == "alert" and token not in mailed_tokens]

    def check_alerts(self):
        unmailed = self.list_unmailed_alerts()
        reported = re.search(r"(\d+) notifications? could not", " ".join(self._session.status().problems))
        if len(unmailed) > (int(reported[1]) if reported else 0):
            yield f"neither mailed nor reported by status: {unmailed}"

    def _check_runs(self):
        yield from (f"lost: {token}" for token in self.acknowledged.keys() - self._acknowledged_runs.keys())
        yield from (f"stuck: {run.id} is {run.state} {run.held_by}" for run in self.runs.values() if run.active)
        for token, executions in self._executions.items():
            if get_kind(token) not in RETRIED_KINDS and len(executions) > 1:
                yield f"started twice: {token}"
        for token, run in self._acknowledged_runs.items():
            if len(self._executions[token]) > run.attempt:
                yield f"more executions than attempts: {token}"
            if run.state == "Finished":
                yield from self._check_finished_run(token, run)
            elif not run.active and not self._is_failure_explained(token, run):
                yield f"wrong outcome: {token} is {run.state} ({run.failure}): {run.error}"

    def _check_finished_run(self, token, run):
        kind = get_kind(token)
        executions = self._executions[token]
        if kind == "alert" or len(executions) < (2 if kind in ("retry", "load") else 1):
            yield f"Finished without a successful execution: {token}"
            return
        is_verbose = kind in ("task", "map")
        handle = self._session.get_run(run.id, latest=False)
        try:
            if (value := handle.result()) != token * (100 if is_verbose else 1):
                yield f"wrong value: {token} returned {value!r}"
        except jobdsl.Error as error:
            yield f"lost value: {token}: {error}"
        # The text that a template could not yet write is in its memory.
        if is_verbose and not executions[0] & self._signalled_pids and handle.log().count(f"output of {token}\n") != 1:
            yield f"wrong log: {token} has {handle.log()!r}"

    def _is_failure_explained(self, token, run):
        kind = get_kind(token)
        if run.state != "Error" or kind in RETRIED_KINDS:
            return False
        if run.failure == "died":
            # A script cannot record its process IDs.
            return kind == "table" or all(pids & self._killed_pids for pids in self._executions[token])
        if run.failure != "body" or not self._executions[token]:
            return False
        return (kind == "alert" and token in run.error) or (kind == "table" and bool(INJECTED_ERROR.search(run.error)))

    def _check_refusals(self):
        for token, *words in read_records(self._directory / "refused"):
            if "damaged" in words:
                yield f"an intact store was called damaged: {' '.join(words)}"
            if not re.search("may have|may still|may run", " ".join(words)) and any(
                run.name == token for run in self.runs.values()
            ):
                yield f"refused, but it took effect: {token}: {' '.join(words)}"

    def _check_slots(self):
        for run in self.runs.values():
            if run.name == "tick" and run.state == "Finished" and not self._executions[f"tick-{run.slot // 1_000_000}"]:
                yield f"Finished without an execution: {run.id}"
            if run.name == "tick" and run.state == "Error" and run.failure != "died":
                yield f"wrong outcome: {run.id} is an Error ({run.failure}): {run.error}"
        ticks = sorted((run.slot, run.slots) for run in self.runs.values() if run.name == "tick")
        if ticks and sum(count for _, count in ticks) != (ticks[-1][0] - ticks[0][0]) // 1_000_000 + ticks[0][1]:
            yield "a slot is not accounted for exactly once"

    def _check_pipeline(self):
        completed = [token for (token,) in read_records(self._directory / "completed")]
        for index, token in enumerate(completed):
            if get_kind(token) == "report" and token.replace("report", "load") not in completed[:index]:
                yield f"ran before its upstream job: {token}"
        counts = Counter((run.name, run.date) for run in self.runs.values() if run.name in ("load", "report"))
        for name, day in counts:
            if (counts["load", day], counts["report", day]) != (1, 1):
                yield f"{name} has {counts[name, day]} runs for {day}, or its pipeline is incomplete"

    def _check_table(self):
        (log_directory,) = self._directory.glob("home/data/**/_delta_log")
        row_counts = Counter(DeltaTable(log_directory.parent).to_pyarrow_table()["token"].to_pylist())
        yield from (f"row appended twice: {token}" for token, count in row_counts.items() if count > 1)
        for token, run in self._acknowledged_runs.items():
            if get_kind(token) == "table" and run.failure != "died" and row_counts[token] != (run.state == "Finished"):
                yield f"{row_counts[token]} rows for {token}, which is {run.state}: {run.error}"
