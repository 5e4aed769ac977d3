"""DuckDB's everyday forms, each with the rows behind one row of its result."""

# ruff: noqa: E501  (a case to a line)

from datetime import date
from decimal import (
    ROUND_CEILING,
    ROUND_DOWN,
    ROUND_FLOOR,
    ROUND_HALF_DOWN,
    ROUND_HALF_EVEN,
    ROUND_HALF_UP,
    ROUND_UP,
    Decimal,
)

import duckdb
import polars as pl
import pytest

from lab.errors import ContractError
from lab.lineage.sql import engine
from lab.lineage.sql.nodes import TOKEN
from lab.lineage.sql.trail import Trail

SALES = pl.DataFrame(
    [
        (1, "a", Decimal("5.00"), date(2026, 1, 2), "x y"),
        (2, "a", Decimal("7.00"), date(2026, 2, 3), "y"),
        (3, "a", None, date(2026, 3, 4), None),
        (4, "b", Decimal("40.00"), date(2026, 1, 5), "z"),
        (5, "b", Decimal("5.00"), date(2026, 3, 6), "x"),
        (6, "c", Decimal("2.00"), date(2026, 3, 7), "it's"),
    ],
    ["id", "shop", "amount", "day", "tags"],
    orient="row",
)
SHOPS = pl.DataFrame(
    [("a", "north", date(2026, 1, 1)), ("b", "south", date(2026, 2, 1)), ("d", "north", date(2026, 3, 5))],
    ["shop", "region", "opened"],
    orient="row",
)
MONTHS = "WITH m AS (SELECT month(day) AS m, sum(amount) AS t FROM sales GROUP BY m)"


@pytest.fixture(scope="module")
def shop(tables):
    return tables.load(sales=SALES, shops=SHOPS)


@pytest.mark.parametrize(
    ("text", "where", "sales", "shops"),
    [
        ("FROM sales SELECT shop, sum(amount) t, t * 2 GROUP BY ALL HAVING t > 3 ORDER BY ALL;", "shop = 'b'", "45", ""),
        ("SELECT shop, sum(amount) AS amount FROM sales GROUP BY 1 HAVING amount > 20", "true", "45", ""),
        ("SELECT year(day) AS y, count(*) FROM sales WHERE y = 2026 AND id < 3 GROUP BY y", "true", "12", ""),
        ("SELECT * EXCLUDE (tags) REPLACE (-id AS id) RENAME (day AS d) FROM sales NATURAL JOIN shops", "id = -4", "4", "2"),
        ("SELECT h.*, count(id) FROM shops h LEFT JOIN sales USING (shop) GROUP BY ALL", "shop = 'd'", "", "3"),
        ("SELECT max(COLUMNS('id|day')) FROM sales WHERE COLUMNS(*) IS NOT NULL", "true", "12456", ""),
        ("SELECT min(COLUMNS(lambda c: c LIKE '%a%')) AS 'least_\\0' FROM sales WHERE id = 1", "true", "1", ""),
        ("SELECT id, region FROM sales ASOF JOIN shops ON day >= opened", "id = 3", "3", "2"),
        ("SELECT a.id, b.id FROM sales a, sales b WHERE a.amount = b.amount AND a.id < b.id", "true", "15", ""),
        (f"{MONTHS} SELECT m, t - lag(t) OVER w FROM m WINDOW w AS (ORDER BY m)", "m = 2", "124", ""),
        (f"{MONTHS} SELECT m, t FROM m WHERE t = (SELECT max(t) FROM m)", "true", "14", ""),
        ("SELECT shop, sum(amount) / sum(sum(amount)) OVER () FROM sales GROUP BY shop", "shop = 'c'", "123456", ""),
        ("SELECT id, rank() OVER (PARTITION BY shop ORDER BY amount) r FROM sales QUALIFY r = 2", "id = 4", "45", ""),
        ("SELECT id FROM sales QUALIFY rank() OVER (PARTITION BY shop ORDER BY amount) = 2", "id = 4", "4", ""),
        ("SELECT id FROM sales ORDER BY sum(amount) OVER (PARTITION BY shop) DESC, id LIMIT 1", "true", "4", ""),
        ("SELECT id, avg(amount) OVER (ORDER BY day RANGE INTERVAL 3 DAYS PRECEDING) FROM sales", "id = 6", "356", ""),
        ("SELECT id, nth_value(id, 2) OVER (ORDER BY day), ntile(2) OVER (PARTITION BY id) FROM sales", "id = 6", "46", ""),
        ("SELECT shop, grouping(shop), count(*) FROM sales GROUP BY GROUPING SETS (shop, ())", "shop = 'b'", "45", ""),
        ("SELECT 'all' AS c, 5 AS n, sum(amount) FROM sales WHERE id < 3 GROUP BY c, n", "true", "12", ""),
        ("SELECT shop, string_agg(DISTINCT shop), list(id), arg_max(id, amount), mode(id) FROM sales GROUP BY 1", "shop = 'b'", "45", ""),
        ("SELECT median(amount), quantile_cont(id, 0.5), geomean(id), count(*) FILTER (id > 1) FROM sales WHERE id < 3", "true", "12", ""),
        ("SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY id DESC), mode() WITHIN GROUP (ORDER BY id) FROM sales WHERE id < 3", "true", "12", ""),
        ("PIVOT sales ON month(day) USING sum(amount) GROUP BY shop ORDER BY shop", "shop = 'b'", "45", ""),
        ("WITH p AS (PIVOT (SELECT shop, tags, id FROM sales) ON shop USING first(id)) FROM p", "tags = 'x'", "5", ""),
        ("FROM (SELECT shop, amount FROM sales) PIVOT (sum(amount) FOR shop IN ('a' AS one, 'b'))", "true", "123456", ""),
        ("PIVOT sales ON shop GROUP BY tags", "tags = 'x'", "5", ""),
        ("UNPIVOT (SELECT id, shop, tags FROM sales) ON COLUMNS(* EXCLUDE id)", "value = 'z'", "4", ""),
        ("SELECT tag, count(*) FROM (SELECT unnest(string_split(tags, ' ')) tag FROM sales) GROUP BY 1", "tag = 'x'", "15", ""),
        ("SELECT shop, unnest(list(id)) AS id FROM sales GROUP BY shop", "id = 4", "45", ""),
        ("SELECT n, sum(amount) FROM range(1, 5) r(n) LEFT JOIN sales ON month(day) = n GROUP BY n", "n = 1", "14", ""),
        ("SELECT d, id FROM generate_series((SELECT min(day) FROM sales), DATE '2026-01-09', INTERVAL 1 DAY) g(d) JOIN sales ON d = day", "id = 4", "4", ""),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3) FROM n JOIN sales ON id = i", "i = 2", "2", ""),
        ("SELECT label, id FROM (VALUES ('a', 'A'), ('c', 'C')) v(shop, label) JOIN sales USING (shop)", "label = 'C'", "6", ""),
        ("SELECT shop, EXISTS (FROM sales s WHERE s.shop = h.shop) FROM shops h", "shop = 'b'", "45", "2"),
        ("SELECT shop, ARRAY(SELECT id FROM sales s WHERE s.shop = h.shop ORDER BY id DESC) FROM shops h", "shop = 'b'", "45", "2"),
        ("SELECT shop, sum(id), (SELECT region FROM shops h WHERE h.shop = s.shop) FROM sales s GROUP BY shop", "shop = 'b'", "45", "2"),
        ("SELECT sum((SELECT count(*) FROM shops h WHERE h.shop = s.shop)) FROM sales s WHERE id > 4", "true", "56", "2"),
        ("SELECT shop FROM sales GROUP BY 1 HAVING sum(amount) > ALL (SELECT amount FROM sales WHERE amount > 0)", "true", "45", ""),
        ("SELECT id FROM sales WHERE (shop, 'south') IN (SELECT shop, region FROM shops)", "id = 4", "4", ""),
        ("SELECT shop, id FROM sales UNION ALL BY NAME SELECT region, shop FROM shops ORDER BY shop", "region = 'south'", "", "2"),
        ("SELECT NULL AS d, 'x' AS e UNION ALL SELECT day, shop FROM sales UNION SELECT opened, shop FROM shops", "e = 'd'", "", "3"),
        ("SELECT id, day - DATE '2026-01-01' AS n, age(day, DATE '2026-01-01'), {'a': [id]}, day::TIMESTAMPTZ FROM sales", "id = 2", "2", ""),
        ("SELECT id AS x, list_transform([1], lambda x: x + id), tags.upper() FROM sales", "x = 6", "6", ""),
        ("SELECT DISTINCT shop FROM sales ORDER BY lower(shop) DESC LIMIT 50%", "true", "6", ""),
        ('SELECT "SHOP" AS "a ""b""", sum(id / 3) FROM Sales -- a note\n GROUP BY 1', "#1 = 'b'", "45", ""),
        ("SELECT id > (SELECT count(*) FROM shops) AS late, count(*) FROM sales GROUP BY id > (SELECT count(*) FROM shops)", "late", "456", "123"),
        ("SELECT COLUMNS('(o.)') AS 'x_\\1' FROM sales s JOIN shops h ON s.shop = h.shop WHERE id = 4", "true", "4", "2"),
        ("SELECT * EXCLUDE (h.shop) RENAME (h.region AS r) FROM sales RIGHT JOIN shops h USING (shop)", "r = 'north' AND id IS NULL", "", "3"),
        ("SELECT * FROM sales FULL JOIN shops USING (shop) SEMI JOIN (SELECT 'd' AS shop) USING (shop)", "true", "", "3"),
        ("PIVOT (SELECT shop, id, amount FROM sales) ON shop USING arg_max(id, amount)", "true", "123456", ""),
        ("SELECT 1 AS one, NULL AS nothing", "true", "", ""),
    ],
)  # fmt: skip
def test_a_form_gives_duckdbs_answer_and_names_the_rows_behind_it(shop, text, where, sales, shops):
    query = shop.query(text)
    result = query.result()
    query.graph.breaks_ties = True  # so that the stages are run, and not the text
    plain = engine.frame_of(shop.connection.sql(text))
    assert result.columns == plain.columns
    assert sorted(map(repr, query.result().rows())) == sorted(map(repr, plain.rows()))
    numbered = result.with_columns(place=pl.int_range(pl.len()))
    (place,) = duckdb.from_arrow(numbered.to_arrow()).filter(where).pl()["place"]
    expected = {("sales", int(n)) for n in sales} | {("shops", int(n)) for n in shops}
    assert shop.explained(query, result, [place]) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("SELECT random()", "random()"),
        ("FROM sales WHERE day < current_date", "current_date"),
        ("FROM sales WHERE id IN (SELECT year(now()))", "now()"),
        ("SELECT age(day) FROM sales", "age()"),
        ("SELECT ago(INTERVAL 1 DAY)", "ago()"),
        ("FROM sales USING SAMPLE 2", "a sample"),
        ("FROM read_csv('sales.csv')", "read_csv()"),
        ("FROM sales POSITIONAL JOIN shops", "POSITIONAL join"),
        ("SELECT count(DISTINCT s) FROM sales s", "the table s as a value"),
        ("WITH RECURSIVE r AS (SELECT 1 AS n UNION SELECT id FROM r, sales) FROM r", "recursive CTE"),
        (
            "SELECT (SELECT max(r) FROM (SELECT rank() OVER () r FROM sales WHERE shop = h.shop)) FROM shops h",
            "correlated",
        ),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("DROP VIEW sales", "one SELECT"),
        ("SELECT $day", "$day"),
        (f"SELECT {TOKEN} FROM sales", "reserved"),
    ],
)
def test_a_query_with_no_exact_lineage_is_refused_by_name(shop, text, named):
    with pytest.raises(ContractError) as refusal:
        shop.query(text)
    assert named in str(refusal.value)


def test_ties_fall_in_the_order_of_the_records(shop):
    extremes = "arg_max(id, amount), min_by(id, amount), arg_max(id, amount, 2), mode(shop), string_agg(id)"
    assert shop.query(f"SELECT {extremes} FROM sales WHERE id IN (1, 3, 5)").result().rows() == [
        (1, 1, [1, 5], "a", "1,3,5")
    ]
    for order, ids in (("DESC", [4, 2, 1, 5, 6, 3]), ("NULLS FIRST", [3, 6, 1, 5, 2, 4])):
        query = shop.query(f"SELECT id FROM sales ORDER BY row_number() OVER (ORDER BY amount {order})")
        assert query.result()["id"].to_list() == ids


def test_a_parameter_stays_text(shop):
    for ending in ("", "QUALIFY row_number() OVER () = 1"):
        query = shop.query(
            f"SELECT id FROM sales WHERE tags = $tag AND day > $day {ending}", tag="it's", day="2026-01-31"
        )
        assert shop.explained(query, query.result(), [0]) == {("sales", 6)}
    assert shop.query("SELECT $tag", tag="__label").result().item() == "__label"
    with pytest.raises(ContractError, match="reserved"):
        shop.query("SELECT $tag FROM sales", tag="__lab_rows0")


@pytest.mark.parametrize(
    "text",
    [
        "SELECT sum(amount) FROM sales WHERE shop = 'b'",
        "SELECT lag(amount, 2) OVER (ORDER BY id) AS l FROM sales QUALIFY id = 6",
        "SELECT (SELECT sum(amount) FROM sales s WHERE s.shop = h.shop) FROM shops h WHERE shop = 'b'",
    ],
)
def test_a_proof_fails_without_a_contributor_or_with_one_changed(shop, text):
    query = shop.query(text)
    trail = Trail(query, query.result(), pl.Series([0]))
    given = shop.given(trail.contributors())
    assert trail.proves(given)
    assert not trail.proves(given | {"sales": given["sales"].filter(pl.col("id") != 4)})
    assert not trail.proves(given | {"sales": given["sales"].with_columns(pl.col("amount") + 1)})


def test_floats_missing_values_and_tables_that_only_chose_rows_are_told(shop):
    query = shop.query(
        "WITH s AS (SELECT shop, amount, (amount / 3)::DECIMAL(9, 2) AS third FROM sales WHERE shop IN (SELECT shop FROM shops)) "
        "SELECT shop, sum(amount) AS exact, sum(third) AS thirds, avg(amount) AS mean, "
        "(sum(amount) / 2)::INT AS half, quotient(sum(amount), 2, 0, 'up') AS also_exact FROM s GROUP BY 1 ORDER BY 1"
    )
    assert (query.approximate(), query.read_by_conditions) == (["thirds", "mean", "half"], ["shops"])
    assert Trail(query, query.result(), pl.Series([0])).missing() == {
        "sum(amount)": 1,
        "sum(third)": 1,
        "avg(amount)": 1,
    }
    assert Trail(query, query.result(), pl.Series([1])).missing() == {}
    rolled = shop.query("SELECT shop, sum(amount) FROM sales GROUP BY ROLLUP (shop)")
    assert Trail(rolled, rolled.result(), pl.Series(range(4))).missing() == {"sum(amount)": 1}
    running = shop.query("SELECT sum(amount) OVER (ORDER BY id) AS so_far FROM sales ORDER BY id")
    assert [Trail(running, running.result(), pl.Series([n])).missing() for n in (1, 4)] == [{}, {"sum() in so_far": 1}]


@pytest.mark.parametrize(
    "rounding", [ROUND_HALF_EVEN, ROUND_HALF_UP, ROUND_HALF_DOWN, ROUND_DOWN, ROUND_UP, ROUND_FLOOR, ROUND_CEILING]
)
def test_quotient_rounds_as_pythons_decimal_does(shop, rounding):
    word = rounding.removeprefix("ROUND_").lower()
    pairs = "(SELECT range * 0.005 AS a FROM range(-30, 30)), (VALUES (1), (-3), (0.4), (7.25)) v(b)"
    for scale in (0, 2, 5):
        rows = shop.query(f"SELECT a, b, quotient(a, b, {scale}, '{word}') FROM {pairs}").result().rows()
        assert len(rows) == 240
        for a, b, found in rows:
            assert found.as_tuple().exponent == -scale and found == (a / b).quantize(
                Decimal(1).scaleb(-scale), rounding
            )


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("1, 0, 2, 'up'", "zero"),
        ("1 / 3, 1, 2, 'up'", "DOUBLE"),
        ("1, 3, 2, 'nearest'", "half_even"),
        ("1, 3, 19, 'up'", "scale"),
    ],
)
def test_quotient_fails_where_it_cannot_be_exact(shop, call, says):
    assert shop.query("SELECT quotient(NULL, 0, 2, 'up'), quotient(1, NULL, 2, 'up')").result().row(0) == (None, None)
    with pytest.raises(duckdb.Error, match=says):
        shop.query(f"SELECT quotient({call})").result()
