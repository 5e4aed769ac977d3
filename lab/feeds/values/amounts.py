"""Amounts that take two cells or a mark, and what a whole file shows about how its amounts are written."""

from collections.abc import Iterator, Mapping

import polars as pl

from lab.feeds.terms import Column, Sign, Terms, second
from lab.feeds.values.numerals import MAYBE_GROUPED
from lab.store.findings import Check


def without_marks(name: str, sign: Sign) -> list[pl.Expr]:
    """A cell such as `12.40 DR` as the number, and its mark as the column's second cell. Other text stays in place."""
    marks = sorted((mark.strip() for mark in sign.negative + sign.positive if mark.strip()), key=len, reverse=True)
    known = "|".join(map(pl.escape_regex, marks)) or r"[^\s\S]"
    pattern = rf"(?i)\A(?:(?<before>{known})\.?\s*(?<rest>\P{{L}}.*)|(?<start>.*?\P{{L}})\s*(?<after>{known})\.?)\z"
    found = pl.col(name).str.extract_groups(pattern).struct
    number = pl.coalesce(found["rest"], found["start"], name).str.strip_chars()
    return [number.alias(name), pl.coalesce(found["before"], found["after"]).alias(second(name))]


def signed(numbers: pl.Series, marks: pl.Series, sign: Sign) -> pl.DataFrame:
    """The `value` of each number under its mark, or a `message` where the two do not give one."""
    number, mark = pl.col("number"), pl.col("mark").fill_null("").str.to_lowercase()
    negative, positive = (
        mark.is_in([each.strip().lower() for each in side]) for side in (sign.negative, sign.positive)
    )
    choices = ", ".join(f'"{each}"' for each in sign.negative + sign.positive)
    unmarked_zero = (number == 0) & (mark == "")
    message = (
        pl.when(number.is_not_null() & ~negative & ~positive & ~unmarked_zero)
        .then(pl.lit(f"has none of the sign marks {choices}"))
        .when(negative & (number < 0))
        .then(
            pl.lit("has a minus and a negative mark, which may or may not cancel; if it is signed already, drop `sign`")
        )
    )
    value = pl.when(message.is_null()).then(pl.when(negative).then(-number).otherwise(number))
    return pl.DataFrame({"number": numbers, "mark": marks}).select(value=value, message=message)


def netted(own: pl.Series, other: pl.Series, column: Column) -> pl.DataFrame:
    """The `value` of each pair of sides, of which one may be missing, or a `message` where it does not fit."""
    wide = pl.Int128() if column.type == "integer" else own.dtype
    first, then = (side.cast(wide).fill_null(0) for side in (own, other))
    net = (first - then if column.minus else first + then).cast(own.dtype, strict=False)
    return pl.select(
        value=pl.when(own.is_not_null() | other.is_not_null()).then(net),
        message=pl.when(net.is_null()).then(pl.lit("does not fit in 64 bits")),
    )


class Points:
    """A comma-separated file has decimal points, unless each of them could just as well group thousands."""

    def __init__(self, contract: Terms, separator: str | None) -> None:
        self._columns = contract.columns
        self._open = separator == "," and contract.file.decimal is None
        self._doubtful: str | None = None

    def see(self, cells: pl.DataFrame, sides: Mapping[str, list[str]]) -> None:
        """An integer with a point takes the careful path, which shows it to `see_column`."""
        names = [name for name, column in self._columns.items() if column.type in ("decimal", "float")]
        for some in (cells.head(100), cells):
            for name in names:
                for side in sides[name]:
                    self.see_column(name, some[side])

    def see_column(self, name: str, cells: pl.Series) -> None:
        if not self._open:
            return
        pointed = cells.filter(cells.str.contains(".", literal=True))
        pointed = pointed.filter(pointed.str.contains(r"\.[0-9]"))
        if not pointed.str.contains(MAYBE_GROUPED).all():
            self._open = False
        elif len(pointed) and self._columns[name].type != "float" and (self._columns[name].scale or 0) < 3:
            self._doubtful = self._doubtful or name

    def checks(self) -> Iterator[Check]:
        if self._open and self._doubtful:
            message = (
                f"every point in {self._doubtful} is followed by three digits, so it may group thousands; "
                'set decimal = "," under [file] if it does, and decimal = "." if it does not'
            )
            yield Check("decimal", "reject", message)
