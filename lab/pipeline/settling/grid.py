"""The totals of a large file, kept as an array with a cell for each group.

Numbering the groups once is several times quicker than grouping each block and then the blocks' totals. It suits the
usual case only: text columns to group by, no missing value, and sums that fit 64 bits.
"""

import math
from decimal import Decimal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lab import thresholds
from lab.expressions import scale_of
from lab.feeds.contract import Contract
from lab.lineage.versions import local_day, period_label

Places = NDArray[np.uint32]


class Axis:
    """The values of one column, in the order in which they were met."""

    def __init__(self, name: str) -> None:
        self.values = pl.Series(name, dtype=pl.String)

    def places(self, column: pl.Series) -> Places:
        found = column.cast(pl.Enum(self.values), strict=False)
        if found.has_nulls():
            self.values = pl.concat([self.values, column.filter(found.is_null()).unique()])
            found = column.cast(pl.Enum(self.values))
        return found.to_physical().cast(pl.UInt32).to_numpy()


class Grid:
    def __init__(self, contract: Contract) -> None:
        assert contract.totals
        self._totals, self._timezone = contract.totals, contract.timezone
        self._axes = [Axis(name) for name in (*self._totals.by, *(["period"] if self._totals.period else []))]
        self._sums, self._counts = (np.zeros([0] * len(self._axes), np.int64) for _ in range(2))
        self._headroom, self._scale = 2**63 - 1, 0
        self._overgrown = not self._axes

    def add(self, rows: pl.DataFrame) -> bool:
        """False, with nothing added, if these rows are not the usual case."""
        by, period, amounts = self._totals.by, self._totals.period, rows[self._totals.sum]
        used = [*by, amounts.name, *([period.column] if period else [])]
        if self._overgrown or rows.height < thresholds.MANY_ROWS or any(rows[name].has_nulls() for name in used):
            return False
        units = amounts.to_physical().cast(pl.Int64, strict=False)
        if units.has_nulls() or any(rows.schema[name] != pl.String for name in by):
            return False
        values = units.to_numpy()
        most = max(int(values.max()), -int(values.min())) * rows.height
        if most > self._headroom:
            return False
        places = [axis.places(rows[name]) for axis, name in zip(self._axes, by, strict=False)]
        places += [self._periods(rows, period.column, period.every)] if period else []
        shape = [len(axis.values) for axis in self._axes]
        if math.prod(shape) > thresholds.GRID_CELLS:
            self._overgrown = True
            return False
        growth = [(0, now - before) for now, before in zip(shape, self._sums.shape, strict=True)]
        self._sums, self._counts = np.pad(self._sums, growth), np.pad(self._counts, growth)
        cells = np.ravel_multi_index(places, shape)
        np.add.at(self._sums.reshape(-1), cells, values)
        np.add.at(self._counts.reshape(-1), cells, 1)
        self._headroom, self._scale = self._headroom - most, scale_of(amounts.dtype)
        return True

    def frames(self) -> list[pl.DataFrame]:
        """Its totals, as `versions.totals_of` gives them; none if nothing was added."""
        if not self._counts.any():
            return []
        used = self._counts.nonzero()
        groups = [axis.values.gather(places) for axis, places in zip(self._axes, used, strict=True)]
        unit = pl.Series([Decimal(1).scaleb(-self._scale)], dtype=pl.Decimal(38, self._scale))
        total = pl.Series("total", self._sums[used]).cast(pl.Decimal(38, 0)) * unit
        return [pl.DataFrame([*groups, total, pl.Series("records", self._counts[used])])]

    def _periods(self, rows: pl.DataFrame, column: str, every: str) -> Places:
        """Each day that occurs is labelled once."""
        days = rows.select(local_day(column, rows.schema[column], self._timezone)).to_series().to_physical().to_numpy()
        first = days.min()
        places = np.bincount(days - first).astype(np.uint32)
        (met,) = places.nonzero()
        labels = pl.DataFrame({"day": met + first}).cast(pl.Date).select(period_label("day", pl.Date(), every, "UTC"))
        places[met] = self._axes[-1].places(labels.to_series())
        return np.asarray(places.take(days - first))
