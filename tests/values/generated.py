"""Seeded columns and frames of every type that pandas, Polars and Arrow have, with their extremes and nulls."""

import datetime as dt
import random
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

NEW_YORK = ZoneInfo("America/New_York")
STRINGS = ["a", "000001", "平安", "=1+1", 'two\nlines, "quoted"', " padded ", "nan", "\U0001f600", "2024-01-02"]
DATES = [dt.date(1, 1, 1), dt.date(1969, 12, 31), dt.date(2024, 2, 29), dt.date(9999, 12, 31)]
TIMES = [dt.time(0), dt.time(9, 30), dt.time(23, 59, 59)]
DATETIMES = [dt.datetime(1, 1, 1), dt.datetime(2024, 11, 3, 5, 30), dt.datetime(9999, 12, 31), dt.datetime.max]
DECIMALS = [Decimal("0.10"), Decimal("-12345.67"), Decimal("7100000000000000001"), Decimal("12345678901234567.89")]
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def list_integers(name):
    limits = np.iinfo(name)
    return [n for n in (limits.min, limits.max, 0, 1, -1, 100, 2**53 + 1, 2**31) if limits.min <= n <= limits.max]


def list_floats(name):
    limits = np.finfo(name)
    numbers = [0.0, -0.0, 1.5, 0.1, 1 / 3, limits.max, limits.smallest_subnormal, np.inf, -np.inf, np.nan]
    return np.array(numbers, name).tolist()


def list_timestamps(unit):
    """Return counts of `unit`: next to the epoch, both occurrences of a repeated DST hour, and the range limits."""
    seconds = [0, 1730611800, 1730615400, 1704153600, *([-(9 * 10**9), 9 * 10**9] if unit == "ns" else [253402214400])]
    return [-1, 1, *(second * PER_SECOND[unit] for second in seconds)]


def list_durations(unit):
    return [0, 1, -1, 34_200 * PER_SECOND[unit], 86_400 * PER_SECOND[unit], 9 * 10**9 * PER_SECOND[unit]]


def _list_arrow_types():
    yield from ((pa.type_for_alias(name), list_integers(name)) for name in INTEGERS)
    yield from ((pa.type_for_alias(name), list_floats(name)) for name in ("float32", "float64"))
    yield pa.float16(), list(np.array(list_floats("float16"), "float16"))
    yield from [(pa.null(), [None]), (pa.bool_(), [True, False]), (pa.date32(), DATES), (pa.date64(), DATES)]
    yield from ((type, STRINGS) for type in (pa.string(), pa.large_string(), pa.string_view()))
    yield from ((type, [b"ab", b"\xff\0"]) for type in (pa.binary(), pa.large_binary(), pa.binary(2), pa.binary_view()))
    yield from ((type, DECIMALS) for type in (pa.decimal128(38, 2), pa.decimal256(60, 20)))
    yield pa.decimal128(38, 0), [Decimal(n) for n in (7100000000000000001, 7100000000000000002, 5, 10**37)]
    yield pa.decimal128(7, 2), DECIMALS[:2]
    for unit, count in PER_SECOND.items():
        yield from (
            (pa.timestamp(unit, zone), list_timestamps(unit)) for zone in (None, "UTC", "America/New_York", "+05:30")
        )
        yield pa.duration(unit), list_durations(unit)
        yield (pa.time32 if count < 10**6 else pa.time64)(unit), [0, 1, 86_400 * count - 1]
    yield pa.dictionary(pa.int8(), pa.string()), STRINGS
    yield pa.dictionary(pa.int32(), pa.int64()), list_integers("int64")
    for make in (pa.list_, pa.large_list, pa.list_view):
        yield make(pa.int64()), [[1, None, 2**53 + 1], [-(2**63), 0], [7, 8]]
    yield pa.list_(pa.float64(), 2), [[0.1, None], [np.inf, 1.0], [2.5, 3.5]]
    yield pa.list_(pa.timestamp("us", "Asia/Tokyo")), [[0, 1], [253402214400 * 10**6, None]]
    yield pa.list_(pa.list_(pa.string())), [[["a"], []], [None]]
    yield pa.struct({"n": pa.int64(), "at": pa.time64("ns")}), [{"n": 2**53 + 1, "at": 1}, {"n": None, "at": None}]
    yield pa.map_(pa.string(), pa.int32()), [[("a", 1)], []]
    yield pa.month_day_nano_interval(), [(1, 2, 3)]


def _make_arrow_factory(type, pool):
    return lambda pick: pa.array(pick([*pool, None]), type)


ARROW = {str(type): _make_arrow_factory(type, pool) for type, pool in _list_arrow_types()} | {
    "run ends": lambda pick: pa.compute.run_end_encode(pa.array(pick([1, 2, None]), pa.int64())),
    "union": lambda pick: pa.UnionArray.from_sparse(
        pa.array(pick([0, 1]), pa.int8()), [pa.array(pick([1, 2]), pa.int64()), pa.array(pick(STRINGS), pa.string())]
    ),
}

_POLARS = {
    **{
        name.title().replace("Ui", "UI"): (getattr(pl, name.title().replace("Ui", "UI")), list_integers(name))
        for name in INTEGERS
    },
    "Int128": (pl.Int128, [2**100, -1]),
    "Float32": (pl.Float32, list_floats("float32")),
    "Float64": (pl.Float64, list_floats("float64")),
    "Boolean": (pl.Boolean, [True, False]),
    "String": (pl.String, STRINGS),
    "Binary": (pl.Binary, [b"ab", b"\xff"]),
    "Categorical": (pl.Categorical, STRINGS),
    "Enum": (pl.Enum(STRINGS[::-1]), STRINGS),
    "Decimal": (pl.Decimal(38, 2), DECIMALS),
    "Date": (pl.Date, DATES),
    "Time": (pl.Time, TIMES),
    "Null": (pl.Null, [None]),
    "List": (pl.List(pl.Int64), [[1, None], [2**53 + 1, 2]]),
    "Array": (pl.Array(pl.Float64, 2), [[0.1, 2.0], [np.inf, None]]),
    "Struct": (pl.Struct({"a": pl.Int64, "b": pl.String}), [{"a": 1, "b": "x"}, {"a": None, "b": None}]),
    **{f"Duration {unit}": (pl.Duration(unit), list_durations(unit)) for unit in ("ms", "us", "ns")},
    **{
        f"Datetime {unit} {zone}": (pl.Datetime(unit, zone), list_timestamps(unit))
        for unit in ("ms", "us", "ns")
        for zone in (None, "America/New_York")
    },
}


def _make_polars_factory(type, pool):
    if isinstance(type, pl.Datetime | pl.Duration):
        return lambda pick: pl.Series(pick([*pool, None]), dtype=pl.Int64).cast(type)
    return lambda pick: pl.Series(pick([*pool, None]), dtype=type)


POLARS = {name: _make_polars_factory(*parts) for name, parts in _POLARS.items()}

OBJECTS = {
    "text": [*STRINGS, None],
    "text and NaN": [*STRINGS, np.nan],
    "dates": [*DATES, None],
    "dates and datetimes": [dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 9, 30)],
    "datetimes": [*DATETIMES, None],
    "zones": [
        dt.datetime(2024, 11, 3, 1, 30, fold=fold, tzinfo=zone) for fold in (0, 1) for zone in (NEW_YORK, dt.UTC)
    ],
    "times": [*TIMES, dt.time(1, 2, 3, 4), None],
    "decimals": [*DECIMALS, None],
    "numbers": [2**53 + 1, 0.5, 3, None],
    "huge": [2**64, -(2**63), 1],
    "mixed": [1, "1", True, 2.5, None, b"x"],
    "lists": [[1, 2], [2**53 + 1, None], [0.5, 1.5], None],
    "records": [{"a": 1}, {"b": (1, 2)}, None],
    "UUIDs": [UUID(int=1), UUID(int=2**127), None],
    "pandas": [pd.Timestamp("2024-01-02 03:04:05.000000006"), pd.NaT, pd.NA, pd.Period("2024Q1"), pd.Timedelta(1)],
}


def _make_time_factory(kind, unit, pool):
    return lambda pick: pd.Series(np.array(pick([*pool, -(2**63)]), np.int64).view(f"{kind}8[{unit}]"))


def _make_zoned_factory(unit, zone):
    return lambda pick: (
        _make_time_factory("M", unit, list_timestamps(unit)[:-1])(pick).dt.tz_localize("UTC").dt.tz_convert(zone)
    )


def _make_series_factory(dtype, pool):
    return lambda pick: pd.Series(pick(pool), dtype=dtype)


def _make_masked_factory(name, pool):
    dtype = name.title().replace("Ui", "UI")
    return lambda pick: pd.Series(pd.array(pool, dtype).take(pick(range(-1, len(pool))), allow_fill=True))


def _make_categorical_factory(labels, ordered=False):
    return lambda pick: pd.Series(
        pd.Categorical.from_codes(np.array(pick(range(-1, len(labels))), int), labels, ordered)
    )


def _make_arrow_backed_factory(make):
    return lambda pick: pd.Series(pd.arrays.ArrowExtensionArray(make(pick)))


PANDAS = {
    **{name: _make_series_factory(name, list_integers(name)) for name in INTEGERS},
    **{name: _make_series_factory(name, list_floats(name)) for name in ("float16", "float32", "float64")},
    **{f"masked {name}": _make_masked_factory(name, np.array(list_integers(name), name)) for name in INTEGERS},
    **{f"masked {name}": _make_masked_factory(name, list_floats(name)) for name in ("float32", "float64")},
    "bool": _make_series_factory(bool, [True, False]),
    "boolean": _make_series_factory("boolean", [True, False, None]),
    "complex": _make_series_factory(complex, [1 + 2j, 0.1j]),
    **{name: _make_series_factory(name, [*STRINGS, None]) for name in ("string[python]", "string[pyarrow]")},
    "inferred text": lambda pick: pd.Series(["a", *pick([*STRINGS, None])])[1:].reset_index(drop=True),
    **{f"datetime {unit}": _make_time_factory("M", unit, list_timestamps(unit)) for unit in PER_SECOND},
    **{f"timedelta {unit}": _make_time_factory("m", unit, list_durations(unit)) for unit in PER_SECOND},
    **{
        f"{unit} in {zone}": _make_zoned_factory(unit, zone)
        for unit in PER_SECOND
        for zone in ("UTC", "America/New_York", "+05:30")
    },
    "dateutil zone": _make_zoned_factory("ns", dateutil.tz.tzoffset("CET", 3600)),
    **{
        f"period {f}": _make_series_factory(f"period[{f}]", ["2024-01-31", "1969-12-31", None])
        for f in ("M", "D", "Q-MAR", "W", "h")
    },
    "intervals": _make_series_factory("interval[float64, left]", [pd.Interval(0.5, 2.0, "left"), None]),
    "text categories": _make_categorical_factory(STRINGS, ordered=True),
    "number categories": _make_categorical_factory([2**53 + 1, 3]),
    "bands": _make_categorical_factory(pd.interval_range(0, 30, 3), ordered=True),
    "sparse": _make_series_factory(pd.SparseDtype(float, 0.0), [0.0, 1.5, np.nan]),
    **{f"objects: {name}": _make_series_factory(object, pool) for name, pool in OBJECTS.items()},
    **{
        f"arrow {name}": _make_arrow_backed_factory(ARROW[name])
        for name in ("int64", "string", "decimal128(38, 2)", "date32[day]")
    },
}

INDEXES = [
    lambda n: pd.RangeIndex(n),
    lambda n: pd.RangeIndex(2020, 2020 + 2 * n, 2, name="year"),
    lambda n: pd.period_range("2024-01", periods=n, freq="M", name="month"),
    lambda n: pd.date_range("2024-03-08", periods=n, freq="B", tz="America/New_York"),
    lambda n: pd.date_range("2024-12-23", periods=n, freq=pd.offsets.CDay(holidays=["2024-12-25"])),
    lambda n: pd.timedelta_range("9h", periods=n, freq="90min"),
    lambda n: pd.interval_range(0, periods=n),
    lambda n: pd.CategoricalIndex(["b"] * n, ["b", "a"], ordered=True),
    lambda n: pd.MultiIndex.from_arrays([["x", None, "y"][:n] + ["z"] * (n - 3), range(n)], names=["key", None]),
    lambda n: pd.Index([(number, "t") for number in range(n)], tupleize_cols=False, dtype=object),
]


def make_sampler(seed, size):
    """Return a function that draws `size` items from a pool.

    Each `seed` uses a different subset of the pool, so that one extreme value does not mask the others.
    """
    rng = random.Random(seed)
    return lambda pool: rng.choices(rng.sample(list(pool), rng.randint(1, len(pool))), k=size)


def generate_single_columns(seed, size):
    """Yield a label and a table with the single column `x`, for each type of each library."""
    for name, make in PANDAS.items():
        yield f"pandas {name}", make(make_sampler(f"{seed}{name}", size)).to_frame("x")
    for name, make in POLARS.items():
        yield f"Polars {name}", make(make_sampler(f"{seed}{name}", size)).to_frame("x")
    for name, make in ARROW.items():
        yield f"Arrow {name}", pa.table({"x": make(make_sampler(f"{seed}{name}", size))})


def generate_wide_tables(seed, size):
    """Yield tables with a column of each type, and a pandas frame and series for each kind of index."""
    pick = make_sampler(seed, size)
    yield pa.table({name: make(pick) for name, make in ARROW.items()})
    yield pl.DataFrame({name: make(pick) for name, make in POLARS.items()})
    frame = pd.DataFrame({name: make(pick) for name, make in PANDAS.items()})
    yield frame
    rng = random.Random(seed)
    for make_index in INDEXES:
        part = frame.iloc[:, rng.sample(range(frame.shape[1]), 4)]
        yield part.set_axis(make_index(size)).set_axis(rng.choice(INDEXES)(4), axis=1)
        yield part.iloc[:, 0].set_axis(make_index(size))
