"""The pipeline as a subject of fault trials, with its store on the servers that cluster.toml starts."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg

from lab import Store
from lab.trials.subjects.ours import AT_ONCE, Ours

EMULATOR = {"AWS_ACCESS_KEY_ID": "lab", "AWS_SECRET_ACCESS_KEY": "lab", "AWS_REGION": "us-east-1"}
EMULATOR |= {"AWS_ALLOW_HTTP": "true", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


class OnServers(Ours):
    # The S3 emulator keeps no artifact on disk for the bench to change.
    promises = (*(family for family in Ours.promises if family != "artifact"), "network", "server")
    preload = ("lab.cluster.postgres", "sqlalchemy.dialects.postgresql", *Ours.preload)

    def __init__(self, place: Path, db_port: int, s3_port: int) -> None:
        for name in [name for name in os.environ if name.startswith(("AWS_", "PG"))]:
            del os.environ[name]
        os.environ.update(EMULATOR, AWS_ENDPOINT_URL=f"http://127.0.0.1:{s3_port}")
        database = f"postgresql://lab@127.0.0.1:{db_port}/postgres?sslmode=disable&gssencmode=disable"
        super().__init__(place, f"{database}&files=s3://lab/{{trial}}")
        self.database, self.tables = database, place / "db" / "base"

    def files(self) -> dict[str, list[Path]]:
        """Those of PostgreSQL's files that hold commits. It is stopped while one is damaged, so it cannot be asked."""
        return {"ledger": [path for path in self.tables.glob("*/*") if b'"entries"' in path.read_bytes()]}

    def backup(self) -> None:
        self.store.feeds()  # which makes the store, if there is none
        self.execute("CREATE TABLE backup AS TABLE lab.commits")

    def restore(self) -> None:
        self.execute(
            "DELETE FROM lab.commits; INSERT INTO lab.commits TABLE backup; "
            "UPDATE lab.store SET head = (SELECT count(*) FROM backup)"
        )
        Store(self.location).recover_ledger()

    def execute(self, statements: str) -> None:
        with psycopg.connect(self.database) as connection:
            connection.execute(statements)


class WithBroker(OnServers):
    """Each operation has a connection of its own, so a message that it leaves unacknowledged comes back at once."""

    def __init__(self, place: Path, db_port: int, s3_port: int, broker_port: int) -> None:
        super().__init__(place, db_port, s3_port)
        self.url = f"amqp://guest:guest@127.0.0.1:{broker_port}/%2F"

    def queue(self) -> Any:
        return self.broker

    def dispatch(self, fault: str | None = None) -> int:
        with closing(self.store.broker(self.url)) as self.broker:
            return super().dispatch(fault)

    def work(self) -> None:
        with closing(self.store.broker(self.url)) as self.broker:
            super().work()

    def recover(self) -> None:
        with closing(self.store.broker(self.url)) as broker:
            self.store.recover(broker, older_than=AT_ONCE)
        self.work()
