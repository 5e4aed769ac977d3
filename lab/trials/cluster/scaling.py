"""How a fanned-out ingest spends its time, and where that says it stops gaining from more workers."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import obstore
import polars as pl
from distributed import Client

from lab.api import Store
from lab.cluster import dask, objects, workers
from lab.feeds.contract import Contract
from lab.trials.cluster.services import Kind, Services
from lab.trials.corpus import Corpus


def overlapping(folder: Path, files: int, records: int, seed: int) -> tuple[Contract, list[Path], int]:
    """A contract, files that each repeat the last tenth of the one before, and how many events they have."""
    step = records - records // 10
    corpus = Corpus(step * (files - 1) + records, seed=seed)
    parts = (corpus.part(1 + n * step, records).write(folder / str(n)) for n in range(files))
    paths = [part.paths[0].rename(folder / f"{n:03}.csv") for n, part in enumerate(parts)]
    return Contract.parse(corpus.contract()), paths, corpus.records


def upload(services: Services, kind: Kind, paths: Sequence[Path]) -> str:
    """Put files under a new prefix, as a supplier would, and return its URL."""
    services.server(kind)
    url = f"{kind}://lab/inbox-{secrets.token_hex(6)}/"
    for path in paths:
        obstore.put(objects.client_for(url), path.name, path)
    return url


def stages(store: Store, client: Client, contract: Contract, prefix: str) -> pl.DataFrame:
    """Seconds for each delivery under a prefix, one at a time so that no stage overlaps another.

    A worker fetches and retains it, the caller starts its attempt, a worker rehearses, and the caller commits.
    """
    found, rows = store.deliveries(contract, [prefix]), []
    cluster = workers.Workers(store.context, client)
    fanout = dask.Fanout(store.context, cluster, contract, found, None)
    for place in range(len(found)):
        began = time.perf_counter()
        cluster.room()
        arrival = fanout.fetch(place)
        sent = time.perf_counter()
        assert arrival.retained
        cluster.wait_for_one([arrival.retained])
        fetched = time.perf_counter()
        turn = fanout.start(arrival, [])
        started = time.perf_counter()
        cluster.wait_for_one([turn.rehearsed])
        rehearsed = time.perf_counter()
        (outcome,) = fanout.finish(turn)
        seconds = fetched - sent, sent - began + started - fetched, rehearsed - started
        rows.append((*seconds, time.perf_counter() - rehearsed, outcome.accepted))
    times = pl.DataFrame(rows, schema=["fetch_s", "start_s", "rehearse_s", "commit_s", "accepted"], orient="row")
    return times.with_columns(
        caller_s=pl.col("start_s") + pl.col("commit_s"), worker_s=pl.col("fetch_s") + pl.col("rehearse_s")
    )


def speedup(serial_s: float, parallel_s: float, workers: int) -> float:
    """A projection: batches a second, relative to one batch at a time, if no service is short of capacity.

    The stages overlap as a pipeline does, so the slower of the caller and the workers sets the pace.
    """
    return (serial_s + parallel_s) / max(serial_s, parallel_s / workers)
