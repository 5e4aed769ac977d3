"""Notifications: the seam that a broker fills, and the queue that lives in the ledger's database.

A queue may lose, repeat and reorder what it carries. The ledger's jobs, not the queue, say what is owed.
"""

import secrets
import time
from dataclasses import dataclass
from typing import Protocol

from lab.store.database import Database

MAX_DELIVERIES = 5


@dataclass(frozen=True)
class Message:
    work: str
    token: str  # the queue's own handle on this delivery


class Queue(Protocol):
    def send(self, work: str) -> None:
        """Return only once the queue has taken responsibility for the message."""

    def receive(self) -> Message | None:
        """Lease a message, if one is waiting. It comes back unless it is acknowledged."""

    def acknowledge(self, message: Message) -> None: ...

    def fail(self, message: Message) -> None:
        """Give a message back. After MAX_DELIVERIES it is a dead letter, and is delivered no more."""


class LedgerQueue:
    def __init__(self, database: Database, lease_s: float = 300) -> None:
        self._database, self._lease_s = database, lease_s

    def send(self, work: str) -> None:
        self._write("INSERT INTO messages VALUES (?, ?, 0, 0)", f"{time.time_ns()}-{secrets.token_hex(4)}", work)

    def receive(self) -> Message | None:
        waiting = "SELECT id, work, deliveries FROM messages WHERE visible_at <= ? AND deliveries < ?"
        # The count is the lease: of two workers that saw the same one, only one can raise it.
        lease = "UPDATE messages SET deliveries = deliveries + 1, visible_at = ? WHERE id = ? AND deliveries = ?"
        while True:
            with self._database.transaction() as execute:
                row = execute(f"{waiting} ORDER BY deliveries, id LIMIT 1", (time.time(), MAX_DELIVERIES)).fetchone()
            if row is None:
                return None
            token, work, deliveries = row
            if self._write(lease, time.time() + self._lease_s, token, deliveries):
                return Message(work, token)

    def acknowledge(self, message: Message) -> None:
        self._write("DELETE FROM messages WHERE id = ?", message.token)

    def fail(self, message: Message) -> None:
        self._write("UPDATE messages SET visible_at = 0 WHERE id = ?", message.token)

    def _write(self, statement: str, *values: object) -> bool:
        """Whether it changed a row."""
        with self._database.transaction() as execute:
            return bool(execute(statement, values).rowcount)
