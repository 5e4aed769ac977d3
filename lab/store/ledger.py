"""One store-wide sequence of commits, each chained to the last by SHA-256.

A writer decides against commit N and inserts N+1. The primary key arbitrates; the loser reads what it missed.
"""

import errno
import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime

import msgspec

from lab import thresholds
from lab.errors import Damaged, NotFound, Overtaken, Refused, StoreError
from lab.store.database import FORMAT, Database, Execute, KeyTaken, damaged
from lab.store.disk import Blobs, removing, sync
from lab.store.entries import AnyEntry, Commit, Derived
from lab.store.state import State
from lab.wording import notices

Clock = Callable[[], datetime]
Decide = Callable[[State], Sequence[AnyEntry]]
Row = tuple[int, str, str]  # a commit's number, digest and body

_decoder = msgspec.json.Decoder(Commit)
BEHIND = (
    "The ledger is older than the store's files, as after restoring a backup, so it lacks commits that were "
    "acknowledged. `lab recover --ledger` brings them back. Until then nothing is written or deleted."
)


def now() -> datetime:
    return datetime.now(UTC)


def aware(moment: datetime) -> datetime:
    """A caller's time with no zone is UTC."""
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def chain(previous: str, body: str) -> str:
    return hashlib.sha256((previous + body).encode()).hexdigest()


class Journal:
    """A second copy of each commit, kept with the files, which may be restored from a later backup than the ledger.

    It then holds what the ledger lacks. A writer first adds any commits that are missing, so a gap is damage.
    """

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def holds(self, number: int) -> bool:
        return self.blobs.exists(str(number))

    def last(self) -> int:
        return max(map(int, filter(str.isdecimal, self.blobs.names())), default=0)

    def add(self, rows: Sequence[Row]) -> None:
        """In order, so that no outage leaves a gap. All are written first, which is quicker than between syncs."""
        with ExitStack() as stack:
            scratches = [stack.enter_context(removing(self.blobs.scratch())) for _ in rows]
            for scratch, (_, digest, body) in zip(scratches, rows, strict=True):
                scratch.write_bytes(f"{digest}\n{body}".encode())
            for scratch, (number, _, _) in zip(scratches, rows, strict=True):
                self.blobs.keep(scratch, str(number))

    def read(self, number: int) -> Row:
        """A commit, unchecked. One that is missing has no digest and no body."""
        with suppress(FileNotFoundError):
            digest, _, body = self.blobs.fetch(str(number)).read_bytes().decode(errors="replace").partition("\n")
            return number, digest, body
        return number, "", ""


class Ledger:
    def __init__(self, database: Database, journal: Journal, clock: Clock = now) -> None:
        self.database, self.journal, self.clock = database, journal, clock
        self.state = State()
        self.on_commit: Callable[[Commit], None] = lambda _: None  # hears this writer's own, once they are durable
        self._digest = ""
        self._since: int | None = None
        self._journalled = 0  # the journal is known to hold every commit up to this one
        self._durable = 0  # every commit up to this one is known to outlast an outage
        self._up_to_date = False

    def refresh(self) -> State:
        """Read and verify the commits that this process has not seen."""
        known = self.state.head
        while True:
            head, rows = self._page(self.state.head, thresholds.COMMITS_AT_ONCE)
            for number, digest, body in rows:
                if number != self.state.head + 1 or not isinstance(body, str) or digest != chain(self._digest, body):
                    raise damaged(f"commit {self.state.head + 1} does not match its digest")
                self.state.advance(_decoder.decode(body))
                self._digest = digest
            if len(rows) < thresholds.COMMITS_AT_ONCE:
                break
        if not isinstance(head, int) or head > self.state.head:
            raise damaged(f"commit {self.state.head + 1} is missing")
        if head < known:
            raise Damaged(f"the ledger has gone back from commit {known} to {head}. {BEHIND}", file="ledger")
        if self._durable < self.state.head:
            self._make_durable()
        return self.state

    def as_of(self, moment: int | datetime | None = None) -> State:
        """The state just after a commit, or at a time; with None, the latest. Every read starts here."""
        if self.behind():  # asked now, so that a reader can ask again without the state moving
            notices.warning(BEHIND)
        state = self.refresh()
        if isinstance(moment, datetime):
            moment = aware(moment)
            moment = next((c.number - 1 for c in state.commits if c.at > moment), state.head)
        if moment is None:
            return state
        if not 0 <= moment <= state.head:
            raise NotFound(f"there is no commit {moment}; the latest is {state.head}", commit=moment)
        return State(state.commits[:moment])

    def behind(self) -> bool:
        """Whether the journal has a commit that the ledger lacks. Once it has none, `refresh` keeps watch."""
        if not self._up_to_date:
            self._up_to_date = self.journal.last() <= self.refresh().head
        return not self._up_to_date

    def has_deleted(self, file: str) -> bool:
        """Whether a purge or a sweep has removed a file, which nothing has stored again since."""
        return file in self.refresh().condemned and file not in self.state.named()

    @contextmanager
    def writing(self, since: int | None = None) -> Iterator[int]:
        """A block that writes files and then commits them. It gives the head at its start, unless told an earlier one.

        A file that was condemned after that may be gone, so a commit in the block that names one is overtaken.
        """
        if self.behind():
            raise Refused(BEHIND)
        outer, self._since = self._since, self.refresh().head if since is None else since
        try:
            yield self._since
        finally:
            self._since = outer

    def commit(self, decide: Decide, *, watch: Callable[[State], object] | None = None) -> Commit | None:
        """Commit what `decide` returns, all or nothing; nothing is written if that is empty.

        After a lost race `decide` runs again, unless `watch` shows that nothing it relied on has changed.
        """
        with self.writing(self._since) as since:
            return self._commit(decide, watch, since)

    def record(self, *entries: AnyEntry) -> None:
        """Commit entries that are true whatever other writers do."""
        self.commit(lambda _: entries)

    def extend(self, commits: Sequence[Commit]) -> bool:
        """Make the commits that follow the state durable, all or none. False if a rival has taken their numbers.

        If an answer is lost, the same insert is sent again. It waits for the first, and fails if that committed.
        """
        rows, digest, first = list[Row](), self._digest, commits[0]
        for commit in commits:
            body = msgspec.json.encode(commit).decode()
            rows.append((commit.number, digest := chain(digest, body), body))
        self.fill_journal()
        if self.append(rows):
            for commit in commits:
                self.state.advance(commit)
            self._digest = digest
        elif self.refresh().head < first.number:
            raise damaged(f"commit {first.number} can be neither read nor written")
        elif self.state.commits[first.number - 1].writer != first.writer:
            return False
        with suppress(OSError, StoreError):  # the commits stand, and the next writer will add them
            self.journal.add(rows)
            self._journalled = rows[-1][0]
        for commit in commits:
            self.on_commit(commit)
        return True

    def rows(self, after: int) -> list[Row]:
        """The commits after one, as stored, up to the last that has been verified."""
        return self._page(after, max(0, self.state.head - after))[1]

    def append(self, rows: Sequence[Row]) -> bool:
        """Insert commits together. False if their numbers are taken: by a rival, or by these after a lost answer."""

        def insert(execute: Execute) -> None:
            execute("INSERT INTO commits (number, digest, body) VALUES (?, ?, ?)", *rows)
            execute("UPDATE store SET head = ?, format = ?", (rows[-1][0], FORMAT))

        try:
            self.database.run(insert)
        except KeyTaken:
            return False
        return True

    def fill_journal(self) -> None:
        """Add the commits whose writers died before they could, or had no journal."""
        head = last = self.state.head
        while last > self._journalled and not self.journal.holds(last):
            last -= 1
        self.journal.add(self.rows(last) if last < head else ())
        self._journalled = head

    def journal_gaps(self) -> list[Row]:
        """The commits that the journal has lost or holds wrongly. The newest may still be on their way to it."""
        return [row for row in self.rows(0)[: self.journal.last()] if self.journal.read(row[0]) != row]

    def mend_journal(self) -> None:
        self.journal.add(self.journal_gaps())

    def roll_forward(self) -> int:
        """Bring back the commits that only the journal has, and return how many. Mend the journal's own gaps."""
        head = self.refresh().head
        rows, previous = list[Row](), self._digest
        for number, digest, body in map(self.journal.read, range(head + 1, self.journal.last() + 1)):
            if digest != chain(previous, body):
                raise Damaged(
                    f"commit {number} in the journal is missing or damaged, or is another ledger's. Nothing was "
                    "changed. Restore a later ledger, or `lab copy` a later backup to this store. Or move the journal "
                    "away to go on without those commits: their deliveries are then orphans, until a sweep or purge.",
                    file="journal",
                )
            rows.append((number, digest, body))
            previous = digest
        if rows:
            self.append(rows)
        self.mend_journal()
        return self.refresh().head - head

    def _page(self, after: int, size: int) -> tuple[object, list[Row]]:
        """The head as the ledger states it, and some commits that follow one."""

        def read(execute: Execute) -> tuple[object, list[Row]]:
            head = execute("SELECT max(head) FROM store").fetchone()[0]
            page = "SELECT number, digest, body FROM commits WHERE number > ? ORDER BY number LIMIT ?"
            return head, list(map(tuple, execute(page, (after, size))))

        return self.database.run(read)

    def _make_durable(self) -> None:
        """SQLite commits by deleting a file. If the writer dies before it syncs the folder, the commit shows, but an
        outage would undo it. A commit reaches the journal only after that sync."""
        if self.database.folder and not self.journal.holds(self.state.head):
            try:
                sync(self.database.folder)
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EINVAL):  # which read-only media answer
                    raise
        self._durable = self.state.head

    def _commit(self, decide: Decide, watch: Callable[[State], object] | None, since: int) -> Commit | None:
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
            if self.extend([commit]):
                return commit

    def _guard(self, entries: Sequence[AnyEntry], since: int) -> None:
        for entry in entries:
            if isinstance(entry, Derived) and self.state.purged.intersection(entry.batches):
                raise Refused("an input of this result has been purged, so the result was not stored")
            for owner, file in entry.claims():
                if file and (self.state.condemned.get(file, [0])[-1] > since or owner in self.state.purged):
                    raise Overtaken("a sweep or purge removed a file that this call had written; run it again")
