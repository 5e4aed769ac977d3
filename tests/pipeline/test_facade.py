import json

import polars as pl
import pytest

import lab
from lab.store.retrying import Unreachable, retried


def test_every_public_name_can_be_imported():
    assert "Outcome" in lab.__all__
    assert all(getattr(lab, name) is not None for name in lab.__all__)


def test_a_store_says_what_waits_and_what_was_supplied(desk):
    applied, refused = desk.send("1,A,1"), desk.send("2,A,2", "3,Zoë,n/a")
    (batch,) = desk.store.waiting()
    assert (batch.id, desk.store.batch(applied.batch).status) == (refused.batch, "applied")
    assert desk.store.scan_problems(batch.id).collect()["line"].to_list() == [3]
    assert desk.store.supplied(batch.judged.id, 3).strip() == "3,Zoë,n/a,2026-01-15"


def test_a_job_is_unsent_until_it_is_dispatched(desk):
    job = desk.store.submit(desk.contract, desk.save("1,A,1"))
    assert desk.store.unsent() == [job.work] == desk.store.dispatch()
    assert desk.store.unsent() == []


@pytest.mark.embedded
def test_commits_and_files_are_those_on_disk(desk, location):
    desk.send("1,A,1")
    stored = [json.loads((location / "journal" / str(n)).read_text().partition("\n")[2]) for n in (1, 2, 3)]
    assert json.loads(json.dumps(desk.store.commits())) == stored
    assert desk.store.files() == sorted(path.name for path in (location / "files").iterdir())


def test_a_view_with_no_records_can_be_paged_and_compared(desk, who):
    desk.store.withdraw(desk.send("1,A,1").batch, **who)
    view = desk.store.view("pay")
    assert view.page({}, 0, 5).select(**view.lineage(view.parts)).is_empty()
    assert desk.store.diff("pay", "v1", "v1").records.is_empty()


def test_a_page_gives_the_rows_of_one_test_before_those_of_the_next(desk):
    desk.send("1,A,1", "2,B,1")
    desk.send("3,A,1", "4,B,1", "5,C,1")
    tests = [pl.col("account") == "B", pl.col("account") == "A"]
    assert desk.store.view("pay").page({}, 1, 9, tests)["id"].to_list() == ["4", "1", "3"]


@pytest.mark.parametrize(("limit_s", "left"), [("60", 0), ("0", 2)])
def test_a_request_is_repeated_only_within_the_limit(monkeypatch, limit_s, left):
    monkeypatch.setenv("LAB_PATIENCE_S", limit_s)
    failures = [Unreachable("away")] * 3

    def request():
        if failures:
            raise failures.pop()
        return "answered"

    if left:
        with pytest.raises(Unreachable):
            retried(request)
    else:
        assert retried(request) == "answered"
    assert len(failures) == left


def test_a_feed_whose_first_delivery_was_refused_says_why_it_has_no_totals(desk, caplog):
    refused = desk.send("1,A,n/a")
    assert desk.store.totals("pay").is_empty()
    assert f"(batch {refused.batch}) of pay is rejected" in caplog.text
