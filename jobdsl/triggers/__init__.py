"""Computes when a job is due. This package does not depend on the store, on threads or on the script language.

An instant is an integer number of microseconds since the Unix epoch.
"""

from jobdsl.triggers.calendars import CalendarEnded, TradingCalendar
from jobdsl.triggers.holidays import add_holidays, read_holidays, stat_holiday_files
from jobdsl.triggers.local_timezone import get_local_timezone
from jobdsl.triggers.parsing import parse_date, parse_duration, parse_schedule
from jobdsl.triggers.schedule import Schedule, next_times
from jobdsl.triggers.types import Cron, Interval, Market, Times, Trigger
from jobdsl.triggers.zones import format_instant, get_timezone, to_datetime, to_instant

__all__ = [
    "CalendarEnded",
    "Cron",
    "Interval",
    "Market",
    "Schedule",
    "Times",
    "TradingCalendar",
    "Trigger",
    "add_holidays",
    "format_instant",
    "get_local_timezone",
    "get_timezone",
    "next_times",
    "parse_date",
    "parse_duration",
    "parse_schedule",
    "read_holidays",
    "stat_holiday_files",
    "to_datetime",
    "to_instant",
]
