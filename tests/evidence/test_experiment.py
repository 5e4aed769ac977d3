"""Experiments outside `lab run`, which write packs of their own."""

import json
import subprocess
import sys
from pathlib import Path

import papermill
import polars as pl
import pytest

from lab import LabError, Refused
from lab.cli import main
from lab.evidence import Experiment


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_EVIDENCE", str(tmp_path / "evidence"))
    return tmp_path / "evidence"


def only_pack(out):
    (sums,) = out.glob("*/SHA256SUMS")
    return sums.parent, json.loads(sums.with_name("manifest.json").read_text())


def test_a_failed_claim_fails_the_run_and_its_query_shows_why(out, capsys):
    run = Experiment("sums", "Do they agree?")
    run.observe("found", pl.DataFrame({"account": ["A", "B"], "total": [3, 1]}))
    run.observe("oracle", pl.DataFrame({"account": ["A", "B"], "total": [2, 2]}))
    run.claim("exact", "They agree.", scope="", check="equal", of=["found", "oracle"], where={"account": "A"})
    with pytest.raises(Refused, match=r"exact \(1 unexpected and 1 missing"):
        run.finish()
    pack, manifest = only_pack(out)
    assert manifest["status"] == "failed"
    assert pl.read_parquet(pack / "sums/checks/exact.parquet").rows() == [("expected", "A", 2), ("found", "A", 3)]
    script = "import duckdb; print(duckdb.sql(open('checks/exact.sql').read()).fetchall())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=pack / "sums", text=True)
    assert printed == "[('expected', 'A', 2), ('found', 'A', 3)]\n"
    assert main(["verify", str(pack)]) == 1
    assert "a true record of a failed run" in capsys.readouterr().out


def test_a_claim_is_judged_again_when_its_table_is_replaced():
    run = Experiment("sums", "Do they agree?")
    run.observe("cases", pl.DataFrame({"ok": [True]}))
    assert run.claim("all", "All hold.", scope="", check="all_true", of="cases", column="ok").verdict == "pass"
    run.observe("cases", pl.DataFrame({"ok": [False]}))
    with pytest.raises(Refused):
        run.finish()


def test_a_name_cannot_leave_the_pack():
    with pytest.raises(LabError, match="cannot be a name"):
        Experiment("sums", "?").observe("../x", pl.DataFrame({"a": [1]}))


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("lab.evidence.tables.MAX_CELLS", 10)
    with pytest.raises(LabError, match="fingerprint"):
        Experiment("sums", "?").observe("many", pl.DataFrame({"a": range(11)}))


def test_the_index_never_replaces_a_readme_of_the_users(out):
    out.mkdir()
    (out / "README.md").write_text("mine")
    Experiment("sums", "?").finish()
    assert (out / "README.md").read_text() == "mine"
    assert only_pack(out)[0].name in (out / "index.html").read_text()


def test_the_committed_index_lists_only_packs_that_git_does_not_ignore(out):
    subprocess.run(["git", "init", "--quiet", out.parent], check=True)
    (out.parent / ".gitignore").write_text("/evidence/*/\n")
    Experiment("sums", "?").finish()
    pack, _ = only_pack(out)
    assert pack.name not in (out / "README.md").read_text()
    subprocess.run(["git", "add", "--force", pack], cwd=out, check=True)
    assert main(["packs"]) == 0
    assert pack.name in (out / "README.md").read_text()


def test_bare_papermill_writes_a_pack_with_its_parameters(sums, out, tmp_path, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "hunter2-in-the-environment")
    papermill.execute_notebook(sums, tmp_path / "out.ipynb", {"records": 3, "password": "hunter2"}, progress_bar=False)
    pack, manifest = only_pack(out)
    assert manifest["runs"][0]["parameters"] == {"records": 3, "source": "", "password": "[hidden]"}
    assert "2 rows compared" in (pack / "sums/notebook.html").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in pack.rglob("*.*"))
    assert main(["verify", str(pack)]) == 0


def test_bare_papermill_refuses_an_unknown_parameter(sums, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean records"):
        papermill.execute_notebook(sums, tmp_path / "out.ipynb", {"recrods": 3}, progress_bar=False)


def test_bare_papermill_leaves_a_failed_pack_without_private_records(notebook, out, tmp_path):
    source = """
import polars as pl
from lab.evidence import Experiment
run = Experiment("mine", "Is my feed sound?", private=True)
rows = pl.DataFrame({"payee": ["Mr " + "Secret"]})
run.table("shown", rows, "Payees"), run.history("raw", rows), run.observe("found", rows)
---
raise ValueError(rows.item())"""
    with pytest.raises(papermill.PapermillExecutionError):
        papermill.execute_notebook(notebook(tmp_path / "mine.ipynb", "n = 1", source), None, progress_bar=False)
    pack, manifest = only_pack(out)
    assert (manifest["status"], manifest["runs"][0]["error"]) == ("failed", "ValueError")
    assert {tuple(pl.read_parquet(path).columns) for path in pack.rglob("*.parquet")} == {("rows", "sha256")}
    assert not any(b"Mr Secret" in Path(path).read_bytes() for path in pack.rglob("*.*"))
