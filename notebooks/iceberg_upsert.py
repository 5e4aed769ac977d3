"""pyiceberg: an upsert on the event's key that leaves known rows alone, with a catalog in SQLite."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

from lab.notebooks import as_arrow, peer

TABLE = "feed.events"


class IcebergUpsert:
    # Iceberg documents atomic commits, snapshots for readers, and serializable isolation between writers.
    promises = (*peer.PROMISES, "disk", "race", "reader")
    preload = ("pyiceberg.io.pyarrow", "pyiceberg.table.upsert_util", "pyarrow.dataset", "sqlalchemy.dialects.sqlite")

    def __init__(self, place: Path) -> None:
        self.place = place

    def catalog(self) -> SqlCatalog:
        return SqlCatalog("bench", uri=f"sqlite:///{self.place}/catalog.db", warehouse=self.place.as_uri())

    def deliver(self, file: Path) -> str:
        if peer.miscounted(file):
            return "refused"
        try:
            source = as_arrow.read(file)
        except pa.ArrowInvalid:
            return "refused"
        with self.catalog() as catalog:
            catalog.create_namespace_if_not_exists("feed")
            table = catalog.create_table_if_not_exists(TABLE, source.schema)
            table.upsert(source, join_cols=["event_id"], when_matched_update_all=False)
        return "applied"

    def read(self) -> dict[str, Any]:
        with self.catalog() as catalog:
            if not catalog.table_exists(TABLE):
                return {"versions": {}}
            rows = catalog.load_table(TABLE).scan().to_arrow().to_pylist()
        return {"versions": {"v1": {"events": [(row["event_id"], row["account"], row["amount"]) for row in rows]}}}
