"""sqlite-utils: `insert_all` that ignores known keys, inside one transaction, with SQLite's default settings."""

import csv
from contextlib import closing
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from lab.notebooks import peer


class SqliteUtilsInsert:
    # By default SQLite does not sync the folder after a commit, and says that an outage may then roll it back.
    promises = (*peer.PROMISES, "disk", "race", "reader")

    def __init__(self, place: Path) -> None:
        self.file = place / "events.db"

    def deliver(self, file: Path) -> str:
        if peer.miscounted(file):
            return "refused"
        with file.open(newline="") as lines:
            try:
                rows = [
                    row | {name: int(row[name]) for name in ("event_id", "amount")} for row in csv.DictReader(lines)
                ]
            except ValueError:
                return "refused"
        # Outside `atomic`, each hundred rows are committed by themselves.
        with closing(Database(self.file)) as database, database.atomic():
            database.table("events").insert_all(rows, pk="event_id", ignore=True)
        return "applied"

    def read(self) -> dict[str, Any]:
        with closing(Database(self.file)) as database:
            events = [(row["event_id"], row["account"], row["amount"]) for row in database.table("events").rows]
        return {"versions": {"v1": {"events": events}}}
