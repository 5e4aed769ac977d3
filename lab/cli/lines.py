"""A frame's rows as lines of text or of JSON.

polars spells the ordinary cells, many times sooner than Python would. Python is left the odd ones: text that needs an
escape, a float with an exponent, and types that only SQL makes. A test holds the two to each other.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import polars as pl

from lab.wording import plain, printable, to_json

NEEDS_JSON_ESCAPE = r'[^ -~]|["\\]'
UNPRINTABLE = r"[\p{C}\p{Z}--\x20]"
CELLS_AT_ONCE = 500_000


def ordinary(cells: pl.Expr, dtype: pl.DataType, odd_text: str) -> pl.Expr:
    """Each ordinary cell as text. An odd one is left missing."""
    if dtype.is_integer() or dtype.is_decimal() or dtype in (pl.Date, pl.Boolean):
        return cells.cast(pl.String)
    if dtype == pl.Float64:
        return pl.when(cells.abs().is_between(1e-4, 1e15) | (cells == 0)).then(cells.cast(pl.String))
    if isinstance(dtype, pl.Datetime) and dtype.time_zone in ("UTC", None):
        text = cells.dt.replace_time_zone(None).dt.to_string("%FT%T%.6f" + ("+00:00" if dtype.time_zone else ""))
        return text.str.replace(".000000", "", literal=True)
    if dtype == pl.String:
        return pl.when(~cells.str.contains(odd_text)).then(cells)
    return pl.repeat(None, pl.len(), dtype=pl.String)


def spelt(cells: pl.Expr, by_polars: pl.Expr, by_python: Callable[[Any], str]) -> pl.Expr:
    """The cells as polars has spelt them, with the gaps filled by Python. A missing value stays missing."""

    def filled(both: Sequence[pl.Series]) -> pl.Series:
        values, texts = both
        if texts.null_count() == values.null_count():
            return texts
        odd = (values.is_not_null() & texts.is_null()).arg_true()
        return texts.scatter(odd, list(map(by_python, values[odd].to_list())))

    return pl.map_batches([cells, by_polars], filled, pl.String, is_elementwise=True)


def json_value(cells: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if isinstance(dtype, pl.Struct):
        numbered = cells.struct.rename_fields([str(n) for n in range(len(dtype.fields))])  # a name may be a pattern
        fields = enumerate(pl.Schema(dtype.to_schema()).items())
        members = {name: json_value(numbered.struct[str(n)], each) for n, (name, each) in fields}
        return pl.when(cells.is_null()).then(pl.lit("null")).otherwise(json_object(members))
    text = ordinary(cells, dtype, NEEDS_JSON_ESCAPE)
    is_bare = dtype.is_integer() or dtype in (pl.Float64, pl.Boolean)
    return spelt(cells, text if is_bare else pl.format('"{}"', text), to_json).fill_null("null")


def json_object(members: dict[str, pl.Expr]) -> pl.Expr:
    parts = [pl.lit("{")]
    for place, (name, value) in enumerate(members.items()):
        parts += [pl.lit(f"{', ' if place else ''}{to_json(name)}: "), value]
    return pl.concat_str(*parts, pl.lit("}"))


def as_json(rows: pl.DataFrame, already_json: str | None = None) -> pl.Series:
    """Each row as `to_json` would give it. One column of text may hold JSON, which is then no string in the row."""
    members = {name: json_value(pl.nth(n), dtype) for n, (name, dtype) in enumerate(rows.schema.items())}
    if already_json and rows.schema.get(already_json) == pl.String:
        respelt = pl.col(already_json).map_elements(lambda text: to_json(json.loads(text)), pl.String)
        members[already_json] = respelt.fill_null("null")
    return rows.lazy().select(json_object(members)).collect(engine="streaming").to_series()


def text_cells(rows: pl.DataFrame) -> pl.DataFrame:
    def text(cells: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        usual = ordinary(cells, dtype, UNPRINTABLE)
        usual = usual.str.to_titlecase() if dtype == pl.Boolean else usual
        return spelt(cells, usual, lambda value: printable(plain(value))).fill_null("")

    return rows.select(text(pl.nth(n), dtype).alias(str(n)) for n, dtype in enumerate(rows.dtypes))


def as_table(pieces: Iterator[pl.DataFrame]) -> Iterator[pl.Series]:
    """A line of names, and then aligned rows. The first piece sets the widths, so a long table starts at once."""
    if (head := next(pieces, None)) is None:
        return
    first = pl.concat([text_cells(pl.DataFrame({name: [name] for name in head.columns})), text_cells(head)])
    padded = []
    for n, dtype in enumerate(head.dtypes):
        pad = pl.nth(n).str.pad_start if dtype.is_numeric() else pl.nth(n).str.pad_end
        padded.append(pad(first.to_series(n).str.len_chars().max()))  # type: ignore[arg-type]
    for cells in chain([first], map(text_cells, pieces)):
        yield cells.select(pl.concat_str(padded, separator="  ").str.strip_chars_end(" ")).to_series()


def evened(pieces: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The same rows in pieces of about one size: small ones each have a price, and large ones take memory as text."""
    waiting: list[pl.DataFrame] = []
    cells = 0
    for piece in pieces:
        for rows in piece.iter_slices(1 + CELLS_AT_ONCE // (piece.width or 1)):
            waiting.append(rows)
            if (cells := cells + rows.height * rows.width) >= CELLS_AT_ONCE:
                yield pl.concat(waiting)
                waiting, cells = [], 0
    if waiting:
        yield pl.concat(waiting)
