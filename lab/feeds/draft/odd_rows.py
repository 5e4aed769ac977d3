"""Rows of a sample that are no records, and the patterns for `skip_rows` that name them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import product
from operator import or_

import polars as pl

from lab.feeds.draft import vocabulary as says
from lab.feeds.draft.columns import NULL_MARKERS, Guess
from lab.feeds.draft.samples import Sample
from lab.feeds.formats.layout import to_skip
from lab.feeds.words import BEGINS_AS_BALANCE, SAYS_TOTAL

_CLOSE = 1e-3
_ODD, _VALUE, _OWN = pl.col("odd"), pl.col("value"), pl.col("own")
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
        self._has_amount = self._says("[0-9]", money) & ~is_text
        self._is_record = self._has_amount & ~self._lacking & ~self._labelled
        self._leads, self._trails = (self._since(self._is_record, reverse=each) == 0 for each in (False, True))

        skipped, doubtful = self._with_amount()
        # The rows below another table's header may pass for records, so that header must not go unseen.
        heads_a_table = self._says(r"\p{L}", money) & self._says(r"\p{L}", dates) & ~self._has_amount & self._lacking
        heads_a_table &= ~self._leads & ~self._trails & ~rows["_is_header"]
        self.skipped = skipped.zip_with(self._has_amount, self._without_amount() & ~heads_a_table)
        self.doubtful = ((self._has_amount & doubtful) | heads_a_table) & ~self.skipped
        self.labelled_ends = self._labelled & self._has_amount & (self._leads | self._trails) & ~self.skipped

    def in_pending_section(self) -> pl.Series:
        """Records below a heading such as "Pending", or above a first heading such as "Posted"."""
        pending, booked = (self._says(each) & self._lone for each in (says.PENDING_HEADING, says.BOOKED_HEADING))
        heading = pl.when(pl.lit(pending)).then(True).when(pl.lit(booked)).then(False)
        section = pl.col("_heading").forward_fill().fill_null(~pl.col("_heading").backward_fill()).over("_sample")
        return self._is_record & self._of_rows(section.fill_null(False), _heading=pl.select(heading).to_series())

    def _since(self, holds: pl.Series, *, reverse: bool = False) -> pl.Series:
        """For how many rows of its file this holds, up to each row."""
        return self._of_rows(pl.col("_holds").cum_sum(reverse=reverse).over("_sample"), _holds=holds)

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
        """A date where it belongs, or both in whichever cells."""
        date = r"\A[0-9]{1,4}[-/. ]\w{1,9}[-/. ][0-9]{2,4}\b"
        anywhere = self._says(date) & self._says(r"\A-?[0-9]+[.,][0-9]{2}\z")
        return anywhere | self._says(rf"{date}|\A[0-9]{{8}}\z", self._dates)

    def _with_amount(self) -> tuple[pl.Series, pl.Series]:
        """Which of the rows that have an amount are skipped, and which are doubtful."""
        lacking, labelled, is_outside = self._lacking, self._labelled, self._leads | self._trails
        texts = [name for name, guess in self._guesses.items() if guess.column.type == "text"]
        is_bare = ~self._any(self._rows[name].is_not_null() for name in texts) & bool(texts)
        # A record may have a label too, as those of a supplier called Total do.
        added = self._rows_added_up(lacking | labelled).clip(lower_bound=self._rows_added_up(lacking))
        has_subtotals = self._of_rows(pl.col("_subtotal").any().over("_sample"), _subtotal=labelled & (added > 1))

        states_balance = (
            self._says(says.BALANCE_ROW)
            | ((self._says(says.BALANCE_ALONE) | self._says(BEGINS_AS_BALANCE)) & (is_outside | lacking))
            | self._carries_balance()
        )
        says_total = self._says(says.TOTAL_ALONE) & (lacking | (is_outside & (added > 0)))
        is_sum = (
            (labelled & ((added > 1) | ((added == 1) & (lacking | has_subtotals))))
            | (lacking & is_outside & ((added > 2) | (is_bare & (added > 0))))
            | (lacking & is_outside & (labelled | is_bare) & ~self._rows["_whole"])
        )
        if not self._dates:
            return (lacking & (states_balance | says_total)) | is_sum, lacking & labelled

        undated = lacking & self._has_amount
        all_are_sums = undated.sum() > 1 and (added.filter(undated) > 0).all() and (added > 1).any()
        says_in_date = self._says(says.PENDING, self._dates) | self._says(SAYS_TOTAL, self._dates)
        in_summary = self._trails & (self._since(self._trails & lacking & self._says(r"\p{L}", self._money)) > 0)
        skipped = states_balance | says_total | is_sum | (lacking & (says_in_date | in_summary | all_are_sums))
        # Some statements give each date once, for all the rows of that day.
        plain = undated & ~skipped & ~labelled & ~is_bare
        omits_dates = (plain & ~is_outside).any() and not (plain & (added > 1)).any() and not self._has_parts()
        return skipped, lacking & ~(plain & omits_dates)

    def _runs(self, is_odd: pl.Series) -> Iterator[pl.DataFrame]:
        """For each column of amounts: its `value`, the `own` value of a record, and the `run` that an odd row ends."""
        for name in self._money if is_odd.any() else ():
            frame = self._rows.select("_sample", odd=is_odd, value=self._guesses[name].values)
            yield frame.with_columns(run=_ODD.cum_sum().shift(fill_value=0), own=pl.when(~_ODD).then(_VALUE))

    def _rows_added_up(self, is_odd: pl.Series) -> pl.Series:
        """How many records each odd row is the sum of: those just above it, all of its file, or all of one sign."""
        counts = pl.zeros(self._rows.height, pl.UInt32, eager=True)
        groups = [(_OWN, "run"), (_OWN, "_sample"), *((_OWN.filter(side), "_sample") for side in (_OWN > 0, _OWN < 0))]
        for frame, (members, within) in product(self._runs(is_odd), groups):
            total, count = (each.over({"_sample", within}) for each in (members.sum(), members.count()))
            agrees = _ODD & (_VALUE != 0) & ((_VALUE - total).abs() < _CLOSE)
            counts = counts.clip(lower_bound=frame.select(pl.when(agrees).then(count).otherwise(0)).to_series())
        return counts

    def _carries_balance(self) -> pl.Series:
        """Labelled rows that differ from the next such row by just the records between them."""
        found = []
        for frame in self._runs(self._labelled & self._has_amount):
            stated = frame.with_row_index().with_columns(between=_OWN.sum().over("_sample", "run")).filter(_ODD)
            moved, between = _VALUE.diff().over("_sample").abs(), pl.col("between").abs()
            follows = ((between > 0) & ((moved - between).abs() < _CLOSE) & (_VALUE.shift() != 0)).fill_null(False)
            found += stated.filter(follows | follows.shift(-1))["index"].to_list()
        return pl.int_range(self._rows.height, eager=True).is_in(found)

    def _has_parts(self) -> bool:
        """Whether some dated row is the sum of the undated ones below it, as a split payment is."""
        is_whole = _ODD & (_VALUE != 0) & ((_VALUE - _OWN.sum().over("run").shift(-1)).abs() < _CLOSE)
        has_several = _OWN.count().over("run").shift(-1) > 1
        return any(frame.select((is_whole & has_several).any()).item() for frame in self._runs(~self._lacking))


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
