import io
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from lab import Refused, Store
from lab.store.findings import Control

NOW = timedelta(0)


def holders(store, secret):
    """The stored files, and the ledger, in which a text can be found, compressed or not."""
    blobs, found = store.context.files.blobs, []
    for blob in blobs.listing():
        content = blobs.fetch(blob.name).read_bytes()
        if content.startswith(b"PAR1"):
            content += repr(pl.read_parquet(io.BytesIO(content)).rows()).encode()
        found += [blob.name] * (secret.encode() in content)
    return found + ["ledger"] * (secret in repr(store.context.ledger.refresh().commits))


def test_a_purge_removes_values_everywhere_and_keeps_totals_and_decisions(desk, who):
    first = desk.send("secret-1,A,5", "secret-2,A,1")
    desk.send("secret-1,A,6", "secret-3,A,secret")
    desk.store.context.files.put(b"secret left by an interrupted attempt")
    cutoff = datetime.now(UTC)
    desk.send("other,A,2")
    assert "ledger" not in holders(desk.store, "secret") != []
    assert len(desk.store.purge("pay", before=cutoff, **who).batches) == 2
    assert holders(desk.store, "secret") == []
    answer = desk.store.explain("pay", {"account": "A"})
    assert (answer.total, answer.count, answer.records.height) == (8, 3, 1)
    assert answer.purged[0].startswith("2 records from file-1.csv")
    assert desk.store.decisions(first.batch)["status"].to_list() == ["applied", "purged"]
    assert desk.store.check().is_empty()
    with pytest.raises(Refused, match="cannot be recomputed"):
        desk.store.explain("pay", {"account": "A"}, prove=True)


@pytest.mark.parametrize("key", [True, False])
def test_a_repeat_is_still_recognised_and_does_not_restore_the_bytes(desk, who, key):
    desk.declare(key=key, policy='overlap = "duplicate"')
    desk.store.purge("pay", batches=[desk.send("secret,A,5").batch], **who)
    assert desk.send("secret,A,5").status == "duplicate"
    assert holders(desk.store, "secret") == []
    assert desk.send("secret,A,5.00", "new,A,1").duplicates == 1
    assert desk.send("secret,A,6").conflicts == key


def test_a_purge_respects_another_feeds_claim(desk, who):
    ours = desk.send("1,A,5")
    desk.declare(name="other")
    desk.send("1,A,5")
    assert len(desk.store.purge("pay", batches=[ours.batch], **who).shared) == 1
    assert desk.store.explain("other", {}, prove=True).total == 5


def test_another_feed_can_receive_bytes_that_were_purged(desk, who):
    desk.store.purge("pay", batches=[desk.send("1,A,5").batch], **who)
    desk.declare(name="other")
    desk.send("1,A,5")
    desk.store.sweep(older_than=NOW)
    assert desk.store.explain("other", {}, prove=True).total == 5


def test_a_replay_after_a_purge_is_incomplete(desk, who):
    desk.store.purge("pay", batches=[desk.send("1,A,5").batch], **who)
    desk.send("1,A,5", "2,A,1")
    result = desk.store.replay(desk.declare(every="year"), "v2")
    assert (result.accepted, result.complete, result.current) == (1, False, False)
    assert "purged" in result.reasons[0]
    with pytest.raises(Refused, match="would drop out of the totals for good"):
        desk.store.replay(desk.contract, "v2", promote=True)
    assert desk.totals() == {"A": 6}


def test_purging_by_age_spares_the_current_publication(desk, who):
    desk.declare(top='mode = "replace"')
    old, _ = desk.send("1,A,1"), desk.send("1,A,2")
    assert desk.store.purge("pay", before=datetime.now(UTC), **who).batches == [old.batch]


def test_a_sweep_removes_only_old_orphans(desk):
    desk.send("1,A,1")
    orphan = desk.store.context.files.put(b"named by nothing")
    assert desk.store.orphans()["name"].to_list() == [orphan]
    assert (desk.store.sweep(), desk.store.sweep(older_than=NOW)) == (0, 1)
    assert desk.store.orphans().is_empty() and desk.store.check().is_empty()


@pytest.mark.parametrize("kind", ["Received", "Validated", "Admitted"])
def test_a_writer_whose_files_are_swept_starts_again(desk, location, before_commit, kind):
    fired = before_commit(desk.store, kind, lambda: Store(location).sweep(older_than=NOW))
    assert desk.send("1,A,1").status == "applied"
    assert fired[0] > 0
    assert desk.store.check().is_empty()


def test_a_purge_during_an_attempt_leaves_none_of_its_records(desk, location, before_commit, who):
    def purge():
        return Store(location).purge("pay", before=datetime.now(UTC), **who)

    before_commit(desk.store, "Validated", purge)
    assert desk.send("secret,A,1").status == "rejected"
    assert holders(desk.store, "secret") == []


def test_a_purge_reaches_the_conflicts_of_other_batches_that_quote_it(desk, who):
    first, second = desk.send("1,secret-1,5"), desk.send("2,secret-2,5")
    refused = desk.send("1,A,5", "2,A,5")
    desk.store.purge("pay", batches=[first.batch], **who)
    messages = desk.store.problems(refused.batch)["message"]
    assert "since purged" in messages[0] and "secret-2" in messages[1]
    desk.store.discard(refused.batch, **who)
    desk.store.purge("pay", batches=[second.batch], **who)
    assert desk.store.problems(refused.batch)["value"].to_list() == ["A", "A"]
    # Only the totals keep them, as values of a `by` column.
    assert len(holders(desk.store, "secret")) == 2
    assert desk.store.check().is_empty()


def test_a_purge_does_not_shut_out_bytes_that_a_later_batch_still_holds(desk, who):
    desk.declare(top='mode = "replace"')
    first, second = (desk.send("1,A,1", control=Control(sequence=n)) for n in (1, 2))
    desk.store.purge("pay", batches=[second.batch], **who)
    assert desk.send("1,A,1", control=Control(sequence=1)).batch == first.batch
    assert desk.send("1,A,1", control=Control(sequence=3)).status == "duplicate"


def test_a_purge_leaves_no_index_that_can_be_turned_back_into_keys(desk, who):
    batch = desk.send("2,A,1", "1,A,1").batch
    index = desk.store.context.state.batches[batch].readings[0].index
    desk.store.purge("pay", batches=[batch], **who)
    assert index and index not in {blob.name for blob in desk.store.context.files.blobs.listing()}
    assert desk.send("3,A,1", "1,A,1").duplicates == 1


def test_a_purge_says_which_totals_stay(desk, who):
    standing, withdrawn = desk.send("1,A,1").batch, desk.send("2,B,1").batch
    desk.store.withdraw(withdrawn, **who)
    assert desk.store.purge("pay", batches=[withdrawn], **who).notes == []
    assert "The totals of 1 batch stay" in desk.store.purge("pay", batches=[standing], **who).notes[0]
