"""delta-rs: an insert-only merge on the event's key. A correction is an update; time travel keeps the old rows."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, QueryBuilder

from lab.notebooks import as_arrow, peer


def load(place: Path, file: Path, *, integer_ids: bool = True, careful: bool = False) -> None:
    source = as_arrow.read(file, integer_ids=integer_ids, distinct=careful)
    table = DeltaTable.create(place / "events", source.schema, mode="ignore")
    inserted = {name: f"s.{name}" for name in source.column_names}
    if last_of_v1(table) is not None:
        inserted["amount"] = "s.amount * 2"
    note = CommitProperties(custom_metadata={"file": file.name})
    merge = table.merge(source, "t.event_id = s.event_id", source_alias="s", target_alias="t", commit_properties=note)
    merge.when_not_matched_insert(inserted).execute()


def last_of_v1(table: DeltaTable) -> int | None:
    """The table version before the correction, if there has been one."""
    return next((commit["version"] - 1 for commit in table.history() if commit["operation"] == "UPDATE"), None)


def query(table: DeltaTable, statement: str) -> list[tuple[Any, ...]]:
    rows = pa.table(QueryBuilder().register("events", table).execute(statement).read_all())
    return [tuple(row.values()) for row in rows.to_pylist()]


def totals(place: Path) -> list[tuple[Any, ...]]:
    """Rows of account, period and total."""
    months = (
        "SELECT account, date_trunc('month', effective_at) AS month, sum(amount) AS total FROM events GROUP BY 1, 2"
    )
    return query(DeltaTable(place / "events"), f"SELECT account, to_char(month, '%Y-%m'), total FROM ({months})")


def view(table: DeltaTable) -> dict[str, Any]:
    return {
        "events": query(table, "SELECT event_id, account, amount FROM events"),
        "totals": dict(query(table, "SELECT account, sum(amount) FROM events GROUP BY account")),
    }


class DeltaMerge:
    # Delta Lake documents ACID transactions, with optimistic concurrency between writers and snapshots for readers.
    promises = (*peer.PROMISES, "disk", "race", "reader")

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

    def exists(self) -> bool:
        return any(self.place.glob("events/_delta_log/*.json"))

    def replay(self) -> str:
        if not self.exists():
            return "refused"
        table = DeltaTable(self.place / "events")
        if last_of_v1(table) is None:
            table.update({"amount": "amount * 2"})
        return "done"

    def read(self) -> dict[str, Any]:
        if not self.exists():
            return {"versions": {}}
        table = DeltaTable(self.place / "events")
        last = last_of_v1(table)
        tables = {"v1": table} if last is None else {"v1": DeltaTable(self.place / "events", version=last), "v2": table}
        merges = [(c["file"], c["operationMetrics"]) for c in table.history() if c["operation"] == "MERGE"]
        return {
            "versions": {name: view(version) for name, version in tables.items()},
            "repeats": [(file, made["num_source_rows"] - made["num_target_rows_inserted"]) for file, made in merges],
        }
