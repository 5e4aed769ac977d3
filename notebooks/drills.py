"""Outages that only a cluster can have. Each drill delivers overlapping files, harms something, and reconciles."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import obstore
from lab.notebooks.services import Kind, Services, dask
from obstore.store import from_url

from lab.api import Store
from lab.cluster.objects import FILES, Objects
from lab.errors import Damaged, LabError, StoreError
from lab.feeds.contract import Contract
from lab.pipeline import jobs
from lab.store import entries as e
from lab.store.state import State
from lab.trials.cluster.relay import Loss, Relay
from lab.trials.corpus import Corpus
from lab.trials.oracle import Tally, tally_files
from lab.trials.reconcile import reconcile

FEED = "adjustments"
TIMEOUT_S = 120
RACERS = 8
OPENS: dict[type, int] = {e.Started: 1, e.Decided: -1, e.Ended: -1}  # how an entry changes the number of open attempts

Workers = list[subprocess.Popen[bytes]]


@dataclass(frozen=True)
class OverlappingFiles:
    contract: Contract
    paths: list[Path]
    expected: Tally

    @classmethod
    def write(
        cls, folder: Path, files: int, records: int, *, repeated: float = 0.5, accounts: int = 50, seed: int = 0
    ) -> "OverlappingFiles":
        """Each file repeats a share of the one before, so the results are the same in any order."""
        step = records - int(records * repeated)
        corpus = Corpus(step * (files - 1) + records, seed=seed, accounts=accounts)
        parts = (corpus.part(1 + n * step, records).write(folder / str(n)) for n in range(files))
        paths = [part.paths[0].rename(folder / f"{n:03}.csv") for n, part in enumerate(parts)]
        expected = tally_files(corpus.contract(), corpus.write(folder / "each-once").paths)
        return cls(Contract.parse(corpus.contract()), paths, expected)


class DrillResult(NamedTuple):
    fired: bool  # the harm was seen to land
    exact: bool  # events and totals equal the oracle's, each batch was admitted once, and `lab check` finds nothing
    attempts: int
    unfinished: int  # attempts that failed or were killed


def judged(store: Store, workload: OverlappingFiles, fired: bool) -> DrillResult:
    agreed = reconcile(workload.expected, store.records(FEED), store.totals(FEED)).verdict == "pass"
    state = store.context.state
    once = sorted(admission.batch for admission in state.feeds[FEED].admissions) == sorted(state.batches)
    unfinished = sum((attempt.outcome or "failed").startswith("failed") for attempt in state.attempts.values())
    return DrillResult(fired, agreed and once and store.check().is_empty(), len(state.attempts), unfinished)


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"the drill made no progress in {TIMEOUT_S} s")
        time.sleep(0.01)


def busy(state: State) -> bool:
    return any(not attempt.outcome for attempt in state.attempts.values())


@contextmanager
def workers(services: Services, store: Store, count: int) -> Iterator[Workers]:
    """`lab worker` processes that have been polling for a moment."""
    name = f"drill-{time.time_ns()}"
    environment = os.environ | {"LAB_STORE": f"{store.location}&application_name={name}", "POLARS_MAX_THREADS": "1"}
    environment |= {"LAB_BROKER": services.broker()}
    command = [sys.executable, "-c", "from lab.cli import main; main(['worker'])"]
    polling = f"SELECT 1 FROM pg_stat_activity WHERE application_name = '{name}' AND query_start > backend_start + '1s'"
    with ExitStack() as stack:
        started = []
        for _ in range(count):
            started.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)))
            stack.callback(started[-1].kill)
        until(lambda: len(services.sql(polling)) == count)
        yield started


@contextmanager
def frozen(running: Workers) -> Iterator[None]:
    for process in running:
        process.send_signal(signal.SIGSTOP)
    yield
    for process in running:
        process.send_signal(signal.SIGCONT)


def enqueue(services: Services, store: Store, workload: OverlappingFiles, copies: int = 1) -> None:
    owed = [store.submit(workload.contract, path).work for path in workload.paths]
    with closing(store.broker(services.broker())) as queue:
        jobs.notify(store.context, queue, [job for job in owed for _ in range(copies)])


def done(store: Store) -> bool:
    return all(job.done for job in store.context.ledger.refresh().jobs.values())


def mid_attempt(store: Store, running: Workers, harm: Callable[[], object]) -> bool:
    """Do harm while an attempt is known to be open. Returns whether there was such a moment."""
    deadline = time.monotonic() + TIMEOUT_S
    while not done(store) and time.monotonic() < deadline:
        if busy(store.context.state):
            with frozen(running):
                if busy(store.context.ledger.refresh()):
                    harm()
                    return True
    return False


def kill_worker(services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """The broker alone brings the job back: nobody runs `recover`."""
    store = Store(services.location(kind))
    with workers(services, store, 1) as running:
        with frozen(running):
            enqueue(services, store, workload)
        fired = mid_attempt(store, running, running[0].kill)
    with closing(store.broker(services.broker())) as queue:
        until(lambda: (store.work(queue), done(store))[1])
    return judged(store, workload, fired and busy(store.context.state))


def restart(service: str, services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """The service crashes under two workers, which go on while it is down and must outlive the outage."""
    store = Store(services.location(kind))
    with workers(services, store, 2) as running:
        with frozen(running):
            enqueue(services, store, workload)
        server = services.server(service)
        fired = mid_attempt(store, running, server.stop)
        time.sleep(1)
        server.start()
        until(partial(done, store))
        survived = all(process.poll() is None for process in running)
    result = judged(store, workload, fired)
    return result._replace(exact=result.exact and survived)


def race(services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """Every job is announced twice, so workers race on the same file as well as on overlapping ones."""
    store = Store(services.location(kind))
    with workers(services, store, RACERS) as running:
        with frozen(running):
            enqueue(services, store, workload, copies=2)
        until(lambda: done(store) and not busy(store.context.state))
    steps = (sum(OPENS.get(type(entry), 0) for entry in commit.entries) for commit in store.context.state.commits)
    return judged(store, workload, max(accumulate(steps)) > 1)


def drop_commit(loss: Loss, services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """Every batch loses the connection as it is applied. Its caller must hear "applied", from its only attempt."""
    services.server("postgres")
    with Relay(services.ports["postgres"]) as relay:
        store, statuses = Store(services.location(kind, port=relay.port)), set()
        for path in workload.paths:
            relay.drop_commit("Admitted", loss)
            statuses.add(store.ingest(workload.contract, path).status)
        result = judged(store, workload, relay.fired == len(workload.paths))
    return result._replace(exact=result.exact and statuses == {"applied"} and result.attempts == len(workload.paths))


def cut_off_files(services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """An outage that outlasts all patience fails the jobs and applies nothing. `recover` then brings them back."""
    location = services.location(kind)
    enqueue(services, Store(location), workload)
    variable = {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_ENDPOINT"}[kind]
    with Relay(services.ports[kind]) as relay:
        through = os.environ[variable].replace(f":{services.ports[kind]}", f":{relay.port}")
        with mock.patch.dict(os.environ, {variable: through, "LAB_PATIENCE_S": "0"}):
            store = Store(location)
            store.check()
        with closing(store.broker(services.broker())) as queue:
            relay.cut = True
            refused = raises(StoreError, partial(store.work, queue))
            relay.cut = False
            refused &= store.totals(FEED).is_empty()
            store.recover(queue, older_than=timedelta(0))
            store.work(queue)
        result = judged(store, workload, relay.fired > 0)
    return result._replace(exact=result.exact and refused)


def replace_blob(services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    """An artifact becomes another valid file. It must be named and refused, and a redelivery must mend it."""
    store = Store(services.location(kind))
    first, other = workload.paths[:2]
    batch = store.submit(workload.contract, first).batch
    artifact, blobs = store.context.state.batches[batch].received.artifact, store.context.files.blobs
    assert isinstance(blobs, Objects)
    sound = store.check().is_empty()  # so that a copy of the good bytes, were one kept, would hide the harm
    obstore.put(from_url(blobs.url), FILES + artifact, other)
    fired = sound and blobs.fetch(artifact).read_bytes() == other.read_bytes()
    store.dispatch()
    noticed = raises(Damaged, store.work) and store.check()["damaged"].to_list() == [artifact]
    store.ingest_all(workload.contract, workload.paths)
    result = judged(store, workload, fired)
    return result._replace(exact=result.exact and noticed)


def kill_dask_worker(services: Services, kind: Kind, workload: OverlappingFiles) -> DrillResult:
    store = Store(services.location(kind))
    with dask(2) as client, ThreadPoolExecutor(1) as pool:
        # A worker's first task waits for its imports, so there is ample time to find it at work.
        ids = client.run(os.getpid)
        ingesting = pool.submit(store.ingest_all, workload.contract, workload.paths, scheduler=client)
        until(lambda: ingesting.done() or any(client.processing().values()))
        victim = next((address for address, tasks in client.processing().items() if tasks), None)
        if victim:
            os.kill(ids[victim], signal.SIGKILL)
        ingesting.result()
    return judged(store, workload, bool(victim))


def raises(kind: type[Exception], call: Callable[[], object]) -> bool:
    try:
        call()
    except kind:
        return True
    return False


DRILLS: dict[str, Callable[[Services, Kind, OverlappingFiles], DrillResult]] = {
    "kill a queue worker": kill_worker,
    "kill a Dask worker": kill_dask_worker,
    "crash PostgreSQL": partial(restart, "postgres"),
    "crash RabbitMQ": partial(restart, "rabbitmq"),
    "lose a COMMIT": partial(drop_commit, "request"),
    "lose a COMMIT's answer": partial(drop_commit, "answer"),
    "delay a COMMIT past its retry": partial(drop_commit, "late"),
    "cut off the object store": cut_off_files,
    "replace a blob": replace_blob,
    "race eight workers": race,
}
