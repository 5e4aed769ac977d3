import csv
import hashlib
import json
import re
import uuid
from collections import Counter
from dataclasses import replace

import pytest
from lab.notebooks.workbench import Workbench

from lab import LabError
from lab.trials import corpus
from lab.trials.corpus import Corpus
from lab.trials.oracle import Oracle

DIRTY = Corpus(3000, seed=7, ids="uuid", order="shuffled", skew=2, duplicates=0.05, conflicts=0.02, invalid=0.03)


def rows(of, folder):
    return [tuple(row) for path in of.write(folder).paths for row in list(csv.reader(path.open()))[1:]]


@pytest.mark.parametrize(
    ("of", "sha256"),
    [
        (Corpus(1000), "dd19d713533c0bd65f74ba7557b67dcdb472b339b411269443d886c238c9f367"),
        (
            Corpus(1000, ids="random", first_id=10**9),
            "e85b8517ac0afefbc12c872ed80c6924db4d2141cdd7406649e6be713e8e5779",
        ),
        (DIRTY, "a64398cb36cc0e3848e8c27285b9ea66ce5f425a65898a069568c6b9dacab5c3"),
    ],
)
def test_the_bytes_are_the_same_on_every_machine(tmp_path, of, sha256):
    assert hashlib.sha256(of.write(tmp_path).paths[0].read_bytes()).hexdigest() == sha256


def test_another_seed_gives_other_events(tmp_path):
    assert not set(rows(Corpus(100), tmp_path)) & set(rows(Corpus(100, seed=1), tmp_path))


def test_neither_files_nor_chunks_change_the_rows(tmp_path, monkeypatch):
    whole = rows(DIRTY, tmp_path)
    monkeypatch.setattr(corpus, "CHUNK_RECORDS", 97)
    assert rows(replace(DIRTY, files=7), tmp_path) == whole


def test_the_manifest_describes_the_files_and_makes_them_again(tmp_path):
    replace(DIRTY, files=2).write(tmp_path / "a")
    manifest = json.loads((tmp_path / "a/manifest.json").read_text())
    for file in manifest["files"]:
        data = (tmp_path / "a" / file["name"]).read_bytes()
        assert (file["sha256"], file["bytes"]) == (hashlib.sha256(data).hexdigest(), len(data))
        assert file["records"] == data.count(b"\n") - 1 == 1500
    assert Corpus(**manifest["parameters"]).write(tmp_path / "b").as_dict() == manifest


def test_rising_ids_run_through_one_year_in_time_order(tmp_path):
    ids, _, _, _, times = zip(*rows(Corpus(20_001), tmp_path), strict=True)
    assert list(ids) == [str(number) for number in range(1, 20_002)]
    assert list(times) == sorted(times)
    assert (times[0], times[-1][:10]) == ("2026-01-01T00:00:00Z", "2026-12-31")


@pytest.mark.parametrize("records", [0, 1, 2, 3, 64, 65, 1000])
def test_shuffling_only_reorders(tmp_path, records):
    rising, shuffled = rows(Corpus(records), tmp_path), rows(Corpus(records, order="shuffled"), tmp_path)
    assert sorted(rising) == sorted(shuffled)
    assert records < 64 or rising != shuffled


@pytest.mark.parametrize("ids", ["integer", "random", "uuid"])
def test_a_part_repeats_known_events_and_adds_new_ones(tmp_path, ids):
    first = Corpus(5000, ids=ids)
    old, part = rows(first, tmp_path), rows(first.part(4901, 300), tmp_path)
    assert part[:100] == old[-100:]
    assert len({row[0] for row in old + part}) == 5200


def test_uuids_are_well_formed(tmp_path):
    for text, *_ in rows(Corpus(200, ids="uuid"), tmp_path):
        assert str(uuid.UUID(text, version=4)) == text


@pytest.mark.parametrize(("skew", "share"), [(0, 0.01), (1, 0.1), (3, 0.316)])
def test_skew_gives_the_first_account_its_stated_share(tmp_path, skew, share):
    accounts = Counter(row[1] for row in rows(Corpus(20_000, accounts=100, skew=skew), tmp_path))
    assert accounts["A00001"] / 20_000 == pytest.approx(share, rel=0.2)


@pytest.mark.parametrize("defect", ["duplicates", "conflicts", "invalid"])
def test_planted_defects_are_really_there(tmp_path, defect):
    of = Corpus(4000, order="shuffled", **{defect: 0.1})
    manifest, written = of.write(tmp_path), rows(of, tmp_path)
    planted, found = getattr(manifest.files[0], defect), Oracle(of.contract()).deliver(manifest.paths[0])
    assert planted == pytest.approx(400, rel=0.15)
    if defect == "conflicts":  # The rows that were contradicted become conflicts too.
        repeats = Counter(row[0] for row in written)
        assert (4000 - len(repeats), found.duplicates) == (planted, 0)
        assert found.conflicts == sum(count for count in repeats.values() if count > 1)
    else:
        assert getattr(found, defect) == planted


@pytest.mark.parametrize(
    "wrong", [{"files": 0}, {"ids": "guid"}, {"invalid": 1.0}, {"skew": 0.5}, {"per_year": 1}, {"seed": -1}]
)
def test_a_wrong_parameter_is_named(wrong):
    with pytest.raises(LabError, match=next(iter(wrong))):
        Corpus(10_000, **wrong)


def test_the_exported_shape_is_read_alike_by_the_pipeline_and_the_oracle(tmp_path):
    bench = Workbench(tmp_path)
    exported = bench.dataset(Corpus(2000, ids="none", order="shuffled", accounts=40))
    bench.reconcile_store(bench.filled(exported), exported.expected)
    assert [each.verdict for each in bench.reconciliations.values()] == ["pass"]
    data = exported.paths[0].read_bytes()
    assert re.search(rb'"INV\d+","Mill, Dale & ""Sons 20""","\d,\d{3}\.\d\d","GBP","\d\d/\d\d/2026"\r\n', data)
