"""Outages as schedules of the fault bench; then those that it cannot stage, as they need workers that keep running."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from itertools import accumulate

import pytest
from lab.notebooks.outages import CLUSTER, WITH_BROKER, aimed
from lab.notebooks.overlapping import OverlappingFiles
from poor_link import PoorLink
from waiting import until

from lab import Store
from lab.errors import Damaged, StoreError
from lab.pipeline import jobs
from lab.store import entries as e
from lab.trials.faults import campaign
from lab.trials.faults.checks import judge
from lab.trials.reconcile import reconcile

FEED = "adjustments"
OPENS = {e.Started: 1, e.Decided: -1, e.Ended: -1}  # how an entry changes the number of open attempts


def test_a_commit_that_is_lost_in_any_way_is_applied_by_its_only_attempt(services):
    faults = {"a": "lose-request", "b": "lose-answer", "c": "delay", "late": "crash"}
    text = "; ".join(f"deliver {file} {fault}@{{db COMMIT}}" for file, fault in faults.items())
    (history,) = campaign.run(CLUSTER, [aimed(CLUSTER, text)])
    assert (judge(history).verdict, judge(history).why) == ("pass", "")
    assert [entry.text for entry in history.entries if entry.kind == "reply"] == [*["applied"] * 4, "sound"]
    last = [entry.reading for entry in history.entries if entry.kind == "reading"][-1]
    assert sorted(last.attempts) == [f"{file}.csv" for file in faults]


def test_submitted_work_outlasts_a_crashed_broker_and_a_killed_worker(services):
    text = "submit a; dispatch crash@ack; recover; submit b; dispatch; work kill@work; recover"
    (history,) = campaign.run(WITH_BROKER, [aimed(WITH_BROKER, text)])
    assert (judge(history).verdict, judge(history).why) == ("pass", "")


@pytest.fixture(scope="module")
def files(services, tmp_path_factory):
    return OverlappingFiles.write(tmp_path_factory.mktemp("deliveries"), files=4, records=40)


def is_exact(store, files):
    """Events and totals equal the oracle's, each batch was admitted once, and `lab check` finds nothing."""
    agreed = reconcile(files.expected, store.records(FEED), store.totals(FEED)).verdict == "pass"
    state = store.context.state
    once = sorted(admission.batch for admission in state.feeds[FEED].admissions) == sorted(state.batches)
    return agreed and once and store.check().is_empty()


def busy(state):
    return any(not attempt.outcome for attempt in state.attempts.values())


def done(store):
    return all(job.done for job in store.context.ledger.refresh().jobs.values())


@contextmanager
def workers(services, store, count):
    """`lab worker` processes that have been polling for a moment."""
    name = f"worker-{time.time_ns()}"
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
def frozen(running):
    for process in running:
        process.send_signal(signal.SIGSTOP)
    yield
    for process in running:
        process.send_signal(signal.SIGCONT)


def enqueue(services, store, files, copies=1):
    owed = [store.submit(files.contract, path).work for path in files.paths]
    with closing(store.broker(services.broker())) as queue:
        jobs.notify(store.context, queue, [job for job in owed for _ in range(copies)])


def harm_an_open_attempt(store, running, harm):
    def harmed():
        assert not done(store), "no attempt was seen to be open"
        if busy(store.context.state):
            with frozen(running):
                if busy(store.context.ledger.refresh()):
                    harm()
                    return True
        return False

    until(harmed)


def test_the_broker_alone_brings_back_the_job_of_a_killed_worker(services, files):
    store = Store(services.location("s3"))
    with workers(services, store, 1) as running:
        with frozen(running):
            enqueue(services, store, files)
        harm_an_open_attempt(store, running, running[0].kill)
    with closing(store.broker(services.broker())) as queue:
        until(lambda: (store.work(queue), done(store))[1])
    assert busy(store.context.state) and is_exact(store, files)


@pytest.mark.parametrize(("service", "kind"), [("postgres", "az"), ("rabbitmq", "s3")])
def test_workers_outlive_a_service_that_is_down_for_a_while(services, files, service, kind):
    store = Store(services.location(kind))
    with workers(services, store, 2) as running:
        with frozen(running):
            enqueue(services, store, files)
        server = services.server(service)
        harm_an_open_attempt(store, running, server.stop)
        time.sleep(1)
        server.start()
        until(lambda: done(store))
        assert [process.poll() for process in running] == [None, None]
    assert is_exact(store, files)


def test_eight_workers_racing_on_overlapping_files_reconcile_exactly(services, tmp_path):
    """Every job is announced twice, so workers race on the same file as well."""
    store, files = Store(services.location("az")), OverlappingFiles.write(tmp_path, files=8, records=40)
    with workers(services, store, 8) as running:
        with frozen(running):
            enqueue(services, store, files, copies=2)
        until(lambda: done(store) and not busy(store.context.state))
    state = store.context.state
    assert max(accumulate(sum(OPENS.get(type(entry), 0) for entry in commit.entries) for commit in state.commits)) > 1
    assert not [attempt for attempt in state.attempts.values() if attempt.outcome.startswith("failed")]
    assert is_exact(store, files)


def test_a_long_outage_of_the_object_store_applies_nothing_until_recovery(services, files, kind, monkeypatch):
    location = services.location(kind)
    enqueue(services, Store(location), files)
    variable = {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_ENDPOINT"}[kind]
    with PoorLink(services.ports[kind]) as link:
        with monkeypatch.context() as patch:
            patch.setenv(variable, os.environ[variable].replace(f":{services.ports[kind]}", f":{link.port}"))
            patch.setenv("LAB_PATIENCE_S", "0")
            store = Store(location)
            store.check()
        with closing(store.broker(services.broker())) as queue:
            link.cut = True
            with pytest.raises(StoreError):
                store.work(queue)
            link.cut = False
            assert link.fired and store.totals(FEED).is_empty()
            store.recover(queue, older_than=timedelta(0))
            store.work(queue)
        assert is_exact(store, files)


def test_a_replaced_blob_is_named_and_refused_and_a_redelivery_mends_it(services, files, kind):
    import obstore

    from lab.cluster.objects import FILES

    store, (first, other, *_) = Store(services.location(kind)), files.paths
    batch = store.submit(files.contract, first).batch
    artifact, blobs = store.context.state.batches[batch].received.artifact, store.context.files.blobs
    assert store.check().is_empty()  # so that a copy of the good bytes, were one kept, would hide the harm
    obstore.put(obstore.store.from_url(blobs.url), FILES + artifact, other)
    assert blobs.fetch(artifact).read_bytes() == other.read_bytes()
    store.dispatch()
    with pytest.raises(Damaged):
        store.work()
    assert store.check()["damaged"].to_list() == [artifact]
    store.ingest_all(files.contract, files.paths)
    assert is_exact(store, files)


def test_dask_repeats_the_task_of_a_killed_worker(services, files):
    from lab.notebooks.services import dask

    store = Store(services.location("az"))
    with dask(2) as client, ThreadPoolExecutor(1) as pool:
        # A worker's first task waits for its imports, so there is ample time to find it at work.
        ids = client.run(os.getpid)
        ingesting = pool.submit(store.ingest_all, files.contract, files.paths, scheduler=client)
        until(lambda: ingesting.done() or any(client.processing().values()))
        os.kill(ids[next(address for address, tasks in client.processing().items() if tasks)], signal.SIGKILL)
        ingesting.result()
    assert is_exact(store, files)


def test_a_missing_batch_is_not_exact(services, files):
    store = Store(services.location())
    store.ingest_all(files.contract, files.paths[:-1])
    assert not is_exact(store, files)
