"""What a sample of cells suggests about their column, judged by the readers that will later read them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import replace

from lab.feeds.draft.vocabulary import AMOUNT, DATE, IDENTIFIER, sign_of
from lab.feeds.terms import NUMERIC, Column, File, Terms
from lab.feeds.values import amounts, numerals, times
from lab.feeds.values.cells import ValueReader

NULL_MARKERS = ["N/A", "n/a", "NA", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", "--", "\u2013", "\u2014", "\\N"]
_CLOCK = re.compile(r"(?i)(\d\d?)([:.])\d\d(\2\d\d([.,]\d+)?)?( ?[ap]\.?m\.?)?( ?(?:Z|UTC|GMT|[+-]\d\d:?\d\d))?\Z")


@dataclass
class Guess:
    """One column of the draft, and what a person should confirm about it.

    `fits` says which cells have a value under each reading of `setting` that suits the column best.
    """

    column: Column
    doubts: list[str] = field(default_factory=list)
    setting: str | None = None
    readings: dict[str, pl.Series] = field(default_factory=dict)

    @property
    def values(self) -> pl.Series:
        return next(iter(self.readings.values()))

    @property
    def is_ambiguous(self) -> bool:
        return any(not values.equals(self.values) for values in self.readings.values())


def guess_column(name: str, words: str, cells: pl.Series) -> Guess:
    """The type that most cells have, or a third, if `words`, the column's headers, say that it is a date."""
    distinct = cells.drop_nulls().unique().sort()
    markers = [marker for marker in NULL_MARKERS if marker in distinct]
    text = Guess(Column("text", required=not cells.has_nulls()))
    cells = cells.set(cells.is_in(markers).fill_null(False), None)
    if not cells.count():
        return Guess(Column("text", required=False), ["no value shows its type"])
    distinct = distinct.filter(~distinct.is_in(markers))
    digits = bool(distinct.str.contains(r"\A[0-9]+\z").all())
    if IDENTIFIER.search(name) and not (DATE.search(words) or AMOUNT.search(words)):
        return text
    best, most = text, cells.count() // (3 if DATE.search(words) else 2)
    for column in _candidates(words, distinct, digits):
        guess = _tried(replace(column, required=not cells.has_nulls(), null=markers), cells, distinct)
        if guess and (count := guess.values.count()) > most:
            best, most = guess, count
        if most == cells.count():
            break
    if best.column.type == "boolean" and most < cells.count():
        return text
    return _exact(best, cells, words) if best.column.type == "decimal" else best


def _candidates(words: str, distinct: pl.Series, digits: bool) -> Iterator[Column]:
    def most(pattern: str) -> bool:
        return bool(2 * distinct.str.contains(pattern).sum() > len(distinct))

    if most(r"\A(?:19|20)[0-9]{6}\z") and not AMOUNT.search(words):
        yield Column("date")
    if DATE.search(words):
        if most(r"\A[3-6][0-9]{4}(?:[.,][0-9]+)?\z"):
            yield Column("date" if digits else "timestamp", format="spreadsheet")
        for form, length in (("epoch", 10), ("epoch_ms", 13), ("epoch_us", 16), ("epoch_ns", 19)):
            if most(rf"\A[12][0-9]{{{length - 1}}}(?:\.[0-9]+)?\z"):
                yield Column("timestamp", format=form)
        if most(r"\A[0-9]{4}(?:19|20)[0-9]{2}\z"):
            yield Column("date", format="{order}")
        if most(r"\A(?:19|20)[0-9]{12}\z"):
            yield Column("timestamp", format="%Y%m%d%H%M%S")
    # 007 is not 7, and C1 is no credit.
    are_codes = most(r"\A[A-Z]+[0-9]+\z") or (most(r"\A[0-9]+\z") and distinct.str.contains(r"\A0[0-9]+\z").any())
    if not are_codes or AMOUNT.search(words):
        has_exponents = most(r"[0-9.][eE][+-]?[0-9]") or distinct.str.contains("[0-9][eE]-").any()
        yield Column("float" if has_exponents and not AMOUNT.search(words) else "decimal")
        marks = distinct.str.extract(r"\A\p{L}+|\p{L}+\.?\z", 0).str.strip_suffix(".")
        if most("[0-9]") and (sign := sign_of(marks, distinct.str.contains("[-(]"))):
            yield Column("decimal", sign=sign)
    if most("[0-9]"):
        has_times = most(r"[0-9]:[0-9]|[ T][0-9]{2}\.[0-9]{2}\.[0-9]{2}\z")
        plain = Column("timestamp") if has_times else Column("date")
        yield plain
        example = distinct.filter(distinct.str.contains("[0-9]"))
        if own_form := _form_of(example[len(example) // 2]):
            yield replace(plain, format=own_form)
    elif (distinct.str.len_chars() > 1).all():
        yield Column("boolean")


def _form_of(example: str) -> str | None:
    """A format that this date could have. Where its day and month could change places, `{order}` stands for them."""
    clock = _CLOCK.search(example) if len(re.findall(r"\d+", example)) > 3 else None
    tokens = re.findall(r"\d+|[^\W\d_]+\.?|.", (example[: clock.start()] if clock else example).replace("%", "%%"))
    numbers = [at for at, token in enumerate(tokens) if token.isdigit()]
    words = [at for at, token in enumerate(tokens) if token[0].isalpha() and len(token) > 2]
    if (
        len(example) > 60
        or re.search("[{}]", example)
        or len(numbers) not in (2, 3)
        or (len(numbers) == 2 and not words)
    ):
        return None
    year = numbers.pop(0 if len(tokens[numbers[0]]) == 4 else -1)
    tokens[year] = "%Y" if len(tokens[year]) == 4 else "%y"
    if len(numbers) == 1:
        tokens[numbers[0]], tokens[words.pop()] = "%d", "%b"
    else:
        tokens[numbers[0]], tokens[numbers[1]] = ("%m", "%d") if year < numbers[0] else ("{first}", "{second}")
    if words:
        tokens[words[0]] = "%a"
    if clock:
        _, gap, seconds, fraction, half, zone = clock.groups("")
        tokens += ["%I" if half else "%H", f"{gap}%M", seconds and f"{gap}%S", fraction and f"{fraction[0]}%f"]
        tokens += [re.sub(r"\S+", "%p", half), re.sub(r"\S+", "%z", zone)]
    return "".join(tokens)


def under(column: Column, reading: str) -> Column:
    """The column with its format's day and month in this order."""
    if not column.format:
        return column
    first, second = (f"%{letter}" for letter in reading[:2])
    return replace(column, format=column.format.format(first=first, second=second, order=f"{first}{second}%Y"))


def _read(column: Column, distinct: pl.Series, reading: str) -> pl.Series:
    if column.type in NUMERIC:  # Only the spelling matters here: the scale is chosen afterwards.
        if not column.sign:
            return numerals.canonical(distinct, reading).cast(pl.Float64, strict=False)
        numbers, marks = distinct.to_frame("cell").select(amounts.without_marks("cell", column.sign))
        return amounts.signed(_read(replace(column, sign=None), numbers, reading), marks, column.sign)["value"]
    contract = Terms(name="draft", columns={}, file=File(date_order="mdy" if reading == "mdy" else "dmy"))
    return ValueReader(under(column, reading), contract, None, tuple).careful(distinct)["value"]


def _tried(column: Column, cells: pl.Series, distinct: pl.Series) -> Guess | None:
    setting, options = ("decimal", numerals.MARKS) if column.type in NUMERIC else ("date_order", times.ORDERS)
    few = distinct.gather_every(len(distinct) // 100 + 1)
    if all(4 * _read(column, few, reading).count() < len(few) for reading in options):
        return None
    read = {reading: _read(column, distinct, reading) for reading in options}
    most = max(values.count() for values in read.values())
    places = cells.replace_strict(distinct, pl.int_range(len(distinct), eager=True), default=None)
    readings = {reading: values.gather(places) for reading, values in read.items() if values.count() == most}
    guess = Guess(column, setting=None if column.type == "boolean" else setting, readings=readings)
    has_offsets = (column.format or "").startswith("epoch") or distinct.str.contains(
        r"(?i)(Z|UTC|GMT|:.*[+-][0-9:]+)\z"
    ).all()
    if column.type == "timestamp" and not has_offsets:
        guess.doubts.append("has times with no offset, which are read in `timezone`")
    return guess


def _exact(guess: Guess, cells: pl.Series, words: str) -> Guess:
    """Whole numbers with anything else among them are more likely codes than amounts."""
    values = guess.values.drop_nulls()
    is_whole = (values == values.round()).all() and not cells.str.contains(r"[.,][0-9]{1,2}\b").any()
    if is_whole and not AMOUNT.search(words) and not guess.column.sign:
        guess.column = replace(guess.column, type="integer")
    return guess


def sized(guess: Guess, cells: pl.Series, mark: str) -> Column:
    """The narrowest of integer, decimal, float and text that loses nothing of a column's numbers."""
    column, distinct = guess.column, cells.drop_nulls().unique()
    if column.sign and not column.sign.header:
        distinct = distinct.to_frame("cell").select(amounts.without_marks("cell", column.sign)).to_series()
    numbers = numerals.canonical(distinct, mark)
    if numerals.currencies(distinct.filter(numbers.is_not_null())).drop_nulls().n_unique() > 1:
        guess.doubts.append("holds amounts in more than one currency")
        return as_text(column)
    numbers = numbers.drop_nulls()
    scale = numbers.str.extract(r"\.([0-9]*)").str.len_bytes().fill_null(0).sort().last() or 0
    assert isinstance(scale, int)
    # Spreadsheets drop the last zero of 12.50, and the next file may have cents where this one has none.
    options = [replace(column, type="decimal", scale=max(scale, 2)) if scale <= 12 else replace(column, type="float")]
    if column.type != "decimal":
        options.insert(0, column)
    fitting = (option for option in options if not numerals.finish(numbers, option)["value"].has_nulls())
    return next(fitting, as_text(column))


def as_text(column: Column) -> Column:
    return Column("text", required=column.required)
