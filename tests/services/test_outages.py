import pytest

DRILLS = {
    "kill a queue worker": "s3",
    "kill a Dask worker": "az",
    "crash PostgreSQL": "az",
    "crash RabbitMQ": "s3",
    "lose a COMMIT": "s3",
    "lose a COMMIT's answer": "az",
    "delay a COMMIT past its retry": "s3",
}
ON_BOTH = [(name, kind) for name in ("cut off the object store", "replace a blob") for kind in ("s3", "az")]


@pytest.fixture(scope="module")
def workload(services, tmp_path_factory):
    from lab.notebooks import drills

    return drills.OverlappingFiles.write(tmp_path_factory.mktemp("deliveries"), files=4, records=40)


@pytest.mark.parametrize(("name", "files"), [*DRILLS.items(), *ON_BOTH])
def test_an_outage_leaves_results_exact(services, workload, name, files):
    from lab.notebooks import drills

    result = drills.DRILLS[name](services, files, workload)
    assert (result.fired, result.exact) == (True, True)


def test_eight_workers_racing_on_overlapping_files_reconcile_exactly(services, tmp_path):
    from lab.notebooks import drills

    result = drills.race(services, "az", drills.OverlappingFiles.write(tmp_path, files=8, records=40))
    assert (result.fired, result.exact, result.unfinished) == (True, True, 0)


def test_a_drill_notices_a_missing_batch(services, workload):
    from lab import Store
    from lab.notebooks import drills

    store = Store(services.location())
    store.ingest_all(workload.contract, workload.paths[:-1])
    assert not drills.judged(store, workload, True).exact
