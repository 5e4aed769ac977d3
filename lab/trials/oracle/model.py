"""The rules of delivery and correction, in memory, stated without any of the pipeline's code."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from lab.trials.oracle.books import Books, ModelBatch, Outcomes, RetiringBooks, Stated
from lab.trials.oracle.reading import FeedReader, Record, Unreadable
from lab.trials.oracle.tally import Tally

Source = str | Path | bytes
Transform = Callable[[Record], Record | None]


@dataclass(frozen=True)
class ModelDelivery:
    status: str
    records: int
    accepted: int = 0
    duplicates: int = 0
    invalid: int = 0
    conflicts: int = 0
    withheld: int = 0
    replaced: int = 0


class Oracle:
    """One feed. The contract is TOML text or a `Path`; a source is a file's path or its bytes."""

    def __init__(self, contract: str | Path) -> None:
        self.feed = FeedReader(contract)
        self._books = RetiringBooks(self.feed) if self.feed.mode in ("changes", "window") else Books(self.feed)
        self._withdrawn: dict[bytes, ModelBatch] = {}
        self._closed: set[bytes] = set()  # withdrawn, or superseded while refused; only a release applies these
        self._corrections: dict[bytes, bytes] = {}  # refused ones, each with what it is to supersede
        self._published: list[ModelBatch] = []

    def deliver(self, source: Source, supersedes: Source | None = None, *, dated: object = None) -> ModelDelivery:
        """Judge a file by the contract's policy, and apply it if it passes. `dated` is a control file's date."""
        return self._take(self._batch(source, None, dated), supersedes, released=False)

    def release(
        self,
        source: Source,
        overlap: str | None = None,
        supersedes: Source | None = None,
        *,
        dated: object = None,
        days: Stated = (None, None),
    ) -> ModelDelivery:
        """Apply a file that somebody has vouched for. Its failed records are still set aside."""
        return self._take(replace(self._batch(source, overlap, dated), days=days), supersedes, released=True)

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
        original = None if batch.corrects and feed.mode == "events" else books.original(batch)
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
            repeats = (
                found.duplicates if (feed.key or feed.mode == "window") and not (feed.replaces and original) else 0
            )
            if feed.replaces and original and feed.key:
                repeats = books.sort(batch).duplicates
            return ModelDelivery(refusal, records, duplicates=repeats, withheld=valid - repeats, **failed)

        self._books = books
        if original:
            books.copies[batch] = original
            if isinstance(books, RetiringBooks):
                books.place = None  # a copy takes no batch's place
        else:
            books.add(batch, found)
            self._published.append(batch)
        self._close(gone)
        self._closed = (self._closed | set(named)) - {data}
        self._withdrawn.pop(data, None)
        for done in (data, *named):
            self._corrections.pop(done, None)
        status = "duplicate" if 0 < found.duplicates == valid and not batch.corrects else "applied"
        replaced = valid - len(found.new) - found.duplicates
        return ModelDelivery(status, records, len(found.new), found.duplicates, replaced=replaced, **failed)

    def _refusal(
        self, batch: ModelBatch, found: Outcomes, books: Books, gone: list[ModelBatch], original: ModelBatch | None
    ) -> str | None:
        feed, invalid = self.feed, len(batch.rows) - len(batch.valid)
        continues = feed.mode == "events" and any(_continues(batch, each) for each in books.batches)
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
        if returns or self._patches(batch, gone) or (isinstance(books, RetiringBooks) and books.accidental(batch)):
            return "held"
        if feed.key or feed.mode != "events":
            return None
        undecided = batch.overlap == "hold" and (found.duplicates or self._rewords(batch, books))
        reissues = any(_reissues(batch, each, feed) for each in books.batches)
        return "held" if undecided or reissues or self._leaves_survivors(batch, books, gone) else None

    def _patches(self, batch: ModelBatch, gone: list[ModelBatch]) -> bool:
        """Whether a correction has only keys of what it supersedes, and fewer than half of them."""
        ours, *theirs = (self._books.claims(each).keys() for each in (batch, *gone))
        return bool(self.feed.key) and any(ours <= keys and 2 * len(ours) < len(keys) for keys in theirs)

    def _rewords(self, batch: ModelBatch, books: Books) -> bool:
        """Whether three records have the date and amount of applied ones."""
        names, wanted = list(self.feed.columns), (_dating(self.feed), self.feed.totals.get("sum"))
        if not set(wanted) <= set(names):
            return False
        sides = (batch.valid, books.held.values())
        ours, theirs = (Counter(tuple(v[names.index(str(name))] for name in wanted) for v in side) for side in sides)
        return (ours & theirs).total() >= 3

    def _odd(self, batch: ModelBatch) -> bool:
        """Whether the file is suspect in itself: by its size, or by having only zeros."""
        feed, records = self.feed, [row.record for row in batch.rows if row.record is not None]
        low, high = feed.policy.get("records", (1, len(batch.rows)))
        amounts = [record[feed.totals["sum"]] for record in records] if feed.totals else []
        return not batch.rows or not low <= len(batch.rows) <= high or (len(amounts) > 1 and not any(amounts))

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
    ours, theirs = (_dates(each, _dating(feed)) for each in (batch, earlier))
    spans = not (ours and theirs) or (min(ours) <= min(theirs) and max(theirs) <= max(ours))
    return spans and bool(Counter(earlier.valid) - Counter(batch.valid))


def _dating(feed: FeedReader) -> str:
    return min((name for name, column in feed.columns.items() if column["type"] in ("date", "timestamp")), default="")


def _dates(batch: ModelBatch, column: str) -> list[date]:
    return [row.record[column] for row in batch.rows if row.record and row.record.get(column)]
