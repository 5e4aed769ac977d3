import gzip

import polars as pl
import pytest

from lab import thresholds
from lab.cli import main
from lab.feeds.contract import Contract
from lab.feeds.draft import samples
from lab.feeds.reading import Reader

FILES = {
    "plain": ("id,amount,at\n007,1.5,2026-01-15T10:00:00Z\n8,2,2026-01-16T10:00:00Z\n", "text decimal timestamp"),
    "titled": ("Report, May\n\nDay;Net (€);Paid\n15.01.2026;1.234,50;yes\n01.02.2026;N/A;no\n", "date decimal boolean"),
    "sep line": ("sep=;\nname;age\nSmith, J;1\nJones, K;2\n", "text integer"),
    "trailer": ("name,n\na,1\nb,2\nc,4\n,7\n", "text integer"),
    "unnamed index": (",a,b\n0,1.5,x\n1,2.5,y\n", "decimal text"),
    "sparse rows": ("Title\nsub, title\n\nw,x,y,z\n1,2,,\n2,3,,\n", "integer integer text text"),
    "commas in tabs": ("name\tnote\na\tx, y, z\nb\tp, q, r\n", "text text"),
    "decimal commas": ("a;b\n1,5;2,5\n3,5;4,5\n5,5;1,5\n", "decimal decimal"),
    "words for a first value": ("land,rate\nChad,Not available\nMali,1.5\nPeru,2.5\n", "text decimal"),
    "one column": ("name\nAda\nAlan\n", "text"),
    "awkward headers": ('_x,"a ""b""\nc",金額,x,*\n1,b,c,d,e\n', "integer text text text text"),
    "json lines": ('{"n": 1.25, "big": 1e-30}\n{"n": 2, "note": "x"}\n', "decimal float text"),
    "codes": ("a,b\nC1,R20\nD2,R31\n", "text text"),
    "two orders": ("a,b\n13/01/2026,01/13/2026\n", "date text"),
    "two currencies": ("a,b\nx,£1\ny,$1\n", "text text"),
}


def drafted(path, capsys, *options):
    assert main(["init", str(path), *options]) == 0
    text = capsys.readouterr().out
    reader = Reader(path, Contract.parse(text))
    list(reader)
    return text, reader


@pytest.mark.parametrize("name", FILES)
def test_a_draft_reads_its_own_file(tmp_path, capsys, name):
    content, types = FILES[name]
    (tmp_path / "sales 2026-01.csv.gz").write_bytes(gzip.compress(content.encode()))
    _, reader = drafted(tmp_path / "sales 2026-01.csv.gz", capsys)
    assert reader.contract.name == "sales"
    assert [column.type for column in reader.contract.columns.values()] == types.split()
    assert reader.measurements.invalid == 0
    assert [check for check in reader.checks if check.action in ("hold", "reject")] == []


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_excel])
def test_typed_files_are_drafted_too(tmp_path, capsys, write):
    write(pl.DataFrame({"Name": ["a", "b"], "Rate": [1.234, 2.345]}), tmp_path / "rates.xlsx")
    text, reader = drafted(tmp_path / "rates.xlsx", capsys)
    assert 'rate = { type = "decimal"' in text
    assert (reader.measurements.records, reader.measurements.invalid) == (2, 0)


def test_what_a_file_cannot_settle_stays_text_and_is_marked(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("day;n\n01/02/2026;1.234\n03/04/2026;2.345\nPage 2\n")
    text, reader = drafted(tmp_path / "a.csv", capsys)
    assert [column.type for column in reader.contract.columns.values()] == ["text", "text"]
    assert '# date_order = "dmy"  # CHECK' in text
    assert '# decimal = "."  # CHECK' in text
    assert "# It passes over line 4:" in text


def test_values_beyond_the_sample_loosen_the_draft(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_ROWS", 2)
    monkeypatch.setattr(samples, "_LAST_ROWS", 1)
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 20)
    (tmp_path / "a.csv").write_text("name,amount\n" + "a,1.5\n" * 20 + ",2.125\na,1\n")
    text, reader = drafted(tmp_path / "a.csv", capsys)
    assert 'amount = { type = "decimal", scale = 3 }' in text
    assert reader.measurements.invalid == 0


def test_another_encoding_must_be_named(tmp_path, capsys, monkeypatch):
    (tmp_path / "a.csv").write_text("name,n\né,1\n", "cp1252")
    monkeypatch.delenv("LAB_DEBUG", raising=False)
    assert main(["init", str(tmp_path / "a.csv")]) == 2
    assert "--encoding" in capsys.readouterr().err
    assert drafted(tmp_path / "a.csv", capsys, "--encoding", "cp1252")[1].measurements.records == 1
