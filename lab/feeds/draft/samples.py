"""Cells from each file to be drafted for, gathered under one set of columns."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from lab.feeds.draft.header import FileShape
from lab.feeds.formats.blocks import cell_schema, trimmed
from lab.feeds.formats.layout import FORMULA_TEXT, UnreadableFile, check_width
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
    misshapen: dict[int, str]  # by line: "short" or "long"
    separator: str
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
    """A contract that takes every column. They are numbers, so that a typed file's true numbers are unambiguous.

    A null marker keeps a Parquet file's cells as text.
    """
    check_width(len(shape.header))
    if not shape.header:
        raise UnreadableFile("header", "it has no rows")
    columns = {str(n): Column("float", header=place, null=[""]) for n, place in enumerate(shape.places, 1)}
    return Terms(name="draft", columns=columns, file=replace(file, header_rows=shape.header_rows))


def take_sample(path: Path, file: File, shape: FileShape, also: list[int]) -> Sample:
    """The first rows, the last, and those on the lines `also`."""
    contract, frames, count, misshapen = probe(shape, file), [], 0, dict[int, str]()
    with open_table(path, contract) as table:
        cells = [pl.col(str(table.layout.positions[name])).alias(str(n)) for n, name in enumerate(contract.columns)]
        last = pl.DataFrame(schema={"_line": pl.Int64} | cell_schema(len(cells)))
        for block in table.blocks:
            rows = block.rows.select("_line", *cells)
            frames.append(rows.filter((pl.int_range(pl.len()) + count < SAMPLE_ROWS) | pl.col("_line").is_in(also)))
            last, count = pl.concat([last, rows.tail(_LAST_ROWS)]).tail(_LAST_ROWS), count + rows.height
            misshapen |= {fault.line: fault.width or "long" for fault in block.faults if fault.column is None}
    rows = pl.concat([*frames, last]).unique("_line").sort("_line")
    rows = trimmed(rows.with_columns(pl.exclude("_line").str.replace(FORMULA_TEXT, "${1}")))
    return Sample(path, file, shape, rows, misshapen, table.layout.separator or ",", rows.height == count)


def identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    plain = plain.translate(str.maketrans({"ø": "o", "æ": "ae", "ł": "l", "đ": "d", "\u0131": "i"}))
    return "_".join(re.findall(r"[a-z0-9]+", "".join(c for c in plain if not unicodedata.combining(c))))


def fields_of(samples: list[Sample]) -> list[Field]:
    """The columns of all samples. A new header in the place of one that has gone is taken for its new name."""
    fields: list[Field] = []
    known: dict[str | int, Field] = {}
    for number, sample in enumerate(samples):
        places = [fold(place) if isinstance(place, str) else place for place in sample.shape.places]
        gone = [field for field in fields if all(known.get(place) is not field for place in places)]
        for position, place in enumerate(places):
            in_place = (each for each in gone if each.positions.get(number - 1) == position)
            renamed = (
                each for each in in_place if each.header != position + 1 and _look_alike(samples, number, position)
            )
            if not (field := known.get(place) or (next(renamed, None) if isinstance(place, str) else None)):
                name = identifier(sample.shape.header[position]) or f"column_{position + 1}"
                while name in (each.name for each in fields):
                    name += f"_{position + 1}"
                fields.append(field := Field(name, [], {}))
            field.places += [] if place in known else [sample.shape.places[position]]
            known[place], field.positions[number] = field, position
    return fields


def _look_alike(samples: list[Sample], number: int, position: int) -> bool:
    """Whether a column has mostly numbers and dates in both this sample and the one before, or in neither."""
    columns = (sample.rows[str(position)].drop_nulls() for sample in samples[number - 1 : number + 1])
    return len({2 * cells.str.contains(r"\A\W*[0-9]").sum() > len(cells) for cells in columns}) == 1


def gathered(samples: list[Sample], fields: list[Field]) -> pl.DataFrame:
    """All rows, with their `_sample` and `_line`. `_misshapen` is "short", "long" or null."""
    frames = []
    for number, sample in enumerate(samples):
        cells = (
            pl.col(str(field.positions[number])).alias(field.name) for field in fields if number in field.positions
        )
        misshapen = pl.col("_line").replace_strict(sample.misshapen, default=None, return_dtype=pl.String)
        frames.append(sample.rows.select("_line", *cells, _sample=pl.lit(number, pl.Int64), _misshapen=misshapen))
    return pl.concat(frames, how="diagonal")
