"""Parsing and formatting of durations."""

import re

_SECONDS_PER_UNIT = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT_NAMES = "s sec second m min minute h hour d day".split()


def parse_duration(value: object) -> float:
    """Return `value` in seconds. It is a number with an optional unit: s, m, h, d or w.

    >>> parse_duration("10m"), parse_duration(1.5)
    (600.0, 1.5)
    """
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", str(value).strip())):
        raise ValueError("expected a duration such as 90s, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]


def parse_rate(value: object) -> tuple[float, float]:
    """Return the count and the period in seconds of the rate `value`.

    >>> parse_rate("40/s"), parse_rate("1,000 / 15 min")
    ((40.0, 1.0), (1000.0, 900.0))
    """
    match = re.fullmatch(
        rf"(\d+(?:\.\d+)?)/(\d*)({'|'.join(_UNIT_NAMES)})s?", re.sub(r"[ _]|,(?=\d{3})", "", str(value).lower())
    )
    if not match or not float(match[1]) or not int(match[2] or 1) or match[0].endswith("ms"):
        raise ValueError('expected a positive rate such as "40/s", "600/m" or "100/15m"')
    return float(match[1]), parse_duration(f"{match[2] or 1}{match[3][0]}")


def format_duration(seconds: float) -> str:
    """Format `seconds` for display.

    >>> format_duration(0.52), format_duration(95), format_duration(7300)
    ('0.5 s', '95 s', '121 min')
    """
    if seconds >= 120:
        return f"{seconds // 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"
