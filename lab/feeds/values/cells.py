"""One column's cells to typed values.

Every cell is first tried by a quick expression that takes only plain spellings. The cells that it leaves are read
carefully, so the cost of leniency is in proportion to the number of cells that need it.
"""

from collections.abc import Callable, Iterable
from copy import copy

import polars as pl

from lab.feeds.terms import NUMERIC, TEMPORAL, Column, Terms
from lab.feeds.values import forms, numerals, times, typed

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


_HINTS = {
    "time": {
        r"\A[1-7][0-9]{4}(?:[.,][0-9]+)?\z": ' but a spreadsheet\'s serial date; set format = "spreadsheet"',
        r"\A1[0-9]{9}(?:\.[0-9]+)?\z": '; if it counts seconds from 1970, set format = "epoch"',
        r"\A1[0-9]{12}\z": '; if it counts milliseconds from 1970, set format = "epoch_ms"',
        r"\A\D*[0-9]+\W*\p{L}+\W*[0-9]+": '; for a month in another language, set a format such as "%d %b %Y"',
    },
    "number": {r"(?i)[0-9] ?(?:[DC]R?|DB)\z": "; if its letters give the sign, declare them as `sign`"},
}
_NO_DIGIT = {r"\A\D*\z": "; if it stands for no value, list it under `null` and set required = false"}


class ValueReader:
    """Reads one column of one file, and remembers its `style`: the decimal mark or date order that `setting` names.

    `whole_column` gives all of the column's cells again. It is used when a cell could be read in two ways
    before any other has settled the matter.
    """

    zone_rules = times.Zone

    def __init__(
        self, column: Column, contract: Terms, separator: str | None, whole_column: Callable[[], Iterable[pl.Series]]
    ) -> None:
        self.column, self._file = column, contract.file
        self._zone = self.zone_rules(contract.timezone, contract.file.repeated_hour)
        self._has_typed_cells = separator is None
        self.style: str | None
        if column.type in TEMPORAL:
            self.setting, self.options, self.style = "date_order", times.ORDERS, contract.file.date_order
        else:
            self.setting, self.options = "decimal", numerals.MARKS
            self.style = contract.file.decimal or ("." if separator == "," else None)
        self._voting = self.style is None
        self._whole_column: Callable[[], Iterable[pl.Series]] | None = whole_column

    @property
    def inferred(self) -> str | None:
        return self.style if self._voting else None

    def quick(self, cells: pl.Series) -> pl.Expr:
        """An expression over the column named as `cells` is: null wherever it is not certain."""
        cell = pl.col(cells.name)
        if cells.dtype != pl.String:
            return typed.quick(cells, self.column, self._zone)
        if self.column.type in NUMERIC:
            if self.style is None and self.column.type != "integer":
                self._vote(cells.head(100))
            gap = numerals.GAPS.get(self.style or "")
            grouped = bool(gap and cells.head(1000).str.contains(gap, literal=True).any())
            return numerals.quick(cell, self.column, self.style, grouped=grouped)
        if self.column.type == "date" and (self.column.format or not times.starts_iso(cells)):
            distinct = cells.drop_nulls().unique()  # Dates repeat, so each spelling is read once.
            values = self.careful(distinct)["value"]
            return cell.replace_strict(distinct, values, default=None, return_dtype=pl.Date)
        if self.column.format and self.column.type == "timestamp":
            iso = self._as_iso(cells)
            return pl.lit(
                iso.to_frame().with_columns(times.quick(iso, "timestamp", self._zone).alias(iso.name))[iso.name]
            )
        if self.column.type == "timestamp" and not times.starts_iso(cells):
            return times.quick_local(cells, [self.style] if self.style else times.ORDERS, self._zone)
        if self.column.type in TEMPORAL:
            return times.quick(cells, self.column.type, self._zone)
        if self.column.type == "boolean":
            return cell.str.to_lowercase().replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)
        return cell

    def careful(self, cells: pl.Series) -> pl.DataFrame:
        """For cells that are not missing: the `value` of each, or else the `rule` that it breaks and a `message`."""
        if self.column.type == "boolean":
            values = cells.to_frame().select(value=self.quick(cells))
            return _blame(values.with_columns(rule=None, message=None), True, "type", "is not true or false")
        if self.column.format:
            iso = times.split(self._as_iso(cells))
            found = times.finish(iso, times.days(iso["day"], times.ORDERS[0]), self.column.type, self._zone)
            return _blame(found, True, "type", f'is not a {self.column.type} under format = "{self.column.format}"')
        parts = times.split(cells) if self.column.type in TEMPORAL else None
        texts = cells if parts is None else parts["day"]
        if self.style is None and self._vote(texts) and self._whole_column:
            self._look_ahead(self._whole_column())
        read = self._under(texts, self.style or self.options[0])
        if self.style is None:
            read = read.set(read != self._under(texts, self.options[1]), None) if read.count() else read
        if parts is None:
            found = numerals.finish(read, self.column)
        else:
            found = times.finish(parts, read, self.column.type, self._zone)
        return self._explained(found, texts.set(read.is_not_null(), None)) if read.has_nulls() else found

    def values(self, cells: pl.Series) -> pl.Series:
        """Null for a cell that has no value, whatever the reason."""
        values = cells.to_frame().with_columns(self.quick(cells).alias(cells.name)).to_series()
        left = (values.is_null() & cells.is_not_null()).arg_true()
        return values.scatter(left, self.careful(cells[left])["value"]) if len(left) else values

    def aside(self) -> "ValueReader":
        """A reader that starts from this one's style, and whose votes do not count."""
        aside = copy(self)
        aside._whole_column = None
        return aside

    def _explained(self, found: pl.DataFrame, unread: pl.Series) -> pl.DataFrame:
        """Says why each of the `unread` cells has no value, and which setting might give it one."""
        fits_other = self._under(unread, self.options[self.style != self.options[1]]).is_not_null()
        noun = self.column.type if self.column.type in TEMPORAL else "number"
        choices = " or ".join(f'"{option}"' for option in self.options)
        advice = f"set {self.setting} = {choices} under [file]"
        if self.style is None:
            found = _blame(found, fits_other, self.setting, f"can be read in two ways; {advice}")
        elif self._voting:
            found = _blame(found, fits_other, self.setting, f"is not written like the rest of its column; {advice}")
        else:
            found = _blame(found, fits_other, "type", f'is not a {noun} under {self.setting} = "{self.style}"')
        for pattern, message in (_HINTS["number" if noun == "number" else "time"] | _NO_DIGIT).items():
            found = _blame(found, unread.str.contains(pattern), "type", f"is not a {noun}{message}")
        return _blame(found, True, "type", f"is not a {noun}")

    def _as_iso(self, cells: pl.Series) -> pl.Series:
        iso = forms.as_iso(cells, self.column.format or "", self._file.language)
        if self._has_typed_cells:  # A true date has no format, and comes as ISO 8601.
            return cells.zip_with(cells.str.contains(r"\A[0-9]{4}-[0-9]{2}-[0-9]{2}(?:T|\z)").fill_null(False), iso)
        return iso

    def _under(self, texts: pl.Series, style: str) -> pl.Series:
        if self.column.type in TEMPORAL:
            return times.days(texts, style)
        return numerals.canonical(texts, style)

    def _vote(self, texts: pl.Series) -> bool:
        """Take the style that more of these cells call for. True if none calls for one, and one is needed."""
        first, second = (self._under(texts, option) for option in self.options)
        votes = (first.is_not_null() & second.is_null()).sum(), (second.is_not_null() & first.is_null()).sum()
        if any(votes):
            self.style = self.options[votes[1] > votes[0]]
        return self.style is None and (first != second).any()

    def _look_ahead(self, blocks: Iterable[pl.Series]) -> None:
        self._whole_column = None
        for cells in blocks:
            distinct = cells.drop_nulls().unique()
            self._vote(times.split(distinct)["day"] if self.column.type in TEMPORAL else distinct)
            if self.style:
                return


def _blame(found: pl.DataFrame, where: pl.Series | bool, rule: str, message: str) -> pl.DataFrame:
    """Give this reason to the cells that have neither a value nor a reason yet."""
    unexplained = pl.col("value").is_null() & pl.col("rule").is_null() & where
    return found.with_columns(
        rule=pl.when(unexplained).then(pl.lit(rule)).otherwise("rule"),
        message=pl.when(unexplained).then(pl.lit(message)).otherwise("message"),
    )
