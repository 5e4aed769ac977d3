"""The amount that a running balance proves: the one by which another column moves on every row."""

from collections.abc import Iterator, Mapping
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import polars as pl

_MOST_COLUMNS = 16  # among which every pair is tried
_ROWS = 1000  # of each file. The reader checks the rest
_CLOSE = 1e-5


class Amount(NamedTuple):
    """The column `name`, perhaps completed by the column `other`, as its "minus", its "plus" or its marks."""

    name: str
    other: str | None = None
    how: str | tuple[str, str] | None = None


def followed(samples: pl.Series, numbers: Mapping[str, pl.Series], texts: Mapping[str, pl.Series]) -> dict[Amount, str]:
    """Each amount that has a running balance, the simplest first. There is none unless they all have equal values."""
    head = samples.to_frame().select(pl.int_range(pl.len()).over(samples.name) < _ROWS).to_series()
    columns = {name: values.filter(head) for name, values in list(numbers.items())[:_MOST_COLUMNS]}
    values = {name: each.fill_null(0).to_numpy() for name, each in columns.items()}
    in_one_file = np.diff(samples.filter(head).to_numpy()) == 0
    moves = {name: np.diff(values[name])[in_one_file] for name, each in columns.items() if not each.has_nulls()}
    found: dict[Amount, tuple[str, np.ndarray]] = {}
    for amount, own in _candidates(values, {name: cells.filter(head) for name, cells in texts.items()}):
        oldest_first, newest_first = own[1:][in_one_file], -own[:-1][in_one_file]
        for (balance, moved), steps in product(moves.items(), (oldest_first, newest_first)):
            if np.abs(moved - steps).max(initial=0) < _CLOSE and _is_no_chance(steps):
                # A day's close less its open is no amount, though the close follows it.
                parts = (values[name] for name in (amount.name, amount.other) if name in values)
                is_apart = not any(np.array_equal(part, values[balance]) for part in parts)
                # Nothing checks a file's oldest row, so it must at least have an amount.
                stated = (cells.is_not_null() for name, cells in numbers.items() if name in (amount.name, amount.other))
                if is_apart and pl.select(pl.any_horizontal(stated).all()).item():
                    found.setdefault(amount, (balance, own))
    agree = all(np.allclose(a, b, 0, _CLOSE) for (_, a), (_, b) in permutations(found.values(), 2))
    return {amount: balance for amount, (balance, _) in found.items() if agree}


def _candidates(
    values: Mapping[str, np.ndarray], texts: Mapping[str, pl.Series]
) -> Iterator[tuple[Amount, np.ndarray]]:
    yield from ((Amount(name), own) for name, own in values.items())
    for (name, own), (other, theirs) in permutations(values.items(), 2):
        yield (
            (Amount(name, other, "plus"), own + theirs)
            if theirs.sum() < 0
            else (Amount(name, other, "minus"), own - theirs)
        )
    two_valued = {name: cells.fill_null("") for name, cells in texts.items() if cells.n_unique() == 2}
    for (name, own), (other, marks) in product(values.items(), two_valued.items()):
        for out, into in permutations(marks.unique().sort(), 2) if (own >= 0).all() else ():
            yield Amount(name, other, (out, into)), np.where((marks == out).to_numpy(), -own, own)


def _is_no_chance(steps: np.ndarray) -> bool:
    """A row number follows a column of ones. Small whole numbers agree more easily than others do."""
    sizes = np.unique(np.abs(steps[steps != 0]))
    return len(sizes) >= (2 if (sizes % 1).any() or (sizes > 100).any() else 4)
