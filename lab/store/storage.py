"""A ledger and its files, opened together."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lab.errors import Damaged, Overtaken, StoreError
from lab.store.database import Database, SQLiteDatabase
from lab.store.disk import Blobs, Folder, make_folder
from lab.store.files import Files
from lab.store.ledger import Clock, Journal, Ledger, now
from lab.store.state import State

T = TypeVar("T")
LEDGER = "ledger.sqlite"
MAX_RESTARTS = 10


class Storage:
    def __init__(
        self, database: Database, blobs: Blobs, journal: Blobs, location: str, identity: str, clock: Clock = now
    ) -> None:
        """`location` holds no password. `identity` is the same however the store is reached."""
        self.location, self.identity = location, identity
        self.ledger = Ledger(database, Journal(journal), clock)
        # A second ledger says why a file is missing, so that a reader's state does not move under it.
        self.files = Files(blobs, self.state, Ledger(database, Journal(journal)).has_deleted)

    @classmethod
    def in_folder(cls, location: str | Path, *, create: bool, clock: Clock = now) -> "Storage":
        folder = Path(location).absolute()
        blobs = Folder(folder / "files")
        if folder.is_file():
            raise StoreError(f"{location} is a file; a store is a folder")
        database = SQLiteDatabase(folder / LEDGER)

        def has_ledger() -> bool:
            return (folder / LEDGER).exists() and database.exists()

        if not has_ledger():
            if blobs.names() and not has_ledger():  # asked again, as a rival may just have made the store
                raise Damaged(f"{location} has stored files but no ledger. Restore it from a backup.", file="ledger")
            if not create:
                raise StoreError(f"there is no store at {location}; `lab ingest` creates one")
            make_folder(folder)
            make_folder(blobs.path)
            database.create()
        return cls(database, blobs, Folder(folder / "journal"), str(folder), str(folder.resolve()), clock)

    @property
    def state(self) -> State:
        """The state as last read."""
        return self.ledger.state

    def persist(self, operation: Callable[[], T]) -> T:
        """Run an operation that writes files and commits them, and again if a sweep or purge overtakes it."""
        for _ in range(MAX_RESTARTS):
            with self.ledger.writing() as since:
                try:
                    return operation()
                except Overtaken:
                    self.ledger.refresh()
                except (Damaged, FileNotFoundError):
                    if not any(marks[-1] > since for marks in self.ledger.refresh().condemned.values()):
                        raise
            self.delete_condemned()
        with self.ledger.writing():
            return operation()

    def delete_condemned(self) -> int:
        """Remove every blob whose name is dead, including those that an interrupted sweep left."""
        condemned = self.state.condemned
        dead = {f"{file}.{n}" if n else file for file, marks in condemned.items() for n in range(len(marks))}
        names = sorted(dead.intersection(self.files.blobs.names())) if dead else []
        if dead:  # even if none is left, as whoever removed them may have died before syncing that
            self.files.blobs.delete(names)
        return len(names)
