import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

import lab
from lab.cli import main
from lab.lineage import FAST
from lab.pipeline.derived.finding import reached

HOLDINGS = """
name = "holdings"
key = ["id"]
[columns]
id = { type = "integer" }
owner = { type = "text" }
currency = { type = "text" }
amount = { type = "decimal", scale = 2 }
"""
RATES = """
name = "rates"
mode = "replace"
key = ["currency"]
[columns]
currency = { type = "text" }
rate = { type = "decimal", scale = 4 }
"""
HEADER = "id,owner,currency,amount\n"
VALUE = """
def calculate(holdings, rates):
    held = holdings.filter("open", pl.col("amount") != 0).join("rate", rates, "currency", how="left")
    valued = held.convert("euro", "amount", per="rate", into="value", scale=2, rounding="half_even")
    return valued.aggregate("sum", "owner", value=pl.col("value").sum())
"""


@pytest.fixture
def store(tmp_path):
    return lab.Store(tmp_path / "store")


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(contract, name, text):
        (tmp_path / name).write_text(text)
        outcome = store.ingest(lab.Contract.parse(contract), tmp_path / name)
        assert outcome.status == "applied"
        return outcome.batch

    return deliver


@pytest.fixture
def batches(deliver):
    return [
        deliver(HOLDINGS, "a.csv", HEADER + "1,ada,USD,10.00\n2,bob,XXX,5.00\n3,ada,USD,0\n"),
        deliver(HOLDINGS, "b.csv", HEADER + "1,ada,USD,10.00\n\n4,ada, JPY ,300\n5,bob,USD,1.25\n"),
        deliver(RATES, "monday.csv", "currency,rate\nGBP,0.8\nUSD,1.25\nJPY,150\n"),
    ]


def test_a_value_is_explained_down_to_bytes_after_its_inputs_have_moved_on(store, deliver, batches):
    store.calculate("value", python=VALUE)
    deliver(RATES, "tuesday.csv", "currency,rate\nGBP,0.8\nUSD,2\nJPY,100\n")
    store.withdraw(batches[0], actor="ops", reason="wrong file")
    assert store.calculate("value", python=VALUE).id == "value@2"

    first = lab.Store(store.location).calculation("value@1")
    assert first.result.rows() == [("ada", Decimal("10.00")), ("bob", None)]
    answer = first.explain({"owner": "ada"}, raw=True, prove=True)
    assert answer.proved and answer.count == 4
    assert answer.records.select("feed", "publication", "batch", "file", "record", "line", "raw").rows() == [
        ("holdings", None, batches[0], "a.csv", 1, 2, b"1,ada,USD,10.00"),
        ("holdings", None, batches[1], "b.csv", 2, 4, b"4,ada, JPY ,300"),
        ("rates", 1, batches[2], "monday.csv", 2, 3, b"USD,1.25"),
        ("rates", 1, batches[2], "monday.csv", 3, 4, b"JPY,150"),
    ]
    second = store.calculation("value").explain({"owner": "ada"}, prove=True)
    assert second.rows["value"].to_list() == [Decimal("8.00")]
    assert second.records["file"].to_list() == ["b.csv", "b.csv", "tuesday.csv", "tuesday.csv"]


def test_an_earlier_publication_or_commit_can_be_pinned(store, deliver, batches):
    before, first = store.commit, store.calculate("value", python=VALUE)
    deliver(RATES, "tuesday.csv", "currency,rate\nGBP,0.8\nUSD,2\nJPY,100\n")
    by_number = store.calculate("old", python=VALUE, inputs={"rates": {"feed": "rates", "publication": 1}})
    assert by_number.inputs["rates"].batches == (batches[2],)
    assert by_number.result.equals(first.result)
    assert store.calculate("then", python=VALUE, as_of=before).result.equals(first.result)


def test_a_delivery_during_a_calculation_does_not_enter_it(store, batches, tmp_path):
    (tmp_path / "late.csv").write_text("currency,rate\nGBP,0.8\nUSD,2\nJPY,100\n")
    during = (
        f"import lab\nlab.Store({str(store.location)!r}).ingest(lab.Contract.parse({RATES!r}), "
        f"{str(tmp_path / 'late.csv')!r})\n"
    )
    made = store.calculate("value", python=during + VALUE)
    assert store.view("rates").publication == 2
    assert (made.inputs["rates"].publication, made.result["value"][0]) == (1, Decimal("10.00"))


def test_calculating_again_with_nothing_changed_stores_nothing(store, batches):
    first, commit = store.calculate("value", python=VALUE), store.commit
    assert (store.calculate("value", python=VALUE).id, store.commit) == (first.id, commit)


def test_a_stale_input_can_be_refused(store, batches, tmp_path):
    later = lab.Store(store.location, clock=lambda: datetime.now(UTC) + timedelta(days=3))
    with pytest.raises(lab.Refused, match="rates is stale"):
        later.calculate("value", python=VALUE, inputs={"rates": {"feed": "rates", "max_age": timedelta(days=2)}})
    assert store.calculations().is_empty()
    (tmp_path / "value.py").write_text(VALUE)
    words = ["calculate", "value", str(tmp_path / "value.py"), "--store", str(store.location), "--max-age"]
    assert [main([*words, limit]) for limit in ("rates=0m", "rates=soon", "rates=2d")] == [1, 2, 0]


def test_sampling_never_thins_a_stored_lineage(store, batches):
    made = store.calculate("value", python=VALUE, options=FAST)
    assert made.outcomes().select("input", "record", "outcome").rows() == [
        ("holdings", 1, "aggregated"),
        ("holdings", 2, "aggregated"),
        ("holdings", 3, "filtered_out"),
        ("holdings", 2, "aggregated"),
        ("holdings", 3, "aggregated"),
        ("rates", 1, "consumed_without_emission"),
        ("rates", 2, "joined"),
        ("rates", 3, "joined"),
    ]


def test_a_record_is_traced_to_the_rows_it_reached_or_to_where_it_stopped(store, batches):
    store.calculate("value", python=VALUE)
    ada, bob = '{"owner":"ada","value":"10.00"}', '{"owner":"bob","value":null}'
    assert reached(store.context, "rates", batches[2]).select("record", "outcome", "step", "values").rows() == [
        (1, "consumed_without_emission", "rate", None),
        (2, "emitted", "result", ada),
        (2, "emitted", "result", bob),
        (3, "emitted", "result", ada),
    ]
    assert reached(store.context, "holdings", batches[0], [3]).rows() == [
        ("value@1", "holdings", "v1", 3, "filtered_out", "open", None, None, None)
    ]
    assert reached(store.context, "holdings", batches[1], [1]).is_empty()  # a duplicate never entered


def test_one_of_several_rows_made_from_a_record_is_explained_and_proved(store, deliver):
    split = "[transform]\nsource = '''\ndef transform(r):\n    return r.map('m', owner=pl.col('owner').str.split('+')).explode('e', 'owner')\n'''"  # noqa: E501
    deliver(HOLDINGS + split, "a.csv", HEADER + "1,ada+bob,USD,10.00\n2,bob,USD,1.00\n")

    def shares(holdings, share):
        owed = holdings.map("part", amount=pl.col("amount") * Decimal(share))
        return {"owed": owed.aggregate("sum", "owner", amount=pl.col("amount").sum()), "parts": owed}

    made = store.calculate("shares", shares, parameters={"share": "0.5"})
    answer = made.explain({"owner": "bob"}, output="owed", prove=True)
    assert answer.rows.rows() == [("bob", Decimal("5.5"))]
    assert [json.loads(values)["owner"] for values in answer.records["values"]] == ["bob", "bob"]
    assert made.source.startswith("def shares(") and made.parameters == {"share": "0.5"}


def test_a_value_that_its_records_do_not_give_again_fails_its_proof(store, batches):
    def unsteady(holdings):
        import time

        return holdings.map("stamp", at=time.time_ns())

    with pytest.raises(lab.Damaged, match="does not give these rows"):
        store.calculate("unsteady", unsteady).explain({"id": 1}, prove=True)


def test_a_function_that_leans_on_its_surroundings_is_refused(store, batches):
    min = 5  # in a fresh scope this name would quietly mean the builtin

    def leaning(holdings):
        return holdings.apply("f", lambda row: {} if row["id"] != min else None)

    with pytest.raises(lab.ContractError, match="uses min from outside"):
        store.calculate("leaning", leaning)


def test_lost_rows_are_a_caveat_and_dead_letters_are_kept(store, batches):
    def picky(holdings):
        return holdings.apply(
            "f", lambda row: {"x": 1 // (row["id"] - 2)}, returns={"x": pl.Int64}, on_error="dead_letter"
        )

    made = store.calculate("picky", picky)
    assert made.caveats == ["The result lacks 1 row that ended as dead_lettered at step f."]
    assert made.dead_letters["f"]["id"].to_list() == [2]


@pytest.mark.parametrize(
    ("name", "steps", "settings", "cause"),
    [
        ("rates", VALUE, {}, "is a feed"),
        ("a@1", VALUE, {}, "cannot name"),
        ("x", VALUE.replace('"owner"', '"nobody"'), {}, "step sum failed"),
        ("x", VALUE, {"inputs": {"rate": "rates"}}, "no argument rate"),
        ("x", VALUE, {"inputs": {"rates": "prices"}}, "no feed is called prices"),
        ("x", VALUE, {"inputs": {"rates": {"publicaton": 1}}}, "no setting publicaton"),
        ("x", "def calculate(holdings, rates):\n    return rates", {}, "no result depends on it"),
        ("x", "absent.py", {}, "cannot be read"),
    ],
)
def test_a_wrong_calculation_stores_nothing(store, batches, name, steps, settings, cause):
    commit = store.commit
    with pytest.raises(lab.LabError, match=cause):
        store.calculate(name, **{"steps" if steps == "absent.py" else "python": steps}, **settings)
    assert store.commit == commit


def test_a_purge_takes_the_calculation_and_explain_says_so(store, batches):
    made = store.calculate("value", python=VALUE)
    store.purge("holdings", batches=[batches[0]], actor="privacy", reason="request 7")
    answer = made.explain({"owner": "ada"})
    assert answer.rows is None
    assert answer.purged == [f"a.csv (batch {batches[0]} of holdings) was purged by privacy: request 7"]
    assert reached(store.context, "rates", batches[2])["outcome"].to_list() == ["purged"]
    assert made.source == VALUE and store.check().is_empty()
    for refused in (lambda: made.result, lambda: made.explain({}, prove=True)):
        with pytest.raises(lab.Refused, match="purged"):
            refused()
    again = store.calculate("value", python=VALUE)
    assert any(f"purged, from a.csv (batch {batches[0]})" in caveat for caveat in again.caveats)


def test_the_commands_store_list_and_explain_and_another_process_proves(store, batches, tmp_path, capsys):
    def lines(*words):
        assert main([*words, "--store", str(store.location), "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    (tmp_path / "value.py").write_text(VALUE)
    [made] = lines("calculate", "value", str(tmp_path / "value.py"), "--publication", "rates=1")
    (tmp_path / "value.py").unlink()
    assert (made["calculation"], made["rows"], made["inputs"]["rates"]["publication"]) == ("value@1", {"result": 2}, 1)
    assert [row["inputs"] for row in lines("calculations")] == [
        "holdings = holdings v1; rates = rates v1 publication 1"
    ]
    assert lines("calculations", "value") == [{"owner": "ada", "value": "10.00"}, {"owner": "bob", "value": None}]
    [missing] = lines("explain", "value", "value=", "--raw")
    assert [record["raw"] for record in missing["records"]] == ["2,bob,XXX,5.00", "5,bob,USD,1.25", "USD,1.25"]
    assert main(["explain", "value", "owner=eve", "--store", str(store.location)]) == 1

    words = ["explain", "value@1", "owner=ada", "--prove", "--summary", "--json", "--store", str(store.location)]
    later = subprocess.run([sys.executable, "-c", "from lab.cli import main; main()", *words], capture_output=True)
    assert json.loads(later.stdout)["proved"] is True
