"""The rules of delivery, in memory. The only state is the list of deliveries in force; all else is recomputed."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.trials.oracle.reading import Feed, Record, Row, Unreadable
from lab.trials.oracle.tally import Tally

Source = str | Path | bytes
Transform = Callable[[Record], Record | None]
Values = tuple[Any, ...]


@dataclass(frozen=True)
class Delivery:
    status: str
    records: int
    accepted: int = 0
    duplicates: int = 0
    invalid: int = 0
    conflicts: int = 0
    withheld: int = 0


@dataclass(frozen=True)
class Batch:
    data: bytes
    rows: list[Row]
    overlap: str


@dataclass(frozen=True)
class Sorting:
    """A batch's valid records, sorted against what is already held."""

    new: list[Values]
    duplicates: int
    conflicts: int


class Oracle:
    """One feed. The contract is TOML text or a `Path`; a source is a file's path or its bytes."""

    def __init__(self, contract: str | Path) -> None:
        self.feed = Feed(contract)
        self._batches: list[Batch] = []
        self._held: list[Values] = []

    def deliver(self, source: Source, supersedes: Source | None = None) -> Delivery:
        """Judge a file by the contract's policy, and apply it if it passes. A refusal changes nothing."""
        return self._take(source, supersedes, self.feed.policy.get("overlap", "hold"), released=False)

    def release(self, source: Source, overlap: str | None = None) -> Delivery:
        """Apply a file that somebody has vouched for. Its failed records are still set aside."""
        return self._take(source, None, overlap or self.feed.policy.get("overlap", "hold"), released=True)

    def withdraw(self, source: Source) -> None:
        """Hold what would be held had this file never been applied."""
        self._batches = self._without(source)
        self._held = self._fold(self._batches)

    def events(self, transform: Transform | None = None) -> list[Record]:
        """The accepted records. `transform` restates an output version's rule in Python; None drops the record."""
        if self.feed.transforms and transform is None:
            raise Unreadable("The oracle does not run a contract's transformation; it needs its own statement of it.")
        records = [dict(zip(self.feed.columns, values, strict=True)) for values in self._held]
        return records if transform is None else [out for each in records if (out := transform(each)) is not None]

    def tally(self, transform: Transform | None = None) -> Tally:
        return Tally.of(self.feed, self.events(transform))

    def _without(self, source: Source) -> list[Batch]:
        data = _bytes(source)
        return [batch for batch in self._batches if batch.data != data]

    def _fold(self, batches: list[Batch]) -> list[Values]:
        held: list[Values] = []
        for place, batch in enumerate(batches):
            new = self._sort(batch, held, batches[:place]).new
            held = new if self.feed.replaces else held + new
        return held

    def _take(self, source: Source, supersedes: Source | None, overlap: str, released: bool) -> Delivery:
        data = _bytes(source)
        batch = Batch(data, self.feed.read(data), overlap)
        earlier = self._batches if supersedes is None else self._without(supersedes)
        held = self._held if supersedes is None else self._fold(earlier)
        records, invalid = len(batch.rows), sum(row.record is None for row in batch.rows)
        found = self._sort(batch, held, earlier)
        failed = {"invalid": invalid, "conflicts": found.conflicts}
        valid = records - invalid - found.conflicts
        if any(each.data == data for each in (earlier[-1:] if self.feed.replaces else earlier)):
            return Delivery("duplicate", records, duplicates=valid, **failed)
        if not released and (refusal := self._refusal(batch, found, held, earlier)):
            return Delivery(refusal, records, withheld=valid, **failed)
        if self.feed.replaces and earlier and Counter(found.new) == Counter(held):
            return Delivery("duplicate", records, duplicates=valid, **failed)
        self._batches = [*earlier, batch]
        self._held = found.new if self.feed.replaces else held + found.new
        status = "duplicate" if found.duplicates and not found.new else "applied"
        return Delivery(status, records, len(found.new), found.duplicates, **failed)

    def _key(self, values: Values) -> Values:
        return tuple(value for name, value in zip(self.feed.columns, values, strict=True) if name in self.feed.key)

    def _sort(self, batch: Batch, held: list[Values], earlier: list[Batch]) -> Sorting:
        rows = _valid(batch)
        if self.feed.replaces:
            held, earlier = [], []
        if not self.feed.key:
            if _resaved(batch, earlier):
                return Sorting([], len(rows), 0)
            known = Counter(() if batch.overlap == "new" else held)
            new = list((Counter(values for values, _ in rows) - known).elements())
            return Sorting(new, len(rows) - len(new), 0)
        payloads = {self._key(values): values for values in held}
        claims = defaultdict(list)
        for row in rows:
            claims[self._key(row[0])].append(row)
        new, conflicts = [], 0
        for key, claim in claims.items():
            values = claim[0][0]
            if len(set(claim)) > 1 or payloads.get(key, values) != values:
                conflicts += len(claim)
            elif key not in payloads:
                new.append(values)
        return Sorting(new, len(rows) - len(new) - conflicts, conflicts)

    def _refusal(self, batch: Batch, found: Sorting, held: list[Values], earlier: list[Batch]) -> str | None:
        feed, records = self.feed, [row.record for row in batch.rows if row.record is not None]
        if not feed.tolerates(len(batch.rows) - len(records) + found.conflicts, len(batch.rows)):
            return "held" if feed.policy.get("on_breach") == "hold" else "rejected"
        low, high = feed.policy.get("records", (1, len(batch.rows)))
        amounts = [record[feed.totals["sum"]] for record in records] if feed.totals else []
        if not batch.rows or not low <= len(batch.rows) <= high or (len(amounts) > 1 and not any(amounts)):
            return "held"
        says_total = len(amounts) > 1 and "total" in str([*records[-1].values(), batch.rows[-1].undeclared]).lower()
        if says_total and amounts[-1] == sum(amount or 0 for amount in amounts[:-1]):
            return "held"
        if feed.replaces:
            kept = {self._key(values) for values in found.new}
            dropped = sum(self._key(each) not in kept for each in held) if feed.key else len(held) - len(found.new)
            before = [Counter(self._fold([each])) for each in earlier]
            reverts = Counter(found.new) in before[:-1] and Counter(found.new) != before[-1]
            return "held" if dropped * 10 > len(held) or reverts else None
        overlaps = not feed.key and found.duplicates and not _resaved(batch, earlier)
        return "held" if overlaps and batch.overlap == "hold" else None


def _bytes(source: Source) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _valid(batch: Batch) -> list[tuple[Values, tuple[str, ...]]]:
    return [(tuple(row.record.values()), row.undeclared) for row in batch.rows if row.record is not None]


def _resaved(batch: Batch, earlier: list[Batch]) -> bool:
    return any(Counter(_valid(batch)) == Counter(_valid(each)) for each in earlier)
