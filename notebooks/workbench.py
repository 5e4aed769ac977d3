"""What surrounds a timing, outside the timed part: input files, scratch stores, and reconciling what a run left."""

import json
import os
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import polars as pl
import pyarrow.parquet as pq

from lab import LabError, Store
from lab.trials.corpus import Corpus
from lab.trials.faults.history import as_amount
from lab.trials.oracle import Tally, tally_files
from lab.trials.reconcile import Reconciliation, reconcile

FEED = "adjustments"
PARALLEL_FROM_RECORDS = 1_000_000


@dataclass(frozen=True)
class Dataset:
    """A corpus on disk, with its contract's file and the oracle's answer."""

    corpus: Corpus
    paths: list[Path]
    contract: Path
    expected: Tally


class Workbench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inputs: dict[Corpus, dict[str, Any]] = {}
        self.reconciliations: dict[str, Reconciliation] = {}
        self.experiment = ""  # names the reconciliations that follow
        self._datasets: dict[Corpus, Dataset] = {}
        self._compared: dict[object, Reconciliation] = {}

    def place(self) -> Path:
        """A new, empty folder."""
        return Path(mkdtemp(dir=self.folder))

    @contextmanager
    def temporary(self, copy_of: Path | None = None) -> Iterator[Path]:
        """A folder for one run: empty, or a copy of a store. Only a ledger ever changes, so other files are linked."""

        def copy(source: str, target: str) -> None:
            (shutil.copy if source.endswith(".sqlite") else os.link)(source, target)

        place = self.place()
        if copy_of:
            shutil.copytree(copy_of, place, copy_function=copy, dirs_exist_ok=True)
        yield place
        shutil.rmtree(place)

    def dataset(self, corpus: Corpus, contract: str | None = None) -> Dataset:
        """The corpus is written and tallied once. `contract` is TOML to deliver it under, in place of its own."""
        if corpus not in self._datasets:
            manifest = corpus.write(self.place())
            own = self._saved(corpus.contract(max_invalid="2%" if corpus.invalid else 0))
            workers = (os.cpu_count() or 1) if corpus.records >= PARALLEL_FROM_RECORDS * corpus.files else 1
            self._datasets[corpus] = Dataset(corpus, manifest.paths, own, tally_files(own, manifest.paths, workers))
            about = {name: getattr(corpus, name) for name in ("ids", "first_id", "records", "files", "invalid")}
            self.inputs[corpus] = about | {"first_sha256": manifest.files[0].sha256}
        found = self._datasets[corpus]
        return replace(found, contract=self._saved(contract)) if contract else found

    def _saved(self, toml: str) -> Path:
        path = self.place() / "contract.toml"
        path.write_text(toml, encoding="utf-8")
        return path

    def forget(self, data: Dataset) -> None:
        """Give a large corpus's disk space back."""
        shutil.rmtree(self._datasets.pop(data.corpus).paths[0].parent)

    def filled(self, *datasets: Dataset) -> Path:
        """A new store that has ingested these, a file at a time, as if each had come on its own day."""
        store = Store(place := self.place())
        for data in datasets:
            for path in data.paths:
                store.ingest(data.contract, path)
        return place

    def record(self, side: str, result: Reconciliation) -> None:
        self.reconciliations[f"{self.experiment}: {side}, run {len(self.reconciliations) + 1}"] = result

    def reconcile_store(self, place: Path, expected: Tally) -> None:
        """Stores with the very same files and totals share one comparison of rows, if `lab check` finds them sound."""
        store = Store(place, create=False)
        view, totals = store.view(FEED), store.totals(FEED)
        stored = [(part.skipped, *view.files(part, transformed=False)) for part in view.parts]
        key = (expected.events, expected.digest, totals.write_csv(), *stored)
        if key not in self._compared:
            self._compared[key] = reconcile(expected, store.stream(FEED), totals, private=True)
        elif not store.check().is_empty():
            raise LabError(f"a store of the experiment {self.experiment} is damaged")
        self.record("lab", self._compared[key])

    def reconcile_peer(self, peer: str, place: Path, data: Dataset, sums: Sequence[tuple[Any, ...]]) -> None:
        """`sums` are the peer's own account, period and total. It keeps no counts, so those come from its rows."""
        rows = _peer_rows(peer, place, data.paths[0])
        totals = pl.DataFrame(sums, ["account", "period", "total"], orient="row")
        totals = totals.join(_monthly(rows).drop("total"), on=["account", "period"], how="left")
        self.record(peer, reconcile(data.expected, rows, totals, private=True))

    def reconcile_reading(self, subject: str, read: Sequence[str], folder: str | None, data: Dataset) -> None:
        """Run a subject's command `read`. A reading has no unit or time, so those two are fetched from the input."""
        done = subprocess.run(read, cwd=folder, capture_output=True, text=True)
        try:
            events = json.loads(done.stdout)["versions"]["v1"]["events"]
        except (ValueError, KeyError, TypeError):
            raise LabError(f"{subject} gave no reading with a version v1: {done.stderr[-500:]}") from None
        rows = [(str(id), account, as_amount(amount)) for id, account, amount in events]
        held = pl.DataFrame(rows, {"event_id": pl.String, "account": pl.String, "amount": pl.Int64}, orient="row")
        self.reconcile_rows(subject, held.join(_cells(data.paths[0]), "event_id", how="left"), data)

    def reconcile_rows(self, side: str, rows: pl.DataFrame, data: Dataset) -> None:
        """For a side that makes no totals."""
        self.record(side, reconcile(data.expected, rows, _monthly(rows), private=True))


def _cells(source: Path) -> pl.DataFrame:
    return pl.read_csv(source, infer_schema=False, glob=False).select("event_id", "unit", "effective_at")


def _monthly(rows: pl.DataFrame) -> pl.DataFrame:
    time = pl.col("effective_at")
    month = time.str.head(7) if rows.schema["effective_at"] == pl.String else time.dt.date().dt.month_start()
    totals = rows.group_by("account", period=month).agg(total=pl.col("amount").sum(), records=pl.len())
    return totals.with_columns(pl.col("period").cast(pl.String).str.head(7))


def _peer_rows(peer: str, place: Path, source: Path) -> pl.DataFrame:
    if peer == "delta":
        return pl.concat(pl.read_parquet(path, glob=False) for path in sorted(place.glob("events/*.parquet")))
    if peer == "sqlite":  # it keeps no unit or time, so those two come from the record that its lineage names
        columns = "CAST(event_id AS TEXT), account, amount, lineage.record"
        with closing(sqlite3.connect(place / "rows.sqlite")) as database:
            found = database.execute(f"SELECT {columns} FROM lineage JOIN source USING (event_id)").fetchall()
        held = pl.DataFrame(found, ["event_id", "account", "amount", "record"], orient="row")
        return held.hstack(_cells(source).drop("event_id")[held["record"] - 1])
    file, table = {"duckdb": ("plain.duckdb", "events"), "dlt": ("merged.duckdb", "feed.events")}[peer]
    with duckdb.connect(place / file, read_only=True) as database:
        database.execute("SET TimeZone = 'UTC'")
        columns = "event_id::VARCHAR AS event_id, account, amount, unit, effective_at"
        return database.sql(f"SELECT {columns} FROM {table}").pl()


def parquet_columns(store: str | Path) -> pl.DataFrame:
    """A row for each column of each Parquet file in a local store: `path`, `column` and its `bytes` on disk.

    `of_records` says whether the file holds typed records, which alone have a line.
    """
    rows = []
    for path in sorted(Path(store, "files").iterdir()):
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                continue
        metadata = pq.read_metadata(path)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        of_records = any(name.startswith("_line") for name in metadata.schema.names)
        for number, name in enumerate(metadata.schema.names):
            size = sum(group.column(number).total_compressed_size for group in groups)
            rows.append((str(path), name, size, of_records))
    return pl.DataFrame(rows, ["path", "column", "bytes", "of_records"], orient="row")
