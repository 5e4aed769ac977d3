"""Cells from each file to be drafted for, gathered under one set of columns."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from lab.feeds.draft.header import FileShape
from lab.feeds.formats.blocks import Fault
from lab.feeds.formats.layout import FORMULA_TEXT, UnreadableFile
from lab.feeds.formats.opening import open_table
from lab.feeds.terms import Column, File, Header, Terms, fold

SAMPLE_ROWS = 200_000
_LAST_ROWS = 1000


@dataclass
class Sample:
    """Rows of one file or sheet, with a column for each position: all of them if `whole`, or else its ends."""

    path: Path
    file: File
    shape: FileShape
    rows: pl.DataFrame
    faults: dict[int, Fault]  # of its misshapen rows, by line
    separator: str | None
    whole: bool

    @property
    def name(self) -> str:
        return self.path.name + (f", sheet {self.file.sheet}" if self.file.sheet else "")


@dataclass
class Field:
    """One column of the draft. `positions` says where it is in each sample that has it."""

    name: str
    places: list[str | int]
    positions: dict[int, int]

    @property
    def header(self) -> Header:
        return self.places[0] if len(self.places) == 1 else list(map(str, self.places))


def probe(shape: FileShape, file: File) -> Terms:
    """A contract that takes every column. They are numbers, so that a typed file's true numbers are unambiguous."""
    if not shape.header:
        raise UnreadableFile("header", "it has no rows")
    columns = {str(n): Column("float", header=place) for n, place in enumerate(shape.places(), 1)}
    return Terms(name="draft", columns=columns, file=replace(file, header_rows=shape.header_rows))


def take_sample(path: Path, file: File, shape: FileShape, also: list[int]) -> Sample:
    """The first rows, the last, and those on the lines `also`."""
    frames, count = [], 0
    faults: dict[int, Fault] = {}
    contract = probe(shape, file)
    with open_table(path, contract) as table:
        cells = [pl.col(str(table.layout.positions[name])).alias(str(n)) for n, name in enumerate(contract.columns)]
        last = pl.DataFrame(schema={"_line": pl.Int64} | dict.fromkeys(map(str, range(len(cells))), pl.String))
        for block in table.blocks:
            rows = block.rows.select("_line", *cells)
            frames.append(rows.filter((pl.int_range(pl.len()) + count < SAMPLE_ROWS) | pl.col("_line").is_in(also)))
            last, count = pl.concat([last, rows.tail(_LAST_ROWS)]).tail(_LAST_ROWS), count + rows.height
            faults |= {fault.line: fault for fault in block.faults if fault.column is None}
    rows = pl.concat([*frames, last]).unique("_line").sort("_line")
    unwrapped = pl.exclude("_line").str.replace(FORMULA_TEXT, "${1}").str.strip_chars()
    rows = rows.with_columns(unwrapped.replace("", None))
    return Sample(path, file, shape, rows, faults, table.layout.separator, rows.height == count)


def identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    plain = plain.translate(str.maketrans({"ø": "o", "æ": "ae", "ł": "l", "đ": "d", "\u0131": "i"}))
    return "_".join(re.findall(r"[a-z0-9]+", "".join(c for c in plain if not unicodedata.combining(c))))


def fields_of(samples: list[Sample], names: list[str]) -> list[Field]:
    """The columns of all samples. `names` are those to go by in files that have no header."""
    fields: list[Field] = []
    for number, sample in enumerate(samples):
        unknown = []
        for position, place in enumerate(sample.shape.places()):
            same = (field for field in fields if fold(str(place)) in (fold(str(each)) for each in field.places))
            if field := next(same, None):
                field.positions[number] = position
            else:
                unknown.append((position, place))
        for position, place in unknown:
            if isinstance(place, str) and (field := _renamed(fields, samples, number, position)):
                field.places.append(place)
                field.positions[number] = position
            else:
                name = identifier("".join((sample.shape.header if sample.shape.header_rows else names)[position:][:1]))
                name = name or f"column_{position + 1}"
                while name in (field.name for field in fields):
                    name += f"_{position + 1}"
                fields.append(Field(name, [place], {number: position}))
    return fields


def _renamed(fields: list[Field], samples: list[Sample], number: int, position: int) -> Field | None:
    """The column that this sample lacks and whose place a new one has taken, with cells of the same look."""

    def has_digits(sample: int) -> bool:
        cells = samples[sample].rows[str(position)].drop_nulls()
        return bool(2 * cells.str.contains(r"\A[^\p{L}]*\p{L}{0,3}[^\p{L}]*[0-9]").sum() > len(cells))

    lacking = (field for field in fields if number not in field.positions and isinstance(field.places[0], str))
    in_place = (field for field in lacking if field.positions.get(number - 1) == position)
    return next((field for field in in_place if has_digits(number - 1) == has_digits(number)), None)


def gathered(samples: list[Sample], fields: list[Field]) -> pl.DataFrame:
    """All rows, with their `_sample` and `_line`. `_misshapen` is "short", "long" or null."""
    frames = []
    for number, sample in enumerate(samples):
        cells = {
            field.name: pl.col(str(field.positions[number])) if number in field.positions else pl.lit(None, pl.String)
            for field in fields
        }
        widths = {line: fault.width or "long" for line, fault in sample.faults.items()}
        misshapen = pl.col("_line").replace_strict(widths, default=None, return_dtype=pl.String)
        frames.append(sample.rows.select("_line", _sample=pl.lit(number, pl.Int64), _misshapen=misshapen, **cells))
    return pl.concat(frames)
