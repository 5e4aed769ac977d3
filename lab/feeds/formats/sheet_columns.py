"""The usual rows of a sheet, split and spelt by polars. `Workbook.rows` is the definition, and reads all others.

A row is usual if it is not hidden, its XML is spelt as the common programs spell it, and no cell is flawed or padded.
"""

import re
from collections.abc import Iterable, Iterator
from typing import IO

import polars as pl
from openpyxl.utils.cell import column_index_from_string

from lab import thresholds
from lab.feeds.formats.blocks import as_text, damage, under_mark
from lab.feeds.formats.layout import MAX_ROW_BYTES
from lab.feeds.formats.sheets import MAX_ROWS, Flawed, Masked, Sheet, SheetRow, Style, Workbook
from lab.threads import in_threads

_ROW, _END = '<row r="', b"</sheetData></worksheet>"
_HEAD = re.compile(rb"(?i)(\xef\xbb\xbf)?(<\?xml[^>]*utf-8[^>]*>)?\s*<worksheet[^!?]*<sheetData>\s*")
_ENTITIES = {"&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'"}
_TEXT = r"(?:[^<&\x00-\x08\x0b-\x1f\ufffe\uffff]|&(?:a(?:mp|pos)|lt|gt|quot);)*"
_ATTRIBUTES = r'(?: [0-9A-Za-z:]+="[^"<&]*")*'
_CELL = (
    r'\A(?<column>[A-Z]{1,3})[0-9]+"(?: (?:s="(?<style>[0-9]+)"|t="(?<kind>[A-Za-z]+)")?)*(?:/>|><(?:'
    rf"(?:(?<formula>f){_ATTRIBUTES}(?:/>|>{_TEXT}</f>)<)?v>(?<saved>{_TEXT})</v><"
    rf'|is><t(?: xml:space="preserve")?>(?<inline>{_TEXT})</t></is><)?/c>)\z'
)
_LONG_TEXT_BYTES = 500  # Rows may share a text, so a piece of XML says little of how much it holds.


def _pieces(file: IO[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Some whole rows at a time, with what must stand before and after them to make a document.

    If the rows cannot be told apart, the last piece has nothing before it.
    """
    head, start, data = file.read(4096 + thresholds.PIECE_BYTES // 64).partition(_ROW.encode())
    data = start + data
    while (more := file.read(thresholds.PIECE_BYTES)) and len(data) < MAX_ROW_BYTES:
        data += more
        if (cut := data.rfind(_ROW.encode())) > 0:
            yield head, data[:cut], _END
            data = data[cut:]
    yield b"" if more else head, data, b""


class SheetColumns:
    """Gives `width` columns, with the numbers at the positions `numeric` under a decimal `mark`."""

    def __init__(self, book: Workbook, width: int, numeric: set[int], mark: str | None, excluded: pl.Expr) -> None:
        self._book, self._width, self._numeric, self._mark, self._excluded = book, width, numeric, mark, excluded
        strings = pl.Series(book.strings, dtype=pl.String)
        self._strings = strings.set(strings.str.len_bytes() > _LONG_TEXT_BYTES, None)

    def parts(self, sheet: Sheet) -> Iterator[tuple[pl.DataFrame | None, Iterable[SheetRow]]]:
        """For each piece of the sheet, its usual rows and its others. A `_line` that is `excluded` is among those."""
        last = 0
        with damage("workbook"), self._book.open(sheet.part) as file:
            for lines, usual, others in in_threads(self._split, _pieces(file)):
                if lines is None or lines[0] <= last:
                    yield None, (row for row in self._book.rows(sheet) if row.line > last)
                    return
                last = lines[-1]
                yield usual, self._book.rows(sheet, others)

    def _split(self, piece: tuple[bytes, bytes, bytes]) -> tuple[pl.Series | None, pl.DataFrame | None, bytes]:
        """No lines if the piece cannot be read apart from the rest."""
        head, data, end = piece
        if not _HEAD.fullmatch(head) or not data:
            return None, None, b""
        xml, line = pl.col("xml"), pl.col("_line")
        rows = pl.Series([data.decode()]).str.split(_ROW)[0][1:].to_frame("xml")
        rows = rows.with_columns(_line=xml.str.extract(r'\A([0-9]{1,7})"').cast(pl.Int64))
        is_usual = xml.str.contains(rf'\A[0-9]+"{_ATTRIBUTES}><c r="') & xml.str.ends_with("</row>")
        is_usual &= ~xml.str.contains_any(['hidden="1', 'hidden="t', "xmlns", "_x"]) & ~self._excluded
        cells = rows.filter(is_usual).select(line, xml.str.strip_suffix("</row>").str.split('<c r="').list.slice(1))
        cells = self._spelled(cells.explode("xml").select(line, xml.str.extract_groups(_CELL)).unnest("xml"))
        cells = cells.filter(~line.is_in(line.filter("is_odd").implode()))
        others = rows.filter(~line.is_in(cells["_line"].unique().implode()))["xml"]
        lines = rows["_line"]
        is_rising = not lines.has_nulls() and (lines.diff() > 0).all() and lines[-1] <= MAX_ROWS
        if not is_rising or others.str.contains(r"<[!?]|<(?:\w+:)?row[\s>/]").any():
            return None, None, b""
        usual = cells.drop_nulls("text").pivot(
            "position", range(self._width), index="_line", values="text", aggregate_function="last", maintain_order=True
        )
        return lines, usual.select(pl.exclude("_line"), line), head + "".join(_ROW + others).encode() + end

    def _spelled(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Each cell's `position` and `text`, and whether it `is_odd`."""
        saved, kind, position = pl.col("saved"), pl.col("kind").fill_null("n"), pl.col("position")
        positions = {each: column_index_from_string(each) - 1 for each in cells["column"].unique().drop_nulls()}
        cells = cells.with_columns(
            pl.col("style").fill_null("0"),
            position=pl.col("column").replace_strict(positions, default=None, return_dtype=pl.Int64),
            number=pl.when(kind == "n").then(saved).cast(pl.Float64, strict=False),
        )
        numbers = _number_texts(self._book, cells["number"], cells["style"])
        shared = pl.when(kind == "s").then(saved).cast(pl.UInt32, strict=False)
        own = pl.when(kind == "str").then(saved).when(kind == "inlineStr").then("inline")
        text = pl.coalesce(
            pl.when(position.is_in(self._numeric)).then(under_mark(numbers, self._mark)).otherwise(numbers),
            pl.lit(self._strings).gather(shared, null_on_oob=True),
            own.str.replace_many(_ENTITIES),
            pl.when(kind == "b", saved.is_in(["0", "1"])).then(saved == "1").cast(pl.String),
        )
        is_read = pl.col("text").is_not_null() & (position < self._width)
        is_empty = position.is_not_null() & saved.is_null() & pl.col("inline").is_null()
        is_unsaved = pl.col("formula").is_not_null() & saved.is_in(["", "0"]) & self._book.uncalculated
        return cells.with_columns(text=text).with_columns(is_odd=~(is_read | is_empty) | is_unsaved)


def _number_texts(book: Workbook, numbers: pl.Series, styles: pl.Series) -> pl.Series:
    """`Workbook.number` as text, or null for one that is flawed or padded. Short numbers and dates take a short cut."""
    dates = [name for name, style in book.styles.items() if style.is_date and not style.is_duration]
    special = [name for name, style in book.styles.items() if style.is_date or style.mask]
    day = pl.when(styles.is_in(dates) & numbers.is_between(61, 2_900_000)).then(numbers)
    moment = pl.lit(book.epoch) + pl.duration(days=day.floor(), milliseconds=(day % 1 * 86_400 * 1000).round())
    iso = moment.dt.to_string("%Y-%m-%dT%H:%M:%S%.6f").str.strip_suffix(".000000").str.strip_suffix("T00:00:00")
    shortest = numbers.set(styles.is_in(special), None).cast(pl.String).str.strip_suffix(".0")
    is_short = shortest.str.contains(r"\A-?[0-9]{1,13}(?:\.[0-9]{1,8})?\z") & (shortest.str.len_bytes() <= 15)
    texts = pl.select(pl.when(is_short).then(shortest).otherwise(iso)).to_series()
    left = (texts.is_null() & numbers.is_not_null()).arg_true()
    values = map(book.number, numbers[left], (book.styles.get(name, Style()) for name in styles[left]))
    spelled = [None if isinstance(value, Flawed | Masked) else as_text(value) for value in values]
    return texts.scatter(left, pl.Series(spelled, dtype=pl.String))
