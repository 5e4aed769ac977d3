"""The rules of delivery, in memory. What is held is a fold over the deliveries in force, and nothing else."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lab.trials.oracle.reading import Feed, Record, Row, Unreadable
from lab.trials.oracle.tally import Tally

Source = str | Path | bytes
Transform = Callable[[Record], Record | None]
Values = tuple[Any, ...]
Held = dict[Values, Values]  # by key; with no key, by the values and which occurrence of them this is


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

    @cached_property
    def valid(self) -> list[tuple[Values, tuple[str, ...]]]:
        return [(tuple(row.record.values()), row.undeclared) for row in self.rows if row.record is not None]

    @cached_property
    def content(self) -> frozenset[object]:
        """Equal for two files with the same records, however they were saved."""
        return frozenset(Counter(self.valid).items())


@dataclass(frozen=True)
class Sorting:
    """A batch's valid records, sorted against what is already held."""

    new: Held
    duplicates: int
    conflicts: int


class Oracle:
    """One feed. The contract is TOML text or a `Path`; a source is a file's path or its bytes."""

    def __init__(self, contract: str | Path) -> None:
        self.feed = Feed(contract)
        self._batches: list[Batch] = []
        self._held: Held = {}
        self._withdrawn: set[bytes] = set()

    def deliver(self, source: Source, supersedes: Source | None = None) -> Delivery:
        """Judge a file by the contract's policy, and apply it if it passes. A refusal changes nothing."""
        return self._take(source, supersedes, self.feed.policy.get("overlap", "hold"), released=False)

    def release(self, source: Source, overlap: str | None = None, supersedes: Source | None = None) -> Delivery:
        """Apply a file that somebody has vouched for. Its failed records are still set aside."""
        return self._take(source, supersedes, overlap or self.feed.policy.get("overlap", "hold"), released=True)

    def withdraw(self, source: Source) -> None:
        """Hold what would be held had this file never been applied."""
        self._withdrawn.add(_bytes(source))
        self._batches = self._without(source)
        self._held = self._fold(self._batches)

    def events(self, transform: Transform | None = None) -> list[Record]:
        """The accepted records. `transform` restates an output version's rule in Python; None drops the record."""
        if self.feed.transforms and transform is None:
            raise Unreadable("The oracle does not run a contract's transformation; it needs its own statement of it.")
        records = [dict(zip(self.feed.columns, values, strict=True)) for values in self._held.values()]
        return records if transform is None else [out for each in records if (out := transform(each)) is not None]

    def tally(self, transform: Transform | None = None) -> Tally:
        return Tally.of(self.feed, self.events(transform))

    def _without(self, source: Source) -> list[Batch]:
        data = _bytes(source)
        return [batch for batch in self._batches if batch.data != data]

    def _fold(self, batches: list[Batch]) -> Held:
        held: Held = {}
        for place, batch in enumerate(batches):
            new = self._sort(batch, held, batches[:place]).new
            held = new if self.feed.replaces else held | new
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
            repeats = found.duplicates if self.feed.key else 0  # with no key, only applying decides what repeats
            return Delivery(refusal, records, duplicates=repeats, withheld=valid - repeats, **failed)
        self._batches = [*earlier, batch]
        self._held = found.new if self.feed.replaces else held | found.new
        if self.feed.replaces and earlier and found.new == held:
            found = Sorting({}, valid, found.conflicts)
        if supersedes is not None:
            self._withdrawn.add(_bytes(supersedes))
        self._withdrawn.discard(data)
        status = "duplicate" if found.duplicates and not found.new and supersedes is None else "applied"
        return Delivery(status, records, len(found.new), found.duplicates, **failed)

    def _sort(self, batch: Batch, held: Held, earlier: list[Batch]) -> Sorting:
        if self.feed.replaces:
            held, earlier = {}, []
        new: Held = {}
        conflicts = 0
        if self.feed.key:
            places = [list(self.feed.columns).index(name) for name in self.feed.key]
            claims = defaultdict(list)
            for row in batch.valid:
                claims[tuple([row[0][place] for place in places])].append(row)
            for key, claim in claims.items():
                values = claim[0][0]
                if claim.count(claim[0]) < len(claim) or held.get(key, values) != values:
                    conflicts += len(claim)
                elif key not in held:
                    new[key] = values
        elif not _resaved(batch, earlier):
            seen = Counter(held.values() if batch.overlap == "new" else ())
            for values, _ in batch.valid:
                seen[values] += 1
                if (values, seen[values]) not in held:
                    new[values, seen[values]] = values
        return Sorting(new, len(batch.valid) - len(new) - conflicts, conflicts)

    def _refusal(self, batch: Batch, found: Sorting, held: Held, earlier: list[Batch]) -> str | None:
        feed, records = self.feed, [row.record for row in batch.rows if row.record is not None]
        if not feed.tolerates(len(batch.rows) - len(records) + found.conflicts, len(batch.rows)):
            return "held" if feed.policy.get("on_breach") == "hold" else "rejected"
        if batch.data in self._withdrawn:
            return "held"
        if (earlier and found.new == held) if feed.replaces else (not feed.key and _resaved(batch, earlier)):
            return None
        low, high = feed.policy.get("records", (1, len(batch.rows)))
        amounts = [record[feed.totals["sum"]] for record in records] if feed.totals else []
        if not batch.rows or not low <= len(batch.rows) <= high or (len(amounts) > 1 and not any(amounts)):
            return "held"
        says_total = len(amounts) > 1 and "total" in str([*records[-1].values(), batch.rows[-1].undeclared]).lower()
        if says_total and amounts[-1] == sum(amount or 0 for amount in amounts[:-1]):
            return "held"
        if feed.replaces:
            shown = self._held  # what is published now, even if this batch supersedes it
            dropped = len(shown.keys() - found.new.keys()) if feed.key else len(shown) - len(found.new)
            reverts = any(found.new == self._fold([each]) for each in earlier)
            return "held" if dropped * 10 > len(shown) or reverts else None
        return "held" if not feed.key and found.duplicates and batch.overlap == "hold" else None


def _bytes(source: Source) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _resaved(batch: Batch, earlier: list[Batch]) -> bool:
    return any(batch.content == each.content for each in earlier)
