"""Reads the service jobs in a Moqui data file, and merges them into a home."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element
from xml.parsers.expat import errors

from defusedxml import DefusedXmlException, ElementTree
from msgspec.structs import replace

from jobdsl.api.admin import BaseSession
from jobdsl.api.file_kinds import check_file_kind
from jobdsl.api.handles import JobHandle
from jobdsl.api.parameters import pack_parameters
from jobdsl.api.services import get_service_error
from jobdsl.environment import capture_environment
from jobdsl.errors import Error, NotFound
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.ids import check_name
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import Job, Options
from jobdsl.scheduling.requests import Define, GetDefinition
from jobdsl.serialization import TextParameter
from jobdsl.triggers import Cron, Schedule, to_datetime

MAX_FILE_BYTES = 64 * 2**20
_PROLOG = re.compile(rb"(\xef\xbb\xbf)?(<\?xml[^>]*>)?")
_BOOLEANS = {"y": True, "true": True, "n": False, "false": False, "": False}
_SCHEDULE_FIELDS = {"cronExpression", "fromDate", "thruDate"}


@dataclass
class Record:
    """The data for one job. Omitted fields are left unchanged, and empty fields are cleared."""

    fields: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    users: dict[str, bool] = field(default_factory=dict)


def import_jobs(session: BaseSession, path: Path) -> list[JobHandle]:
    """Merge the service jobs in `path` into the home and return their handles.

    All records are validated before any job is changed.
    """
    check_file_kind(path, [".xml"], "a Moqui XML file")
    definitions = []
    for name, record in _read_records(path).items():
        try:
            definitions.append(_build_definition(session, name, record))
        except Error as error:
            raise Error(f"{path}, job '{name}': {error}") from error
    handles = []
    for definition in definitions:
        response = session.request(definition)
        session.emit_warnings(*(f"{definition.name}: {warning}" for warning in response.notices))
        handles.append(JobHandle(session, response.view, response.change))
    if any(handle.view.next_slots and not handle.view.job.built_in for handle in handles):
        session.emit_persistence_warning()
    return handles


def _read_records(path: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for entity, fields in _iter_entities(_parse_xml(path)):
        if not (name := fields.get("jobName", "").strip()):
            raise Error(f"{path}: a {entity} record has no jobName.")
        record = records.setdefault(name, Record())
        if entity == "ServiceJob":
            record.fields |= fields
        elif entity == "ServiceJobParameter" and fields.get("parameterName"):
            record.parameters[fields["parameterName"]] = fields.get("parameterValue", "")
        elif entity == "ServiceJobUser" and fields.get("userId"):
            record.users[fields["userId"]] = fields.get("receiveNotifications", "Y").upper() != "N"
        else:
            raise Error(f"{path}, job '{name}': a {entity} record has no parameterName or userId.")
    if not records:
        raise Error(f"{path} has no moqui.service.job.ServiceJob record.")
    return records


def _parse_xml(path: Path) -> Element:
    if not path.is_file():
        raise Error(f"There is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Error(f"{path} exceeds the limit of {MAX_FILE_BYTES // 2**20} MB.")
    text = path.read_bytes().lstrip()
    try:
        try:
            return ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            if error.code != errors.codes[errors.XML_ERROR_JUNK_AFTER_DOC_ELEMENT]:
                raise
        # The file is a sequence of records without a root element.
        return ElementTree.fromstring(_PROLOG.sub(rb"\g<0><records>", text, count=1) + b"</records>")
    except DefusedXmlException:
        raise Error(f"{path} declares XML entities, which jobdsl does not read.") from None
    except ElementTree.ParseError as error:
        raise Error(f"{path} is not valid XML: {error}.") from None
    except (ValueError, LookupError) as error:
        raise Error(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None


def _iter_entities(root: Element) -> Iterator[tuple[str, dict[str, str]]]:
    related = {"parameters": "ServiceJobParameter", "users": "ServiceJobUser"}
    owners: dict[Element, str] = {}
    for element in root.iter():
        entity = _get_local_tag(element).removeprefix("moqui.service.job.")
        entity = related.get(entity, entity) if element in owners else entity
        if entity in ("ServiceJob", *related.values()):
            # A long value may be a child element instead of an attribute.
            child_fields = {_get_local_tag(child): child.text or "" for child in element if not child.attrib}
            fields = {"jobName": owners.get(element, ""), **child_fields, **element.attrib}
            owners |= dict.fromkeys(element, fields["jobName"])
            yield entity, fields


def _get_local_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _build_definition(session: BaseSession, name: str, record: Record) -> Define:
    check_name(name)
    fields = {key: value.strip() for key, value in record.fields.items()}
    existing = Job("", name, "", "service", options=Options(session.get_default_zone()))
    with contextlib.suppress(NotFound):
        # A view's `problem` also reports transient errors, which must not pause the job.
        existing = replace(session.job(name).view.job, problem=session.request(GetDefinition(name)).problem)
    if not fields and not existing.key:
        raise Error("The file has parameters or users for it, but neither the file nor the home has the job.")

    users = dict.fromkeys(existing.options.users, True) | record.users
    options = replace(
        existing.options,
        topic=fields.get("topic", existing.options.topic),
        users=tuple(user for user, is_notified in users.items() if is_notified),
        local=_parse_boolean(fields, "localOnly", existing.options.local),
    )
    imported_parameters = pack_parameters({key: TextParameter(text, text) for key, text in record.parameters.items()})
    definition = Define(
        name,
        existing.kind,
        fields.get("description", existing.description),
        None,
        options,
        if_taken="force",
        schedule=_merge_schedule(fields, existing.schedule, options.timezone),
        parameters={
            key: parameter for key, parameter in (existing.parameters | imported_parameters).items() if parameter.text
        },
        paused=_parse_boolean(fields, "paused", existing.paused),
        problem=existing.problem,
        repeat_count=_parse_repeat_count(fields["repeatCount"]) if "repeatCount" in fields else existing.repeat_count,
    )
    if "serviceName" in fields or not existing.key:
        service = fields.get("serviceName", "")
        definition.program = Program(Body("service", service.encode(), service), capture_environment())
        definition.kind, definition.fingerprint = "service", service
        definition.problem = get_service_error(service, session)
        # A job that was paused only because its service was missing resumes once the service exists.
        definition.paused = _parse_boolean(fields, "paused", existing.paused and not existing.problem)
    definition.paused = definition.paused or bool(definition.problem)
    return definition


def _merge_schedule(fields: dict[str, str], existing: Schedule | None, zone: str) -> Schedule | None:
    if _SCHEDULE_FIELDS.isdisjoint(fields):
        return existing
    if cron := fields.get("cronExpression"):
        schedule = replace(existing, trigger=Cron(cron)) if existing else Schedule(Cron(cron), zone)
    elif existing is None or cron == "":
        return None
    else:
        schedule = existing
    changes: dict[str, Any] = {}
    for name, bound in (("fromDate", "start"), ("thruDate", "end")):
        if name in fields:
            changes[bound], changes[f"{bound}_time"] = _parse_timestamp(fields[name], name, zone)
    schedule = replace(schedule, **changes)
    schedule.validate(wall_clock())
    return schedule


def _parse_timestamp(text: str, name: str, zone: str) -> tuple[date | None, time | None]:
    """Parse `text`, an ISO timestamp or, in Moqui's exports, epoch milliseconds, into a date and time in `zone`."""
    if not text:
        return None, None
    try:
        timestamp = (
            to_datetime(int(text) * 1000, zone) if len(text) > 8 and text.isdigit() else datetime.fromisoformat(text)
        )
    except ValueError, OverflowError:
        raise Error(f"{name} must be a time such as 2027-01-04 17:00:00, not '{text}'.") from None
    local = to_datetime(round(timestamp.timestamp() * 1e6), zone) if timestamp.tzinfo else timestamp
    return local.date(), local.time()


def _parse_boolean(fields: dict[str, str], name: str, default: bool) -> bool:
    if name in fields and fields[name].lower() not in _BOOLEANS:
        raise Error(f"{name} must be Y or N, not '{fields[name]}'.")
    return _BOOLEANS[fields[name].lower()] if name in fields else default


def _parse_repeat_count(text: str) -> int | None:
    if text and not re.fullmatch("[0-9]{1,15}", text):
        raise Error(f"repeatCount must be a non-negative integer, not '{text}'.")
    return int(text) if text else None
