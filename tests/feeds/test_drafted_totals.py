"""A draft totals only what the user names or a file proves, and its advice ends in the right total."""

import random
from decimal import Decimal

import pytest

import lab
from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.feeds.draft import samples
from lab.feeds.draft.drafting import draft
from lab.feeds.reading import Reader

CHARGES = "Date,Amount,Currency,Side\n2026-03-02,15.00,usd,buy\n2026-03-03,9.00,eur,buy\n2026-03-05,15.00,usd,sell\n"


@pytest.fixture
def drafted(tmp_path):
    def drafted(*contents, **named):
        paths = [tmp_path / f"file-{number}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content)
        text = draft(*paths, **named)
        return text, Contract.parse(text)

    return drafted


@pytest.mark.parametrize(
    "content",
    [
        CHARGES,
        "Entity,Year,Value\nNorth,2020,30.5\nSouth,2020,20.0\nWorld,2020,50.5\n",
        "id,quantity\n" + "".join(f"{n},1\n" for n in range(1, 9)),  # the id follows the quantity
        "Open,Close,Adjusted\n1.10,1.25,1.25\n1.25,1.21,1.21\n1.21,1.37,1.37\n1.37,1.30,1.30\n",
        "Item,Net,Tax\na,10.00,2.00\nb,21.50,4.30\nTotal,31.50,6.30\n",
        "Text,Amount\nSaldo,100.00\na,-8.20\nb,900.00\nSaldo,991.80\n",
        "Amount,Fee,Balance\n50.00,1.00,49.00\n-8.20,0.00,40.80\n9.15,0.00,49.95\n",  # with the fee, or without
        "Amount,Balance\nn/a,50.00\n-8.20,41.80\n9.15,50.95\n",
        "Date,Amount,Currency\n2026-03-02,15.10,usd\n2026-03-04,2400.00,jpy\nTotal,2415.10,\n",
        "Date,Amount,Unit\n2026-03-02,15.10,$\n2026-03-04,2400.00,¥\nTotal,2415.10,\n",
        "Currency,Amount,Balance\nEUR,1.50,51.50\nJPY,-8.20,43.30\nEUR,9.15,52.45\n",
        "Date,Text,Amount\n2026-03-01,Devir,500.00\n2026-03-02,a,-4.10\n2026-03-03,b,9.00\n,Bakiye,504.90\n",
        "Ref,Text,Amount,Balance\n,Devir,50.00,50.00\nx,a,-8.20,41.80\ny,b,9.15,50.95\n",
        "Text,Amount,Balance\nSaldo,50.00,50.00\na,-8.20,41.80\nb,9.15,50.95\n",
    ],
    ids=range(14),
)
def test_no_total_is_guessed(drafted, content):
    text, contract = drafted(content)
    assert contract.totals is None and "--sum" in text


def test_a_named_sum_is_shown_split_and_never_added_across_its_groups(drafted):
    assert "# Its total by currency:\n#   eur | 9.00\n#   usd | 30.00\n" in drafted(CHARGES, sum="amount")[0]
    text, contract = drafted(CHARGES, sum="Amount", by=["Currency"])
    assert (contract.totals.by, "#   usd | buy | 15.00" in text) == (["currency"], True)
    assert "39.00" not in text and "24.00" not in text
    with pytest.raises(LabError, match="the files have Date, Amount, Currency, Side"):
        drafted(CHARGES, sum="Total")


def test_a_balance_proves_which_marks_give_the_sign(drafted):
    rows = "toka,5.10,94.90\ningia,10.00,104.90\ntoka,1.25,103.65\ntoka,2.00,101.65\n"
    text, contract = drafted("Kind,Amount,Left\n" + rows)
    assert contract.columns["amount"].sign.negative == ["toka"] and "with a total of 1.65" in text


def test_a_balance_that_fails_beyond_the_sample_proves_nothing(drafted, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_ROWS", 4)
    monkeypatch.setattr("lab.feeds.draft.balances._ROWS", 4)
    rows = "a,b\n1.10,1.10\n2.20,3.30\n3.30,6.60\n4.40,11.00\n"
    assert drafted(rows + "1.00,12.00\n")[1].totals.sum == "a"
    assert drafted(rows + "1.00,13.00\n")[1].totals is None


def test_an_opening_balance_is_named_and_never_counted_in_a_second_file(drafted, tmp_path):
    march = "Text,Amount,Balance\nDevir,50.00,50.00\na,-8.20,41.80\nb,9.15,50.95\n"
    april = "Text,Amount,Balance\nc,-1.25,49.70\nDevir,50.95,50.95\n"  # newest first
    assert drafted(march, april)[1].totals is None
    text, _ = drafted(march)
    assert "on line 2, equals its own balance" in text
    store, contract = lab.Store(tmp_path / "store"), tmp_path / "feed.toml"
    contract.write_text(text)
    assert [store.ingest(contract, tmp_path / f"file-{n}.csv").status for n in (0, 1)] == ["applied", "held"]
    contract.write_text(text.replace("[file]", "[file]\nskip_rows = ['(^|,)Devir(,|$)']", 1))
    assert store.ingest(contract, tmp_path / "file-1.csv").status == "applied"
    store.replay(contract, "v2", reread=True, promote=True)
    assert store.totals("file")["total"].to_list() == [Decimal("-0.30")]


@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_world_row_holds_a_table_only_if_it_is_totalled(drafted, place):
    rows = ["Chad,1772", "Mali,2259", "Peru,3404", "Fiji,92"]
    content = "\n".join(["Country,People", *rows[:place], "World,7527", *rows[place:], ""])
    assert "gives 5 records" in drafted(content)[0] and "total of other rows" not in drafted(content)[0]
    assert f"line {place + 2} is a total of other rows" in drafted(content, sum="People")[0]


def test_a_named_row_with_no_values_is_a_record(drafted):
    rows = "Ada,1990-01-02,1.70\nBo,,\nCy,1985-03-04,1.82\nEd,1970-05-06,1.65\nDi,Not available,Not available\n"
    text, contract = drafted("Name,Born,Height\n" + rows)
    assert "gives 5 records" in text and contract.columns["born"].null == ["Not available"]
    assert "gives 5 records" in drafted("Name,Born,Height\n" + rows + ",,\nPrinted today,,\n")[0]


def test_a_label_that_every_row_has_marks_no_total(drafted):
    assert "gives 3 records" in drafted("Area,What,n\nA,total area,1500\nB,total area,2500\nC,total area,4000\n")[0]


def test_one_word_among_whole_numbers_is_a_missing_value_and_letters_are_codes(drafted):
    columns = drafted("count,chromosome\n5,1\n7,2\nNot available,X\n100,3\n")[1].columns
    assert [(column.type, column.null) for column in columns.values()] == [("integer", ["Not available"]), ("text", [])]


def test_files_with_and_without_a_header_share_a_draft(drafted):
    text, _ = drafted("Date,Amount\n2026-01-01,8.20\n2026-01-02,1.00\n", "2026-02-01,3.00\n2026-02-02,2.00\n", sum="2")
    assert "a total of 9.20" in text and "a total of 5.00" in text and "invalid" not in text


def test_a_new_header_is_a_new_name_only_for_cells_that_look_alike(drafted):
    _, contract = drafted("Payee,Debit\na,8.20\nb,1.20\n", "Supplier,Memo\nc,hello\nd,there\n")
    assert [column.header for column in contract.columns.values()] == [["Payee", "Supplier"], None, None]


def test_whole_numbers_are_integers_unless_padded(drafted):
    columns = drafted("customer_id,zip\n1,01234\n2,12345\n100,23456\n")[1].columns
    assert [column.type for column in columns.values()] == ["integer", "text"]


def test_the_time_of_an_export_is_left_undeclared(drafted):
    files = (f"Day,Exported At\n2026-0{n}-01,2026-0{n}-28 10:00\n2026-0{n}-02,2026-0{n}-28 10:00\n" for n in (1, 2))
    assert list(drafted(*files)[1].columns) == ["day"]


@pytest.mark.parametrize(
    ("offset", "has_period"), [("+02:00", False), ("-00:30", False), ("Z", True), ("+00:00", True)]
)
def test_times_with_an_offset_do_not_get_utcs_months(drafted, offset, has_period):
    _, contract = drafted(f"at,n\n2026-04-01T00:30:00{offset},1\n2026-04-02T09:00:00{offset},2\n", sum="n")
    assert bool(contract.totals.period) == has_period


def test_marks_for_no_value_and_short_rows_need_no_tolerance(drafted):
    text, contract = drafted("a,b,c\nx,1.5,p\ny,:\nz,Not available,q\nw,2.5\n", sum="b")
    assert (contract.columns["b"].null, contract.file.min_fields) == ([":", "Not available"], 2)
    assert "4 records, with a total of 4.00" in text and "max_invalid" not in text


def test_drafted_patterns_drop_no_later_payment(drafted, tmp_path):
    head = "Date,Payee,Note,Amount\n"
    rows = "Costs\n2026-05-04,Mill,,8.20\n2026-05-06,Dale,x,61.55\n2026-05-31,Total,,69.75\n"
    _, contract = drafted(head + rows)
    later = "Sales\n2026-06-02,Total Gas,,5.00\nJune 3 2026;Mill;;7.00\n2026-06-30,Total,,12.00\n"
    (tmp_path / "later.csv").write_text(head + later)
    list(reader := Reader(tmp_path / "later.csv", contract))
    assert (reader.passed_over, reader.measurements.invalid, reader.measurements.total) == ({2, 5}, 1, "5.00")


def test_json_lines_with_a_broken_line_stay_invalid_and_below_a_comment_are_refused(drafted):
    lines = '{"n": 1.5, "at": "2026-03-01"}\n' * 3
    text, contract = drafted(lines + '{"n": 2.5,}\n')
    assert contract.file.skip_rows == [] and "1 invalid" in text
    with pytest.raises(LabError, match="JSON lines below"):
        drafted("# an export\n" + lines)


@pytest.mark.parametrize("seed", range(12))
def test_an_ordinary_table_loses_no_row_and_is_not_held(drafted, tmp_path, seed):
    """Small numbers repeat and add up by chance, prose says "total", and any cell may be empty."""
    rng = random.Random(seed)
    cells = [
        lambda: str(rng.randint(0, 3)),
        lambda: str(rng.choice([100, 200, 300])),
        lambda: str(Decimal(rng.randint(1, 30)) / 2),
        lambda: f"2026-01-{rng.randint(10, 28)}",
        lambda: " ".join(rng.choices(["total", "sum", "plain", "red", "long", "days", "shirt", "soft"], k=4)),
    ]
    count = rng.choice([12, 60, 400])
    rows = ("|".join([str(n), *(cell() if rng.random() > 0.05 else "" for cell in cells)]) for n in range(1, count + 1))
    text, contract = drafted("id|a|b|c|day|about\n" + "\n".join(rows) + "\n")
    list(reader := Reader(tmp_path / "file-0.csv", contract))
    assert (contract.totals, reader.measurements.records, reader.measurements.invalid) == (None, count, 0), text
    assert [check for check in reader.checks if check.action in ("hold", "reject")] == []


CARD = "Date,Text,Amount{}\n2026-03-02,a,-10.15{}\n2026-03-03,b,-50.40{}\n2026-03-20,Balance paid,60.55{}\n"


def test_a_payment_that_clears_the_charges_is_never_skipped_and_a_balance_vouches_for_it(drafted):
    text, contract = drafted(CARD.format("", "", "", ""), sum="Amount")
    assert contract.file.skip_rows == [] and "If it is a payment, release the batch" in text
    text, _ = drafted(CARD.format(",Left", ",89.85", ",39.45", ",100.00"))
    assert "3 records, with a total of 0.00" in text and "total of other rows" not in text


@pytest.mark.parametrize(
    ("content", "records"),
    [
        ("code,name\na,b\nc,d\ne,f\ng,h,i,j\n", 3),  # one long row is no header
        ("State,Post-9/11GI Bill,Active,Reserve,Other\nAL,7738,5779,2075,3\nAK,1781,561,170,4\n", 2),
        ("self,other\n1.5,2.5\n", 1),
    ],
)
def test_the_first_row_of_an_ordinary_table_is_its_header(drafted, content, records):
    text, contract = drafted(content)
    assert f"gives {records} record" in text and content.lower().startswith(next(iter(contract.columns)))
