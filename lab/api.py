"""The Python API. It mirrors the commands: frames for tables, small objects for the rest."""

from __future__ import annotations

import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, Unpack

import polars as pl
from msgspec import to_builtins

from lab.cluster.locations import look_up, open_storage
from lab.errors import LabError, NotFound, needing_cluster
from lab.feeds.contract import Contract
from lab.feeds.control import load_control
from lab.feeds.raw import raw_texts
from lab.pipeline import ingest, jobs, telemetry
from lab.pipeline.context import Context
from lab.pipeline.intake import inbox
from lab.pipeline.intake.receive import Delivery, as_one, unless_unfinished
from lab.pipeline.preview import Preview, previews
from lab.pipeline.results import explain, outcome, tables
from lab.pipeline.results.history import Application, account_for
from lab.pipeline.results.outcome import Outcome
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import ORIGIN, Choice, View, unresolved
from lab.pipeline.settling import replay, withdraw
from lab.pipeline.settling.withdraw import Authority
from lab.pipeline.upkeep import integrity, retention
from lab.store.entries import Overlap
from lab.store.findings import Control
from lab.store.ledger import Clock, now
from lab.store.queue import LedgerQueue, Queue
from lab.store.state import Batch
from lab.wording import warn

if TYPE_CHECKING:
    import duckdb

    from lab.cluster.broker import Broker
    from lab.cluster.copy import Copied
    from lab.lineage import Options
    from lab.pipeline.derived.calculation import Calculation
    from lab.pipeline.derived.changes import Changes
    from lab.pipeline.derived.export import Export
    from lab.pipeline.derived.inputs import Inputs
    from lab.pipeline.derived.running import Steps
    from lab.pipeline.derived.send import Format
    from lab.pipeline.results.diff import Difference
    from lab.pipeline.results.trace import Trace
    from lab.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")
ContractLike: TypeAlias = Contract | str | Path
Source: TypeAlias = str | Path | pl.DataFrame | Delivery
ControlLike: TypeAlias = Control | str | Path | None


def as_contract(contract: ContractLike) -> Contract:
    """One that came from a store reads new files by today's rules."""
    return contract.in_latest_edition() if isinstance(contract, Contract) else Contract.load(contract)


def as_control(control: ControlLike) -> Control | None:
    return load_control(Path(control)) if isinstance(control, str | Path) else control


def choosing(method: Callable[P, T]) -> Callable[P, T]:
    """Declare the keys of `Choice` as keywords in place of `**choice`: `help` lists them, and any other is an error."""
    *own, _ = inspect.signature(method).parameters.values()
    keywords = (inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in Choice.__annotations__)
    declared = inspect.signature(method).replace(parameters=[*own, *keywords])

    @wraps(method)
    def checked(*arguments: P.args, **options: P.kwargs) -> T:
        declared.bind(*arguments, **options)
        return method(*arguments, **options)

    vars(checked)["__signature__"] = declared
    return checked


def as_delivery(contract: Contract, source: Source, control: ControlLike, supersedes: str | None) -> Delivery:
    found = Delivery(Path("frame.parquet"), frame=source) if isinstance(source, pl.DataFrame) else look_up(source)
    if not isinstance(found, Delivery):
        raise LabError(f"{source} is not a file. Nothing was changed. For a folder, use ingest_all.")
    return as_one(found._replace(control=as_control(control) or found.control, supersedes=supersedes), contract)


class Store:
    """A ledger and its files. Any number of processes may have it open; give each thread its own object."""

    def __init__(self, location: str | Path, *, create: bool = True, clock: Clock = now) -> None:
        self.context = Context(open_storage(location, create=create, clock=clock))
        self.location = self.context.storage.location
        # No cycle, so that a store that is dropped closes its connections at once.
        self.context.ledger.on_commit = partial(telemetry.committed, weakref.proxy(self.context))

    def __repr__(self) -> str:
        return f"Store(feeds={self.feeds()}, commit={self.commit})"

    @property
    def commit(self) -> int:
        """The latest commit's number. Pass it as `as_of` to read these results again at any later time."""
        return self.context.ledger.refresh().head

    def ingest(
        self,
        contract: ContractLike,
        source: Source,
        *,
        control: ControlLike = None,
        supersedes: str | None = None,
        version: str | None = None,
    ) -> Outcome:
        """Apply all of a file or none of it. Whatever happens, calling again is safe."""
        contract = as_contract(contract)
        return ingest.ingest(self.context, contract, as_delivery(contract, source, control, supersedes), version)

    def deliveries(self, contract: ContractLike, paths: Iterable[str | Path | inbox.Found]) -> list[Delivery]:
        """The named files, and the complete deliveries in the named folders and object-store prefixes."""
        return inbox.deliveries(self.context.ledger.refresh(), as_contract(contract), map(look_up, paths))

    def ingest_all(
        self,
        contract: ContractLike,
        paths: Iterable[str | Path] | str | Path,
        *,
        version: str | None = None,
        scheduler: Scheduler | None = None,
    ) -> list[Outcome]:
        """Ingest files and folders in order. A refused file stops no other. A Dask `scheduler` shares the work."""
        contract = as_contract(contract)
        found = self.deliveries(contract, [paths] if isinstance(paths, str | Path) else paths)
        return list(self.ingesting(contract, found, version=version, scheduler=scheduler))

    def ingesting(
        self,
        contract: Contract,
        found: Sequence[Delivery],
        *,
        version: str | None = None,
        scheduler: Scheduler | None = None,
    ) -> Iterator[Outcome]:
        """Ingest deliveries in order, giving each outcome as it comes."""
        if scheduler is None:
            return ingest.ingest_all(self.context, contract, found, version)
        with needing_cluster():
            from lab.cluster import dask
        return dask.ingest_all(self.context, scheduler, contract, found, version)

    def release(
        self, batch: str, *, actor: str, reason: str, overlap: Overlap | None = None, supersedes: str | None = None
    ) -> Outcome:
        """Apply a held batch in spite of the checks that held it. Identities and references are judged again.

        With `supersedes`, a held or rejected batch replaces that earlier one, as its correction.
        """
        if overlap not in (None, "duplicate", "new"):
            raise LabError(f"overlap is 'duplicate' or 'new', not {overlap!r}")
        return ingest.release(self.context, batch, Authority(actor, reason), overlap, supersedes)

    def preview(self, batch: str) -> list[Preview]:
        """Each action that is open to a waiting batch, with the totals that it would give. Nothing is changed."""
        return previews(self.context, batch)

    def retry(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Judge a retained batch again, waiving nothing."""
        return ingest.retry(self.context, batch, Authority(actor, reason))

    def discard(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Close a batch that was not applied. Its evidence stays."""
        return ingest.discard(self.context, batch, Authority(actor, reason))

    def withdraw(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Take a batch and its copies out of the results. Earlier commits stay as they were."""
        notes = withdraw.withdraw(self.context, batch, Authority(actor, reason))
        retention.catch_up(self.context, [self.context.state.batches[batch]])
        return replace(outcome.standing(self.context, self.context.state.batches[batch]), notes=notes)

    def replay(
        self,
        contract: ContractLike,
        version: str,
        *,
        reread: bool = False,
        batches: Sequence[str] | None = None,
        limit: int | None = None,
        promote: bool = False,
        scheduler: Scheduler | None = None,
    ) -> replay.Replay:
        """Fill a version, or some `batches` or `limit` more records of it. An interrupted replay resumes.

        The version becomes current once it is complete, or with `promote` in any case.
        """
        contract, gained = as_contract(contract), 0
        if scheduler is not None:
            if batches is not None or limit is not None:
                raise LabError("a replay over Dask fills the whole version, so it takes no batches and no limit")
            with needing_cluster():
                from lab.cluster import dask
            gained = dask.fill(self.context, scheduler, contract, version, reread=reread)
        result = replay.replay(
            self.context, contract, version, reread=reread, batches=batches, limit=limit, promote=promote
        )
        result.accepted += gained
        return result

    @choosing
    def view(self, feed: str, **choice: Unpack[Choice]) -> View:
        """One consistent snapshot of a feed's results, unaffected by later commits."""
        return View.chosen(self.context, feed, choice)

    def _read(self, feed: str, choice: Choice, *, whole_records: bool) -> View | None:
        found = self.context.ledger.as_of(choice.get("as_of")).feed(feed)
        if found.current is None and not choice.get("version"):
            warn(*unresolved(found))
            return None
        view = self.view(feed, **choice)
        warn(*view.caveats, *(view.purge_notice() if whole_records else []))
        return view

    @choosing
    def records(self, feed: str, where: Where | None = None, **choice: Unpack[Choice]) -> pl.DataFrame:
        """Accepted records, as the version's transformation leaves them."""
        view = self._read(feed, choice, whole_records=True)
        return view.records(where) if view else pl.DataFrame()

    @choosing
    def stream(self, feed: str, where: Where | None = None, **choice: Unpack[Choice]) -> Iterator[pl.DataFrame]:
        """The same records a piece at a time, for a feed that is too large to hold."""
        view = self._read(feed, choice, whole_records=True)
        return (rows.drop(ORIGIN) for rows in (view.pieces(where or {}) if view else ()) if rows.height)

    @choosing
    def receipts(self, feed: str, **choice: Unpack[Choice]) -> pl.DataFrame:
        """Each event that has had its effect in the version: its key, and where it came from."""
        view = self._read(feed, choice, whole_records=True)
        return view.receipts() if view else pl.DataFrame()

    @choosing
    def totals(self, feed: str, **choice: Unpack[Choice]) -> pl.DataFrame:
        view = self._read(feed, choice, whole_records=False)
        return view.totals() if view else pl.DataFrame()

    @choosing
    def explain(
        self,
        feed: str,
        where: Where,
        *,
        summary: bool = False,
        raw: bool = False,
        prove: bool = False,
        **choice: Unpack[Choice],
    ) -> explain.Explanation:
        """The records behind a total; with `raw` their bytes; with `prove`, the total recomputed from those bytes."""
        return explain.explain(self.view(feed, **choice), where, summary=summary, raw=raw, prove=prove)

    def trace(
        self,
        subject: str | Path,
        where: Where | None = None,
        *,
        record: int | Sequence[int] | None = None,
        line: int | None = None,
        version: str | None = None,
        as_of: int | datetime | None = None,
        summary: bool = False,
        each: Callable[[pl.DataFrame], object] | None = None,
    ) -> Trace:
        """What records of a feed, batch, file or artifact reached in results and exports, or why they reached none.

        With `each`, the answer holds no `records`: that function is given them, a piece at a time.
        """
        from lab.pipeline.results.trace import trace

        return trace(self.context, subject, where or {}, record, line, version, as_of, summary=summary, each=each)

    def diff(
        self,
        feed: str,
        old: str | Choice,
        new: str | Choice | None = None,
        where: Where | None = None,
        *,
        summary: bool = False,
    ) -> Difference:
        """What differs between two output versions, batches or choices like `{"as_of": 9}`, and which records did it.

        One batch by itself is compared with the batch that it would supersede.
        """
        from lab.pipeline.results.diff import Pair, sides

        return Pair(*sides(self.context, feed, old, new), where or {}).difference(summary=summary)

    def calculate(
        self,
        name: str,
        steps: Steps | None = None,
        *,
        sql: str | None = None,
        python: str | None = None,
        inputs: Inputs | None = None,
        parameters: Mapping[str, str | int | bool] | None = None,
        as_of: int | datetime | None = None,
        timezone: str | None = None,
        options: Options | None = None,
    ) -> Calculation:
        """Run a query or steps over whole feeds as of one commit, and store the result with its source and inputs.

        `steps` is a self-contained function, a `.sql` file, or a Python file that defines `calculate`; `sql` and
        `python` take such a file's text. Each table of the query, or argument of the function, is the feed with that
        name, or the one that `inputs` picks. Nothing is stored if it fails.
        """
        from lab.pipeline.derived import running

        source, function = running.source_code(steps, sql, python)
        asked = running.Asked(source, function, inputs or {}, dict(parameters or {}), as_of, timezone, options)
        made = running.calculate(self.context, name, asked)
        warn(*made.caveats)
        return made

    def refresh(self, *names: str) -> list[Calculation]:
        """Run again what is behind, among these calculations and those that they read, or all. Returns the new runs."""
        from lab.pipeline.derived import running

        return list(running.refresh(self.context, names))

    def query(
        self,
        sql: str,
        *,
        inputs: Inputs | None = None,
        parameters: Mapping[str, str | int | bool] | None = None,
        feed: str | None = None,
        version: str | None = None,
        as_of: int | datetime | None = None,
        timezone: str | None = None,
    ) -> Calculation:
        """Run a query as `calculate` would, and store nothing. Its result can be explained all the same."""
        from lab.pipeline.derived import running

        asked = running.Asked(
            sql, "", inputs or {}, dict(parameters or {}), as_of, timezone, feed=feed, version=version
        )
        return running.unstored(self.context, self.context.ledger.as_of(as_of), "the query", asked)

    def calculation(self, name: str, *, as_of: int | datetime | None = None) -> Calculation:
        """The latest run under a name, or one run by its id, such as `value@2`."""
        from lab.pipeline.derived import finding

        return finding.find(self.context, self.context.ledger.as_of(as_of), name)

    def diff_runs(
        self, old: str, new: str, where: Where | None = None, *, output: str | None = None, summary: bool = False
    ) -> Changes:
        """The rows that differ between two runs, such as `value@1` and `value@2`, and the records responsible."""
        from lab.pipeline.derived.changes import changes

        return changes(self.calculation(old), self.calculation(new), where or {}, output, summary=summary)

    def calculations(self) -> pl.DataFrame:
        from lab.pipeline.derived import finding

        return finding.listing(self.context)

    @choosing
    def export(
        self,
        source: str,
        where: Where | None = None,
        *,
        totals: bool = False,
        output: str | None = None,
        name: str | None = None,
        format: Format = "csv",
        total: str | None = None,
        volume: Sequence[int] | None = None,
        not_all_null: Sequence[str] = (),
        **choice: Unpack[Choice],
    ) -> Export:
        """Capture a feed's records or totals, or a calculation's result, as a new export. It is not yet sent."""
        from lab.pipeline.derived import capture

        def run() -> Export:
            captured = capture.capture(self.context, source, where or {}, totals, output, choice)
            return capture.prepare(self.context, captured, where or {}, name, format, total, volume, not_all_null)

        return self.context.storage.persist(run)

    def exported(self, export: str) -> Export:
        """An earlier export by its id, such as `value.2`."""
        from lab.pipeline.derived.export import find

        return find(self.context, export)

    def exports(self) -> pl.DataFrame:
        from lab.pipeline.derived.export import listing

        return listing(self.context.ledger.as_of())

    def due(self, *feeds: ContractLike, now: datetime | None = None, max_age: timedelta | None = None) -> pl.DataFrame:
        """What each feed owes, and how old its usable data is. Give a contract for a feed that has never come."""
        from lab.pipeline import calendar

        return calendar.due(self.context, feeds, now, max_age)

    def arrivals(self, *feeds: ContractLike, now: datetime | None = None) -> pl.DataFrame:
        """Each day that a feed's calendar expected, and what came for it."""
        from lab.pipeline import calendar

        return calendar.arrivals(self.context, feeds, now)

    def feeds(self) -> list[str]:
        return list(self.context.ledger.as_of().feeds)

    def contract(self, feed: str, version: str | None = None) -> Contract:
        """The contract that a version was declared with."""
        return self.context.contract(self.context.ledger.as_of().feed(feed).version(version).declared.contract)

    def latest_contract(self, feed: str) -> Contract | None:
        """The contract of the feed's latest attempt or job. It has the calendar, which is no part of a version."""
        from lab.pipeline import calendar

        return calendar.latest_contract(self.context, self.context.ledger.as_of(), feed)

    def batch(self, batch: str) -> Batch:
        """What has happened to one batch."""
        return self.context.ledger.as_of().batch(batch)

    def waiting(self) -> list[Batch]:
        """The batches of all feeds that wait for a worker, a decision or a correction, oldest first."""
        return [batch for batch in self.context.ledger.as_of().batches.values() if batch.waiting]

    def batches(self, feed: str) -> pl.DataFrame:
        return tables.batches(self.context.ledger.as_of(), feed)

    def attempts(self, feed: str) -> pl.DataFrame:
        """An attempt with no outcome is still running, or was killed."""
        return tables.attempts(self.context.ledger.as_of(), feed)

    def measurements(self, feed: str) -> pl.DataFrame:
        return tables.measurements(self.context.ledger.as_of(), feed)

    def publications(self, feed: str) -> pl.DataFrame:
        return tables.publications(self.context.ledger.as_of(), feed)

    def versions(self, feed: str) -> pl.DataFrame:
        return tables.versions(self.context, self.context.ledger.as_of(), feed)

    def history(self, view: View) -> list[Application | Batch] | None:
        """What was applied and withdrawn to give the latest results; None if no set of files accounts for them."""
        return account_for(view)

    def artifact(self, batch: str) -> Path:
        """Where a batch's bytes are, as they were supplied. They have just been checked. Copy them; never edit them."""
        found = self.batch(batch)
        if found.purged:
            raise NotFound(f"{found.label} was purged by {found.purged.actor}: {found.purged.reason}")
        return self.context.files.path(found.received.artifact)

    def supplied(self, reading: str, line: int) -> str:
        """The record that starts on a line of a reading's artifact, as the text that was supplied."""
        source = self.context.ledger.as_of().readings[reading]
        path, contract = self.artifact(source.batch), self.context.contract(source.contract)
        return raw_texts(path, contract, [line])[line]

    def checks(self, batch: str) -> pl.DataFrame:
        """The rules behind a batch's latest decision, each with what was found and what was expected."""
        return tables.of_checks(self.batch(batch).checks)

    def decisions(self, batch: str) -> pl.DataFrame:
        return tables.decisions(self.context.ledger.as_of(), batch)

    def problems(self, batch: str) -> pl.DataFrame:
        return outcome.in_file_order(self.scan_problems(batch)).collect()

    def scan_problems(self, batch: str) -> pl.LazyFrame:
        """The same in no order, for a batch that has too many to hold."""
        found = self.batch(batch)
        if found.purged:
            raise NotFound(
                f"batch {batch} was purged, and its problems with it. `lab checks {batch}` has their counts."
            )
        return outcome.problems_of(self.context, found)

    def connect(
        self, feed: str | None = None, *, version: str | None = None, as_of: int | datetime | None = None
    ) -> duckdb.DuckDBPyConnection:
        """A DuckDB connection with views of one snapshot. It holds no lock on the store."""
        from lab.pipeline.results import sql

        catalogue = sql.Catalogue(self.context, self.context.ledger.as_of(as_of), feed, version)
        # Copies of remote files last as long as the connection.
        weakref.finalize(catalogue.connection, catalogue.scanner.paths.clear)
        return catalogue.whole()

    def sql(
        self,
        query: str,
        parameters: Iterable[object] = (),
        *,
        feed: str | None = None,
        version: str | None = None,
        as_of: int | datetime | None = None,
        timezone: str | None = None,
    ) -> pl.DataFrame:
        """Each feed and calculation is a table. A feed is also a schema of views, such as `totals` and `lineage`."""
        from lab.pipeline.results import sql

        catalogue = sql.Catalogue(self.context, self.context.ledger.as_of(as_of), feed, version)
        with catalogue.connection:
            return catalogue.run(query, parameters, timezone)

    def check(self) -> pl.DataFrame:
        """What is damaged; no rows if nothing is."""
        damage = integrity.check(self.context)
        if damage.is_empty() and self.context.state.derived:
            from lab.pipeline.derived.finding import changed_by_new_rules

            warn(*changed_by_new_rules(self.context))
        return damage

    def queue(self, lease_s: float = 300) -> Queue:
        """The queue inside the ledger."""
        return LedgerQueue(self.context.ledger.database, lease_s)

    def broker(self, url: str) -> Broker:
        """This store's own queue on a RabbitMQ broker."""
        with needing_cluster():
            from lab.cluster.broker import Broker
        return Broker(url, f"lab.{hashlib.sha256(self.context.storage.identity.encode()).hexdigest()[:16]}")

    def copy(self, destination: str | Path) -> Copied:
        """Copy every commit and file to a new store, or bring an earlier copy up to date."""
        from lab.cluster import copy

        return copy.copy(self.context.storage, destination)

    def submit(
        self,
        contract: ContractLike,
        source: Source,
        *,
        control: ControlLike = None,
        supersedes: str | None = None,
    ) -> jobs.Submission:
        """Retain a file and record the job of ingesting it into the current version, for a worker to do."""
        contract = as_contract(contract)
        return jobs.submit(self.context, contract, as_delivery(contract, source, control, supersedes))

    def submitting(self, contract: Contract, found: Sequence[Delivery]) -> Iterator[jobs.Submission]:
        """Submit deliveries in order, giving each job as it is recorded."""
        for delivery in found:
            with unless_unfinished(delivery):
                yield self.submit(contract, delivery, supersedes=delivery.supersedes)

    def unsent(self) -> list[str]:
        """The jobs whose notification is owed."""
        return jobs.unsent(self.context)

    def dispatch(self, queue: Queue | None = None) -> list[str]:
        """Send the notifications that are owed. After a crash one may be sent twice."""
        return jobs.notify(self.context, queue or self.queue(), self.unsent())

    def work(self, queue: Queue | None = None) -> list[Outcome]:
        """Do jobs until no message waits. Then, if one of them failed to the last, raise its error."""
        return list(self.working(queue))

    def working(self, queue: Queue | None = None) -> Iterator[Outcome]:
        """The same, giving each outcome as it comes."""
        return jobs.work(self.context, queue or self.queue())

    def recover(self, queue: Queue | None = None, *, older_than: timedelta = jobs.OVERDUE) -> jobs.Recovery:
        """Find work that was lost or interrupted, and notify for it again."""
        return jobs.recover(self.context, queue or self.queue(), older_than)

    def recover_ledger(self) -> int:
        """Bring a ledger that was restored from a backup up to date from the journal. Returns how many commits."""
        return self.context.ledger.roll_forward()

    def commits(self, as_of: int | datetime | None = None) -> list[dict[str, Any]]:
        """The ledger as it is stored, which docs/store-format.md describes."""
        return [to_builtins(commit) for commit in self.context.ledger.as_of(as_of).commits]

    def files(self) -> list[str]:
        """The name of every stored file, orphans included."""
        return sorted(self.context.files.blobs.names())

    def orphans(self) -> pl.DataFrame:
        return retention.orphans(self.context)

    def sweep(self, *, older_than: timedelta = retention.SWEEP_AFTER) -> int:
        """Remove orphans. Safe beside running writers at any age, though it may make one start again."""
        return retention.sweep(self.context, older_than)

    def purge(
        self,
        feed: str,
        *,
        before: datetime | None = None,
        batches: Sequence[str] | None = None,
        actor: str = "",
        reason: str = "",
        dry_run: bool = False,
    ) -> retention.Purge:
        """Delete the records of old or named batches, and of their copies. If interrupted, call it again."""
        if dry_run:
            return retention.dry_run(self.context, feed, before, batches)
        return retention.purge(self.context, feed, before, batches, Authority(actor, reason))
