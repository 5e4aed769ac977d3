"""The store as of one commit: a fold over the ledger's entries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeVar

from lab.errors import NotFound
from lab.store import entries as e

E = TypeVar("E", bound=e.Entry)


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


@dataclass
class Batch:
    received: e.Received
    received_at: datetime
    status: e.Status = "received"
    attempts: list[Attempt] = field(default_factory=list)
    decision: e.Decided | None = None
    readings: list[e.Reading] = field(default_factory=list)
    retired: bool = False  # withdrawn or discarded, and not released since
    purged: e.Purged | None = None

    @property
    def id(self) -> str:
        return self.received.batch


@dataclass
class Version:
    declared: e.Declared
    filled: dict[int, e.Filled] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.declared.version

    def has(self, admission: e.Admitted) -> bool:
        """Whether every record of this admission has been brought into the version."""
        filled = self.filled.get(admission.number)
        return admission.repeats is not None or (filled is not None and not filled.parts[0].counts.withheld)


@dataclass
class Feed:
    name: str
    versions: dict[str, Version] = field(default_factory=dict)
    current: str | None = None
    admissions: list[e.Admitted] = field(default_factory=list)  # every one, by number from 1
    active: dict[int, e.Admitted] = field(default_factory=dict)  # those not withdrawn
    admitted_at: dict[int, datetime] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    last_under: dict[str, Batch] = field(default_factory=dict)  # by file name
    changed: int = 0

    def fork(self) -> "Feed":
        """A copy on which a writer can try entries before it commits them."""
        versions = {name: replace(version, filled=dict(version.filled)) for name, version in self.versions.items()}
        return replace(self, versions=versions, admissions=list(self.admissions), active=dict(self.active))

    def apply(self, entry: e.Entry) -> None:
        match entry:
            case e.Declared():
                self.versions[entry.version] = Version(entry)
            case e.Promoted():
                self.current = entry.version
            case e.Admitted():
                self.admissions.append(entry)
                self.active[entry.number] = entry
            case e.Filled():
                self.versions[entry.version].filled[entry.admission] = entry
            case e.Withdrawn():
                self.active = {n: a for n, a in self.active.items() if a.batch != entry.batch}

    def version(self, name: str | None = None) -> Version:
        found = self.versions.get(name or self.current or "")
        if found is None:
            known = ", ".join(self.versions) or "none, because nothing has been applied"
            raise NotFound(f"feed {self.name} has no output version {name or 'yet'}; it has {known}", version=name)
        return found

    def admission_of(self, batch: str) -> e.Admitted | None:
        return next((a for a in reversed(self.active.values()) if a.batch == batch), None)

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
        self.digests: dict[str, e.Digests] = {}  # by reading
        self.redacted: dict[str, str] = {}
        self.jobs: dict[str, Job] = {}
        self.derived: dict[str, e.Derived] = {}
        self.export_events: dict[str, list[tuple[e.Commit, e.ExportEvent]]] = {}
        self.purged: set[str] = set()  # batches and derived results
        self.claims: defaultdict[str | None, set[str]] = defaultdict(set)
        self.condemned: dict[str, list[int]] = {}  # the commits that condemned each file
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

    def problems(self, decision: e.Decided | None) -> str | None:
        """A decision's file of problems, as purges of the batches that it quotes have left it."""
        file = decision.problems if decision else None
        while file and file in self.redacted:
            file = self.redacted[file]
        return file

    def named(self, without: Iterable[str] = ()) -> set[str]:
        """The files that something still claims, or would once `without` were purged."""
        gone = self.purged.union(without)
        return set().union(*(files for owner, files in self.claims.items() if owner not in gone))

    def advance(self, commit: e.Commit) -> None:
        self.commits.append(commit)
        for entry in commit.entries:
            for owner, file in entry.claims():
                if file:
                    self.claims[owner].add(file)
            if isinstance(entry, e.FeedEntry):
                self.feeds[entry.feed].apply(entry)
                self.feeds[entry.feed].changed = commit.number
            self._note(entry, commit)

    def _note(self, entry: e.Entry, commit: e.Commit) -> None:
        match entry:
            case e.Received() if entry.batch in self.batches:
                self.batches[entry.batch].received = entry
                self.feeds[entry.feed].changed = commit.number
            case e.Received():
                batch = self.batches[entry.batch] = Batch(entry, commit.at)
                self.feeds.setdefault(entry.feed, Feed(entry.feed)).batches.append(batch)
                self.deliveries.setdefault((entry.feed, entry.artifact), []).append(batch)
                self.feeds[entry.feed].last_under[entry.file] = batch
            case e.Redelivered():
                batch = self.batches[entry.batch]
                self.feeds[batch.received.feed].last_under[entry.file] = batch
            case e.Started():
                self.attempts[entry.attempt] = Attempt(entry, commit.at, self.jobs.get(entry.work or ""))
                self.batches[entry.batch].attempts.append(self.attempts[entry.attempt])
            case e.Ended():
                self._end(entry.attempt, entry.outcome, commit.at)
            case e.Validated():
                self.readings[entry.reading.id] = entry.reading
                self.batches[entry.reading.batch].readings.append(entry.reading)
            case e.Decided():
                self.batches[entry.batch].retired |= entry.status == "discarded"
                self.batches[entry.batch].status = entry.status
                self.batches[entry.batch].decision = entry
                if entry.attempt:
                    self._end(entry.attempt, entry.status, commit.at)
            case e.Admitted():
                self.feeds[entry.feed].admitted_at[entry.number] = commit.at
                self.batches[entry.batch].retired = False
            case e.Withdrawn():
                self.batches[entry.batch].status = "withdrawn"
                self.batches[entry.batch].retired = True
            case e.Purged():
                self.purged.update(entry.batches, entry.derived)
                self.digests.update(entry.digests)
                for name, files in entry.redacted.items():
                    self.claims[name] -= files.keys()
                    self.redacted.update(files)
                for name in entry.batches:
                    self.batches[name].purged = entry
            case e.Condemned():
                for file in entry.files:
                    self.condemned.setdefault(file, []).append(commit.number)
            case e.Queued():
                self.jobs[entry.work] = Job(entry)
            case e.Dispatched():
                self.jobs[entry.work].dispatched_at = commit.at
            case e.Derived():
                self.derived[entry.id] = entry
            case e.ExportEvent():
                self.export_events.setdefault(entry.export, []).append((commit, entry))

    def _end(self, name: str, outcome: str, at: datetime) -> None:
        attempt = self.attempts[name]
        attempt.outcome, attempt.ended_at = outcome, at
        if attempt.job and not outcome.startswith("failed"):
            attempt.job.done = True
