import json
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from lab.trials.corpus import Corpus
from lab.trials.oracle import Oracle, tally_files
from lab.trials.reconcile import observations, reconcile, reconciled, undecided, verdict

CORPUS = Corpus(2000, files=2, accounts=5)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    paths = CORPUS.write(tmp_path_factory.mktemp("corpus")).paths
    return tally_files(CORPUS.contract(), paths), pl.scan_csv(paths, try_parse_dates=True).collect()


def totals(records):
    groups = records.group_by("account", period=pl.col("effective_at").dt.strftime("%Y-%m"))
    return groups.agg(total=pl.sum("amount"), records=pl.len())


def test_the_same_events_pass_in_any_order_and_split(sides):
    expected, records = sides
    result = reconcile(expected, (part.lazy() for part in records.reverse().iter_slices(700)), totals(records))
    assert repr(result) == "pass: 2,000 events and 60 totals equal the oracle's"
    assert len(json.dumps(result.observation)) < 500


def test_two_errors_that_cancel_in_the_grand_total_fail(sides):
    expected, records = sides
    wrong = totals(records).sort("period", "account").with_columns(pl.col("total") + pl.Series([5, -5] + [0] * 58))
    result = reconcile(expected, records, wrong)
    assert len(set(result.observation["totals"]["grand_total"].values())) == 1
    assert result.verdict == "fail"
    assert result.differences("totals")["account"].to_list() == ["A00001", "A00001", "A00002", "A00002"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda records: records[1:],
        lambda records: pl.concat([records, records[:1], records[:1]]),
        lambda records: records.with_columns(pl.col("event_id").replace({1: 2, 2: 1})),
        lambda records: records.with_columns(pl.col("effective_at") + pl.duration(microseconds=1)),
        lambda records: records.drop("unit"),
        lambda records: pl.DataFrame(),
    ],
)
def test_other_events_fail_although_every_total_is_right(sides, damage):
    expected, records = sides
    assert repr(reconcile(expected, damage(records), totals(records))).startswith("fail: the events differ")


def test_totals_that_are_left_out_fail(sides):
    assert reconcile(*sides, None).verdict == "fail"


def test_every_type_is_spelt_alike_on_both_sides_and_missing_is_not_zero():
    oracle = Oracle("""
        name = "f"
        columns.at = { type = "timestamp" }
        columns.ok = { type = "boolean" }
        columns.amount = { type = "decimal", scale = 3, required = false }
        totals = { by = ["ok"], sum = "amount" }
    """)
    oracle.deliver(b"at,ok,amount\n2000-01-01T00:00:00.5Z,true,100\n2000-01-01 00:00:00,true,-0.50\n")
    oracle.release(b"at,ok,amount\n2000-01-01T00:00:00.00001Z,false,\n")
    times = [datetime(2000, 1, 1, 0, 0, 0, micro, UTC) for micro in (500_000, 0, 10)]
    amounts = [Decimal("100.000"), Decimal("-0.500"), None]
    records = pl.DataFrame({"at": times, "ok": [True, True, False], "amount": amounts})
    sums = pl.DataFrame({"ok": [True, False], "total": ["99.500", None], "records": [2, 1]})
    assert reconcile(oracle.tally(), records, sums).verdict == "pass"
    assert reconcile(oracle.tally(), records, sums.fill_null("0")).verdict == "fail"
    missed = reconcile(oracle.tally(), records[:2], sums).differences("events")
    assert missed.rows() == [("oracle", "2000-01-01T00:00:00.000010Z", "false", None)]


def test_a_private_observation_holds_only_counts_and_digests(sides):
    expected, records = sides
    result = reconcile(expected, records[1:], totals(records[1:]), private=True)
    assert result.verdict == "fail"
    assert reconcile(expected, records, totals(records), private=True).verdict == "pass"
    assert f"{expected.totals_digest:x}" not in str(result.observation)
    assert {key for kind in result.observation.values() for side in kind.values() for key in side} == {"rows", "digest"}


def test_the_verdict_follows_the_saved_observation(sides):
    expected, records = sides
    saved = json.loads(json.dumps(reconcile(expected, records, totals(records)).observation))
    assert verdict(saved)[0] == "pass"
    saved["events"]["found"]["digest"] = "0"
    assert verdict(saved)[0] == "fail"


def test_no_events_and_no_opinion_are_unknown():
    assert reconcile(Oracle(CORPUS.contract()).tally(), pl.DataFrame(), pl.DataFrame()).verdict == "unknown"
    assert repr(undecided("cannot read")) == "unknown: cannot read"


def test_a_packs_table_gets_the_worst_of_its_verdicts(sides):
    expected, records = sides
    results = {"good": reconcile(expected, records, totals(records))}
    assert reconciled(observations(results))[0] == "pass"
    results["unread"] = undecided("cannot read")
    assert reconciled(observations(results))[:2] == ("unknown", "unread: cannot read")
    results["short"] = reconcile(expected, records[1:], totals(records[1:]))
    found, figure, failed = reconciled(observations(results))
    assert found == "fail" and figure.startswith("short: the events differ (2,000 expected, 1,999 found)")
    kept = json.loads(failed["differences"].item())["totals"]
    assert {row["account"] for row in kept} == {records["account"][0]}


def test_a_private_failure_keeps_no_row(sides):
    expected, records = sides
    table = observations({"short": reconcile(expected, records[1:], totals(records[1:]), private=True)})
    assert reconciled(table)[0] == "fail" and "differences" not in table.columns
