"""A careful PostgreSQL loader, and five that each differ from it by one classic mistake."""

import csv
import io
from pathlib import Path
from typing import Any

import psycopg

TABLES = """
SELECT pg_advisory_xact_lock(0);  -- concurrent CREATE ... IF NOT EXISTS statements collide
CREATE TABLE IF NOT EXISTS events(id bigint, account text, amount bigint);
CREATE TABLE IF NOT EXISTS jobs(id serial, file text)
"""
APPEND = "INSERT INTO events SELECT * FROM unnest(%s::bigint[], %s::text[], %s::bigint[])"

Event = tuple[int, str, int]


def events_in(text: str) -> list[Event]:
    rows = csv.DictReader(io.StringIO(text))
    return list({(int(row["event_id"]), row["account"], int(row["amount"])) for row in rows})


def missing(database: psycopg.Connection, events: list[Event]) -> list[Event]:
    known = {id for (id,) in database.execute("SELECT id FROM events")}
    return [event for event in events if event[0] not in known]


def append(database: psycopg.Connection, events: list[Event]) -> None:
    database.execute(APPEND, [[event[column] for event in events] for column in range(3)])


class Careful:
    """The control. It looks and writes in one transaction, under a lock, so a retry waits for the first try."""

    promises = ("repeat", "order", "kill", "acknowledgement", "power", "disk", "reader", "pause", "race")
    promises += ("network", "server")

    def __init__(self, place: Path, port: int) -> None:
        self.url = f"postgresql://lab@127.0.0.1:{port}/postgres?sslmode=disable&gssencmode=disable"

    def connect(self) -> psycopg.Connection:
        """Leaving its `with` block commits."""
        return psycopg.connect(self.url)

    def create_tables(self) -> None:
        with self.connect() as database:
            database.execute(TABLES)

    def deliver(self, file: Path) -> str:
        self.create_tables()
        events = events_in(file.read_text(encoding="utf-8"))
        try:
            self.load(events)
        except psycopg.OperationalError:
            self.load(events)
        return "applied"

    def load(self, events: list[Event]) -> None:
        with self.connect() as database:
            self.merge(database, events)

    def merge(self, database: psycopg.Connection, events: list[Event]) -> None:
        database.execute("LOCK events IN EXCLUSIVE MODE")
        append(database, missing(database, events))

    def submit(self, file: Path) -> None:
        self.create_tables()
        with self.connect() as database:
            database.execute("INSERT INTO jobs(file) VALUES (%s)", [file.read_text(encoding="utf-8")])

    def recover(self) -> None:
        self.create_tables()
        with self.connect() as database:
            for text in self.take_jobs(database):
                self.merge(database, events_in(text))

    def take_jobs(self, database: psycopg.Connection) -> list[str]:
        return [text for (text,) in database.execute("DELETE FROM jobs RETURNING file")]

    def read(self) -> dict[str, Any]:
        with self.connect() as database:
            exists = database.execute("SELECT to_regclass('events')").fetchall() != [(None,)]
            return {"versions": {"v1": {"events": database.execute("TABLE events").fetchall() if exists else []}}}


class BlindRetry(Careful):
    """Sends the same rows again when the connection breaks, though the first commit may have been carried out."""

    def load(self, events: list[Event]) -> None:
        new: list[Event] = []
        try:
            with self.connect() as database:
                database.execute("LOCK events IN EXCLUSIVE MODE")
                append(database, new := missing(database, events))
        except psycopg.OperationalError:
            if not new:
                raise
            with self.connect() as database:
                append(database, new)


class LookBeforeRetry(Careful):
    """Looks again before it retries, but takes no lock, so the first commit may arrive after the look."""

    def merge(self, database: psycopg.Connection, events: list[Event]) -> None:
        append(database, missing(database, events))


class EarlyAcknowledgement(Careful):
    """Takes its jobs off the queue for good before their records are committed."""

    def take_jobs(self, database: psycopg.Connection) -> list[str]:
        jobs = super().take_jobs(database)
        database.commit()
        return jobs


class Reload(Careful):
    """Empties the table and fills it again, in view of readers."""

    def merge(self, database: psycopg.Connection, events: list[Event]) -> None:
        old = database.execute("DELETE FROM events RETURNING *").fetchall()
        database.commit()
        append(database, list({*old, *events}))


class AsynchronousCommit(Careful):
    """Turns `synchronous_commit` off, so the server answers before its log is on disk."""

    def merge(self, database: psycopg.Connection, events: list[Event]) -> None:
        database.execute("SET synchronous_commit = off")
        super().merge(database, events)


# For each mistake, a schedule that shows it, and that the control passes.
MISTAKES = {
    "BlindRetry": "deliver a lose-answer@r11",
    "LookBeforeRetry": "deliver a delay@r10",
    "EarlyAcknowledgement": "submit a; recover kill@r10; recover",
    "Reload": "deliver a; deliver b watch@all",
    "AsynchronousCommit": "deliver a; deliver b; deliver c power@0",
}
