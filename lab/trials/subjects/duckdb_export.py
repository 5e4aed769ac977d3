"""DuckDB's plain load of the corpus as an accounts program exports it. With no key, there is nothing to skip."""

from pathlib import Path

import duckdb

from lab.trials.subjects.duckdb_plain import TOTALS

CREATE = """
CREATE TABLE events AS FROM read_csv(
    $file, auto_detect = false, header = true, dateformat = '%d/%m/%Y', thousands = ',', columns = {
    'event_id': 'VARCHAR', 'account': 'VARCHAR', 'amount': 'DECIMAL(18, 2)', 'unit': 'VARCHAR', 'effective_at': 'DATE'})
"""


def load(place: Path, file: Path, *, integer_ids: bool = False) -> None:
    with duckdb.connect(place / "plain.duckdb", config={"preserve_insertion_order": False}) as database:
        database.begin()
        database.execute(CREATE, {"file": str(file)})
        database.execute(TOTALS)
        database.commit()
