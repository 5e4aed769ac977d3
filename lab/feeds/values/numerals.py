"""Numbers as people write them. Text is checked against a grammar before any cast, because polars' casts round."""

from decimal import Decimal
from functools import cache

import polars as pl

from lab.feeds.terms import DIGITS, Column

MARKS = (".", ",")
GAPS = {".": ",", ",": "."}  # what groups thousands under each decimal mark
MAYBE_GROUPED = r"\A[^0-9.]*[1-9][0-9]{0,2}(?:\.[0-9]{3})+[^0-9.]*\z"  # 1.250, which may be a thousand and more
_SYMBOL = r"(?:[A-Z]{1,3}\$|[\p{Sc}--¢])"
_WORD = r"\p{L}+\$?\.?"
_CURRENCY_WORDS = "zł kr kr. Kr Kč Ft lei kn Fr. R Rs Rs. Rp RM TL 円 元 원".split()  # noqa: SIM905
_LOOKALIKES = {
    **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
    **dict.fromkeys("\u2212\u2013\uff0d", "-"),
    **dict.fromkeys("\u00a0\u2009\u202f", " "),
    **{"\u2019": "'", "\uff0c": ",", "\uff0e": ".", "\uff0b": "+"},
}


def plain_digits(cells: pl.Expr) -> pl.Expr:
    """Full-width digits, typographic minus signs and narrow spaces as their ASCII twins."""
    return cells.str.replace_many(_LOOKALIKES)


def _grammar(mark: str) -> str:
    grouped = "|".join(rf"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+" for group in (GAPS[mark], " ", "'"))
    if mark == ".":
        grouped += r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakh and crore
    number = rf"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    money = rf"(?:{number}|{_SYMBOL} *{number}|{number} *{_SYMBOL})"
    signed = rf"(?:[+-] *{number}|\( *{number} *\)|{number} ?-)"
    forms = [rf"(?:[+-] *)?{money}", rf"\( *{money} *\)", rf"{money} ?-"]
    forms += [rf"{_SYMBOL} *{signed}", rf"{signed} *{_SYMBOL}"]
    forms.append(rf"[+-]?(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)[eE][+-]?[0-9]{{1,3}}")
    return rf"\A(?:{'|'.join(forms)})\z"


@cache
def currency_codes() -> list[str]:
    """ISO 4217, and the letters that some countries write instead."""
    from babel.core import get_global

    return [*get_global("all_currencies"), *_CURRENCY_WORDS]


def _codes(cells: pl.Series) -> pl.Series:
    words = cells.str.extract(_WORD, 0)
    return words.set(~words.is_in(currency_codes()), None) if words.count() else words


def currencies(cells: pl.Series) -> pl.Series:
    """The symbol or code in each cell, if it has one."""
    return cells.str.extract(_SYMBOL, 0).fill_null(_codes(cells))


def canonical(cells: pl.Series, mark: str) -> pl.Series:
    """Each number as `-1234.50` or `1.5e3`, or null where the cell is not a number under this decimal mark."""
    if (codes := _codes(cells)).count():
        cells = cells.zip_with(codes.is_null(), cells.str.replace(_WORD, "¤"))
    if cells.str.ends_with("+").any():
        cells = cells.str.replace(r"\A([0-9][0-9.,' ]*)\+\z", "+${1}")
    return by_grammar(cells, mark)


def by_grammar(cells: pl.Series, mark: str) -> pl.Series:
    """As `canonical`, for numbers with no currency code and no plus behind them."""
    cell = pl.col("cell")
    digits = cell.str.replace_all(rf"[^0-9{mark}]+", "")
    number = pl.when(cell.str.contains(r"[(-]")).then("-" + digits).otherwise(digits)
    number = pl.when(cell.str.contains(r"[0-9.,][eE][+-]?[0-9]")).then(cell).otherwise(number)
    fitting = pl.when(cell.str.contains(_grammar(mark))).then(number.str.replace(",", ".", literal=True))
    return cells.to_frame("cell").select(plain_digits(cell)).select(fitting).to_series()


def quick(cells: pl.Expr, column: Column, mark: str | None, *, grouped: bool = False) -> pl.Expr:
    """The numbers that are written plainly, and null for the rest. With no mark yet, only whole ones are plain.

    With `grouped`, a decimal such as 3,146.01 is plain too.
    """
    if column.type == "integer":
        return cells.cast(pl.Int64, strict=False)
    pointed = cells.str.replace(",", ".", literal=True) if mark == "," else cells
    if column.type == "float":
        fraction = rf"(?:[{mark}][0-9]+)?" if mark else ""
        plain = cells.str.contains(rf"\A-?[0-9]{{1,30}}{fraction}(?:[eE][+-]?[0-9]{{1,2}})?\z")
        return pl.when(plain).then(pointed.cast(pl.Float64, strict=False))
    scale = column.scale or 0
    fraction = rf"(?:[{mark}][0-9]{{1,{scale}}}0{{0,8}})?" if mark and scale else ""
    whole = rf"[0-9]{{1,{DIGITS - scale}}}"
    if grouped and mark:
        whole += rf"|[1-9][0-9]{{0,2}}(?:[{GAPS[mark]}][0-9]{{3}}){{1,{(DIGITS - scale) // 3 - 1}}}"
        pointed = cells.str.replace_all(GAPS[mark], "", literal=True)
        pointed = pointed.str.replace(",", ".", literal=True) if mark == "," else pointed
    plain = cells.str.contains(rf"\A-?(?:{whole}){fraction}\z")
    return pl.when(plain).then(pointed.cast(pl.Decimal(38, scale), strict=False))


def finish(numbers: pl.Series, column: Column) -> pl.DataFrame:
    """Canonical numbers as `value`, with the `rule` and `message` of each one that the column cannot hold."""
    number, value = pl.col("number"), pl.col("value")
    frame = (numbers if column.type == "float" else _without_exponents(numbers)).to_frame("number")
    scale = column.scale or 0
    if column.type == "float":
        floats = number.cast(pl.Float64, strict=False)
        frame = frame.with_columns(value=pl.when(floats.is_finite()).then(floats))
        too_fine = pl.lit(False)
    else:
        shortest = number.str.replace(r"\A(-?)0*([0-9])", "${1}${2}").str.replace(r"\A(-?)\.", "${1}0.")
        unpadded = shortest.str.strip_chars_end("0").str.strip_suffix(".")
        frame = frame.select(number=pl.when(number.str.contains(".", literal=True)).then(unpadded).otherwise(shortest))
        frame = frame.with_columns(value=quick(number, column, "."))
        too_fine = number.str.contains(rf"\.[0-9]{{{scale + 1}}}")
    is_shortened = number.str.contains("E", literal=True) & (column.type != "float")
    lost = "is in scientific notation and may have lost digits; write it out in full"
    fine = f"has more than {scale} decimal places, and is never rounded" if scale else "is not a whole number"
    large = f"has more than {DIGITS} digits" if column.type == "decimal" else "does not fit in 64 bits"
    faults = [(is_shortened, "type", lost), (too_fine, "scale", fine), (pl.lit(True), "range", large)]
    return judged(frame, number.is_not_null() & value.is_null(), value, faults)


def judged(frame: pl.DataFrame, where: pl.Expr, value: pl.Expr, faults: list[tuple[pl.Expr, str, str]]) -> pl.DataFrame:
    """Each row's `value`, or else the `rule` and `message` of its first fault. Only the rows `where` can have one."""
    rule = pl.coalesce(pl.when(where & fault).then(pl.lit(name)) for fault, name, _ in faults)
    message = pl.coalesce(pl.when(where & fault).then(pl.lit(text)) for fault, _, text in faults)
    return frame.select(value=pl.when(rule.is_null()).then(value), rule=rule, message=message)


def _without_exponents(numbers: pl.Series) -> pl.Series:
    """Writes out 1.2345E+03, but not 1.23457E+11: that is what a spreadsheet leaves of a longer number."""
    places = numbers.str.contains("[eE]").arg_true()
    if places.is_empty():
        return numbers
    exact = map(Decimal, numbers[places])
    return numbers.clone().scatter(places, [f"{n:f}" if int(n.as_tuple().exponent) <= 0 else f"{n:E}" for n in exact])
