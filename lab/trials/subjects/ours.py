"""This project's pipeline, driven through its Python API. The trial adds no hook to it."""

import csv
import hashlib
import io
import json
import logging
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import polars as pl

from lab import (
    Contract,
    ContractError,
    Delivery,
    NoSuchView,
    NotFound,
    Outcome,
    Queue,
    Refused,
    Store,
    StoreError,
    View,
    thresholds,
)
from lab.feeds.control import load_control
from lab.quoting import quoted
from lab.trials import corpus
from lab.trials.faults.history import Amount, as_amount, as_text
from lab.trials.faults.model import answer_to_query
from lab.trials.faults.schedule import FAMILIES, OF_SERVERS

SNAPSHOTS, LEDGER = "snapshots", "ledger.sqlite"
AUTHORITY: dict[str, Any] = {"actor": "bench", "reason": "a fault trial"}
AT_ONCE = timedelta(0)

Row = dict[str, Any]


class TrialContracts:
    """The trial's contract, which is the corpus's or the user's, and what the operations derive from it."""

    def __init__(self, text: str) -> None:
        settings = tomllib.loads(text)
        self.text, self.feed, self.key = text, settings["name"], settings["key"]
        self.by, self.amount = settings["totals"].get("by", []), settings["totals"]["sum"]

    @cached_property
    def first(self) -> Contract:
        return Contract.parse(self.text)

    @cached_property
    def doubled(self) -> Contract:
        step = f"records.map('double', **{{{self.amount!r}: pl.col({self.amount!r}) * 2}})"
        source = f"def transform(records):\n    return {step}\n"
        return Contract.parse(f"{self.text}\n[transform]\nsource = {json.dumps(source)}\n")

    @cached_property
    def replacing(self) -> Contract:
        return Contract.parse(f'mode = "replace"\n{corpus.contract(name=SNAPSHOTS)}')

    @property
    def steps(self) -> str:
        step = f"records.aggregate('sum', by={self.by!r}, total=pl.col({self.amount!r}).sum())"
        return f"def calculate(records):\n    return {step}\n"

    @property
    def sql(self) -> str:
        columns = [*map(quoted, self.by), f"sum({quoted(self.amount)}) AS total"]
        return f"SELECT {', '.join(columns)} FROM {quoted(self.feed)} GROUP BY ALL"

    def id(self, row: Row) -> list[object]:
        return [row[name] for name in self.key]

    def account(self, row: Row) -> str:
        return as_text([row[name] for name in self.by])

    def events(self, rows: Iterable[Row]) -> list[tuple[object, ...]]:
        return [(self.id(row), self.account(row), row[self.amount]) for row in rows]

    def totals(self, frame: pl.DataFrame) -> dict[str, Amount]:
        totals: dict[str, Amount] = {}
        for row in frame.iter_rows(named=True):
            totals[self.account(row)] = totals.get(self.account(row), 0) + as_amount(row["total"])
        return totals

    def output(self, view: View) -> dict[str, Any]:
        return {
            "events": self.events(view.records().to_dicts()),
            "totals": self.totals(view.totals()),
            "receipts": [(self.id(row), row["file"], row["record"]) for row in view.receipts().to_dicts()],
        }


terms_of = cache(TrialContracts)


class Ours:
    """`location` puts the store elsewhere; `{trial}` in it is replaced by a name that no other trial has."""

    promises = tuple(family for family in FAMILIES if family not in OF_SERVERS)
    works_in = "lab.pipeline.ingest:validate"
    preload = ("numpy.ma", "lab.pipeline.derived.capture")

    def __init__(self, place: Path, location: str | None = None) -> None:
        self.place = place
        self.location = (
            location.replace("{trial}", place.parent.name.replace("-", "_")) if location else place / "store"
        )
        self.terms = terms_of((place.parent / "inbox" / "contract.toml").read_text(encoding="utf-8"))
        self.feed = self.terms.feed
        self._store: Store | None = None
        logging.getLogger("lab").setLevel(logging.ERROR)

    @property
    def store(self) -> Store:
        self._store = self._store or Store(self.location)
        return self._store

    def queue(self) -> Queue:
        """Every lease has run out by the time another worker looks, which is the hardest case."""
        return self.store.queue(lease_s=0)

    def deliver(self, file: Path) -> str:
        return "refused" if self._send(self.store.ingest, file).refused else "applied"

    def submit(self, file: Path) -> None:
        self._send(self.store.submit, file)

    def publish(self, file: Path) -> str:
        return "refused" if self.store.ingest(self.terms.replacing, file).refused else "applied"

    def release(self, file: Path) -> str:
        return _answer(lambda: self.store.release(self._batch(file), **AUTHORITY).refused, "applied")

    def supersede(self, file: Path, old: Path) -> str:
        return _answer(lambda: self._send(self.store.ingest, file, supersedes=self._batch(old)).refused, "applied")

    def discard(self, file: Path) -> str:
        return _answer(lambda: self.store.discard(self._batch(file), **AUTHORITY))

    def withdraw(self, file: Path) -> str:
        return _answer(lambda: self.store.withdraw(self._batch(file), **AUTHORITY))

    def purge(self, file: Path) -> str:
        return _answer(lambda: self.store.purge(self.feed, batches=[self._batch(file)], **AUTHORITY))

    def replay(self) -> str:
        try:
            return "done" if self.store.replay(self.terms.doubled, "v2").current else "refused"
        except NotFound:
            return "refused"

    def export(self) -> str:
        """Send the current records, after whatever an earlier call left unsent."""

        def send() -> None:
            for export in self.store.exports().filter(purged=False).iter_rows(named=True):
                if export["status"] in ("prepared", "sending"):
                    self.store.exported(export["export"]).send(self.place / "outbox")
            self.store.export(self.feed).send(self.place / "outbox")

        return _answer(send)

    def calculate(self) -> str:
        return _answer(lambda: self.store.calculate("steps", python=self.terms.steps, inputs={"records": self.feed}))

    def analyse(self) -> str:
        if self.feed not in self.store.feeds():
            return "refused"
        return _answer(lambda: self.store.calculate("query", sql=self.terms.sql))

    def query(self) -> str:
        try:
            rows = self.store.sql("FROM records", feed=self.feed)
        except (NotFound, NoSuchView):  # nothing has been delivered, or nothing applied
            return answer_to_query([])
        return answer_to_query([as_amount(amount) for amount in rows[self.terms.amount]])

    def sweep(self) -> None:
        self.store.sweep(older_than=AT_ONCE)

    def dispatch(self, fault: str | None = None) -> int:
        """Returns how many notifications the fault affected."""
        if fault is None:
            self.store.dispatch(self.queue())
            return 0
        nowhere: Any = SimpleNamespace(send=lambda job: None)
        jobs = self.store.dispatch(nowhere)
        for job in {"duplicate": sorted(jobs * 2, key=jobs.index), "reorder": jobs[::-1], "drop": []}[fault]:
            self.queue().send(job)
        return 0 if fault == "reorder" and len(jobs) < 2 else len(jobs)

    def work(self) -> None:
        self.store.work(self.queue())

    def recover(self) -> None:
        self.store.recover(self.queue(), older_than=AT_ONCE)
        self.work()

    def backup(self) -> None:
        """Of the ledger alone, which the files and the journal then outgrow."""
        shutil.copyfile(Path(self.store.location, LEDGER), self.place / "backup")

    def restore(self) -> None:
        shutil.copyfile(self.place / "backup", Path(self.location, LEDGER))
        Store(self.location).recover_ledger()

    def audit(self) -> str:
        return "; ".join(f"{name[:12]} {problem}" for name, _, problem in self.store.check().rows()) or "sound"

    def read(self) -> dict[str, Any]:
        if not (store := self._existing()):
            return {"versions": {}}
        mark, feeds = store.commit, store.feeds()
        reading: dict[str, Any] = {"versions": {}, "attempts": [], "mark": mark, "repeats": [], "refused": []}
        for name in self._shown(store, mark):
            reading["versions"][name] = self.terms.output(store.view(self.feed, version=name))
        if SNAPSHOTS in feeds:
            numbers = store.publications(SNAPSHOTS)["publication"]
            reading["publications"] = [self.terms.output(store.view(SNAPSHOTS, publication=n)) for n in numbers]
        controls = sorted(self.place.glob("outbox/*.control.json"))
        reading["exports"] = [{"events": self.terms.events(_received(control))} for control in controls]
        runs = [store.calculation(run) for run in store.calculations().filter(purged=False)["calculation"]]
        reading["calculations"] = [{"events": [], "totals": self.terms.totals(run.result)} for run in runs]
        stored = {name.partition(".")[0] for name in store.files()}
        batches = [store.batch(batch) for feed in feeds for batch in store.batches(feed)["batch"]]
        reading["retained"] = [b.received.file for b in batches if b.received.artifact in stored]
        for batch in batches:
            file, tried = batch.received.file, [a for a in batch.attempts if a.started.operation != "replay"]
            reading["attempts"] += [file] * len(tried)
            reading["refused"] += [file] * (batch.status in ("held", "rejected"))
            if batch.decision and batch.status == "applied":
                counts = batch.decision.counts
                repeats = [counts.duplicates, *(counts.records for a in tried if a.outcome == "duplicate")]
                reading["repeats"] += [(file, count) for count in repeats if count]
        return reading

    def recall(self, mark: int) -> dict[str, Any]:
        views = {name: self.store.view(self.feed, version=name, as_of=mark) for name in self._shown(self.store, mark)}
        return {
            "versions": {
                name: {"events": [], "totals": self.terms.totals(view.totals())} for name, view in views.items()
            },
            "mark": mark,
        }

    def files(self) -> dict[str, list[Path]]:
        """Every kind of stored file, found by the field of the ledger that names it."""
        folder, orphans = Path(self.store.location), set(self.store.orphans()["name"])
        if not (ledger := folder / LEDGER).exists():
            return {}
        kinds = {"ledger": [ledger]}
        named = {name.partition(".")[0]: name for name in self.store.files() if name not in orphans}
        for kind, value in _leaves(self.store.commits(), ""):
            if value in named:
                kinds.setdefault(kind, []).append(folder / "files" / named.pop(value))
        return kinds

    def _existing(self) -> Store | None:
        """A reader must not create the store, or finish creating it."""
        try:
            return Store(self.location, create=False)
        except StoreError as error:
            if "there is no store" in str(error):
                return None
            raise

    def _send(self, method: Callable[..., Any], file: Path, **options: str) -> Any:
        """Deliver under the contract of the current version, as a user does once told that it has changed."""
        control = path if (path := file.with_suffix(".json")).exists() else None
        # Only this delivery may have a record set aside, so that the others must still be refused whole.
        terms = terms_of(corpus.contract(max_invalid=1)) if file.stem == "contested" else self.terms
        try:
            return method(terms.first, file, control=control, **options)
        except ContractError:
            return method(terms.doubled, file, control=control, **options)

    def _batch(self, file: Path) -> str:
        artifact = hashlib.sha256(file.read_bytes()).hexdigest()
        if self.feed not in self.store.feeds():
            return "unknown"
        return next(iter(self.store.batches(self.feed).filter(artifact=artifact)["batch"]), "unknown")

    def _shown(self, store: Store, mark: int) -> list[str]:
        """A replay's version is shown once it is current. Until then, it is the replay's own business."""
        try:
            return list(dict.fromkeys(("v1", store.view(self.feed, as_of=mark).version.name)))
        except NotFound:  # nothing has been applied
            return []


class OursTiny(Ours):
    """The same, with its deliveries sent down the paths that millions of records, or a folder of files, take."""

    def __init__(self, place: Path, location: str | None = None) -> None:
        super().__init__(place, location)
        vars(thresholds).update(thresholds.TINY)  # for the rest of this process, which serves no other subject

    def deliver(self, file: Path) -> str:
        def as_a_group(contract: Contract, file: Path, control: Path | None) -> Outcome:
            (outcome,) = self.store.ingesting(contract, [Delivery(file, load_control(control) if control else None)])
            return outcome

        return "refused" if self._send(as_a_group, file).refused else "applied"


def _answer(operation: Callable[[], object], success: str = "done") -> str:
    """An operation is refused if it raises such an error, or returns True."""
    try:
        return "refused" if operation() is True else success
    except (NotFound, Refused):
        return "refused"


def _received(control: Path) -> Iterable[Row]:
    """An export as its recipient sees it, who takes the control file as the sign that it is complete."""
    stated = json.loads(control.read_bytes())
    data = control.with_name(stated["file"]).read_bytes()
    if hashlib.sha256(data).hexdigest() != stated["sha256"]:
        raise ValueError(f"{stated['file']} does not match its control file")
    return csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))


def _leaves(value: object, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield "merged", key  # only a merge names files by a mapping's keys
            yield from _leaves(item, key if key.isidentifier() and key != "file" else field)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, field)
    elif isinstance(value, str):
        yield field, value
