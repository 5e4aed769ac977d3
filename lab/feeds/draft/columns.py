"""The type that a column's cells have, judged by the readers that will later read them. Its header has no say."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl
from msgspec.structs import replace

from lab.feeds.terms import NUMERIC, TEMPORAL, Column, File, Terms
from lab.feeds.values import numerals, times
from lab.feeds.values.cells import ValueReader
from lab.wording import counted

_NO_VALUE = r"(?i)\A(?:\W+|#?n/?a|null|none|nan|\\N)\z"
_MOST_MARKERS = 5
_FORMATS = (None, "%d %b %Y", "%d. %b %Y", "%d-%b-%Y", "%d de %b de %Y", "%Y.%m.%d.")  # which admit other languages


@dataclass
class Guess:
    """One column of the draft, and what a person should confirm about it.

    `styles` has its values under each decimal mark or date order that suits it best.
    """

    column: Column
    doubts: list[str] = field(default_factory=list)
    styles: dict[str, pl.Series] = field(default_factory=dict)

    @property
    def values(self) -> pl.Series:
        return next(iter(self.styles.values()))

    @property
    def is_ambiguous(self) -> bool:
        return any(not values.equals(self.values) for values in self.styles.values())

    def as_text(self, doubt: str) -> None:
        self.column, self.doubts = Column("text", required=self.column.required), [doubt]


def guess_column(cells: pl.Series, *, is_amount: bool) -> Guess:
    """The type that the most cells have, if a third do. What the user has named as an amount is always a number."""
    distinct = cells.drop_nulls().unique().sort()
    markers = distinct.filter(distinct.str.contains(_NO_VALUE)).to_list()
    best = Guess(Column("text", required=cells.count() == len(cells) > 0))
    cells, distinct = cells.set(cells.is_in(markers).fill_null(False), None), distinct.filter(~distinct.is_in(markers))
    if not cells.count() and not is_amount:
        return Guess(Column("text", required=False), ["no value shows its type"])
    most = -1 if is_amount else cells.count() // 3
    for column in [Column("decimal")] if is_amount else _candidates(distinct):
        guess = _tried(replace(column, required=not cells.has_nulls(), null=markers), cells, distinct, is_amount)
        if guess and (count := guess.values.count()) > most:
            best, most = guess, count
        if most == cells.count():
            break
    return best


def _candidates(distinct: pl.Series) -> Iterator[Column]:
    def most(pattern: str) -> bool:
        return bool(2 * distinct.str.contains(pattern).sum() > len(distinct))

    if most(r"\A(?:19|20)[0-9]{6}\z"):
        yield Column("date")
    # 007 is not 7, and R20 is not twenty rand.
    has_padding = most(r"\A\+?[0-9]+\z") and distinct.str.contains(r"\A(?:0[0-9]+|\+[0-9]{8,})\z").any()
    if not (has_padding or most(r"\A[A-Z]+[0-9]+\z")):
        has_exponents = most(r"[0-9.][eE][+-]?[0-9]") or distinct.str.contains("[0-9][eE]-").any()
        yield Column("float" if has_exponents else "decimal")
    if most("[0-9]"):
        yield from (Column("timestamp" if most("[0-9]:[0-9]") else "date", format=form) for form in _FORMATS)
    elif (distinct.str.len_chars() > 1).all():
        yield Column("boolean")


def _read(column: Column, distinct: pl.Series, style: str) -> pl.Series:
    if column.type in NUMERIC:  # Only the spelling matters here: the scale is chosen afterwards.
        return numerals.canonical(distinct, style).cast(pl.Float64, strict=False)
    contract = Terms(name="draft", columns={}, file=File(date_order="mdy" if style == "mdy" else "dmy"))
    return ValueReader(column, contract, None, tuple).careful(distinct)["value"]


def _tried(column: Column, cells: pl.Series, distinct: pl.Series, is_amount: bool) -> Guess | None:
    options = numerals.MARKS if column.type in NUMERIC else times.ORDERS
    few = distinct.gather_every(len(distinct) // 100 + 1)
    if not is_amount and all(4 * _read(column, few, style).count() < len(few) for style in options):
        return None
    read = {style: _read(column, distinct, style) for style in options}
    most = max(values.count() for values in read.values())
    places = cells.replace_strict(
        distinct, pl.int_range(len(distinct), eager=True), default=None, return_dtype=pl.Int64
    )
    return Guess(column, styles={style: each.gather(places) for style, each in read.items() if each.count() == most})


def finish(guess: Guess, cells: pl.Series, *, is_amount: bool, is_totalled: bool) -> None:
    """Once its style is settled: gives a number its scale, and decides about the cells that do not fit.

    In a file that `is_totalled`, a word in the place of a date may label a subtotal, so its row stays invalid.
    """
    column, fitting = guess.column, cells.filter(guess.values.is_not_null()).unique()
    misfits = cells.filter(guess.values.is_null() & ~cells.is_in(column.null))
    if column.type in NUMERIC:
        guess.column = _sized(column, fitting, next(iter(guess.styles)))
    words = misfits.filter(~misfits.str.contains("[0-9]")).unique().sort().to_list()
    # Among whole numbers, a few letters or several words are more likely codes than missing values.
    has_one_marker = guess.column.type == "integer" and len(words) == misfits.n_unique() == 1 and len(words[0]) > 3
    may_be_codes = guess.column.type in ("integer", "boolean", "text") and not (is_amount or has_one_marker)
    may_be_labels = column.type in TEMPORAL and is_totalled
    if not (may_be_codes or may_be_labels) and 0 < len(words) <= _MOST_MARKERS:
        guess.column = replace(guess.column, null=[*column.null, *words], required=False)
        guess.doubts.append("its words were taken for missing values")
        misfits = misfits.filter(~misfits.is_in(words))
    if len(misfits) > (0 if may_be_codes else max(2, cells.count() // 20)) and not is_amount:
        guess.as_text(f"{guess.column.type} but for {counted(len(misfits), 'cell')}; if they mean nothing, set `null`")
    elif column.type in NUMERIC and not is_amount and numerals.currencies(fitting).drop_nulls().n_unique() > 1:
        guess.as_text("holds amounts in more than one currency")


def _sized(column: Column, distinct: pl.Series, mark: str) -> Column:
    """The narrowest of integer, decimal, float and text that loses nothing of a column's numbers."""
    numbers = numerals.canonical(distinct, mark).drop_nulls()
    scale = max(numbers.str.extract(r"\.([0-9]*)").str.len_bytes().fill_null(0).unique(), default=0)
    # Spreadsheets drop the last zero of 12.50, and the next file may have cents where this one has none.
    options = [replace(column, type="decimal", scale=max(scale, 2)) if scale <= 12 else replace(column, type="float")]
    if column.type == "float":
        options = [column]
    elif len(numbers) and not scale and not numerals.currencies(distinct).count():
        options.insert(0, replace(column, type="integer"))
    fitting = (option for option in options if not numerals.finish(numbers, option)["value"].has_nulls())
    return next(fitting, Column("text", required=column.required))
