from datetime import timedelta

import pytest

from lab import ContractError, LabError, Store
from lab.store.queue import MAX_DELIVERIES

NOW = timedelta(0)


def test_a_submitted_file_waits_and_a_repeated_notification_has_no_effect(desk):
    job = desk.store.submit(desk.contract, desk.save("1,A,1"))
    assert desk.store.batches("pay").select("status", "records").rows() == [("received", None)]
    assert (desk.store.dispatch(), desk.store.dispatch()) == ([job.work], [])
    desk.store.queue().send(job.work)
    assert [outcome.status for outcome in desk.store.work()] == ["applied", "duplicate"]
    assert (desk.totals(), desk.store.attempts("pay").height) == ({"A": 1}, 2)


def test_a_lost_notification_is_found_by_the_scan(desk):
    job = desk.store.submit(desk.contract, desk.save("1,A,1"))
    desk.store.dispatch()
    queue = desk.store.queue()
    queue.acknowledge(queue.receive())
    assert (desk.store.work(), desk.store.recover().notified) == ([], [])
    assert desk.store.recover(older_than=NOW).notified == [job.work]
    assert desk.store.work()[0].accepted == 1


def test_a_lease_hides_a_message_until_it_runs_out(store):
    store.queue().send("job")
    assert store.queue(lease_s=0).receive().work == "job"
    assert store.queue().receive().work == "job"
    assert store.queue().receive() is None


def test_a_worker_that_wakes_after_its_job_was_taken_over_adds_nothing(desk, location, before_commit):
    desk.store.submit(desk.contract, desk.save("1,A,1"))
    desk.store.dispatch()
    fired = before_commit(desk.store, "Admitted", lambda: Store(location).work())
    (late,) = desk.store.work(desk.store.queue(lease_s=0))
    assert (fired[0][0].status, late.status, desk.totals()) == ("applied", "duplicate", {"A": 1})


def test_an_interrupted_ingest_stays_visible_and_is_adopted(desk, location, before_commit):
    def interrupt():
        raise KeyboardInterrupt

    before_commit(desk.store, "Admitted", interrupt)
    with pytest.raises(KeyboardInterrupt):
        desk.send("1,A,1")
    later = Store(location)
    assert (later.attempts("pay")["outcome"].to_list(), desk.totals()) == ([None], {})
    later.recover(older_than=NOW)
    later.work()
    assert (later.attempts("pay")["outcome"].to_list(), desk.totals()) == ([None, "applied"], {"A": 1})


def test_a_message_that_always_fails_stops_no_other_and_is_given_up(desk):
    queue = desk.store.queue()
    queue.send("no such job")
    desk.store.submit(desk.contract, desk.save("1,A,1"))
    desk.store.dispatch()
    failures, fail = [], queue.fail
    queue.fail = lambda message: (failures.append(message), fail(message))
    with pytest.raises(LabError, match="no job"):
        desk.store.work(queue)
    assert (desk.totals(), len(failures), queue.receive()) == ({"A": 1}, MAX_DELIVERIES, None)


def test_submitting_a_correction_again_does_not_forget_what_it_supersedes(desk):
    wrong, right = desk.send("1,A,125"), desk.save("2,A,12")
    desk.store.submit(desk.contract, right, supersedes=wrong.batch)
    desk.store.submit(desk.contract, right)
    desk.store.dispatch()
    desk.store.work()
    assert desk.totals() == {"A": 12}


def test_a_feed_cannot_differ_from_another_only_in_case(desk):
    before = desk.send("1,A,1").commit
    desk.declare(name="Pay")
    with pytest.raises(ContractError, match="has a feed pay, and Pay differs only in case"):
        desk.send("2,A,1")
    assert desk.store.commit == before
