"""The first release wrote this store from the files beside it, and spelt their values as no later one does."""

import shutil
from pathlib import Path

import pytest

from lab import Store


@pytest.fixture
def supplied(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("store-1-spellings.zip"), tmp_path)
    return tmp_path / "supplied"


@pytest.fixture
def store(supplied):
    return Store(supplied.parent / "store", create=False)


def resaved(path):
    """Other bytes with the same records. A zip may end in anything, and Parquet's pages lie where its footer says."""
    data = path.read_bytes()
    match path.suffix:
        case ".csv":
            data = data.replace(b"\n", b"\r\n")
        case ".xlsx":
            data += b"\0"
        case ".parquet":
            data = data.replace(b"parquet-cpp-arrow", b"PARQUET-CPP-ARROW")
    assert data != path.read_bytes()
    (copy := path.with_stem("resaved")).write_bytes(data)
    return copy


@pytest.mark.parametrize(
    ("feed", "file"),
    [
        ("text", "text.csv"),
        ("keyless", "text.csv"),
        ("purged", "text.csv"),
        ("book", "book.xlsx"),
        ("keys", "keys.parquet"),
        ("zoned", "zoned.csv"),
    ],
)
def test_events_under_an_old_spelling_are_recognised_and_proved(store, supplied, feed, file):
    for path in (supplied / file, resaved(supplied / file)):
        assert store.ingest(supplied / f"{feed}.toml", path).status == "duplicate"
    assert store.explain(feed, {}, raw=True, prove=feed != "purged").total == 3


def test_a_longer_file_adds_only_its_new_events_and_a_changed_one_conflicts(store, supplied):
    (path := supplied / "more.csv").write_text('id,amount\nid,amount\n="007",1\n="008",4\n')
    outcome = store.ingest(supplied / "text.toml", path)
    assert (outcome.accepted, outcome.duplicates, store.records("text")["id"][-1]) == (1, 1, "008")
    path.write_text('id,amount\nid,amount\n="007",9\n')
    outcome = store.ingest(supplied / "text.toml", path)
    assert (outcome.status, store.problems(outcome.batch).select("record", "line").rows()) == ("rejected", [(1, 3)])


def test_a_period_from_old_zone_rules_still_proves_and_a_replay_mends_it(store, supplied):
    (path := supplied / "more.csv").write_text("id,amount,at\nc,4,2026-12-01T07:30:00Z\n")
    store.ingest(supplied / "zoned.toml", path)
    proved = [store.explain("zoned", {"period": month}, prove=True).total for month in ("2026-11", "2026-12")]
    assert proved == [1, 6]
    store.replay(supplied / "zoned.toml", "v2", reread=True)
    assert store.totals("zoned").select("period", "total").rows() == [("2026-12", 7)]
