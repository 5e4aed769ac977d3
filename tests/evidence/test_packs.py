"""One notebook's pack: what it holds, how it looks, and what `verify`, `reproduce` and `compare` make of it."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import polars as pl
import pytest
import yaml
from markdown_it import MarkdownIt
from rocrate.rocrate import ROCrate

from lab.cli import main
from lab.evidence import model, provenance, tables
from lab.evidence.pack import seal, write_sums


def lab(capsys, *words):
    capsys.readouterr()
    status = main([*map(str, words), "--json"])
    printed = capsys.readouterr()
    return status, [json.loads(line) for line in printed.out.splitlines()] or printed.err


def problems(capsys, pack):
    status, lines = lab(capsys, "verify", pack)
    assert (status, lines[-1]["status"]) == (1, "damaged")
    return "\n".join(lines[-1]["problems"])


def test_a_pack_with_a_missed_bar_verifies(pack, capsys):
    status, (*claims, summary) = lab(capsys, "verify", pack)
    assert [(line["claim"], line["verdict"]) for line in claims] == [
        ("sums/exact", "pass"),
        ("sums/fast", "missed"),
        ("sums/s3", "not run"),
        ("sums/lost", "finding"),
    ]
    assert (status, summary["status"]) == (0, "complete")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d-[0-9a-f]{8}", pack.name)


def test_the_manifest_records_the_profile_and_withholds_paths_and_secrets(pack):
    (run,) = json.loads((pack / "manifest.json").read_text())["runs"]
    assert run["parameters"] == {"records": 10, "source": "…/march.csv", "password": "[hidden]"}
    assert run["withheld"] == ["source", "password"]


def test_no_file_names_the_machine_or_a_secret(pack):
    files = [*pack.glob("*.*"), *pack.glob("sums/**/*.*")]
    files.remove(pack / "lab.source")
    texts = [path.read_text() for path in files if path.suffix not in (".png", ".parquet", ".pdf")]
    texts += [pl.read_parquet(path).write_json() for path in pack.rglob("*.parquet")]
    for leak in ("hunter2", "Alice", f"{tempfile.gettempdir()}/", sys.prefix, str(Path.cwd())):
        assert not any(leak in text for text in texts), leak
    assert "…/store [hidden]" in (pack / "sums/notebook.html").read_text()


def test_the_crate_loads_and_describes_the_run(pack):
    crate = ROCrate(pack)
    (action,) = crate.get_by_type("CreateAction")
    assert crate.root_dataset["conformsTo"].id == "https://w3id.org/ro/wfrun/process/0.5"
    assert crate.root_dataset["mentions"] == [action]
    assert action["instrument"].type == "SoftwareSourceCode"
    assert {value["name"]: value["value"] for value in action["object"]}["records"] == "10"
    assert "sums/observations/found.parquet" in [file.id for file in action["result"]]
    files = {str(path.relative_to(pack)) for path in pack.rglob("*.*") if path.is_file()} - {"ro-crate-metadata.json"}
    assert {file.id for file in crate.data_entities} == files


def test_a_reader_gets_from_a_figure_to_its_rows_and_text_stays_text(pack, page, hostile):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((pack / "index.html").as_uri())
    assert page.inner_text(".answers dd") == (
        "Yes, for all 10 records.\nClaims: 1 passed, 1 found in other tools, 1 missed, 1 not run"
    )
    assert page.locator("#_short .chip").all_inner_texts() == ["missed", "not run"]
    assert page.locator(".chip").first.evaluate("chip => parseFloat(getComputedStyle(chip).paddingLeft)") > 4
    assert (
        page.locator(".grid td.unknown").evaluate("cell => getComputedStyle(cell).backgroundColor")
        != "rgba(0, 0, 0, 0)"
    )
    assert page.get_by_alt_text("Nothing moved").evaluate("image => image.naturalWidth") > 0
    assert "Power loss." in page.inner_text(".limits")
    page.screenshot(path=pack.parent / "report.png", full_page=True)
    for link in ("2 rows compared, none different", "the notebook", "Back to the report"):
        assert hostile in page.inner_text("body").replace("a b", "*a* [b](c)")
        assert page.locator("script, img[src=x]").count() == 0
        page.get_by_role("link", name=link, exact=True).click()
    assert all(url.startswith((pack.as_uri(), "data:")) for url in requests)


def test_a_cell_of_a_matrix_leads_to_its_cases_worst_first(pack, page):
    page.goto((pack / "index.html").as_uri())
    assert page.locator(".grid a").all_inner_texts() == ["pass", "unknown"]
    page.locator(".grid a").first.click()
    listed = page.locator("section:target")
    assert listed.locator("h2").inner_text() == "kill: lab"
    assert listed.locator(".chip").all_inner_texts() == ["unknown", "pass"]
    assert listed.locator("code").all_inner_texts() == ["=lab trial lab read", "lab trial lab 'deliver a'"]
    assert "raw" not in listed.inner_text()


@pytest.mark.parametrize("name", ["index.html", "sums/data.html", "sums/cases.html", "sums/notebook.html"])
def test_on_a_phone_no_page_is_wider_than_the_screen_and_figures_fit(pack, page, name):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((pack / name).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for image in page.locator("img").all():
        box = image.bounding_box()
        assert box["x"] >= 0 and 300 < box["x"] + box["width"] <= 390
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))


def test_a_finding_has_its_own_mark_and_leads_to_its_cause_replay_and_cases(pack, page):
    page.goto((pack / "index.html").as_uri())
    page.locator("#_findings a").click()
    assert page.inner_text(":target .chip") == "finding"
    assert "It never syncs." in page.inner_text(":target") and page.inner_text(":target code") == "lab trial other read"
    page.locator(":target a").click()
    assert page.locator("section:target .chip").all_inner_texts() == ["unknown"]


def test_a_pack_holds_its_sources_and_the_manual_and_says_who_made_it(pack):
    for patterns in provenance.CARRIED.values():
        assert all(any((pack / "lab.source").glob(pattern)) for pattern in patterns), patterns
    assert '<a href="../lab.source/docs/packs.md">' in (pack / "sums/notebook.html").read_text()
    machine = json.loads((pack / "manifest.json").read_text())["machine"]
    assert machine["kernel"] == os.uname().release and machine["file_system"]
    citation, crate = yaml.safe_load((pack / "CITATION.cff").read_text()), ROCrate(pack)
    assert (citation["authors"], citation["license"]) == ([{"name": "Sums: a study group"}], "CC-BY-4.0")
    assert [author["name"] for author in crate.root_dataset["author"]] == ["Sums: a study group"]
    assert crate.license.id == "https://spdx.org/licenses/CC-BY-4.0"


@pytest.mark.parametrize("words", ["Yes, for all 10 records.", "It never syncs.", "lab trial other read"])
def test_a_report_with_another_answer_or_cause_is_caught(pack, forge, capsys, words):
    (pack / "index.html").write_text((pack / "index.html").read_text().replace(words, "Something else."))
    forge()
    assert "does not show" in problems(capsys, pack)


def test_row_names_stay_when_a_table_is_scrolled(pack, page):
    page.set_viewport_size({"width": 200, "height": 800})
    page.goto((pack / "index.html").as_uri())
    name = page.get_by_role("rowheader", name="kill")
    before = name.bounding_box()["x"]
    assert page.locator(".scroll").first.evaluate("box => (box.scrollLeft = 500, box.scrollLeft)") > 0
    assert name.bounding_box()["x"] == before


def test_figures_are_also_pdf_and_tables_csv_in_which_text_stays_text(pack):
    assert (pack / "sums/figures/flat.pdf").read_bytes().startswith(b"%PDF")
    assert pl.read_csv(pack / "sums/observations/found.csv").equals(
        pl.read_parquet(pack / "sums/observations/found.parquet")
    )
    trials = pl.read_csv(pack / "sums/histories/trials.csv")
    assert trials.row(0) == ("pass", '["kill"]', "lab trial lab 'deliver a'")
    assert trials["replay"][1] == "'=lab trial lab read"
    amounts = tables.as_csv(pl.DataFrame({"amount": [" =1+1", "-5.00"]})).decode("utf-8-sig")
    assert amounts.splitlines()[1:] == ['"\' =1+1"', '"-5.00"']


def test_a_notebook_shows_each_figure_from_its_file_and_holds_no_copy(pack, page):
    assert "![flat](figures/flat.png)" in (pack / "sums/notebook.ipynb").read_text()
    assert not any("iVBORw0KGgo" in path.read_text() for path in pack.glob("sums/notebook.*"))  # how a PNG starts
    page.goto((pack / "sums/notebook.html").as_uri())
    assert page.get_by_alt_text("Nothing moved").evaluate("image => image.naturalWidth") > 0
    assert ">Nothing moved</text>" in (pack / "sums/figures/flat.svg").read_text()


def test_sealing_removes_what_was_half_saved_and_writing_the_sums_removes_nothing(pack):
    (pack / "source.new").write_text("kept")
    write_sums(pack)
    assert "  source.new\n" in (pack / "SHA256SUMS").read_text()
    (pack / "SHA256SUMS").unlink()
    seal(pack, model.manifest(pack))
    assert not (pack / "source.new").exists()


def test_every_link_leads_somewhere_in_the_pack_or_its_folder(pack):
    assert main(["packs", str(pack.parent)]) == 0
    readme = MarkdownIt("commonmark").enable("table").render((pack / "README.md").read_text())
    assert "<script" not in readme and "<em>a</em>" not in readme
    pages = {pack / "README.md": readme} | {path: path.read_text() for path in pack.rglob("*.html")}
    del pages[pack / "sums/notebook.html"]  # its Markdown cell links where its author pleases
    for path, html in pages.items():
        for name, anchor in re.findall(r'(?:href|src)="(?!data:)([^"#]*)#?([^"]*)"', html):
            target = path.parent / name if name else path
            assert target.exists() and (not anchor or f'id="{anchor}"' in target.read_text()), (path, name, anchor)


def test_a_changed_a_missing_and_an_added_file_are_named(pack, capsys):
    (pack / "sums/figures/flat.png").write_bytes(b"")
    (pack / "sums/observations/found.parquet").unlink()
    (pack / "extra.json").write_text("{}")
    assert problems(capsys, pack).splitlines() == [
        "extra.json is not in SHA256SUMS",
        "sums/figures/flat.png has changed since the pack was sealed",
        "sums/observations/found.parquet is missing",
    ]


def test_a_verdict_that_the_observations_do_not_give_is_caught(pack, forge, capsys):
    forge("sums/experiment.json", lambda found: found["claims"]["fast"].update(verdict="pass"))
    assert re.search(r"sums/fast is recorded as pass .* give missed", problems(capsys, pack))


def test_a_verdict_without_a_check_is_caught(pack, forge, capsys):
    forge("sums/experiment.json", lambda found: found["claims"]["s3"].update(verdict="pass"))
    assert "sums/s3 cannot be judged" in problems(capsys, pack)


def test_changed_observations_change_the_verdict(pack, forge, capsys):
    path = pack / "sums/observations/found.parquet"
    pl.read_parquet(path).with_columns(total=7).write_parquet(path)
    forge()
    assert re.search(r"(?s)does not hold the rows.*give fail", problems(capsys, pack))


@pytest.mark.parametrize("page_name", ["index.html", "README.md"])
def test_a_report_that_flatters_is_caught(pack, forge, capsys, page_name):
    (pack / page_name).write_text((pack / page_name).read_text().replace("missed", "pass"))
    forge()
    assert problems(capsys, pack) == f"{page_name} does not show claim sums/fast as recorded"


def test_verifying_runs_no_sql_and_no_function_that_the_pack_names(pack, forge, capsys):
    made = pack.parent / "made"
    (pack / "sums/checks/exact.sql").write_text(f"COPY (SELECT 1) TO '{made}'")
    forge(
        "sums/experiment.json",
        lambda found: found["claims"]["fast"].update(check="os:mkdir", of=[], settings={"path": str(made)}),
    )
    assert "no check is named 'os:mkdir'" in problems(capsys, pack)
    assert not made.exists()


def test_verifying_reads_nothing_outside_the_pack(pack, forge, capsys):
    os.mkfifo(pack.parent / "outside.parquet")  # opening it would block for ever
    forge("sums/experiment.json", lambda found: found["tables"].update({"../../../outside": found["tables"]["found"]}))
    assert "cannot be read" in problems(capsys, pack)
    with (pack / "SHA256SUMS").open("a") as sums:
        sums.write(f"{'0' * 64}  ../outside.parquet\n")
    assert problems(capsys, pack) == "../outside.parquet is missing"
    (pack / "link.parquet").symlink_to(pack.parent / "outside.parquet")
    assert problems(capsys, pack) == "link.parquet is a link or a special file, and was not read"


def test_a_newer_format_and_a_folder_that_is_no_pack_are_refused(pack, forge, capsys):
    forge("manifest.json", lambda manifest: manifest.update(format=4, runs="anything"))
    for folder, message in ((pack, "a pack of format 4"), (pack.parent, "is not a pack")):
        status, error = lab(capsys, "verify", folder)
        assert status == 2 and message in error


@pytest.mark.parametrize("path", ["../elsewhere", "store"])
def test_reproducing_takes_neither_a_notebook_nor_a_path_from_the_pack(pack, sums, forge, capsys, monkeypatch, path):
    monkeypatch.chdir(pack.parent)
    Path("store").mkdir()
    assert "not installed; give it with --notebook" in lab(capsys, "reproduce", pack)[1]
    planted = {"withheld": [], "parameters": {"source": path}}
    forge("manifest.json", lambda manifest: manifest["runs"][0].update(planted))
    assert "give it again with -p source" in lab(capsys, "reproduce", pack, "--notebook", sums)[1]


@pytest.fixture
def reproduce(pack, sums, capsys, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "another-token")
    again = ["-p", "source", "/mnt/march.csv", "-p", "password", "other", "--out", pack.parent]
    return lambda *words: lab(capsys, "reproduce", pack, "--notebook", sums, *again, *words)


def test_the_same_parameters_reproduce_though_histories_and_versions_differ(reproduce, forge):
    forge("manifest.json", lambda manifest: manifest["packages"].update(polars="0.1"))
    status, (*lines, last) = reproduce()
    assert (status, last["reproduced"]) == (0, True)
    assert [line["name"] for line in lines if line.get("kind") == "data"] == ["sums/found", "sums/oracle"]
    assert {"status": "changed", "kind": "package", "name": "polars", "detail": f"0.1 -> {pl.__version__}"} in lines


def test_other_parameters_differ_in_data_and_timings_are_ratios(reproduce, pack, capsys):
    status, (*_, last) = reproduce("-p", "records", "20")
    assert (status, last["reproduced"]) == (1, False)
    status, lines = lab(capsys, "compare", pack, last["pack"])
    said = {line["name"]: (line["status"], line["detail"]) for line in lines}
    assert status == 1
    assert said["sums/records"] == ("changed", "10 -> 20")
    assert said["sums/found"] == (
        "differs",
        "1 unexpected and 1 missing of 2 rows; first: {'account': 'A', 'total': 10}",
    )
    assert said["sums/load/lab_s"] == ("ratio", "2.00 times the first")
