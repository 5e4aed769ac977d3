"""DuckDB views over the files that one snapshot of the ledger names."""

from collections.abc import Iterable

import duckdb
import polars as pl

from lab.errors import LabError
from lab.pipeline.context import Context
from lab.pipeline.display import notices
from lab.pipeline.results import tables
from lab.pipeline.results.view import LINEAGE, View
from lab.store.entries import Part
from lab.store.state import Feed, State

RECORD = "(_record_offset + _row)"


def name(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


class Views:
    """Each feed is a schema. `records` and `totals` show one version; `receipts` and `lineage` show them all."""

    def __init__(self, context: Context, state: State) -> None:
        self.context, self.state = context, state
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.connection.execute("SET TimeZone = 'UTC'")
        self._paths: dict[str, str] = {}
        self._tables = 0

    def path(self, file: str) -> str:
        if file not in self._paths:
            # DuckDB reads a path as a pattern.
            self._paths[file] = "".join(f"[{c}]" if c in "*?[" else c for c in str(self.context.files.path(file)))
        return self._paths[file]

    def table(self, frame: pl.DataFrame) -> str:
        self._tables += 1
        self.connection.register("frame", frame)
        self.connection.execute(f"CREATE TABLE memory.internal.t{self._tables} AS FROM frame")
        self.connection.unregister("frame")
        return f"memory.internal.t{self._tables}"

    def scan(self, files: Iterable[str]) -> str:
        """Rows of stored files, with `_file` the place of each in the list."""
        paths = ", ".join(literal(self.path(file)) for file in files)
        source = f"read_parquet([{paths}], hive_partitioning = false, union_by_name = true)"
        # Read under other names, since a feed's own file_index or file_row_number would hide the reader's.
        columns = {f"_c{n}": name(column) for n, column in enumerate(self.connection.sql(f"FROM {source}").columns)}
        own = ", ".join(f"{alias} AS {column}" for alias, column in columns.items())
        return f"(SELECT {own}, file_index AS _file, file_row_number AS _row FROM {source} t({', '.join(columns)}))"

    def rows(self, view: View, pieces: list[tuple[Part, str]], *, skip: bool) -> str:
        """The files' rows with `_record`, `_line` and their part's origin, less the skipped ones if asked."""
        batches = self.state.batches
        origins = [
            (n, part.batch, part.attempt, batches[part.batch].received.artifact, batches[part.batch].received.file)
            for n, (part, _) in enumerate(pieces)
        ]
        columns = {"_file": pl.Int64, **dict.fromkeys(("_batch", "_attempt", "_artifact", "_name"), pl.String)}
        origin = self.table(pl.DataFrame(origins, schema=columns, orient="row"))
        rows = self.scan([file for _, file in pieces] or [view.version.declared.shape])
        query = (
            f"SELECT *, {RECORD} AS _record, {RECORD} + _line_offset AS _line FROM {rows} JOIN {origin} USING (_file)"
        )
        skipped = {part.batch: part.skipped for part, _ in pieces if skip and part.skipped}
        if not skipped:
            return f"({query})"
        owners = self.table(pl.DataFrame({"_batch": list(skipped)}).with_row_index("_file"))
        omitted = f"SELECT _batch, {RECORD} AS _record FROM {self.scan(skipped.values())} JOIN {owners} USING (_file)"
        return f"(FROM ({query}) ANTI JOIN ({omitted}) USING (_batch, _record))"

    def sources(self, view: View) -> str:
        pieces = [(p, segment.file) for p in view.retained for segment in self.state.readings[p.reading].segments]
        return self.rows(view, pieces, skip=True)

    def outputs(self, view: View) -> str:
        if view.contract.transform is None:
            return self.sources(view)
        return self.rows(view, [(p, file) for p in view.retained for file in p.outputs or ()], skip=False)

    def add(self, feed: Feed, version: str | None) -> None:
        schema = f"memory.{name(feed.name)}"
        self.connection.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        queries = {"batches": f"FROM {self.table(tables.batches(self.state, feed.name))}"}
        queries["attempts"] = f"FROM {self.table(tables.attempts(self.state, feed.name))}"
        if feed.current:
            view = View.of(self.context, self.state, feed.name, version)
            for caveat in (*view.caveats, *view.purge_notice()):
                notices.warning(caveat)
            columns = ", ".join(map(name, view.shape().drop("_record", "_line").columns))
            queries["records"] = f"SELECT {columns}, _batch, _record, _line FROM {self.outputs(view)}"
            if view.contract.totals:
                queries["totals"] = f"FROM {self.table(view.totals())}"
            every = [View.of(self.context, self.state, feed.name, each) for each in feed.versions]
            queries["lineage"] = " UNION ALL BY NAME ".join(map(self.lineage, every))
            queries["receipts"] = f"SELECT * EXCLUDE (transformation, artifact, file, line) FROM ({queries['lineage']})"
        for view_name, query in queries.items():
            self.connection.execute(f"CREATE VIEW {schema}.{view_name} AS {query}")

    def lineage(self, view: View) -> str:
        taken = {*LINEAGE, "output_version", "transformation"}
        key = view.contract.key if view.retained else []
        columns = [
            *(f"{name(column)} AS {name(f'key_{column}' if column.lower() in taken else column)}" for column in key),
            f"{literal(view.version.name)} AS output_version",
            f"{literal(view.version.declared.fingerprint)} AS transformation",
            "_artifact AS artifact, _name AS file, _record AS record, _line AS line",
            "_batch AS batch, _attempt AS attempt",
        ]
        return f"SELECT {', '.join(columns)} FROM {self.sources(view)}"


def connect(context: Context, state: State, feed: str | None, version: str | None) -> duckdb.DuckDBPyConnection:
    """With one feed, or one named, its views need no schema prefix."""
    feeds = [state.feed(feed)] if feed else list(state.feeds.values())
    if version and len(feeds) != 1:
        raise LabError("name the feed whose output version you mean")
    views = Views(context, state)
    views.connection.execute("CREATE SCHEMA internal")
    for each in feeds:
        views.add(each, version)
    if len(feeds) == 1:
        views.connection.execute(f"USE memory.{name(feeds[0].name)}")
    return views.connection


def query(connection: duckdb.DuckDBPyConnection, text: str, parameters: Iterable[object]) -> pl.DataFrame:
    try:
        relation = connection.sql(text, params=list(parameters))
        frame: pl.DataFrame = pl.DataFrame() if relation is None else relation.pl()
        return frame
    except duckdb.Error as error:
        raise LabError(f"the query failed: {error}") from error
