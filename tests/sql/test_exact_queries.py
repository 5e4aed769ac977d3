"""A query's figure is the one that its text and the supplied files give, or the query is refused."""

import csv
import io
import random
import shutil
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from lab import Contract, LabError, Refused, Store
from lab.lineage.sql import engine
from lab.lineage.sql import query as queries

CONTRACT = """name = "{name}"
mode = "{mode}"
key = ["id"]
timezone = "{zone}"
[columns]
id = {{ type = "integer" }}
kind = {{ type = "text" }}
amount = {{ type = "decimal", scale = {scales[0]} }}
rate = {{ type = "decimal", scale = {scales[1]} }}
ts = {{ type = "timestamp" }}
[totals]
sum = "amount"
period = {{ column = "ts", every = "month" }}
"""
HEADER = "id,kind,amount,rate,ts\n"
ROWS = "1,a,10.00,1.0000,2026-01-15T12:00:00Z\n2,b,1.01,0.0049,2026-02-01T02:30:00Z\n"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def deliver(store, tmp_path):
    def deliver(rows=ROWS, name="fx", zone="UTC", scales=(2, 4), mode="events"):
        (tmp_path / "feed.toml").write_text(CONTRACT.format(name=name, zone=zone, scales=scales, mode=mode))
        (tmp_path / "rows.csv").write_text(HEADER + rows)
        outcome = store.ingest(tmp_path / "feed.toml", tmp_path / "rows.csv")
        if outcome.status == "held":  # a replacement that has shrunk
            outcome = store.release(outcome.batch, actor="reviewer", reason="meant")
        assert outcome.status == "applied", outcome

    return deliver


MEETINGS = {
    "SELECT ts, CASE WHEN kind = 'a' THEN amount ELSE amount * rate END AS x FROM fx": (
        lambda kind, amount, rate: amount if kind == "a" else amount * rate
    ),
    "SELECT ts, amount AS x FROM fx UNION ALL SELECT ts, rate FROM fx": lambda kind, amount, rate: amount + rate,
    "SELECT ts, coalesce(CASE kind WHEN 'a' THEN amount END, rate) AS x FROM fx": (
        lambda kind, amount, rate: amount if kind == "a" else rate
    ),
    "SELECT ts, least(amount, rate) AS x FROM fx": lambda kind, amount, rate: min(amount, rate),
    "SELECT ts, unnest([rate, amount * rate]) AS x FROM fx": lambda kind, amount, rate: rate + amount * rate,
    "SELECT ts, (amount IN (rate, -1000))::INT AS x FROM fx": lambda kind, amount, rate: int(amount == rate),
}


@pytest.mark.parametrize("seed", range(3))
def test_mixed_scales_and_zones_agree_with_decimal_and_zoneinfo(store, deliver, seed):
    draw = random.Random(seed)
    zone = draw.choice(["America/New_York", "Asia/Kathmandu", "Australia/Lord_Howe", "Europe/London", "Pacific/Apia"])
    scales, text = draw.sample(range(9), 2), ""
    for number in range(40):
        near_a_months_end = datetime(2025, draw.randint(1, 12), 1, tzinfo=UTC) + timedelta(
            minutes=draw.randint(-840, 840)
        )
        size = draw.choice([1, 1000])
        amount, rate = (Decimal(draw.randint(-size * 10**scale, size * 10**scale)).scaleb(-scale) for scale in scales)
        text += f"{number},{draw.choice('ab')},{amount:f},{rate:f},{near_a_months_end.isoformat()}\n"
    deliver(text, zone=zone, scales=scales)
    for rows, model in draw.sample(list(MEETINGS.items()), 3):
        expected = defaultdict(Decimal)
        for _, kind, amount, rate, at in csv.reader(io.StringIO(text)):
            month = datetime.fromisoformat(at).astimezone(ZoneInfo(zone)).strftime("%Y-%m")
            expected[month] += model(kind, Decimal(amount), Decimal(rate))
        query = f"SELECT strftime(ts, '%Y-%m') AS month, sum(x) FROM ({rows}) GROUP BY 1"
        stored = store.calculate("q", sql=query)
        assert dict(stored.result.rows()) == dict(store.sql(query).rows()) == expected, query
    assert dict(store.connect().sql(query).fetchall()) == expected
    assert stored.timezone == zone and stored.explain({"month": min(expected)}, prove=True).proved


@pytest.mark.parametrize(
    ("query", "cast", "value"),
    [
        (
            "SELECT sum(x) FROM (SELECT sum(amount){} AS x FROM fx UNION ALL SELECT min(rate) FROM fx)",
            "38, 4",
            "11.0149",
        ),
        ("SELECT least(sum(amount){}, sum(amount * rate)::DECIMAL(38, 6)) FROM fx", "38, 6", "10.004949"),
        ("SELECT sum(amount) FROM fx WHERE amount{} > '1.005'", "38, 3", "11.01"),
        ("PIVOT (SELECT 'x' AS k, amount FROM fx) ON k USING median(amount{})", "38, 4", "5.505"),
        ("SELECT count(*) FROM fx WHERE amount{} = (rate + 1)::VARCHAR", "38, 18", "0"),
        ("SELECT median(amount{}) FROM fx", "38, 4", "5.505"),
    ],
)
def test_a_rounding_that_cannot_be_avoided_is_refused_with_the_cast_that_mends_it(store, deliver, query, cast, value):
    deliver()
    with pytest.raises(LabError, match=rf"::DECIMAL\({cast}\)"):
        store.calculate("q", sql=query.format(""))
    with pytest.raises(LabError, match=rf"::DECIMAL\({cast}\)"):
        store.sql(query.format(""))
    assert store.calculate("q", sql=query.format(f"::DECIMAL({cast})")).result.item() == Decimal(value)


@pytest.mark.parametrize(
    "script",
    [
        "SELECT 'é;'; /* ; */ {}; -- done",
        "CREATE TABLE t AS {}; FROM t",
        "CREATE TABLE t AS (SELECT NULL LIMIT 0) UNION ({}); FROM t",
        "CREATE TABLE t (x DECIMAL(38, 3)); INSERT INTO t ({}); FROM t;",
        "COPY ({}) TO 'o.parquet' (FORMAT parquet); FROM 'o.parquet'",
    ],
)
def test_each_statement_of_a_script_is_judged_for_rounding(store, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contract = Contract.parse('name = "cents"\ncolumns = { amount = { type = "decimal", scale = 2 } }')
    store.ingest(contract, pl.DataFrame({"amount": ["0.01", "0.02"]}))
    with pytest.raises(LabError, match="median"):
        store.sql(script.format("SELECT median(amount) FROM cents"))
    assert not (tmp_path / "o.parquet").exists()
    assert store.sql(script.format("SELECT median(amount::DECIMAL(38, 3)) FROM cents")).item() == Decimal("0.015")


def test_a_value_for_a_question_mark_is_not_rounded(store, deliver):
    deliver()
    query = "SELECT sum(CASE WHEN id = ? THEN amount ELSE ? END) FROM fx"
    assert store.sql(query, [1, Decimal("0.005")]).item() == Decimal("10.005")
    with pytest.raises(LabError, match="would round"):
        store.sql("FROM fx WHERE amount = ?", ["1.005"])


def test_a_rounding_that_is_written_stays_and_a_large_value_is_never_cut(store, deliver):
    deliver(f"1,a,{10**25}.01,0.0049,2026-01-15T12:00:00Z\n")
    assert store.query("SELECT amount, rate::DECIMAL(9, 3) FROM fx").result.row(0) == (
        Decimal(f"{10**25}.01"),
        Decimal("0.005"),
    )
    assert store.query("SELECT coalesce(sum(amount), 0.000) FROM fx WHERE amount > '1.000'").result.height == 1
    assert store.query("SELECT greatest(amount, rate) FROM fx").result.item() == Decimal(f"{10**25}.01")


def test_feeds_of_two_zones_need_one_named_unless_it_cannot_matter(store, deliver):
    deliver(zone="America/New_York")
    deliver(name="east", zone="Asia/Tokyo")
    query = "SELECT max(month(fx.ts)) FROM fx JOIN east USING (id)"
    for run in (store.sql, store.query):
        with pytest.raises(LabError, match="America/New_York and Asia/Tokyo"):
            run(query)
    assert store.sql(query, timezone="Asia/Tokyo").item() == 2
    assert store.calculate("q", sql=query, timezone="America/New_York").result.item() == 1
    assert store.sql("SELECT count(*) FROM fx JOIN east USING (ts)").item() == 2
    months = store.query("SELECT date_trunc('month', ts) AS month, sum(amount) FROM east GROUP BY 1")
    assert months.explain({"month": "2026-02-01"}).count == 1
    store.calculate("both", sql="SELECT fx.ts FROM fx JOIN east USING (ts)")
    store.calculate("one", sql="FROM fx")
    assert store.calculate("months", sql="SELECT max(month(ts)) FROM one").result.item() == 1
    with pytest.raises(LabError, match="--timezone"):
        store.calculate("months", sql="SELECT month(ts) FROM both_", inputs={"both_": "both"})
    with pytest.raises(LabError, match="no time zone"):
        store.sql(query, timezone="Mars")


@pytest.mark.parametrize("table", ["main.fx", "temp.fx", "temp.main.fx", "query_table('fx')", "memory.fx.records"])
def test_a_table_under_another_name_is_read_whole(store, deliver, table):
    deliver("1,a,1,1,2026-01-15T12:00:00Z\n")
    deliver("2,a,2,1,2026-08-15T12:00:00Z\n")
    for own in ("fx", "fx.records"):
        query = f"SELECT (SELECT sum(amount) FROM {table}) FROM {own} WHERE ts >= '2026-08-01'"
        assert store.sql(query).item() == 3


def test_the_clock_is_refused_however_it_is_called(store, deliver):
    deliver()
    for call in (
        "ts.age()",
        "fx.ts.age()",
        "main.age(ts)",
        "system.age(DATE '2020-01-01') + INTERVAL 1 DAY",
        "DATE '2020-01-01' AS began, began.age() + INTERVAL 1 DAY",
        "ago(INTERVAL 1 DAY)",
        "list_transform([ts], lambda t: t.age())",
    ):
        with pytest.raises(LabError, match="inputs alone"):
            store.query(f"SELECT {call} FROM fx")
    assert store.query("SELECT DISTINCT ts.age(ts) FROM fx").result.height == 1


def test_a_note_says_that_a_record_counts_twice_and_none_calls_an_interval_a_float(store, deliver):
    deliver()
    deliver("1,a,1,2,2026-01-15T12:00:00Z\n2,a,0,3,2026-01-15T12:00:00Z\n", name="tags")

    def notes(query):
        return store.query(query).explain({}).notes

    for rows in ("fx JOIN tags USING (kind)", "tags JOIN fx USING (kind)", "(SELECT fx.amount FROM fx, tags) fx"):
        (note,) = notes(f"SELECT sum(fx.amount) FROM {rows}")
        assert "of fx" in note and "twice" in note
    for window in ("()", "(ORDER BY tags.id)"):
        assert "twice" in notes(f"SELECT sum(fx.amount) OVER {window} FROM fx JOIN tags USING (kind)")[0]
    assert notes("SELECT DISTINCT sum(fx.amount) OVER (PARTITION BY tags.id) FROM fx JOIN tags USING (kind)") == []
    assert notes("SELECT sum(tags.rate * fx.rate) FROM tags JOIN fx USING (kind)") == []
    assert (
        notes("SELECT tags.id, sum(fx.amount) FROM fx JOIN tags USING (kind) GROUP BY ROLLUP (1) HAVING tags.id > 0")
        == []
    )
    assert notes("SELECT (ts + INTERVAL 1 DAY)::DATE, ts + INTERVAL (id) MONTH, amount / 2 > 1 FROM fx") == []


def chained(count, body):
    ctes = ", ".join(f"c{n + 1} AS ({body.format(f'c{n}')})" for n in range(count))
    return f"WITH c0 AS (FROM fx), {ctes} FROM c{count}"


def test_a_large_query_is_answered_or_refused_at_a_stated_limit(store, deliver):
    deliver()
    wide = store.query(f"SELECT id, {', '.join(f'amount + {n} AS c{n}' for n in range(300))} FROM fx")
    assert wide.explain({"id": 1}, prove=True).count == 1
    unlike = store.query("SELECT kind FROM fx EXCEPT ALL SELECT id FROM fx")
    assert unlike.explain({"kind": "a"}, prove=True).count == 1
    for query, limit in (
        (chained(10, "SELECT x.id FROM {0} x JOIN {0} y USING (id)"), "more than 200 times"),
        (chained(200, "SELECT id + 1 AS id FROM {}"), "more than 64 levels"),
        (f"SELECT {' + '.join(['id'] * 400)} FROM fx", "more than 64 levels"),
    ):
        with pytest.raises(LabError, match=limit):
            store.query(query)


def test_only_the_users_tables_are_listed_and_no_file_is_read_to_show_them(store, deliver, monkeypatch):
    deliver()
    deliver(name="east")
    store.calculate("q", sql="FROM fx")
    every = store.sql("SELECT table_name FROM information_schema.tables").to_series()
    assert "totals" in every and not every.str.starts_with("_").any()
    names = ["east", "fx", "q", "q@1"]
    assert [name for (name,) in store.connect().sql("SHOW TABLES").fetchall()] == names
    monkeypatch.delattr(type(store.context.files), "path")
    assert store.sql("show tables;")["name"].to_list() == names


def test_a_diff_names_the_changed_record_that_only_a_condition_read(store, deliver):
    deliver()
    deliver(name="allowed", mode="replace")
    queries = {
        "chosen": "SELECT sum(amount) FROM fx WHERE kind IN (SELECT kind FROM allowed)",
        "joined": "SELECT sum(fx.amount) FROM fx JOIN allowed USING (kind)",
        "barred": "SELECT count(*) FROM fx ANTI JOIN (FROM allowed) USING (kind)",
        "outer": "FROM chosen",
    }
    for name, query in queries.items():
        store.calculate(name, sql=query)
    deliver(ROWS.splitlines(keepends=True)[0], name="allowed", mode="replace")
    assert len(store.refresh()) == 4
    for name in queries:
        ((side, source, record),) = store.diff_runs(f"{name}@1", f"{name}@2").records["side", "input", "record"].rows()
        assert (side, source.rpartition("/")[2], record) == ("old", "allowed", 2)


def test_a_chain_is_brought_up_to_date_and_what_was_pinned_stays(store, deliver):
    deliver()
    store.calculate("staged", sql="SELECT amount FROM fx WHERE kind <> $not", parameters={"not": "z"})
    store.calculate("middle", sql="WITH middle AS (FROM staged) FROM middle")
    total = "SELECT sum(amount) FROM "
    store.calculate("final", sql=total + "middle")
    store.calculate("by_run", sql=total + '"staged@1"')
    store.calculate("by_commit", sql=total + "middle", as_of=store.commit)
    store.calculate("by_version", sql=total + "fx", inputs={"fx": {"feed": "fx", "version": "v1"}})
    store.calculate("fresh", sql=total + "fx", inputs={"fx": {"feed": "fx", "max_age": timedelta(days=99999)}})
    assert store.refresh() == []

    deliver("3,a,100,1,2026-03-01T00:00:00Z\n")
    assert store.calculations().filter("behind")["name"].to_list() == ["staged", "middle", "final", "fresh"]
    for read in (store.calculation("final"), store.query("FROM final"), store.export("final")):
        assert read.caveats == ["final@1 is behind middle; `lab refresh final` runs it again."]
    assert store.calculate("final", sql=total + "middle").result.item() == Decimal("111.01")
    assert [run.id for run in store.refresh()] == ["fresh@2"]

    store.calculate("staged", sql="SELECT amount FROM fx WHERE kind = 'b'")
    assert [run.id for run in store.refresh("final")] == ["middle@3", "final@3"]
    assert store.calculation("final").result.item() == Decimal("1.01")
    with pytest.raises(LabError, match=r'staged reads final reads middle reads staged.*"staged@3"'):
        store.calculate("staged", sql="FROM final")


def test_a_run_that_cannot_be_refreshed_is_named_and_stops_no_other(store, deliver):
    deliver()
    store.calculate("fragile", sql="SELECT CASE WHEN id > 2 THEN error('too many') END::INT FROM fx")
    store.calculate("later", sql="FROM fragile")
    store.calculate("counted", python="def calculate(fx):\n    return fx.aggregate('n', n=pl.len())")
    deliver("3,a,100,1,2026-03-01T00:00:00Z\n")
    with pytest.raises(Refused, match=r"fragile@1 cannot.*too many\nlater@1.*reads fragile.\nNew runs: counted@2"):
        store.refresh()
    assert store.calculation("counted").result.item() == 3


def test_check_names_the_released_runs_that_todays_rules_change_and_a_refresh_mends_them(tmp_path, caplog):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "store-2.zip", tmp_path)
    store = Store(tmp_path, create=False)
    assert store.check().is_empty()
    assert [said.split()[0] for said in caplog.messages] == ["rounded@1", "months@1"]
    assert "another figure" in store.calculation("rounded").explain({}).notes[0]
    with pytest.raises(Refused, match="not proved"):
        store.calculation("rounded").explain({}, prove=True)
    assert "ran in UTC" in store.calculation("months").explain({}, prove=True).notes[0]

    assert {"rounded@2", "months@2"} <= {run.id for run in store.refresh()}
    assert store.calculation("rounded").explain({}, prove=True).proved
    assert store.calculation("months").result.rows() == [(1, Decimal("254.75")), (2, 7)]


def test_no_cell_enters_the_ledger_through_an_export(store, deliver, tmp_path):
    deliver(ROWS.replace(",a,", ",Quillon,"))
    store.calculate("wide", sql="PIVOT fx ON kind USING sum(amount) GROUP BY id")
    made = store.export("wide", total="Quillon")
    assert made.control.total == "10.00" and b"Quillon" in made.data
    assert list(made.measurements.columns) == ["id", "column 2", "column 3"]
    made.release(actor="reviewer", reason="checked").send(tmp_path / "out")
    for key in ("status", "records", "total", "sha256", "supplier_id"):
        assert made.acknowledge(f'{{"{key}": "no account for Quillon"}}'.encode()).status == "disputed"
    assert "Quillon" not in repr(store.context.state.commits)


@pytest.mark.parametrize("method", ["sql", "query"])
def test_a_query_that_a_purge_overtakes_says_so(store, deliver, monkeypatch, method):
    deliver()
    batch, other = store.batches("fx")["batch"].item(), Store(store.location)

    def purging_first(relation):
        other.withdraw(batch, actor="reviewer", reason="asked")
        other.purge("fx", batches=[batch], actor="reviewer", reason="asked")
        return relation.pl()

    monkeypatch.setattr(engine if method == "sql" else queries, "frame_of", purging_first)
    with pytest.raises(Refused, match="purged"):
        getattr(store, method)("SELECT sum(amount) FROM fx")


@pytest.mark.parametrize(
    "shape", ["$", "[[NULL, $], []]", "{'a': 1, 'b': [$]}", "MAP {1: $}", "array_value($)", "(1, $)"]
)
def test_a_value_that_a_frame_would_change_is_refused_with_a_cast_that_shows_it(store, deliver, shape):
    deliver()
    values = [("infinity", kind) for kind in ("DATE", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS", "TIMESTAMPTZ")]
    values += [("-infinity", "TIMESTAMP"), ("300000-01-01", "DATE"), ("24:00:00", "TIME"), ("24:00:00", "TIME_NS")]
    if shape != "$":  # alone, it is a 128-bit integer
        values.append((str(10**38 + 1), "HUGEINT"))
    for text, kind in values:
        query = "SELECT " + shape.replace("$", f"'{text}'::{kind}") + " AS until"
        with pytest.raises(
            LabError, match='until has an infinite or out-of-range value; cast it, as in "until"::VARCHAR'
        ):
            store.sql(query)
        assert store.sql(f'SELECT "until"::VARCHAR FROM ({query})').item().rstrip("[]{}(),' ").endswith(text)


def test_the_last_times_in_range_and_a_tuple_come_back_unchanged(store, deliver):
    deliver()
    last = datetime(9999, 12, 31, 23, 59, 59)
    query = (
        f"SELECT '{last}'::TIMESTAMP_S AS t, '{last}'::DATE AS t, '23:59:59.999999'::TIME AS t, (INTERVAL 1 MONTH, 2)"
    )
    assert store.sql(query).row(0) == (last, last.date(), datetime.max.time(), "(1 month, 2)")
