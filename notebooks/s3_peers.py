"""delta-rs and pyiceberg, with the same merges as on a folder, and their files on the S3 emulator."""

import os
from pathlib import Path
from typing import Any

from deltalake import DeltaTable
from lab.notebooks.iceberg_upsert import IcebergUpsert
from pyiceberg.catalog.sql import SqlCatalog

from lab.notebooks import as_arrow, delta_merge

PROMISES = ("repeat", "order", "kill", "acknowledgement", "reader", "race", "network")
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


class DeltaOnS3:
    """Commits are conditional writes, which its documentation offers in place of a locking service."""

    promises = PROMISES
    location = "s3://lab/events"

    def __init__(self, place: Path, port: int) -> None:
        self.options = {"aws_endpoint_url": f"http://127.0.0.1:{port}", "aws_allow_http": "true"}
        self.options |= {"aws_access_key_id": "lab", "aws_secret_access_key": "lab", "aws_region": "us-east-1"}
        self.options |= {"aws_conditional_put": "etag"}

    def deliver(self, file: Path) -> str:
        source = as_arrow.read(file)
        table = DeltaTable.create(self.location, source.schema, mode="ignore", storage_options=self.options)
        merge = table.merge(source, "t.event_id = s.event_id", source_alias="s", target_alias="t")
        merge.when_not_matched_insert_all().execute()
        return "applied"

    def read(self) -> dict[str, Any]:
        if not DeltaTable.is_deltatable(self.location, self.options):
            return {"versions": {}}
        return {"versions": {"v1": delta_merge.view(DeltaTable(self.location, storage_options=self.options))}}


class IcebergOnS3(IcebergUpsert):
    """Its catalog stays in SQLite."""

    promises = PROMISES

    def __init__(self, place: Path, port: int) -> None:
        super().__init__(place)
        self.options = {"s3.endpoint": f"http://127.0.0.1:{port}", "s3.region": "us-east-1"}
        self.options |= {"s3.access-key-id": "lab", "s3.secret-access-key": "lab"}
        self.options |= {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}

    def catalog(self) -> SqlCatalog:
        return SqlCatalog("bench", uri=f"sqlite:///{self.place}/catalog.db", warehouse="s3://lab", **self.options)
