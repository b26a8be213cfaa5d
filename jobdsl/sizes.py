"""Parses and formats sizes in bytes. KB, MB, GB and TB are powers of 1000, and KiB to TiB powers of 1024."""

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    """Return the bytes in `text`, such as "400MB", "4G" or "2GiB". Raise ValueError for other text."""
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a size")
    exponent = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
    return round(float(match[1]) * (1024 if match[3] else 1000) ** exponent)


def format_exact_size(byte_count: int) -> str:
    """Format `byte_count` for `parse_size`, in the largest unit that divides it exactly."""
    for exponent, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        for base, unit in ((1000, f"{prefix}B"), (1024, f"{prefix}iB")):
            if not byte_count % base**exponent:
                return f"{byte_count // base**exponent}{unit}"
    return f"{byte_count}B"


def format_size(byte_count: int) -> str:
    """Format `byte_count` for display, rounded up to kilobytes, or to megabytes or hundredths of a gigabyte."""
    if byte_count < 10**6:
        return f"{-(-byte_count // 1000)} KB"
    return f"{byte_count / 10**6:.0f} MB" if byte_count < 10**9 else f"{byte_count / 10**9:.2f} GB"
