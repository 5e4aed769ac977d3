"""What every layer needs in order to speak to people: counts and values in words, and the log that notices go to."""

import json
import logging
from datetime import date
from decimal import Decimal

notices = logging.getLogger("lab")


def warn(*caveats: str) -> None:
    for caveat in caveats:
        notices.warning(caveat)


def counted(count: int, one: str, many: str | None = None) -> str:
    """A count with the words that agree with it: "1 batch", "1,200 batches".

    Give `many` unless the plural only adds "s" or "es" at the end: `counted(n, "row is", "rows are")`.
    """
    regular = one + ("es" if one.endswith(("s", "x", "ch", "sh")) else "s")
    return f"{count:,} {one if count == 1 else many or regular}"


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def plain(value: object) -> str:
    """A value as it is printed: a decimal with no exponent, a time as ISO 8601."""
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, date) else str(value)


to_json = json.JSONEncoder(default=plain).encode


def printable(text: str) -> str:
    """Control characters from a file are shown as escapes, so that they cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
