"""Pipelines with one deliberate mistake each, to prove that the checks can fail. Nothing else may use them.

Each class's docstring names its mistake. What they are made from (`Queued`, with its base, and `Snapshot`) is sound,
and stands the same trial as a control.
"""

import hashlib
import json
import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lab.notebooks.sqlite_rows import Event, SqliteRows

from lab.errors import LabError

Database = sqlite3.Connection


class QueuedSubject(SqliteRows):
    """Control: the row-at-a-time design, with a table of jobs and a record of attempts."""

    works_in = "lab.notebooks.sqlite_rows:SqliteRows.parse"

    def connect(self) -> Database:
        database = super().connect()
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'log'").fetchone():
            database.execute("CREATE TABLE IF NOT EXISTS log(kind TEXT, file TEXT)")
        return database

    def execute(self, statement: str, *values: object) -> list[Any]:
        with closing(self.connect()) as database:
            return database.execute(statement, values).fetchall()

    def deliver(self, file: Path) -> str:
        self.execute("INSERT INTO log VALUES ('attempt', ?)", file.name)
        return super().deliver(file)

    def submit(self, file: Path) -> None:
        self.execute("INSERT INTO log VALUES ('job', ?)", str(file))

    def recover(self) -> None:
        for (file,) in self.execute("SELECT file FROM log WHERE kind = 'job'"):
            self.handle(Path(file))

    def handle(self, file: Path) -> None:
        self.deliver(file)
        self.execute("DELETE FROM log WHERE file = ?", str(file))

    def read(self) -> dict[str, Any]:
        attempts = [file for (file,) in self.execute("SELECT file FROM log WHERE kind = 'attempt'")]
        return super().read() | {"attempts": attempts}


class AcknowledgeFirst(QueuedSubject):
    """The job is acknowledged before its commit."""

    def handle(self, file: Path) -> None:
        self.execute("DELETE FROM log WHERE file = ?", str(file))
        self.deliver(file)


class AttemptLast(QueuedSubject):
    """An attempt is recorded only once it has ended."""

    def deliver(self, file: Path) -> str:
        reply = SqliteRows.deliver(self, file)
        self.execute("INSERT INTO log VALUES ('attempt', ?)", file.name)
        return reply


class Unguarded(SqliteRows):
    """Shared by the next three: no constraint stops an effect that lacks a receipt of its own."""

    def unseen(self, database: Database, file: Path) -> list[Event]:
        events = {event[0]: event for event in reversed(list(self.parse(file)))}.values()
        known = {event_id for (event_id,) in database.execute("SELECT event_id FROM receipt")}
        return [event for event in events if event[0] not in known]

    def version(self, database: Database) -> tuple[str, int]:
        version, factor = database.execute("SELECT * FROM versions ORDER BY rowid DESC").fetchone()
        return version, factor

    def effect(self, database: Database, event: Event, version: str, factor: int) -> None:
        database.execute("DELETE FROM lineage WHERE version = ? AND event_id = ?", (version, event[0]))
        super().effect(database, event, version, factor)

    def connect(self) -> Database:
        database = super().connect()
        database.execute("PRAGMA foreign_keys = OFF")
        return database


class SeparateTransactions(Unguarded):
    """The effect and its receipt are committed separately."""

    def apply(self, database: Database, file: Path) -> None:
        database.execute("BEGIN IMMEDIATE")
        events, (version, factor) = self.unseen(database, file), self.version(database)
        for event in self.parse(file):
            self.register(database, event)
        for event in events:
            self.effect(database, event, version, factor)
        database.commit()
        database.execute("BEGIN IMMEDIATE")
        for event in events:
            self.receipt(database, event, version)
        database.commit()


class LookUpThenInsert(Unguarded):
    """Receipts are looked up first, and inserted later."""

    def apply(self, database: Database, file: Path) -> None:
        events = self.unseen(database, file)
        database.execute("BEGIN IMMEDIATE")
        version, factor = self.version(database)
        for event in self.parse(file):
            self.register(database, event)
        for event in events:
            self.receipt(database, event, version)
            self.effect(database, event, version, factor)
        database.commit()


class NoReceipts(Unguarded):
    """Every delivery has an effect, whatever the receipts say."""

    def receipt(self, database: Database, event: Event, version: str) -> bool:
        super().receipt(database, event, version)
        return True


class UnversionedReceipt(SqliteRows):
    """A receipt names the event, but not the output version."""

    def receipt(self, database: Database, event: Event, version: str) -> bool:
        known = database.execute("SELECT 1 FROM receipt WHERE event_id = ?", event[:1]).fetchone()
        return not known and super().receipt(database, event, version)


class LargestId(SqliteRows):
    """The largest id so far serves as the checkpoint."""

    def parse(self, file: Path) -> Any:
        return sorted(super().parse(file))

    def receipt(self, database: Database, event: Event, version: str) -> bool:
        passed = database.execute("SELECT 1 FROM receipt WHERE version = ? AND event_id >= ?", (version, event[0]))
        return not passed.fetchone() and super().receipt(database, event, version)


class CommitEachRecord(SqliteRows):
    """Each record is committed by itself."""

    def effect(self, database: Database, event: Event, version: str, factor: int) -> None:
        super().effect(database, event, version, factor)
        database.commit()
        database.execute("BEGIN IMMEDIATE")


class CommitInChunks(SqliteRows):
    """Each 250 records are committed together."""

    def effect(self, database: Database, event: Event, version: str, factor: int) -> None:
        super().effect(database, event, version, factor)
        if event[6] % 250 == 0:
            database.commit()
            database.execute("BEGIN IMMEDIATE")


class SamePayload(SqliteRows):
    """A known payload counts as a repeat, whatever its id."""

    def receipt(self, database: Database, event: Event, version: str) -> bool:
        statement = "SELECT 1 FROM source JOIN receipt USING (event_id) WHERE version = ? AND payload = ?"
        known = database.execute(statement, (version, event[1])).fetchone()
        return not known and super().receipt(database, event, version)


class LookBack(SqliteRows):
    """A record that is a year behind the latest is taken as already loaded."""

    def receipt(self, database: Database, event: Event, version: str) -> bool:
        year, month = event[3].split("-")
        statement = "SELECT 1 FROM totals WHERE version = ? AND period >= ?"
        passed = database.execute(statement, (version, f"{int(year) + 1}-{month}")).fetchone()
        return not passed and super().receipt(database, event, version)


class IgnoredPayload(SqliteRows):
    """A known id counts as a repeat, whatever its payload."""

    def register(self, database: Database, event: Event) -> None:
        with suppress(ValueError):
            super().register(database, event)


class LatestLineage(SqliteRows):
    """A repeat overwrites the lineage of the first delivery."""

    def register(self, database: Database, event: Event) -> None:
        super().register(database, event)
        database.execute("UPDATE lineage SET artifact = ?, record = ? WHERE event_id = ?", (*event[5:], event[0]))


class ReplayInPlace(SqliteRows):
    """A replay also rewrites the version that it corrects."""

    def replay(self) -> None:
        super().replay()
        with closing(self.connect()) as database:
            database.execute("UPDATE lineage SET factor = 2")


class SwallowedError(SqliteRows):
    """A failed write is ignored, and the file acknowledged."""

    def deliver(self, file: Path) -> str:
        with suppress(sqlite3.OperationalError):
            return super().deliver(file)
        return "applied"


class SynchronousOff(SqliteRows):
    """The database is told not to sync."""

    synchronous = "OFF"


class Snapshot:
    """Control: one checksummed file, replaced by write, fsync, rename and fsync of the folder."""

    promises = ("repeat", "order", "reuse", "kill", "acknowledgement", "disk", "power", "reader", "invalid", "flip")

    def __init__(self, place: Path) -> None:
        self.file = place / "events.json"

    def events(self) -> list[list[Any]]:
        if not self.file.exists():
            return []
        digest, _, body = self.file.read_text().partition("\n")
        self.verify(digest, body)
        return list(json.loads(body))

    def verify(self, digest: str, body: str) -> None:
        if digest != hashlib.sha256(body.encode()).hexdigest():
            raise OSError("events.json does not match its checksum")

    def sync(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def save(self, text: str) -> None:
        draft = self.file.with_suffix(".new")
        draft.write_text(text)
        self.sync(draft)
        draft.replace(self.file)
        self.sync(self.file.parent)

    def deliver(self, file: Path) -> str:
        try:
            new = [[event[0], event[2], event[4]] for event in SqliteRows(file.parent).parse(file)]
        except ValueError:
            return "refused"
        body = json.dumps(list({event[0]: event for event in new + self.events()}.values()))
        self.save(f"{hashlib.sha256(body.encode()).hexdigest()}\n{body}")
        return "applied"

    def read(self) -> dict[str, Any]:
        return {"versions": {"v1": {"events": self.events()}}}


class NoFsync(Snapshot):
    """The file is renamed into place without an fsync."""

    def sync(self, path: Path) -> None:
        if path.is_dir():
            super().sync(path)


class NoFolderFsync(Snapshot):
    """The folder is not synced after the rename."""

    def sync(self, path: Path) -> None:
        if not path.is_dir():
            super().sync(path)


class WriteInPlace(Snapshot):
    """The file is overwritten where it lies."""

    def save(self, text: str) -> None:
        self.file.write_text(text)
        self.sync(self.file)
        self.sync(self.file.parent)


class NoChecksum(Snapshot):
    """The checksum is written, and never compared."""

    def verify(self, digest: str, body: str) -> None:
        pass


CONTROLS = {"broken/control-queued": QueuedSubject, "broken/control-snapshot": Snapshot}
BROKEN = {  # NoFsync is broken/no-fsync
    "broken/" + re.sub(r"\B(?=[A-Z])", "-", subject.__name__).lower(): subject
    for base in (QueuedSubject, Unguarded, SqliteRows, Snapshot)
    for subject in base.__subclasses__()
    if subject.__module__ == __name__ and subject not in (QueuedSubject, Unguarded)
}


def named(name: str) -> type:
    if name not in (known := BROKEN | CONTROLS):
        raise LabError(f"the broken pipelines are {', '.join(known)}")
    return known[name]
