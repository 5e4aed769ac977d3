"""The Python API. It mirrors the commands: frames for tables, small objects for the rest."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias, TypedDict, Unpack

import polars as pl

from lab.cluster.locations import needing_cluster, open_storage
from lab.errors import LabError, NotFound
from lab.feeds.contract import Contract
from lab.feeds.control import load_control
from lab.pipeline import arrival, dispatch, ingest, integrity, replay, retention, withdraw
from lab.pipeline.context import Context, notices
from lab.pipeline.dispatch import OVERDUE, Recovery
from lab.pipeline.display import Shown
from lab.pipeline.results import explain, tables
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import View
from lab.pipeline.verdicts import Outcome, problems_of, standing_outcome
from lab.store.entries import Overlap
from lab.store.findings import Control
from lab.store.ledger import Clock, now
from lab.store.queue import LedgerQueue, Queue

if TYPE_CHECKING:
    import duckdb

    from lab.cluster.broker import Broker
    from lab.cluster.dask import Scheduler
    from lab.lineage import Options
    from lab.pipeline.calculated import Calculation
    from lab.pipeline.calculations import Inputs, Steps
    from lab.pipeline.exported import Export
    from lab.pipeline.outbound import Format
    from lab.pipeline.results.diff import Difference
    from lab.pipeline.results.trace import Trace

ContractLike: TypeAlias = Contract | str | Path
Source: TypeAlias = str | Path | pl.DataFrame
ControlLike: TypeAlias = Control | str | Path | None


class Choice(TypedDict, total=False):
    """Which results to read. The defaults are the current version, the latest publication and the latest commit."""

    version: str | None
    publication: int | None
    as_of: int | datetime | None  # a commit, or the time of publication
    effective_on: date | None
    received_by: datetime | None


@dataclass(repr=False)
class Copied(Shown):
    destination: str
    commit: int
    commits_copied: int
    files_copied: int


def as_contract(contract: ContractLike) -> Contract:
    return contract if isinstance(contract, Contract) else Contract.load(Path(contract))


def as_control(control: ControlLike) -> Control | None:
    return load_control(Path(control)) if isinstance(control, str | Path) else control


@contextmanager
def as_file(source: Source) -> Iterator[Path]:
    """A frame is delivered, and so retained, as a Parquet file."""
    if not isinstance(source, pl.DataFrame):
        yield arrival.require_file(Path(source))
        return
    with TemporaryDirectory() as folder:
        source.rechunk().write_parquet(Path(folder) / "frame.parquet")
        yield Path(folder) / "frame.parquet"


class Store:
    """A ledger and its files. Any number of processes may have it open; give each thread its own object."""

    def __init__(self, location: str | Path, *, create: bool = True, clock: Clock = now) -> None:
        self.context = Context(open_storage(location, create=create, clock=clock))
        self.location = self.context.storage.location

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
        with as_file(source) as path:
            return ingest.ingest(self.context, as_contract(contract), path, as_control(control), supersedes, version)

    def deliveries(self, contract: ContractLike, paths: Iterable[str | Path]) -> list[arrival.Delivery]:
        """The named files, and the complete deliveries in the named folders."""
        contract = as_contract(contract)
        state, paths = self.context.ledger.refresh(), list(map(Path, paths))
        feed = state.feeds.get(contract.name)
        # A supplier that has sent control files is waited for, even when its folder holds none just now.
        needs_control = contract.policy.control or bool(feed and feed.batches[-1].received.control)
        found = arrival.deliveries(paths, needs_control=needs_control)
        scanned = {delivery.path for delivery in found}.difference(paths)
        return [d for d in found if not (feed and d.path in scanned and ingest.left_behind(state, feed, d))]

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
        found: Sequence[arrival.Delivery],
        *,
        version: str | None = None,
        scheduler: Scheduler | None = None,
    ) -> Iterator[Outcome]:
        """Ingest deliveries in order, giving each outcome as it comes."""
        if scheduler is None:
            return (self.ingest(contract, path, control=control, version=version) for path, control in found)
        with needing_cluster():
            from lab.cluster import dask
        return dask.ingest_all(self.context, scheduler, contract, found, version)

    def release(self, batch: str, *, actor: str, reason: str, overlap: Overlap | None = None) -> Outcome:
        """Apply a held batch in spite of the checks that held it. Identities and references are judged again."""
        if overlap not in (None, "duplicate", "new"):
            raise LabError(f"overlap is 'duplicate' or 'new', not {overlap!r}")
        return ingest.release(self.context, batch, actor, reason, overlap)

    def retry(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Judge a retained batch again, waiving nothing."""
        return ingest.retry(self.context, batch, actor, reason)

    def discard(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Close a batch that was not applied. Its evidence stays."""
        withdraw.discard(self.context, batch, actor, reason)
        return standing_outcome(self.context, self.context.state.batches[batch])

    def withdraw(self, batch: str, *, actor: str, reason: str) -> Outcome:
        """Make results what they would be had the batch never been applied. Earlier commits stay as they were."""
        withdraw.withdraw(self.context, batch, actor, reason)
        return standing_outcome(self.context, self.context.state.batches[batch])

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

    def view(self, feed: str, **choice: Unpack[Choice]) -> View:
        """One consistent snapshot of a feed's results, unaffected by later commits."""
        state = self.context.ledger.as_of(choice.pop("as_of", None))
        return View.of(self.context, state, feed, **choice)  # type: ignore[misc]

    def _read(self, feed: str, choice: Choice, *, whole_records: bool) -> View | None:
        if not choice.get("version") and self.context.ledger.as_of(choice.get("as_of")).feed(feed).current is None:
            return None
        view = self.view(feed, **choice)
        for caveat in view.caveats + (view.purge_notice() if whole_records else []):
            notices.warning(caveat)
        return view

    def records(self, feed: str, where: Where | None = None, **choice: Unpack[Choice]) -> pl.DataFrame:
        """Accepted records, as the version's transformation leaves them."""
        view = self._read(feed, choice, whole_records=True)
        return view.records(where) if view else pl.DataFrame()

    def receipts(self, feed: str, **choice: Unpack[Choice]) -> pl.DataFrame:
        """Each event that has had its effect in the version: its key, and where it came from."""
        view = self._read(feed, choice, whole_records=True)
        return view.receipts() if view else pl.DataFrame()

    def totals(self, feed: str, **choice: Unpack[Choice]) -> pl.DataFrame:
        view = self._read(feed, choice, whole_records=False)
        return view.totals() if view else pl.DataFrame()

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
    ) -> Trace:
        """What records of a feed, batch, file or artifact reached in results and exports, or why they reached none."""
        from lab.pipeline.results.trace import trace

        return trace(
            self, subject, where or {}, record=record, line=line, version=version, as_of=as_of, summary=summary
        )

    def diff(
        self, feed: str, old: str | Choice, new: str | Choice, where: Where | None = None, *, summary: bool = False
    ) -> Difference:
        """What differs between two output versions, or choices like `{"publication": 1}`, and which records did it."""
        from lab.pipeline.results.diff import diff

        head = self.commit  # both sides read one snapshot, unless they name their own
        sides = (Choice(version=side) if isinstance(side, str) else side.copy() for side in (old, new))
        was, now = (self.view(feed, **s | ({"as_of": head} if s.get("as_of") is None else {})) for s in sides)
        return diff(was, now, where or {}, summary=summary)

    def calculate(
        self,
        name: str,
        steps: Steps,
        *,
        inputs: Inputs | None = None,
        parameters: Mapping[str, str | int | bool] | None = None,
        as_of: int | datetime | None = None,
        options: Options | None = None,
    ) -> Calculation:
        """Run steps over whole feeds as of one commit, and store the result with their source and complete lineage.

        `steps` is a self-contained function, or a file or text that defines `calculate`. Each of its arguments gets a
        Stream: of the feed with that name, or the one that `inputs` picks. Nothing is stored if a step fails.
        """
        from lab.pipeline import calculations

        state = self.context.ledger.as_of(as_of)
        return calculations.calculate(self.context, name, steps, inputs or {}, parameters or {}, state, options)

    def calculation(self, name: str, *, as_of: int | datetime | None = None) -> Calculation:
        """The latest run under a name, or one run by its id, such as `value@2`."""
        from lab.pipeline import calculations

        return calculations.find(self.context, self.context.ledger.as_of(as_of), name)

    def calculations(self) -> pl.DataFrame:
        from lab.pipeline import calculations

        return calculations.listing(self.context.ledger.refresh())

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
        from lab.pipeline import exports

        captured = exports.capture(self, source, where or {}, totals, output, choice)
        return exports.prepare(self.context, captured, where or {}, name, format, total, volume, not_all_null)

    def exported(self, export: str) -> Export:
        """An earlier export by its id, such as `value.2`."""
        from lab.pipeline import exports

        return exports.find(self.context, export)

    def exports(self) -> pl.DataFrame:
        from lab.pipeline import exports

        return exports.listing(self.context.ledger.refresh())

    def due(self, *feeds: ContractLike, now: datetime | None = None, max_age: timedelta | None = None) -> pl.DataFrame:
        """What each feed owes, and how old its usable data is. Give a contract for a feed that has never come."""
        from lab.pipeline import calendar

        return calendar.due(self.context, feeds, now, max_age)

    def arrivals(self, *feeds: ContractLike, now: datetime | None = None) -> pl.DataFrame:
        """Each day that a feed's calendar expected, and what came for it."""
        from lab.pipeline import calendar

        return calendar.arrivals(self.context, feeds, now)

    def feeds(self) -> list[str]:
        return list(self.context.ledger.refresh().feeds)

    def contract(self, feed: str, version: str | None = None) -> Contract:
        """The contract that a version was declared with."""
        return self.context.contract(self.context.ledger.refresh().feed(feed).version(version).declared.contract)

    def batches(self, feed: str) -> pl.DataFrame:
        return tables.batches(self.context.ledger.refresh(), feed)

    def attempts(self, feed: str) -> pl.DataFrame:
        """An attempt with no outcome is still running, or was killed."""
        return tables.attempts(self.context.ledger.refresh(), feed)

    def measurements(self, feed: str) -> pl.DataFrame:
        return tables.measurements(self.context.ledger.refresh(), feed)

    def publications(self, feed: str) -> pl.DataFrame:
        return tables.publications(self.context.ledger.refresh(), feed)

    def versions(self, feed: str) -> pl.DataFrame:
        return tables.versions(self.context, self.context.ledger.refresh(), feed)

    def checks(self, batch: str) -> pl.DataFrame:
        return tables.checks(self.context.ledger.refresh(), batch)

    def decisions(self, batch: str) -> pl.DataFrame:
        return tables.decisions(self.context.ledger.refresh(), batch)

    def problems(self, batch: str) -> pl.DataFrame:
        found = self.context.ledger.refresh().batch(batch)
        if found.purged:
            raise NotFound(
                f"batch {batch} was purged, and its problems with it. `lab checks {batch}` has their counts."
            )
        return problems_of(self.context, found).collect()

    def connect(
        self, feed: str | None = None, *, version: str | None = None, as_of: int | datetime | None = None
    ) -> duckdb.DuckDBPyConnection:
        """A DuckDB connection with views of one snapshot. It holds no lock on the store."""
        from lab.pipeline.results import sql

        with self.context.files.holding() as paths:
            connection = sql.connect(self.context, self.context.ledger.as_of(as_of), feed, version)
        weakref.finalize(connection, paths.clear)  # copies of remote files last as long as the connection
        return connection

    def sql(
        self,
        query: str,
        parameters: Iterable[object] = (),
        *,
        feed: str | None = None,
        version: str | None = None,
        as_of: int | datetime | None = None,
    ) -> pl.DataFrame:
        """Query `records`, `receipts`, `lineage`, `batches`, `attempts` and `totals`; each feed is a schema."""
        from lab.pipeline.results import sql

        with self.connect(feed, version=version, as_of=as_of) as connection:
            return sql.query(connection, query, parameters)

    def check(self) -> pl.DataFrame:
        """What is damaged; no rows if nothing is."""
        return integrity.check(self.context)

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

        target = open_storage(destination, create=True)
        commits, files = copy.copy(self.context.storage, target)
        return Copied(target.location, target.state.head, commits, files)

    def submit(
        self,
        contract: ContractLike,
        source: Source,
        *,
        control: ControlLike = None,
        supersedes: str | None = None,
    ) -> dispatch.Submission:
        """Retain a file and record the job of ingesting it into the current version, for a worker to do."""
        with as_file(source) as path:
            return dispatch.submit(self.context, as_contract(contract), path, as_control(control), supersedes)

    def dispatch(self, queue: Queue | None = None) -> list[str]:
        """Send the notifications that are owed. After a crash one may be sent twice."""
        return dispatch.dispatch(self.context, queue or self.queue())

    def work(self, queue: Queue | None = None) -> list[Outcome]:
        """Do jobs until no message waits. Then, if one of them failed to the last, raise its error."""
        return list(dispatch.work(self.context, queue or self.queue()))

    def recover(self, queue: Queue | None = None, *, older_than: timedelta = OVERDUE) -> Recovery:
        """Find work that was lost or interrupted, and notify for it again."""
        return dispatch.recover(self.context, queue or self.queue(), older_than)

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
        actor: str,
        reason: str,
    ) -> retention.Purge:
        """Delete the records of old or named batches from every file. If interrupted, call it again."""
        return retention.purge(self.context, feed, before, batches, actor, reason)
