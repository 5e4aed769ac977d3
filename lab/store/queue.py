"""Notifications: the seam that a broker fills, and the queue that lives in the ledger's database.

A queue may lose, repeat and reorder what it carries. The ledger's jobs, not the queue, say what is owed.
"""

import secrets
import time
from dataclasses import dataclass
from typing import Protocol

import sqlalchemy as sa

from lab.store.database import Database, messages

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
        row = {"id": f"{time.time_ns()}-{secrets.token_hex(4)}", "work": work, "deliveries": 0, "visible_at": 0}
        self._write(messages.insert().values(row))

    def receive(self) -> Message | None:
        column = messages.c
        while True:
            waiting = sa.select(messages).where(column.visible_at <= time.time(), column.deliveries < MAX_DELIVERIES)
            with self._database.transaction() as connection:
                row = connection.execute(waiting.order_by(column.deliveries, column.id).limit(1)).first()
            if row is None:
                return None
            # The count is the lease: of two workers that saw the same one, only one can raise it.
            lease = messages.update().where(column.id == row.id, column.deliveries == row.deliveries)
            if self._write(lease.values(deliveries=row.deliveries + 1, visible_at=time.time() + self._lease_s)):
                return Message(row.work, row.id)

    def acknowledge(self, message: Message) -> None:
        self._write(messages.delete().where(messages.c.id == message.token))

    def fail(self, message: Message) -> None:
        self._write(messages.update().where(messages.c.id == message.token).values(visible_at=0))

    def _write(self, statement: sa.Executable) -> int:
        with self._database.transaction() as connection:
            return connection.execute(statement).rowcount
