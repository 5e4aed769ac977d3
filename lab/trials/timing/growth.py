"""What a growing history costs, timed inside one process."""

import gc
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path

import polars as pl

from lab.api import Store
from lab.errors import LabError
from lab.store.ledger import now
from lab.trials.corpus import Corpus
from lab.trials.timing.bench import FEED, Bench, Workload


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def pair(turn: int, **actions: Callable[[], object]) -> dict[str, object]:
    """Time the actions back to back, taking turns to go first."""
    gc.collect()
    os.sync()
    times = {name: seconds(actions[name]) for name in list(actions)[:: -1 if turn % 2 else 1]}
    return {"round": turn + 1, **{name: times[name] for name in actions}}


def filled(bench: Bench, work: Workload) -> Store:
    store = Store(bench.place())
    store.ingest_all(work.contract, work.paths)
    return store


def into_history(bench: Bench, history: Corpus, records: int, rounds: int) -> pl.DataFrame:
    """New records into a large store and into an empty one. Each pair opens both anew, so nothing is cached."""
    location = filled(bench, bench.workload(history)).location
    expected, rows = bench.workload(history).expected, []
    for turn in bench.progress(range(rounds), f"into {history.records:,}"):
        work = bench.workload(history.part(history.records + 1 + turn * records, records))
        full, empty = Store(location), Store(bench.place())
        full.feeds()
        deliver = partial(Store.ingest, contract=work.contract, source=work.paths[0])
        rows.append(pair(turn, full_s=partial(deliver, full), empty_s=partial(deliver, empty)))
        bench.reconcile_store(f"{history.ids} ids, new records, round {turn + 1}", empty, work.expected)
        expected += work.expected
    bench.reconcile_store(f"{history.ids} ids, history and new records", Store(location), expected)
    shutil.rmtree(location)
    return pl.DataFrame(rows).with_columns(ids=pl.lit(history.ids))


def small_batches(bench: Bench, corpus: Corpus, rounds: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each batch's time as one store grows; then its last batches again, paired with the tenth onwards of another."""
    work = bench.workload(corpus)
    contract, old, young = work.contract, Store(bench.place()), Store(bench.place())
    start, last = work.paths[:-rounds], work.paths[-rounds:]
    each = [seconds(partial(old.ingest, contract, path)) for path in bench.progress(start, "small batches")]
    young.ingest_all(contract, start[-9:])
    rows = [
        pair(turn, old_s=partial(old.ingest, contract, path), young_s=partial(young.ingest, contract, path))
        for turn, path in enumerate(last)
    ]
    bench.reconcile_store(f"{corpus.ids} ids, {corpus.files:,} small batches", old, work.expected)
    shared = len(start[-9:]) + rounds
    size = corpus.records // corpus.files
    tail = bench.workload(corpus.part(corpus.records - shared * size + 1, shared * size))
    bench.reconcile_store(f"{corpus.ids} ids, {shared} small batches", young, tail.expected)
    ids = pl.lit(corpus.ids)
    series = pl.DataFrame({"wall_s": each}).with_row_index("batch", 1)
    return series.with_columns(ids=ids), pl.DataFrame(rows).with_columns(ids=ids)


def explaining(bench: Bench, year: Corpus, rounds: int) -> pl.DataFrame:
    """One account's June, in a store with that year of time-ordered batches and in one with ten years."""
    works = bench.workload(year), bench.workload(year.part(1, year.records * 10, year.files * 10))
    locations = [filled(bench, work).location for work in works]
    account, period = min(group for group in works[0].expected.totals if group[1].endswith("-06"))

    def explain(store: Store) -> None:
        answer = store.explain(FEED, {"account": account, "period": period})
        if (answer.count, answer.total) != works[0].expected.totals[account, period]:
            raise LabError(f"the explanation of {account} in {period} is not the oracle's")

    rows = []
    for turn in range(rounds):
        short, long = map(Store, locations)
        short.feeds(), long.feeds()
        rows.append(pair(turn, long_s=partial(explain, long), short_s=partial(explain, short)))
    return pl.DataFrame(rows).with_columns(ids=pl.lit(year.ids))


class Interrupted(BaseException):
    """Passes every handler of errors, as a kill would."""


def repeated_s(bench: Bench, work: Workload) -> float:
    """Stop an ingest just before the commit that would apply it, and time the delivery that must follow."""
    place, commits = bench.place(), count(1)

    def clock() -> datetime:
        if next(commits) == 3:  # received, validated, applied
            raise Interrupted
        return now()

    try:
        Store(place, clock=clock).ingest(work.contract, work.paths[0])
    except Interrupted:
        store = Store(place)
        if store.totals(FEED).is_empty():
            return seconds(partial(store.ingest, work.contract, work.paths[0]))
    raise LabError("the interruption did not come before the batch was applied")


def batch_sizes(bench: Bench, corpus: Corpus, files: list[int]) -> pl.DataFrame:
    """The same records in more and fewer batches."""
    rows = []
    for cut in bench.progress(files, "batch sizes"):
        work, store = bench.workload(replace(corpus, files=cut)), Store(bench.place())
        wall_s = seconds(partial(store.ingest_all, work.contract, work.paths))
        bench.reconcile_store(f"{corpus.records:,} records in {cut:,} batches", store, work.expected)
        shutil.rmtree(Path(store.location))
        rows.append((corpus.records // cut, wall_s, corpus.records / wall_s, repeated_s(bench, work)))
    return pl.DataFrame(rows, ["batch_records", "wall_s", "records_per_s", "repeated_s"], orient="row")
