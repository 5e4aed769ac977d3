"""Which columns make a statement's amount, and which only follow from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product

import polars as pl

from lab.feeds.draft import vocabulary as says
from lab.feeds.terms import Sign
from lab.feeds.words import MARK_PAIRS

_MOST_COLUMNS = 16  # of numbers, among which every pair is tried
_MOST_MARKS = 12  # in a column that gives the sign
_CLOSE = 1e-4


@dataclass
class Amount:
    """`name`, with either the column `other` as its `how` (minus or plus), or the marks in `other` as its `sign`."""

    name: str
    values: pl.Series
    other: str | None = None
    how: str | None = None
    sign: Sign | None = None


class Money:
    """`numbers` are the columns that could be amounts, and `texts` the rest; `words` are each one's headers."""

    def __init__(
        self, numbers: Mapping[str, pl.Series], texts: Mapping[str, pl.Series], words: Mapping[str, str]
    ) -> None:
        self._words, self._texts = words, texts
        self._all = dict(list(numbers.items())[:_MOST_COLUMNS])
        self._numbers = {name: values for name, values in numbers.items() if not says.BALANCE.search(words[name])}
        self.doubt = ""

    def amount(self) -> Amount | None:
        amount = self._evident()
        charged = [name for name in self.fees(amount) if self._numbers[name].abs().sum()]
        return self._with_fee(amount, charged[0]) if amount and charged else amount

    def fees(self, amount: Amount | None) -> list[str]:
        """The columns of fees that this amount may leave out."""
        if amount is None or says.NET.search(self._words[amount.name]):
            return []
        others = (name for name in self._numbers if name not in (amount.name, amount.other))
        return [name for name in others if says.FEE.search(self._words[name])]

    def _with_fee(self, amount: Amount, name: str) -> Amount | None:
        """Some amounts include their fee and some do not. The balance tells which, on the rows that have one."""
        fee = self._numbers[name].fill_null(0)
        options = [amount]
        if not amount.other:
            how = "plus" if fee.sum() < 0 else "minus"
            values = amount.values.fill_null(0)
            options.append(Amount(amount.name, values + fee if how == "plus" else values - fee, name, how))
        for option, moves in product(options, self._moves(amount.name, amount.other, name)):
            if _mostly(((moves.abs() - option.values.abs()).abs() < _CLOSE).filter(fee != 0)):
                return option
        self.doubt = f"{amount.name} may or may not include {name}; if not, join them by `minus` or `plus`"
        return None

    def _evident(self) -> Amount | None:
        """Named debits and credits; else what a running balance bears out; else the one that its header names."""
        pairs = list(self._pairs())
        if named := [pair for pair in pairs if self._side(pair.name) > 0 > self._side(pair.other or "")]:
            return self._one_of(named)
        singles = sorted((self._signed(name) for name in self._numbers), key=lambda single: -self._rank(single.name))
        for candidate in pairs + singles:  # Pairs first: the balance mostly follows the busier side alone, too.
            # Either of two unnamed sides could be the credits, until the balance rises with one.
            if self._follower(candidate, (1,) if candidate.how else (1, -1)):
                return candidate
        if signed := next((pair for pair in pairs if pair.how == "plus" and self._rank(singles[0].name) < 2), None):
            return signed
        best = [single for single in singles if self._rank(single.name) == self._rank(singles[0].name) >= 0]
        if not best or any(not each.values.equals(best[0].values) for each in best):
            self.doubt = "several columns could be the amount" if best else ""
            best = []
        for pair in pairs:
            if not best or pair.name == best[0].name or self._rank(best[0].name) < 2:
                self.doubt = f"{pair.name} and {pair.other} may be two sides of one amount; if so, join them by `minus`"
                return None
        named_text = any(says.AMOUNT.search(self._words[name]) and cells.count() for name, cells in self._texts.items())
        if not best or (named_text and self._rank(best[0].name) < 2):
            return None
        return self._with_direction(best[0])

    def _one_of(self, pairs: list[Amount]) -> Amount | None:
        """A statement may give debits and credits twice: as they were paid, and in the currency of the account."""
        own = [
            pair
            for pair in pairs
            if not says.OTHER_NUMBER.search(f"{self._words[pair.name]} {self._words[pair.other or '']}")
        ]
        pairs = [pair for pair in pairs if self._follower(pair, (1, -1))] or own or pairs
        rivals = [pair for pair in pairs if pair.name != pairs[0].name and pair.other != pairs[0].other]
        if rivals and not any(pair.values.equals(pairs[0].values) for pair in rivals):
            self.doubt = "several pairs of columns could be the amount; join one pair by `minus`"
            return None
        return pairs[0]

    def balances(self, amount: Amount | None) -> list[str]:
        """A column that is called a balance is a running one only beside an amount."""
        if amount is None and not self._numbers:
            return []
        named = [name for name in self._all if name not in self._numbers]
        follower = self._follower(amount, (1, -1)) if amount else None
        return [*named, follower] if follower else named

    def _rank(self, name: str) -> int:
        words, values = self._words[name], self._numbers[name]
        is_idle = not values.abs().sum() and len(self._numbers) > 1
        if says.OTHER_NUMBER.search(words) or 2 * values.null_count() > len(values) or is_idle:
            return -1
        if says.AMOUNT.search(words) or self._side(name):
            return 3 if says.PLAIN_AMOUNT.search(words) else 2
        return 0 if (values != values.round()).any() else -1

    def _side(self, name: str) -> int:
        """1 if the header says money in, and -1 if out."""
        words = self._words[name]
        if says.PAYMENTS.search(words) and not (says.CREDIT.search(words) or says.DEBIT.search(words)):
            return 1 if any("charge" in other for other in self._words.values()) else -1
        out, into = says.DEBIT.search(words), says.CREDIT.search(words)
        return -1 if out and (not into or into[0] == "in") else 1 if into and not out else 0

    def _pairs(self) -> Iterator[Amount]:
        """Columns of which a row fills one or the other, each way round. A named one may be empty throughout."""
        empty = {
            name: cells.cast(pl.Float64)
            for name, cells in self._texts.items()
            if not cells.count() and self._side(name)
        }
        sides = dict(list((self._numbers | empty).items())[:_MOST_COLUMNS])
        for (name, own), (other, theirs) in permutations(sides.items(), 2):
            own, theirs = own.fill_null(0), theirs.fill_null(0)
            is_named = self._side(name) * self._side(other) < 0
            both, either = ((own != 0) & (theirs != 0)).sum(), ((own != 0) | (theirs != 0)).sum()
            alternate = not both and either >= 0.9 * len(own) and (own != 0).any() and (theirs != 0).any()
            if alternate or (is_named and either and 2 * both <= either):
                is_signed = any(side.sum() < 0 for side in (own, theirs))
                yield Amount(name, own + theirs if is_signed else own - theirs, other, "plus" if is_signed else "minus")

    def _signed(self, name: str) -> Amount:
        """The column, with the marks of another if they give it a sign that it lacks."""
        values = self._numbers[name]
        for other, cells in self._texts.items():
            marks = cells.filter(values.is_not_null())
            if not (sign := says.sign_of(marks, values < 0)):
                continue
            lower = cells.str.to_lowercase().fill_null("")
            is_out = lower.is_in([mark.lower() for mark in sign.negative])
            sides = [values.filter(side).drop_nulls() for side in (is_out, ~is_out)]
            if any(len(side) and (side <= 0).all() and (side < 0).any() for side in sides):
                break
            if marks.n_unique() == 1 and (values < 0).any():  # such as D for a row of details
                continue
            # A lone letter could mean anything, unless its header or its place says otherwise.
            is_clear = marks.n_unique() - marks.has_nulls() == 2 or (marks.drop_nulls().str.len_chars() > 1).all()
            if is_clear or self._names_sides(other) or not self._words[other]:
                return Amount(name, values.zip_with(~is_out, -values), other, sign=sign)
        return Amount(name, values)

    def _names_sides(self, name: str) -> bool:
        words = self._words[name]
        return bool(says.SIDE.search(words) or (says.DEBIT.search(words) and says.CREDIT.search(words)))

    def _with_direction(self, amount: Amount) -> Amount | None:
        """Numbers that are never negative may still go both ways. Their plain sum would be a wrong total."""
        if amount.sign or (amount.values < 0).any():
            return amount
        for moves in self._moves(amount.name):
            if _mostly((moves.abs() - amount.values).abs() < _CLOSE) and (moves > 0).any() and (moves < 0).any():
                self.doubt = f"the balance shows that {amount.name} goes both ways, so it needs a `sign`"
                learnt = self._learnt(amount, moves)
                self.doubt = "" if learnt else self.doubt
                return learnt
        few = {name: cells for name, cells in self._texts.items() if 1 < cells.n_unique() <= _MOST_MARKS}
        for name, cells in few.items():
            marks = cells.fill_null("").unique().sort()
            is_out, is_in = marks.str.contains(says.GOES_OUT), marks.str.contains(says.GOES_IN)
            is_telling = says.KIND.search(self._words[name]) or self._names_sides(name)
            if (is_out ^ is_in).all() and is_out.any() and is_in.any() and is_telling:
                sign = Sign(negative=marks.filter(is_out).to_list(), positive=marks.filter(is_in).to_list())
                values = amount.values.zip_with(cells.is_in(sign.positive), -amount.values)
                return Amount(amount.name, values, name, sign=sign)
            found = set(marks.str.to_lowercase())
            has_sides = any({out.lower(), into.lower()} <= found and len(out) > 1 for out, into in MARK_PAIRS)
            has_sides |= (is_out & ~is_in).any() and (is_in & ~is_out).any()
            has_two_marks = len(marks) == 2 and marks.str.len_chars().is_between(1, 2).all()
            is_mark = has_two_marks and not says.NO_SIDE.search(self._words[name])
            if has_sides or is_mark or (self._names_sides(name) and len(marks) <= 3):
                self.doubt = f"{name} may say which way {amount.name} goes; if so, declare it as its `sign`"
                return None
        if two_valued := [name for name, cells in few.items() if cells.n_unique() == 2 < len(cells)]:
            self.doubt = f"none is negative; if {' or '.join(two_valued)} says which way it goes, declare a `sign`"
        return amount

    def _learnt(self, amount: Amount, moves: pl.Series) -> Amount | None:
        """With the sign of the column whose few values each go with one direction of the balance."""
        is_sure = (moves.abs() - amount.values).abs() < _CLOSE
        for other, cells in sorted(self._texts.items(), key=lambda item: item[1].n_unique()):
            marks = cells.fill_null("").str.to_lowercase()
            out, into = (set(marks.filter(is_sure & way)) for way in (moves < 0, moves > 0))
            if (
                out.isdisjoint(into)
                and out | into == set(marks)
                and len(out | into) <= min(_MOST_MARKS, len(marks) / 2)
            ):
                values = amount.values.zip_with(marks.is_in(into), -amount.values)
                return Amount(amount.name, values, other, sign=Sign(negative=sorted(out), positive=sorted(into)))
        return None

    def _moves(self, *own: str | None) -> Iterator[pl.Series]:
        """How each other column changes with a row: from the row above, and from the row below."""
        for name, values in self._all.items():
            if name not in own:
                yield from (values.diff().alias(name), values.diff(-1).alias(name))

    def _follower(self, amount: Amount, ways: tuple[int, ...]) -> str | None:
        """The running balance of an amount."""
        for moves in self._moves(amount.name, amount.other):
            enough = moves.count() >= (2 if moves.name in self._numbers else 1) and (moves != 0).any()
            if enough and any(_mostly((moves - way * amount.values.fill_null(0)).abs() < _CLOSE, 0.9) for way in ways):
                return moves.name
        return None


def _mostly(agrees: pl.Series, share: float = 0.7) -> bool:
    return agrees.count() > 0 and agrees.sum() >= share * agrees.count()
