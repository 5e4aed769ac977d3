"""What a file's own arithmetic shows: rows that add up others, and whether a running balance follows the amounts.

Both are shown a file a block at a time, as rows with a `_line` and an `amount` in units of its last decimal place.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import polars as pl

END_ROWS = 1000
Marks = tuple[bool, bool]  # whether a row has a total's label, and whether it lacks what a record has


class Candidate(NamedTuple):
    """A row that may be a total. `place` counts the amounts above it that are not zero, and `before` is their sum."""

    line: int
    amount: int
    place: int
    before: int
    is_labelled: bool
    is_incomplete: bool


class TotalRows:
    """Finds the rows that add up others in one column. An equal sum alone may be chance, as 100 + 100 = 200 is.

    Labels are dear to search for. They are sought in the first and last `END_ROWS` rows; in any row that equals the
    sum of all before it, as a first subtotal does; and in the largest, as a total is wherever sorting has put it.
    """

    def __init__(self) -> None:
        self.count = self.net = self._inflow = 0
        self._candidates: list[Candidate] = []

    def see(self, rows: pl.DataFrame, marks: Callable[[list[int]], Iterable[Marks]]) -> None:
        """`marks` is asked about some of the lines."""
        is_amount = rows["amount"] != 0
        lines, amounts = (column.filter(is_amount) for column in rows)
        extremes = [at for at in (amounts.arg_min(), amounts.arg_max()) if at is not None]
        largest = max((abs(amounts[at]) for at in extremes), default=0)
        amounts = amounts.cast(pl.Int64 if largest * len(amounts) + abs(self.net) < 2**63 else pl.Int128)
        before = amounts.cum_sum() - amounts + pl.Series([self.net], dtype=amounts.dtype)
        every = range(len(amounts))
        sums = (amounts == before).arg_true().head(END_ROWS)
        chosen = sorted({*every[: max(END_ROWS - self.count, 0)], *sums, *extremes, *every[-END_ROWS:]})
        some = pl.DataFrame([lines, amounts, before.alias("before")])[chosen]
        marked = zip(chosen, some.rows(), marks(some["_line"].to_list()), strict=True)
        for at, (line, amount, so_far), own in marked:
            self._candidates.append(Candidate(line, amount, self.count + at, so_far, *own))
        self.count += len(amounts)
        self.net += int(amounts.sum())
        self._inflow += int((amounts * (amounts > 0)).sum())
        middle = range(END_ROWS, self.count - END_ROWS)
        top = max(self._candidates, key=lambda row: abs(row.amount), default=None)
        self._candidates = [r for r in self._candidates if r.place not in middle or r.amount == r.before or r is top]

    def found(self, *, expected: bool = False) -> list[Candidate]:
        """Marked rows. Where subtotals are `expected`, one that repeats the one row above it is evidence enough."""
        marked = [row for row in self._candidates if row.is_labelled or row.is_incomplete]
        if len(marked) == len(self._candidates) > 2:  # A label that every row has, as "Population, total", marks none.
            return []
        grand = [row for row in marked if self._adds_up_the_file(row, marked)]
        found = {*grand, *_subtotals(marked, expected)}
        if 2 * len({row.amount for row in found}) < len(marked):  # Of many marked rows, a few will agree by chance.
            found = {row for row in grand if _is_long(row) or row.amount == self.net - row.amount}
        # In a column that counts 1, 2, 3, the third row is the sum of the first two.
        is_telling = any((row.is_labelled and abs(row.amount) >= 10) or _is_long(row) for row in found)
        return sorted(found) if len(found) > 1 or is_telling else []

    def unmarked(self) -> list[Candidate]:
        """A row such as "World", which equals all others together. Where amounts may cancel, it must be the last."""
        rows = self._candidates
        has_varied_parts, has_one_sign = len({row.amount for row in rows}) > 3, self._inflow in (0, self.net)
        halves = (row for row in (rows if has_one_sign else rows[-1:]) if 2 * row.amount == self.net)
        return [row for row in halves if _is_long(row) and has_varied_parts]

    def _adds_up_the_file(self, row: Candidate, marked: list[Candidate]) -> bool:
        """Whether it is the sum of all other rows, or of the unmarked ones: of all of those, or those of one sign."""
        for left_out in ([row], marked):
            net = self.net - sum(each.amount for each in left_out)
            inflow = self._inflow - sum(each.amount for each in left_out if each.amount > 0)
            has_several = self.count - len(left_out) > 1
            if row.amount in (net, inflow, net - inflow, inflow - net) and (has_several or self.count == 2):
                return True
        return False


def _subtotals(marked: list[Candidate], expected: bool) -> list[Candidate]:
    """The marked rows that equal the rows since the mark before."""
    parts = {
        row: row.place - above.place - 1
        for above, row in pairwise([Candidate(0, 0, -1, 0, False, False), *marked])
        if row.amount == row.before - above.before - above.amount
    }
    has_real_sum = any(count > 1 for count in parts.values())
    return list(parts) if has_real_sum or expected else []


def _is_long(row: Candidate) -> bool:
    """Whether an amount has too many significant digits to equal a sum by chance."""
    return len(str(abs(row.amount)).rstrip("0")) >= 4


class RunningBalance:
    """Compares each `balance` that a row states with the one before it, as if oldest first and as if newest first."""

    def __init__(self) -> None:
        self.stated = self._net = 0
        self._last: list[pl.DataFrame] = []
        self._counts = {"oldest": 0, "newest": 0}
        self._lines: dict[str, list[int]] = {"oldest": [], "newest": []}
        self._ends: dict[str, pl.DataFrame] = {}  # the oldest row in each order

    def see(self, rows: pl.DataFrame) -> None:
        amount, balance = pl.col("amount").cast(pl.Int128).fill_null(0), pl.col("balance").cast(pl.Int128)
        so_far = amount.cum_sum() + pl.lit(self._net, pl.Int128)
        # Each is the balance at the top of the file, as this row implies it. It is the same wherever all agree.
        implied = rows.select("_line", oldest=balance - so_far, newest=balance + so_far - amount).drop_nulls()
        self.stated, self._net = self.stated + implied.height, self._net + rows.select(amount.sum()).item()
        implied = pl.concat([*self._last, implied])
        for order, earlier in (("oldest", 1), ("newest", -1)):
            lines = implied.filter(pl.col(order) != pl.col(order).shift(earlier))["_line"]
            self._counts[order] += len(lines)
            self._lines[order] += lines.head(END_ROWS - len(self._lines[order])).to_list()
        self._last = [implied.tail(1)]
        if rows.height:
            self._ends = {"oldest": self._ends.get("oldest", rows.head(1)), "newest": rows.tail(1)}

    @property
    def _order(self) -> str:
        return min(self._counts, key=self._counts.__getitem__)

    def opening(self) -> int | None:
        """The oldest line, if its amount is its own balance: an account's first payment, or an opening balance."""
        line, amount, balance = self._ends[self._order].row(0) if self._ends else (None, 0, 0)
        return line if amount and amount == balance else None

    def disagreeing(self) -> list[int]:
        """The first lines whose balance is not the earlier one plus the amounts since, in the order that fits best."""
        return self._lines[self._order]
