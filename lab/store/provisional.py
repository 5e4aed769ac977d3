"""A provisional store: its commits and files wait in private, until they are kept together or dropped.

The pipeline runs there as it does in the real store. Keeping is a single race for all the commits.
"""

from collections.abc import Sequence
from pathlib import Path

from lab.store.entries import Commit
from lab.store.files import Files
from lab.store.ledger import Ledger
from lab.store.state import State
from lab.store.storage import Storage


class ProvisionalLedger(Ledger):
    """It has no rival, and writes nothing."""

    def refresh(self) -> State:
        return self.state

    def behind(self) -> bool:
        return False

    def extend(self, commits: Sequence[Commit]) -> bool:
        for commit in commits:
            self.state.advance(commit)
            self.on_commit(commit)
        return True


class ProvisionalFiles(Files):
    """New files stay under scratch names, where a sweep or purge finds them if this process dies."""

    waiting: dict[str, Path]

    def keep(self, scratch: Path, sha256: str) -> None:
        scratch.replace(self.waiting.setdefault(self.name(sha256), self.blobs.scratch()))

    def fetch(self, sha256: str) -> Path:
        return self.waiting.get(self.name(sha256)) or super().fetch(sha256)


class ProvisionalStorage(Storage):
    ledger: ProvisionalLedger
    files: ProvisionalFiles

    def __init__(self, store: Storage) -> None:
        self.location, self.identity, self._store = store.location, store.identity, store
        self.ledger = ProvisionalLedger(store.ledger.database, store.ledger.journal, store.ledger.clock)
        with store.ledger.writing():  # which a ledger that is behind refuses
            self.ledger.state = State(store.state.commits)
        self.files = ProvisionalFiles(store.files.blobs, self.state, store.files.was_deleted)
        self.files.waiting = {}
        self._kept, self._deletes = self.state.head, False

    def delete_condemned(self) -> int:
        """Nothing is deleted here, so work that should have deleted something cannot be kept."""
        self._deletes = True
        return 0

    def keep(self) -> bool:
        """Make its files and then its commits durable in the store. If that fails, this object is of no more use."""
        ledger = self._store.ledger
        if self._deletes or ledger.refresh().head != self._kept:
            return False
        try:
            self.files.blobs.keep_all(self.files.waiting)
        except FileNotFoundError:  # swept meanwhile
            return False
        self.drop_files()
        commits, self._kept = self.state.commits[self._kept :], self.state.head
        return not commits or ledger.extend(commits)

    def drop_files(self) -> None:
        while self.files.waiting:
            self.files.waiting.popitem()[1].unlink(missing_ok=True)
