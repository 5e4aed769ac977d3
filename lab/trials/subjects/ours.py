"""This project's pipeline, driven through its Python API. The trial adds no hook to it."""

import csv
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from lab.api import Store
from lab.errors import ContractError, NotFound, Refused, StoreError
from lab.feeds.contract import Contract
from lab.pipeline.results.view import View
from lab.store.queue import Queue
from lab.store.storage import LEDGER
from lab.trials.faults.schedule import FAMILIES

FEED, SNAPSHOTS = "adjustments", "snapshots"
COLUMNS = """
key = ["event_id"]

[columns]
event_id = { type = "integer" }
account = { type = "text" }
amount = { type = "integer" }
unit = { type = "text" }
effective_at = { type = "timestamp" }

[totals]
by = ["account"]
period = { column = "effective_at", every = "month" }
sum = "amount"
"""
DOUBLED = """
[transform]
source = '''
def transform(records):
    return records.map("double", amount=pl.col("amount") * 2)
'''
"""
FIRST = f'name = "{FEED}"\n{COLUMNS}'
REPLACING = f'name = "{SNAPSHOTS}"\nmode = "replace"\n{COLUMNS}'
AUTHORITY: dict[str, Any] = {"actor": "bench", "reason": "a fault trial"}
AT_ONCE = timedelta(0)

contract = cache(Contract.parse)


class Faulty:
    """A queue that repeats, reverses or loses what it is sent."""

    def __init__(self, queue: Queue, fault: str, expected: int) -> None:
        self.receive, self.acknowledge, self.fail = queue.receive, queue.acknowledge, queue.fail
        self.queue, self.fault, self.expected = queue, fault, expected
        self.given: list[str] = []

    def send(self, work: str) -> None:
        self.given.append(work)
        if self.fault == "duplicate":
            self.queue.send(work)
            self.queue.send(work)
        elif self.fault == "reorder" and len(self.given) == self.expected:
            for earlier in reversed(self.given):
                self.queue.send(earlier)


class Ours:
    """`location` puts the store elsewhere; `{trial}` in it is replaced by a name that no other trial has."""

    promises = tuple(FAMILIES)
    stepped = True
    works_in = "lab.pipeline.ingest:validate"
    preload = ("sqlalchemy.dialects.sqlite", "numpy.ma", "lab.pipeline.derived.capture")

    def __init__(self, place: Path, location: str | None = None) -> None:
        self.place = place
        self.location = (
            location.replace("{trial}", place.parent.name.replace("-", "_")) if location else place / "store"
        )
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
        return "refused" if self.store.ingest(contract(REPLACING), file).refused else "applied"

    def release(self, file: Path) -> str:
        try:
            return "refused" if self.store.release(self._batch(file), **AUTHORITY).refused else "applied"
        except NotFound:
            return "refused"

    def withdraw(self, file: Path) -> str:
        return _answer(lambda: self.store.withdraw(self._batch(file), **AUTHORITY))

    def purge(self, file: Path) -> str:
        return _answer(lambda: self.store.purge(FEED, batches=[self._batch(file)], **AUTHORITY))

    def replay(self) -> str:
        try:
            return "done" if self.store.replay(contract(FIRST + DOUBLED), "v2").current else "refused"
        except NotFound:
            return "refused"

    def export(self) -> str:
        """Send the current records, after whatever an earlier call left unsent."""

        def send() -> None:
            for export in self.store.exports().filter(purged=False).iter_rows(named=True):
                if export["status"] in ("prepared", "sending"):
                    self.store.exported(export["export"]).send(self.place / "outbox")
            self.store.export(FEED).send(self.place / "outbox")

        return _answer(send)

    def sweep(self) -> None:
        self.store.sweep(older_than=AT_ONCE)

    def dispatch(self, fault: str | None = None) -> int:
        """Returns how many notifications the fault affected."""
        if fault is None:
            self.store.dispatch(self.queue())
            return 0
        jobs = self.store.context.ledger.refresh().jobs.values()
        faulty = Faulty(self.queue(), fault, sum(not (job.done or job.dispatched_at) for job in jobs))
        sent = len(self.store.dispatch(faulty))
        return 0 if fault == "reorder" and sent < 2 else sent

    def work(self) -> None:
        self.store.work(self.queue())

    def recover(self) -> None:
        self.store.recover(self.queue(), older_than=AT_ONCE)
        self.work()

    def audit(self) -> str:
        return "; ".join(f"{name[:12]} {problem}" for name, _, problem in self.store.check().rows()) or "sound"

    def read(self) -> dict[str, Any]:
        if not (store := self._existing()):
            return {"versions": {}}
        mark, feeds = store.commit, store.feeds()
        state = store.context.state
        reading: dict[str, Any] = {"versions": {}, "attempts": [], "mark": mark, "repeats": [], "refused": []}
        for name in _shown(store, mark):
            reading["versions"][name] = _view(store.view(FEED, version=name))
        if SNAPSHOTS in feeds:
            numbers = store.publications(SNAPSHOTS)["publication"]
            reading["publications"] = [_view(store.view(SNAPSHOTS, publication=number)) for number in numbers]
        reading["exports"] = [_received(control) for control in sorted(self.place.glob("outbox/*.control.json"))]
        stored = {blob.name.partition(".")[0] for blob in store.context.files.blobs.listing()}
        reading["retained"] = [b.received.file for b in state.batches.values() if b.received.artifact in stored]
        for batch in state.batches.values():
            file, tried = batch.received.file, [a for a in batch.attempts if a.started.operation != "replay"]
            reading["attempts"] += [file] * len(tried)
            reading["refused"] += [file] * (batch.status in ("held", "rejected"))
            if batch.decision and batch.status == "applied":
                counts = batch.decision.counts
                repeats = [counts.duplicates, *(counts.records for a in tried if a.outcome == "duplicate")]
                reading["repeats"] += [(file, count) for count in repeats if count]
        return reading

    def recall(self, mark: int) -> dict[str, Any]:
        views = {name: self.store.view(FEED, version=name, as_of=mark) for name in _shown(self.store, mark)}
        return {
            "versions": {name: {"events": [], "totals": _totals(view)} for name, view in views.items()},
            "mark": mark,
        }

    def files(self) -> dict[str, list[Path]]:
        """Every kind of stored file, found by the field of the ledger that names it."""
        files, state = self.store.context.files, self.store.context.ledger.refresh()
        kinds = {"ledger": [ledger]} if (ledger := self.place / "store" / LEDGER).exists() else {}
        named = state.named()
        for kind, value in _leaves(msgspec.to_builtins(state.commits), ""):
            if value in named:
                named.remove(value)
                kinds.setdefault(kind, []).append(files.blobs.fetch(files.name(value)))
        return kinds

    def _existing(self) -> Store | None:
        """A reader must not create the store, or finish creating it."""
        try:
            return Store(self.location, create=False)
        except StoreError as error:
            if "there is no store" in str(error):
                return None
            raise

    def _send(self, method: Callable[..., Any], file: Path) -> Any:
        """Deliver under the contract of the current version, as a user does once told that it has changed."""
        control = path if (path := file.with_suffix(".json")).exists() else None
        try:
            return method(contract(FIRST), file, control=control)
        except ContractError:
            return method(contract(FIRST + DOUBLED), file, control=control)

    def _batch(self, file: Path) -> str:
        artifact = hashlib.sha256(file.read_bytes()).hexdigest()
        batches = self.store.context.ledger.refresh().deliveries.get((FEED, artifact))
        return batches[0].id if batches else "unknown"


def _answer(operation: Callable[[], object]) -> str:
    try:
        operation()
    except (NotFound, Refused):
        return "refused"
    return "done"


def _shown(store: Store, mark: int) -> list[str]:
    """A replay's version is shown once it is current. Until then, it is the replay's own business."""
    feed = store.context.ledger.as_of(mark).feeds.get(FEED)
    return list(dict.fromkeys(("v1", feed.current))) if feed and feed.current else []


def _totals(view: View) -> dict[str, int]:
    totals: dict[str, int] = {}
    for row in view.totals().iter_rows(named=True):
        totals[row["account"]] = totals.get(row["account"], 0) + int(row["total"])
    return totals


def _view(view: View) -> dict[str, Any]:
    return {
        "events": [(row["event_id"], row["account"], row["amount"]) for row in view.records().to_dicts()],
        "totals": _totals(view),
        "receipts": [(row["event_id"], row["file"], row["record"]) for row in view.receipts().to_dicts()],
        "rule": view.version.declared.fingerprint[:8],
    }


def _received(control: Path) -> dict[str, Any]:
    """An export as its recipient sees it, who takes the control file as the sign that it is complete."""
    stated = json.loads(control.read_bytes())
    data = control.with_name(stated["file"]).read_bytes()
    if hashlib.sha256(data).hexdigest() != stated["sha256"]:
        raise ValueError(f"{stated['file']} does not match its control file")
    rows = csv.DictReader(data.decode("utf-8-sig").splitlines())
    return {"events": [(row["event_id"], row["account"], row["amount"]) for row in rows]}


def _leaves(value: object, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, key if key.isidentifier() and key != "file" else field)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, field)
    elif isinstance(value, str):
        yield field, value
