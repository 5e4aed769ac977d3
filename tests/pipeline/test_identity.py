from decimal import Decimal

import polars as pl
import pytest

from lab import Contract, ContractError, LabError, Store, thresholds
from lab.pipeline.settling import keys


def counts(outcome):
    names = ("accepted", "duplicates", "invalid", "conflicts", "withheld")
    return outcome.status, {name: getattr(outcome, name) for name in names if getattr(outcome, name)}


def test_the_same_bytes_under_another_name_add_an_attempt_and_no_effect(desk):
    first, again = desk.send("1,A,1.10", "2,A,2.20"), desk.send("1,A,1.10", "2,A,2.20")
    assert (again.batch, *counts(again)) == (first.batch, "duplicate", {"duplicates": 2})
    assert desk.store.attempts("pay")["outcome"].to_list() == ["applied", "duplicate"]
    assert desk.totals() == {"A": Decimal("3.30")}


@pytest.mark.parametrize("earlier", [("1,A,5", "9,A,1"), ("9,A,1", "1,A,5")])
@pytest.mark.parametrize("later", [("1,A,5.00", "2,A,7"), ("2,A,7", "1,A,5.00")])
def test_an_event_counts_once_whatever_the_order_of_either_file(desk, earlier, later):
    desk.send(*earlier)
    assert counts(desk.send(*later)) == ("applied", {"accepted": 1, "duplicates": 1})
    assert desk.totals() == {"A": 13}


def test_a_changed_payload_is_refused_with_both_values_and_takes_its_batch_with_it(desk):
    first = desk.send("1,A,12.50")
    outcome = desk.send("2,A,1", "1,A,125")
    assert counts(outcome) == ("rejected", {"conflicts": 1, "withheld": 1})
    assert (
        "file-2.csv, record 2 (line 3): event 1 was accepted from file-1.csv with amount 12.50 and now has 125.00. "
        f"If file-1.csv was wrong, ingest its whole correction with --supersedes {first.batch}. "
        'If files bring updates, set mode = "changes".'
    ) in outcome.reasons
    assert desk.totals() == {"A": Decimal("12.50")}


@pytest.mark.parametrize("apart", [False, True])
def test_under_a_key_only_declared_columns_are_compared_in_one_file_or_two(desk, apart):
    header, rows = "id,account,amount,day,note", ["1,A,1,2026-01-15,x", "1,A,1.0,2026-01-15,y"]
    files = [desk.save(row, header=header) for row in rows] if apart else [desk.save(*rows, header=header)]
    outcomes = desk.store.ingest_all(desk.contract, files)
    assert [sum(getattr(o, name) for o in outcomes) for name in ("accepted", "duplicates", "conflicts")] == [1, 1, 0]


def test_a_conflict_that_was_set_aside_does_not_register_its_payload(desk):
    desk.declare(policy="max_invalid = 1")
    desk.send("1,A,1")
    assert counts(desk.send("1,A,2", "2,A,4")) == ("applied", {"accepted": 1, "conflicts": 1})
    assert counts(desk.send("1,A,1", "3,A,8")) == ("applied", {"accepted": 1, "duplicates": 1})


def test_colliding_hashes_decide_nothing(desk, monkeypatch):
    real = keys.hashes
    monkeypatch.setattr(keys, "hashes", lambda records, contract: real(records, contract) & 0)
    assert counts(desk.send("b,A,1", "a,A,2")) == ("applied", {"accepted": 2})
    assert counts(desk.send("c,A,4", "aa,A,8", "a,A,2")) == ("applied", {"accepted": 2, "duplicates": 1})


def test_parts_of_a_composite_key_do_not_run_together(store):
    contract = Contract.parse('name = "k"\nkey = ["a", "b"]\n[columns]\na = {type = "text"}\nb = {type = "text"}')
    store.ingest(contract, pl.DataFrame({"a": ["x|", "x"], "b": ["y", "|y"]}))
    again = store.ingest(contract, pl.DataFrame({"a": ["x", "x"], "b": ["|y", "y"]}))
    assert counts(again) == ("applied", {"accepted": 1, "duplicates": 1})


def test_keys_are_compared_across_the_segments_of_large_files(store, tmp_path):
    contract = Contract.parse('name = "big"\nkey = ["id"]\n[columns]\nid = {type = "integer"}')
    rising = pl.DataFrame({"id": pl.int_range(1_200_000, eager=True)})
    first = store.ingest(contract, pl.concat([rising, rising.head(1)]))
    assert len(store.context.state.batches[first.batch].readings[0].segments) > 1
    assert counts(first) == ("applied", {"accepted": 1_200_000, "duplicates": 1})
    again = store.ingest(contract, pl.DataFrame({"id": [5, 1_199_999, 1_200_000]}))
    assert counts(again) == ("applied", {"accepted": 1, "duplicates": 2})


@pytest.mark.parametrize(
    ("ids", "indexed"),
    [
        ([3, -2, 0, 1, -1, 2], False),
        ([2**63 - n for n in (2, 4, 1, 3)], False),
        ([3, -2, 0, 1, -1, 0], True),
        ([3, -2, 0, 1, -1, 90], True),
        ([2**63 - 1, 0, 1, -(2**63)], True),
    ],
)
def test_a_run_of_numbers_in_any_order_needs_no_index_and_its_repeats_are_found(store, ids, indexed):
    contract = Contract.parse('name = "run"\nkey = ["id"]\n[columns]\nid = {type = "integer"}')
    with thresholds.tiny():
        first = store.ingest(contract, pl.DataFrame({"id": ids}))
        again = store.ingest(contract, pl.DataFrame({"id": [ids[2], 77, ids[0]]}))
    assert bool(store.context.state.batches[first.batch].readings[0].index) == indexed
    assert (first.accepted, again.accepted, again.duplicates) == (len(set(ids)), 1, 2)


@pytest.mark.parametrize("colliding", [False, True])
def test_large_files_with_no_key_or_order_are_compared_row_for_row(store, monkeypatch, colliding):
    columns = 'day = {type = "date"}\nn = {type = "decimal", scale = 2}\nnote = {type = "text", required = false}'
    contract = Contract.parse(f'name = "rows"\n[columns]\n{columns}\n[policy]\noverlap = "duplicate"')
    if colliding:
        monkeypatch.setattr(keys.Sieve, "_places", lambda self, rows: [0] * rows.height)

    def send(numbers):
        rows = [(f"2026-01-{n * 7 % 28 + 1:02}", str(n), "x" if n % 3 else None) for n in numbers]
        return store.ingest(contract, pl.DataFrame(rows, ["day", "n", "note"], orient="row"))

    with thresholds.tiny():
        first, second = send([*range(1, 60), 50]), send([50, 50, 50, *range(90, 50, -1)])
    assert store.context.state.batches[first.batch].readings[0].index is None
    assert counts(second) == ("applied", {"accepted": 32, "duplicates": 11})


def test_without_a_key_equal_rows_are_real_and_a_resaved_file_is_not(desk):
    desk.declare(key=False, policy='overlap = "new"')
    assert desk.send("x,A,4", "x,A,4", "y,A,1").accepted == 3
    resaved = desk.save("y,A,1.00", "x,A,4", "x,A,4", end="\r\n")
    assert counts(desk.store.ingest(desk.contract, resaved)) == ("duplicate", {"duplicates": 3})


@pytest.mark.parametrize(("choice", "total"), [("duplicate", 17), ("new", 22)])
def test_without_a_key_an_overlap_waits_for_a_choice(desk, who, choice, total):
    desk.declare(key=False)
    desk.send("x,A,5")
    held = desk.send("y,A,7", "x,A,5", "x,A,5")
    assert counts(held) == ("held", {"withheld": 3})
    assert desk.store.release(held.batch, **who).status == "held"
    assert desk.store.release(held.batch, overlap=choice, **who).status == "applied"
    assert desk.totals() == {"A": total}


def test_the_loser_of_a_race_settles_again_without_parsing_again(desk, location, before_commit):
    rival = desk.save("2,A,2", "3,A,4")
    fired = before_commit(desk.store, "Admitted", lambda: Store(location).ingest(desk.contract, rival))
    outcome = desk.send("1,A,1", "2,A,2")
    assert fired[0].accepted == 2
    assert counts(outcome) == ("applied", {"accepted": 1, "duplicates": 1})
    assert len(desk.store.context.state.batches[outcome.batch].attempts) == 1
    assert desk.totals() == {"A": 7}


def test_two_writers_of_one_file_apply_it_once(desk, location, before_commit):
    file = desk.save("1,A,1")
    before_commit(desk.store, "Admitted", lambda: Store(location).ingest(desk.contract, file))
    assert counts(desk.store.ingest(desk.contract, file)) == ("duplicate", {"duplicates": 1})
    assert desk.totals() == {"A": 1}


def test_a_changed_meaning_changes_nothing_and_says_to_replay(desk):
    desk.send("1,A,1")
    commit = desk.store.commit
    desk.declare(every="year")
    with pytest.raises(ContractError, match=r"differs from output version v1 of pay in its totals.*replay"):
        desk.send("2,A,1")
    with pytest.raises(LabError, match="not a file"):
        desk.store.ingest(desk.contract, desk.folder / "absent.csv")
    assert desk.store.commit == commit


def test_types_may_still_be_corrected_while_nothing_is_applied(desk):
    file = desk.save("1,A,1.005")
    assert desk.store.ingest(desk.contract, file).status == "rejected"
    assert desk.store.ingest(Contract.parse(desk.toml.replace("scale = 2", "scale = 3")), file).status == "applied"
    assert desk.totals() == {"A": Decimal("1.005")}


def test_a_repeat_is_found_in_any_of_many_small_batches(desk):
    for n in range(9):
        desk.send(f"z{n},A,1", f"a{n},A,1")
    outcome = desk.send("z0,A,1", "new,A,1", "a4,A,1", "z8,A,1")
    assert counts(outcome) == ("applied", {"accepted": 1, "duplicates": 3})


@pytest.mark.parametrize("merge_from", [1, 100])
def test_long_and_short_indexes_share_the_same_hashes(monkeypatch, merge_from):
    monkeypatch.setattr(thresholds, "LONG_INDEX_HASHES", merge_from)
    left, right = (pl.Series(side, dtype=pl.UInt64).to_numpy() for side in ([1, 5, 5, 2**63], [0, 5, 5, 7, 2**63]))
    assert sorted(set(keys.shared(left, right).tolist())) == [5, 2**63]
