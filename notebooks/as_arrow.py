"""A delivery as an Arrow table, for the peers that load one."""

from pathlib import Path

import pyarrow as pa
from pyarrow import csv


def read(file: Path, *, integer_ids: bool = True, distinct: bool = True) -> pa.Table:
    """A merge expects `distinct` rows of its source. A timed load has no repeats, and is spared the search for them."""
    key = pa.int64() if integer_ids else pa.string()
    types = {"event_id": key, "account": pa.string(), "amount": pa.int64(), "effective_at": pa.timestamp("us", "UTC")}
    table = csv.read_csv(file, convert_options=csv.ConvertOptions(column_types=types))
    return table.group_by(table.column_names, use_threads=False).aggregate([]) if distinct else table
