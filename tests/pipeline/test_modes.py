"""Feeds of changes and of windows, and the holds that lead to them. test_properties.py has drawn histories."""

import json
from decimal import Decimal

import pytest

import lab
from lab.trials.audit import audit

CHANGES = {"top": 'mode = "changes"'}
ORDERED = CHANGES | {"more": '[changes]\norder = "day"\ndelete = { column = "account", values = ["gone"] }'}
WINDOW = {"top": 'mode = "window"', "more": '[window]\ncolumn = "day"', "key": False}


def january(*rows):
    """Each row is an id, an amount and a day. An amount of - is a delete."""
    cells = (row.split() for row in rows)
    return [f"{id},{'gone,' if amount == '-' else f'A,{amount}'},2026-01-{day:0>2}" for id, amount, day in cells]


def send(desk, *rows, **options):
    return desk.send(*january(*rows), **options)


def failed(desk, outcome):
    return {check.rule for check in desk.store.batch(outcome.batch).checks if check.action in ("hold", "reject")}


def test_a_trace_names_the_batch_that_retired_a_record(desk, store, who):
    desk.declare(**ORDERED)
    first, second = send(desk, "1 40 1", "2 5 1"), send(desk, "1 45 2", "2 - 2")
    late = send(desk, "1 50 3", "1 41 1", "2 6 1", "3 1 1")
    assert (second.accepted, late.status, late.conflicts) == (2, "rejected", 2)
    third = send(desk, "1 50 4", "1 47 3", "2 5 1")
    assert (third.accepted, third.replaced, third.duplicates) == (1, 1, 1)

    def ends(batch):
        return store.trace(batch.batch).records.select("outcome", "reason").rows()

    label = {each.batch: f"replaced by {each.file} (batch {each.batch})" for each in (second, third)}
    assert ends(first) == [("replaced", label[second.batch])] * 2
    assert ends(second) == [("replaced", label[third.batch]), ("accepted", "it deletes its key")]
    assert ends(third)[2] == ("duplicate", f"repeats record 2 of {first.file}")
    store.withdraw(second.batch, **who)
    assert ends(first) == [("replaced", label[third.batch]), ("accepted", None)]


def test_every_reader_leaves_retired_records_out(desk, store, tmp_path):
    desk.declare(**ORDERED)
    first = send(desk, "1 40 1", "2 5 1", "3 7 1", "3 7 1")
    send(desk, "1 45 2", "2 - 2")
    assert store.explain("pay", {"account": "A"}, prove=True).total == 52
    assert store.sql("SELECT id, amount FROM pay ORDER BY id").rows() == [("1", 45), ("3", 7)]
    assert desk.totals(as_of=first.commit) == {"A": 52}
    changed = store.diff("pay", {"as_of": first.commit}, {}).records
    assert changed.select("side", "share").rows() == [("old", 40), ("new", 45), ("old", 5)]
    assert store.export("pay").data.count(b"2026-01") == 2
    (tmp_path / "pay.toml").write_text(desk.toml)
    assert audit(store, tmp_path / "pay.toml").verdict == "pass"
    assert store.check().is_empty()


@pytest.mark.parametrize("mode", [CHANGES, WINDOW])
def test_correcting_an_old_batch_does_not_undo_a_later_one(desk, mode):
    desk.declare(**mode)
    first = send(desk, "1 40 1", "2 5 2", "3 9 2")
    send(desk, "2 5 2", "3 10 2")
    mended = send(desk, "1 41 1", "2 5 2", "3 9 2", supersedes=first.batch)
    assert (mended.status, mended.accepted, mended.replaced, desk.totals()) == ("applied", 1, 2, {"A": 56})


def test_old_records_come_back_only_under_a_new_date(desk, store, tmp_path):
    desk.declare(**CHANGES)
    old = desk.save(*january("1 40 1"))
    store.ingest(desk.contract, old)
    send(desk, "1 45 1")
    assert store.ingest(desk.contract, desk.save(*january("1 40 1"), end="\r\n")).status == "duplicate"
    assert desk.totals() == {"A": 45}
    (tmp_path / "control.json").write_text('{"business_date": "2026-02-02"}')
    store.ingest(desk.contract, old, control=tmp_path / "control.json")
    assert desk.totals() == {"A": 40}
    (tmp_path / "control.json").write_text('{"business_date": "2026-02-01"}')
    assert failed(desk, send(desk, "1 39 1", control=tmp_path / "control.json")) == {"late"}


def test_a_control_file_gives_a_window_its_dates(desk, tmp_path):
    desk.declare(**WINDOW)
    send(desk, "a 1 1", "b 2 3", "c 4 4", "d 8 9")
    (control := tmp_path / "control.json").write_text(
        json.dumps({"first_date": "2026-01-02", "last_date": "2026-01-10"})
    )
    assert failed(desk, send(desk, "a 1 1", "b 2 3", "c 4 4", control=control)) == {"control_dates"}
    send(desk, "b 2 3", "c 4 4", control=control)
    assert desk.totals() == {"A": 7}


def test_a_key_that_moves_into_a_window_counts_once(desk):
    desk.declare(**WINDOW | {"key": True})
    send(desk, "pending 50 2", "rent 700 1")
    send(desk, "pending 52 5", "tram 3 6")
    assert desk.totals() == {"A": 755}


def test_a_total_is_missing_once_its_only_amount_is_retired(desk):
    desk.declare(**CHANGES)
    desk.contract = lab.Contract.parse(desk.toml.replace("scale = 2", "scale = 2, required = false"))
    desk.send("1,A,5", "2,A,")
    desk.send("1,B,5")
    assert desk.store.totals("pay")["total"].to_list() == [None, 5]


@pytest.mark.parametrize("mode", [ORDERED, WINDOW | {"key": True}])
def test_a_purged_batch_loses_all_its_records_or_none(desk, store, who, mode):
    desk.declare(**mode)
    first, second = send(desk, "1 40 1", "2 5 2", "3 1 3"), send(desk, "3 2 4")
    store.purge("pay", batches=[first.batch], **who)
    with pytest.raises(lab.Refused, match="purged"):
        store.withdraw(second.batch, **who)
    assert failed(desk, send(desk, "1 41 5")) == {"purged"}
    desk.declare(**mode | {"policy": 'late = "apply"'})
    assert store.replay(desk.contract, "v2").current
    assert desk.totals() == {"A": 47}
    send(desk, "1 42 6", "2 6 6")
    assert desk.totals() == {"A": 50}
    assert store.check().is_empty()


def test_the_advice_for_a_patch_ends_in_the_right_total(desk, store, who):
    whole = send(desk, "1 40 3", "2 99 4", "3 25 5", "4 300 6")
    path = desk.save(*january("1 45 3"))
    held = store.ingest(desk.contract, path, supersedes=whole.batch)
    assert "It drops 3 of the 4 records" in held.reasons[0]
    assert "It is meant to correct" in store.view("pay").caveats[0]
    store.discard(held.batch, **who)
    store.replay(desk.declare(**CHANGES), "v2")
    store.release(store.ingest(desk.contract, path).batch, **who)
    assert (desk.totals(), store.view("pay").caveats) == ({"A": 469}, [])


def test_the_advice_for_reworded_records_ends_in_the_right_total(desk, store, who):
    desk.declare(key=False)
    send(desk, "BAKERY 4 2", "GROCER 31 9", "WAGES 900 12")
    held = send(desk, "Bakery 4 2", "Grocer 31 9", "Wages 900 12", "Cinema 11 20")
    assert failed(desk, held) == {"reworded"}
    store.replay(desk.declare(**WINDOW), "v2")
    store.retry(held.batch, **who)
    assert desk.totals() == {"A": 946}


def test_a_replay_into_windows_drops_no_records_unasked(desk, store, who):
    desk.declare(key=False)
    send(desk, "a 1 1", "b 2 2", "c 4 2")
    rest_of_the_day = send(desk, "d 8 2", "e 16 3")
    result = store.replay(desk.declare(**WINDOW), "v2")
    assert not result.current
    assert "middle of that day" in result.reasons[0]
    store.withdraw(rest_of_the_day.batch, **who)
    assert store.replay(desk.contract, "v2").current


def test_equal_records_under_another_title_may_be_another_accounts(desk, store, who):
    desk.declare(key=False)
    files = [desk.save("fee,A,5", header=f"Card {card}\nid,account,amount,day") for card in (1, 2, 3)]
    outcomes = [store.ingest(desk.contract, file) for file in files]
    assert [outcome.status for outcome in outcomes] == ["applied", "held", "held"]
    store.release(outcomes[1].batch, overlap="new", **who)
    store.release(outcomes[2].batch, overlap="duplicate", **who)
    assert desk.totals() == {"A": 10}


def test_another_currency_is_held(desk):
    outcomes = [desk.send(row) for row in ("1,A,$5.00", "2,A,6.00", "3,A,€7.00", "4,A,$8.00")]
    assert [failed(desk, outcome) for outcome in outcomes] == [set(), set(), {"currency"}, set()]


def test_purged_records_with_no_key_are_not_carried_into_a_version_with_one(desk, store, who):
    desk.declare(key=False)
    store.purge("pay", batches=[desk.send("1,A,5").batch], **who)
    with pytest.raises(lab.Refused, match="lacks purged batch"):
        store.replay(desk.declare(), "v2", promote=True)


def test_totals_say_what_was_set_aside_or_refused(desk, store, caplog):
    desk.send("1,A,x")
    assert store.totals("pay").is_empty()
    assert "is rejected and unresolved" in caplog.text
    desk.declare(policy="max_invalid = 1")
    desk.send("1,A,5", "2,A,9OO")
    assert desk.totals() == {"A": Decimal(5)}
    assert "These results lack 1 record of pay" in caplog.text


@pytest.mark.parametrize("mode", [CHANGES, ORDERED, WINDOW])
def test_a_version_may_be_filled_in_any_order(desk, store, mode):
    desk.declare(**mode)
    sent = [send(desk, "1 40 1", "2 5 2"), send(desk, "2 5 2", "3 1 3"), send(desk, "2 5 2", "3 2 4", "4 8 5")]
    for outcome in (sent[2], sent[0], sent[1]):
        store.replay(desk.contract, "v2", batches=[outcome.batch])
    assert [outcome.status for outcome in sent] == ["applied"] * 3
    assert desk.totals(version="v2") == desk.totals(version="v1") == {"A": 55}


def test_an_empty_window_deletes_its_days_once_released(desk, store, who, tmp_path):
    desk.declare(**WINDOW)
    send(desk, "a 1 1", "b 2 3")
    (control := tmp_path / "control.json").write_text('{"first_date": "2026-01-02", "last_date": "2026-01-10"}')
    store.release(send(desk, control=control).batch, **who)
    assert desk.totals() == {"A": 1}


@pytest.mark.parametrize("mode", [CHANGES, WINDOW | {"key": True}])
@pytest.mark.parametrize("days", [("1", "2", "wrong"), ("wrong", "2", "1")])
def test_a_correction_with_the_records_of_another_batch_is_its_copy(desk, store, who, mode, days):
    desk.declare(**mode)
    sent = {day: send(desk, f"1 {9 if day == 'wrong' else day} 1") for day in days}
    mended = send(desk, "1 1.00 1", supersedes=sent["wrong"].batch)
    assert (mended.status, mended.duplicates) == ("applied", 1)
    assert store.batch(mended.batch).copy_of.id == sent["1"].batch
    assert store.batch(sent["wrong"].batch).superseded_by.id == mended.batch
    last = [day for day in days if day != "wrong"][-1]
    assert desk.totals() == {"A": int(last)}
    assert any("brings none back" in note for note in mended.notes) == (last == "2")


def test_a_file_that_comes_again_says_that_its_records_stay_retired_and_how_to_bring_them_back(desk, store, tmp_path):
    desk.declare(**CHANGES)
    assert not send(desk, "1 1 1").notes + send(desk, "1 1 1").notes
    send(desk, "1 2 1")
    again = send(desk, "1 1 1")
    assert again.status == "duplicate" and "1 of its records was retired" in again.notes[0]
    (tmp_path / "control.json").write_text('{"sequence": 1}')
    assert send(desk, "1 1 1", control=tmp_path / "control.json").status == "applied" and desk.totals() == {"A": 1}


@pytest.mark.parametrize("mode", [CHANGES, WINDOW, {"top": 'mode = "replace"'}])
def test_a_queued_file_does_not_replace_one_that_came_after_it(desk, store, who, mode):
    desk.declare(**mode | {"key": True})
    older = store.submit(desk.contract, desk.save(*january("1 1 1")))
    send(desk, "1 2 1")
    store.dispatch()
    assert failed(desk, *store.work()) == {"overtaken"}
    assert store.retry(older.batch, **who).status == "held" and desk.totals() == {"A": 2}
    assert store.release(older.batch, **who).status == "applied" and desk.totals() == {"A": 1}


def test_a_queued_file_that_replaces_nothing_newer_is_applied(desk, store):
    desk.declare(**CHANGES)
    store.submit(desk.contract, desk.save(*january("1 1 1")))
    send(desk, "2 2 1")
    store.dispatch()
    assert [outcome.status for outcome in store.work()] == ["applied"]
