"""The materialisation cap: how many rows of lineage a run may hold in memory, and what happens past it."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path

import polars as pl

from lab.errors import Refused
from lab.lineage.options import Options


class Keeper:
    """Holds tables of lineage. Spilled ones are whole, and their folder is removed when the run is forgotten."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.held = 0
        self.spilled: list[Path] = []

    def keep(self, rows: int, build: Callable[[], pl.LazyFrame]) -> Callable[[], pl.LazyFrame]:
        """A way to read the table that `build` makes. In memory it is made once, when first read."""
        cap, policy = self.options.cap, self.options.overflow
        if cap is not None and self.held + rows > cap:
            message = f"the lineage needs {self.held + rows} rows in memory, and the cap is {cap}"
            if policy == "strict":
                raise Refused(f'{message}; raise the cap, or spill with overflow="degrade"', cap=cap)
            if policy == "degrade":
                path = self._next_file()
                build().sink_parquet(path)
                return lambda: pl.scan_parquet(path, glob=False)
            if self.held <= cap:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.held += rows
        return cache(lambda: build().collect().lazy())

    def _next_file(self) -> Path:
        if self.spilled:
            folder = self.spilled[0].parent
        else:
            folder = Path(tempfile.mkdtemp(prefix="lineage-", dir=self.options.spill_to))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.spilled.append(folder / f"{len(self.spilled)}.parquet")
        return self.spilled[-1]
