"""The common ways to write a number or a time. A cell in any other way is `Unreadable`."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import product

_CURRENCY = r"[$£€¥₹]|R\$|zł|kr|Kč|USD|EUR|GBP|CHF|PLN|SEK|NOK|DKK|CZK|HUF|CAD|AUD|NZD|SGD|INR|JPY|BRL|ZAR"
_ISO = r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-][01]\d:[0-5]\d)?)?"
_PLAIN_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"]
_ORDERS = {"dmy": ("%d", "%m"), "mdy": ("%m", "%d")}
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_EPOCH_UNITS = {"epoch": "seconds", "epoch_ms": "milliseconds", "epoch_us": "microseconds"}


class Unreadable(Exception):
    """The oracle has no opinion. The message may enter a pack, so it never quotes a cell."""


def numbers(cell: str, marks: str) -> set[Decimal]:
    """What the cell means under each of these decimal marks."""
    text = re.sub(_CURRENCY, "", cell.replace("\u2212", "-").replace("\u00a0", " "), count=1).strip()
    if negative := re.fullmatch(r"\((.*)\)|-(.*)|(.*)-", text):
        text = "".join(negative.groups(""))
    text = (text if negative else text.removeprefix("+")).strip()
    found = set()
    for mark, gap in product(marks, ",. '"):
        if gap != mark and re.fullmatch(rf"(\d+|[1-9]\d?\d?([{gap}]\d{{3}})+)([{mark}]\d+)?", text, re.ASCII):
            found.add(Decimal("-" * bool(negative) + text.replace(gap, "").replace(mark, ".")))
    return found


def moments(cell: str, form: str | None, order: str | None) -> set[datetime]:
    """What the cell means under a column's format, or else in each order of day and month that is allowed.

    Raises ValueError for a day in ISO 8601 that the calendar lacks.
    """
    if form is None and re.fullmatch(_ISO, cell, re.ASCII):
        return {datetime.fromisoformat(cell)}
    if form in _EPOCH_UNITS and re.fullmatch(r"[0-9]{1,16}", cell):
        with suppress(OverflowError):
            return {datetime(1970, 1, 1, tzinfo=UTC) + timedelta(**{_EPOCH_UNITS[form]: int(cell)})}
    if form is None and re.fullmatch(r"[0-9]{8}", cell):
        form = "%Y%m%d"
    orders = [_ORDERS[order]] if order else list(_ORDERS.values())
    days = [gap.join([*parts, year]) for parts, gap, year in product(orders, "/.-", ("%Y", "%y"))]
    found = set()
    for each in [form] if form else map("".join, product(_PLAIN_DAYS + days, _CLOCKS if ":" in cell else [""])):
        with suppress(ValueError):
            found.add(datetime.strptime(cell, each))
    return found
