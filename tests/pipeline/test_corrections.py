from datetime import UTC, date, datetime, timedelta

import pytest

from lab import NotFound, Refused, Store, thresholds
from lab.store.findings import Control

REPLACE = 'mode = "replace"'


def test_a_withdrawal_hands_events_to_the_next_batch_that_delivered_them(desk, who):
    first = desk.send("1,A,1", "2,A,2")
    desk.send("2,A,2")
    desk.store.replay(desk.declare(every="year"), "v2")
    before = desk.store.commit
    desk.store.withdraw(first.batch, **who)
    assert desk.origins(version="v1") == desk.origins(version="v2") == [("2", "file-2.csv", 1)]
    assert desk.store.batches("pay").select("status", "accepted").rows() == [("withdrawn", 0), ("applied", 1)]
    assert desk.store.explain("pay", {"account": "A"}, as_of=before, prove=True).total == 3


def test_a_withdrawal_hands_a_key_to_its_repeat_and_never_to_a_conflict(desk, who):
    desk.declare(policy="max_invalid = 1")
    first = desk.send("1,A,1")
    desk.send("1,A,2", "2,A,4")
    desk.send("1,A,1", "3,A,8")
    desk.store.withdraw(first.batch, **who)
    assert desk.totals() == {"A": 13}


def test_problems_follow_a_withdrawal_as_the_counts_do(desk, who):
    desk.declare(policy="max_invalid = 2")
    first = desk.send("1,A,1")
    heir, repeat, rival = desk.send("1,A,2", "2,A,x", "3,A,1"), desk.send("1,A,1", "4,A,1"), desk.send("1,A,3", "5,A,1")
    before = desk.store.commit
    assert desk.store.problems(heir.batch)["rule"].to_list() == ["conflict", "type"]
    assert desk.store.problems(repeat.batch).is_empty()

    desk.store.withdraw(first.batch, **who)
    assert desk.store.batches("pay")["conflicts"].to_list() == [0, 1, 0, 1]
    assert desk.store.problems(heir.batch)["rule"].to_list() == ["conflict", "type"]
    assert "has since been withdrawn" in desk.store.problems(heir.batch)["message"][0]
    assert desk.store.problems(repeat.batch).is_empty()
    (message,) = desk.store.problems(rival.batch)["message"]
    assert "accepted from file-3.csv with amount 1.00" in message
    assert desk.store.trace(rival.batch, record=1).records["reason"].to_list() == [message]
    assert "from file-1.csv" in desk.store.trace(rival.batch, record=1, as_of=before).records["reason"].item()


def test_a_withdrawn_file_sent_again_waits_for_a_release(desk, who):
    first = desk.send("1,A,1")
    desk.store.withdraw(first.batch, **who)
    assert (desk.send("1,A,1").status, desk.totals()) == ("held", {})
    desk.store.release(first.batch, **who)
    assert desk.totals() == {"A": 1}


def test_a_withdrawal_may_be_repeated_after_the_file_has_come_again(desk, who):
    first = desk.send("1,A,1")
    desk.store.withdraw(first.batch, **who)
    again = desk.send("1,A,1")
    desk.store.withdraw(first.batch, **who)
    assert (desk.store.commit, desk.totals()) == (again.commit, {})
    with pytest.raises(Refused, match="no effect to withdraw"):
        desk.store.withdraw(desk.send("2,A,x").batch, **who)


def test_a_correction_is_one_commit_and_may_be_repeated(desk):
    wrong = desk.send("1,A,125", "2,A,1")
    right = desk.send("1,A,12", "2,A,1", supersedes=wrong.batch)
    assert (desk.totals(as_of=right.commit - 1), desk.totals(as_of=right.commit)) == ({"A": 126}, {"A": 13})
    assert desk.send("1,A,12", "2,A,1", supersedes=wrong.batch).status == "duplicate"
    with pytest.raises(Refused, match="nothing to supersede"):
        desk.send("7,A,1", supersedes=wrong.batch)


def test_a_refused_correction_withdraws_nothing_until_it_is_released(desk, who):
    desk.declare(policy="records = [2, 9]")
    wrong = desk.send("1,A,125", "2,A,1")
    held = desk.send("1,A,12", supersedes=wrong.batch)
    assert desk.totals() == {"A": 126}
    desk.store.release(held.batch, **who)
    assert desk.totals() == {"A": 12}


def test_a_replacement_returns_to_earlier_content_only_by_release(desk, who):
    desk.declare(top=REPLACE)
    statuses = [desk.send(f"1,A,{amount}") for amount in ("1", "2", "2.00", "1")]
    assert [outcome.status for outcome in statuses] == ["applied", "applied", "duplicate", "held"]
    desk.store.release(statuses[-1].batch, **who)
    assert [desk.totals(publication=n)["A"] for n in (1, 2, 3)] == [1, 2, 1]
    with pytest.raises(NotFound, match="no publication 4"):
        desk.totals(publication=4)


def test_withdrawing_a_publication_takes_its_copies_and_restores_the_one_before(desk, who):
    desk.declare(top=REPLACE)
    _, second, _, _ = (desk.send(f"1,A,{amount}") for amount in ("1", "2", "2.0", "2.00"))
    desk.store.withdraw(second.batch, **who)
    assert desk.store.batches("pay")["status"].to_list() == ["applied", "withdrawn", "withdrawn", "withdrawn"]
    assert desk.totals() == {"A": 1}
    assert desk.store.explain("pay", {}, publication=2).caveats == ["Publication 2 of pay was withdrawn."]


@pytest.mark.parametrize(("kept", "status"), [(9, "applied"), (8, "held")])
def test_a_replacement_that_drops_over_a_tenth_is_held(desk, kept, status):
    desk.declare(top=REPLACE)
    desk.send(*(f"{n},A,1" for n in range(10)))
    assert desk.send(*(f"{n},A,1" for n in range(10 - kept, 20))).status == status


@pytest.mark.parametrize(
    ("choice", "status", "total", "complete"),
    [("reject", "rejected", 10, True), ("incomplete", "applied", 18, False), ("keep", "applied", 19, True)],
)
def test_the_contract_says_what_a_failed_record_does_to_a_replacement(desk, choice, status, total, complete):
    desk.declare(top=REPLACE, policy=f'on_failure = "{choice}"')
    desk.send(*(f"{n},A,1" for n in range(10)))
    assert desk.send("0,A,oops", *(f"{n},A,2" for n in range(1, 10))).status == status
    assert (desk.totals(), desk.store.publications("pay")["complete"][-1]) == ({"A": total}, complete)


def test_a_kept_value_keeps_its_own_lineage_through_replays_and_withdrawals(desk, who):
    desk.declare(top=REPLACE, policy='on_failure = "keep"')
    desk.send("1,A,1", "2,A,1")
    second = desk.send("2,A,2", "1,A,2")
    desk.send("1,A,x", "2,A,3")
    desk.send("1,A,y", "2,A,4")
    desk.store.replay(desk.declare(top=REPLACE, every="year"), "v2")
    assert desk.origins() == [("2", "file-4.csv", 2), ("1", "file-2.csv", 2)]
    desk.store.withdraw(second.batch, **who)
    assert desk.origins() == desk.origins(version="v1") == [("2", "file-4.csv", 2), ("1", "file-1.csv", 1)]
    assert desk.store.sql("SELECT sum(amount) FROM records").item() == 5
    assert desk.store.check().is_empty()


def test_effective_received_and_published_times_answer_different_questions(desk, location, who):
    today = [datetime(2026, 3, 2, tzinfo=UTC)]
    desk.store = Store(location, clock=lambda: today[0])
    desk.declare(top=REPLACE)
    desk.send("1,A,1", control=Control(business_date=date(2026, 3, 1)))
    today[0] += timedelta(days=2)
    held = desk.send("1,A,2", control=Control(business_date=date(2026, 3, 3), records=9))
    today[0] += timedelta(days=2)
    desk.store.release(held.batch, **who)
    assert [desk.totals(effective_on=date(2026, 3, day))["A"] for day in (2, 3)] == [1, 2]
    assert [desk.totals(received_by=datetime(2026, 3, day))["A"] for day in (3, 4)] == [1, 2]
    assert [desk.totals(as_of=datetime(2026, 3, day))["A"] for day in (5, 6)] == [1, 2]


def test_a_correction_is_measured_against_what_is_published(desk, who):
    desk.declare(top=REPLACE)
    whole = desk.send(*(f"{n},A,1" for n in range(10)))
    cut = desk.send("1,A,2", supersedes=whole.batch)
    assert "would drop 9 of 10" in cut.reasons[0]
    desk.store.discard(cut.batch, **who)
    small = desk.store.release(desk.send("1,A,3").batch, **who)
    assert desk.send("1,A,4", supersedes=small.batch).status == "applied"


def test_a_publication_that_is_the_latest_again_is_no_longer_held(desk, who):
    desk.declare(top=REPLACE)
    _, second, again = (desk.send(f"1,A,{amount}") for amount in (1, 2, 1))
    assert again.status == "held"
    desk.store.withdraw(second.batch, **who)
    assert desk.store.batches("pay").select("status", "accepted").rows() == [("applied", 1), ("withdrawn", 0)]
    repeat = desk.send("1,A,1")
    assert (repeat.status, repeat.duplicates, repeat.withheld) == ("duplicate", 1, 0)


def test_only_a_batch_that_is_open_can_be_superseded(desk, who):
    desk.send("1,A,1")
    with pytest.raises(NotFound, match="no batch is called misspelt"):
        desk.send("1,A,1", supersedes="misspelt")
    closed = desk.store.discard(desk.send("2,A,oops").batch, **who)
    with pytest.raises(Refused, match="nothing to supersede"):
        desk.send("2,A,2", supersedes=closed.batch)


@pytest.mark.parametrize("key", [True, False])
def test_a_correction_takes_the_copy_with_its_original(desk, key):
    desk.declare(key=key)
    wrong, copy = desk.send("1,A,125"), desk.send("1,A,125.00")
    right = desk.send("1,A,12", supersedes=wrong.batch)
    assert right.status == "applied"
    assert any(f"{copy.batch}) holds the same records, and is withdrawn too" in note for note in right.notes)
    assert desk.totals() == {"A": 12}


def test_a_replacement_in_which_another_key_fails_is_no_repeat(desk):
    desk.declare(top=REPLACE, policy='on_failure = "keep"')
    sound = [f"{n},A,1" for n in range(20)]
    desk.send("a,A,1", "b,A,2", *sound)
    desk.send("a,A,x", *sound)
    assert (desk.send("b,A,x", *sound).status, desk.totals()) == ("applied", {"A": 20})


def test_withdrawing_an_old_publication_leaves_kept_values_that_were_purged(desk, who):
    desk.declare(top=REPLACE, policy='on_failure = "keep"')
    first, second = desk.send("1,A,1", "2,A,1"), desk.send("1,A,2", "2,A,2")
    desk.send("1,A,x", "2,A,4")
    desk.store.purge("pay", batches=[second.batch], **who)
    desk.store.withdraw(first.batch, **who)
    assert desk.totals() == {"A": 6}


def test_a_repeat_of_the_publication_that_is_the_latest_again_is_a_duplicate(desk, who):
    desk.declare(top=REPLACE)
    sent = [desk.send(f"1,A,{amount}") for amount in ("1", "1.0", "2", "1.0")]
    desk.store.withdraw(sent[2].batch, **who)
    assert desk.store.batches("pay").select("status", "duplicates", "withheld").row(1) == ("duplicate", 1, 0)


def test_a_held_correction_stays_one_when_its_file_comes_again(desk, who):
    desk.declare(policy="records = [2, 9]")
    wrong = desk.send("1,A,1", "2,A,1")
    held = desk.send("3,A,5", supersedes=wrong.batch)
    desk.send("3,A,5")
    desk.store.release(held.batch, **who)
    assert desk.totals() == {"A": 5}


def test_a_corrections_record_stands_against_a_conflict_and_a_repeat(desk):
    desk.declare(policy="max_invalid = 1")
    wrong = desk.send("1,A,100")
    desk.send("1,A,999", "2,B,1")
    desk.send("1,A,100", "3,B,1")
    assert desk.send("1,A,110", supersedes=wrong.batch).accepted == 1
    assert desk.totals() == {"A": 110, "B": 2}


def test_a_correction_of_a_repeated_record_waits_for_the_first_deliverys_own(desk, store, who):
    first, second = desk.send("1,A,10", "2,A,20"), desk.send("2,A,20", "3,A,30")
    refused = desk.send("2,A,25", "3,A,35", supersedes=second.batch)
    assert (refused.status, desk.totals()) == ("rejected", {"A": 60})
    assert f"--supersedes {first.batch}" in str(refused)
    desk.send("1,A,10", "2,A,25", supersedes=first.batch)
    assert (store.retry(refused.batch, **who).status, desk.totals()) == ("applied", {"A": 70})


def test_a_held_correction_whose_message_comes_twice_is_still_one_when_retried(desk, store, who):
    desk.declare(key=False)
    wrong, path = desk.send("1,A,100"), desk.save("1,A,10")
    job = store.submit(desk.contract, path, control=Control(records=2), supersedes=wrong.batch)
    store.dispatch()
    store.queue().send(job.work)
    assert {outcome.status for outcome in store.work()} == {"held"}
    assert store.retry(job.batch, **who).status == "held"
    store.release(job.batch, **who)
    assert desk.totals() == {"A": 10}


@pytest.mark.parametrize("overlap", ["hold", "duplicate", "new"])
@pytest.mark.parametrize("second", ["2,A,50", "2,A,5"])
def test_with_no_key_a_reissued_file_is_held_and_its_advice_corrects_it(desk, store, overlap, second):
    desk.declare(key=False, policy=f'overlap = "{overlap}"')
    old = store.ingest(desk.contract, desk.save("1,A,100", "2,A,50", name="january.csv"))
    path = desk.save("1,A,10", second, name="january.csv")
    held = store.ingest(desk.contract, path)
    assert held.status == "held" and f"--supersedes {old.batch}" in held.reasons[0]
    store.ingest(desk.contract, path, supersedes=old.batch)
    assert desk.totals() == {"A": 10 + int(second[4:])}


def test_with_no_key_a_correction_is_held_while_another_batch_keeps_what_it_drops(desk, who):
    desk.declare(key=False, policy='overlap = "duplicate"')
    wrong, other = desk.send("1,A,100", "2,A,50"), desk.send("1,A,100", "3,B,7")
    held = desk.send("1,A,10", "2,A,50", supersedes=wrong.batch)
    assert held.status == "held" and other.batch in held.reasons[0]
    desk.store.release(desk.send("3,B,7", supersedes=other.batch).batch, **who)
    desk.store.retry(held.batch, **who)
    assert desk.totals() == {"A": 60, "B": 7}


@pytest.mark.parametrize("small_rows", [0, 100])
def test_a_file_that_continues_a_cut_one_is_held(desk, store, tmp_path, monkeypatch, small_rows):
    monkeypatch.setattr(thresholds, "SMALL_FILE_ROWS", small_rows)
    desk.declare(key=False, policy='overlap = "duplicate"')
    whole = b"day,id,account,amount\n2026-01-15,1,A,5\n2026-01-15,2,A,98765\n"
    (tmp_path / "cut.csv").write_bytes(whole[:-4])
    (tmp_path / "whole.csv").write_bytes(whole)
    cut, held = store.ingest_all(desk.contract, [tmp_path / "cut.csv", tmp_path / "whole.csv"])
    assert held.status == "held" and f"--supersedes {cut.batch}" in held.reasons[0]
    store.ingest(desk.contract, tmp_path / "whole.csv", supersedes=cut.batch)
    assert desk.totals() == {"A": 98770}


def test_superseding_a_rejected_file_closes_it_and_explanations_name_it(desk, store):
    rejected = desk.send("1,A,oops")
    desk.send("1,A,5", supersedes=rejected.batch)
    answer = store.explain("pay", {"account": "A"})
    assert store.batches("pay")["status"].to_list() == ["discarded", "applied"]
    assert rejected.batch in answer.corrections[0] and answer.caveats == []


def test_with_no_key_the_same_bytes_for_a_new_date_can_be_new_records(desk, store):
    desk.declare(key=False, policy='overlap = "new"')
    path = desk.save("1,A,5")
    for day in (1, 2, 2):
        store.ingest(desk.contract, path, control=Control(business_date=date(2026, 1, day)))
    assert desk.totals() == {"A": 10}


def test_a_held_file_can_be_compared_with_the_batch_that_it_would_supersede(desk, store):
    desk.declare(key=False)
    store.ingest(desk.contract, desk.save("1,A,100", "2,B,50", name="january.csv"))
    held = store.ingest(desk.contract, desk.save("1,A,10", "2,B,50", name="january.csv"))
    found = store.diff("pay", held.batch)
    assert found.totals.select("account", "change").rows() == [("A", -90)]
    assert found.records.select("side", "line").rows() == [("old", 2), ("new", 2)]


def test_a_decision_that_someone_else_has_made_is_named_and_stands(desk, store, who):
    held = desk.send("1,A,1", control=Control(records=2)).batch
    store.discard(held, actor="treasury", reason="a test file")
    for decide in (store.release, store.retry, store.discard):
        with pytest.raises(Refused, match="already discarded by treasury: a test file"):
            decide(held, **who)
    assert store.decisions(held)["status"].to_list() == ["held", "discarded"]
