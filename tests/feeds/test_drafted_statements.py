"""Statements are read under their unedited drafts."""

import tomllib
from decimal import Decimal
from pathlib import Path

import pytest

from lab.feeds.contract import Contract
from lab.feeds.draft.drafting import draft
from lab.feeds.reading import Reader
from lab.trials.oracle import Oracle

LAYOUTS = tomllib.loads(Path(__file__).with_name("statements.toml").read_text("utf-8"))
STATEMENTS = {name: layout for name, layout in LAYOUTS.items() if "says" not in layout}
DOUBTFUL = {name: layout for name, layout in LAYOUTS.items() if "says" in layout}


def read_under_draft(folder, *contents):
    paths = [folder / f"statement-{number}.csv" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    text = draft(*paths)
    readers = [Reader(path, Contract.parse(text)) for path in paths]
    for reader in readers:
        list(reader)
    return text, *readers


def outcome(reader):
    measured = reader.measurements
    refusals = [check.rule for check in reader.checks if check.action in ("hold", "reject")]
    return measured.records, measured.invalid, measured.total and Decimal(measured.total), refusals


@pytest.mark.parametrize("name", STATEMENTS)
def test_a_statement_gives_its_total_under_its_draft(tmp_path, name):
    statement = {"records": 3, "total": "830.25"} | STATEMENTS[name]
    text, reader = read_under_draft(tmp_path, statement["text"])
    assert outcome(reader) == (statement["records"], 0, Decimal(statement["total"]), []), text
    assert reader.contract.totals.period, text
    if statement.get("oracle", True):
        oracle = Oracle(text)
        oracle.release(reader.path)
        records = [record for chunk in reader for record in chunk.records.select(*reader.contract.columns).to_dicts()]
        assert oracle.events() == records


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_statement_in_doubt_is_refused_or_gets_no_total(tmp_path, name):
    text, reader = read_under_draft(tmp_path, DOUBTFUL[name]["text"])
    _, invalid, total, refusals = outcome(reader)
    assert invalid or refusals or total is None, text
    assert DOUBTFUL[name]["says"] in text


def test_the_first_fee_after_a_draft_without_any_is_invalid(tmp_path):
    header = "Date,Description,Amount,Fee\n"
    text, _ = read_under_draft(tmp_path, header + "14/05/2026,Mill,-8.20,0.00\n16/05/2026,Heron,900.00,0.00\n")
    later = tmp_path / "later.csv"
    later.write_text(header + "15/06/2026,Mill,-4.10,0.00\n19/06/2026,Dale,-60.00,1.55\n")
    problems = [problem for chunk in Reader(later, Contract.parse(text)) for problem in chunk.problems.to_dicts()]
    assert [(problem["line"], problem["column"]) for problem in problems] == [(3, "fee")]
