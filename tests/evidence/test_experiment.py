"""Experiments outside `lab run`, which write packs of their own."""

import hashlib
import json
import math
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import papermill
import polars as pl
import pytest
from nbformat import v4

from lab import LabError, NotFound, Refused
from lab.cli import main
from lab.evidence import Experiment, load
from lab.evidence.compare import compare
from lab.evidence.verify import verify


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_EVIDENCE", str(tmp_path / "evidence"))
    return tmp_path / "evidence"


def own_files(pack):
    """All but the copies of the project's sources."""
    return [path for path in pack.rglob("*") if path.is_file() and "lab.source" not in path.parts]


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


def test_no_page_has_a_table_without_rows(out):
    Experiment("sums", "?").finish()
    assert not any(re.search(r"<table[^>]*>\s*</table>", page.read_text()) for page in out.rglob("index.html"))


def test_the_committed_index_lists_only_packs_that_git_does_not_ignore(out):
    subprocess.run(["git", "init", "--quiet", out.parent], check=True)
    (out.parent / ".gitignore").write_text("/evidence/*/\n")
    Experiment("sums", "?").finish()
    pack, _ = only_pack(out)
    assert [pack.name in (out / page).read_text() for page in ("README.md", "index.html", "all.html")] == [0, 0, 1]
    subprocess.run(["git", "add", "--force", pack], cwd=out, check=True)
    assert main(["packs"]) == 0
    assert pack.name in (out / "README.md").read_text()


def test_bare_papermill_writes_a_pack_with_its_parameters(sums, out, tmp_path, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "hunter2-in-the-environment")
    papermill.execute_notebook(sums, tmp_path / "out.ipynb", {"records": 3, "password": "hunter2"}, progress_bar=False)
    pack, manifest = only_pack(out)
    assert manifest["runs"][0]["parameters"] == {"records": 3, "source": "", "password": "[hidden]"}
    assert "run.finish()" in (pack / "sums/notebook.html").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in own_files(pack))
    assert main(["verify", str(pack)]) == 0


@pytest.mark.parametrize(
    ("tags", "given", "used"),
    [(["parameters"], {}, 0), (["parameters"], {"seed": math.inf}, math.inf), ([], {"seed": 7}, 0)],
    ids=["defaults", "infinity", "no tag, so that the notebook's cell comes last and wins"],
)
def test_bare_papermill_states_the_values_that_were_used(out, tmp_path, tags, given, used):
    source = "import polars as pl\nfrom lab.evidence import Experiment\nrun = Experiment('dice', '?')\n"
    source += "run.observe('used', pl.DataFrame({'seed': [seed]}))\nrun.finish()"
    cells = [v4.new_code_cell("count = 3\nseed = 0", metadata={"tags": tags}), v4.new_code_cell(source)]
    papermill.execute_notebook(v4.new_notebook(cells=cells), None, given, kernel_name="python3", language="python")
    assert load("used", out).select("count", "seed_", "seed").rows() == [(3, used, used)]


def test_a_private_run_keeps_only_the_hash_of_a_file_and_only_a_public_answer(tmp_path):
    (tmp_path / "pay.toml").write_text("name = 'Zebedee'")
    packs = {}
    for private in (True, False):
        run = Experiment("feed", "?", private=private)
        run.attach(tmp_path / "pay.toml")
        run.answer("Zebedee was paid twice.")
        run.finish()
        assert hashlib.sha256(b"name = 'Zebedee'").hexdigest() in (run.pack / "index.html").read_text()
        packs[private] = run.pack
    assert not any(b"Zebedee" in path.read_bytes() for path in own_files(packs[True]))
    assert (packs[False] / "feed/pay.toml").read_text() == "name = 'Zebedee'"


def test_a_finding_that_its_check_does_not_bear_out_fails_and_the_report_gives_no_answer():
    run = Experiment("tools", "Do they?")
    run.observe("lost", pl.DataFrame({"row": [1]}))
    how = {"scope": "", "check": "rows", "of": "lost", "cause": "No sync.", "replay": "lab trial"}
    assert [run.finding("lost", "It loses rows.", expected=n, **how).verdict for n in (1, 2)] == ["finding", "fail"]
    run.answer("It loses two rows.")
    with pytest.raises(Refused):
        run.finish()
    for page in (run.pack / "index.html", run.pack / "README.md", run.pack.parent / "index.html"):
        assert "No answer, as the run failed" in page.read_text() and "two rows" not in page.read_text()


def test_a_campaign_reproduces_and_differs_from_one_that_breaks_other_promises(out, capsys):
    packs = []
    for subject in ("broken/ignored-payload", "sqlite"):
        main(["campaign", subject, "--family", "conflict", "--size", "3", "--random", "0", "--pack", "--json"])
        packs.append(json.loads(capsys.readouterr().out.splitlines()[-1])["pack"])
    assert main(["reproduce", packs[0]]) == 0
    assert "broken-promises" in [
        item.name.split("/")[-1] for item in compare(*map(Path, packs)) if item.status == "differs"
    ]
    report = Path(packs[0], "index.html").read_text()
    assert "No: broken/ignored-payload broke a promise" in report and "Trials of these faults: " in report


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
    assert not any(b"Mr Secret" in Path(path).read_bytes() for path in own_files(pack))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ("/shop/shoes/list", "/blog/news/list"),
        ("/shop/shoes/list", "…/list"),
        ("…/list", "/shop/shoes/list"),
        ("https://ann@example.org/a", "https://bob@example.org/a"),
        ("?token=one", "?token=two"),
        ("\x1b[31mred", "red"),
        (["/shop/list"], ["/blog/list"]),
        ({"secret": "one"}, {"secret": "two"}),
    ],
)
def test_scrubbing_makes_no_two_values_equal_and_no_value_differ_from_itself(found, expected, out):
    run = Experiment("pages", "?")
    for name, value in (("found", found), ("expected", expected), ("again", found)):
        run.observe(name, pl.DataFrame({"page": [value]}))
    assert run.claim("other", "Equal.", scope="", check="equal", of=["found", "expected"]).verdict == "fail"
    assert run.claim("same", "Equal.", scope="", check="equal", of=["found", "again"]).verdict == "pass"
    with pytest.raises(Refused):
        run.finish()
    assert verify(run.pack).problems == []


def test_a_claim_can_narrow_by_a_path_and_does_not_leak_it():
    run = Experiment("pages", "?")
    run.observe("pages", pl.DataFrame({"page": ["/shop/shoes/list", "/blog/news/list"], "ok": [True, False]}))
    narrowed = {"check": "all_true", "of": "pages", "column": "ok", "where": {"page": "/shop/shoes/list"}}
    assert run.claim("shop", "It holds.", scope="", **narrowed).figure == "held in 1 of 1"
    run.finish()
    assert not any(b"shoes" in path.read_bytes() for path in own_files(run.pack))


def observed(rows, *, name="found", **parameters):
    run = Experiment("sums", "?", parameters=parameters)
    run.observe(name, pl.DataFrame(rows))
    run.finish()
    return run.pack


def test_two_packs_are_not_called_the_same_where_scrubbing_may_hide_a_difference():
    items = compare(observed({"page": ["/shop/shoes/list"]}), observed({"page": ["/blog/news/list"]}))
    assert [(item.status, item.name) for item in items if item.kind == "data"] == [("unknown", "sums/found")]


def test_one_call_loads_a_table_from_many_packs_with_their_parameters(out):
    first = observed({"total": [1, 2], "size": ["S", "M"]}, size=10, limit=math.inf, kinds=["a"])
    observed({"total": [3], "size": ["L"]}, size=20, limit=1)
    observed({"n": [1]}, name="another")
    found = load("found", out, first).sort("total")
    assert found.drop("pack", "commit", "notebook", "run").select(
        "size_", "limit", "kinds", "total", "size"
    ).rows() == [
        (10, math.inf, '["a"]', 1, "S"),
        (10, math.inf, '["a"]', 2, "M"),
        (20, 1.0, None, 3, "L"),
    ]
    assert found["pack"][0] == first.name
    with pytest.raises(NotFound, match="there are: another, found"):
        load("fonud", out)
    pl.DataFrame({"total": [9]}).write_parquet(first / "sums/observations/found.parquet")
    with pytest.raises(LabError, match="has changed"):
        load("found", out)


def test_the_index_shows_each_answer_and_claim_once_from_the_largest_pack_that_ran_it(out, page):
    runs = [
        ("large", {"quick": 1.0, "retired": 1.0}, []),
        ("large", {"quick": 3.0}, ["lean", "remote"]),
        ("standard", {"quick": 1.0, "lean": 1.0}, ["remote", "rare"]),
        ("smoke", {"quick": 1.0, "lean": 9.0}, []),
    ]
    for day, (profile, seconds, left_out) in enumerate(runs, 1):
        run = Experiment("speed", "Is it fast?")
        run._own_pack._manifest.profile = profile
        run._own_pack._manifest.started = datetime(2026, 1, day, tzinfo=UTC)
        run.timings("runs", pl.DataFrame(seconds))
        for id in seconds:
            run.bar(id, f"It is {id}.", scope="", check="median", of="runs", column=id, at_most=2)
        for id in left_out:
            run.not_run(id, f"It is {id}.", "there is no server")
        run.answer(f"It takes {seconds['quick']} s.")
        run.finish()
    page.goto((out / "index.html").as_uri())
    assert page.inner_text(".answers dd") == "It takes 3.0 s.\nClaims: 1 passed, 1 missed, 1 not run · large size"
    assert page.locator("tr:has(.chip) a").all_text_contents() == ["It is quick.", "It is remote.", "It is lean."]
    page.get_by_role("link", name="It is quick.").click()
    assert page.inner_text(":target .chip") == "missed"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("mine/jan.csv", "…/jan.csv"),
        (Path("../mine/jan.csv"), "…/jan.csv"),
        (["./mine/a b/jan.csv"], ["…/jan.csv"]),
        ({"first": "mine/jan.csv"}, {"first": "…/jan.csv"}),
        ("mine", "…/"),
        ("typo/mine/", "…/"),
        ("jan.csv", "jan.csv"),
    ],
)
def test_a_private_pack_names_no_folder(given, kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    run = Experiment("feed", "?", private=True, parameters={"files": given})
    run.finish()
    assert json.loads((run.pack / "manifest.json").read_text())["runs"][0]["parameters"] == {"files": kept}
    assert not any(re.search(rb"\bmine\b", path.read_bytes()) for path in own_files(run.pack))
