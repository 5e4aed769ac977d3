"""What the ledger can say. These structures, as JSON, are the store format; none holds a record's values."""

from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict, replace

from lab.store.findings import Check, Control, Measurements

Status: TypeAlias = Literal["received", "applied", "duplicate", "held", "rejected", "discarded", "withdrawn"]
APPLIED = ("applied", "duplicate")
Overlap: TypeAlias = Literal["duplicate", "new"]

# (owner, SHA-256). A purge ends its owner's claims; a claim with no owner is for good.
Claims: TypeAlias = Iterator[tuple[str | None, str | None]]


def totals_owner(batch: str) -> str:
    """A batch's totals outlive its records, so they have an owner of their own."""
    return f"totals of {batch}"


class Value(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A long ledger has millions of these and no cycle among them, so the garbage collector leaves them alone."""


class Counts(Value, frozen=True, kw_only=True):
    """Every record is in exactly one of these states."""

    accepted: int = 0
    duplicates: int = 0
    invalid: int = 0
    conflicts: int = 0
    withheld: int = 0
    replaced: int = 0
    deletes: int = 0  # that stand. They have an effect and no receipt, and are shown among the accepted

    @property
    def records(self) -> int:
        return self.effective + self.duplicates + self.set_aside + self.withheld

    @property
    def effective(self) -> int:
        """The records that stand, or would but for another batch or a later line."""
        return self.accepted + self.replaced + self.deletes

    def shown(self) -> dict[str, int]:
        counts = asdict(replace(self, accepted=self.accepted + self.deletes))
        return {"records": self.records} | {name: count for name, count in counts.items() if name != "deletes"}

    @property
    def set_aside(self) -> int:
        return self.invalid + self.conflicts

    def withholding(self) -> "Counts":
        """The same records in a batch that has no effect."""
        return replace(self, accepted=0, replaced=0, deletes=0, withheld=self.withheld + self.effective)

    def repeating(self, receipts: int) -> "Counts":
        """The same records when they come again, after so many of them have had their effect."""
        repeats = self.duplicates + receipts + self.replaced + self.deletes
        return replace(self, accepted=self.accepted - receipts, replaced=0, deletes=0, duplicates=repeats)


class Segment(Value, frozen=True, kw_only=True):
    """A Parquet file with the valid records among those numbered `first` to `last`."""

    file: str
    records: int
    first: int
    last: int
    days: tuple[date, date] | None = None  # in a feed of windows, the first and last of its records


class Reading(Value, frozen=True, kw_only=True):
    """One artifact under one contract. Nothing in it depends on what else the store holds."""

    id: str
    batch: str
    contract: str
    segments: tuple[Segment, ...] = ()
    measurements: Measurements
    checks: tuple[Check, ...] = ()
    problems: str | None = None
    invalid: str | None = None  # invalid records, as far as they parsed
    repeats: str | None = None  # outcomes of records whose key occurs more than once in the file
    bounds: str | None = None  # least and greatest key of each segment
    index: str | None = None  # sorted 64-bit key hashes; absent where the keys rise
    content: str | None = None  # digest of the records in any order, for feeds that compare whole files

    @property
    def valid(self) -> int:
        return sum(segment.records for segment in self.segments)


class Part(Value, frozen=True, kw_only=True):
    """Receipts in one output version: a reading's valid records, less those in `skipped`."""

    batch: str
    attempt: str
    reading: str
    counts: Counts
    skipped: str | None = None
    outputs: tuple[str, ...] | None = None  # None where the records are their own output
    ends: tuple[str, ...] = ()  # records that the transformation did not emit
    totals: str | None = None
    periods: tuple[str, str] | None = None
    problems: str | None = None  # why valid records were set aside
    zone_rules: str | None = None  # tzdata's version, in a zone other than UTC; the first release went by polars' rules


class Entry(Value, tag=True, frozen=True, kw_only=True):
    def claims(self) -> Claims:
        return iter(())


class Received(Entry, frozen=True, kw_only=True):
    """A delivery is retained. Said again when a refused batch comes with another control file, or a sheet."""

    batch: str
    feed: str
    artifact: str
    size_bytes: int
    file: str
    control: Control | None = None
    sheet: str | None = None  # of a workbook, if the contract names one or asks for each

    def claims(self) -> Claims:
        yield self.batch, self.artifact


class Redelivered(Entry, frozen=True, kw_only=True):
    """A known batch came under a file name that last brought something else, or nothing."""

    batch: str
    file: str


class Started(Entry, frozen=True, kw_only=True):
    """An attempt, recorded before its work so that a killed one stays visible."""

    attempt: str
    batch: str
    version: str
    operation: str
    contract: str
    supersedes: str | None = None  # asks that the batch become a correction of that one
    work: str | None = None  # the job, if a worker made the attempt

    def claims(self) -> Claims:
        yield None, self.contract


class Ended(Entry, frozen=True, kw_only=True):
    """An attempt that came to no new decision: a repeat, a replay or a failure."""

    attempt: str
    outcome: str


class Validated(Entry, frozen=True, kw_only=True):
    reading: Reading

    def claims(self) -> Claims:
        reading = self.reading
        yield from ((None, file) for file in (reading.contract, reading.repeats))
        yield from ((reading.batch, file) for file in (reading.problems, reading.invalid))
        yield from ((reading.batch, file) for file in (reading.bounds, reading.index))
        yield from ((reading.batch, segment.file) for segment in reading.segments)


class FeedEntry(Entry, frozen=True, kw_only=True):
    """A change to one feed's business state. A writer that missed one decides again."""

    feed: str


class Decided(FeedEntry, frozen=True, kw_only=True):
    """The verdict on a batch. `checks` adds to its reading's those that depend on history or a control file."""

    batch: str
    attempt: str | None = None
    status: Status
    counts: Counts
    reading: str | None = None
    checks: tuple[Check, ...] = ()
    problems: str | None = None
    actor: str | None = None
    reason: str | None = None

    def claims(self) -> Claims:
        yield self.batch, self.problems


class Declared(FeedEntry, frozen=True, kw_only=True):
    """An output version's name is bound to its fingerprint. `shape` is an empty table of its output."""

    version: str
    fingerprint: str
    contract: str
    shape: str
    mode: Literal["events", "replace", "changes", "window"]
    reread: bool = False

    def claims(self) -> Claims:
        yield from ((None, self.contract), (None, self.shape))


class Promoted(FeedEntry, frozen=True, kw_only=True):
    version: str


class Admitted(FeedEntry, frozen=True, kw_only=True):
    """A batch joins the feed, and so belongs in each of its output versions."""

    number: int
    batch: str
    reading: str
    set_aside: int = 0
    overlap: Overlap | None = None  # None where nobody had to choose
    unreferenced: str | None = None  # outcomes of records whose reference failed at that moment
    publication: int | None = None
    repeats: int | None = None  # the admission that this batch is a copy of; a copy is filled into no version
    corrects: bool = False  # its records stand against those that earlier batches only repeated
    keep: bool = False
    effective: date | None = None
    instead_of: int | None = None  # in a feed of changes or windows, the place of the batch that it supersedes

    @property
    def place(self) -> int:
        """Its rank among the batches in force. A correction of an old batch must not undo the later ones."""
        return self.instead_of or self.number

    def claims(self) -> Claims:
        yield None, self.unreferenced


class Filled(FeedEntry, frozen=True, kw_only=True):
    """One admission's receipts in one version: its own part, then any carried over from earlier publications."""

    version: str
    admission: int
    parts: tuple[Part, ...]
    incomplete: bool = False

    @property
    def own(self) -> Part:
        return self.parts[0]

    @property
    def carried(self) -> tuple[Part, ...]:
        return self.parts[1:]

    def claims(self) -> Claims:
        for part in self.parts:
            yield from ((None, part.skipped), (totals_owner(part.batch), part.totals))
            yield from ((part.batch, file) for file in (*(part.outputs or ()), *part.ends, part.problems))


class Withdrawn(FeedEntry, frozen=True, kw_only=True):
    batch: str
    actor: str | None = None
    reason: str


class Merged(Entry, frozen=True, kw_only=True):
    """Some admissions' small files are also held together, which is a quicker way to read many of them."""

    id: str
    feed: str
    version: str
    admissions: tuple[int, ...]
    files: dict[str, tuple[str, ...]]  # each merged file, with its sources in order

    def claims(self) -> Claims:
        yield from ((self.id, file) for file in self.files)


class Digests(Value, frozen=True, kw_only=True):
    """What a purge leaves of a reading: SHA-256 of each record's key and payload."""

    segments: tuple[str, ...]
    index: str | None


class Purged(FeedEntry, frozen=True, kw_only=True):
    batches: tuple[str, ...]
    derived: tuple[str, ...]
    digests: dict[str, Digests]
    # By batch: files of problems that quoted these records, and their stand-ins.
    redacted: dict[str, dict[str, str]] = {}
    contents: dict[str, str] = {}  # by reading: one digest of all its records, by which a copy is known
    totals: tuple[str, ...] = ()  # withdrawn batches, whose totals go too
    merged: tuple[str, ...] = ()  # the merges that hold any of this
    actor: str
    reason: str

    def owners(self) -> tuple[str, ...]:
        return *self.batches, *self.derived, *self.merged, *map(totals_owner, self.totals)

    def claims(self) -> Claims:
        for digests in self.digests.values():
            yield from ((None, file) for file in (*digests.segments, digests.index))
        yield from ((batch, file) for batch, files in self.redacted.items() for file in files.values())


class Condemned(Entry, frozen=True, kw_only=True):
    """The intent to delete. These files' names are dead for good; the same bytes would get a new name."""

    files: tuple[str, ...]


class Queued(Entry, frozen=True, kw_only=True):
    """A job, and with it the intent to notify a worker."""

    work: str
    batch: str
    version: str
    contract: str
    supersedes: str | None = None

    def claims(self) -> Claims:
        yield None, self.contract


class Dispatched(Entry, frozen=True, kw_only=True):
    work: str


class Input(Value, frozen=True, kw_only=True):
    """One feed as a derived result used it."""

    feed: str
    version: str
    publication: int | None = None
    batches: tuple[str, ...]


class Derived(Entry, frozen=True, kw_only=True):
    """A result made from the records of `batches` as of commit `pinned`. Purging any of them purges `payloads`."""

    id: str
    pinned: int
    inputs: dict[str, Input]
    batches: tuple[str, ...]
    payloads: dict[str, str]
    retained: dict[str, str] = {}  # files that hold no record, such as source code
    notes: tuple[str, ...] = ()  # caveats that do not hold an export

    def claims(self) -> Claims:
        yield from ((self.id, file) for file in self.payloads.values())
        yield from ((None, file) for file in self.retained.values())


class Calculated(Derived, frozen=True, kw_only=True):
    name: str
    caveats: tuple[str, ...] = ()  # what is missing from the result; these hold an export of it


class Exported(Derived, frozen=True, kw_only=True):
    """A file is prepared. `source` is a feed, or the calculation whose `output` this is."""

    name: str
    kind: Literal["records", "totals", "result"]
    source: str
    output: str | None = None
    control: Control
    measurements: Measurements
    checks: tuple[Check, ...]


class ExportEvent(Entry, frozen=True, kw_only=True):
    """What became of an export. `checks` compare the recipient's `evidence` with what was sent."""

    export: str
    event: Literal["released", "discarded", "sending", "transmitted", "acknowledged", "disputed"]
    actor: str | None = None
    reason: str | None = None
    folder: str | None = None
    evidence: str | None = None
    checks: tuple[Check, ...] = ()

    def claims(self) -> Claims:
        yield self.export, self.evidence


AnyEntry: TypeAlias = (
    Received
    | Redelivered
    | Started
    | Ended
    | Validated
    | Decided
    | Declared
    | Promoted
    | Admitted
    | Filled
    | Withdrawn
    | Merged
    | Purged
    | Condemned
    | Queued
    | Dispatched
    | Calculated
    | Exported
    | ExportEvent
)


class Commit(Value, frozen=True, kw_only=True):
    """Entries that became true together. `writer` lets a writer know its own commit when an answer was lost."""

    number: int
    at: datetime
    writer: str
    entries: tuple[AnyEntry, ...]
