"""Rows of a sample that are no records, and the patterns for `skip_rows` that name them."""

import re
from collections.abc import Iterator, Mapping

import polars as pl

from lab.feeds.arithmetic import TotalRows
from lab.feeds.draft.columns import Guess
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.layout import to_skip
from lab.feeds.formats.quoting import ESCAPED
from lab.feeds.plausibility import says
from lab.feeds.terms import NUMERIC, TEMPORAL, Column
from lab.feeds.words import BEGINS_AS_BALANCE, IS_BALANCE, SAYS_SUM, SAYS_TOTAL

_MOST_PATTERNS = 50


class OddRows:
    """Tells records from other rows. A row with a number is `skipped` only if it says what it is, or adds up others.

    A `doubtful` one may head another table, whose rows would pass for records. It stays invalid until someone decides.
    `closed` gives, for each column, the samples whose last row states its sum. `proved` are those that it totals alone.
    """

    def __init__(self, rows: pl.DataFrame, guesses: Mapping[str, Guess]) -> None:
        dates, numbers = ([n for n in guesses if guesses[n].column.type in kinds] for kinds in (TEMPORAL, NUMERIC))
        others = [name for name in guesses if name not in numbers]

        def cells(pattern: str, names: list[str]) -> pl.Expr:
            return pl.sum_horizontal(0, *(pl.col(name).str.contains(pattern).fill_null(False) for name in names))

        rows = rows.with_columns(_dated=pl.any_horizontal(False, *(guesses[n].values.is_not_null() for n in dates)))
        is_undated, filled = ~pl.col("_dated") & bool(dates), cells(".", list(guesses))
        has_words_alone = (cells("[0-9]", dates + numbers) == 0) & (filled > 0)
        is_lone = (filled == 1) & pl.col("_misshapen").eq_missing("short") & (cells("[0-9]", numbers) == 0)
        has_records_below = pl.col("_dated").cum_sum(reverse=True).over("_sample") > 0
        is_in_footer = ((pl.col("_line").diff() > 1) & ~has_records_below).cum_sum().over("_sample") > 0
        # Where every row begins with a name, words alone are a record whose values are missing.
        begins_with_names = next(iter(guesses.values())).column == Column("text")
        is_named = pl.col("_misshapen").is_null() & ~is_in_footer.fill_null(False) & begins_with_names
        is_text = (has_words_alone & ~is_named & bool(dates and numbers)) | (is_lone & ~pl.col("_dated"))
        is_heading = has_words_alone & (cells(r"\p{L}{3}", dates) > 0) & (cells(r"\p{L}{3}", numbers) > 0)
        if dates and numbers:  # A mark for no value repeats, and headers do not.
            is_heading &= pl.concat_list(dates + numbers).list.drop_nulls().list.n_unique() > 1
        is_in_summary = is_undated & ((is_heading & ~has_records_below).cum_sum().over("_sample") > 0)
        has_label_for_date = is_undated & (cells(f"{SAYS_TOTAL}|{BEGINS_AS_BALANCE}", dates) > 0)
        states_balance = says(IS_BALANCE) & (says(IS_BALANCE).mean() < 0.5) & bool(dates)
        found = rows.select(
            "_sample",
            "_line",
            doubtful=is_heading & has_records_below & (pl.col("_dated").cum_sum().over("_sample") > 0),
            skipped=is_text | is_in_summary | has_label_for_date | states_balance,
            is_balance=states_balance,
            labelled=says(SAYS_TOTAL) | ((cells(".", others) == 0) & bool(others)),
            undated=is_undated,
            may_be_sum=says(SAYS_SUM) | (cells(r"\p{L}", others) == 0),
            numbers=cells("[0-9]", numbers),
        ).with_row_index("_row")
        self.doubtful, self.skipped = found["doubtful"], found["skipped"] & ~found["doubtful"]
        self.closed: dict[str, set[int]] = {}
        self.proved: set[str] = set()
        for name in numbers:
            amounts = found.with_columns(amount=_units(guesses[name].values)).filter(~pl.col("is_balance"))
            for (sample,), own in amounts.drop_nulls("amount").group_by("_sample"):
                self._find_totals(name, sample, own)

    def _find_totals(self, name: str, sample: int, rows: pl.DataFrame) -> None:
        totals, marks = TotalRows(), rows.select("labelled", "undated")
        totals.see(rows.select("_line", "amount"), lambda lines: marks.filter(rows["_line"].is_in(lines)).rows())
        # A payment that clears a card's charges also equals their sum. With a date, it is for the user to tell.
        cleared = -rows["amount"].clip(upper_bound=0).sum()
        is_total = rows["_line"].is_in(
            [row.line for row in totals.found() if row.is_incomplete or row.amount != cleared]
        )
        parts, last = rows.filter(~is_total & ~rows["skipped"]), rows.row(-1, named=True)
        if not is_total.any() or parts.height < 2:
            return
        self.skipped.scatter(rows["_row"].filter(is_total), True)
        if is_total[-1] and last["amount"] == parts["amount"].sum():
            self.closed.setdefault(name, set()).add(sample)
            # An opening balance and the payments add up to a closing balance, which is no total.
            if last["numbers"] == 1 and last["may_be_sum"] and not (parts["labelled"][0] or parts["undated"][0]):
                self.proved.add(name)


def _units(values: pl.Series) -> pl.Series:
    """Numbers in their last decimal place, of at most six."""
    places = next((n for n in range(6) if (values.round(n) == values).all()), 6)
    return (values * float(10**places)).round().cast(pl.Int64, strict=False).cast(pl.Int128)


def patterns(sample: Sample, lines: set[int], records: set[int]) -> dict[str, list[int]]:
    """Patterns that name these lines and none of the `records`, each with the lines that it is for.

    A pattern describes the whole row, with its numbers left open, so that it fits next month's row and no payment.
    """
    separator = sample.separator
    texts = sample.rows.select("_line", text=pl.concat_str(pl.exclude("_line").fill_null(""), separator=separator))
    others, left = (texts.filter(pl.col("_line").is_in(each)) for each in (records, lines))
    gaps = sample.rows.filter(pl.col("_line").is_in(records)).drop("_line").null_count().row(0)
    found: dict[str, list[int]] = {}
    for line, *cells in sample.rows.filter(pl.col("_line").is_in(lines)).iter_rows():
        if line not in left["_line"] or len(found) >= _MOST_PATTERNS:
            continue
        lacks_what_records_have = any(not cell and not empty for cell, empty in zip(cells, gaps, strict=True))
        for pattern in _options(cells, ESCAPED[separator], loosely=lacks_what_records_have):
            named = to_skip([pattern], pl.col("text"), pl.col("text"), separator)
            if line in left.filter(named)["_line"] and others.filter(named).is_empty():
                found[pattern], left = left.filter(named)["_line"].to_list(), left.filter(~named)
                break
    return found


def _options(cells: list[str | None], gap: str, *, loosely: bool) -> Iterator[str]:
    """The loosest pattern first. Its empty cells must show the row to be no record."""
    texts = [cell or "" for cell in cells[: max((n for n, cell in enumerate(cells, 1) if cell), default=0)]]
    exact = list(map(_escaped, texts))
    if (
        loosely and sum(map(bool, texts)) == 1 and not re.match(r"\W*[0-9]", texts[-1])
    ):  # a heading, or text that carries on the row above
        yield f"^{gap.join(exact[:-1])}{gap}[^{gap}0-9-][^{gap}]*$" if len(texts) > 1 else f"^[^{gap}0-9]+$"
    elif loosely:  # a subtotal, whatever it is of
        words = (re.search(SAYS_TOTAL, text) for text in texts)
        parts = (f"[^{gap}]*{_escaped(w[0].strip())}[^{gap}]*" if w else e for w, e in zip(words, exact, strict=True))
        yield f"^{gap.join(parts)}$"
    yield f"^{gap.join(exact)}$"


def _escaped(text: str) -> str:
    pieces = re.split(r"-?[0-9](?:[0-9.,]*[0-9])?", text)
    plain = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", piece) for piece in pieces)
    return r"-?\d[\d.,]*".join(plain).replace("\n", r"\n").replace("\r", r"\r")
