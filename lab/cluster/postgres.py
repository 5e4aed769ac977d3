"""A store whose ledger is a PostgreSQL schema: `postgresql://user@host/database?schema=lab&files=s3://bucket/lab`.

`files` is needed only to create the store. The ledger remembers it, and the object store remembers whose it is.
"""

import re
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import sqlalchemy as sa

from lab.cluster.objects import JOURNAL, Objects
from lab.errors import StoreError
from lab.store.database import Database, Execute, KeyTaken
from lab.store.ledger import Clock
from lab.store.retrying import Unreachable
from lab.store.storage import Storage

# A peer that vanishes without a word is noticed within a minute. The URL may set these otherwise.
CONNECTION = {"connect_timeout": "10", "keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
CONNECTION |= {"tcp_user_timeout": "60000", "application_name": "lab", "client_encoding": "utf8"}
# Nothing may outlast a transaction, as a pooler may give the next one another session. So no statement is prepared,
# and these are set each time.
SETTINGS = """
SELECT set_config('search_path', quote_ident(%s), true),
       -- A writer that stalls between its INSERT and its COMMIT would hold up all the others.
       set_config('idle_in_transaction_session_timeout', '30s', true),
       -- An acknowledged commit must survive a crash, whatever the server's default.
       set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
"""
TRANSIENT = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)
CREATION_LOCK = 0x6C6162


def parse(location: str) -> sa.URL:
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # With a stray @, part of a secret would be taken for the host, and then shown as one.
    stray = location.count("@") > 1 or "@" in location.partition("://")[2].partition("/")[2]
    if url is None or stray or any(isinstance(v, tuple) for v in url.query.values()):
        raise StoreError("a store's URL looks like postgresql://user@host/database; put the password in PGPASSWORD")
    return url


def without_password(location: str) -> str:
    url = parse(location).difference_update_query(["password", "sslpassword"])
    return url._replace(password=None).render_as_string()


class PostgresDatabase(Database):
    find_store = "SELECT 1 WHERE to_regclass('store') IS NOT NULL"

    def __init__(self, url: sa.URL, schema: str) -> None:
        url, self.schema = url.set(drivername="postgresql+psycopg", query={**CONNECTION, **url.query}), schema
        # The primary key arbitrates, so a stricter level would only add failures.
        self.engine = sa.create_engine(
            url, isolation_level="READ COMMITTED", pool_size=1, connect_args={"prepare_threshold": None}
        )
        sa.event.listen(self.engine, "handle_error", translate)
        weakref.finalize(self, self.engine.dispose)

    @contextmanager
    def transaction(self) -> Iterator[Execute]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(SETTINGS, (self.schema,))
            yield lambda statement, *rows: connection.exec_driver_sql(statement.replace("?", "%s"), list(rows))


def translate(failure: sa.engine.ExceptionContext) -> None:
    error = failure.original_exception
    if not isinstance(error, psycopg.Error):  # SQLAlchemy also calls an interrupt a disconnection
        return
    cause = " ".join(str(error).split())
    connecting = failure.connection is None and isinstance(error, psycopg.OperationalError)
    if connecting or failure.is_disconnect or isinstance(error, TRANSIENT):
        raise Unreachable(f"the ledger cannot be reached: {cause.rstrip('.')}. Repeating the call is safe.")
    if isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.ReadOnlySqlTransaction):
        raise StoreError(f"the ledger refused this role: {cause}. Nothing was committed.")
    if isinstance(error, psycopg.IntegrityError):
        raise KeyTaken
    raise StoreError(f"the ledger failed: {cause}. Repeating the call is safe.")


def connect(location: str, *, create: bool, clock: Clock) -> Storage:
    url = parse(location)
    schema, files = str(url.query.get("schema", "lab")), str(url.query.get("files", "")).rstrip("/")
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
        raise StoreError(f"a schema's name is at most 63 lower-case letters, digits and underscores, not {schema!r}")
    if files:
        Objects.require_plain(files)
    database = PostgresDatabase(url.difference_update_query(["schema", "files"]), schema)
    if not database.exists():
        if not (create and files):
            raise StoreError(
                f"there is no store in schema {schema} of {url.database or 'that database'}, or none that this role "
                "may read. `lab ingest` creates one, given files=s3://BUCKET/PREFIX or files=az://CONTAINER/PREFIX "
                "in the URL."
            )
        found(database, schema, files)
    identity, recorded = database.run(lambda execute: execute("SELECT identity, files FROM home").one())
    if files not in ("", recorded):
        raise StoreError(f"this store keeps its files in {recorded}, not {files}. `lab copy` moves a store.")
    blobs, journal = Objects(recorded, identity), Objects(recorded, identity, JOURNAL)
    return Storage(database, blobs, journal, without_password(location), identity, clock)


def found(database: Database, schema: str, files: str) -> None:
    """Safe to race and to interrupt. The identity is committed before the object store hears of it."""
    lock = f"SELECT pg_advisory_xact_lock({CREATION_LOCK})"
    with database.transaction() as execute:
        execute(lock)  # concurrent CREATE ... IF NOT EXISTS statements collide
        if not execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (schema,)).scalar():
            execute(f'CREATE SCHEMA "{schema}"')
        execute(f'CREATE TABLE IF NOT EXISTS "{schema}".home (identity TEXT PRIMARY KEY, files TEXT)')
        if (identity := execute("SELECT identity FROM home").scalar()) is None:
            execute("INSERT INTO home (identity) VALUES (?)", (identity := secrets.token_hex(16),))
    Objects(files, identity).claim()
    with database.transaction() as execute:
        execute(lock)
        execute("UPDATE home SET files = ? WHERE files IS NULL", (files,))
        if not execute(database.find_store).scalar():
            database.define(execute)
