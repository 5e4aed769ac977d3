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


def read_under_draft(folder, statement, *, named):
    (path := folder / "statement.csv").write_text(statement["text"])
    text = draft(path, **{key: statement[key] for key in ("sum", "minus") if named and key in statement})
    list(reader := Reader(path, Contract.parse(text)))
    return text, reader


def outcome(reader):
    measured = reader.measurements
    refusals = [check.rule for check in reader.checks if check.action in ("hold", "reject")]
    return measured.records, measured.invalid, reader.contract.totals and Decimal(measured.total), refusals


@pytest.mark.parametrize("name", STATEMENTS)
def test_a_statement_gives_its_total_if_it_proves_it_or_the_user_names_it(tmp_path, name):
    statement = {"records": 3, "total": "830.25"} | STATEMENTS[name]
    records, total = statement["records"], Decimal(statement["total"])
    text, reader = read_under_draft(tmp_path, statement, named=False)
    assert outcome(reader) == (records, 0, total if "proves" in statement else None, []), text
    if "sum" in statement:
        text, reader = read_under_draft(tmp_path, statement, named=True)
        assert outcome(reader) == (records, 0, total, []), text
    assert not reader.contract.totals or reader.contract.totals.period, text
    if statement.get("oracle", True):
        oracle = Oracle(text)
        oracle.release(reader.path)
        records = [record for chunk in reader for record in chunk.records.select(*reader.contract.columns).to_dicts()]
        assert oracle.events() == records


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_statement_with_a_fault_proves_no_total_and_its_draft_says_why(tmp_path, name):
    assert read_under_draft(tmp_path, DOUBTFUL[name], named=False)[1].contract.totals is None
    assert DOUBTFUL[name]["says"] in read_under_draft(tmp_path, DOUBTFUL[name], named=True)[0]
