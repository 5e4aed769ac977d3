import io
import json
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from msgspec.structs import replace

from lab.feeds.raw import raw_records, raw_texts
from lab.feeds.reading import Reader

DAY = date(2026, 1, 15)
HEADER = ["ID", "Account", "Amount", "At"]


def workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "dd/mm/yyyy"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows, 1):
                for position, cell in enumerate(row, 1):
                    if cell == "#DIV/0!":
                        sheet.write_formula(number, position, "=1/0", None, cell)
                    else:
                        sheet.write(number, position, cell)
    return buffer.getvalue()


def parquet(**columns):
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_parquet(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("file", ["", 'decimal = ","'])
def test_a_workbook_is_read_from_its_typed_cells(read, file):
    rows = [["Payments"], [], HEADER, [7, "A", 0.1 + 0.2, DAY], [], ["007", "B", 1234, "15 Jan 2026"]]
    rows += [[8, "A", 1.005, DAY], [9, "A", "#DIV/0!", DAY], [10, "A", 12345678901234.56, DAY]]
    found = read(workbook(notes=[["Read me"]], data=rows), file=file)
    assert found.records.select("_line", "id", "amount", "at").rows() == [
        (5, "7", Decimal("0.30"), DAY),
        (7, "007", Decimal(1234), DAY),
        (10, "10", Decimal("12345678901234.56"), DAY),
    ]
    assert found.problems.select("line", "rule").rows() == [(8, "scale"), (9, "type")]
    raw = raw_records(found.path, found.reader.contract, [7])
    assert json.loads(raw[7]) == {"ID": "007", "Account": "B", "Amount": 1234, "At": "15 Jan 2026"}


def test_two_sheets_with_the_header_need_a_choice(read):
    content = workbook(jan=[HEADER, [1, "A", 1, DAY]], feb=[HEADER, [2, "A", 2, DAY]])
    assert read(content).refusals == {"sheet": "reject"}
    assert read(content, file='sheet = "feb"').texts("id") == ["2"]


def test_json_numbers_never_pass_through_a_float(read):
    lines = [
        '{"id": 1, "account": "A", "amount": 9007199254740993.01, "at": "2026-01-15"}',
        "",
        '{"AT": "2026-01-15", "amount": 1.5e2, "account": "B", "id": "2", "tags": {"a": [1]}}',
        '{"id": 3, "account": "A", "amount": 1.005, "at": "2026-01-15"}',
        '{"id": 4, "account": "A", "amount": 1, "amount": 2, "at": "2026-01-15"}',
        '{"id": 5, "account": "\\ud800", "amount": 1, "at": "2026-01-15"}',
        '{"id": 6, "account": null, "amount": 1e999999999, "at": "2026-01-15"}',
        '{"id": 7, "acc',
    ]
    found = read("\n".join(lines))
    assert found.texts("amount") == ["9007199254740993.01", "150.00"]
    rules = [(4, "scale"), (5, "json"), (6, "json"), (7, "required"), (7, "type"), (8, "json")]
    assert found.problems.select("line", "rule").rows() == rules
    assert raw_records(found.path, found.reader.contract, [3]) == {3: lines[2].encode()}


def test_json_may_leave_out_an_optional_key_but_not_a_required_one(read):
    columns = 'a = { type = "integer" }\nb = { type = "text", required = false }'
    assert read('{"a": 1}\n', columns).records.rows() == [(1, 1, 1, None)]
    assert read('{"b": "x"}\n', columns).refusals == {"header": "reject"}
    assert read('[{"a": 1}]', columns).records.rows() == [(1, 1, 1, None)]


def test_parquet_columns_are_judged_like_text(read):
    columns = 'n = { type = "integer" }\nx = { type = "decimal", scale = 7 }\nt = { type = "timestamp" }'
    moment = datetime(2026, 1, 15, 10, 20, 30, 500, tzinfo=UTC)
    times = pl.Series([moment] * 4).dt.convert_time_zone("Asia/Tokyo")
    content = parquet(N=[1.0, 2.0, 3.5, 4.0], x=[1.234, 1e-7, 1.0, float("nan")], t=times, extra=[[1], [], None, [2]])
    found = read(content, columns)
    assert found.records.select("n", "x", "t").rows() == [(1, Decimal("1.234"), moment), (2, Decimal("1e-7"), moment)]
    assert found.problems.select("line", "column", "rule").rows() == [(3, "n", "scale"), (4, "x", "type")]
    assert json.loads(raw_records(found.path, found.reader.contract, [2, 9])[2])["x"] == 1e-7


def one_row(*cells, **options):
    with xlsxwriter.Workbook(data := io.BytesIO(), options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a"])
        sheet.write_row(1, 0, cells)
    return data.getvalue()


def test_serial_dates_count_from_the_workbooks_own_epoch_except_in_what_release_0_2_read(read):
    column = 'a = { type = "date", format = "spreadsheet" }'
    assert read(one_row(46037), column).texts("a") == ["2026-01-15"]
    found = read(one_row(46037 - 1462, date_1904=True), column)
    assert found.texts("a") == ["2026-01-15"]
    (chunk,) = Reader(found.path, replace(found.reader.contract, edition=2))
    assert chunk.records["a"].item() == date(2022, 1, 14)


def test_a_workbooks_parts_ignore_case_and_its_rows_are_shown_in_any_encoding(read):
    with zipfile.ZipFile(io.BytesIO(one_row("Zoë"))) as book, zipfile.ZipFile(data := io.BytesIO(), "w") as renamed:
        for name in book.namelist():
            renamed.writestr(name.replace("sharedStrings", "SharedStrings"), book.read(name))
    found = read(data.getvalue(), 'a = { type = "text" }', file='encoding = "cp1252"')
    (raw,) = raw_records(found.path, found.reader.contract, [2]).values()
    assert found.texts("a") == ["Zoë"]
    assert raw_texts(found.path, found.reader.contract, [2])[2] == raw.decode() == '{"a": "Zoë"}'


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(("repeats", "refusals"), [(2, {}), (2000, {"limit": "reject"})])
def test_parquet_rows_that_share_a_long_text_are_read_or_refused_unexpanded(read, store_schema, repeats, refusals):
    texts = pa.DictionaryArray.from_arrays([0] * 20 + [1] * repeats, ["short", "x" * (3 << 20)])
    pq.write_table(pa.table({"a": texts}), data := io.BytesIO(), compression="zstd", store_schema=store_schema)
    found = read(data.getvalue(), 'a = { type = "text" }')
    assert (found.refusals, found.records.height) == (refusals, 0 if refusals else 22)


def test_a_long_text_that_is_shared_inside_lists_is_refused_too(read):
    texts = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * (3 << 20)])
    lists = pa.ListArray.from_arrays(range(2001), pa.StructArray.from_arrays([texts], ["text"]))
    pq.write_table(pa.table({"a": lists}), data := io.BytesIO(), compression="zstd", store_schema=False)
    assert read(data.getvalue(), 'a = { type = "text" }').refusals == {"limit": "reject"}


def test_a_damaged_document_is_rejected(read):
    book = bytearray(workbook(data=[HEADER, *([n, "A", n, DAY] for n in range(50))]))
    start = book.index(b"xl/worksheets/sheet1.xml") + 100
    book[start : start + 50] = bytes(50)
    for content in (parquet(id=["1"])[:-20], bytes(book)):
        assert read(content).refusals == {"format": "reject"}
