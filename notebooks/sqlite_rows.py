"""Row at a time in SQLite: source, receipt, effect and lineage commit together, and unique constraints arbitrate."""

import csv
import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from lab.notebooks import peer

SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS source(
    event_id PRIMARY KEY, payload BLOB NOT NULL, account TEXT, period TEXT, amount INTEGER,
    artifact TEXT NOT NULL, record INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS receipt(
    version TEXT, event_id REFERENCES source, PRIMARY KEY(version, event_id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS lineage(
    version TEXT, event_id, factor INTEGER NOT NULL, artifact TEXT NOT NULL, record INTEGER NOT NULL,
    PRIMARY KEY(version, event_id), FOREIGN KEY(version, event_id) REFERENCES receipt) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS totals(
    version TEXT, account TEXT, period TEXT, total INTEGER NOT NULL,
    PRIMARY KEY(version, account, period)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS versions(version TEXT PRIMARY KEY, factor INTEGER NOT NULL);
INSERT OR IGNORE INTO versions VALUES ('v1', 1);
COMMIT;
"""

Event = tuple[int | str, bytes, str, str, int, str, int]
"""A row of `source`."""


class Conflict(ValueError):
    """A known event arrived with another payload."""


class SqliteRows:
    promises = (*peer.PROMISES, "disk", "race", "reader", "power", "conflict", "pause")
    synchronous = "EXTRA"

    def __init__(self, place: Path, *, integer_ids: bool = True) -> None:
        self.file = place / "rows.sqlite"
        self.key = int if integer_ids else str

    def connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.file, isolation_level=None, timeout=10)
        database.execute(f"PRAGMA synchronous = {self.synchronous}")
        database.execute("PRAGMA cache_size = -1000000")
        database.execute("PRAGMA foreign_keys = ON")
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in SCHEMA.split(";")[:-1]:
                database.execute(statement)
        return database

    def parse(self, file: Path) -> Iterator[Event]:
        name = file.name
        with file.open(newline="") as lines:
            rows = csv.reader(lines)
            next(rows)
            for record, (event_id, account, amount, unit, at) in enumerate(rows, 1):
                payload = hashlib.sha256(f"{account}\0{amount}\0{unit}\0{at}".encode()).digest()
                yield self.key(event_id), payload, account, at[:7], int(amount), name, record

    def register(self, database: sqlite3.Connection, event: Event) -> None:
        if not database.execute("INSERT INTO source VALUES (?,?,?,?,?,?,?) ON CONFLICT DO NOTHING", event).rowcount:
            (known,) = database.execute("SELECT payload FROM source WHERE event_id = ?", event[:1]).fetchone()
            if known != event[1]:
                raise Conflict(event[0])

    def receipt(self, database: sqlite3.Connection, event: Event, version: str) -> bool:
        """Whether this is the event's first receipt in the version."""
        statement = "INSERT INTO receipt VALUES (?,?) ON CONFLICT DO NOTHING"
        return bool(database.execute(statement, (version, event[0])).rowcount)

    def effect(self, database: sqlite3.Connection, event: Event, version: str, factor: int) -> None:
        event_id, _, account, period, amount, artifact, record = event
        database.execute(
            "INSERT INTO totals VALUES (?,?,?,?) ON CONFLICT DO UPDATE SET total = total + excluded.total",
            (version, account, period, amount * factor),
        )
        database.execute("INSERT INTO lineage VALUES (?,?,?,?,?)", (version, event_id, factor, artifact, record))

    def apply(self, database: sqlite3.Connection, file: Path) -> None:
        """One transaction a file: the fastest setting, and the one in which no reader sees part of it."""
        database.execute("BEGIN IMMEDIATE")
        version, factor = database.execute("SELECT * FROM versions ORDER BY rowid DESC").fetchone()
        for event in self.parse(file):
            self.register(database, event)
            if self.receipt(database, event, version):
                self.effect(database, event, version, factor)
        database.commit()

    def deliver(self, file: Path) -> str:
        if peer.miscounted(file):
            return "refused"
        with closing(self.connect()) as database:
            try:
                self.apply(database, file)
            except ValueError:
                return "refused"
        return "applied"

    def replay(self) -> None:
        with closing(self.connect()) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("INSERT OR IGNORE INTO versions VALUES ('v2', 2)")
            for event in database.execute("SELECT * FROM source").fetchall():
                if self.receipt(database, event, "v2"):
                    self.effect(database, event, "v2", 2)
            database.commit()

    def read(self) -> dict[str, Any]:
        events = "SELECT event_id, account, amount * factor FROM lineage JOIN source USING (event_id) WHERE version = ?"
        receipts = (
            "SELECT event_id, artifact, record FROM receipt LEFT JOIN lineage USING (version, event_id) "
            "WHERE version = ?"
        )
        sums = "SELECT account, sum(total) FROM totals WHERE version = ? GROUP BY account"
        with closing(self.connect()) as database:
            database.execute("BEGIN")
            views = {
                version: {
                    "events": database.execute(events, (version,)).fetchall(),
                    "totals": dict(database.execute(sums, (version,)).fetchall()),
                    "receipts": database.execute(receipts, (version,)).fetchall(),
                }
                for (version,) in database.execute("SELECT version FROM versions").fetchall()
            }
        return {"versions": views}


def load(place: Path, file: Path, *, integer_ids: bool = True) -> None:
    pipeline = SqliteRows(place, integer_ids=integer_ids)
    with closing(pipeline.connect()) as database:
        pipeline.apply(database, file)


def totals(place: Path) -> list[tuple[Any, ...]]:
    """Rows of account, period and total."""
    with closing(SqliteRows(place).connect()) as database:
        return database.execute("SELECT account, period, total FROM totals WHERE version = 'v1'").fetchall()
