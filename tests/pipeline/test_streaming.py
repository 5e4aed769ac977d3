"""Records, exports and traces go a piece at a time. The size of the pieces changes no answer."""

import json

import polars as pl
import pytest

from lab import thresholds
from lab.cli import main

SPLIT = "[transform]\nsource = '''\ndef transform(records):\n    return records.filter('kept', pl.col('id') != '7')'''"


@pytest.fixture
def second(desk):
    """The batch of a file in several segments, with repeated, conflicting and invalid records among new ones."""
    desk.declare(policy='max_invalid = "50%"')
    with thresholds.tiny():
        desk.send(*(f"{n},A,1" for n in range(0, 60, 4)))
        amounts = {8: "2", 9: "x"}
        return desk.send(*(f"{n},{'AB'[n % 2]},{amounts.get(n, 1)}" for n in range(1, 41))).batch


def printed(capsys, desk, *words):
    capsys.readouterr()
    assert main([*words, "--store", desk.store.location]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_an_export_of_many_pieces_is_one_file_with_every_origin(desk, second, format):
    records, export = desk.store.records("pay"), desk.store.export("pay", format=format)
    assert len(list(desk.store.stream("pay"))) > 3
    read = pl.read_csv(export.data, schema=records.schema) if format == "csv" else pl.read_parquet(export.data)
    assert read.equals(records) and export.path.read_bytes() == export.data
    assert (export.control.records, export.control.total) == (44, "44.00")
    assert [(str(record), records["id"][row - 1]) for record, row in export.reached("pay", second).rows()] == [
        (str(n), str(n)) for n in range(1, 41) if n % 4 and n != 9
    ]
    assert desk.store.orphans().is_empty()


@pytest.mark.parametrize("withdrawn", [False, True])
def test_a_trace_in_pieces_is_the_trace_in_one(desk, second, who, withdrawn):
    store = desk.store
    store.export("pay")
    store.export("pay", totals=True)
    store.calculate("some", sql="SELECT account, sum(amount) AS total FROM pay WHERE id <> '5' GROUP BY account")
    store.replay(desk.declare(policy='max_invalid = "50%"', more=SPLIT), "v2")
    if withdrawn:
        store.withdraw(second, **who)
    whole, pieces = store.trace(second), []
    with thresholds.tiny():
        streamed = store.trace(second, each=pieces.append)
    assert len(pieces) == 14 and pl.concat(pieces).equals(whole.records) and streamed.records is None
    assert streamed.outcomes.equals(whole.outcomes) and streamed.results.equals(whole.results)
    assert whole.results.filter(kind="export").select("row", "records").rows() == [(16, 29), (1, 29)]


def test_the_commands_print_every_piece(desk, second, capsys):
    lines = printed(capsys, desk, "records", "pay").splitlines()
    assert [line.split()[0] for line in lines] == ["id", *desk.store.records("pay")["id"]]
    with thresholds.tiny():
        traced = json.loads(printed(capsys, desk, "trace", second, "--json"))
    assert traced["records"] == desk.store.trace(second).records.to_dicts()
    assert sum(row["records"] for row in traced["outcomes"]) == 40
