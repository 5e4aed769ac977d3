"""Rows of a sample that are no records, and the patterns for `skip_rows` that name them."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_

import polars as pl

from lab.feeds.draft import vocabulary as says
from lab.feeds.draft.columns import NULL_MARKERS, Guess
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.layout import to_skip
from lab.feeds.words import SAYS_TOTAL

_CLOSE = 1e-3
_LABELS = (SAYS_TOTAL, says.BALANCE_ROW.replace(r"\z", r"\Z"))  # for Python's regular expressions


class OddRows:
    """Tells records from other rows. `dates` are the columns of dates, and `money` those of amounts.

    A row with an amount is `skipped` only if it says what it is, or adds up others. One that is odd without such
    evidence is `doubtful`: the draft neither skips it nor bends to it, so it is invalid until someone decides.
    """

    def __init__(self, rows: pl.DataFrame, guesses: Mapping[str, Guess], dates: list[str], money: list[str]) -> None:
        self._rows, self._guesses, self._dates, self._money = rows, guesses, dates, money
        self._labelled = self._says(SAYS_TOTAL)
        self._misshapen = rows["_misshapen"].is_not_null()
        self._lone = self._of_rows(pl.sum_horizontal(pl.col(list(guesses)).is_not_null()) == 1) & (len(guesses) > 1)
        # A row is lacking if it has no date or, in a file with none, leaves empty what nearly all others fill.
        usual = [name for name in guesses if rows[name].null_count() <= max(rows.height // 4, 1)]
        self._lacking = ~self._has_value(dates) if dates else self._any(rows[name].is_null() for name in usual)

        is_text = ~self._has_value(money + dates) & self._says(r"\p{L}{4}", money)
        has_amount = self._says("[0-9]", money) & ~is_text
        skipped, doubtful = self._with_amount()
        self.skipped = skipped.zip_with(has_amount, self._without_amount())
        self.doubtful = has_amount & doubtful & ~self.skipped

    def _of_rows(self, condition: pl.Expr, **more: pl.Series) -> pl.Series:
        return self._rows.select(*self._guesses, "_sample").with_columns(**more).select(condition).to_series()

    def _any(self, conditions: Iterable[pl.Series]) -> pl.Series:
        never = pl.zeros(self._rows.height, pl.Boolean, eager=True)
        return reduce(or_, (each.fill_null(False) for each in conditions), never)

    def _says(self, pattern: str, names: list[str] | None = None) -> pl.Series:
        return self._any(self._rows[name].str.contains(pattern) for name in (self._guesses if names is None else names))

    def _has_value(self, names: list[str]) -> pl.Series:
        return self._any(self._guesses[name].values.is_not_null() for name in names)

    def _without_amount(self) -> pl.Series:
        if not self._money:
            has_words = self._says(".", self._dates) & ~self._says("[0-9]", self._dates)
            is_odd = self._lacking & (self._labelled | self._lone | self._misshapen | has_words)
            return is_odd if self._dates else self._lone & self._misshapen
        has_words = self._any(~self._rows[name].is_in(NULL_MARKERS) for name in self._money)
        if not self._dates:
            return (has_words & ~self._misshapen) | (self._lone & self._misshapen)
        # With words for its amount, a dated row may be a record that failed, or one whose cells have slipped.
        is_blank = ~has_words & ~self._misshapen
        states_balance = self._says(says.BALANCE_ROW) | (is_blank & self._labelled)
        return (self._lacking & ~(self._misshapen & self._has_date_and_amount())) | states_balance

    def _has_date_and_amount(self) -> pl.Series:
        """In whichever cells."""
        return self._says(r"\A[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2,4}\z") & self._says(r"\A-?[0-9]+[.,][0-9]{2}\z")

    def _with_amount(self) -> tuple[pl.Series, pl.Series]:
        """Which of the rows that have an amount are skipped, and which are doubtful."""
        lacking, labelled = self._lacking, self._labelled
        texts = [name for name, guess in self._guesses.items() if guess.column.type == "text"]
        is_bare = ~self._any(self._rows[name].is_not_null() for name in texts) & bool(texts)
        before, after = (pl.col("_record").cum_sum(reverse=each).over("_sample") for each in (False, True))
        is_outside = self._of_rows((before == 0) | (after == 0), _record=~lacking & ~labelled)
        # A record may have a label too, as those of a supplier called Total do.
        added = self._rows_added_up(lacking | labelled).clip(lower_bound=self._rows_added_up(lacking))
        has_subtotals = self._of_rows(pl.col("_subtotal").any().over("_sample"), _subtotal=labelled & (added > 1))

        states_balance = self._says(says.BALANCE_ROW) | (self._says(says.BALANCE_ALONE) & (is_outside | lacking))
        says_total = self._says(says.TOTAL_ALONE) & (lacking | (is_outside & (added > 0)))
        is_sum = (
            (labelled & ((added > 1) | ((added == 1) & (lacking | has_subtotals))))
            | (lacking & is_outside & ((added > 2) | (is_bare & (added > 0))))
            | (lacking & is_outside & (labelled | is_bare) & ~self._rows["_whole"])
        )
        if not self._dates:
            return (lacking & (states_balance | says_total)) | is_sum, lacking & labelled
        says_in_date = lacking & (self._says(says.PENDING, self._dates) | self._says(SAYS_TOTAL, self._dates))
        # Some statements give each date once, for all the rows of that day.
        omits_dates = (lacking & ~is_outside & ~labelled & ~is_bare & (added < 2)).any()
        doubtful = lacking & (labelled | is_bare | (added > 1) | (not omits_dates))
        return states_balance | says_total | is_sum | says_in_date, doubtful

    def _rows_added_up(self, is_odd: pl.Series) -> pl.Series:
        """How many records each odd row is the sum of: those just above it, all of its file, or all of one sign."""
        counts = []
        for name in self._money if is_odd.any() else ():
            frame = self._rows.select("_sample", odd=is_odd, value=self._guesses[name].values)
            value, odd = pl.col("value"), pl.col("odd")
            frame = frame.with_columns(run=odd.cum_sum().shift(fill_value=0), own=pl.when(~odd).then(value))
            own = pl.col("own")
            groups = [(own, "run"), (own, "_sample"), *((own.filter(side), "_sample") for side in (own > 0, own < 0))]
            for members, within in groups:
                total, count = (each.over({"_sample", within}) for each in (members.sum(), members.count()))
                agrees = odd & (value != 0) & ((value - total).abs() < _CLOSE)
                counts.append(frame.select(pl.when(agrees).then(count).otherwise(0)).to_series())
        return pl.select(pl.max_horizontal(pl.zeros(self._rows.height, pl.UInt32), *map(pl.lit, counts))).to_series()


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
    says_so = [at for at in wordy if any(re.search(label, cells[at] or "") for label in _LABELS)]
    no_dates = [at for at in wordy if at not in dates or not re.search(r"\d", cells[at] or "")]
    label = next(iter(says_so or no_dates or wordy), None)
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
    return [*options, pattern(end, _escaped(text), f"(?:{gap}|$)")]


def _escaped(text: str) -> str:
    plain = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")
    return re.sub(r"[0-9]+", r"\\d+", plain)
