"""A Parquet file that is written from pieces, without all of them being in memory."""

from contextlib import ExitStack
from pathlib import Path

import polars as pl

from lab.store.disk import removing
from lab.store.files import Files


class Spill(ExitStack):
    """Pieces wait where the store assembles its files, so a sweep or purge removes any that a killed process leaves."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._files = files
        self._pieces: list[Path] = []

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height or not self._pieces:  # the first gives the columns
            self._pieces.append(self.enter_context(removing(self._files.blobs.scratch())))
            rows.write_ipc(self._pieces[-1], compression="lz4")

    def write(self, path: Path) -> None:
        pl.scan_ipc(self._pieces, glob=False).sink_parquet(path)
