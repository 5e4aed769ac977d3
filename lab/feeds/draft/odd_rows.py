"""Rows of a sample that are no records, and the patterns for `skip_rows` that name them."""

import re
from collections.abc import Mapping

import polars as pl

from lab.feeds.draft import vocabulary as says
from lab.feeds.draft.columns import NULL_MARKERS, Guess
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.layout import to_skip
from lab.feeds.words import SAYS_TOTAL


def no_records(rows: pl.DataFrame, guesses: Mapping[str, Guess], dates: list[str], money: list[str]) -> pl.Series:
    """Which rows are safe to pass over. A row with a date and digits for an amount never is, unless it says so.

    `dates` are the columns of dates, and `money` those of amounts.
    """
    texts = [name for name, guess in guesses.items() if guess.column.type == "text"]
    cells = pl.col(list(guesses))

    def anywhere(names: list[str], pattern: str) -> pl.Expr:
        return pl.any_horizontal(False, *(pl.col(name).str.contains(pattern).fill_null(False) for name in names))

    def has_value(names: list[str]) -> pl.Expr:
        return pl.any_horizontal(False, *(pl.lit(guesses[name].values.is_not_null()) for name in names))

    labelled, states_balance = anywhere(list(guesses), SAYS_TOTAL), anywhere(list(guesses), says.BALANCE_ROW)
    is_lone = (pl.sum_horizontal(cells.is_not_null()) == 1) & (len(guesses) > 1)
    misshapen = pl.col("_misshapen").is_not_null()
    if not (dates or money):
        return rows.select(is_lone & misshapen).to_series()
    words_for_amount = pl.any_horizontal(False, *(~pl.col(name).is_in(NULL_MARKERS) for name in money)).fill_null(False)
    no_amount = ~anywhere(money, "[0-9]") | (~has_value(money) & ~has_value(dates) & anywhere(money, r"\p{L}{4}"))
    no_text = pl.all_horizontal(bool(texts), *(pl.col(name).is_null() for name in texts))
    if dates:
        undated = ~has_value(dates)
        at_an_end = pl.col("_line").is_in(pl.col("_line").min().append(pl.col("_line").max()).implode()).over("_sample")
        pending = anywhere(dates, says.PENDING) & undated
        bare = no_text & ~anywhere(dates, r"\A[^\p{L}]*[0-9]")
        with_amount = pending | (undated & (labelled | bare))
        without = undated | labelled | words_for_amount | (at_an_end & (len(money) > 1))
    else:
        gaps = [pl.col(name).is_null() for name in guesses if 4 * rows[name].null_count() <= rows.height]
        with_amount = labelled & pl.any_horizontal(False, *gaps)
        without = words_for_amount | (is_lone & misshapen)
    if not money:
        return rows.select(
            undated & (labelled | is_lone | misshapen | ~anywhere(dates, "[0-9]") & anywhere(dates, "."))
        ).to_series()
    # A dated row that is cut short is a record all the same.
    cut = misshapen & has_value(dates) & ~labelled
    return rows.select(
        pl.when(no_amount).then(without & ~cut).otherwise(with_amount) | (states_balance & bool(dates))
    ).to_series()


def patterns(sample: Sample, lines: set[int], records: set[int], dates: list[int]) -> dict[str, list[int]]:
    """Patterns that name these lines and none of the `records`, each with the lines that it is for.

    A pattern is as narrow as it can be while it still fits next month's row: it has the row's label, with any
    digits in it left open, and the empty cells that show the row to be no record. `dates` are positions.
    """
    separator = sample.separator or ","
    joined = pl.concat_str(pl.exclude("_line").fill_null(""), separator=separator)
    texts = sample.rows.select("_line", text=joined)
    others, left = (texts.filter(pl.col("_line").is_in(each)) for each in (records, lines))
    found: dict[str, list[int]] = {}
    for line, *cells in sample.rows.filter(pl.col("_line").is_in(lines)).iter_rows():
        if line not in left["_line"] or len(found) >= 50:
            continue
        for pattern in _options(cells, separator, dates):
            named = to_skip([pattern], pl.col("text"), pl.col("text"), separator)
            if line in left.filter(named)["_line"] and others.filter(named).is_empty():
                found[pattern], left = left.filter(named)["_line"].to_list(), left.filter(~named)
                break
    return found


def _options(cells: list[str | None], separator: str, dates: list[int]) -> list[str]:
    """The most general pattern first."""
    gap = {"\t": r"\t", "|": r"\|"}.get(separator, separator)
    filled = [position for position, cell in enumerate(cells) if cell]
    wordy = [
        position
        for position in filled
        if re.search(r"[^\W\d_]{2}|[^\W\d_] [^\W\d_]|[\u3000-\ud7ff]", cells[position] or "")
    ]
    says_so = [at for at in wordy if re.search(SAYS_TOTAL, cells[at] or "")]
    label = next(
        iter(says_so or [at for at in wordy if at not in dates or not re.search(r"\d", cells[at] or "")] or wordy), None
    )
    undated = bool(dates) and not any(cells[at] for at in dates)

    def pattern(end: int, said: str | None, ending: str) -> str:
        parts = (
            said if at == label and said else f"[^{gap}]*" if cell else "" for at, cell in enumerate(cells[: end + 1])
        )
        return "^" + gap.join(parts) + ending

    options = []
    if undated and len(filled) == 1 and wordy:  # a line that carries on the text above, or heads a section
        options.append(pattern(filled[0], f'(?:"[^"]*"|[^{gap}]*)', "$"))
    if label is None:
        return [*options, pattern(max(filled, default=0), None, "$")]
    text, end = cells[label] or "", max([label, *dates] if undated else [label])
    if undated and (word := re.search(SAYS_TOTAL, text)):  # a subtotal, whatever it is of
        options.append(pattern(end, f"[^{gap}]*{_escaped(word[0].strip())}[^{gap}]*", f"(?:{gap}|$)"))
    found = re.match(says.BALANCE_ROW.replace(r"\z", r"\Z"), text)
    if found and found.end() < len(text):
        options.append(pattern(label, _escaped(found[0]), ""))
    return [*options, pattern(end, _escaped(text), f"(?:{gap}|$)")]


def _escaped(text: str) -> str:
    plain = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")
    return re.sub(r"[0-9]+", r"\\d+", plain)
