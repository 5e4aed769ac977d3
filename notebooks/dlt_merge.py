"""dlt: an insert-only merge on the event's key into DuckDB, from Arrow, which skips dlt's row-wise normaliser."""

import os
from pathlib import Path
from typing import Any

# dlt reads its switch when the first pipeline is made, and reports usage unless told otherwise.
os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"

import dlt
import duckdb
import pyarrow as pa

from lab.notebooks import as_arrow, peer


def load(place: Path, file: Path, *, integer_ids: bool = True, careful: bool = False) -> None:
    table = as_arrow.read(file, integer_ids=integer_ids, distinct=careful)
    destination = dlt.destinations.duckdb(str(place / "merged.duckdb"))
    pipeline = dlt.pipeline(
        "adjustments", pipelines_dir=str(place / "dlt"), destination=destination, dataset_name="feed"
    )
    # After a crash, `run` finishes the pending package and ignores new data, so its documentation asks for two calls.
    if pipeline.has_pending_data:
        pipeline.run()
    merge: Any = {"disposition": "merge", "strategy": "insert-only"}
    pipeline.run(table, table_name="events", primary_key="event_id", write_disposition=merge)


def query(place: Path, *statements: str) -> list[list[tuple[Any, ...]]]:
    """The rows of each statement; none before the first load has made the table."""
    if (place / "merged.duckdb").exists():
        with duckdb.connect(place / "merged.duckdb", read_only=True) as database:
            database.execute("SET TimeZone = 'UTC'")
            if database.execute("FROM duckdb_tables() WHERE schema_name = 'feed' AND table_name = 'events'").fetchall():
                return [database.execute(statement).fetchall() for statement in statements]
    return [[] for _ in statements]


def totals(place: Path) -> list[tuple[Any, ...]]:
    """Rows of account, period and total."""
    months = "SELECT account, date_trunc('month', effective_at::TIMESTAMP) AS month, sum(amount) AS total"
    statement = f"SELECT account, strftime(month, '%Y-%m'), total FROM ({months} FROM feed.events GROUP BY ALL)"
    return query(place, f"{statement} ORDER BY ALL")[0]


class DltMerge:
    # dlt documents resuming an interrupted load, and warns against running one pipeline twice at once.
    promises = peer.PROMISES
    preload = (
        "dlt._workspace._plugins",
        "dlt.sources.helpers.requests",
        "dlt.common.libs.pyarrow",
        "dlt.common.libs.sql_alchemy_compat",
    )

    def __init__(self, place: Path) -> None:
        self.place = place

    def deliver(self, file: Path) -> str:
        if peer.miscounted(file):
            return "refused"
        try:
            load(self.place, file, careful=True)
        except pa.ArrowInvalid:
            return "refused"
        return "applied"

    def files(self) -> dict[str, list[Path]]:
        return {"duckdb": [self.place / "merged.duckdb"], "state": sorted(self.place.glob("dlt/*/state.json"))}

    def read(self) -> dict[str, Any]:
        events, sums = query(
            self.place,
            "SELECT event_id, account, amount FROM feed.events",
            "SELECT account, sum(amount) FROM feed.events GROUP BY account",
        )
        return {"versions": {"v1": {"events": events, "totals": dict(sums)}}}
