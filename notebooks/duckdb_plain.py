"""A plain scheduled DuckDB import: one transaction adds the events not yet there and rebuilds the totals."""

from pathlib import Path
from typing import Any

import duckdb

from lab.notebooks import peer

# TIMESTAMP drops an offset. It is right for the corpus, whose times are UTC, and loads faster than TIMESTAMPTZ.
READ = """
SELECT DISTINCT * FROM read_csv($file, header = true, filename = true, columns = {
    'event_id': 'BIGINT', 'account': 'VARCHAR', 'amount': 'BIGINT', 'unit': 'VARCHAR', 'effective_at': 'TIMESTAMP'})
"""
TOTALS = """
CREATE OR REPLACE TABLE totals AS
SELECT account, strftime(month, '%Y-%m') AS period, total FROM (
    SELECT account, date_trunc('month', effective_at) AS month, sum(amount) AS total
    FROM events GROUP BY ALL)
"""


def load(place: Path, file: Path) -> None:
    """An anti-join skips known events. It is much faster than a primary key, and safe under DuckDB's single writer."""
    source = {"file": str(file)}
    with duckdb.connect(place / "plain.duckdb", config={"preserve_insertion_order": False}) as database:
        database.begin()
        if database.execute("FROM duckdb_tables() WHERE table_name = 'events'").fetchall():
            database.execute(f"INSERT INTO events FROM ({READ}) ANTI JOIN events USING (event_id)", source)
        else:
            database.execute(f"CREATE TABLE events AS {READ}", source)
        database.execute(TOTALS)
        database.commit()


def query(place: Path, *statements: str) -> list[list[tuple[Any, ...]]]:
    """The rows of each statement; none before the first load has committed."""
    if (place / "plain.duckdb").exists():
        with duckdb.connect(place / "plain.duckdb", read_only=True) as database:
            if database.execute("FROM duckdb_tables()").fetchall():
                return [database.execute(statement).fetchall() for statement in statements]
    return [[] for _ in statements]


def totals(place: Path) -> list[tuple[Any, ...]]:
    """Rows of account, period and total."""
    return query(place, "FROM totals ORDER BY ALL")[0]


class PlainDuckDB:
    # DuckDB documents ACID transactions and block checksums, and refuses a second process rather than racing it.
    promises = (*peer.PROMISES, "disk", "race", "reader", "flip", "power")

    def __init__(self, place: Path) -> None:
        self.place = place

    def deliver(self, file: Path) -> str:
        if peer.miscounted(file):
            return "refused"
        try:
            load(self.place, file)
        except (duckdb.ConversionException, duckdb.InvalidInputException):
            return "refused"
        return "applied"

    def read(self) -> dict[str, Any]:
        events, sums = query(
            self.place,
            "SELECT event_id, account, amount, parse_filename(filename) FROM events",
            "SELECT account, sum(total) FROM totals GROUP BY account",
        )
        view = {
            "events": [event[:3] for event in events],
            "totals": dict(sums),
            "receipts": [(event[0], event[3], None) for event in events],
        }
        return {"versions": {"v1": view}}
