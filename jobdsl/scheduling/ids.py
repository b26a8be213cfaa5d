"""Run IDs. None is issued twice, even after its run is purged.

Every ID is a stem, optionally followed by a counter, so one small record per stem covers all issued IDs.
"""

import re
import sys
import time
from collections.abc import Callable
from datetime import date

from msgspec import Struct

from jobdsl.errors import Error
from jobdsl.home import FIRST_RUN_SUFFIX, escape_file_name
from jobdsl.scheduling.record_repair import RecordRepair
from jobdsl.scheduling.store import Store

MAX_NAME_BYTES = 200
_DATED_ID = re.compile(r"(?P<name>.+)-[0-9]{8}-(?P<count>[0-9]+)")
# A name has no control characters, so the stem of its dated IDs is distinct from every other stem.
_DATED_STEM_SUFFIX = "\n"
# IDs are used as file names, and the default file system of macOS is case-insensitive.
_fold_case = str.casefold if sys.platform == "darwin" else str


class Stem(Struct, array_like=True, gc=False):
    """Whether `text` itself has been issued as an ID, and how many numbered IDs it has had. A stored record."""

    text: str
    taken: bool = False
    counter: int = 0
    # For the stem of dated IDs: the first that was issued.
    first_id: str = ""


class RunIds:
    """Issues the IDs of a home's runs."""

    def __init__(self, store: Store, repair: RecordRepair, is_job_name: Callable[[str], bool]) -> None:
        self._store = store
        self._is_job_name = is_job_name
        self._stems = {stem.text: stem for stem in repair.load(Stem, _make_fallback_stem)}

    def allocate_dated_id(self, name: str, day: date) -> str:
        """Return the next ID for a run of `name` on `day`: `load-20270104-1`, `load-20270105-2`, ..."""
        stem = self._get_stem_for_update(name + _DATED_STEM_SUFFIX)
        while True:
            candidate = f"{name}-{day.isoformat().replace('-', '')}-{stem.counter + 1}"
            is_free = self._is_free(candidate)
            stem.counter += 1
            if is_free:
                stem.first_id = stem.first_id or candidate
                return candidate

    def get_first_dated_id(self, name: str) -> str:
        """Return the first dated ID that was issued for `name`, or an empty string."""
        stem = self._stems.get(_fold_case(name + _DATED_STEM_SUFFIX))
        return stem.first_id if stem else ""

    def allocate_submission_id(self, name: str, day: date) -> str:
        """Return the next ID for a submission of `name` on `day`: `eod`, `eod20270104`, `eod20270104000`, ..."""
        dated = name + day.isoformat().replace("-", "")
        for candidate in (name, dated):
            if self._is_free(candidate):
                return self._claim_id(candidate)
        return self._allocate_numbered_id(dated)

    def allocate_job_run_id(self, name: str, day: date) -> str:
        """Return the next ID for a run of the job `name` on `day`: `eod`, `eod20270104000`, `eod001`, `eod002`, ..."""
        if not self._is_issued(name):
            return self._claim_id(name)
        stem = self._get_stem_for_update(name)
        if stem.counter:
            return self._allocate_numbered_id(name)
        stem.counter = 1
        return self._allocate_numbered_id(f"{name}{day:%Y%m%d}")

    def _claim_id(self, candidate: str) -> str:
        self._get_stem_for_update(candidate).taken = True
        return candidate

    def _allocate_numbered_id(self, text: str) -> str:
        stem = self._get_stem_for_update(text)
        while True:
            candidate = f"{text}{stem.counter:03d}"
            is_free = self._is_free(candidate)
            stem.counter += 1
            if is_free:
                return candidate

    def _is_free(self, candidate: str) -> bool:
        return not (self._is_issued(candidate) or self._is_job_name(candidate))

    def _is_issued(self, candidate: str) -> bool:
        candidate = _fold_case(candidate)
        if dated := _DATED_ID.fullmatch(candidate):
            stem = self._stems.get(dated["name"] + _DATED_STEM_SUFFIX)
            if stem and int(dated["count"]) <= stem.counter:
                return True
        if (exact := self._stems.get(candidate)) and exact.taken:
            return True
        for split_index in range(len(candidate.rstrip("0123456789")), len(candidate) - 2):
            if stem := self._stems.get(candidate[:split_index]):
                count = int(candidate[split_index:])
                if count < stem.counter and candidate[split_index:] == f"{count:03d}":
                    return True
        return False

    def _get_stem_for_update(self, text: str) -> Stem:
        text = _fold_case(text)
        stem = self._stems.get(text) or self._stems.setdefault(text, Stem(text))
        self._store.put(text, stem)
        return stem


def _make_fallback_stem(text: str) -> Stem:
    """Return a record for the stem `text` whose counter, the time in milliseconds, exceeds all that were issued."""
    return Stem(text, taken=True, counter=time.time_ns() // 1_000_000)


def check_name(name: str) -> None:
    """Raise `Error` unless `name` is valid as a job's name, and so as a file name."""
    if not name.strip():
        raise Error("A job's ID cannot be empty.")
    if not name.isprintable():
        raise Error(f"A job's ID cannot hold control characters: {name[:60]!r}.")
    if name.endswith(FIRST_RUN_SUFFIX):
        raise Error(f"A job's ID cannot end with {FIRST_RUN_SUFFIX}, which identifies a first run: {name[:60]!r}.")
    if len(name) > MAX_NAME_BYTES or len(escape_file_name(name).encode()) > MAX_NAME_BYTES:
        raise Error(f"The job ID '{name[:30]}...' is too long: as a file name it may take {MAX_NAME_BYTES} bytes.")
