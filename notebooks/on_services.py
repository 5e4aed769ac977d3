"""The pipeline as a subject of fault trials, with its store on the services.

The bench stops a writer only at calls in the trial's folder, and this one makes none of its own. So it syncs that
folder before each statement that changes the database, and after the commit, to give faults those points.
"""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from lab.store import disk
from lab.trials.subjects.ours import Ours


class OnServices(Ours):
    preload = ("lab.cluster.postgres", "sqlalchemy.dialects.postgresql", *Ours.preload)  # type: ignore[assignment]
    latest_place: Path

    def __init__(self, place: Path, location: str | None = None) -> None:
        super().__init__(place, location)
        OnServices.latest_place = place
        if not sa.event.contains(sa.Engine, "before_cursor_execute", _before_statement):
            sa.event.listen(sa.Engine, "before_cursor_execute", _before_statement)
            sa.event.listen(sa.Pool, "checkin", _after_transaction)


def _before_statement(connection: sa.Connection, _cursor: object, statement: str, *_: object) -> None:
    if statement.startswith(("INSERT", "UPDATE", "DELETE")):
        connection.info["changed"] = True
        disk.sync(OnServices.latest_place)


def _after_transaction(_connection: object, record: Any) -> None:
    if record.info.pop("changed", False):
        disk.sync(OnServices.latest_place)
