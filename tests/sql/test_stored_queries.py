"""Queries over a real store: pinning, explaining, tracing, comparing and purging."""

import json
from datetime import date
from decimal import Decimal

import duckdb
import polars as pl
import pytest

import lab
from lab.cli import main
from lab.lineage.sql import engine

SALES = """
name = "sales"
key = ["id"]
[columns]
id = { type = "integer" }
shop = { type = "text" }
amount = { type = "decimal", scale = 2, required = false }
day = { type = "date" }
[totals]
by = ["shop"]
period = { column = "day", every = "month" }
sum = "amount"
"""
SHOPS = """
name = "shops"
mode = "replace"
key = ["shop"]
[columns]
shop = { type = "text" }
region = { type = "text" }
"""
HEADER = "id,shop,amount,day\n"
REGIONS = (
    "SELECT region, sum(amount) AS total FROM sales JOIN shops USING (shop) WHERE id < 6 GROUP BY ALL ORDER BY ALL"
)
WHO = {"actor": "ana", "reason": "checked"}


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(contract, name, text, **options):
        (tmp_path / name).write_text(text)
        outcome = store.ingest(lab.Contract.parse(contract), tmp_path / name, **options)
        assert outcome.status == "applied", outcome
        return outcome.batch

    return deliver


@pytest.fixture
def batches(deliver):
    return {
        "jan": deliver(SALES, "jan.csv", HEADER + "1,a,5.00,2026-01-12\n2,b,7.00,2026-01-13\n3,a,,2026-01-14\n"),
        "mar": deliver(SALES, "mar.csv", HEADER + "2,b,7.00,2026-01-13\n4,a,1.50,2026-03-14\n6,b,9.00,2026-03-15\n"),
        "shops": deliver(SHOPS, "shops.csv", "shop,region\na,north\nb,south\n"),
    }


@pytest.fixture
def command(store, capsys):
    def command(*words, status=0):
        assert main([*map(str, words), "--store", str(store.location), "--json"]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return command


def places(answer):
    return answer.records.select("file", "line").rows()


def test_a_value_is_explained_to_its_bytes_and_stays_as_it_was_pinned(store, batches, deliver):
    first = store.calculate("regions", sql=REGIONS)
    assert first.result.rows() == [("north", Decimal("6.50")), ("south", Decimal("7.00"))]
    assert store.calculate("regions", sql=REGIONS).id == "regions@1"
    deliver(SHOPS, "moved.csv", "shop,region\na,north\nb,north\n")
    assert store.calculate("regions", sql=REGIONS).result.rows() == [("north", Decimal("13.50"))]
    assert store.calculate("old", sql=REGIONS, inputs={"shops": {"publication": 1}}).result.equals(first.result)

    answer = store.calculation("regions@1").explain({"region": "north"}, raw=True, prove=True)
    assert answer.records["raw"].to_list() == [
        b"1,a,5.00,2026-01-12",
        b"3,a,,2026-01-14",
        b"4,a,1.50,2026-03-14",
        b"a,north",
    ]
    assert (answer.proved, answer.notes) == (True, ["sum(amount) left out 1 missing value."])
    assert places(first.explain({"region": "south"})) == [("jan.csv", 3), ("shops.csv", 3)]


def test_a_record_is_traced_to_the_rows_and_exports_that_it_reached(store, batches):
    store.export(store.calculate("regions", sql=REGIONS).id)
    reached = store.trace("sales", {"id": 4}).results.filter(pl.col("name") != "sales")
    assert reached.select("name", "row").rows() == [("regions@1", 1), ("regions.1", 1)]
    ends = store.calculation("regions").reached("sales", batches["mar"])
    assert ends.select("record", "outcome", "row").rows() == [(2, "emitted", 0), (3, "filtered_out", None)]


def test_a_calculation_that_reads_another_is_explained_traced_and_purged_through_it(store, batches):
    store.calculate("regions", sql=REGIONS)
    steps = "def calculate(sales):\n    return sales.aggregate('count', 'shop', n=pl.len())"
    store.calculate("counts", python=steps)
    best = store.calculate("best", sql="FROM regions, counts WHERE shop = 'b' ORDER BY total DESC LIMIT 1")
    answer = best.explain({}, prove=True)
    assert answer.records.select("input", "file", "line").rows() == [
        ("regions/sales", "jan.csv", 3),
        ("regions/shops", "shops.csv", 3),
        ("counts/sales", "jan.csv", 3),
        ("counts/sales", "mar.csv", 4),
    ]
    assert best.reached("regions/sales", batches["jan"])["row"].to_list() == [None, 0, None]
    assert store.sql('SELECT region FROM best JOIN "regions@1" USING (region)').item() == "south"
    assert store.purge("shops", batches=[batches["shops"]], **WHO).derived == ["regions@1", "best@1"]
    assert best.explain({}).purged and store.check().is_empty()
    with pytest.raises(lab.Refused, match="purged"):
        store.sql("FROM best")


def test_reading_an_outdated_calculation_holds_the_export(store, batches):
    store.calculate("regions", sql=REGIONS)
    store.withdraw(batches["mar"], **WHO)
    store.calculate("again", sql='FROM "regions@1"')
    assert store.export("again").status == "held"


def test_two_runs_differ_by_rows_and_by_the_records_responsible(store, batches, deliver, command):
    store.calculate("regions", sql=REGIONS)
    mended = HEADER + "1,a,50.00,2026-01-12\n2,b,7.00,2026-01-13\n3,a,,2026-01-14\n"
    deliver(SALES, "mended.csv", mended, supersedes=batches["jan"])
    store.calculate("regions", sql=REGIONS)
    (found,) = command("diff", "regions@1", "regions@2")
    assert [(row["side"], row["values"]["total"]) for row in found["rows"]] == [("old", "6.50"), ("new", "51.50")]
    assert [(row["side"], row["file"], row["line"]) for row in found["records"]] == [
        ("old", "jan.csv", 2),
        ("new", "mended.csv", 2),
    ]
    assert command("diff", "regions@1", "regions@2", "region=south")[0]["records"] == []


def test_a_query_is_explained_without_being_stored(store, batches, command, tmp_path):
    (tmp_path / "q.sql").write_text(
        "\ufeff-- by month\nSELECT date_trunc('month', day) AS m, avg(amount) AS mean FROM sales GROUP BY m;"
    )
    commit = store.commit
    assert len(command("sql", tmp_path / "q.sql")) == 2
    (answer,) = command("sql", tmp_path / "q.sql", "--explain", "m=2026-03-01", "--prove")
    assert [record["values"]["id"] for record in answer["records"]] == [4, 6]
    assert answer["notes"] == ["mean went through a float, so it is approximate."]
    assert command("sql", "FROM sales.records WHERE id = 6", "--explain")[0]["rows"][0]["_line"] == 4
    assert (store.commit, store.orphans().height) == (commit, 0)


def test_a_cte_may_have_the_name_of_a_view_that_the_feed_lacks(store, deliver):
    deliver(SHOPS, "shops.csv", "shop,region\na,north\n")
    query = "WITH totals AS (SELECT count(*) AS n FROM shops), shops AS (FROM totals) FROM shops"
    assert store.sql(query).item() == store.query(query).explain({}, prove=True).count == 1


def test_origin_columns_are_there_when_named_and_not_in_a_star(store, batches):
    query = "SELECT *, _line FROM sales WHERE id = 4"
    for result in (store.sql(query), store.calculate("lines", sql=query).result):
        assert result.rows() == [(4, "a", Decimal("1.50"), date(2026, 3, 14), 3)]
    assert store.calculation("lines").explain({"_line": 3}, prove=True).count == 1


def test_rows_that_a_transformation_made_of_one_record_are_told_apart(store, deliver):
    split = "def transform(records):\n    return records.map('two', part=pl.lit([1, 2])).explode('each', 'part')"
    batch = deliver(
        f'{SALES}[transform]\nsource = """\n{split}\n"""', "a.csv", HEADER + "1,a,5,2026-01-12\n2,a,7,2026-01-12\n"
    )
    made = store.calculate(
        "parts",
        sql="SELECT part, sum(amount) AS t FROM sales WHERE id = $id GROUP BY 1 ORDER BY 1",
        parameters={"id": "2"},
    )
    (values,) = made.explain({"part": 2}, prove=True).records["values"]
    assert (json.loads(values)["id"], json.loads(values)["part"]) == (2, 2)
    assert made.reached("sales", batch, [2])["row"].to_list() == [0, 1]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("FROM 'jan.csv'", "no feed or calculation"),
        ("FROM sales.totals", "no lineage of its own"),
        ("SELECT amuont FROM sales", "amuont"),
        ("SELECT shop::INT FROM sales", "Could not convert"),
        ("SELEC 1", "syntax error"),
        ("", "one SELECT"),
    ],
)
def test_a_wrong_query_stores_nothing(store, batches, query, cause):
    commit = store.commit
    with pytest.raises(lab.LabError, match=cause):
        store.calculate("wrong", sql=query)
    assert store.commit == commit


def test_an_unknown_table_is_met_with_those_that_there_are(store, batches):
    with pytest.raises(lab.LabError, match=r"this store has sales, shops\. Say whose"):
        store.sql("FROM totals")


def test_a_confined_connection_reads_its_own_files_and_no_other(tmp_path):
    own, other, connection = tmp_path / "own.csv", tmp_path / "other.csv", engine.connect()
    for path in (own, other):
        path.write_text("n\n1\n")
    engine.confine(connection, [str(own)], str(tmp_path / "spill"))
    assert connection.sql(f"FROM read_csv('{own}')").fetchall() == [(1,)]
    with pytest.raises(duckdb.PermissionException):
        connection.sql(f"FROM read_csv('{other}')")


def test_every_type_comes_back_as_its_value(store, batches):
    largest = f"{2**128 - 1}::UHUGEINT AS u, {2**127 - 1}::HUGEINT AS h"
    query = f"SELECT INTERVAL 14 MONTH AS i, {largest}, [INTERVAL 1 DAY] AS l, id FROM sales WHERE id = 1"
    made = store.calculate("odd", sql=query)
    assert store.sql(query).row(0) == made.result.row(0) == ("1 year 2 months", 2**128 - 1, 2**127 - 1, "[1 day]", 1)
    assert made.explain({"i": "1 year 2 months"}, prove=True).count == 1


def test_a_result_of_any_type_is_explained_and_traced(store, batches, command):
    values = "'a'::BLOB, ['a'::BLOB], day::TIMESTAMP, day::TIMESTAMPTZ, TIME '10:00', md5(shop)::UUID, map([1], [shop])"
    values += ", {'a': [id]}, NULL, 'nan'::DOUBLE, id::FLOAT / 3, to_json(id), [1, 2]::INT[2], '', true, id::UTINYINT"
    store.calculate("types", sql=f"SELECT {values} FROM sales WHERE id = 4")
    assert command("explain", "types", "--prove")[0]["count"] == 1
    assert "types@1" in [result["name"] for result in command("trace", "sales", "id=4")[0]["results"]]


@pytest.mark.parametrize("name", ["temp", "system", "memory", "main", "internal", "records"])
def test_a_feed_may_have_a_name_that_duckdb_uses(store, deliver, name):
    batch = deliver(SALES.replace('"sales"', f'"{name}"'), "a.csv", HEADER + "1,a,5,2026-01-12\n")
    for table in (name, f"{name}.records", "records"):
        assert store.sql(f"SELECT sum(amount) FROM {table}").item() == 5
    assert store.query(f"FROM {name}").explain({}, prove=True).count == 1
    assert store.connect().sql("SELECT total FROM totals").fetchall() == [(5,)]
    store.withdraw(batch, **WHO)
    assert store.sql("SELECT id FROM receipts").height == store.sql(f"SELECT id FROM {name}").height == 0


@pytest.mark.embedded
def test_only_the_files_that_a_query_reads_are_checked(store, batches, deliver):
    june = deliver(SALES, "june.csv", HEADER + "9,a,2.00,2026-06-15\n")
    (segment,) = store.context.state.batches[batches["jan"]].readings[0].segments
    damaged = store.context.files.path(segment.file)
    damaged.chmod(0o600)
    damaged.write_bytes(b"damaged")
    recent = "SELECT sum(amount) FROM sales s WHERE s.day >= '2026-06-01' AND day < DATE '2026-07-01'"
    assert [store.sql(query).item() for query in ("SELECT 1", "SELECT count(*) FROM shops", recent)] == [1, 2, 2]
    made = store.calculate("recent", sql=recent)
    assert made.explain({}, prove=True).records["batch"].to_list() == [june]
    assert made.reached("sales", batches["mar"])["outcome"].to_list() == ["filtered_out"] * 2
    for query in (
        recent.replace("AND", "OR"),
        f"{recent} AND id IN (SELECT id FROM sales)",
        recent.replace("06-01", "01-20"),
    ):
        with pytest.raises(lab.Damaged):
            store.sql(query)


def test_a_store_whose_path_looks_like_a_pattern_is_queried(tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + "1,a,5,2026-01-12\n")
    store = lab.Store(tmp_path / "it's [1]*")
    store.ingest(lab.Contract.parse(SALES), tmp_path / "a.csv")
    assert store.query("FROM sales").explain({}, prove=True).count == 1


def test_a_batchs_bytes_come_back_as_supplied_until_it_is_purged(store, batches, tmp_path, capsysbinary):
    words = ["artifact", batches["jan"], "--store", str(store.location)]
    assert (main(words), capsysbinary.readouterr().out) == (0, (tmp_path / "jan.csv").read_bytes())
    store.purge("sales", batches=[batches["jan"]], **WHO)
    assert (main(words), capsysbinary.readouterr().out) == (1, b"")
