import gzip
import io
import zipfile
from dataclasses import replace
from datetime import date
from decimal import Decimal

import pytest

from lab.trials.corpus import Corpus, contract
from lab.trials.oracle import ModelDelivery, Oracle, Unreadable, streaming, tally_files

COLUMNS = """
[columns]
id = { type = "integer" }
amount = { type = "decimal", scale = 2 }
[totals]
sum = "amount"
"""
KEYED, KEYLESS = 'name = "f"\nkey = ["id"]' + COLUMNS, 'name = "f"' + COLUMNS
LENIENT = KEYED + '[policy]\nmax_invalid = "50%"'


def file(*rows, header="id,amount"):
    return "\n".join([header, *rows]).encode()


def held(oracle):
    return sorted((event["id"], event["amount"]) for event in oracle.events())


def test_a_repeat_has_one_effect_however_it_is_spelt():
    oracle = Oracle(KEYED)
    assert oracle.deliver(file("1,5", "1,5.0", "2,7")) == ModelDelivery("applied", 3, accepted=2, duplicates=1)
    assert oracle.deliver(file(" 5.00 ,+1", header="Amount,ID")) == ModelDelivery("duplicate", 1, duplicates=1)
    assert oracle.tally().totals == {(): (2, 12)}


def test_a_changed_payload_withholds_its_whole_file():
    oracle = Oracle(KEYED)
    oracle.deliver(file("1,5"))
    assert oracle.deliver(file("1,6", "2,7")) == ModelDelivery("rejected", 2, conflicts=1, withheld=1)
    assert held(oracle) == [(1, 5)]


def test_rows_that_differ_only_in_an_undeclared_cell_are_all_conflicts():
    assert Oracle(KEYED).deliver(file("1,5,a", "1,5,b", header="id,amount,note")).duplicates == 1


@pytest.mark.parametrize("row", ["2,1.005", "2,none", "2,", "2", "2,1,1", "2.5,1"])
def test_invalid_records_are_set_aside_up_to_the_limit(row):
    assert Oracle(LENIENT).deliver(file("1,5", row)) == ModelDelivery("applied", 2, accepted=1, invalid=1)
    assert Oracle(LENIENT).deliver(file("1,5", row, row)) == ModelDelivery("rejected", 3, invalid=2, withheld=1)


def test_a_header_that_ends_with_a_comma_asks_for_no_further_cell():
    assert Oracle(KEYED).deliver(file("1,5", "2,7,", header="id,amount,")).accepted == 2


def test_an_event_outlives_the_withdrawal_of_one_of_its_deliveries():
    oracle = Oracle(KEYED)
    oracle.deliver(file("1,5", "2,7"))
    oracle.deliver(file("2,7"))
    oracle.withdraw(file("1,5", "2,7"))
    assert held(oracle) == [(2, 7)]


def test_a_correction_supersedes_only_if_it_passes():
    oracle = Oracle(KEYED)
    oracle.deliver(file("1,5"))
    assert oracle.deliver(file("1,x"), supersedes=file("1,5")).status == "rejected"
    assert held(oracle) == [(1, 5)]
    assert oracle.deliver(file("1,6"), supersedes=file("1,5")).status == "applied"
    assert held(oracle) == [(1, 6)]


@pytest.mark.parametrize(("overlap", "ones"), [("duplicate", 3), ("new", 5)])
def test_keyless_overlap_is_held_until_somebody_chooses(overlap, ones):
    oracle = Oracle(KEYLESS)
    assert oracle.deliver(file("1,5", "1,5")).accepted == 2
    assert oracle.deliver(file("1,5.0", "1,5")).status == "duplicate"
    assert oracle.deliver(file("1,5", "1,5", "1,5")).status == "held"
    oracle.release(file("1,5", "1,5", "1,5"), overlap)
    assert held(oracle) == [(1, 5)] * ones


def test_a_replacement_revises_values_and_holds_a_drop_or_a_return():
    oracle = Oracle('mode = "replace"\n' + KEYED)
    files = [file("1,5", "2,7"), file("1,6", "2,7"), file("2,7", "1,6"), file("1,6"), file("1,5", "2,7")]
    assert [oracle.deliver(each).status for each in files] == ["applied", "applied", "duplicate", "held", "held"]
    assert held(oracle) == [(1, 6), (2, 7)]


@pytest.mark.parametrize("rows", [(), ("1,0", "2,0")])
def test_an_empty_or_all_zero_file_is_held(rows):
    assert Oracle(KEYED).deliver(file(*rows)).status == "held"


def test_periods_and_local_times_follow_the_contracts_zone():
    oracle = Oracle('timezone = "Europe/Paris"\n' + contract(max_invalid=2))
    times = ["2026-01-31T23:30:00Z", "2026-01-31T23:30:00", "2026-03-29T02:30:00", "2026-10-25T02:30:00"]
    rows = [f"{number},A,{number},cent,{time}" for number, time in enumerate(times, 1)]
    assert oracle.deliver(file(*rows, header="event_id,account,amount,unit,effective_at")).invalid == 2
    assert oracle.tally().totals == {("A", "2026-02"): (1, 1), ("A", "2026-01"): (1, 2)}


def test_a_column_per_currency_becomes_a_record_per_rate():
    oracle = Oracle("""
        name = "rates"
        file.unpivot = { names = "currency", values = "rate" }
        columns.date = { type = "date" }
        columns.currency = { type = "text" }
        columns.rate = { type = "decimal", scale = 4, null = ["N/A"] }
    """)
    oracle.deliver(file("2026-01-02,1.1,N/A,", header="Date,USD,CYP,"))
    assert oracle.events() == [{"date": date(2026, 1, 2), "currency": "USD", "rate": Decimal("1.1")}]


def test_gzip_and_zip_hold_the_same_events():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", file("1,5"))
    oracle = Oracle(KEYED)
    assert oracle.deliver(gzip.compress(file("1,5"))).accepted == oracle.deliver(packed.getvalue()).duplicates == 1


@pytest.mark.parametrize(
    "data",
    [b"id;amount\n1;1.000", b"id,sum\n1,5", file("1,5%"), file('1,"5'), b"\xff\xfe", b""],
)
def test_the_oracle_does_not_guess_at_other_formats(data):
    with pytest.raises(Unreadable):
        Oracle(KEYED).deliver(data)


def test_the_oracle_does_not_ignore_a_setting_or_a_transformation():
    with pytest.raises(Unreadable, match="language"):
        Oracle(KEYED + '[file]\nlanguage = "de"')
    with pytest.raises(Unreadable, match="transformation"):
        Oracle(KEYED + '[transform]\nfile = "double.py"').tally()


@pytest.mark.parametrize(("ids", "workers"), [("integer", 1), ("uuid", 3)])
def test_streaming_agrees_with_the_ordinary_oracle(tmp_path, monkeypatch, ids, workers):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1000)
    corpus = Corpus(3000, files=2, accounts=20, ids=ids, invalid=0.05, per_year=1000)
    paths = corpus.write(tmp_path).paths
    with paths[1].open("ab") as last:
        last.write(b"\n9001, A00001,+07,cent,2026-01-31T23:30:00-01:00\r\n9002,A00001,1,cent,2028-02-29T00:00:00Z")
    oracle = Oracle(corpus.contract(max_invalid="10%"))
    assert [oracle.deliver(path).status for path in paths] == ["applied", "applied"]
    assert tally_files(corpus.contract(), paths, workers) == replace(oracle.tally(), lines=None)
