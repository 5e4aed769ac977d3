"""Which records stand, given the batches in force: the rules of each mode, without any of the pipeline's code."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property
from typing import Any

from lab.trials.oracle.reading import FeedReader, ModelRecord, Record

Values = tuple[Any, ...]
Held = dict[Values, Values]  # by key; with no key, by the values and which occurrence of them this is
Days = tuple[date, date]
Stated = tuple[date | None, date | None]  # a window's first and last date, as far as a control file gives them


@dataclass(frozen=True, eq=False)
class ModelBatch:
    data: bytes
    name: str | None
    rows: list[ModelRecord]
    overlap: str
    dated: object = None  # the business date or sequence that a control file gave
    days: Stated = (None, None)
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


@dataclass
class RetiringBooks(Books):
    """A feed of changes or of windows. Whatever happens, its batches are delivered again to empty books."""

    place: int | None = None  # where a correction goes: in the place of what it supersedes

    def record(self, values: Values) -> Record:
        return dict(zip(self.feed.columns, values, strict=True))

    def day(self, values: Values) -> date:
        when: date = self.record(values)[self.feed.window["column"]]
        return when.astimezone(self.feed.zone).date() if isinstance(when, datetime) else when

    def days(self, batch: ModelBatch) -> Days | None:
        own = [self.day(values) for values in batch.valid] if self.feed.window else []
        first, last = batch.days[0] or min(own, default=None), batch.days[1] or max(own, default=None)
        return (first, last) if first and last and self.feed.window else None

    def resaves(self, ours: ModelBatch, theirs: ModelBatch) -> bool:
        if ours.dated not in (None, theirs.dated):
            return False
        if self.feed.mode == "window" or self.feed.changes.get("order"):
            return self.same_records(ours, theirs) if self.feed.key else super().resaves(ours, theirs)
        lasts = [{key: claim[-1] for key, claim in self.claims(batch).items()} for batch in (ours, theirs)]
        return bool(ours.valid) and Counter(ours.valid) == Counter(theirs.valid) and lasts[0] == lasts[1]

    def play(self, batches: Sequence[ModelBatch]) -> dict[ModelBatch, Outcomes]:
        standing: dict[Values, tuple[Any, ModelBatch, Values]] = {}  # each with its rank
        seen: dict[Values, Values] = {}  # by key and rank
        duplicates, conflicts, order = Counter[ModelBatch](), Counter[ModelBatch](), self.feed.changes.get("order")
        for place, batch in enumerate(batches):
            if days := self.days(batch):
                standing = {k: each for k, each in standing.items() if not days[0] <= self.day(each[2]) <= days[1]}
            changes = defaultdict(list)
            for line, values in enumerate(batch.valid):
                record = self.record(values)
                key = tuple(record[name] for name in self.feed.key) or (place, line)
                changes[key, record[order] if order else (place, line * (self.feed.mode == "changes"))].append(values)
            for (key, rank), claim in changes.items():
                if len(set(claim)) > 1 or seen.get((key, rank), claim[0]) != claim[0]:
                    conflicts[batch] += len(claim)
                    continue
                duplicates[batch] += len(claim) - ((key, rank) not in seen)
                seen[key, rank] = claim[0]
                if key not in standing or standing[key][0] < rank:
                    standing[key] = rank, batch, claim[0]
        new: dict[ModelBatch, Held] = {batch: {} for batch in batches}
        for key, (_, batch, values) in standing.items():
            new[batch][key] = values
        return {batch: Outcomes(new[batch], duplicates[batch], conflicts[batch]) for batch in batches}

    def before(self) -> list[ModelBatch]:
        """The batches that come before the next one."""
        return self.batches[: self.place]

    def with_batch(self, batch: ModelBatch) -> list[ModelBatch]:
        return [*self.before(), batch, *self.batches[len(self.before()) :]]

    def sort(self, batch: ModelBatch, *, as_copy: bool = False) -> Outcomes:
        if not as_copy:
            return self.play(self.with_batch(batch))[batch]
        conflicts = self.play(self.batches if batch in self.batches else [batch])[batch].conflicts
        return Outcomes({}, len(batch.valid) - conflicts, conflicts)

    def add(self, batch: ModelBatch, found: Outcomes) -> None:
        self.batches, self.place = self.with_batch(batch), None
        self._restate()

    def _restate(self) -> None:
        played = self.play(self.batches).items()
        stand = [(key, values, batch) for batch, found in played for key, values in found.new.items()]
        self.held = {key: values for key, values, _ in stand if not self.feed.is_delete(self.record(values))}
        self.owners = {key: batch for key, _, batch in stand}

    def family(self, batch: ModelBatch) -> list[ModelBatch]:
        return [batch, *(copy for copy, original in self.copies.items() if original is batch)]

    def without(self, gone: Sequence[ModelBatch], correction: ModelBatch | None = None) -> "Books":
        copies = {copy: original for copy, original in self.copies.items() if copy not in gone}
        place = next((n for n, batch in enumerate(self.batches) if batch in gone), None) if correction else None
        books = replace(self, batches=[b for b in self.batches if b not in gone], copies=copies, place=place)
        books._restate()
        return books

    def accidental(self, batch: ModelBatch) -> bool:
        """Whether a window looks like an older export, a part of one, or another account's."""
        if not (days := self.days(batch)):
            return False
        earlier = filter(None, map(self.days, self.before()))
        if any(first <= days[1] < last for first, last in earlier):
            return True
        stood, stand = self.play(self.batches), self.play(self.with_batch(batch))
        left = Counter(values for each in self.batches for values in stand[each].new.values())
        retired = list((Counter(v for found in stood.values() for v in found.new.values()) - left).elements())
        ours = list(self.play([batch])[batch].new.values())
        if sum(self.day(v) == days[0] for v in ours) < sum(self.day(v) == days[0] for v in retired):
            return True
        keyed = [{tuple(self.record(v)[name] for name in self.feed.key): v for v in side} for side in (ours, retired)]
        both = [v for side in keyed for key, v in side.items() if key and key in keyed[0] and key in keyed[1]]
        amount = self.feed.totals.get("sum", "")
        rest = [
            Counter((self.day(v), self.record(v).get(amount)) for v in side if v not in both)
            for side in (ours, retired)
        ]
        return len(both) + 2 * (rest[0] & rest[1]).total() < len(retired)
