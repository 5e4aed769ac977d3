"""Workbooks and Parquet files in the corners of their specifications."""

import io
import uuid
import zipfile
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from lab import thresholds

TEXT = 'id = { type = "text" }\ncell = { type = "text" }'
AMOUNT = 'id = { type = "text" }\ncell = { type = "decimal", scale = 2 }'
MOMENT = 'id = { type = "text" }\ncell = { type = "timestamp" }'
KEY = uuid.UUID("30313233-3435-3637-3839-616263646566")  # Its bytes are also text.


def workbook(fill):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "cell"])
        sheet.write(1, 0, "a")
        fill(book, sheet)
    return buffer.getvalue()


def edited(content, part, old, new):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        assert old in source.read(part).decode()
        for name in source.namelist():
            target.writestr(name, source.read(name).decode().replace(old, new) if name == part else source.read(name))
    return buffer.getvalue()


def with_cell(xml):
    plain = workbook(lambda book, sheet: sheet.write(1, 1, 77))
    return edited(plain, "xl/worksheets/sheet1.xml", '<c r="B2"><v>77</v></c>', xml)


def parquet(table, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(table), buffer, **options)
    return buffer.getvalue()


def test_a_hidden_sheet_does_not_stand_in_for_a_changed_one(read):
    def fill(book, sheet):
        sheet.write(0, 1, "renamed")
        hidden = book.add_worksheet()
        hidden.write_row(0, 0, ["id", "cell"])
        hidden.write_row(1, 0, ["old", "x"])
        hidden.hide()

    assert read(workbook(fill), TEXT).refusals == {"header": "reject"}


@pytest.mark.parametrize(
    ("columns", "xml"),
    [
        (TEXT, '<c r="B2" t="e"><v>#N/A</v></c>'),
        (AMOUNT, '<c r="B2"><f>1+1</f></c>'),
        (AMOUNT, '<c r="B2"><f>1+1</f><v>0</v></c>'),
        (TEXT, '<c r="B2"><v>1.2345678901234568E+18</v></c>'),
    ],
)
def test_a_cell_with_no_value_to_trust_is_invalid(read, columns, xml):
    found = read(with_cell(xml), columns)
    assert (found.records.height, found.invalid.height) == (0, 1)


@pytest.mark.parametrize(
    ("columns", "xml", "value"),
    [
        (MOMENT, '<c r="B2" t="d"><v>2026-01-15T10:00:00+02:00</v></c>', datetime(2026, 1, 15, 8, tzinfo=UTC)),
        (TEXT, '<c r="B2" t="inlineStr"><is><t>a_x000D_b</t></is></c>', "a\rb"),
        (AMOUNT, f'<c r="B2"><v>{10000000000.1 + 0.2!r}</v></c>', Decimal("10000000000.30")),
    ],
)
def test_a_cell_is_read_as_the_sheet_shows_it(read, columns, xml, value):
    assert read(with_cell(xml), columns).records["cell"].to_list() == [value]


def test_a_padded_number_keeps_its_zeros_as_text(read):
    content = workbook(lambda book, sheet: sheet.write(1, 1, 501, book.add_format({"num_format": "00000"})))
    assert (read(content, TEXT).texts("cell"), read(content, AMOUNT).texts("cell")) == (["00501"], ["501.00"])


def test_hidden_rows_are_noted_and_merged_cells_are_filled(read):
    def fill(book, sheet):
        sheet.write(2, 0, "b")
        sheet.merge_range(1, 1, 2, 1, "both")
        sheet.set_row(2, options={"hidden": True})

    found = read(workbook(fill), TEXT)
    assert (found.texts("cell"), found.check("hidden_rows").found) == (["both", "both"], "1")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(100), "xls"),
        (b"<html><table><tr><td>id</td></tr></table></html>", "HTML"),
        (
            edited(
                with_cell(""), "_rels/.rels", "schemas.openxmlformats.org/officeDocument/2006", "purl.oclc.org/ooxml"
            ),
            "Strict",
        ),
    ],
    ids=["xls", "html", "strict"],
)
def test_a_format_that_is_not_read_is_named(read, content, name):
    assert name in read(content, TEXT).check("format").message


def test_the_spelling_of_bytes_does_not_depend_on_their_neighbours(read):
    for others in ([], [b"\xff" * 16]):
        ids = ["a", "b"][: 1 + len(others)]
        keys = pa.array([KEY.bytes, *others], pa.uuid())
        assert read(parquet({"id": ids, "cell": keys}), TEXT).texts("cell")[0] == str(KEY)
        assert read(parquet({"id": ids, "cell": [b"K1", *others]}), TEXT).texts("cell")[0] == "K1"


@pytest.mark.parametrize(
    ("kind", "options"),
    [(pa.timestamp("us"), {"use_deprecated_int96_timestamps": True}), (pa.timestamp("us", "+05:30"), {})],
)
def test_an_instant_is_not_taken_for_local_time(read, kind, options):
    moment = datetime(2026, 1, 15, 10, tzinfo=UTC)
    content = parquet({"id": ["a"], "cell": pa.array([moment], kind)}, **options)
    assert read(content, MOMENT, top='timezone = "Asia/Tokyo"').records["cell"].to_list() == [moment]


def test_a_page_that_fails_its_checksum_rejects_the_file(read):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    content = parquet({"id": ["a"], "cell": ["1234.00"]}, **options)
    assert read(content.replace(b"1234.00", b"9234.00"), AMOUNT).refusals == {"format": "reject"}


def test_undeclared_columns_of_any_type_are_read(read, tmp_path):
    query = """SELECT 'a' AS id, 'x' AS cell, '{"k": 1}'::JSON AS extra, INTERVAL 3 DAY AS term, TIME '10:00' AS t"""
    duckdb.sql(query).write_parquet(str(tmp_path / "types.parquet"))
    wide = parquet({"id": ["a"], "cell": ["x"], "wide": pa.array([Decimal(10**70)], pa.decimal256(76, 0))})
    for content in ((tmp_path / "types.parquet").read_bytes(), wide):
        found = read(content, TEXT)
        assert (found.texts("cell"), found.refusals) == (["x"], {})


def test_a_small_file_that_repeats_a_long_text_is_read_in_blocks_bounded_by_bytes(read, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 100_000)
    content = parquet({"id": ["a"] * 200, "cell": ["x"] * 200, "note": ["y" * 10_000] * 200})
    found = read(content, TEXT)
    assert len(content) < 50_000
    assert (found.records.height, found.chunks >= 20) == (200, True)


def test_no_block_outgrows_its_size_when_long_shared_texts_follow_short_ones(read, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 100_000)
    found = read(parquet({"id": ["a"] * 80, "cell": ["x"] * 20 + ["y" * 30_000] * 60}), TEXT)
    assert max(chunk.records["cell"].str.len_bytes().sum() for chunk in found.reader) <= 100_000
