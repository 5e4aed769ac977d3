"""What the benchmarks share: corpora with their oracle's answer, and the record of every reconciliation."""

import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from lab.api import Store
from lab.feeds.contract import Contract
from lab.trials.corpus import Corpus
from lab.trials.oracle import Tally, tally_files
from lab.trials.reconcile import Reconciliation, reconcile

FEED = "adjustments"
PARALLEL_FROM_RECORDS = 1_000_000

Progress = Callable[[Iterable[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class Workload:
    corpus: Corpus
    paths: list[Path]
    contract_file: Path
    expected: Tally

    @property
    def contract(self) -> Contract:
        return Contract.load(self.contract_file)


@dataclass
class Bench:
    folder: Path
    progress: Progress = lambda items, _: items
    reconciliations: dict[str, Reconciliation] = field(default_factory=dict)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    _workloads: dict[Corpus, Workload] = field(default_factory=dict)
    _compared: dict[object, Reconciliation] = field(default_factory=dict)
    _places: Iterable[int] = field(default_factory=count)

    def place(self) -> Path:
        """A new, empty folder."""
        path = self.folder / str(next(iter(self._places)))
        path.mkdir(parents=True)
        return path

    def workload(self, corpus: Corpus) -> Workload:
        if corpus not in self._workloads:
            manifest = corpus.write(self.place())
            contract = manifest.folder / "contract.toml"
            contract.write_text(corpus.contract(max_invalid="2%" if corpus.invalid else 0), encoding="utf-8")
            workers = (os.cpu_count() or 1) if corpus.records >= PARALLEL_FROM_RECORDS * corpus.files else 1
            self._workloads[corpus] = Workload(
                corpus, manifest.paths, contract, tally_files(contract, manifest.paths, workers)
            )
            about = {"ids": corpus.ids, "first_id": corpus.first_id, "records": corpus.records, "files": corpus.files}
            self.inputs.append(about | {"invalid": corpus.invalid, "first_sha256": manifest.files[0].sha256})
        return self._workloads[corpus]

    def forget(self, corpus: Corpus) -> None:
        """Give a large corpus's disk space back."""
        shutil.rmtree(self._workloads.pop(corpus).contract_file.parent)

    def reconcile_store(self, name: str, store: Store, expected: Tally) -> None:
        """Runs that stored the very same files, each checked against its hash here, share one comparison of rows."""
        view = store.view(FEED)
        readings = store.context.state.readings
        stored = [
            (p.skipped, p.totals, *(segment.file for segment in readings[p.reading].segments)) for p in view.parts
        ]
        key = (expected.events, expected.digest, *stored)
        if key in self._compared:
            for file in filter(None, (file for files in stored for file in files)):
                store.context.files.path(file)
        else:
            frames = (rows.drop("_batch", "_attempt") for rows in view.pieces({}))
            self._compared[key] = reconcile(expected, frames, view.totals(), private=True)
        self.reconciliations[name] = self._compared[key]
