"""One store-wide sequence of commits, each chained to the last by SHA-256.

A writer decides against commit N and inserts N+1. The primary key arbitrates; the loser reads what it missed.
"""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa

from lab.errors import Damaged, LabError, NotFound, Refused
from lab.store import database as tables
from lab.store.database import Database
from lab.store.entries import AnyEntry, Commit, Derived
from lab.store.state import State

Clock = Callable[[], datetime]
Decide = Callable[[State], Sequence[AnyEntry]]

_decoder = msgspec.json.Decoder(Commit)
_HEAD = sa.select(tables.store.c.head)
_AFTER = sa.select(tables.commits).where(tables.commits.c.number > sa.bindparam("known")).order_by("number")


class Overtaken(LabError):
    """Another writer removed what this operation was building on, so it must start again."""


def now() -> datetime:
    return datetime.now(UTC)


def aware(moment: datetime) -> datetime:
    """A caller's time with no zone is UTC."""
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def chain(previous: str, body: str) -> str:
    return hashlib.sha256((previous + body).encode()).hexdigest()


class Ledger:
    def __init__(self, database: Database, clock: Clock = now) -> None:
        self.database = database
        self.clock = clock
        self.state = State()
        self.on_commit: Callable[[Commit], None] = lambda _: None  # hears this writer's own, once they are durable
        self._digest = ""

    def refresh(self) -> State:
        """Read and verify the commits that this process has not seen."""
        head, rows = self.database.run(lambda c: (c.scalar(_HEAD), c.execute(_AFTER, {"known": self.state.head}).all()))
        for number, digest, body in rows:
            if number != self.state.head + 1 or not isinstance(body, str) or digest != chain(self._digest, body):
                raise self._damaged("does not match its digest")
            self._advance(_decoder.decode(body), digest)
        if not isinstance(head, int) or head > self.state.head:
            raise self._damaged("is missing")
        return self.state

    def as_of(self, moment: int | datetime | None) -> State:
        """The state just after a commit, or at a time; with None, the latest."""
        state = self.refresh()
        if isinstance(moment, datetime):
            moment = aware(moment)
            moment = next((c.number - 1 for c in state.commits if c.at > moment), state.head)
        if moment is None:
            return state
        if not 0 <= moment <= state.head:
            raise NotFound(f"there is no commit {moment}; the latest is {state.head}", commit=moment)
        return State(state.commits[:moment])

    def commit(self, decide: Decide, *, since: int, watch: Callable[[State], object] | None = None) -> Commit | None:
        """Commit what `decide` returns, all or nothing; nothing is written if that is empty.

        After a lost race `decide` runs again, unless `watch` shows that nothing it relied on has changed.
        `since` is the head before the caller wrote its files: one that was condemned after that may be gone.
        """
        entries: Sequence[AnyEntry] | None = None
        seen = None
        while True:
            state = self.refresh()
            if entries is None or watch is None or watch(state) != seen:
                seen = watch(state) if watch else None
                head = state.head
                entries = decide(state)
                if state.head != head:
                    entries = None  # `decide` read further, so part of its answer may be stale
                    continue
            if not entries:
                return None
            self._guard(entries, since)
            commit = Commit(number=state.head + 1, at=self.clock(), writer=secrets.token_hex(8), entries=(*entries,))
            body = msgspec.json.encode(commit).decode()
            digest = chain(self._digest, body)
            if self._insert(commit, digest, body):
                self.on_commit(commit)
                return commit

    def record(self, *entries: AnyEntry, since: int | None = None) -> None:
        """Commit entries that are true whatever other writers do."""
        self.commit(lambda _: entries, since=self.state.head if since is None else since)

    def _guard(self, entries: Sequence[AnyEntry], since: int) -> None:
        for entry in entries:
            if isinstance(entry, Derived) and self.state.purged.intersection(entry.batches):
                raise Refused("an input of this result has been purged, so the result was not stored")
            for owner, file in entry.claims():
                if file and (self.state.condemned.get(file, [0])[-1] > since or owner in self.state.purged):
                    raise Overtaken("a sweep or purge removed a file that this call had written; run it again")

    def _insert(self, commit: Commit, digest: str, body: str) -> bool:
        """If an answer is lost, the same insert is sent again. It waits for the first, and fails if that committed."""

        def insert(connection: sa.Connection) -> None:
            connection.execute(tables.commits.insert(), {"number": commit.number, "digest": digest, "body": body})
            connection.execute(tables.store.update(), {"head": commit.number})

        try:
            self.database.run(insert)
        except sa.exc.IntegrityError:
            if self.refresh().head < commit.number:
                raise self._damaged("can be neither read nor written") from None
            return self.state.commits[commit.number - 1].writer == commit.writer
        self._advance(commit, digest)
        return True

    def _advance(self, commit: Commit, digest: str) -> None:
        self.state.advance(commit)
        self._digest = digest

    def _damaged(self, how: str) -> Damaged:
        message = f"the ledger is damaged: commit {self.state.head + 1} {how}. Restore it from a backup."
        return Damaged(message, file="ledger")
