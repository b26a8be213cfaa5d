"""Repair of the stored records that cannot be decoded and have no placeholder, so that none closes the home.

A repaired record retains each field that can still be decoded, and takes the others from a safe fallback.
"""

import contextlib
from collections.abc import Callable

import msgspec

from jobdsl.scheduling.store import Store


class DamagedRecord(msgspec.Struct):
    """The JSON `text` of a record that was repaired. It is stored only so that nothing is deleted."""

    kind: str
    key: str
    text: str
    reason: str


class RecordRepair:
    """Loads records from a store. `repaired` lists those that it had to repair, for a notification."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.repaired: list[DamagedRecord] = []

    def load[Record: msgspec.Struct](
        self, record_type: type[Record], make_fallback: Callable[[str], Record | None]
    ) -> list[Record]:
        """Return the records of `record_type`. `make_fallback(key)` completes a damaged one; None omits it."""

        def repair(key: str, text: str, reason: str) -> Record | None:
            self.repaired.append(damaged := DamagedRecord(record_type.__name__, key, text, reason))
            self._store.put(f"{damaged.kind}/{key}", damaged)
            if (record := make_fallback(key)) is None:
                self._store.remove(key, record_type)
            else:
                _copy_intact_fields(text, record)
                self._store.put(key, record)
            return record

        return self._store.load(record_type, repair)

    def is_repaired(self, record_type: type, key: str) -> bool:
        """Return whether the record of `record_type` under `key` was repaired."""
        return any((damaged.kind, damaged.key) == (record_type.__name__, key) for damaged in self.repaired)


def _copy_intact_fields(text: str, record: msgspec.Struct) -> None:
    """Set each field of `record` that the JSON `text` has intact, or omits because it has its default."""
    fields = msgspec.structs.fields(record)
    try:
        if record.__struct_config__.array_like:
            values = dict(
                zip(record.__struct_fields__, msgspec.json.decode(text, type=list[msgspec.Raw]), strict=False)
            )
        else:
            values = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return
    for field in fields:
        if field.name in values:
            with contextlib.suppress(msgspec.DecodeError):
                setattr(record, field.name, msgspec.json.decode(values[field.name], type=field.type))
        elif record.__struct_config__.omit_defaults and field.default is not msgspec.NODEFAULT:
            setattr(record, field.name, field.default)
