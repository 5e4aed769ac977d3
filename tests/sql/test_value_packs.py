import json
import shutil

import pytest

import lab
from lab.cli import main
from lab.evidence.pack import write_sums

SALES = """
name = "sales"
key = ["id"]
[columns]
id = { type = "integer" }
shop = { type = "text" }
amount = { type = "integer" }
[totals]
by = ["shop"]
sum = "amount"
[policy]
max_invalid = 2
"""
FILES = {
    "one.csv": "id,shop,amount\n1,<b>,5\n2,c,7\n3,<b>,0\n4,c,x\n",
    "two.csv": "id,shop,amount\n1,<b>,5\n2,c,70\n5,<b>,2\n",
    "other.csv": "id,shop,amount\n6,d,7\n",
}
BEST = "SELECT shop, sum(amount) AS total FROM sales GROUP BY shop ORDER BY total DESC LIMIT 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store = lab.Store("store")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        assert store.ingest(lab.Contract.parse(SALES), name).status == "applied"

    def run(*words):
        status = main([*words, "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if printed.out else printed.err

    return run


def test_a_pack_gives_its_value_with_no_store_and_accounts_for_every_record(run, tmp_path):
    lab.Store("store").calculate("best", sql=BEST)  # all three shops tie
    _, answer = run("explain", "best", "--pack", "pack")
    shutil.rmtree("store")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, answer["rows"])
    assert found["files"] == [
        {"feed": "sales", "file": "one.csv", "used": 3, "invalid": 1},
        {"feed": "sales", "file": "two.csv", "used": 1, "invalid": 0, "duplicate": 1, "conflict": 1},
        {"feed": "sales", "file": "other.csv", "used": 1, "invalid": 0},
    ]
    assert sorted(path.read_text() for path in (tmp_path / "pack/sources").iterdir()) == sorted(FILES.values())
    assert "whole source files" in (tmp_path / "pack/index.html").read_text()


def test_the_pack_of_a_total_has_only_the_files_that_add_to_it(run, tmp_path):
    run("explain", "sales", "shop=<b>", "--pack", "pack")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "7", "records": "3"}])
    assert [file["file"] for file in found["files"]] == ["one.csv", "two.csv"]
    assert "<b>," not in (page := (tmp_path / "pack/index.html").read_text()) and "shop is &lt;b&gt;" in page
    assert "exists already" in run("explain", "sales", "--pack", "pack")[1]


def set_aside(number):
    return lambda value: value["runs"][0]["inputs"]["sales"]["deliveries"][0].update(set_aside={"duplicate": [number]})


@pytest.mark.parametrize(
    ("change", "status", "says"),
    [
        (lambda value: value["rows"][0].update(total="8"), "damaged", "does not show the value"),
        (lambda value: value["runs"][0]["inputs"]["sales"]["deliveries"].pop(), "damaged", "do not give this value"),
        (lambda value: value["runs"][0].update(source="../one.csv"), "damaged", "cannot be read"),
        (set_aside(3), "unconfirmed", "the first on line 4"),  # an amount of 0, so the value still comes out
    ],
)
def test_a_pack_that_was_changed_and_sealed_again_does_not_pass(run, tmp_path, change, status, says):
    run("sql", "SELECT sum(amount) AS total FROM sales", "--explain", "--pack", "pack")
    value = json.loads((tmp_path / "pack/value.json").read_text())
    change(value)
    (tmp_path / "pack/value.json").write_text(json.dumps(value))
    assert run("verify", "pack")[1]["problems"] == ["value.json has changed since the pack was sealed"]
    (tmp_path / "pack/SHA256SUMS").unlink()
    write_sums(tmp_path / "pack")
    code, found = run("verify", "pack")
    assert (code, found["status"]) == (1, status) and says in str(found)


def test_python_in_a_pack_runs_only_when_asked(run):
    store = lab.Store("store")
    store.calculate("counts", python="def calculate(sales):\n    return sales.aggregate('count', 'shop', n=pl.len())")
    store.calculate("most", sql="SELECT max(n) AS n FROM counts")
    run("explain", "most", "--pack", "pack")
    status, said = run("verify", "pack")
    assert status == 1 and "calculations/1.py holds Python" in said
    assert run("verify", "pack", "--run-code")[1]["rows"] == [{"n": "3"}]
