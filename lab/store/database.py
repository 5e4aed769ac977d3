"""The ledger's SQL database: its tables, its format version, and its errors as ours.

Statements are written once, in SQL that SQLite and PostgreSQL share, with `?` for each value.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from lab.errors import Damaged, StoreError
from lab.store.retrying import retried

T = TypeVar("T")
# Runs a statement with no values, with a tuple of them, or once for each of several tuples. Gives a cursor.
Execute: TypeAlias = Callable[..., Any]

FORMAT = 3  # an earlier one is read as it is, and becomes this one with its next commit
BUSY_TIMEOUT_S = 120
TABLES = (
    "commits (number INTEGER NOT NULL PRIMARY KEY, digest TEXT NOT NULL, body TEXT NOT NULL)",
    """messages (
        id TEXT NOT NULL PRIMARY KEY, work TEXT NOT NULL, deliveries INTEGER NOT NULL,
        visible_at DOUBLE PRECISION NOT NULL)""",
    # One row. `head` repeats the last commit's number, so that losing the newest rows is noticed.
    "store (id INTEGER NOT NULL PRIMARY KEY, format INTEGER NOT NULL, head INTEGER NOT NULL)",
)


class KeyTaken(Exception):
    """A row with this primary key is there already, which is the sign of a lost race."""


def damaged(how: str) -> Damaged:
    return Damaged(f"the ledger is damaged: {how}. Restore it from a backup.", file="ledger")


class Database(ABC):
    folder: Path | None = None  # where a local one is
    find_store: str  # a query that gives a row if the table `store` exists

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Execute]:
        """A failure is KeyTaken, or else a StoreError."""

    def run(self, statements: Callable[[Execute], T]) -> T:
        """A transaction that is repeated while a server is away. An earlier try may have committed unheard."""

        def once() -> T:
            with self.transaction() as execute:
                return statements(execute)

        return retried(once)

    def exists(self) -> bool:
        """Whether a store has been made here. One of a newer format is refused."""
        with self.transaction() as execute:
            row = execute(self.find_store).fetchone() and execute("SELECT format FROM store").fetchone()
        if row and not (isinstance(row[0], int) and row[0] > 0):
            raise damaged("it names no format")
        if row and row[0] > FORMAT:
            raise StoreError(
                f"this store has format {row[0]}, and this release reads up to format {FORMAT}. "
                "Nothing was changed. Upgrade lab to open it.",
                format=row[0],
            )
        return bool(row)

    def create(self) -> None:
        """Safe to race and to interrupt: the store exists once its last statement commits."""
        with suppress(KeyTaken), self.transaction() as execute:
            self.define(execute)

    def define(self, execute: Execute) -> None:
        for table in TABLES:
            execute(f"CREATE TABLE IF NOT EXISTS {table}")
        execute("INSERT INTO store VALUES (1, ?, 0)", (FORMAT,))


class SQLiteDatabase(Database):
    find_store = "SELECT 1 FROM sqlite_master WHERE name = 'store'"

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        def execute(statement: str, *rows: Sequence[object]) -> sqlite3.Cursor:
            return connection.executemany(statement, rows) if len(rows) > 1 else connection.execute(statement, *rows)

        try:
            with closing(self.connect()) as connection, connection:
                yield execute
        except sqlite3.IntegrityError as error:
            raise KeyTaken from error
        except UnicodeDecodeError as error:  # SQLite's complaint quotes the damage
            raise damaged("its schema is not text") from error
        except sqlite3.Error as error:
            # The plain SQLITE_ERROR says that a statement does not fit the tables, as when a column's name is damaged.
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
                raise damaged(str(error)) from error
            raise StoreError(f"the ledger failed: {error}. Repeating the call is safe.") from error

    def connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, BUSY_TIMEOUT_S, isolation_level="IMMEDIATE")
        connection.text_factory = lambda text: text.decode(errors="replace")  # so that damage fails its digest
        # A rollback journal, not WAL: older SQLite has a corruption race there with several writers.
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute("PRAGMA fullfsync = ON")  # for macOS; see `disk.sync`
        return connection
