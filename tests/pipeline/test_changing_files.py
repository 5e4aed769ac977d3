"""Workbooks with a sheet for each month, and suppliers whose files change."""

import pytest
import xlsxwriter

from lab import Contract, LabError
from lab.feeds.draft.drafting import draft

HEADER = ["id", "account", "amount", "day"]
MARCH = [HEADER, ["a", "A", 1, "2026-03-02"]]
APRIL = [HEADER, ["b", "A", 2, "2026-04-02"]]


def save_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


def test_each_named_sheet_is_a_batch_of_its_own(desk):
    path = save_workbook(desk.folder / "book.xlsx", March=MARCH, April=APRIL)
    contracts = [desk.declare(more=f'[file]\nsheet = "{name}"') for name in ("March", "April", "March")]
    assert [desk.store.ingest(each, path).status for each in contracts] == ["applied", "applied", "duplicate"]
    explained = desk.store.explain("pay", {"period": "2026-04"}, raw=True, prove=True)
    assert (explained.total, explained.records["file"].to_list()) == (2, ["book.xlsx#April"])


@pytest.mark.parametrize("key", [True, False])
def test_a_workbook_that_grows_adds_only_its_new_sheets(desk, key):
    contract, path = desk.declare(key=key, more='[file]\nsheet = "*"'), desk.folder / "book.xlsx"
    desk.store.ingest(contract, save_workbook(path, Notes=[["Read me"]], March=MARCH))
    renamed = [["id", "account", "net", "day"], ["c", "A", 4, "2026-05-02"]]
    outcomes = desk.store.ingest_all(contract, save_workbook(path, March=MARCH, April=APRIL, May=renamed))
    assert [each.status for each in outcomes] == ["duplicate", "applied", "rejected"]
    desk.store.replay(desk.declare(key=key, every="year", more='[file]\nsheet = "*"'), "v2", reread=True)
    assert desk.totals() == {"A": 3}
    with pytest.raises(LabError, match="ingest_all"):
        desk.store.ingest(desk.contract, path)


def test_a_workbook_rejected_for_want_of_a_sheet_does_not_stay_unresolved(desk):
    path = save_workbook(desk.folder / "book.xlsx", March=MARCH, April=APRIL)
    assert 'sheet = "*"' in desk.store.ingest(desk.contract, path).reasons[0]
    desk.store.ingest_all(desk.declare(more='[file]\nsheet = "*"'), path)
    assert desk.store.batches("pay").select("file", "status").rows() == [
        ("book.xlsx#March", "applied"),
        ("book.xlsx#April", "applied"),
    ]


def test_a_changed_date_order_is_held_even_after_files_that_show_none(desk, who):
    desk.send("a,A,1,13/04/2026")
    desk.send("b,A,1,2026-04-14")
    held = desk.send("c,A,1,04/15/2026")
    assert (held.status, "date_order" in held.reasons[0]) == ("held", True)
    desk.store.release(held.batch, **who)
    assert desk.send("d,A,1,04/16/2026").status == "applied"


def test_an_optional_column_may_begin_but_not_vanish_unseen(desk):
    contract = Contract.parse(desk.toml.replace("[totals]", 'note = { type = "text", required = false }\n[totals]'))
    with_note = desk.save("b,A,1,2026-01-02,x", header="id,account,amount,day,note")
    outcomes = desk.store.ingest_all(contract, [desk.save("a,A,1"), with_note, desk.save("c,A,1")])
    assert [each.status for each in outcomes] == ["applied", "applied", "held"]


def test_one_draft_ingests_files_whose_columns_come_go_and_are_renamed(desk):
    files = [
        desk.save("a,A,1.00,2026-01-02,x", header="id,account,amount,day,note"),
        desk.save("b,A,2.00,2026-02-02", header="id,account,net amount,day"),
    ]
    contract = Contract.parse(draft(*files, sum="amount"))
    assert [each.status for each in desk.store.ingest_all(contract, files)] == ["applied", "applied"]
    assert desk.store.totals(contract.name)["total"].to_list() == [1, 2]
