import pytest

from lab import thresholds
from lab.errors import LabError
from lab.feeds.control import compare, load_control
from lab.store.findings import ColumnMeasure, Control, Measurements

HEADER = "id,account,amount,at\n"
CHANGES = 'mode = "changes"\nkey = ["id"]'
OPTIONAL = 'id = { type = "text" }\nv = { type = "decimal", scale = 2, required = false }'


def amounts(*values):
    return HEADER + "".join(f"{n},A,{value},2026-01-15\n" for n, value in enumerate(values, 1))


def test_a_collection_is_measured_over_its_valid_records(read):
    measured = read(amounts("1.10", "0", "x", "2")).reader.measurements
    assert (measured.records, measured.invalid, measured.total) == (4, 1, "3.10")
    assert (measured.columns["amount"], measured.columns["id"]) == (ColumnMeasure(0, 1), ColumnMeasure(0, None))


@pytest.mark.parametrize(
    ("content", "rest", "held"),
    [
        (HEADER, "", "empty"),
        (amounts("0", "0.00"), "", "all_zero"),
        (amounts("0"), "", None),
        (amounts("1", "-1"), "", None),
        (amounts("1"), "[policy]\nrecords = [2, 3]", "volume"),
        (amounts("1", "2"), "[policy]\nrecords = [2, 3]", None),
        (amounts("1"), '[policy]\nrequired_keys = { account = ["A", "B"] }', "required_keys"),
        (amounts("1"), "[policy]\nrequired_keys = { at = [2026-01-15] }", None),
        (amounts("1", "2") + "Grand total,A,3,2026-01-31\n", "", "total_row"),
        (amounts("1", "2") + "Total,,3,\n", "", "total_row"),
        (amounts("1", "2") + "Total Gas,A,4,2026-01-31\n", "", None),
        (amounts("1", "2", "3"), "", None),
    ],
    ids=range(12),
)
def test_a_suspect_collection_is_held(read, content, rest, held):
    assert read(content, rest=f'[totals]\nsum = "amount"\n{rest}').refusals == ({held: "hold"} if held else {})


def test_an_empty_column_holds_the_batch_only_where_it_is_the_point(read):
    content = "id,v\n1,\n2,\n"
    assert read(content, OPTIONAL).check("all_null").action == "note"
    summed = read(content, OPTIONAL, rest='[totals]\nsum = "v"')
    assert (summed.refusals, summed.reader.measurements.total) == ({"all_null": "hold"}, None)
    assert read(content, OPTIONAL, rest='[policy]\nnot_all_null = ["v"]').refusals == {"all_null": "hold"}
    assert read(content, OPTIONAL, top='mode = "replace"\nkey = ["id"]').refusals == {"all_null": "hold"}


@pytest.mark.parametrize("block_bytes", [20, 1000])
@pytest.mark.parametrize(
    ("last", "refusals"),
    [
        ("Total,,3.00,2\n\n,,,\n" + "\n" * 50, {}),
        (",,4,2\n", {"trailer_total": "hold"}),
        (",,3,3\n", {"trailer_count": "hold"}),
        ("", {"trailer": "hold"}),
    ],
    ids=range(4),
)
def test_a_trailer_is_compared_and_is_no_record(read, monkeypatch, block_bytes, last, refusals):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", block_bytes)
    found = read(amounts("1", "2") + last, file='trailer = { total = "amount", count = "at" }')
    assert (found.refusals, found.reader.measurements.records) == (refusals, 2)


def test_both_sides_of_a_trailer_are_kept(read):
    check = read(amounts("1", "2") + 'Sum,,"1,003"\n', file='trailer = { total = "amount" }').check("trailer_total")
    assert (check.found, check.expected) == ("3.00", "1003")
    assert read(amounts("1"), file='trailer = { total = "amount", required = false }').refusals == {}


@pytest.mark.parametrize(
    ("rows", "held"),
    [
        ('1,"A,1,2026-01-02\n2,A,2,2026-01-02\n3,A",4,2026-01-02\n', True),
        ('1,"A,1,2026-01-02\n3,A",4,2026-01-02\n', True),
        ('"first\nsecond",A,4,2026-01-02\n', False),
        ('1,"Flat 1, High St, Leeds, UK\nFlat 2, High St, Leeds, UK",4,2026-01-02\n', False),
    ],
)
def test_a_record_inside_a_quoted_cell_holds_the_batch(read, rows, held):
    found = read(HEADER + rows)
    assert (found.records.height, found.refusals) == (1, {"quoted_record": "hold"} if held else {})


def test_own_rules_judge_records_and_whole_collections(read, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 20)
    rules = """[rules]
    small = 'pl.col("amount") < 10'
    balanced = 'pl.col("amount").sum() == 0'
    distinct = 'pl.col("amount").is_unique()'
    known = 'pl.col("amount").is_not_null()'
    """
    found = read(amounts("1", "50", "x", "1", "-2"), rest=rules)
    assert found.problems.select("record", "rule", "value").rows() == [(2, "small", "50"), (3, "type", "x")]
    assert (found.refusals, found.check("balanced").action) == ({"distinct": "hold"}, "pass")


def test_a_rule_that_raises_rejects_without_quoting_a_cell(read):
    found = read(HEADER + "secret,A,1,2026-01-15\n", rest="[rules]\nr = 'pl.col(\"id\").cast(pl.Int64) > 0'")
    assert found.refusals == {"r": "reject"}
    assert "secret" not in repr(found.reader.checks)


def test_a_delete_needs_only_its_key_and_order(read):
    columns = 'id = { type = "text" }\nv = { type = "integer" }\nop = { type = "text" }\nn = { type = "integer" }'
    rest = """[changes]
    order = "n"
    delete = { column = "op", values = ["D"] }
    [totals]
    sum = "v"
    [rules]
    known = 'pl.col("v").is_not_null()'
    """
    found = read("id,v,op,n\na,,D,1\nb,,D,2\nc,,D,\n,,D,3\nd,,U,4\n", columns, top=CHANGES, rest=rest)
    assert (found.texts("id"), found.refusals) == (["a", "b"], {})
    assert found.problems.filter(rule="required").select("line", "column").rows() == [(4, "n"), (5, "id"), (6, "v")]


def test_the_summed_columns_currency_is_measured_without_its_cell(read):
    dollars, again, zloty, plain = (read(amounts(cell)).reader.measurements for cell in ("$1", "2 $", "1 PLN", "1"))
    assert dollars.currency == again.currency != zloty.currency
    assert plain.currency is None and zloty.currency and "PLN" not in repr(zloty)


def test_a_title_is_measured_whatever_its_padding(read):
    titles = ("Account 1\n", " Account 1,,,\n\n", "Account 2\n", "")
    first, resaved, other, none = (read(title + amounts("1")).reader.measurements.title for title in titles)
    assert first == resaved != other and none is None


def test_a_control_total_stays_exact(tmp_path):
    (tmp_path / "c.json").write_text('\ufeff{"total": 9007199254740993.01, "records": 2}')
    assert load_control(tmp_path / "c.json") == Control(records=2, total="9007199254740993.01")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("{", "not JSON"),
        ("[]", "expected an object"),
        ('{"record": 1}', "did you mean records"),
        ('{"records": 1.5}', "records"),
        ('{"records": -1}', "records"),
        ('{"total": NaN}', "total"),
        ('{"total": 1, "total": 2}', "twice"),
        ('{"sha256": "abc"}', "sha256"),
        ('{"business_date": "01/02/2026"}', "business_date"),
        ('{"first_date": "2026-02-01", "last_date": "2026-01-31"}', "after last_date"),
    ],
)
def test_a_wrong_control_file_is_refused_by_name(tmp_path, text, says):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(LabError, match=says):
        load_control(tmp_path / "c.json")


def test_every_statement_of_a_control_file_is_compared():
    measured = Measurements(records=2, total="5.00")
    right = compare(Control(records=2, total="5", sha256="a" * 64, pages=2, snapshot="s"), measured, "a" * 64)
    assert [check.action for check in right] == ["pass"] * 4
    wrong = compare(Control(records=3, total="5.01", sha256="b" * 64, pages=2), measured, "a" * 64)
    assert [(check.action, check.found) for check in wrong] == [
        ("hold", "2"),
        ("hold", "5.00"),
        ("hold", "a" * 64),
        ("note", "unknown"),
    ]
    assert compare(Control(total="5"), Measurements(records=2), "")[0].action == "hold"
