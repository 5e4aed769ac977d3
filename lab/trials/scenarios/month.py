"""A month of daily deliveries from a careless supplier. Each defect comes with the finding that it should cause."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from lab import zones

ACCOUNTS = ("A", "B", "C", "D", "E")
HEADER = "id,account,amount,booked,payer"
EASTER = (date(2026, 4, 3), date(2026, 4, 6))
DAYS = [day for n in range(1, 31) if (day := date(2026, 4, n)).weekday() < 5 and day not in EASTER]

# By day of the month: what is planted, then the status and the rule that should answer it.
PLANTED = {
    7: ("only a header", "held", "empty"),
    8: ("every amount zero", "held", "all_zero"),
    9: ("no payer at all", "held", "all_null"),
    13: ("a tenth of the records", "held", "volume"),
    14: ("cut short in transit", "held", "control_records"),
    15: ("an amount altered in transit", "held", "control_total"),
    16: ("a column renamed", "rejected", "header"),
    17: ("three faults in one record", "rejected", "max_invalid"),
    20: ("three times the records", "held", "volume"),
    21: ("a known id with a new amount", "rejected", "max_invalid"),
    22: ("a sequence number skipped", "held", "sequence"),
    23: ("one giant amount", "held", "no_giant"),
    27: ("the last file under today's date", "duplicate", None),
    28: ("nothing sent", None, None),
}


class Posting(NamedTuple):
    id: int | str
    account: str
    amount: Decimal
    booked: date | str
    payer: str


class Clock:
    """A clock that stands where it was last set, to pass to a store."""

    def __init__(self, zone: str) -> None:
        self._zone, self._now = zones.zone(zone), datetime.min.replace(tzinfo=UTC)

    def set(self, day: date, at: str) -> None:
        self._now = datetime.combine(day, time.fromisoformat(at), self._zone).astimezone(UTC)

    def __call__(self) -> datetime:
        return self._now


@dataclass(frozen=True)
class Delivery:
    day: date
    sequence: int
    postings: list[Posting]
    stated: list[Posting] | None = None  # what the control file describes, if the file changed after it was made
    header: str = HEADER

    def write(self, folder: Path, name: str | None = None) -> Path:
        """The data file and its control file. Returns the folder."""
        name, stated = name or str(self.day), self.stated or self.postings
        lines = (",".join(map(str, posting)) for posting in self.postings)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.csv").write_text("\n".join([self.header, *lines, ""]))
        control = {"records": len(stated), "total": str(sum(posting.amount for posting in stated))}
        control |= {"business_date": str(self.day), "sequence": self.sequence}
        (folder / f"{name}.control.json").write_text(json.dumps(control))
        return folder


class Day(NamedTuple):
    """What comes first, and the sound delivery. On a day with a defect the sound one follows late, if at all."""

    day: date
    first: Delivery | None
    sound: Delivery | None
    defect: str | None = None
    status: str | None = "applied"
    rule: str | None = None


def postings(day: date, count: int, draw: random.Random) -> list[Posting]:
    def cents() -> Decimal:
        return Decimal(0 if draw.random() < 0.03 else draw.randint(-5_000, 20_000)).scaleb(-2)

    def payer() -> str:
        return "" if draw.random() < 0.1 else f"payer-{day:%d}-{draw.randrange(10**6):06}"

    return [Posting(day.day * 10**8 + n, draw.choice(ACCOUNTS), cents(), day, payer()) for n in range(count)]


def spoil(sound: Delivery, defect: str, last: Delivery, draw: random.Random) -> Delivery | None:
    rows = sound.postings
    head, rest = rows[0], rows[1:]

    def of(changed: list[Posting], *, in_transit: bool = False) -> Delivery:
        return replace(sound, postings=changed, stated=rows if in_transit else None)

    ways: dict[str, Callable[[], Delivery | None]] = {
        "only a header": lambda: of([]),
        "every amount zero": lambda: of([row._replace(amount=Decimal("0.00")) for row in rows]),
        "no payer at all": lambda: of([row._replace(payer="") for row in rows]),
        "a tenth of the records": lambda: of(rows[: len(rows) // 10]),
        "cut short in transit": lambda: of(rows[:-3], in_transit=True),
        "an amount altered in transit": lambda: of([head._replace(amount=head.amount + 1), *rest], in_transit=True),
        "a column renamed": lambda: replace(sound, header=HEADER.replace("amount", "value")),
        "three faults in one record": lambda: of([head._replace(id="x", account="", booked="2026-04-31"), *rest]),
        "three times the records": lambda: of(postings(sound.day, 3 * len(rows), draw)),
        "a known id with a new amount": lambda: of([*rows, last.postings[0]._replace(amount=Decimal("999.00"))]),
        "a sequence number skipped": lambda: replace(sound, sequence=sound.sequence + 1),
        "one giant amount": lambda: of([head._replace(amount=Decimal(300 * len(rows))), *rest]),
        "the last file under today's date": lambda: of(last.postings),
        "nothing sent": lambda: None,
    }
    return ways[defect]()


def month(records: int, seed: int) -> Iterator[Day]:
    """April 2026, with about `records` postings a day."""
    draw, last = random.Random(seed), Delivery(DAYS[0], 0, [])
    for day in DAYS:
        sound = Delivery(day, last.sequence + 1, postings(day, round(records * draw.uniform(0.8, 1.2)), draw))
        if day.day not in PLANTED:
            yield Day(day, sound, sound)
        else:
            defect, status, rule = PLANTED[day.day]
            first = spoil(sound, defect, last, draw)
            if status == "duplicate":  # the repeat has used up a sequence number
                sound = replace(sound, sequence=sound.sequence + 1)
            yield Day(day, first, sound if first else None, defect, status, rule)
            if first is None:
                continue
        last = sound
