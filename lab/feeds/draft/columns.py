"""What a sample of cells suggests about their column, for a draft contract."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import replace

from lab.feeds.terms import NUMERIC, TEMPORAL, Column, Trailer
from lab.feeds.trailers import SAYS_TOTAL
from lab.feeds.values import numerals, times
from lab.feeds.values.cells import ValueReader

NULL_MARKERS = ["N/A", "n/a", "NA", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", "\\N"]
_IDENTIFIER = re.compile(r"(^|_)(id|uuid|key|no|nr|number|ref|reference|code|zip|postcode|phone|account)$")


@dataclass
class Guess:
    """One column of the draft, and what a person should confirm about it."""

    header: str
    column: Column
    doubts: list[str] = field(default_factory=list)
    unique: bool = False
    # The setting that its values depend on, and the reading that they call for: None if either fits.
    needs: tuple[str, str | None] | None = None


def guess_trailer(rows: pl.DataFrame) -> Trailer | None:
    """A last row that leaves empty what all others fill, and states the sum of a column or the number of rows."""
    body = rows.head(-1)
    if body.height < 2:
        return None
    last = {name: cell for name, cell in rows.row(-1, named=True).items() if cell}
    if all(name in last or body[name].has_nulls() for name in body.columns):
        return None
    total = count = None
    for name in last:
        for mark in numerals.MARKS:
            numbers = numerals.canonical(rows[name], mark).cast(pl.Decimal(38, 8), strict=False)
            if numbers[-1] is not None and numbers.count() == rows[name].count() and numbers[-1] == numbers[:-1].sum():
                total = name
            elif numbers[-1] is not None and (numbers[-1] == body.height or numbers.count() == 1):
                count = name
    says_total = any(SAYS_TOTAL.search(cell) for cell in last.values())
    return Trailer(total, None if count == total else count) if total or (count and says_total) else None


def guess_column(name: str, header: str, cells: pl.Series, comma: bool) -> Guess:
    values = cells.drop_nulls().unique().sort()
    text = Guess(header, Column("text", required=not cells.has_nulls()), unique=len(values) == len(cells) > 1)
    markers = [marker for marker in NULL_MARKERS if marker in values]
    values = values.filter(~values.is_in(markers))
    if values.is_empty():
        return Guess(header, Column("text", required=False), ["no value shows its type"])
    digits = values.str.contains(r"\A[0-9]+\z").all()
    if _IDENTIFIER.search(name) or (digits and values.str.contains(r"\A0[0-9]").any()):
        return text  # 007 and 7 are different identifiers.
    for column in _candidates(name, values, digits):
        options = times.ORDERS if column.type in TEMPORAL else numerals.MARKS
        fits = {reading: _failures(column, values, reading) for reading in options}
        readings = [reading for reading, failures in fits.items() if not failures]
        if readings:
            column = replace(column, required=not cells.has_nulls() and not markers, null=markers)
            return _settled(Guess(header, column, unique=text.unique), values, readings, comma)
        if not text.doubts and (failures := min(fits.values())) * 5 <= len(values):
            text.doubts.append(f"would be a {column.type} but for {failures} of its {len(values)} different values")
    return text


def _candidates(name: str, values: pl.Series, digits: bool) -> Iterator[Column]:
    if digits and re.search("date|day", name):
        yield Column("date")
    yield Column("float" if values.str.contains(r"[0-9.][eE][+-]?[0-9]").any() else "decimal")
    yield Column("timestamp" if values.str.contains(":", literal=True).any() else "date")
    if (values.str.len_chars() > 1).all():
        yield Column("boolean")


def _read(column: Column, values: pl.Series, reading: str) -> pl.DataFrame:
    return ValueReader(column, "UTC", reading, tuple).careful(values)


def _failures(column: Column, values: pl.Series, reading: str) -> int:
    if len(values) > 200 and _failures(column, values.gather_every(len(values) // 100), reading) > 60:
        return len(values)
    if column.type == "decimal":  # Only the spelling matters here: the scale is chosen afterwards.
        return int(numerals.canonical(values, reading).null_count())
    return _read(column, values, reading)["value"].null_count()


def _settled(guess: Guess, values: pl.Series, readings: list[str], comma: bool) -> Guess:
    column = guess.column
    if column.type in NUMERIC:
        if comma and "." in readings:
            readings = ["."]
        numbers = [numerals.canonical(values, mark) for mark in readings]
        if len(readings) == 1 or not numbers[0].equals(numbers[1]):
            guess.needs = ("decimal", readings[0] if len(readings) == 1 else None)
        if column.type == "decimal":
            guess.column = _exact(column, numbers[0], values, guess.doubts)
    elif column.type in TEMPORAL:
        moments = [_read(column, values, order)["value"] for order in readings]
        if len(readings) == 1 or not moments[0].equals(moments[1]):
            guess.needs = ("date_order", readings[0] if len(readings) == 1 else None)
        if column.type == "timestamp" and not values.str.contains(r"(?i)(Z|UTC|GMT|:.*[+-][0-9:]+)\z").all():
            guess.doubts.append("has times with no offset, which are read in `timezone`")
    return guess


def _exact(column: Column, numbers: pl.Series, values: pl.Series, doubts: list[str]) -> Column:
    """The narrowest of integer, decimal, float and text that loses nothing of these canonical numbers."""
    if values.str.extract(numerals.CURRENCY, 0).drop_nulls().n_unique() > 1:
        doubts.append("holds amounts in more than one currency")
        return replace(column, type="text", scale=None)
    places = numbers.str.extract(r"\.([0-9]*)").str.len_bytes().fill_null(0)
    scale = places.sort()[-1]
    options = [replace(column, scale=scale)] if scale <= 12 else [replace(column, type="float", scale=None)]
    if not scale:
        options.insert(0, replace(column, type="integer", scale=None))
    elif scale == 1:
        options.insert(0, replace(column, scale=2))  # Spreadsheets drop the last zero of 12.50.
    fitting = (option for option in options if not numerals.finish(numbers, option)["value"].has_nulls())
    return next(fitting, replace(column, type="text", scale=None))
