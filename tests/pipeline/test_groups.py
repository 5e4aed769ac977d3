"""Small files that are received and decided in groups give what they give one by one."""

import json
import random
from dataclasses import replace
from datetime import timedelta

import pytest

from lab import LabError, Store, thresholds


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(thresholds, "GROUP_FROM_FILES", 2)
    monkeypatch.setattr(thresholds, "GROUP_FILES", 4)
    monkeypatch.setattr(thresholds, "MERGE_BATCHES", 3)


@pytest.fixture
def transactions(store, monkeypatch):
    """How many commits each of the store's transactions has had."""
    sizes, append = [], store.context.ledger.append
    monkeypatch.setattr(store.context.ledger, "append", lambda rows: sizes.append(len(rows)) or append(rows))
    return sizes


def new_files(desk, count):
    return [desk.save(f"{number},a,1") for number in range(count)]


@pytest.mark.parametrize("seed", range(4))
def test_groups_give_what_single_files_give(desk, tmp_path, transactions, seed):
    chance, mode = random.Random(seed), ["events", "events", "changes", "replace"][seed]
    desk.declare(key=seed != 0, top=f'mode = "{mode}"')
    amounts = ["1", "1", "1", "1", "2", "bad"]
    files = [desk.save(*(f"{n},a,{chance.choice(amounts)}" for n in chance.sample(range(9), 2))) for _ in range(11)]
    files.insert(5, files[4])
    single = Store(tmp_path / "single")
    expected = [replace(single.ingest(desk.contract, file), commit=0) for file in files]
    assert [replace(each, commit=0) for each in desk.store.ingest_all(desk.contract, files)] == expected
    assert max(transactions) >= 8
    for ask in (Store.totals, Store.receipts):
        assert ask(desk.store, "pay").equals(ask(single, "pay"))
    assert desk.store.files() == single.files() and desk.store.check().is_empty()


def test_an_outcome_is_given_only_once_another_process_can_read_it(desk, location, transactions):
    found = desk.store.deliveries(desk.contract, new_files(desk, 8))
    for number, outcome in enumerate(desk.store.ingesting(desk.contract, found), 1):
        assert Store(location).totals("pay", as_of=outcome.commit)["records"].item() == number
    assert len(transactions) == 4


@pytest.mark.parametrize("kind", ["Received", "Decided"])
def test_a_group_that_loses_a_race_is_decided_again(desk, location, before_commit, kind):
    files, rival = new_files(desk, 4), desk.save("2,a,5")
    fired = before_commit(desk.store, kind, lambda: Store(location).ingest(desk.contract, rival))
    outcomes = desk.store.ingest_all(desk.contract, files)
    assert fired and [each.status for each in outcomes] == ["applied", "applied", "rejected", "applied"]
    assert desk.totals() == {"a": 8} and desk.store.attempts("pay").height == 5


def test_a_sweep_of_a_groups_waiting_files_loses_nothing(desk, location, monkeypatch):
    blobs, swept = desk.store.context.files.blobs, []
    keep = blobs.keep_all

    def after_a_sweep(*arguments):
        swept.append(swept or Store(location).sweep(older_than=timedelta(0)))
        keep(*arguments)

    monkeypatch.setattr(blobs, "keep_all", after_a_sweep)
    desk.store.ingest_all(desk.contract, new_files(desk, 4))
    assert swept and desk.totals() == {"a": 4} and desk.store.check().is_empty()


def test_an_error_leaves_the_earlier_files_applied_and_no_attempt_open(desk):
    source = "def transform(records):\n    return records.map('m', n=pl.col('id').cast(pl.Int64))\n"
    desk.declare(more=f"[transform]\nsource = {json.dumps(source)}")
    files = [desk.save(f"{id},a,1") for id in (1, 2, "x", 4)]
    with pytest.raises(LabError):
        desk.store.ingest_all(desk.contract, files)
    outcomes = desk.store.attempts("pay")["outcome"].to_list()
    assert outcomes[:2] == ["applied"] * 2 and outcomes[2].startswith("failed") and outcomes[3] == "failed: Abandoned"
    assert desk.totals() == {"a": 2} and not any(name.startswith("partial") for name in desk.store.files())


@pytest.mark.embedded
def test_a_copy_of_a_purged_file_in_a_group_is_purged_too(desk, who, holds):
    desk.store.purge("pay", batches=[desk.send("secret,a,1", "other,a,1").batch], **who)
    desk.store.ingest_all(desk.contract, [desk.save("other,a,1", "secret,a,1"), *new_files(desk, 2)])
    assert desk.totals() == {"a": 4} and not holds("secret")
