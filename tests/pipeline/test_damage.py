import shutil
import sqlite3
from contextlib import closing

import pytest

from lab import Damaged, LabError, Store, StoreError, thresholds
from lab.cli import main
from lab.pipeline.settling import versions

pytestmark = pytest.mark.embedded


def edit_ledger(location, statement):
    with closing(sqlite3.connect(location / "ledger.sqlite")) as connection, connection:
        connection.execute(statement)


def test_a_flipped_bit_in_any_file_is_named_and_never_served(desk, location):
    desk.send("2,A,1", "1,A,2", "1,A,2")
    paths = sorted((location / "files").iterdir())
    assert len(paths) >= 7
    for path in paths:
        sound = path.read_bytes()
        path.chmod(0o600)
        path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        store = Store(location)
        assert store.check()["damaged"].to_list() == [path.name]
        try:
            assert store.explain("pay", {}, prove=True).total == 3
        except Damaged as damage:
            assert damage.facts["file"] == path.name
        path.write_bytes(sound)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE commits SET body = replace(body, '\"accepted\":1', '\"accepted\":2')",
        "DELETE FROM commits WHERE number = 2",
        "DELETE FROM commits WHERE number = (SELECT max(number) FROM commits)",
        "DROP TABLE store",
    ],
)
def test_an_altered_ledger_is_refused(desk, location, statement):
    desk.send("1,A,1")
    edit_ledger(location, statement)
    with pytest.raises(Damaged, match="ledger"):
        Store(location).totals("pay")
    assert main(["check", "--store", str(location)]) == 1


@pytest.mark.parametrize("large_bytes", [1, 1 << 20])
def test_a_file_that_changes_while_it_is_copied_is_not_received(desk, location, monkeypatch, large_bytes):
    def growing(source, target, copy=shutil.copyfile):
        copy(source, target)
        source.write_bytes(source.read_bytes() + b"2,A,2,2026-01-15\n")

    monkeypatch.setattr(thresholds, "LARGE_FILE_BYTES", large_bytes)
    monkeypatch.setattr(shutil, "copyfile", growing)
    with pytest.raises(LabError, match="changed while it was being read"):
        desk.send("1,A,1")
    assert (desk.store.commit, list((location / "files").iterdir())) == (0, [])


def test_a_large_file_that_was_copied_wrongly_is_not_applied_until_it_comes_again(desk, monkeypatch):
    monkeypatch.setattr(thresholds, "LARGE_FILE_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda old, new: new.write_bytes(old.read_bytes().replace(b"A,1", b"A,9")))
        with pytest.raises(Damaged, match="does not match its SHA-256"):
            desk.send("1,A,1")
    assert desk.store.batches("pay")["status"].to_list() == ["received"]
    assert (desk.send("1,A,1").status, desk.totals(), desk.store.check().height) == ("applied", {"A": 1}, 0)


def test_check_recomputes_totals(desk, monkeypatch):
    real = versions.totals_of
    with monkeypatch.context() as patch:
        patch.setattr(versions, "totals_of", lambda outputs, contract: real(outputs.head(1), contract))
        batch = desk.send("1,A,1", "2,A,2").batch
    assert desk.store.check().select("damaged", "owner").rows() == [("pay v1", batch)]
    with pytest.raises(Damaged, match="its records give 3"):
        desk.store.explain("pay", {}, prove=True)


def test_delivering_a_file_again_mends_its_artifact(desk, location):
    desk.send("1,A,1")
    (location / "files" / desk.store.batches("pay")["artifact"].item()).unlink()
    assert desk.store.check()["problem"].to_list() == ["is missing"]
    desk.send("1,A,1")
    assert desk.store.check().is_empty()


def test_a_newer_format_is_refused_clearly(store, location):
    edit_ledger(location, "UPDATE store SET format = 4")
    with pytest.raises(StoreError, match=r"has format 4, and this release reads up to format 3.*Upgrade"):
        Store(location)


def test_reading_a_missing_store_creates_nothing(location, capsys):
    assert main(["totals", "pay", "--store", str(location)]) == 2
    assert "there is no store" in capsys.readouterr().err
    assert not location.exists()
