"""LanceDB: `merge_insert` of the rows whose key is new. It needs the package lancedb."""

from pathlib import Path
from typing import Any

from lab.notebooks import as_arrow


class LanceMerge:
    # It offers `merge_insert` for "insert if not exists", but does not say that concurrent ones keep a key unique.
    promises = ("repeat", "order", "kill", "acknowledgement")

    def __init__(self, place: Path) -> None:
        import lancedb  # it starts a thread, which a fork would lose

        self.database = lancedb.connect(place)

    def deliver(self, file: Path) -> str:
        source = as_arrow.read(file)
        table = self.database.create_table("events", schema=source.schema, exist_ok=True)
        table.merge_insert("event_id").when_not_matched_insert_all().execute(source)
        return "applied"

    def read(self) -> dict[str, Any]:
        if "events" not in self.database.list_tables().tables:
            return {"versions": {}}
        rows = self.database.open_table("events").to_arrow().to_pylist()
        return {"versions": {"v1": {"events": [(row["event_id"], row["account"], row["amount"]) for row in rows]}}}
