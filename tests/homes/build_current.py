"""Builds a sample home with this checkout, under the other supported version of Python.

Usage: python build_current.py HOME
"""

import sys
from pathlib import Path

import attrs
import msgspec
from values import VALUES

import jobdsl

type Sizes[T: int] = list[T]


@attrs.frozen
class Leg:
    size: int = 2


class Tick(msgspec.Struct):
    legs: Sizes[Leg]


def decode_tick[T](text: T) -> Tick:
    return repr(msgspec.json.decode(text, type=Tick)), list(decode_tick.__annotations__)


if __name__ == "__main__":
    definitions = Path(__file__).with_name("definitions.py")
    exec(compile(definitions.read_text(), definitions, "exec"))
    with jobdsl.connect(sys.argv[1]) as session:
        for name, value in VALUES.items():
            session.submit(next, iter([value]), name=name).wait(120)
        globals()["store_definitions"](session)
        session.schedule("tick", decode_tick, '{"legs": [{}]}', at="01:00", paused=True)
