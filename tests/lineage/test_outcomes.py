import pickle
from datetime import date
from decimal import Decimal
from xml.etree import ElementTree

import polars as pl
import pytest

from lab.errors import ContractError, NotFound
from lab.lineage import Options, ParquetSink, StepFailed, run, source

ORDERS = pl.DataFrame({"shop": ["a", "b", "a", "x", "a", "b"], "amount": ["5", "7", "oops", "1", "-2", "3"]})
SHOPS = pl.DataFrame({"shop": ["a", "b", "c"], "region": ["north", "south", "west"]})
AMOUNT = pl.col("amount")


def parsed(on_error, function=lambda row: {"amount": int(row["amount"])}):
    return source("orders", ORDERS).apply("parse", function, returns={"amount": pl.Int64}, on_error=on_error)


@pytest.fixture(scope="module")
def totals():
    placed = parsed("dead_letter").filter("sales", AMOUNT > 0).join("place", source("shops", SHOPS), "shop")
    return placed.aggregate("sum", "region", total=AMOUNT.sum()).run()


def test_every_item_has_one_outcome(totals):
    assert totals.result.rows() == [("north", 5), ("south", 10)]
    assert totals.outcomes().drop("branches").rows() == [
        ("orders", 0, "aggregated", "sum", None),
        ("orders", 1, "aggregated", "sum", None),
        ("orders", 2, "dead_lettered", "parse", "ValueError"),
        ("orders", 3, "consumed_without_emission", "place", "no match"),
        ("orders", 4, "filtered_out", "sales", None),
        ("orders", 5, "aggregated", "sum", None),
        ("shops", 0, "joined", "place", None),
        ("shops", 1, "joined", "place", None),
        ("shops", 2, "consumed_without_emission", "place", "no match"),
    ]
    assert totals.path("orders", 4) == ["orders", "parse", "sales"]
    assert totals.outcome("orders", 2) == "dead_lettered"
    assert totals.dead_letters["parse"].rows() == [
        ("a", "oops", "ValueError: invalid literal for int() with base 10: 'oops'")
    ]


def test_a_total_names_its_contributors_and_is_recomputed_from_them(totals):
    assert totals.contributors("result", 1).rows() == [("orders", 1), ("orders", 5), ("shops", 1)]
    assert totals.contributors("place", 0).rows() == [("orders", 0), ("shops", 0)]
    assert totals.columns("result") == {
        "region": [("shops", "region")],
        "total": [("orders", "amount"), ("orders", "shop")],
    }
    assert totals.prove("result", 1)


def test_a_proof_fails_when_a_value_rests_on_more_than_its_contributors():
    counter = iter(range(100))
    numbered = parsed("stop", lambda row: {"amount": next(counter)}).run()
    assert not numbered.prove("result", 3)


def test_health_counts_rows_that_ended_at_each_step(totals):
    health = {
        step.pop("step"): {k: v for k, v in step.items() if v} for step in totals.health().drop("kind").to_dicts()
    }
    assert health == {
        "orders": {"rows_in": 6, "rows_out": 6},
        "parse": {"rows_in": 6, "rows_out": 5, "dead_lettered": 1},
        "sales": {"rows_in": 5, "rows_out": 4, "filtered_out": 1},
        "shops": {"rows_in": 3, "rows_out": 3},
        "place": {"rows_in": 7, "rows_out": 3, "joined": 2, "consumed_without_emission": 2},
        "sum": {"rows_in": 3, "rows_out": 2, "aggregated": 3},
        "result": {"rows_in": 2, "rows_out": 2, "emitted": 2},
    }


def test_a_trail_says_where_the_rows_made_from_an_item_ended():
    big = source("orders", ORDERS).aggregate("count", "shop", n=pl.len()).filter("busy", pl.col("n") > 1).run()
    assert big.outcome("orders", 3) == "aggregated"
    assert big.reached("orders", [1, 3]).rows() == [
        (1, "result", 1, "emitted", None),
        (3, "busy", None, "filtered_out", None),
    ]


def test_a_function_that_raises_stops_the_run_by_default_and_nothing_is_delivered():
    delivered = []
    with pytest.raises(StepFailed, match="step parse failed: ValueError") as failure:
        run(source("other", SHOPS).sink("first", delivered.append), parsed("stop").sink("out", delivered.append))
    stopped = failure.value.run
    assert delivered == []
    assert stopped.outcome("orders", 2) == "error"
    assert stopped.unresolved().filter(source="orders").rows() == [("orders", n, "parse") for n in (0, 1, 3, 4, 5)]


def test_an_interrupted_run_still_tells_its_sinks_what_is_unresolved(tmp_path):
    def interrupt(row):
        raise KeyboardInterrupt

    by = (
        source("orders", ORDERS)
        .filter("known", pl.col("shop") != "x")
        .route("by", a=pl.col("shop") == "a", otherwise="b")
    )
    with pytest.raises(KeyboardInterrupt):
        run(
            by["a"].apply("slow", interrupt).sink("one"),
            by["b"].sink("two"),
            options=Options(sinks=[ParquetSink(tmp_path)]),
        )
    records = pl.read_parquet(tmp_path / "*" / "records-*.parquet")
    waiting = records.filter(outcome="unresolved").select("item", "step")
    assert waiting.rows() == [(0, "slow"), (1, "two"), (2, "slow"), (4, "slow"), (5, "two")]
    assert records.filter("terminal").select("item", "outcome").rows() == [(3, "filtered_out")]


def test_rows_are_not_emitted_until_their_sink_has_taken_them():
    def full(frame):
        raise OSError("disk full")

    with pytest.raises(StepFailed, match="step out failed: disk full") as failure:
        source("shops", SHOPS).sink("out", full).run()
    assert failure.value.run.unresolved()["item"].to_list() == [0, 1, 2]
    assert pickle.loads(pickle.dumps(failure.value)).facts == {"step": "out"}


def test_a_function_runs_once_for_each_row_even_when_a_later_step_fails():
    calls = []
    stream = source("shops", SHOPS).apply("note", lambda row: calls.append(row["shop"]) or {})
    with pytest.raises(StepFailed, match="step bad failed"):
        stream.map("bad", n=pl.col("shop").cast(pl.Int8)).map("after", m=1).run()
    assert calls == ["a", "b", "c"]


def test_a_function_s_result_is_not_rounded_to_fit():
    stream = source("shops", SHOPS).apply("f", lambda row: {"x": Decimal("1.005")}, returns={"x": pl.Decimal(9, 2)})
    with pytest.raises(StepFailed, match="cannot hold exactly"):
        stream.run()


@pytest.mark.parametrize(("policy", "kept"), [("block", "abcde"), ("drop_newest", "abde"), ("drop_oldest", "bcde")])
def test_a_full_queue_drops_by_its_policy(policy, kept):
    frame = pl.DataFrame({"name": list("abcde"), "tick": [0, 0, 0, 2, 2]})
    queued = source("in", frame).queue("q", capacity=2, policy=policy, arrival="tick").run()
    assert "".join(queued.result["name"]) == kept
    assert queued.outcomes().filter(outcome="dropped_by_backpressure").height == 5 - len(kept)


def test_an_as_of_join_names_the_rate_that_was_in_force():
    held = pl.DataFrame({"unit": ["USD", "JPY", "USD"], "day": [date(2026, 1, n) for n in (20, 4, 4)]})
    rates = pl.DataFrame({"currency": ["USD"] * 3, "on": [date(2026, 1, n) for n in (5, 2, 1)], "rate": [3, 2, 1]})
    stream = source("held", held).join_asof(
        "rate", source("rates", rates), {"day": "on"}, by={"unit": "currency"}, tolerance="5d"
    )
    valued = stream.run()
    assert valued.result["rate"].to_list() == [None, None, 2]
    assert valued.contributors("result", 2).rows() == [("held", 2), ("rates", 1)]


def test_links_stay_true_when_a_fused_query_is_split_among_threads():
    count = 400_000
    facts = pl.select(n=pl.int_range(count)).with_columns(k=pl.col("n") * 7919 % 1000)
    keys = pl.select(k=pl.int_range(1800) % 900, m=pl.int_range(1800))
    stream = source("facts", facts).filter("odd", pl.col("n") % 3 > 0).join("j", source("keys", keys), "k")
    found = run(stream.sink("rows"))
    for name, column in (("facts", "n"), ("keys", "m")):
        ends = found.reached(name).filter(outcome="emitted").sort("row")
        assert ends["item"].to_list() == found.result[column].to_list()


def test_the_drawing_shows_counts_and_keeps_names_as_text():
    drawn = source("<b>&", SHOPS).filter("f", pl.col("shop") == "a").run().draw()
    words = list(ElementTree.fromstring(drawn._repr_svg_()).itertext())
    assert {"<b>&", "2 filtered out", "1 emitted"} <= set(words)


def test_wrong_calls_name_their_cause(totals):
    with pytest.raises(NotFound, match="6 rows"):
        totals.history("orders", 6)
    with pytest.raises(NotFound, match="no step nothing"):
        totals.contributors("nothing", 0)
    with pytest.raises(ContractError, match="two steps are named m"):
        source("shops", SHOPS).map("m", a=1).map("m", b=1).run()
