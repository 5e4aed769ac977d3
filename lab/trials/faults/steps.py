"""Finds a subject's durable steps by wrapping the calls that make them. Installed only in a trial's child process.

Seen: Python's own file calls under the trial's folder, and transactions through sqlite3 or SQLAlchemy. Not seen: what
native code writes by itself, including the inside of a database's commit.
"""

import builtins
import io
import os
import sqlite3
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple
from weakref import WeakSet

WRITES = ("BEGIN IMMEDIATE", "BEGIN EXCLUSIVE", "INSERT", "UPDATE", "DELETE", "REPLACE", "CREATE", "DROP", "ALTER")


class Point(NamedTuple):
    when: str
    step: str
    path: str = ""
    locked: bool = False  # inside a write transaction, where other writers would only queue up
    synced: bool = False  # a commit that the database itself makes durable


class Steps:
    """`gate` is told of each point, blocks for as long as it likes, and answers with an errno to raise, or 0."""

    def __init__(self, gate: Callable[[Point], int]) -> None:
        self.gate = gate
        self.root: str | None = None
        self.connections: WeakSet[sqlite3.Connection] = WeakSet()
        self.marked: set[str] = set()
        for name, step, argument in [
            *(("replace", "rename", 1), ("rename", "rename", 1), ("link", "link", 1), ("mkdir", "mkdir", 0)),
            *(("unlink", "unlink", 0), ("remove", "unlink", 0), ("fsync", "fsync", 0), ("fdatasync", "fsync", 0)),
        ]:
            setattr(os, name, self._file_call(getattr(os, name), step, argument))
        self._wrap_open()
        self._wrap_sqlite()
        if "sqlalchemy" in sys.modules:
            self._wrap_sqlalchemy()

    def mark(self, name: str) -> None:
        """Report each call of `module:function` as the start of work on a file."""
        if name in self.marked:
            return
        self.marked.add(name)
        owner_name, attribute = name.rsplit("." if "." in name.partition(":")[2] else ":", 1)
        owner = resolve_name(owner_name)
        original = getattr(owner, attribute)

        def marked(*arguments: Any, **options: Any) -> Any:
            self._pass(Point("before", "work"), _os_error)
            return original(*arguments, **options)

        setattr(owner, attribute, marked)

    def _pass(self, point: Point, error: Callable[[int], Exception]) -> None:
        if self.root:
            locked = point.locked or any(connection.in_transaction for connection in self.connections)
            if number := self.gate(point._replace(locked=locked)):
                raise error(number)

    def _step(self, point: Point, call: Callable[[], Any], error: Callable[[int], Exception]) -> Any:
        self._pass(point, error)
        result = call()
        self._pass(point._replace(when="after", locked=False), error)
        return result

    def _file_call(self, original: Callable[..., Any], step: str, argument: int) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if self.root and len(arguments) > argument:
                target = arguments[argument]
                path = (
                    Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else Path(os.fsdecode(target))
                )
                if path.absolute().is_relative_to(self.root):
                    point = Point("before", step, str(path.absolute()))
                    return self._step(point, lambda: original(*arguments, **options), _os_error)
            return original(*arguments, **options)

        return call

    def _wrap_open(self) -> None:
        reading, writing = io.open, self._file_call(io.open, "create", 0)

        def call(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            return (writing if set(mode) & set("wax+") else reading)(file, mode, *arguments, **options)

        io.open = builtins.open = call

    def _wrap_sqlite(self) -> None:
        steps, connect = self, sqlite3.connect

        def failure(number: int) -> Exception:
            return sqlite3.OperationalError(os.strerror(number))

        def commit(connection: "Connection", call: Callable[[], Any]) -> Any:
            ask = sqlite3.Cursor(connection).execute
            path, synced = ask("PRAGMA database_list").fetchall()[0][2], ask("PRAGMA synchronous").fetchall()[0][0] >= 2
            try:
                return steps._step(Point("before", "commit", path, synced=synced), call, failure)
            except sqlite3.OperationalError:
                connection.rollback()  # as SQLite does when a commit meets a full or failing disk
                raise

        def statement(connection: "Connection", sql: str, call: Callable[[], Any]) -> Any:
            words = sql.lstrip().upper()
            if words.startswith(("COMMIT", "END")):
                return commit(connection, call)
            if words.startswith(WRITES) and not connection.in_transaction:
                implied = connection.isolation_level is not None and words.startswith(WRITES[2:6])
                if not (implied or words.startswith("BEGIN")):
                    return commit(connection, call)
                steps._pass(Point("before", "begin"), failure)
            return call()

        class Cursor(sqlite3.Cursor):
            connection: "Connection"

            def execute(self, sql: str, values: Any = (), /) -> Any:
                return statement(self.connection, sql, lambda: sqlite3.Cursor.execute(self, sql, values))

            def executemany(self, sql: str, values: Any, /) -> Any:
                return statement(self.connection, sql, lambda: sqlite3.Cursor.executemany(self, sql, values))

        class Connection(sqlite3.Connection):
            def cursor(self, factory: Any = Cursor) -> Any:
                return super().cursor(factory)

            def execute(self, sql: str, values: Any = (), /) -> Any:
                return self.cursor().execute(sql, values)

            def executemany(self, sql: str, values: Any, /) -> Any:
                return self.cursor().executemany(sql, values)

            def commit(self) -> None:
                if self.in_transaction:
                    commit(self, super().commit)

            def close(self) -> None:
                steps.connections.discard(self)
                super().close()

            def __exit__(self, kind: object, *_: object) -> Any:
                return self.rollback() if kind else self.commit()

        def connecting(*arguments: Any, **options: Any) -> Connection:
            connection: Connection = connect(*arguments, **options, factory=Connection)
            self.connections.add(connection)
            return connection

        sqlite3.connect = sqlite3.dbapi2.connect = connecting  # type: ignore[assignment]

    def _wrap_sqlalchemy(self) -> None:
        """Database servers, which sqlite3 does not see."""
        from sqlalchemy import Engine, event
        from sqlalchemy.engine.default import DefaultDialect

        do_commit: Any = DefaultDialect.do_commit

        def failure(dialect: Any) -> Callable[[int], Exception]:
            return lambda number: dialect.loaded_dbapi.OperationalError(os.strerror(number))

        def executing(connection: Any, _cursor: Any, sql: str, *_: Any) -> None:
            first = sql.lstrip().upper().startswith(WRITES) and not connection.info.get("writing")
            if first and connection.dialect.name != "sqlite":
                self._pass(Point("before", "begin"), _os_error)
                connection.info["writing"] = True

        def committing(dialect: Any, connection: Any) -> None:
            if connection.info.pop("writing", False):
                point = Point("before", "commit", locked=True)
                self._step(point, lambda: do_commit(dialect, connection), failure(dialect))
            else:
                do_commit(dialect, connection)

        event.listen(Engine, "before_cursor_execute", executing)
        event.listen(Engine, "rollback", lambda connection: connection.invalidated or connection.info.pop("writing", 0))
        DefaultDialect.do_commit = committing  # type: ignore[method-assign]


def _os_error(number: int) -> Exception:
    return OSError(number, os.strerror(number))
