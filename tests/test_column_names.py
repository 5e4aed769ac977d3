"""A user's column may have any name: a keyword of polars, or one that this package gives to a column of its own."""

import json
from pathlib import Path

import pytest

from lab.cli import main

CONTRACT = """
name = "pay"
key = ["{0}"]
columns = {{ {0} = {{ type = "integer" }}, {1} = {{ type = "text" }}, {2} = {{ type = "integer" }} }}
totals = {{ by = ["{1}"], sum = "{2}" }}
policy = {{ max_invalid = "50%" }}
"""


@pytest.mark.parametrize(
    "names", ["self exprs by", "value self exprs", "exprs by self", "file change side", "record old_total values"]
)
def test_every_reading_command_takes_any_name(names, tmp_path, monkeypatch, capsys):
    def run(words):
        assert main([*words.split()]) == 0
        capsys.readouterr()
        assert main([*words.split(), "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    monkeypatch.chdir(tmp_path)
    key, group, amount = names.split()
    Path("pay.toml").write_text(CONTRACT.format(key, group, amount))
    Path("a.csv").write_text(f"{key},{group},{amount}\n1,A,5\n2,B,7\n")
    Path("b.csv").write_text(f"{key},{group},{amount}\n1,A,5\n2,B,8\n3,A,1\n4,B,2\n")
    Path("q.sql").write_text("FROM pay")
    run("ingest pay.toml a.csv b.csv")
    assert run(f"records pay {key}=3") == [{key: 3, group: "A", amount: 1}]
    assert run(f"explain pay {group}=A --raw --prove")[0]["total"] == "6"
    assert len(run("sql q.sql")) == 4 and run("export pay")[0]["records"] == 4
    assert [row["outcome"] for row in run(f"trace pay {key}=2")[0]["records"]] == ["accepted", "conflict"]
    (found,) = run("diff pay --commits 3 6")
    assert [row["change"] for row in found["totals"]] == ["1", "2"] and len(found["records"]) == 2
