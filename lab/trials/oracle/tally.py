"""An event set and its totals, in a form that adds up across files and can be compared with any pipeline's."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property
from typing import Any

from lab.trials.oracle.reading import FeedReader, Record

SEPARATOR, MISSING = "\x1f", "\x00"
EXACT = Context(prec=MAX_PREC)

Total = int | Decimal | None
Groups = dict[tuple[str, ...], tuple[int, Total]]


def spell(value: Any) -> str:
    """The one spelling of a typed value."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().removesuffix("+00:00").removesuffix("000") + "Z"
    if isinstance(value, Decimal):
        return format(value.normalize(EXACT), "f") if value else "0"
    return str(value)


def digest(lines: Iterable[bytes]) -> int:
    """The sum of the first 64 bits of each line's SHA-256. Order does not change it; a repeated line does."""
    sha256 = hashlib.sha256
    hashes = b"".join([sha256(line).digest() for line in lines])
    return sum([first for (first,) in struct.iter_unpack(">Q24x", hashes)])


def period(moment: date | None, feed: FeedReader) -> str:
    if moment is None:
        return MISSING
    day = moment.astimezone(feed.zone).date() if isinstance(moment, datetime) else moment
    text = day.isoformat()
    names = {"day": text, "month": text[:7], "quarter": f"{text[:4]}-Q{(day.month + 2) // 3}", "year": text[:4]}
    return names[feed.totals["period"]["every"]]


def add(groups: Groups, group: tuple[str, ...], count: int, amount: Total) -> None:
    """Count records into a group. A total stays missing until it meets a value."""
    before, total = groups.get(group, (0, None))
    if amount is not None:
        total = (total or 0) + amount if isinstance(amount, int) else EXACT.add(total or 0, amount)
    groups[group] = (before + count, total)


@dataclass(frozen=True)
class Tally:
    """`totals` maps the spelt values of `by` to (records, total). `lines` spells each event, unless it was streamed."""

    columns: list[str]
    by: list[str]
    events: int
    digest: int
    totals: Groups
    lines: list[str] | None = None

    @staticmethod
    def of(feed: FeedReader, records: list[Record]) -> "Tally":
        by, timed = feed.totals.get("by", []), feed.totals.get("period")
        totals: Groups = {}
        for record in records if feed.totals else ():
            when = [period(record[timed["column"]], feed)] if timed else []
            add(totals, (*(spell(record[name]) for name in by), *when), 1, record[feed.totals["sum"]])
        columns = list(records[0] if records else feed.columns)
        lines = [SEPARATOR.join([spell(record[name]) for name in columns]) for record in records]
        events = digest(line.encode() for line in lines)
        return Tally(columns, [*by, "period"] if timed else by, len(records), events, totals, lines)

    def __add__(self, other: "Tally") -> "Tally":
        """The tally of two event sets that share no event."""
        totals = dict(self.totals)
        for group, (count, total) in other.totals.items():
            add(totals, group, count, total)
        lines = None if self.lines is None or other.lines is None else self.lines + other.lines
        return Tally(self.columns, self.by, self.events + other.events, self.digest + other.digest, totals, lines)

    @cached_property
    def total_lines(self) -> list[str]:
        return [SEPARATOR.join([*group, str(count), spell(total)]) for group, (count, total) in self.totals.items()]

    @cached_property
    def totals_digest(self) -> int:
        return digest(line.encode() for line in self.total_lines)
