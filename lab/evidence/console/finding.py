"""Finding rows. Every box has one rule: exact matches first, then the values that contain the text.

Case is ignored, and so are accents and the width of letters and spaces.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo

import polars as pl
import polars.selectors as cs

from lab import zones
from lab.evidence.console.parts import Row
from lab.evidence.console.screen import Parts, Screen

ACCENTS = "[\u0300-\u036f]"
SEARCHABLE = ~(cs.nested() | cs.duration() | cs.binary())


def ranks(schema: Mapping[str, pl.DataType], typed: Mapping[str, str], zone: tzinfo) -> list[pl.Expr]:
    """Filters for the rows that match exactly, and for the others that match. None if nothing was typed."""

    def folded(words: pl.Expr) -> pl.Expr:
        return words.cast(pl.String).str.normalize("NFKD").str.replace_all(ACCENTS, "").str.to_lowercase()

    def pair(name: str, words: str) -> tuple[pl.Expr, pl.Expr]:
        if isinstance(dtype := schema[name], pl.Datetime) and dtype.time_zone:
            without_zone = words[: len("2026-01-31 23:59:59")]
            return zones.local(pl.col(name), str(zone)).dt.to_string("%Y-%m-%d %H:%M:%S"), pl.lit(without_zone)
        return folded(pl.col(name)), folded(pl.lit(words))

    pairs = [pair(name, words) for name, words in typed.items()]
    exact = pl.all_horizontal(True, *(value == sought for value, sought in pairs))
    partly = pl.all_horizontal(True, *(value.str.contains(sought, literal=True) for value, sought in pairs))
    return [exact, ~exact & partly] if typed else []


def matches(screen: Screen, rows: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """The rows that match what is typed in the boxes of these columns."""
    return pl.concat([rows.filter(rank) for rank in ranks(rows.schema, screen.typed(columns), screen.zone)] or [rows])


def searched(
    screen: Screen, name: str, rows: pl.DataFrame, pick: Callable[[Row], None], hidden: Sequence[str] = ()
) -> Parts:
    """A table beneath a box for each of its columns."""
    columns = rows.drop(hidden).select(SEARCHABLE).columns
    yield screen.boxes(columns)
    yield screen.pages(name, matches(screen, rows, columns), pick, hidden=hidden)


def by_status(screen: Screen, name: str, rows: pl.DataFrame, pick: Callable[[Row], None] | None = None) -> Parts:
    """Batches or days, narrowed by their status and their file."""
    counts = rows["status"].value_counts().sort("status").rows()
    status = screen.menu("status", [("every status", ""), *((f"{each} ({n:,})", each) for each, n in counts)])
    yield screen.bar(status, screen.box("file"))
    rows = rows.filter(status=status.value) if status.value else rows
    yield screen.pages(name, matches(screen, rows, ["file"]), pick)
