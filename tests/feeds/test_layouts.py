"""Rows that are no records, amounts in two cells, and the signs of a wrong total."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from lab import thresholds
from lab.errors import ContractError
from lab.feeds.non_records import passed_over

HEAD = "id,account,at,amount\n"
ROWS = "1,A,2026-01-02,10.00\n2,A,2026-01-03,20.50\n3,A,2026-01-04,-4.25\n"
SUMMED = '[totals]\nsum = "amount"'


@pytest.fixture(params=["whole", "in pieces"], autouse=True)
def blocks(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(thresholds, "BLOCK_BYTES", 30)


def amount(settings):
    return f'id = {{ type = "text" }}\namount = {{ type = "decimal", scale = 2, {settings} }}'


def test_rows_that_are_passed_over_are_counted_with_their_lines(read):
    content = (
        HEAD + "Brought forward,,,5.00\n" + ROWS + "\ufeff" + HEAD + "4,A,2026-01-05,1.00\n\nThank you\n-- end --\n"
    )
    found = read(content, file='skip_rows = ["^Brought"]')
    assert (found.texts("id"), found.refusals, found.invalid.height) == (["1", "2", "3", "4"], {}, 0)
    assert [found.check(rule).message for rule in ("skip_rows", "header_again", "footer")] == [
        "1 row passed over as named by skip_rows: line 2",
        "1 row passed over as the header again: line 6",
        "2 rows passed over as closing text: lines 9-10",
    ]
    assert passed_over(found.reader.checks) == 4


def test_text_that_follows_no_empty_row_may_be_a_record_and_is_invalid(read):
    assert read(HEAD + ROWS + "Orla Bak\n").invalid["_line"].to_list() == [5]


def test_a_second_header_in_another_order_is_refused(read):
    assert read(HEAD + ROWS + "account,id,at,amount\nA,4,2026-01-05,1.00\n").refusals == {"header": "reject"}


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (ROWS + "4,A,2026-01-31,26.25\n", 5),
        (ROWS + "4,Summe,2026-01-31,26.25\n5,A,2026-02-01,1.00\n", 5),
        ("0,Total,2026-01-31,26.25\n" + ROWS, 2),
    ],
)
def test_a_row_that_adds_up_others_holds_the_file(read, rows, line):
    found = read(HEAD + rows)
    assert (found.refusals, found.check("total_row").found) == ({"total_row": "hold"}, f"line {line}")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_total_that_sorting_has_put_in_the_middle_of_a_long_file_holds_it(read, sign):
    paid = [sign * Decimal(101 + n * n % 997) / 100 for n in range(3000)]
    rows = [f"{n},A,2026-01-02,{amount}\n" for n, amount in enumerate(paid, 1)]

    def found(amount):
        return read(HEAD + "".join([*rows[:1500], f"0,Total,2026-01-02,{amount}\n", *rows[1500:]]))

    assert found(sum(paid)).check("total_row").found == "line 1502"
    assert found(sum(paid) + 1).refusals == {}


@pytest.mark.parametrize(
    ("last", "refusals"),
    [("98765.4", {"cut": "hold"}), ("98", {"cut": "hold"}), ("98765.43", {}), ("98\n", {}), ('"98"', {})],
)
def test_a_last_amount_with_no_line_end_and_too_few_decimals_may_be_cut(read, last, refusals):
    assert read(HEAD + ROWS + "4,A,2026-01-05," + last).refusals == refusals


def test_a_short_last_amount_is_no_sign_of_a_cut_where_others_are_short(read):
    assert read(HEAD + "0,A,2026-01-01,7\n" + ROWS + "4,A,2026-01-05,98").refusals == {}


def test_a_first_or_last_record_that_is_called_a_balance_holds_the_file(read):
    assert read(HEAD + "0,Opening balance,2026-01-01,500.00\n" + ROWS).refusals == {"balance_row": "hold"}
    assert read(HEAD + "0,Balance Gym,2026-01-01,500.00\n" + ROWS).refusals == {}


BALANCE = 'balance = { header = "Balance", of = "amount" }'


@pytest.mark.parametrize("seed", range(10))
def test_a_running_balance_holds_a_file_with_any_one_row_lost_or_changed(read, seed):
    rng, left, rows = random.Random(seed), Decimal(500), []
    for n in range(8):
        left += (paid := Decimal(rng.randint(-9000, 9000)) / 100)
        rows.append([str(n), "A", "2026-01-02", str(paid), str(left)])
    rows, at = rows[:: rng.choice([1, -1])], rng.randint(1, 6)

    def found(rows):
        return read("id,account,at,amount,Balance\n" + "".join(",".join(row) + "\n" for row in rows), file=BALANCE)

    assert found(rows).check("balance").action == "pass"
    assert found([*rows[:at], [*rows[at][:4], ""], *rows[at + 1 :]]).refusals == {}
    assert found(rows[:at] + rows[at + 1 :]).refusals == {"balance": "hold"}
    rows[at][3] = str(Decimal(rows[at][3]) + Decimal("0.01"))
    assert f"on line {at + 2} does not follow" in found(rows).check("balance").message


def test_a_running_balance_that_is_gone_or_no_number_holds_the_file(read):
    assert read(HEAD + ROWS, file=BALANCE).refusals == {"balance": "hold"}
    assert read("id,account,at,amount,Balance\n1,A,2026-01-02,1.00,x\n", file=BALANCE).refusals == {"balance": "hold"}


@pytest.mark.parametrize(
    ("last", "setting"),
    [
        ("4,Summe,2026-01-31,26.25\n", "skip_rows = ['(^|,)Summe(,|$)']"),
        (",,,26.25\n", 'trailer = { total = "amount" }'),
    ],
)
def test_the_advice_on_a_total_row_ends_in_the_right_total(read, last, setting):
    content = HEAD + ROWS.replace("2,A", "2,Summe und Sohn") + last
    assert setting.replace("Summe", "Sum of May") in read(content).check("total_row").message
    mended = read(content, file=setting)
    assert (mended.refusals, mended.reader.measurements.total) == ({}, "26.25")


@pytest.mark.parametrize(("choice", "hour"), [("earlier", 0), ("later", 1)])
def test_the_hour_that_occurs_twice_is_read_as_the_contract_chooses(read, choice, hour):
    content, zone = "at\n2026-10-25 01:30:00\n2026-03-29 01:30:00\n", 'timezone = "Europe/London"'
    column = 'at = { type = "timestamp" }'
    assert "repeated_hour" in read(content, column, top=zone).problems["message"][0]
    found = read(content, column, top=zone, file=f'repeated_hour = "{choice}"')
    assert (found.records["at"].to_list(), found.invalid.height) == ([datetime(2026, 10, 25, hour, 30, tzinfo=UTC)], 1)


def test_two_sides_make_one_amount(read):
    found = read("id,In,Out\n1,5.00,\n2,,2.00\n3,1.00,0.25\n4,,\n5,x,1\n", amount('header = "In", minus = "Out"'))
    assert found.texts("amount") == ["5.00", "-2.00", "0.75"]
    assert found.problems.select("line", "rule").rows() == [(5, "required"), (6, "type")]


def test_debits_that_have_a_minus_already_are_not_taken_away_unseen(read):
    content = "id,In,Out\n1,5.00,\n2,,-2.00\n"
    assert read(content, amount('header = "In", minus = "Out"')).refusals == {"minus": "hold"}
    assert read(content, amount('header = "In", plus = "Out"')).texts("amount") == ["5.00", "-2.00"]


def test_a_mark_gives_the_sign_and_any_other_is_invalid(read):
    found = read(
        "id,amount\n1,5.00 dr\n2,CR 2.00\n3,1.00\n4,-1 DR\n", amount('sign = { negative = ["DR"], positive = ["CR"] }')
    )
    assert (found.texts("amount"), found.invalid["id"].to_list()) == (["-5.00", "2.00"], ["3", "4"])


def test_an_unnamed_column_of_marks_after_the_amount_holds_the_file(read):
    found = read("id,amount,\n1,5.00,\n2,2.00,CR\n", amount("required = true"), rest=SUMMED)
    assert (found.refusals, found.check("unnamed").found) == ({"unnamed": "hold"}, "column 3")


@pytest.mark.parametrize(
    ("form", "cell", "value"),
    [
        ("%d %b %Y", "3 März 2026", date(2026, 3, 3)),
        ("%d de %B de %Y", "3 de enero de 2026", date(2026, 1, 3)),
        ("%d%m%y", "030226", date(2026, 2, 3)),
        ("spreadsheet", "46037", date(2026, 1, 15)),
        ("epoch", "1768471200", datetime(2026, 1, 15, 10, tzinfo=UTC)),
        ("epoch_ms", "1768471200250", datetime(2026, 1, 15, 10, 0, 0, 250_000, tzinfo=UTC)),
    ],
)
def test_a_format_says_how_a_time_is_written(read, form, cell, value):
    kind = "timestamp" if isinstance(value, datetime) else "date"
    found = read(f"at\n{cell}\n31x\n", f'at = {{ type = "{kind}", format = "{form}" }}')
    assert (found.records["at"].to_list(), found.invalid.height) == ([value], 1)


def test_local_times_follow_the_tzdata_package(read):
    found = read("at\n2026-12-01 00:30:00\n", 'at = { type = "timestamp" }', top='timezone = "America/Vancouver"')
    assert found.records["at"].to_list() == [datetime(2026, 12, 1, 7, 30, tzinfo=UTC)]


def test_a_refusal_names_its_mend(read):
    rows = "1,A,46037,1\n2,,2026-01-02,1\n3,A,2026-01-02,:\n4,A,2026-01-02\n"
    serial, blank, marker, short = read(HEAD + rows).problems["message"]
    assert "`null`" in marker and "min_fields = 3" in short
    assert 'serial date; set format = "spreadsheet"' in serial
    assert "required = false" in blank


@pytest.mark.parametrize(
    "content",
    [
        "7,Zelda Quux,2026-01-02,10.00\n",
        "id,account,Zelda Quux,amount\n",
        "id,account,at,amount,Zelda Quux\n1,A,2026-01-02,1.00,x\n",
        "Zelda Quux\n" + HEAD + ROWS + "Zelda Quux,Total,2026-01-31,26.25\n\nZelda Quux\n",
        HEAD + "1,A,Zelda Quux,Zelda Quux\n",
        '{"Zelda Quux": 1}\n',
    ],
)
def test_no_check_quotes_a_cell(read, content):
    assert "zelda" not in repr(read(content).reader.checks).lower()


def test_the_header_that_was_found_is_shown_once_among_the_problems(read):
    assert read("id,account,when,amount\n" + ROWS).problems["value"].to_list() == ['"id", "account", "when", "amount"']


def test_problems_beyond_the_limit_are_counted_and_not_kept(read, monkeypatch):
    monkeypatch.setattr("lab.feeds.rules.MAX_PROBLEMS", 5)
    found = read(HEAD + "1,A,x,y\n" * 10, all_problems=False)
    assert (found.problems.height, found.invalid.height, found.check("problems").found) == (5, 10, "20")


def test_a_rule_neither_wraps_nor_rounds(read):
    columns = (
        'n = { type = "integer" }\nprice = { type = "decimal", scale = 2 }\nrate = { type = "decimal", scale = 2 }'
    )
    content = "n,price,rate\n3100000000,1.34,0.75\n"
    product = """exact = 'pl.col("price") * pl.col("rate") == pl.lit("1.005").cast(pl.Decimal(9, 3))'"""
    assert read(content, columns, rest=f"[rules]\n{product}").records["price"].to_list() == [Decimal("1.34")]
    square = read(content, columns, rest="""[rules]\nwrapped = 'pl.col("n") * pl.col("n") < 0'""")
    assert square.refusals or square.invalid.height
    with pytest.raises(ContractError, match=r"rules\.product"):
        read(content, columns, rest="""[rules]\nproduct = 'pl.col("n").product() > 0'""")
