"""Every size at which the code takes another path. None of them may change a result.

Read each as `thresholds.NAME` at the moment of use, so that `tiny` can send small files down the paths of large ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager

BLOCK_BYTES = 16 << 20  # a file is parsed, and stored, in pieces of about this size
BLOCK_ROWS = 800_000  # or of this many rows,
BLOCK_CELLS = 3_000_000  # or cells,
PYTHON_CELLS = 1_000_000  # or, where Python holds each cell, this many
PIECE_BYTES = 4 << 20  # JSON and xlsx are split into cells this much at a time
THREADED_BYTES = 256 << 10  # from here on, splitting, typing and writing each have a thread
LARGE_FILE_BYTES = 8 << 20  # from here on, hashing runs beside copying and parsing
LARGE_BLOCK_ROWS = 150_000  # from here on, work done by pyarrow repays its import
MANY_ROWS = 10_000  # from here on, totals are kept in a grid
RUN_KEYS = 50_000  # from here on, integer keys that nearly fill their range get no index
GRID_CELLS = 2_000_000  # the most groups that a grid has room for
SMALL_FILE_ROWS = 20_000  # files up to this size are merged
MERGE_BATCHES = 64  # so many batches at a time
GROUP_FILE_BYTES = 1 << 20  # delivered files up to this size share their commits' transactions,
GROUP_FILES = 64  # so many at a time,
GROUP_FROM_FILES = 8  # if this many come in a row
COMPARED_ROWS = 500_000  # of history, joined with new records at a time
CACHED_HASHES = 4_000_000  # the most that a process keeps of the indexes that it has read
LONG_INDEX_HASHES = 1_000_000  # two indexes this long are walked side by side, not searched
COMMITS_AT_ONCE = 2_000  # the ledger is read in pages of this many
SQL_MEMORY = "600MiB"  # past this, DuckDB spills a stored query's work to disk
TRACED_RECORDS = 250_000  # a trace follows this many records at a time

TINY = {
    "TRACED_RECORDS": 3,
    "BLOCK_BYTES": 256,
    "BLOCK_ROWS": 20,
    "BLOCK_CELLS": 100,
    "PYTHON_CELLS": 20,
    "PIECE_BYTES": 200,
    "THREADED_BYTES": 16,
    "LARGE_FILE_BYTES": 16,
    "LARGE_BLOCK_ROWS": 1,
    "MANY_ROWS": 1,
    "RUN_KEYS": 4,
    "GRID_CELLS": 6,
    "COMMITS_AT_ONCE": 3,
    "SMALL_FILE_ROWS": 5,
    "MERGE_BATCHES": 2,
    "GROUP_FILES": 3,
    "GROUP_FROM_FILES": 1,
    "COMPARED_ROWS": 6,
    "CACHED_HASHES": 4,
    "LONG_INDEX_HASHES": 1,
}


@contextmanager
def tiny() -> Iterator[None]:
    """For tests and fault trials: within the block, this process treats a few records as it would millions."""
    usual = {name: globals()[name] for name in TINY}
    globals().update(TINY)
    try:
        yield
    finally:
        globals().update(usual)
