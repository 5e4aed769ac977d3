"""One column's cells to typed values.

Every cell is first tried by a quick expression that takes only plain spellings. The cells that it leaves are read
carefully, so the cost of leniency is in proportion to the number of cells that need it.
"""

from collections.abc import Callable, Iterable

import polars as pl

from lab.feeds.terms import NUMERIC, TEMPORAL, Column
from lab.feeds.values import numerals, times

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


class ValueReader:
    """Reads one column of one file, and remembers which `reading` of its `setting` the cells have called for.

    `whole_column` gives all of the column's cells again. It is used when a cell could be read in two ways
    before any other has settled the matter.
    """

    def __init__(
        self, column: Column, timezone: str, declared: str | None, whole_column: Callable[[], Iterable[pl.Series]]
    ) -> None:
        self.column, self.timezone, self.reading = column, timezone, declared
        self.setting, self.options = (
            ("date_order", times.ORDERS) if column.type in TEMPORAL else ("decimal", numerals.MARKS)
        )
        self._voting = declared is None
        self._whole_column: Callable[[], Iterable[pl.Series]] | None = whole_column

    def quick(self, cells: pl.Series) -> pl.Expr:
        """An expression over the column named as `cells` is: null wherever it is not certain."""
        cell = pl.col(cells.name)
        if self.column.type in NUMERIC:
            if self.reading is None and self.column.type != "integer":
                self._vote(cells.head(100))
            return numerals.quick(cell, self.column, self.reading)
        if self.column.type in TEMPORAL:
            return times.quick(cells, self.column.type, self.timezone)
        if self.column.type == "boolean":
            return cell.str.to_lowercase().replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)
        return cell

    def careful(self, cells: pl.Series) -> pl.DataFrame:
        """For cells that are not missing: the `value` of each, or else the `rule` that it breaks and a `message`."""
        if self.column.type == "date" and len(distinct := cells.unique()) < len(cells):  # Dates repeat.
            return self.careful(distinct)[cells.replace_strict(distinct, pl.int_range(len(distinct), eager=True))]
        if self.column.type == "boolean":
            values = cells.to_frame().select(value=self.quick(cells))
            return _blame(values.with_columns(rule=None, message=None), True, "type", "is not true or false")
        parts = times.split(cells) if self.column.type in TEMPORAL else None
        texts = cells if parts is None else parts["day"]
        choices = " or ".join(f'"{option}"' for option in self.options)
        advice = f"set {self.setting} = {choices} under [file]"
        if self.reading is None and self._vote(texts) and self._whole_column:
            self._look_ahead(self._whole_column())
        read = self._under(texts, self.reading or self.options[0])
        if self.reading is None:
            read = read.set(read != self._under(texts, self.options[1]), None) if read.count() else read
        if parts is None:
            found = numerals.finish(read, self.column)
        else:
            found = times.finish(parts, read, self.column.type, self.timezone)
        if read.has_nulls():
            other = self.options[self.reading != self.options[1]]
            fits_other = self._under(texts.set(read.is_not_null(), None), other).is_not_null()
            noun = "number" if parts is None else self.column.type
            if self.reading is None:
                found = _blame(found, fits_other, self.setting, f"can be read in two ways; {advice}")
            elif self._voting:
                found = _blame(found, fits_other, self.setting, f"is not written like the rest of its column; {advice}")
            else:
                found = _blame(found, fits_other, "type", f'is not a {noun} under {self.setting} = "{self.reading}"')
            found = _blame(found, True, "type", f"is not a {noun}")
        return found

    def aside(self) -> "ValueReader":
        """A reader that starts from this one's reading, and whose votes do not count."""
        return ValueReader(self.column, self.timezone, self.reading, tuple)

    def _under(self, texts: pl.Series, reading: str) -> pl.Series:
        if self.column.type in TEMPORAL:
            return times.days(texts, reading)
        return numerals.canonical(texts, reading)

    def _vote(self, texts: pl.Series) -> bool:
        """Take the reading that more of these cells call for. True if none calls for one, and one is needed."""
        first, second = (self._under(texts, option) for option in self.options)
        votes = (first.is_not_null() & second.is_null()).sum(), (second.is_not_null() & first.is_null()).sum()
        if any(votes):
            self.reading = self.options[votes[1] > votes[0]]
        return self.reading is None and (first != second).any()

    def _look_ahead(self, blocks: Iterable[pl.Series]) -> None:
        self._whole_column = None
        for cells in blocks:
            distinct = cells.drop_nulls().unique()
            self._vote(times.split(distinct)["day"] if self.column.type in TEMPORAL else distinct)
            if self.reading:
                return


def _blame(found: pl.DataFrame, where: pl.Series | bool, rule: str, message: str) -> pl.DataFrame:
    """Give this reason to the cells that have neither a value nor a reason yet."""
    unexplained = pl.col("value").is_null() & pl.col("rule").is_null() & where
    return found.with_columns(
        rule=pl.when(unexplained).then(pl.lit(rule)).otherwise("rule"),
        message=pl.when(unexplained).then(pl.lit(message)).otherwise("message"),
    )
