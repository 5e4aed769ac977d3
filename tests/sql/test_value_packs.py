import csv
import json
import os
import re
import shutil
from decimal import Decimal
from pathlib import Path

import msgspec
import polars as pl
import pytest

import lab
from lab.cli import main
from lab.evidence.pack import write_sums
from lab.evidence.value.checking import check, derived, shown
from lab.evidence.value.pages import ValuePack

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
    assert [
        list(file.values()) for file in found["files"]
    ] == [  # used, duplicate, conflict, invalid, passed over, unused
        ["sales", "one.csv", 3, 0, 0, 1, 0, 0],
        ["sales", "two.csv", 1, 1, 1, 0, 0, 0],
        ["sales", "other.csv", 1, 0, 0, 0, 0, 0],
    ]
    assert found["calculations"] == {"best@1": BEST}
    assert sorted(path.read_text() for path in (tmp_path / "pack/sources").iterdir()) == sorted(FILES.values())
    assert "whole source files" in (tmp_path / "pack/index.html").read_text()


def test_the_pack_of_a_total_has_only_the_files_that_add_to_it(run, tmp_path):
    run("explain", "sales", "shop=<b>", "--pack", "pack")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "7", "records": "3"}])
    assert [file["file"] for file in found["files"]] == ["one.csv", "two.csv"]
    assert "<b>," not in (page := (tmp_path / "pack/index.html").read_text()) and "shop is &lt;b&gt;" in page
    assert "exists already" in run("explain", "sales", "--pack", "pack")[1]


def sealed_again(root):
    (root / "SHA256SUMS").unlink()
    write_sums(root)
    return check(root)


def mutants(item):
    """Copies of a JSON value, each with one field changed, dropped or repeated."""
    if isinstance(item, dict):
        for key, inner in item.items():
            changes = [{}] if key == "inputs" else mutants(inner)  # an input has the form of a total
            yield from (item | {key: changed} for changed in changes)
        yield from [{}] if item else [{"duplicate": [1]}, {"shop": "c"}]
    elif isinstance(item, list):
        for place, inner in enumerate(item):
            yield from ([*item[:place], changed, *item[place + 1 :]] for changed in mutants(inner))
            yield item[:place] + item[place + 1 :]
        yield [*item, *item[:1]] if item else ["x"]
    else:
        yield item + 1 if isinstance(item, int) else f"{item or ''}1"


def printed(checked):
    return checked.value.subject, checked.value.where, checked.value.rows, checked.accounts, checked.caveats


@pytest.mark.parametrize("asked", [("sales", "shop=<b>"), ("total",)])
def test_no_change_to_a_field_passes_unless_all_that_is_printed_stays_true(run, tmp_path, asked):
    store = lab.Store("store")
    store.withdraw(store.batches("sales")["batch"][-1], actor="test", reason="fewer fields")
    store.calculate("total", sql="SELECT sum(amount) AS total FROM sales")
    run("explain", *asked, "--pack", "pack")
    root = tmp_path / "pack"
    true, honest, noticed = printed(check(root)), json.loads((root / "value.json").read_text()), 0
    for mutant in (mutant for mutant in mutants(honest) if mutant != honest):
        (root / "value.json").write_text(json.dumps(mutant))
        try:
            found = sealed_again(root)
        except lab.LabError:  # a later format, or Python to run
            continue
        if found.problems or found.unconfirmed:
            noticed += 1
        else:
            assert printed(found) == true, mutant
    assert noticed > 20


@pytest.mark.parametrize("released", [False, True])
def test_no_change_to_a_file_passes(run, tmp_path, released):
    root = tmp_path / "query"
    if released:
        shutil.unpack_archive(Path(__file__).parents[1] / "formats/value-packs-1.zip", tmp_path)
    else:
        run("sql", "SELECT sum(amount) AS total FROM sales WHERE amount > 1", "--explain", "--pack", root)
    files = [path for path in root.rglob("*.*") if path.name != "value.json"]
    assert len(files) >= 7
    for path in files:
        honest = path.read_bytes()
        if path.suffix == ".parquet":
            pl.read_parquet(path).with_columns(pl.last() * 2).write_parquet(path)
        else:
            path.write_bytes(re.sub(rb"2|sum|amount", b"max", honest))
        assert path.read_bytes() != honest and sealed_again(root).problems, path.name
        path.unlink()
        assert sealed_again(root).problems, path.name
        path.write_bytes(honest)
    assert sealed_again(root).problems == []
    (root / "sources/more.csv").write_text(FILES["other.csv"])
    assert sealed_again(root).problems == ["sources/more.csv is in the pack, and the value does not account for it"]


def set_aside(file, **outcomes):
    return lambda files: files[file].update(set_aside=outcomes)


@pytest.mark.parametrize(
    ("forge", "total", "records", "says"),
    [
        (lambda files: files.append(files[0]), 26, 8, "twice"),
        (lambda files: files.append(files[0] | {"batch": "abc"}), 33, 8, "give total 21, records 5, and not"),
        (set_aside(1), 96, 7, "give total 21, records 5, and not"),
        (set_aside(0, conflict=[2]), 14, 4, "With them, the files give total 21"),
        (set_aside(0, duplicate=[3]), 21, 4, "one.csv: the sender left out 1 of"),  # an amount of 0
    ],
)
def test_a_sender_who_forges_every_file_alike_is_still_found_out(run, tmp_path, forge, total, records, says):
    run("explain", "sales", "--pack", "pack")
    root = tmp_path / "pack"
    rows = pl.DataFrame({"total": [str(total)], "records": [records]})
    forged(root, lambda value: forge(value["total"]["deliveries"]), rows)
    status, found = run("verify", "pack")
    assert status == 1 and says in " ".join(found["problems"] + found["unconfirmed"])


def forged(root, forge, rows=None):
    """What `check` finds once value.json is changed, and the other files are made to agree with it."""
    value = json.loads((root / "value.json").read_text())
    forge(value)
    if rows is not None:
        value["rows"] = shown(rows)
        rows.write_parquet(root / "rows.parquet")
    (root / "value.json").write_text(json.dumps(value))
    for name, content in derived(root, msgspec.convert(value, ValuePack)).pages.items():
        (root / name).write_bytes(content)
    return sealed_again(root)


@pytest.mark.parametrize("decoy", ["run", "run of the same id", "table"])
def test_a_file_that_the_value_does_not_read_cannot_be_shown_as_used(run, tmp_path, decoy):
    def forge(value):
        (real,) = value["runs"]
        unread = real["inputs"]["sales"] | {"deliveries": [real["inputs"]["sales"]["deliveries"].pop()]}
        if decoy == "table":
            real["inputs"] = {"Sales": unread} | real["inputs"]
        else:
            value["runs"].insert(
                0, real | {"id": "other" if decoy == "run" else real["id"], "inputs": {"sales": unread}}
            )

    run("sql", "SELECT count(*) AS n FROM sales", "--explain", "--pack", "pack")
    assert run("verify", "pack")[1]["inputs"] == {"the query": {"sales": "sales v1, from one.csv, two.csv, other.csv"}}
    assert "does not read" in forged(tmp_path / "pack", forge, pl.DataFrame({"n": [4]})).problems[0]


def test_rows_are_compared_whatever_their_names_and_a_float_cannot_take_anothers_place(run, tmp_path):
    run("sql", 'SELECT amount / 2 AS "*", _batch AS "^a$" FROM sales WHERE id < 4', "--explain", "--pack", "named")
    assert run("verify", "named")[0] == 0
    run("sql", "SELECT amount / 2 AS half FROM sales WHERE shop <> '<b>' OR id = 1", "--explain", "--pack", "pack")
    assert not forged(tmp_path / "pack", bool, pl.DataFrame({"half": [3.5, 2.5, 3.5 + 1e-12]})).problems
    assert forged(tmp_path / "pack", bool, pl.DataFrame({"half": [3.5, 2.5, 2.5]})).problems


@pytest.mark.parametrize(
    ("value", "figure", "is_true"),
    [
        ("min(least(amount, 1.015))", "1.01", True),
        ("median(amount)", "1.02", True),
        ("median(amount) FILTER (id < 3)", "1.01", False),
        ("median(round(amount, 2)) FILTER (id < 3)", "1.01", False),
    ],
)
def test_a_figure_that_an_earlier_release_might_have_rounded_verifies_if_it_did_not(run, value, figure, is_true):
    store, root = lab.Store("cents"), Path("pack")
    contract = lab.Contract.parse(SALES.replace('"integer" }\n[totals]', '"decimal", scale = 2 }\n[totals]'))
    store.ingest(contract, pl.DataFrame({"id": [1, 2, 3], "shop": "c", "amount": ["1.01", "1.02", "1.05"]}))
    run("sql", "SELECT count(*) FROM sales", "--explain", "--pack", "pack", "--store", "cents")
    (root / "calculations/1.sql").write_text(f"SELECT {value} AS x FROM sales")
    rows = pl.DataFrame({"x": [Decimal(figure)]})
    found = forged(root, lambda value: value["runs"][0]["definition"].pop("timezone"), rows)
    assert (not found.problems) == is_true, found.problems


def test_records_that_repeat_with_no_key_do_not_count_twice_in_silence(run):
    store, contract = lab.Store("keyless"), lab.Contract.parse(SALES.replace('key = ["id"]', ""))
    store.ingest(contract, pl.DataFrame({"id": [1], "shop": "c", "amount": 5}))
    held = store.ingest(contract, pl.DataFrame({"id": [1, 2], "shop": "c", "amount": 5})).batch
    store.release(held, overlap="duplicate", actor="clerk", reason="sent again")
    run("explain", "sales", "--pack", "pack", "--store", "keyless")
    release = {"status": "applied", "commit": 1, "at": "2026", "failed": None, "actor": "clerk", "reason": "checked"}
    twice = pl.DataFrame({"total": ["15"], "records": [3]})
    assert forged(
        Path("pack"), lambda v: v["total"]["deliveries"][1].update(set_aside={}, decisions=[]), twice
    ).problems
    found = forged(Path("pack"), lambda v: v["total"]["deliveries"][1].update(decisions=[release]), twice)
    assert "count again" in found.caveats[-1]


def test_what_people_decided_is_followed_and_printed(run, tmp_path):
    """With no key, a release says whether equal records are repeats. A file may have any name."""
    store, contract = lab.Store("keyless"), lab.Contract.parse(SALES.replace('key = ["id"]', ""))
    for name, rows, overlap in [
        ("a.new", "1,c,5", None),
        ("b.csv", "1,c,5\n2,c,1", "new"),
        ("c", "2,c,1\n3,c,30", "duplicate"),
    ]:
        (tmp_path / name).write_text(f"id,shop,amount\n{rows}\n")
        batch = store.ingest(contract, name).batch
        assert (
            overlap is None or store.release(batch, overlap=overlap, actor="clerk", reason=overlap).status == "applied"
        )
    run("explain", "sales", "--pack", "pack", "--store", "keyless")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "41", "records": "4"}])
    assert "b.csv was applied by clerk: new" in found["caveats"]
    assert len(list(tmp_path.glob("pack/sources/*-a.new"))) == 1


def test_an_input_that_two_runs_read_is_delivered_once(run):
    lab.Store("store").calculate("best", sql=BEST)
    lab.Store("store").calculate("share", sql="SELECT total, (SELECT count(*) FROM sales) AS n FROM best")
    run("explain", "share", "--pack", "pack")
    status, found = run("verify", "pack")
    assert (status, list(found["calculations"]), len(found["files"])) == (0, ["best@1", "share@1"], len(FILES))


def test_a_correction_that_takes_over_a_repeated_record_verifies(run, tmp_path):
    store = lab.Store("store")
    (tmp_path / "mended.csv").write_text("id,shop,amount\n1,<b>,5\n3,<b>,40\n")
    store.ingest(lab.Contract.parse(SALES), "mended.csv", supersedes=store.batches("sales")["batch"][0])
    run("explain", "sales", "shop=<b>", "--pack", "pack")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "47", "records": "3"}])


def test_a_failed_reference_is_left_out_on_the_senders_word_and_said_to_be(run, tmp_path):
    store = lab.Store("referring")
    store.ingest(lab.Contract.parse('name = "shops"\ncolumns.shop.type = "text"'), pl.DataFrame({"shop": ["c"]}))
    terms = SALES.replace('"text" }', '"text", references = { feed = "shops", column = "shop" } }')
    store.ingest(lab.Contract.parse(terms), "two.csv")
    run("explain", "sales", "--pack", "pack", "--store", "referring")
    status, found = run("verify", "pack")
    assert (status, found["status"], found["rows"]) == (1, "unconfirmed", [{"total": "70", "records": "1"}])
    assert found["unconfirmed"][-1] == "With them, the files give total 77, records 3."


def test_a_query_has_its_time_zone_and_an_input_may_have_no_file(run, tmp_path):
    store = lab.Store("store")
    zoned = lab.Contract.parse('name = "calls"\ntimezone = "Asia/Tokyo"\ncolumns.began.type = "timestamp"')
    store.ingest(zoned, pl.DataFrame({"began": ["2026-02-01 03:00"]}))
    for batch in store.batches("sales")["batch"]:
        store.withdraw(batch, actor="test", reason="none is left")
    run("sql", "SELECT month(began) AS m, (SELECT count(*) FROM sales) AS n FROM calls", "--explain", "--pack", "pack")
    assert run("verify", "pack")[1]["rows"] == [{"m": "2", "n": "0"}]


def test_a_feed_of_changes_is_packed_whole_with_a_correction_in_its_place(run, tmp_path):
    terms = (
        SALES.replace("[columns]", 'mode = "changes"\n[columns]')
        + '[changes]\ndelete = { column = "shop", values = ["D"] }'
    )
    store, batches = lab.Store("changing"), []
    for rows in ["1,c,5\n2,c,7\n3,c,1", "1,c,50\n2,D,", "1,c,6\n2,c,7\n3,c,2"]:
        (tmp_path / "in.csv").write_text(f"id,shop,amount\n{rows}\n")
        batches.append(
            store.ingest(lab.Contract.parse(terms), "in.csv", supersedes=batches[0] if batches[1:] else None).batch
        )
    run("explain", "sales", "--pack", "pack", "--store", "changing")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "52", "records": "2"}])
    assert [(file["used"], file["unused"]) for file in found["files"]] == [(1, 2), (1, 1)]


def test_a_window_has_the_days_that_its_control_file_gave(run, tmp_path):
    terms = SALES.replace("[columns]", 'mode = "window"\nwindow.column = "day"\n[columns]\nday.type = "date"')
    store, contract = lab.Store("windows"), lab.Contract.parse(terms)
    rows = pl.DataFrame({"id": [1, 2], "day": ["2026-01-01", "2026-01-02"], "shop": "c", "amount": [5, 7]})
    store.ingest(contract, rows)
    (tmp_path / "control.json").write_text('{"last_date": "2026-01-05"}')
    assert store.ingest(contract, rows.head(1), control="control.json").status == "applied"
    run("explain", "sales", "--pack", "pack", "--store", "windows")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "5", "records": "1"}]) and "2026-01-05" in found["caveats"][-1]


def test_a_publication_that_keeps_earlier_values_verifies(run, tmp_path):
    terms = SALES.replace("[columns]", 'mode = "replace"\n[columns]') + 'on_failure = "keep"'
    store = lab.Store("kept")
    for name, rows in [("a.csv", "1,c,5\n2,c,7"), ("b.csv", "1,c,50\n2,c,x")]:
        (tmp_path / name).write_text(f"id,shop,amount\n{rows}\n")
        assert store.ingest(lab.Contract.parse(terms), name).status == "applied"
    run("explain", "sales", "--pack", "pack", "--store", "kept")
    status, found = run("verify", "pack")
    assert (status, found["rows"]) == (0, [{"total": "57", "records": "2"}])


def test_the_page_shows_each_field_and_line_and_the_csv_has_every_record(run, tmp_path, monkeypatch, page):
    monkeypatch.setattr("lab.evidence.value.pages.RECORDS_SHOWN", 2)
    doubling = "[transform]\nsource = \"def transform(r): return r.map('double', amount=pl.col('amount') * 2)\""
    store = lab.Store("doubled")
    (tmp_path / "in.csv").write_text('id,shop,amount\n1,=1+1,"5"\n2,c,-7\n3,c,x\n4,c,100\n')
    store.ingest(lab.Contract.parse(SALES + doubling), "in.csv")
    umask = os.umask(0o022)
    run("explain", "sales", "--pack", "pack", "--store", "doubled")
    os.umask(umask)
    assert (tmp_path / "pack").stat().st_mode & 0o777 == 0o755
    page.goto((tmp_path / "pack/index.html").as_uri())
    rows = [row.split() for row in page.locator("tr").all_inner_texts()]
    assert ["in.csv", "3", "-14", "-4", "2", "c"] in rows and ['1,=1+1,"5"'] in rows
    assert ["With", "the", "other", "1", "196"] in rows and ["4", "amount", "type", "3,c,x"] in rows
    assert "pl.col('amount') * 2" in page.inner_text("body")
    assert all((tmp_path / "pack" / link.get_attribute("href")).is_file() for link in page.locator("a").all())
    listed = csv.DictReader((tmp_path / "pack/contributors/1.csv").read_text().splitlines())
    assert [(row["shop"], row["amount"]) for row in listed] == [("'=1+1", "10"), ("c", "-14"), ("c", "200")]


def test_python_in_a_pack_runs_only_when_asked(run):
    store = lab.Store("store")
    store.calculate("counts", python="def calculate(sales):\n    return sales.aggregate('count', 'shop', n=pl.len())")
    store.calculate("most", sql="SELECT max(n) AS n FROM counts")
    run("explain", "most", "--pack", "pack")
    status, said = run("verify", "pack")
    assert status == 1 and "calculations/1.py holds Python" in said
    assert run("verify", "pack", "--run-code")[1]["rows"] == [{"n": "3"}]
