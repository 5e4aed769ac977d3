import gzip
import io
import zipfile
from datetime import date
from decimal import Decimal

import pytest

from lab import thresholds
from lab.feeds.formats import blocks, delimited
from lab.feeds.raw import raw_records, raw_texts

HEADER = "id,account,amount,at\n"
PLAIN = HEADER + "1,Å,1234.50,2026-01-15\n2,B,-2,2026-01-15\n"
ROWS = [("1", "Å", Decimal("1234.50"), date(2026, 1, 15)), ("2", "B", Decimal(-2), date(2026, 1, 15))]
TEXTS = 'a = { type = "text" }\nb = { type = "text", required = false }'
RATES = 'day = { type = "date" }\ncurrency = { type = "text" }\nrate = { type = "decimal", scale = 4, null = ["N/A"] }'
UNPIVOT = 'unpivot = { names = "currency", values = "rate" }'


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


SPELLINGS = {
    "mixed ends": '\ufeff"ID", Account ,AMOUNT,At\r\n1,Å,"1,234.50",15 Jan 2026\n\n2,B,(2),2026-01-15\r\n,,,\r\n',
    "title and semicolons": 'sep=;\n"Payments\n\nat;amount;account;id\n15.01.2026;1.234,50;Å;1\n15.01.2026;-2,00;B;2\n',
    "cr and tabs": PLAIN.replace(",", "\t").replace("\n", "\r").rstrip(),
    "bars": PLAIN.replace(",", " | "),
    "space before a quote": PLAIN.replace("1234.50", ' "1,234.50" '),
    "separator after the header": PLAIN.replace("at\n", "at,\n"),
    "separator after the rows": PLAIN.replace("15\n", "15,,\n"),
    "gzip": gzip.compress(PLAIN.encode()),
    "zip from a mac": zipped({"out/": "", "out/a.csv": PLAIN, "__MACOSX/out/._a.csv": "x", "out/.DS_Store": "x"}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_way_of_saving_gives_the_same_records(read, name):
    found = read(SPELLINGS[name])
    assert (found.records.select("id", "account", "amount", "at").rows(), found.refusals) == (ROWS, {})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32", "cp037"])
def test_an_encoding_is_declared_not_guessed(read, encoding):
    assert read(PLAIN.encode(encoding), file=f'encoding = "{encoding}"').texts("account") == ["Å", "B"]
    assert "encoding" in read(PLAIN.encode(encoding)).check("encoding").message


@pytest.mark.parametrize(
    ("content", "rule", "says"),
    [
        ("", "header", "empty"),
        ("id,account,sum,at\n", "header", 'lacks "amount"'),
        ("id,account,amount,at,Amount\n", "header", '"amount" more than once'),
        (HEADER + '1,A,1,2026-01-02\n2,"A,2,2026-01-02\n3,A,4,2026-01-02\n', "quote", "line 3"),
        (HEADER + '1,"A,2,2026-01-02\n2,"B",4,2026-01-02\n', "quote", "line 2"),
        (HEADER.encode() + b"1,A,1,2026-01-02\r\xa35\n", "encoding", "line 3"),
        (gzip.compress(PLAIN.encode())[:-9], "format", "cut short"),
        (zipped({"a.csv": PLAIN})[:-30], "format", "cut short"),
        (zipped({"a.csv": PLAIN, "b.csv": PLAIN}), "format", "2 files"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "format", "xls"),
        (HEADER.strip() + ",x" * 5000, "limit", "columns"),
    ],
    ids=range(11),
)
def test_a_structural_error_rejects_the_file(read, content, rule, says):
    found = read(content)
    assert found.refusals == {rule: "reject"}
    assert says in found.check(rule).message
    assert found.problems["rule"].to_list() == [rule]


def test_input_past_a_limit_is_refused(read):
    assert "field on line 2" in read("a,b\n1," + "x" * (5 << 20), TEXTS).check("limit").message
    assert "line 1" in read("x" * (17 << 20), TEXTS).check("limit").message
    bomb = b"a,b\n" + (b"1," + b"x" * (1 << 20) + b"\n") * 60
    for packed in (gzip.compress(bomb, 6), zipped({"a.csv": bomb})):
        assert "expands" in read(packed, TEXTS).check("limit").message


@pytest.mark.parametrize("last", ["pipe", '12" pipe'])
def test_ragged_rows_harm_no_neighbour(read, last):
    found = read(f"a,b\n1,\nPage 2\n3,x,,y\n,,z\n4,{last}\n", TEXTS)
    assert found.records.rows() == [(1, 2, "1", None), (5, 6, "4", last)]
    assert found.problems.select("line", "rule", "value").rows() == [
        (3, "fields", "Page 2"),
        (4, "fields", "3,x,,y"),
        (5, "fields", ",,z"),
    ]


def test_a_short_row_and_a_long_row_do_not_cancel(read):
    assert read("a,b\n1\n2,x,\n", TEXTS).problems["line"].to_list() == [2]


@pytest.mark.parametrize("cell", ["x^1", "(\u00b5/\u00fd"])
def test_a_first_cell_is_never_taken_for_a_file_signature(read, cell):
    assert read(f"a,b\n{cell},1\n", TEXTS).texts("a") == [cell]


def test_quotes_keep_line_breaks_and_lines_stay_physical(read):
    found = read('a,b\r\n1,"x\r\n\r\n""y"""\r\n2,"Big" Jim\r\n', TEXTS)
    assert found.records.rows() == [(1, 2, "1", 'x\r\n\r\n"y"'), (2, 5, "2", '"Big" Jim')]


def test_every_problem_of_a_record_is_reported_in_file_order(read):
    found = read(HEADER + "1,A,x,2026-01-02\n,A,five,2026-02-30\n")
    assert found.problems.select("record", "column", "value").rows() == [
        (1, "amount", "x"),
        (2, "id", None),
        (2, "amount", "five"),
        (2, "at", "2026-02-30"),
    ]
    assert found.invalid.row(0) == (1, 2, "1", "A", None, date(2026, 1, 2))


def test_undeclared_cells_compare_equal_however_they_were_saved(read):
    first = read("a,b,X,y\n1,1,p,q\n1,1,pq,\n1,1,,pq\n1,1,q,p\n", TEXTS).records["_rest"]
    second = read("Y;b;x;a;\nq;1; p;1;\n;1;pq;1;\npq;1;;1;\np;1;q;1;\n", TEXTS).records["_rest"]
    assert first.to_list() == second.to_list()
    assert first.n_unique() == 4
    assert "_rest" not in read("a,b\n1,1\n", TEXTS).records


def test_unpivoting_makes_a_record_of_each_value(read):
    found = read("Day, USD, JPY, \n2026-01-02, 1.17, N/A, \n2026-01-05, x, 182.9, \n2026-01-06\n", RATES, file=UNPIVOT)
    assert found.records.rows() == [
        (1, 2, date(2026, 1, 2), "USD", Decimal("1.17")),
        (3, 3, date(2026, 1, 5), "JPY", Decimal("182.9")),
    ]
    assert found.problems.select("record", "line", "rule").rows() == [(2, 3, "type"), (4, 4, "fields")]
    assert read("day,USD,usd\n", RATES, file=UNPIVOT).refusals == {"header": "reject"}


def test_clean_and_plainly_quoted_blocks_never_reach_python(read, monkeypatch):
    monkeypatch.setattr(delimited, "_CarefulRows", None)
    monkeypatch.setattr(blocks, "shape_fault", None)
    monkeypatch.setattr("lab.feeds.values.cells.ValueReader.careful", None)
    for content in (PLAIN, PLAIN.replace("\n", "\r\n"), PLAIN.replace("Å", '"a, ""b"""')):
        assert read(content).records.height == 2


def test_a_file_as_banks_export_it_stays_on_the_fast_path(read, monkeypatch):
    monkeypatch.setattr(delimited._Splitter, "_split_quoted", None)
    monkeypatch.setattr("lab.feeds.parsing.Parser._careful", None)
    found = read('"id","account","amount","at"\r\n"1","a, ""b""","3,146.01","31/01/2026"\r\n')
    assert [found.texts(name) for name in ("account", "amount", "at")] == [['a, "b"'], ["3146.01"], ["2026-01-31"]]


def test_a_block_of_short_lines_is_divided(read, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_CELLS", 100)
    found = read("a,b\n" + "1,2\n" * 401, TEXTS)
    assert found.chunks > 8
    assert found.records.row(-1) == (401, 402, "1", "2")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_records_own_bytes_are_given_back(read, encoding):
    content = 'Title\r\na;b\r\n é ;"x\r\ny"\r\n\r\n2;z'.encode(encoding)
    found = read(gzip.compress(content), TEXTS, file=f'encoding = "{encoding}"')
    raw = raw_records(found.path, found.reader.contract, [6, 3, 99])
    assert raw_texts(found.path, found.reader.contract, [6, 3, 99]) == {
        3: ' é ;"x\r\ny"',
        6: "2;z",
    }
    assert all(data in content for data in raw.values())
