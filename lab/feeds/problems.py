"""What is wrong with single records. A problem quotes its cell, so it goes into a file that a purge can delete."""

from collections.abc import Iterator

import polars as pl

from lab.store.findings import Check

PROBLEMS = pl.Schema(
    {"record": pl.Int64, "line": pl.Int64} | dict.fromkeys(("column", "rule", "value", "message"), pl.String)
)
MAX_PROBLEMS = 200_000
MAX_VALUE_CHARS = 1000


class Problems:
    """Keeps a file's first `MAX_PROBLEMS` problems, and counts them all."""

    def __init__(self) -> None:
        self._count, self._room = 0, MAX_PROBLEMS
        self._found: list[pl.DataFrame] = []
        self._failed: list[pl.Series] = []

    def add(self, found: pl.DataFrame, column: str | None = None, rule: str = "", message: str = "") -> None:
        """`found` is in file order. It has `_record`, `_line`, `value`, and whichever of the rest is not given."""
        if found.is_empty():
            return
        self._count += found.height
        self._failed.append(found["_record"].drop_nulls())
        self._found.append(
            found.head(self._room).select(
                record="_record",
                line="_line",
                column="column" if "column" in found else pl.lit(column, pl.String),
                rule=pl.lit(rule) if rule else "rule",
                value=pl.col("value").str.head(MAX_VALUE_CHARS),
                message=pl.lit(message) if message else "message",
            )
        )
        if sum(map(len, self._found)) > 2 * self._room:
            self._found = [self._first()]

    def take(self) -> tuple[pl.DataFrame, pl.Series]:
        """The problems that were added since the last call and are kept, and the numbers of all records with any."""
        if not self._found:
            return PROBLEMS.to_frame(), pl.Series(dtype=pl.Int64)
        kept, failed = self._first(), pl.concat(self._failed).unique()
        self._found, self._failed, self._room = [], [], self._room - kept.height
        return kept, failed

    def checks(self) -> Iterator[Check]:
        if self._count > MAX_PROBLEMS:
            message = f"the file has {self._count:,} problems, of which the first {MAX_PROBLEMS:,} are kept"
            yield Check("problems", "note", message, str(self._count), f"at most {MAX_PROBLEMS}")

    def _first(self) -> pl.DataFrame:
        return pl.concat(self._found).sort("line", "record", maintain_order=True, nulls_last=True).head(self._room)
