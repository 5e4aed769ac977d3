"""Stored rows as SQL for DuckDB. Each file is checked against its hash when it is first named, and no sooner."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import duckdb
import polars as pl

from lab.lineage.sql.engine import failing_clearly
from lab.lineage.sql.nodes import TOKEN, InputTable
from lab.lineage.sql.query import ORIGIN
from lab.pipeline.results.view import LINEAGE, View
from lab.quoting import literal, quoted
from lab.store import merged
from lab.store.entries import Part
from lab.store.files import Files

RECORD = "(_record_offset + _row)"
NTH_BITS = 20  # a transformation may make about a million rows of one record
# Where two scales meet and 38 digits cannot hold both, DuckDB rounds to the smaller. Stored decimals take all 38, so a
# query that would round is given them with only as many as a feed's value may have.
NARROW_DIGITS = 28


@contextmanager
def querying(files: Files) -> Iterator[None]:
    """DuckDB opens a file after it was checked. If it has gone by then, the store says whether it was purged."""
    with failing_clearly():
        try:
            yield
        except (duckdb.IOException, duckdb.PermissionException) as error:  # it tries a missing file as a folder
            for file in re.findall(r"\b[0-9a-f]{64}\b", str(error))[-1:]:
                files.path(file)
            raise


class Scanner:
    """Reads stored files through one connection."""

    def __init__(self, files: Files, connection: duckdb.DuckDBPyConnection) -> None:
        self.files, self.connection = files, connection
        self.paths: dict[str, Path] = {}  # a copy of a remote file lasts as long as its path
        self.extra_places: int | None = None  # if set, decimals have NARROW_DIGITS, and this many more places

    def patterns(self, files: Iterable[str]) -> list[str]:
        """DuckDB reads a path as a pattern."""
        files = list(files)
        unchecked = [file for file in dict.fromkeys(files) if file not in self.paths]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.paths.update(zip(unchecked, pool.map(self.files.path, unchecked), strict=True))
        return ["".join(f"[{c}]" if c in "*?[" else c for c in str(self.paths[file])) for file in files]

    def scan(self, files: Iterable[str]) -> str:
        """The files' rows, with `_file` the place of each file in the list, and `_row` that of each row in its file."""
        files = list(files)
        *located, (_, (loose, _)) = merged.locate(self.files, files, self._checked)
        shares = {home: share for home, share in located if home}
        if not shares:
            return self._parquet(files)
        lists = [[list[int]() for _ in range(max(share.sources) + 1)] for share in shares.values()]
        for of_source, share in zip(lists, shares.values(), strict=True):  # where the list has each source, if at all
            for position, source in zip(*share, strict=True):
                of_source[source].append(position)
        wanted, rows = f"{by_file(lists, 'BIGINT[][]')}[_source + 1]", self._parquet(shares)
        query = f"SELECT * EXCLUDE (_file, _source), unnest({wanted}) AS _file FROM {rows}"
        if loose:
            rest = self._parquet(files[position] for position in loose)
            query += f" UNION ALL BY NAME SELECT * REPLACE ({by_file(loose, 'BIGINT')} AS _file) FROM {rest}"
        return f"({query})"

    def _checked(self, file: str) -> str:
        self.patterns([file])
        return file

    def _parquet(self, files: Iterable[str], place: str | None = None) -> str:
        source = f"read_parquet([{', '.join(map(literal, self.patterns(files)))}], hive_partitioning = false)"
        # Read under other names, since a feed's own file_index or file_row_number would hide the reader's.
        stored = self.connection.sql(f"FROM {source}").columns
        columns = {f"_c{n}": quoted(column) for n, column in enumerate(stored)}
        own = ", ".join(f"{alias} AS {column}" for alias, column in columns.items())
        row = "" if "_source" in stored else ", file_row_number AS _row"
        place = place or f"CAST(file_index AS BIGINT) AS _file{row}"
        return f"(SELECT {own}, {place} FROM {source} t({', '.join(columns)}))"

    def result(self, title: str, file: str) -> InputTable:
        """A calculation's output. A row's token is its number."""
        rows = self.relation(f"FROM {self._parquet([file], f'file_row_number AS {TOKEN}')}")
        return InputTable(title, rows, self.connection.sql(f"FROM {rows}").columns[:-1])

    def relation(self, query: str) -> str:
        """A query as a table in a FROM clause."""
        if (extra := self.extra_places) is None:
            return f"({query})"
        bound, columns = self.connection.sql(query), []
        for name, dtype in zip(map(quoted, bound.columns), map(str, bound.types), strict=True):
            stored = re.fullmatch(r"DECIMAL\(38,(1?\d)\)", dtype)
            cast = f"DECIMAL({NARROW_DIGITS + extra}, {int(stored[1]) + extra})" if stored else dtype
            columns.append(f"CAST({name} AS {cast}) AS {name}")
        return f"(SELECT {', '.join(columns)} FROM ({query}))"


def by_file(values: Sequence[object], dtype: str) -> str:
    """The value for each row's file. Unlike a join, this costs nothing in a query that does not use it."""
    return f"CAST(CAST({literal(json.dumps(values))} AS JSON) AS {dtype}[])[_file + 1]"


class FeedRows:
    """One view of a feed. Records are numbered on through its parts, and a row's token is that number.

    Under a transformation the token's last bits say which of the record's rows it is.
    """

    def __init__(self, scanner: Scanner, view: View, only: Container[Part] | None = None) -> None:
        self.scanner, self.view = scanner, view
        self.parts = [part for part in view.retained if only is None or part in only]
        self.columns = view.shape().drop("_record", "_line").columns
        self.shift = 0 if view.contract.transform is None else NTH_BITS
        readings = (view.context.state.readings[part.reading] for part in self.parts)
        lasts = (max((segment.last for segment in reading.segments), default=0) for reading in readings)
        self.before = dict(zip((part.batch for part in self.parts), accumulate(lasts, initial=0), strict=False))

    def _rows(self, *, transformed: bool) -> str:
        """The stored columns, and `_number`, `_record`, `_line` and the part's origin."""
        pieces = [(part, file) for part in self.parts for file in self.view.files(part, transformed=transformed)]
        parts = [part for part, _ in pieces]
        received = [self.view.context.state.batches[part.batch].received for part in parts]
        origin = {
            "_number": f"{RECORD} + {by_file([self.before[part.batch] for part in parts], 'BIGINT')}",
            "_record": RECORD,
            "_line": f"{RECORD} + _line_offset",
            "_batch": by_file([part.batch for part in parts], "VARCHAR"),
            "_attempt": by_file([part.attempt for part in parts], "VARCHAR"),
            "_artifact": by_file([each.artifact for each in received], "VARCHAR"),
            "_name": by_file([each.file for each in received], "VARCHAR"),
        }
        files = [file for _, file in pieces] or [self.view.version.declared.shape]
        rows = f"(SELECT *, {', '.join(f'{v} AS {k}' for k, v in origin.items())} FROM {self.scanner.scan(files)})"
        skipping = [] if transformed else [part for part in self.parts if part.skipped]
        if not skipping:
            return rows
        number = f"{RECORD} + {by_file([self.before[part.batch] for part in skipping], 'BIGINT')}"
        skipped = self.scanner.scan(str(part.skipped) for part in skipping)
        return f"(FROM {rows} ANTI JOIN (SELECT {number} AS _number FROM {skipped}) USING (_number))"

    @cached_property
    def outputs(self) -> str:
        """The output rows, with their ORIGIN and what their token is made of."""
        columns = ", ".join([*map(quoted, self.columns), *ORIGIN, "_number", "_row"])
        return self.scanner.relation(f"SELECT {columns} FROM {self._rows(transformed=bool(self.shift))}")

    def select(self, *origin: str) -> str:
        return f"SELECT {', '.join([*map(quoted, self.columns), *origin])} FROM {self.outputs}"

    def table(self, title: str) -> InputTable:
        token = "_number"
        if self.shift:
            nth = "row_number() OVER (PARTITION BY _number ORDER BY _row) - 1"
            too_many = f"error('a record of {self.view.feed} has too many rows to trace')"
            token = f"(_number << {self.shift}) + CASE WHEN {nth} < {1 << self.shift} THEN {nth} ELSE {too_many} END"
        return InputTable(title, f"({self.select(*ORIGIN, f'{token} AS {TOKEN}')})", self.columns, ORIGIN)

    def identities(self, tokens: pl.Series) -> pl.DataFrame:
        """The batch, record and nth row that each token names."""
        numbers, before = tokens // (1 << self.shift), pl.Series(list(self.before.values()), dtype=pl.Int64)
        parts = before.search_sorted(numbers, side="left") - 1
        batches = pl.Series(list(self.before), dtype=pl.String)
        return pl.DataFrame(
            {"_batch": batches[parts], "_record": numbers - before[parts], "_nth": tokens % (1 << self.shift)}
        )

    def token(self) -> pl.Expr:
        """The reverse."""
        number = pl.col("_batch").replace_strict(self.before, return_dtype=pl.Int64) + pl.col("_record")
        return (number * (1 << self.shift) + pl.col("_nth")).alias(TOKEN)

    def lineage(self) -> str:
        """A row for each receipt: its key, and where it came from."""
        view, taken = self.view, {*LINEAGE, "output_version", "transformation"}
        key = {column: quoted(f"key_{column}" if column.lower() in taken else column) for column in view.contract.key}
        origin = [
            f"{literal(view.version.name)} AS output_version",
            f"{literal(view.version.declared.fingerprint)} AS transformation",
        ]
        if not self.parts:  # so there is no file to take the columns from
            types = self.scanner.connection.from_arrow(view.receipts().to_arrow()).types
            none = [
                f"CAST(NULL AS {dtype}) AS {name}" for name, dtype in zip([*key.values(), *LINEAGE], types, strict=True)
            ]
            return f"(SELECT {', '.join([*none[: len(key)], *origin, *none[len(key) :]])} LIMIT 0)"
        columns = [
            *(f"{quoted(column)} AS {alias}" for column, alias in key.items()),
            *origin,
            "_artifact AS artifact, _name AS file, _record AS record, _line AS line",
            "_batch AS batch, _attempt AS attempt",
        ]
        return f"SELECT {', '.join(columns)} FROM {self._rows(transformed=False)}"
