"""How a fanned-out ingest spends its time, and where that says it stops gaining from more workers."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl
from distributed import Client

from lab.api import Store
from lab.cluster import dask
from lab.feeds.contract import Contract
from lab.pipeline.receive import Delivery


def stages(store: Store, client: Client, contract: Contract, paths: Sequence[Path]) -> pl.DataFrame:
    """Seconds for each file, one file at a time so that no stage overlaps another.

    The caller retains the bytes, a worker rehearses, and the caller decides and commits.
    """
    context, rows = store.context, []
    for path in paths:
        beginning = partial(dask.deliver, context, contract, Delivery(path), None)
        with dask.turns(context, client, dask.rehearse_delivery, [beginning]) as ready:
            began = time.perf_counter()
            turn = next(ready)
            received = time.perf_counter()
            dask.awaited(turn)
            rehearsed = time.perf_counter()
            dask.judge(context, contract, turn, follows_current=True)
            rows.append((received - began, rehearsed - received, time.perf_counter() - rehearsed))
    return pl.DataFrame(rows, schema=["receive_s", "rehearse_s", "commit_s"], orient="row")


def speedup(serial_s: float, parallel_s: float, workers: int) -> float:
    """A projection: batches a second, relative to one batch at a time, if no service is short of capacity.

    The stages overlap as a pipeline does, so the slower of the caller and the workers sets the pace.
    """
    return (serial_s + parallel_s) / max(serial_s, parallel_s / workers)
