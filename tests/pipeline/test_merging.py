"""Merged files are only a quicker way to read, so a store with them must answer as one without."""

import pytest

from lab import Store, thresholds
from lab.pipeline.settling.settle import Settler

DOUBLE = """[transform]
source = "def transform(records): return records.map('double', amount=pl.col('amount') * 2)"
"""
QUERY = "SELECT id, amount, _batch, _record, _line FROM records ORDER BY ALL"


def deliver(desk, numbers):
    """Every batch repeats a record of the one before, so their lists of skipped records are the very same file."""
    rows = ([f"k{n - 1},A,1", f"k{n},A,1", f"own{n},Name {n}.,{n},2026-{n % 12 + 1:02}-01"] for n in numbers)
    return [desk.store.ingest(desk.contract, desk.save(*each, name=f"{each[1]}.csv")) for each in rows]


def answers(store, **choice):
    explained = (
        store.explain("pay", where, raw=True, prove=True, **choice) for where in ({"account": "A"}, {"id": "k3"})
    )
    frames = [store.totals("pay", **choice), store.records("pay", **choice), store.sql(QUERY, **choice)]
    return [frame.rows() for frame in (*frames, *(each.records for each in explained))]


@pytest.fixture
def merging(monkeypatch):
    return lambda: monkeypatch.setattr(thresholds, "MERGE_BATCHES", 4)


@pytest.mark.parametrize(("key", "more"), [(True, ""), (True, DOUBLE), (False, "")])
def test_merging_changes_no_answer_now_or_as_of_an_earlier_commit(desk, store, location, merging, who, key, more):
    desk.declare(key=key, policy="" if key else 'overlap = "duplicate"', more=more)
    outcomes = deliver(desk, range(1, 10))
    store.withdraw(outcomes[4].batch, **who)
    commits = outcomes[5].commit, store.commit
    before = [answers(store, as_of=commit) for commit in commits]
    merging()
    assert [(each.accepted, each.duplicates) for each in deliver(desk, [10, 11])] == [(2, 1)] * 2
    assert len(store.context.state.merges) == 2
    desk.store = Store(location)
    assert [answers(desk.store, as_of=commit) for commit in commits] == before
    again = desk.send("k2,A,1", "k7,A,1", "own5,Name 5.,5,2026-06-01")
    assert (again.accepted, again.duplicates) == (1, 2)
    assert desk.store.check().is_empty()


def test_a_long_history_is_totalled_from_a_few_files(desk, location, merging, monkeypatch):
    merging()
    deliver(desk, range(1, 14))
    store, opened = Store(location), []
    fetch = store.context.files.blobs.fetch
    monkeypatch.setattr(store.context.files.blobs, "fetch", lambda name: opened.append(name) or fetch(name))
    assert store.totals("pay")["total"].sum() == 14 + 91
    assert len(opened) == 2 + 3 + 1  # the contract and its shape, three merges, and the last batch


@pytest.mark.embedded
def test_a_purge_takes_the_merged_files_too_and_a_reader_from_before_it_goes_on(
    desk, store, location, merging, who, holds
):
    merging()
    outcomes = deliver(desk, range(1, 9))
    view = Store(location).view("pay")
    store.withdraw(outcomes[1].batch, **who)
    store.purge("pay", batches=[outcomes[1].batch], **who)
    assert view.totals({"period": "2026-04"})["total"].to_list() == [3]
    deliver(desk, [9])
    assert len(store.context.state.merges) == 2
    assert not holds("Name 2.") and holds("Name 3.")
    assert store.check().is_empty() and store.orphans().is_empty()


@pytest.mark.embedded
def test_a_merge_that_a_purge_overtakes_leaves_none_of_its_records(
    desk, store, location, merging, before_commit, who, holds
):
    merging()
    first, *_ = deliver(desk, [10, 20, 30])
    store.withdraw(first.batch, **who)
    fired = before_commit(store, "Merged", lambda: Store(location).purge("pay", batches=[first.batch], **who))
    deliver(desk, [40])
    assert fired and not holds("Name 10.")
    assert store.check().is_empty()


def test_a_withdrawal_settles_again_only_the_batches_that_share_its_records(desk, store, who, monkeypatch):
    first, second, *_ = deliver(desk, range(1, 7))
    settled, settle = [], Settler.settle
    monkeypatch.setattr(
        Settler, "settle", lambda self, one, *rest: settled.append(one.batch) or settle(self, one, *rest)
    )
    store.withdraw(first.batch, **who)
    assert settled == [second.batch] and desk.totals()["A"] == 6


def test_with_its_merged_files_lost_a_store_still_finds_repeats_and_reports_the_loss(desk, location, merging):
    merging()
    deliver(desk, range(1, 6))
    homes = {home for home, _ in desk.store.context.state.merged_into.values()}
    desk.store.context.files.blobs.delete(list(homes))
    desk.store = Store(location)
    again = desk.send("k2,A,1", "k3,A,1", "new,A,1")
    assert (again.accepted, again.duplicates, desk.totals()["A"]) == (1, 2, 7)
    assert desk.store.sql("SELECT count(*) FROM pay WHERE account = 'A'").item() == 7
    assert set(desk.store.check()["damaged"]) == homes
