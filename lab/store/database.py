"""The ledger's SQL database: its tables, its format version, and its errors as ours."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.schema import CreateTable

from lab.errors import Damaged, StoreError
from lab.store.retrying import retried

T = TypeVar("T")
FORMAT = 3  # an earlier one is read as it is, and becomes this one with its next commit
BUSY_TIMEOUT_S = 120

metadata = sa.MetaData()
commits = sa.Table(
    "commits",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)
messages = sa.Table(
    "messages",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("work", sa.Text, nullable=False),
    sa.Column("deliveries", sa.Integer, nullable=False),
    sa.Column("visible_at", sa.Double, nullable=False),
)
# One row. `head` repeats the last commit's number, so that losing the newest rows is noticed.
store = sa.Table(
    "store",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("head", sa.Integer, nullable=False),
)


def damaged(how: str) -> Damaged:
    return Damaged(f"the ledger is damaged: {how}. Restore it from a backup.", file="ledger")


def sqlite_engine(path: Path) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(path, BUSY_TIMEOUT_S, isolation_level="IMMEDIATE", check_same_thread=False)
        connection.text_factory = lambda text: text.decode(errors="replace")  # so that damage fails its digest
        # A rollback journal, not WAL: older SQLite has a corruption race there with several writers.
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute("PRAGMA fullfsync = ON")  # for macOS; see `disk.sync`
        return connection

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool)


class Database:
    def __init__(self, engine: sa.Engine, schema: str | None = None, *, folder: Path | None = None) -> None:
        """A server's database has a `schema`, and SQLite's a `folder`."""
        self.engine, self.schema, self.folder = engine, schema, folder

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """A broken constraint passes through, as the sign of a lost race; other failures become StoreError."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except sa.exc.IntegrityError:
            raise
        except UnicodeDecodeError as error:  # SQLite's complaint quotes the damage
            raise damaged("its schema is not text") from error
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip()
            corrupt = getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            if corrupt or cause.startswith("no such "):  # table or column
                raise damaged(cause) from error
            raise StoreError(f"the ledger failed: {cause}. Repeating the call is safe.") from error

    def run(self, statements: Callable[[sa.Connection], T]) -> T:
        """A transaction that is repeated while a server is away. An earlier try may have committed unheard."""

        def once() -> T:
            with self.transaction() as connection:
                return statements(connection)

        return retried(once)

    def exists(self) -> bool:
        """Whether a store has been made here. One of a newer format is refused."""
        with self.transaction() as connection:
            if not sa.inspect(connection).has_table(store.name, self.schema):
                return False
            found = connection.scalar(sa.select(store.c.format))
        if found is not None and not (isinstance(found, int) and found > 0):
            raise damaged("it names no format")
        if found and found > FORMAT:
            raise StoreError(
                f"this store has format {found}, and this release reads up to format {FORMAT}. "
                "Nothing was changed. Upgrade lab to open it.",
                format=found,
            )
        return found is not None

    def create(self) -> None:
        """Safe to race and to interrupt: the store exists once its last statement commits."""
        with suppress(sa.exc.IntegrityError), self.transaction() as connection:
            self.define(connection)

    def define(self, connection: sa.Connection) -> None:
        for table in metadata.sorted_tables:
            connection.execute(CreateTable(table, if_not_exists=True))
        connection.execute(store.insert().values(id=1, format=FORMAT, head=0))
