"""Where an ingest's time and bytes go."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from lab.api import Store
from lab.feeds.reading import Reader
from lab.pipeline.intake.validate import Keys
from lab.pipeline.settling import versions
from lab.store import segments
from lab.store.entries import Segment
from lab.trials.corpus import Corpus
from lab.trials.timing import loads
from lab.trials.timing.bench import FEED, Bench
from lab.trials.timing.growth import filled


def stages(bench: Bench, corpus: Corpus) -> pl.DataFrame:
    """The pipeline's own stages run one after another. An ingest overlaps them, so it takes less than their sum."""
    work, store = bench.workload(corpus), Store(bench.place())
    contract, files = work.contract, store.context.files
    wall: Counter[str] = Counter()
    cpu: Counter[str] = Counter()

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        started = time.perf_counter_ns(), time.process_time_ns()
        yield
        wall[name] += time.perf_counter_ns() - started[0]
        cpu[name] += time.process_time_ns() - started[1]

    with stage("copy, hash and sync the artifact"), files.staged(work.paths[0]) as (scratch, artifact):
        files.keep(scratch, artifact)
    with stage("check the artifact again"):
        path = files.path(artifact)
    chunks, keys, running = iter(Reader(path, contract)), Keys(store.context, contract), versions.Running(contract)
    stored: list[Segment] = []
    while True:
        with stage("parse and validate"):
            chunk = next(chunks, None)
        if chunk is None:
            break
        with stage("key ranges and index"):
            keys.add(chunk.records, stored)
        with stage("write segments"):
            stored.append(
                Segment(file=segments.write_records(files, chunk.records, contract.key), records=0, first=0, last=0)
            )
        with stage("totals"):
            running.add(chunk.records)
    with stage("key ranges and index"):
        if (index := keys.index()) is not None:
            store.context.keys.put_index(index)
    with stage("totals"):
        if (totals := running.totals()) is not None:
            segments.write(files, totals)
    shutil.rmtree(Path(store.location))

    one = bench.workload(corpus.part(1, 1))
    fixed = loads.timed([loads.INGEST, "ingest", one.contract_file, *one.paths, "--store", bench.place()])
    rows = [("start-up and ledger (one record)", *fixed[:2]), *((n, wall[n] / 1e9, cpu[n] / 1e9) for n in wall)]
    return pl.DataFrame(rows, ["stage", "wall_s", "cpu_s"], orient="row").with_columns(ids=pl.lit(corpus.ids))


def footprint(bench: Bench, corpus: Corpus) -> pl.DataFrame:
    """Bytes a record. Whatever is not artifact, typed values, totals or index is charged to receipts and lineage."""
    store, spare = filled(bench, bench.workload(corpus)), Store(bench.place())
    context, view = store.context, store.view(FEED)
    readings = [context.state.readings[part.reading] for part in view.parts]

    def size(file: str | None, where: Store = store) -> int:
        return where.context.files.path(file).stat().st_size if file else 0

    def without_positions(file: str) -> str:
        values = segments.read(context.files, file).drop("_record", "_line")
        return segments.write_records(spare.context.files, values, view.contract.key)

    kinds = {
        "artifact": sum(store.batches(FEED)["size_bytes"]),
        "typed_values": sum(size(without_positions(s.file), spare) for reading in readings for s in reading.segments),
        "totals": sum(size(part.totals) for part in view.parts),
        "index": sum(size(reading.index) for reading in readings),
    }
    whole = sum(path.stat().st_size for path in Path(store.location).rglob("*") if path.is_file())
    kinds["lineage"] = whole - sum(kinds.values())
    for used in (store, spare):
        shutil.rmtree(Path(used.location))
    return pl.DataFrame(
        [{"ids": corpus.ids} | {f"{name}_bytes": held / corpus.records for name, held in kinds.items()}]
    )
