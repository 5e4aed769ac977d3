"""pandas and dlt, loading into PostgreSQL. They need the packages pandas and psycopg2."""

import os
from pathlib import Path
from typing import Any

import psycopg

from lab.notebooks import as_arrow


class OnPostgres:
    promises = ("repeat", "order", "kill", "acknowledgement", "reader", "network", "server")

    def __init__(self, place: Path, port: int) -> None:
        self.place, self.url = place, f"postgresql://lab:unused@127.0.0.1:{port}/postgres?sslmode=disable"

    def read(self) -> dict[str, Any]:
        with psycopg.connect(self.url) as database:
            if database.execute("SELECT to_regclass('public.events')").fetchall() == [(None,)]:
                return {"versions": {}}
            events = database.execute("SELECT event_id, account, amount FROM public.events").fetchall()
        return {"versions": {"v1": {"events": events}}}


class PandasToSql(OnPostgres):
    """`to_sql` with the method from its documentation that ignores known keys. It makes one transaction."""

    promises = (*OnPostgres.promises, "power", "disk")
    preload = ("pandas", "sqlalchemy.dialects.postgresql")

    def deliver(self, file: Path) -> str:
        import pandas as pd
        import sqlalchemy as sa
        from sqlalchemy.dialects.postgresql import insert

        def ignoring_known(table: Any, connection: sa.Connection, keys: list[str], rows: Any) -> int:
            statement = insert(table.table).values([dict(zip(keys, row, strict=True)) for row in rows])
            return connection.execute(statement.on_conflict_do_nothing(index_elements=["event_id"])).rowcount

        engine = sa.create_engine(self.url.replace("postgresql", "postgresql+psycopg"), poolclass=sa.NullPool)
        with engine.begin() as connection:
            columns = "event_id bigint PRIMARY KEY, account text, amount bigint"
            connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS events({columns})")
        frame = pd.read_csv(file, usecols=["event_id", "account", "amount"])
        frame.to_sql("events", engine, if_exists="append", index=False, method=ignoring_known)
        return "applied"


class DltToPostgres(OnPostgres):
    """The insert-only merge of dlt_merge.py. dlt documents that it retries a job which fails on the network."""

    preload = ("lab.notebooks.dlt_merge", "dlt.common.libs.pyarrow", "dlt._workspace._plugins", "psycopg2")

    def deliver(self, file: Path) -> str:
        os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
        import dlt

        destination = dlt.destinations.postgres(self.url)
        pipeline = dlt.pipeline("feed", str(self.place / "dlt"), destination=destination, dataset_name="public")
        if pipeline.has_pending_data:
            pipeline.run()
        merge: Any = {"disposition": "merge", "strategy": "insert-only"}
        pipeline.run(as_arrow.read(file), table_name="events", primary_key="event_id", write_disposition=merge)
        return "applied"
