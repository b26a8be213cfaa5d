"""Functions and classes that the sample homes store by value. It runs as part of `__main__`, from Python 3.11."""

import dataclasses
import enum
from datetime import date
from typing import NamedTuple, Protocol, get_type_hints, runtime_checkable

import jobdsl


class Side(enum.Enum):
    BUY = 1


class Quote(NamedTuple):
    bid: float
    day: date | None = None


@dataclasses.dataclass
class Trade:
    size: int
    day: date | None = None
    tags: list = dataclasses.field(default_factory=list)


class Book:
    def __init__(self, size):
        self.size = size

    def get_size(self):
        return self.size


@runtime_checkable
class Sized(Protocol):
    def get_size(self) -> int: ...


def describe_definitions(day: date | None = None):
    hints = get_type_hints(Trade)
    is_sized = [isinstance(value, Sized) for value in (Book(1), 1)]
    return repr((Trade(1), Quote(1.5), Side(1))), list(hints), hints["day"] == date | None, is_sized


def read_inputs(trade, book):
    return trade.size + book.size + jobdsl.current_job().get_payload()["trade"].size


def call_argument(function):
    return function(2)


def store_definitions(session):
    """Store the definitions as results, and as the bodies, arguments and payloads of paused jobs."""
    results = {"dataclass": Trade(3), "instance": Book(4), "lambda": lambda x: 2 * x}
    for name, value in results.items():
        session.submit(next, iter([value]), name=name).wait(120)
    options = {"at": "01:00", "paused": True}
    session.schedule("definitions", describe_definitions, **options)
    session.schedule("callback", call_argument, results["lambda"], **options)
    session.schedule("inputs", read_inputs, Trade(1), Book(2), **options)
    job = session.job("inputs")
    job.set_payload({"trade": Trade(5), "book": Book(6), "lambda": results["lambda"]})
    job.commit()
