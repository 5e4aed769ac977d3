"""Dates and times under a column's `format`, written out again as ISO 8601 for the usual rules to judge."""

import re
from functools import cache

import polars as pl

from lab.feeds.terms import COUNTED_TIMES, fold
from lab.feeds.values.numerals import plain_digits

# Without `language`, a month's name may be in any of these, if they agree on what it means.
LANGUAGES = "en de de_AT fr es it pt nl da sv nb fi pl cs sk hu ro hr tr ru uk el ca id".split()  # noqa: SIM905
_WORD = r"\p{L}[\p{L}\p{M}]*\.?"
_CODES = {
    **dict.fromkeys("mdHI", "[0-9]{1,2}"),
    **dict.fromkeys("yMS", "[0-9]{2}"),
    **dict.fromkeys("bB", _WORD),
    **dict.fromkeys("aA", r"\p{L}[\p{L}\p{M}-]*\.?"),
    "Y": "[0-9]{4}",
    "f": "[0-9]+",
    "p": r"[ap]\.? ?m\.?",
    "z": "Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?",
}
_NANOSECONDS = {"epoch": 9, "epoch_ms": 6, "epoch_us": 3, "epoch_ns": 0}  # as digits in a unit's fraction
_SPREADSHEET_EPOCH_DAYS = 25_569


@cache
def month_names(language: str | None) -> dict[str, int]:
    """Whole and short names from the Unicode CLDR, and the first three letters of each."""
    from babel import Locale

    exact: dict[str, set[int]] = {}
    short: dict[str, set[int]] = {}
    for months in (Locale.parse(each).months for each in ([language] if language else LANGUAGES)):
        for names in (months[context][width] for context in months for width in ("wide", "abbreviated")):
            for number, name in names.items():
                exact.setdefault(fold(name).rstrip("."), set()).add(number)
                short.setdefault(fold(name)[:3], set()).add(number)
    older = {"mrz": {3}}  # which Windows writes in German
    return {name: min(numbers) for name, numbers in (older | short | exact).items() if len(numbers) == 1}


def as_iso(cells: pl.Series, form: str, language: str | None) -> pl.Series:
    """Null where a cell is not in this form."""
    if form in COUNTED_TIMES:
        return _counted(cells, form)
    found = (
        cells.to_frame("cell").select(plain_digits(pl.col("cell")).str.extract_groups(_pattern(form))).unnest("cell")
    )

    def part(codes: str, absent: str | None = None) -> pl.Expr:
        return next((pl.col(code) for code in codes if code in found), pl.lit(absent, pl.String))

    year, month = part("Yy"), part("mbB")
    if "y" in found:
        year = pl.when(year >= "69").then("19" + year).otherwise("20" + year)
    if "m" not in found:
        words, names = found.select(month.unique().drop_nulls()).to_series(), month_names(language)
        numbers = pl.Series([names.get(fold(word).rstrip(".")) for word in words], dtype=pl.Int64)
        month = month.replace_strict(words, numbers, default=None, return_dtype=pl.Int64).cast(pl.String)
    text = pl.concat_str(year, month.str.zfill(2), part("d").str.zfill(2), separator="-")
    if "H" in found or "I" in found:
        clock = pl.concat_str(part("HI").str.zfill(2), part("M", "00"), part("S", "00"), separator=":")
        half = part("p", "").str.replace_all("[. ]", "")
        text = pl.concat_str(
            text, pl.lit("T"), clock, "." + part("f") if "f" in found else pl.lit(""), half, part("z", "")
        )
    return found.select(text.alias(cells.name)).to_series()


def _pattern(form: str) -> str:
    pieces = re.findall(r"%.|\s+|.", form)
    pattern = ""
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        if code := _CODES.get(piece[1:]) if piece[0] == "%" else None:
            # With nothing between two numbers, only their widths tell them apart.
            packed = any(_CODES.get(each[1:], "").startswith("[0-9]") for each in (before, after))
            pattern += f"(?<{piece[1]}>{code.replace('{1,2}', '{2}') if packed else code})"
        else:
            pattern += r"\s+" if piece.isspace() else f"\\u{{{ord(piece[-1]):x}}}"
    return rf"(?i)\A{pattern}\z"


def _counted(cells: pl.Series, form: str) -> pl.Series:
    parts = cells.str.extract_groups(r"\A(?<whole>[0-9]{1,19})(?:[.,](?<part>[0-9]+))?\z").struct.unnest()
    whole, part = pl.col("whole").cast(pl.Int128), pl.col("part").fill_null("")
    if form == "spreadsheet":  # Days from 1900, with a leap day that never was; a time is good to the second.
        seconds = (("0." + part + "0").cast(pl.Float64) * 86_400).round().cast(pl.Int128)
        days = pl.when(whole > 60).then(whole - _SPREADSHEET_EPOCH_DAYS)
        nanoseconds = (days * 86_400 + seconds) * 10**9
    else:
        digits = _NANOSECONDS[form]
        nanoseconds = (pl.col("whole") + part.str.pad_end(digits, "0").str.head(digits)).cast(pl.Int128)
    moments = nanoseconds.cast(pl.Int64, strict=False).cast(pl.Datetime("ns"))
    text = moments.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + "Z" * (form != "spreadsheet"))
    return parts.select(text.alias(cells.name)).to_series()
