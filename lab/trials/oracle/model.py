"""The rules of delivery and correction, in memory, stated without any of the pipeline's code."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from lab.trials.oracle.reading import FeedReader, ModelRecord, Record, Unreadable
from lab.trials.oracle.tally import Tally

Source = str | Path | bytes
Transform = Callable[[Record], Record | None]
Values = tuple[Any, ...]
Held = dict[Values, Values]  # by key; with no key, by the values and which occurrence of them this is


@dataclass(frozen=True)
class ModelDelivery:
    status: str
    records: int
    accepted: int = 0
    duplicates: int = 0
    invalid: int = 0
    conflicts: int = 0
    withheld: int = 0


@dataclass(frozen=True, eq=False)
class ModelBatch:
    data: bytes
    name: str | None
    rows: list[ModelRecord]
    overlap: str
    dated: object = None  # the business date or sequence that a control file gave
    corrects: bool = False

    @cached_property
    def valid(self) -> list[Values]:
        return [tuple(row.record.values()) for row in self.rows if row.record is not None]

    @cached_property
    def content(self) -> frozenset[object]:
        """Equal for two files with the same rows, undeclared cells included, however they were saved."""
        undeclared = (row.undeclared for row in self.rows if row.record is not None)
        return frozenset(Counter(zip(self.valid, undeclared, strict=True)).items())


@dataclass(frozen=True)
class Outcomes:
    """A batch's valid records, sorted against what is already held."""

    new: Held
    duplicates: int
    conflicts: int
    contested: frozenset[Values] = frozenset()  # the keys of those conflicts


@dataclass
class Books:
    """The batches in force, and what they amount to."""

    feed: FeedReader
    batches: list[ModelBatch] = field(default_factory=list)  # in order, less copies
    copies: dict[ModelBatch, ModelBatch] = field(default_factory=dict)  # each with its original
    held: Held = field(default_factory=dict)
    owners: dict[Values, ModelBatch] = field(default_factory=dict)
    aside: set[tuple[ModelBatch, Values]] = field(default_factory=set)  # conflicts, which never count

    def find(self, data: bytes) -> ModelBatch | None:
        return next((batch for batch in (*reversed(self.batches), *self.copies) if batch.data == data), None)

    def claims(self, batch: ModelBatch) -> dict[Values, list[Values]]:
        places, claims = [list(self.feed.columns).index(name) for name in self.feed.key], defaultdict(list)
        for values in batch.valid:
            claims[tuple([values[place] for place in places])].append(values)
        return claims

    def same_records(self, ours: ModelBatch, theirs: ModelBatch) -> bool:
        counted = set if self.feed.key else Counter
        return bool(ours.valid) and counted(ours.valid) == counted(theirs.valid)

    def resaves(self, ours: ModelBatch, theirs: ModelBatch) -> bool:
        if self.feed.key and not self.feed.replaces:
            return self.same_records(ours, theirs)
        recurs = ours.overlap == "new" and ours.dated not in (None, theirs.dated) and not self.feed.replaces
        return bool(ours.valid) and ours.content == theirs.content and not recurs

    def original(self, batch: ModelBatch) -> ModelBatch | None:
        candidates = self.batches[-1:] if self.feed.replaces else self.batches
        return next((earlier for earlier in candidates if self.resaves(batch, earlier)), None)

    def sort(self, batch: ModelBatch, *, as_copy: bool = False) -> Outcomes:
        held = {} if self.feed.replaces or as_copy else self.held
        new: Held = {}
        contested = {}
        if self.feed.key:
            for key, claim in self.claims(batch).items():
                if len(set(claim)) > 1 or held.get(key, claim[0]) != claim[0]:
                    contested[key] = len(claim)
                elif key not in held:
                    new[key] = claim[0]
        elif self.feed.replaces or not self.original(batch):
            seen = Counter(held.values() if batch.overlap == "new" else ())
            for values in batch.valid:
                seen[values] += 1
                if (values, seen[values]) not in held:
                    new[values, seen[values]] = values
        new, conflicts = {} if as_copy else new, sum(contested.values())
        return Outcomes(new, len(batch.valid) - len(new) - conflicts, conflicts, frozenset(contested))

    def add(self, batch: ModelBatch, found: Outcomes) -> None:
        self.batches.append(batch)
        if self.feed.replaces:
            self.held, self.owners = {}, {}
        self.held |= found.new
        self.owners |= dict.fromkeys(found.new, batch)
        self.aside |= {(batch, key) for key in found.contested}

    def family(self, batch: ModelBatch) -> list[ModelBatch]:
        """A batch and its copies, among them later batches that add nothing and have the same records."""
        later = self.batches[self.batches.index(batch) + 1 :] if batch in self.batches else []
        owning = set(self.owners.values())
        idle = [each for each in later if not (each in owning or each.corrects or self.feed.replaces)]
        family = [batch, *(each for each in idle if self.same_records(each, batch))]
        return [*family, *(copy for copy, original in self.copies.items() if original in family)]

    def without(self, gone: Sequence[ModelBatch], correction: ModelBatch | None = None) -> "Books":
        """The books once some batches are withdrawn. A correction keeps its own keys from being taken over."""
        copies = {copy: original for copy, original in self.copies.items() if copy not in gone}
        staying = [batch for batch in self.batches if batch not in gone]
        if self.feed.replaces or not self.feed.key:
            books = Books(self.feed, copies=copies)
            for batch in staying:
                books.add(batch, books.sort(batch))
            return books
        owners = {key: owner for key, owner in self.owners.items() if owner not in gone}
        books = Books(self.feed, staying, copies, {key: self.held[key] for key in owners}, owners, set(self.aside))
        corrected = self.sort(correction, as_copy=True).contested if correction else ()
        carried = {k: c[0] for k, c in self.claims(correction).items() if k not in corrected} if correction else {}
        for batch in staying:
            for key, (values, *_) in self.claims(batch).items():
                if key in books.held or (batch, key) in books.aside:
                    continue
                if key not in carried:
                    books.held[key], books.owners[key] = values, batch
                elif carried[key] != values:
                    books.aside.add((batch, key))
        return books

    def receipts(self) -> Counter[ModelBatch]:
        return Counter(self.owners.values())


class Oracle:
    """One feed. The contract is TOML text or a `Path`; a source is a file's path or its bytes."""

    def __init__(self, contract: str | Path) -> None:
        self.feed = FeedReader(contract)
        self._books = Books(self.feed)
        self._withdrawn: dict[bytes, ModelBatch] = {}
        self._closed: set[bytes] = set()  # withdrawn, or superseded while refused; only a release applies these
        self._corrections: dict[bytes, bytes] = {}  # refused ones, each with what it is to supersede
        self._published: list[ModelBatch] = []

    def deliver(self, source: Source, supersedes: Source | None = None, *, dated: object = None) -> ModelDelivery:
        """Judge a file by the contract's policy, and apply it if it passes. `dated` is a control file's date."""
        return self._take(self._batch(source, None, dated), supersedes, released=False)

    def release(
        self, source: Source, overlap: str | None = None, supersedes: Source | None = None, *, dated: object = None
    ) -> ModelDelivery:
        """Apply a file that somebody has vouched for. Its failed records are still set aside."""
        return self._take(self._batch(source, overlap, dated), supersedes, released=True)

    def withdraw(self, source: Source) -> None:
        """Take a file and its copies back. Later files take over the records that they repeated."""
        while batch := self._books.find(_bytes(source)):
            gone = self._books.family(batch)
            self._books = self._books.without(gone)
            self._close(gone)

    def events(self, transform: Transform | None = None) -> list[Record]:
        """The accepted records. `transform` restates an output version's rule in Python; None drops the record."""
        if self.feed.transforms and transform is None:
            raise Unreadable("The oracle does not run a contract's transformation; it needs its own statement of it.")
        records = [dict(zip(self.feed.columns, values, strict=True)) for values in self._books.held.values()]
        return records if transform is None else [out for each in records if (out := transform(each)) is not None]

    def tally(self, transform: Transform | None = None) -> Tally:
        return Tally.of(self.feed, self.events(transform))

    def _batch(self, source: Source, overlap: str | None, dated: object) -> ModelBatch:
        data, name = _bytes(source), None if isinstance(source, bytes) else Path(source).name
        return ModelBatch(data, name, self.feed.read(data), overlap or self.feed.policy.get("overlap", "hold"), dated)

    def _close(self, gone: Iterable[ModelBatch]) -> None:
        for batch in gone:
            self._withdrawn[batch.data] = batch
            self._closed.add(batch.data)

    def _to_supersede(self, data: bytes) -> list[bytes]:
        """A refused correction stays one, and hands its target on to whatever corrects it in turn."""
        named: list[bytes] = []
        while (data := self._corrections.get(data, b"")) and data not in named:
            named.append(data)
        return named

    def _superseded(self, named: list[bytes]) -> list[ModelBatch]:
        """Naming a copy names its original."""
        books, gone = self._books, []
        for batch in filter(None, map(books.find, named)):
            original = next((each for each in books.batches if batch in books.family(each)), batch)
            gone += books.family(original)
            gone += [each for each in books.batches if each.data == original.data]  # published more than once
        return gone

    def _take(self, batch: ModelBatch, supersedes: Source | None, released: bool) -> ModelDelivery:
        feed, before, data = self.feed, self._books, batch.data
        if supersedes is not None:
            self._corrections[data] = _bytes(supersedes)
        named = self._to_supersede(data)
        gone = self._superseded(named)
        batch = replace(batch, corrects=bool(gone) or any(each not in self._withdrawn for each in named))
        books = before.without(gone, batch) if gone else before
        original = None if batch.corrects and not feed.replaces else books.original(batch)
        found = books.sort(batch, as_copy=original is not None)
        records, invalid = len(batch.rows), len(batch.rows) - len(batch.valid)
        failed, valid = {"invalid": invalid, "conflicts": found.conflicts}, len(batch.valid) - found.conflicts

        known = None if batch.corrects else before.find(data)
        same_delivery = known is not None and batch.dated in (None, known.dated)
        if known and same_delivery and (not feed.replaces or before.copies.get(known, known) is before.batches[-1]):
            conflicts = sum(len(c) for key, c in before.claims(known).items() if (known, key) in before.aside)
            conflicts = max(conflicts, before.sort(known, as_copy=True).conflicts)
            return ModelDelivery("duplicate", records, 0, len(batch.valid) - conflicts, invalid, conflicts)
        handed_over = (books.receipts() - before.receipts()).total()
        if batch.overlap == "hold" and 0 < found.duplicates == handed_over:
            batch = replace(batch, overlap="duplicate")
        if not released and (refusal := self._refusal(batch, found, books, gone, original)):
            repeats = found.duplicates if feed.key and not (feed.replaces and original) else 0
            if feed.replaces and original and feed.key:
                repeats = books.sort(batch).duplicates
            return ModelDelivery(refusal, records, duplicates=repeats, withheld=valid - repeats, **failed)

        self._books = books
        if original:
            books.copies[batch] = original
        else:
            books.add(batch, found)
            self._published.append(batch)
        self._close(gone)
        self._closed = (self._closed | set(named)) - {data}
        self._withdrawn.pop(data, None)
        for done in (data, *named):
            self._corrections.pop(done, None)
        status = "duplicate" if found.duplicates and not found.new and not batch.corrects else "applied"
        return ModelDelivery(status, records, len(found.new), found.duplicates, **failed)

    def _refusal(
        self, batch: ModelBatch, found: Outcomes, books: Books, gone: list[ModelBatch], original: ModelBatch | None
    ) -> str | None:
        feed, invalid = self.feed, len(batch.rows) - len(batch.valid)
        continues = not feed.replaces and any(_continues(batch, each) for each in books.batches)
        if not feed.tolerates(invalid + found.conflicts, len(batch.rows)):
            only_the_cut_line = continues and (invalid, found.conflicts) == (0, 1)
            return "held" if feed.policy.get("on_breach") == "hold" or only_the_cut_line else "rejected"
        if batch.data in self._closed:
            return "held"
        if original:
            return None
        if continues or self._odd(batch):
            return "held"
        if feed.replaces:
            shown = self._books.held  # what is published now, even if this batch supersedes it
            dropped = len(shown.keys() - found.new.keys()) if feed.key else len(shown) - len(found.new)
            reverts = any(books.resaves(batch, each) for each in self._published)
            return "held" if dropped * 10 > len(shown) or reverts else None
        returns = not batch.corrects and any(books.resaves(batch, each) for each in self._withdrawn.values())
        if feed.key:
            return "held" if returns else None
        undecided = found.duplicates and batch.overlap == "hold"
        reissues = any(_reissues(batch, each, feed) for each in books.batches)
        return "held" if returns or undecided or reissues or self._leaves_survivors(batch, books, gone) else None

    def _odd(self, batch: ModelBatch) -> bool:
        """Whether the file is suspect in itself: by its size, by having only zeros, or by ending in its own total."""
        feed, records = self.feed, [row.record for row in batch.rows if row.record is not None]
        low, high = feed.policy.get("records", (1, len(batch.rows)))
        amounts = [record[feed.totals["sum"]] for record in records] if feed.totals else []
        if not batch.rows or not low <= len(batch.rows) <= high or (len(amounts) > 1 and not any(amounts)):
            return True
        says_total = len(amounts) > 1 and "total" in str([*records[-1].values(), batch.rows[-1].undeclared]).lower()
        stated = [amount for amount in amounts if amount is not None]
        unlikely_by_chance = len(stated) > 3 and sum(amount != 0 for amount in stated) > 2 and stated[-1] != 0
        return bool(stated) and (says_total or unlikely_by_chance) and stated[-1] == sum(stated[:-1])

    def _leaves_survivors(self, batch: ModelBatch, books: Books, gone: list[ModelBatch]) -> bool:
        """With no key: whether another batch keeps a superseded record that the correction drops."""
        before, receipts = self._books, self._books.receipts()
        heirs = books.receipts() - receipts
        for old in (each for each in gone if each in before.batches):
            dropped = Counter(old.valid) - Counter(batch.valid if batch.overlap != "new" else ())
            earlier = before.batches[: before.batches.index(old)] if receipts[old] < len(old.valid) else []
            if any(books.held[key] in dropped for key, by in books.owners.items() if by in heirs or by in earlier):
                return True
        return False


def _bytes(source: Source) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _continues(batch: ModelBatch, earlier: ModelBatch) -> bool:
    rest = batch.data[len(earlier.data) :]
    mid_line = earlier.data[-1:] not in b"\r\n" and rest[:1] not in b"\r\n"
    return batch.data.startswith(earlier.data) and mid_line


def _reissues(batch: ModelBatch, earlier: ModelBatch, feed: FeedReader) -> bool:
    if batch.name is None or batch.name != earlier.name or batch.dated not in (None, earlier.dated):
        return False
    dating = min((name for name, column in feed.columns.items() if column["type"] in ("date", "timestamp")), default="")
    ours, theirs = (_dates(each, dating) for each in (batch, earlier))
    spans = not (ours and theirs) or (min(ours) <= min(theirs) and max(theirs) <= max(ours))
    return spans and bool(Counter(earlier.valid) - Counter(batch.valid))


def _dates(batch: ModelBatch, column: str) -> list[date]:
    return [row.record[column] for row in batch.rows if row.record and row.record.get(column)]
