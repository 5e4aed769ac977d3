"""The quick readers of JSON, xlsx and Parquet against the careful ones, and the files on which they are used."""

import io
import json
import zipfile
from contextlib import nullcontext
from datetime import date, datetime
from random import Random
from unittest.mock import patch

import duckdb
import openpyxl
import polars as pl
import pytest
import xlsxwriter

from lab import thresholds
from lab.feeds.formats import blocks, objects, sheet_columns
from lab.feeds.values import typed

COLUMNS = """
id = { type = "text", required = false }
amount = { type = "decimal", scale = 3, required = false }
at = { type = "timestamp", required = false }
"""
SETTINGS = ["", 'decimal = ","']


def findings(found):
    assert found.check("structure").action == "pass"
    return [*found.records.rows(), *found.invalid.rows(), *found.problems.rows(), *found.reader.checks]


JSON_KEYS = ['"id"', '"amount"', '"at"', '"a:b"', '"\\u00e9"']
ODD_KEYS = ['"ID"', '"é"', '"\\u0069d"', '"x\\"y"', '""']
JSON_VALUES = r"""
1 0 -0 -12 1.10 1.234 -0.0 9007199254740993.01 1.5e2 1E-70 true null NaN "" "x" "1.234" "null" ",:}" "\"" "a\\"
"\u00e9\n" "\ud83d\ude00" "é" "2026-01-15T10:00:00Z" [] {} [1.50,"]",null,1e2] {"b":{"c":[true]},"a":"\u001f:\/\u007f"}
123456789012345678901234567890 [123456789012345678901234567890,-0]
""".split()  # noqa: SIM905
ODD_VALUES = r"""
01 1. +1 .5 nul -Infinity "\ud800" "\x" "\u12" "a [NaN] [1,] [} {"a":1,"a":2} {"a":1,"a":"\u003a"} [[[[[[[1]]]]]]]
1e999999999999999999999 1}{"id":2 1,
""".split()  # noqa: SIM905


def some_object(random, oddity):
    keys = random.sample(JSON_KEYS, random.randint(0, 5)) + [random.choice(JSON_KEYS + ODD_KEYS)] * (
        random.random() < oddity
    )
    gap = random.choice(["", "", " ", "\t "])
    pairs = (f"{key}:{gap}{random.choice(ODD_VALUES if random.random() < oddity / 4 else JSON_VALUES)}" for key in keys)
    return (
        "{" + f",{gap}".join(pairs) + random.choice(["}", " }"] if random.random() > oddity else ["", ",}", "} ", "}}"])
    )


@pytest.mark.parametrize("seed", range(9))
def test_json_is_split_as_its_objects_would_be_decoded_one_by_one(read, seed):
    random = Random(seed)
    lines = ['{"id": 1, "amount": 2, "at": null}', *(some_object(random, seed % 3 / 8) for _ in range(40))]
    if seed % 3 == 0:
        content = "[\n" + random.choice([",", " ,\n"]).join(lines) + "]"
    else:
        content = "".join(line + random.choice(["\n", "\n", "\r\n", "\r", "\n \n"]) for line in lines)
    file = SETTINGS[seed % 2]
    with thresholds.tiny() if seed in (5, 6) else patch.object(thresholds, "PIECE_BYTES", 1200):
        quick = read(content, COLUMNS, file=file)
    no_pattern = patch.object(objects.ObjectKeys, "pattern", side_effect=ValueError)
    with no_pattern, patch.object(objects, "_leading_items", return_value=(pl.Series(dtype=pl.String), 0)):
        assert findings(quick) == findings(read(content, COLUMNS, file=file))


STYLES = ["0.00", "yyyy-mm-dd hh:mm", "00000", "[h]:mm"]
NUMBERS = """
7 -0 501 1.234 1.1000000000000001 0.30000000000000004 2.0000000001 0.5 59 46037 46037.4305555556 46037.000001 1E-7
12345678901234.56 999999999999999 1.2345678901234568E+18 3000000 0.333333333333333315
""".split()  # noqa: SIM905
CELLS = [
    "/>",
    ' s="1" />',
    ' t="s"><v>3</v></c>',
    ' t="b"><v>1</v></c>',
    ' t="str"><f>A1&amp;"x"</f><v>a &amp;lt; b</v></c>',
    ' t="str"><f>A1</f><v></v></c>',
    ' t="inlineStr"><is><t xml:space="preserve"> 1.234 </t></is></c>',
    '><f t="shared" si="0"/><v>3</v></c>',
]
ODD_CELLS = [
    ' t="e"><v>#N/A</v></c>',
    "><f>1+1</f></c>",
    "><f>1+1</f><v/></c>",
    "><f>1+1</f><v>0</v></c>",
    ' t="d"><v>2026-01-15T00:00:00</v></c>',
    ' t="inlineStr"><is><t>a_x000D_&#233;\r\n</t></is></c>',
    ' t="inlineStr"><is><r><t>a</t></r><r><t>b</t></r></is></c>',
    " s='2'><v>46037</v></c>",
]


def some_row(random, line):
    def cell():
        if (draw := random.random()) < 0.4:
            return random.choice(ODD_CELLS if draw < 0.05 else CELLS)
        return f' s="{random.choice([0, 0, 0, 1, 2, 2, 3, 4])}" t="n"><v>{random.choice(NUMBERS)}</v></c>'

    cells = "".join(
        f'<c r="{letter}{line}"{cell()}' for letter in "ABCDE" if random.random() < (0.05 if letter == "E" else 0.8)
    )
    attributes = random.choice(["", "", ' spans="1:4"', ' ht="12.8" hidden="false"', ' hidden="1"'])
    return f'<row r="{line}"{attributes}>{cells}</row>'


def with_rows(rows, merged="", **options):
    with xlsxwriter.Workbook(data := io.BytesIO(), options) as book:
        sheet = book.add_worksheet()
        for position, (name, style) in enumerate(zip(["id", "amount", "at", "more"], STYLES, strict=True)):
            sheet.write(0, position, name, book.add_format({"num_format": style}))
    with zipfile.ZipFile(data) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).decode().replace("</sheetData>", f"{rows}</sheetData>{merged}"))
    return edited.getvalue()


@pytest.mark.parametrize("seed", range(8))
def test_a_sheet_is_split_as_its_rows_would_be_parsed_one_by_one(read, seed):
    random = Random(seed)
    rows = [some_row(random, line) for line in range(2, 150) if random.random() < 0.9]
    rows[90] = {5: "<row><c><v>1</v></c></row>", 6: f"<!-- {some_row(random, 999)} -->"}.get(seed, "")
    merged = '<mergeCells><mergeCell ref="A20:A45"/><mergeCell ref="B50:B52"/></mergeCells>' * (seed % 3 == 0)
    content, file = with_rows("".join(rows), merged, date_1904=seed == 2), SETTINGS[seed // 4]
    columns = COLUMNS.replace("timestamp", "text") if seed % 2 else COLUMNS
    with thresholds.tiny() if seed == 3 else patch.object(thresholds, "PIECE_BYTES", 8000):
        quick = read(content, columns, file=file)
    with patch.object(sheet_columns.SheetColumns, "_split", return_value=(None, None, b"")):
        assert findings(quick) == findings(read(content, columns, file=file))


@pytest.mark.parametrize("rows", ['<row r="3"><c r="A3"><v>1</v></c></row>' * 2, '<row r="3"><c r="A3"><v>1</v></row>'])
@pytest.mark.parametrize("sizes", [nullcontext, thresholds.tiny])
def test_damage_far_below_the_header_rejects_a_sheet(read, rows, sizes):
    sound = "".join(f'<row r="{line}"><c r="A{line}"><v>1</v></c></row>' for line in (2, 2000, 4000))
    with sizes():
        assert read(with_rows(sound + rows.replace("3", "3000") + '<row r="5000"/>'), COLUMNS).refusals == {
            "format": "reject"
        }


def typed_columns(random):
    floats = [0.1 + 0.2, -0.0, 1e15, 1e22, 1e-7, 2.0**63, float("nan"), float("inf"), 1.005, 123456789012345.67]
    floats += [random.randrange(10 ** random.randint(1, 17)) / 10 ** random.randint(0, 4) for _ in range(200)]
    yield pl.Series(floats)
    yield pl.Series([0, -5, 2**53 + 1, 2**63 - 1, -(2**63)])
    yield pl.Series([7, 2**64 - 1], dtype=pl.UInt64)
    yield pl.Series(["1.234", "-2", "1.2345", "0.5", "9" * 25, "1" + "0" * 25, "9" * 34]).cast(pl.Decimal(38, 4))
    yield pl.Series([True, False])
    yield pl.Series([date(2026, 3, 29), date(1, 1, 1), date(9999, 12, 31)])
    hours = pl.Series(
        [datetime(2026, *at) for at in [(3, 29, 1, 30), (10, 25, 1, 30), (7, 1), (7, 1, 9, 5, 1, 250_000)]]
    )
    for zone in (None, "Asia/Tokyo"):
        yield pl.concat([hours, pl.Series([datetime.min, datetime.max])]).dt.replace_time_zone(zone)
        yield pl.concat(hours.dt.epoch("ns") + extra for extra in (0, 1)).cast(pl.Datetime("ns", zone))


@pytest.mark.parametrize("file", SETTINGS)
def test_a_typed_column_is_read_as_its_text_would_be(read, file):
    kinds = ['"integer", max = 6', '"decimal", scale = 3', '"float"', '"date"', '"timestamp"', '"boolean"']
    for values in typed_columns(Random(0)):
        cells = pl.concat([values, values.clear(1)])
        frame = pl.DataFrame({f"c{n}": cells for n in range(len(kinds))}).with_columns(id=pl.lit("x"))
        frame.write_parquet(data := io.BytesIO())
        columns = "\n".join(f"c{n} = {{ type = {kind} }}" for n, kind in enumerate(kinds))
        options = {"top": 'timezone = "Europe/London"', "file": file}
        quick = read(data.getvalue(), columns, **options)
        with patch.object(typed, "takes", return_value=False):
            assert findings(quick) == findings(read(data.getvalue(), columns, **options)), values.dtype


USUAL = pl.DataFrame(
    {
        "id": [f"é/{n}" for n in range(300)],
        "amount": [None if n % 7 == 0 else n / 8 for n in range(300)],
        "at": [datetime(2026, 1, 15, n % 24, n % 60) for n in range(300)],
        "Note (€)": [None if n % 3 else 'a "b" & <c>' for n in range(300)],
        "paid": [n % 2 == 0 for n in range(300)],
    }
)
NESTED = USUAL.with_columns(tags=pl.concat_list("id"), payer=pl.struct("amount", "paid"))


def by_openpyxl(path):
    book = openpyxl.Workbook()
    for row in (USUAL.columns, *USUAL.rows()):
        book.active.append(row)
    book.save(path)


def by_duckdb(options):
    return lambda path: duckdb.from_arrow(NESTED.to_arrow()).query("t", f"COPY t TO '{path}' ({options})")


def without_nulls(path):
    rows = ({key: value for key, value in row.items() if value is not None} for row in NESTED.to_dicts())
    path.write_text("\n".join(json.dumps(row, default=str) for row in rows))


WRITERS = {
    "polars lines": NESTED.write_ndjson,
    "polars array": NESTED.write_json,
    "polars parquet": NESTED.write_parquet,
    "duckdb lines": by_duckdb("FORMAT json"),
    "duckdb array": by_duckdb("FORMAT json, ARRAY true"),
    "duckdb parquet": by_duckdb("FORMAT parquet"),
    "json.dumps lines": without_nulls,
    "json.dumps array": lambda path: path.write_text(json.dumps(NESTED.to_dicts(), default=str, indent=2)),
    "xlsxwriter": USUAL.write_excel,
    "openpyxl": by_openpyxl,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_what_common_programs_write_needs_no_careful_reader(read, tmp_path, writer):
    WRITERS[writer](path := tmp_path / "written.xlsx")
    columns = COLUMNS.replace('"text", required = false', '"text"')
    with (
        patch.object(blocks, "from_rows", wraps=blocks.from_rows) as careful,
        patch.object(blocks, "column_text", wraps=blocks.column_text) as column,
    ):
        found = read(path.read_bytes(), columns, top='key = ["id"]')
    assert found.records.select(
        "id", pl.col("amount").cast(pl.Float64), pl.col("at").dt.replace_time_zone(None)
    ).equals(USUAL[:, :3])
    assert (
        sum(len(call.args[0]) for call in careful.call_args_list) <= 1
    )  # A sheet's last row is parsed with the end of the document.
    assert {call.args[0].dtype for call in column.call_args_list} <= {pl.String()}


def test_a_typed_file_needs_no_column_of_text(read):
    pl.DataFrame({"amount": [1, 2, 3]}).write_parquet(data := io.BytesIO())
    assert read(data.getvalue(), 'amount = { type = "integer" }').records["amount"].to_list() == [1, 2, 3]
