"""The store as of one commit: a fold over the ledger's entries. `Batch` answers "what happened to this batch?"."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeVar

from msgspec import structs

from lab.errors import NotFound
from lab.store import entries as e
from lab.store.findings import Check, Control

E = TypeVar("E", bound=e.Entry)
WAITING = ("received", "held", "rejected")


@dataclass
class Job:
    queued: e.Queued
    dispatched_at: datetime | None = None
    done: bool = False


@dataclass
class Attempt:
    started: e.Started
    started_at: datetime
    job: Job | None
    outcome: str | None = None
    ended_at: datetime | None = None


@dataclass(eq=False, repr=False)
class Batch:
    """One delivery to one feed. Attempts and jobs refer to it, and carry none of its state."""

    received: e.Received
    received_at: datetime
    feed: Feed
    names: list[str] = field(default_factory=list)  # every file name that it has come under
    attempts: list[Attempt] = field(default_factory=list)
    readings: list[e.Reading] = field(default_factory=list)
    history: list[tuple[e.Commit, e.Decided | e.Withdrawn | e.Purged]] = field(default_factory=list)
    request: e.Started | e.Queued | None = None  # the latest call to apply it, which names its contract
    decision: e.Decided | None = None
    withdrawal: e.Withdrawn | None = None  # unless it has been judged again since
    purged: e.Purged | None = None
    retired: bool = False  # withdrawn or discarded once, and not released since
    copy_of: Batch | None = None
    to_supersede: Batch | None = None  # asked for, and to happen in the commit that applies this batch
    superseded: list[Batch] = field(default_factory=list)
    superseded_by: Batch | None = None

    @property
    def id(self) -> str:
        return self.received.batch

    @property
    def label(self) -> str:
        return f"{self.received.file} (batch {self.id})"

    @property
    def control(self) -> Control:
        return self.received.control or Control()

    @property
    def admission(self) -> e.Admitted | None:
        """How it joined its feed, for as long as it is in force: applied, and not withdrawn."""
        return self.feed.in_force.get(self.id)

    @property
    def open(self) -> bool:
        """Whether there is anything for a correction to supersede."""
        return self.admission is not None or self.status in WAITING

    @property
    def done(self) -> bool:
        """Whether delivering it again would change nothing."""
        return self.stands and not (self.to_supersede and self.to_supersede.open)

    @property
    def stands(self) -> bool:
        """Whether it is in force, and has not been replaced by a later publication."""
        admission = self.admission
        if admission is None:
            return False
        if not self.feed.version().publishes:
            return True
        published = self.feed.published()
        return published is not None and published.number in (admission.number, admission.repeats)

    @property
    def status(self) -> e.Status:
        if self.withdrawal:
            return "withdrawn"
        if self.decision is None:
            return "received"
        if self.decision.status not in e.APPLIED and not self.done:
            return self.decision.status
        return applied_status(self._counts_in_force(), corrects=bool(self.superseded))

    @property
    def waiting(self) -> bool:
        """Whether it waits for a worker, a decision or a correction."""
        return self.status in WAITING and not self.purged

    @property
    def part(self) -> e.Part | None:
        """Its effect in the current version. A copy has none."""
        admission = self.admission
        return self.feed.version().part(admission) if admission and self.status in e.APPLIED else None

    @property
    def counts(self) -> e.Counts | None:
        """As they stand now: withdrawing another batch can turn this one's duplicates into receipts."""
        if self.decision is None:
            return None
        if self.withdrawal:
            return self.decision.counts.withholding()
        return self._counts_in_force() if self.status in e.APPLIED else self.decision.counts

    @property
    def judged(self) -> e.Reading | None:
        """The reading that its latest decision was about."""
        return self.reading(self.decision.reading if self.decision else None)

    @property
    def checks(self) -> tuple[Check, ...]:
        return self.checks_behind(self.decision) if self.decision else ()

    @property
    def holds(self) -> frozenset[str]:
        """The rules that keep it held, which a release waives."""
        return frozenset(check.rule for check in self.checks if check.action == "hold" and self.status == "held")

    def checks_behind(self, decision: e.Decided) -> tuple[Check, ...]:
        reading = self.reading(decision.reading)
        return (*(reading.checks if reading else ()), *decision.checks)

    def reading(self, name: str | None) -> e.Reading | None:
        return next((reading for reading in self.readings if reading.id == name), None)

    def _counts_in_force(self) -> e.Counts:
        assert self.decision and self.admission
        if part := self.feed.version().part(self.admission):
            return part.counts
        counts = self.decision.counts
        if self.admission.repeats:  # it may have come again and been held, before its original stood again
            return structs.replace(counts, duplicates=counts.duplicates + counts.withheld, withheld=0)
        return counts


def applied_status(counts: e.Counts, *, corrects: bool) -> e.Status:
    brings_nothing_new = counts.duplicates > 0 and counts.effective == 0
    return "duplicate" if brings_nothing_new and not corrects else "applied"


@dataclass
class Version:
    declared: e.Declared
    filled: dict[int, e.Filled] = field(default_factory=dict)
    unmerged: set[int] = field(default_factory=set)  # admissions whose files have yet to be merged

    @property
    def name(self) -> str:
        return self.declared.version

    @property
    def publishes(self) -> bool:
        """Whether readers see one batch, a publication. In every other mode they see all the batches in force."""
        return self.declared.mode == "replace"

    def part(self, admission: e.Admitted) -> e.Part | None:
        filled = self.filled.get(admission.number)
        return filled.own if filled else None

    def has(self, admission: e.Admitted) -> bool:
        """Whether every record of this admission has been brought into the version. A copy has none to bring."""
        part = self.part(admission)
        return admission.repeats is not None or (part is not None and not part.counts.withheld)


@dataclass
class Feed:
    name: str
    versions: dict[str, Version] = field(default_factory=dict)
    current: str | None = None
    promotions: list[tuple[int, str]] = field(default_factory=list)  # each commit that made a version current
    admissions: list[e.Admitted] = field(default_factory=list)  # every one, by number from 1
    active: dict[int, e.Admitted] = field(default_factory=dict)  # those not withdrawn, in order of place
    in_force: dict[str, e.Admitted] = field(default_factory=dict)  # the latest of those, by batch
    admitted_at: dict[int, datetime] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    came_as: dict[str, list[Batch]] = field(default_factory=dict)  # by file name, in order of arrival
    changed: int = 0  # the last commit after which a writer must decide again

    def fork(self) -> Feed:
        """A copy on which a writer can try entries before it commits them."""
        versions = {name: replace(version, filled=dict(version.filled)) for name, version in self.versions.items()}
        admissions, active, in_force = list(self.admissions), dict(self.active), dict(self.in_force)
        return replace(self, versions=versions, admissions=admissions, active=active, in_force=in_force)

    def apply(self, entry: e.Entry) -> None:
        match entry:
            case e.Declared():
                self.versions[entry.version] = Version(entry)
            case e.Promoted():
                self.current = entry.version
            case e.Admitted():
                self.admissions.append(entry)
                self.active[entry.number] = self.in_force[entry.batch] = entry
                if entry.instead_of:
                    self.active = {a.number: a for a in sorted(self.active.values(), key=lambda a: a.place)}
            case e.Filled():
                self.versions[entry.version].filled[entry.admission] = entry
            case e.Withdrawn():
                self.active = {n: a for n, a in self.active.items() if a.batch != entry.batch}
                self.in_force.pop(entry.batch, None)

    def version(self, name: str | None = None) -> Version:
        found = self.versions.get(name or self.current or "")
        if found is None:
            known = ", ".join(self.versions) or "none, because nothing has been applied"
            raise NotFound(f"feed {self.name} has no output version {name or 'yet'}; it has {known}", version=name)
        return found

    def published(self, before: int | None = None) -> e.Admitted | None:
        """The latest standing publication, or the latest before an admission."""
        standing = (a for a in reversed(self.active.values()) if a.publication)
        return next((a for a in standing if before is None or a.number < before), None)

    def next_publication(self) -> int:
        return 1 + next((a.publication for a in reversed(self.admissions) if a.publication), 0)

    def missing(self, version: Version) -> list[e.Admitted]:
        return [admission for admission in self.active.values() if not version.has(admission)]


class State:
    def __init__(self, commits: Iterable[e.Commit] = ()) -> None:
        self.commits: list[e.Commit] = []
        self.feeds: dict[str, Feed] = {}
        self.batches: dict[str, Batch] = {}
        self.deliveries: dict[tuple[str, str], list[Batch]] = {}  # by feed and artifact
        self.attempts: dict[str, Attempt] = {}
        self.readings: dict[str, e.Reading] = {}
        self.digests: dict[str, e.Digests] = {}  # by purged reading
        self.contents: dict[str, str] = {}  # by purged reading: one digest of all its records
        self.redacted: dict[str, str] = {}
        self.jobs: dict[str, Job] = {}
        self.derived: dict[str, e.Derived] = {}
        self.derived_in: dict[str, e.Commit] = {}
        self.export_events: dict[str, list[tuple[e.Commit, e.ExportEvent]]] = {}
        self.purged: set[str] = set()  # the owners whose claims have ended
        self.merges: dict[str, e.Merged] = {}  # less the purged ones
        self.merged_into: dict[str, tuple[str, int]] = {}  # by source: the merged file, and its place there
        self.contracts: set[str] = set()  # those that are known to be retained
        self.condemned: dict[str, list[int]] = {}  # the commits that condemned each file
        self._claims: defaultdict[str | None, set[str]] = defaultdict(set)
        self._claimed_to = 0
        for commit in commits:
            self.advance(commit)

    @property
    def head(self) -> int:
        return len(self.commits)

    def feed(self, name: str) -> Feed:
        if name not in self.feeds:
            raise NotFound(f"no feed is called {name}; this store has {', '.join(self.feeds) or 'none'}", feed=name)
        return self.feeds[name]

    def batch(self, name: str) -> Batch:
        if name not in self.batches:
            raise NotFound(f"no batch is called {name}; `lab batches FEED` lists them", batch=name)
        return self.batches[name]

    def log(self, kind: type[E]) -> Iterator[tuple[e.Commit, E]]:
        """Every entry of one kind, oldest first, with its commit."""
        return ((commit, entry) for commit in self.commits for entry in commit.entries if isinstance(entry, kind))

    def as_redacted(self, problems: str | None) -> str | None:
        """A file of problems, as purges of the batches that it quotes have left it."""
        while problems and problems in self.redacted:
            problems = self.redacted[problems]
        return problems

    @property
    def claims(self) -> dict[str | None, set[str]]:
        """Each owner's files. Only what checks, copies or deletes needs them, so they are added up when asked for."""
        for entry in (entry for commit in self.commits[self._claimed_to :] for entry in commit.entries):
            for owner, file in entry.claims():
                if file:
                    self._claims[owner].add(file)
            if isinstance(entry, e.Purged):
                for name, files in entry.redacted.items():
                    self._claims[name] -= files.keys()
        self._claimed_to = self.head
        return self._claims

    def named(self, without: Iterable[str] = ()) -> set[str]:
        """The files that something still claims, or would once `without` were purged."""
        gone = self.purged.union(without)
        return set().union(*(files for owner, files in self.claims.items() if owner not in gone))

    def advance(self, commit: e.Commit) -> None:
        self.commits.append(commit)
        for entry in commit.entries:
            if isinstance(entry, e.FeedEntry):
                feed = self._feed(entry.feed)
                feed.apply(entry)
                feed.changed = commit.number
            self._note(entry, commit)

    def _note(self, entry: e.Entry, commit: e.Commit) -> None:
        match entry:
            case e.Received():
                self._receive(entry, commit)
            case e.Redelivered():
                self._name(self.batches[entry.batch], entry.file)
            case e.Started():
                self.attempts[entry.attempt] = Attempt(entry, commit.at, self.jobs.get(entry.work or ""))
                self.batches[entry.batch].attempts.append(self.attempts[entry.attempt])
                if entry.operation not in ("replay", "notification"):
                    self._request(entry, commit)
            case e.Queued():
                self.jobs[entry.work] = Job(entry)
                self._request(entry, commit)
            case e.Dispatched():
                self.jobs[entry.work].dispatched_at = commit.at
            case e.Validated():
                self.readings[entry.reading.id] = entry.reading
                self.batches[entry.reading.batch].readings.append(entry.reading)
            case e.Ended():
                self._end(entry.attempt, entry.outcome, commit)
            case e.Decided():
                self._decide(entry, commit)
            case e.Admitted():
                batch = self.batches[entry.batch]
                batch.feed.admitted_at[entry.number] = commit.at
                batch.retired, batch.superseded_by = False, None
                batch.copy_of = self.batches[batch.feed.admissions[entry.repeats - 1].batch] if entry.repeats else None
            case e.Filled():
                self.feeds[entry.feed].versions[entry.version].unmerged.add(entry.admission)
            case e.Merged():
                self.merges[entry.id] = entry
                self.feeds[entry.feed].versions[entry.version].unmerged.difference_update(entry.admissions)
                for file, sources in entry.files.items():
                    self.merged_into.update((source, (file, place)) for place, source in enumerate(sources))
            case e.Promoted():
                self.feeds[entry.feed].promotions.append((commit.number, entry.version))
            case e.Withdrawn():
                batch = self.batches[entry.batch]
                batch.withdrawal, batch.retired = entry, True
                batch.history.append((commit, entry))
            case e.Purged():
                self._purge(entry, commit)
            case e.Condemned():
                for file in entry.files:
                    self.condemned.setdefault(file, []).append(commit.number)
            case e.Derived():
                self.derived[entry.id], self.derived_in[entry.id] = entry, commit
            case e.ExportEvent():
                self.export_events.setdefault(entry.export, []).append((commit, entry))

    def _feed(self, name: str) -> Feed:
        """A feed begins with the first entry that names it."""
        return self.feeds.get(name) or self.feeds.setdefault(name, Feed(name))

    def _receive(self, entry: e.Received, commit: e.Commit) -> None:
        feed = self._feed(entry.feed)
        if entry.batch in self.batches:  # with another control file
            self.batches[entry.batch].received, feed.changed = entry, commit.number
            return
        batch = self.batches[entry.batch] = Batch(entry, commit.at, feed)
        feed.batches.append(batch)
        self.deliveries.setdefault((entry.feed, entry.artifact), []).append(batch)
        self._name(batch, entry.file)

    def _name(self, batch: Batch, file: str) -> None:
        batch.feed.came_as.setdefault(file, []).append(batch)
        if file not in batch.names:
            batch.names.append(file)

    def _request(self, entry: e.Started | e.Queued, commit: e.Commit) -> None:
        batch = self.batches[entry.batch]
        batch.request = entry
        self.contracts.add(entry.contract)
        if entry.supersedes:
            batch.to_supersede, batch.feed.changed = self.batches[entry.supersedes], commit.number

    def _decide(self, entry: e.Decided, commit: e.Commit) -> None:
        batch = self.batches[entry.batch]
        batch.decision, batch.withdrawal = entry, None
        batch.history.append((commit, entry))
        if entry.status == "discarded":
            batch.retired, batch.to_supersede = True, None
        if entry.attempt:
            self._end(entry.attempt, entry.status, commit)

    def _end(self, name: str, outcome: str, commit: e.Commit) -> None:
        attempt = self.attempts[name]
        attempt.outcome, attempt.ended_at = outcome, commit.at
        if attempt.job and not outcome.startswith("failed"):
            attempt.job.done = True
        batch = self.batches[attempt.started.batch]
        if batch.to_supersede and outcome in e.APPLIED and attempt.started.operation != "replay":
            batch.to_supersede = None
            # A correction is one commit, so whatever else that commit closes is what it supersedes.
            closed = (entry.batch for entry in commit.entries if isinstance(entry, e.Withdrawn | e.Decided))
            for other in (self.batches[each] for each in dict.fromkeys(closed) if each != batch.id):
                other.superseded_by = batch
                batch.superseded.append(other)

    def _purge(self, entry: e.Purged, commit: e.Commit) -> None:
        self.purged.update(entry.owners())
        self.digests.update(entry.digests)
        self.contents.update(entry.contents)
        for files in entry.redacted.values():
            self.redacted.update(files)
        for merge in map(self.merges.pop, entry.merged):
            self.feeds[merge.feed].versions[merge.version].unmerged.update(merge.admissions)
            for source in (source for sources in merge.files.values() for source in sources):
                self.merged_into.pop(source, None)
        for name in entry.batches:
            self.batches[name].purged = entry
            self.batches[name].history.append((commit, entry))
