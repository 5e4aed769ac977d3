"""Looking after a store loses and leaks nothing."""

import fcntl
import shutil
import stat
import sys
from datetime import timedelta

import pytest

from lab import Contract, Damaged, Refused, Store
from lab.pipeline.intake import inbox
from lab.store import disk, files

pytestmark = pytest.mark.embedded


@pytest.fixture
def restored(desk, location, tmp_path):
    """A store whose ledger is from before its second delivery."""
    desk.send("1,A,1")
    shutil.copy(location / "ledger.sqlite", tmp_path / "backup")
    desk.send("2,A,7654.32")
    shutil.copy(tmp_path / "backup", location / "ledger.sqlite")
    desk.store = Store(location)
    return desk.store


def test_an_older_ledger_is_noticed_and_nothing_is_written_until_it_is_recovered(desk, restored, location, who):
    before = sorted(location.rglob("*"))
    assert "older than the store's files" in restored.check()["problem"].item()
    assert "older than the store's files" in restored.explain("pay", {}).caveats[0]
    purge = {"before": restored.batches("pay")["received_at"][0], **who}
    for write in (
        lambda: restored.sweep(older_than=timedelta(0)),
        lambda: restored.purge("pay", **purge),
        lambda: desk.send("3,A,1"),
    ):
        with pytest.raises(Refused, match="lab recover --ledger"):
            write()
    assert sorted(location.rglob("*")) == before
    assert restored.recover_ledger() == 3
    assert str(desk.totals()["A"]) == "7655.32" and restored.check().is_empty()


def test_a_damaged_journal_brings_nothing_back(restored, location):
    (last := location / "journal" / "6").chmod(0o644)
    last.write_bytes(last.read_bytes().replace(b"applied", b"appliee"))
    with pytest.raises(Damaged, match="commit 6 in the journal"):
        restored.recover_ledger()
    assert restored.commit == 3


def test_a_purged_batch_keeps_its_total_and_its_keys_in_a_version_of_another_scale(desk, store, who):
    store.purge("pay", batches=[desk.send("1,A,5").batch], **who)
    desk.contract = Contract.parse(desk.toml.replace("scale = 2", "scale = 3"))
    assert store.replay(desk.contract, "v2", promote=True).current
    assert (desk.send("1,A,6").conflicts, desk.send("1,A,5", "2,A,1").duplicates) == (1, 1)
    assert desk.totals() == {"A": 6}


def test_a_batch_that_is_withdrawn_and_purged_leaves_no_name_even_in_a_total_or_a_copy(desk, store, holds, who):
    first = desk.send("1,Zelda Quux,5")
    desk.send("1,Zelda Quux,5.00")
    desk.send("2,B,1")
    store.withdraw(first.batch, **who)
    assert holds("Zelda")
    store.purge("pay", batches=[first.batch], **who)
    assert not holds("Zelda") and store.check().is_empty()


def test_a_record_that_was_taken_for_a_header_is_purged_too(desk, store, holds, who):
    rejected = store.ingest(desk.contract, desk.save("2,B,1", header="1,Zelda Quux,5,2026-01-15"))
    store.purge("pay", batches=[rejected.batch], **who)
    assert rejected.status == "rejected" and not holds("Zelda")


def test_a_dry_run_lists_what_would_go_and_changes_nothing(desk, store):
    first, copy, other = desk.send("1,A,5", "2,A,1"), desk.send("2,A,1", "1,A,5"), desk.send("2,A,1", "3,A,1")
    export, commit = store.export("pay"), store.commit
    listed = store.purge("pay", batches=[first.batch], dry_run=True)
    assert (listed.batches, listed.derived) == ([first.batch, copy.batch], [export.id])
    assert listed.also_in == [f"file-3.csv (batch {other.batch}) holds 1 of these records"]
    assert store.commit == commit and store.records("pay").height == 3


def test_copying_again_mends_a_lost_or_damaged_file(desk, store, tmp_path):
    desk.send("1,A,5")
    store.copy(tmp_path / "copy")
    lost, damaged, *_ = sorted((tmp_path / "copy" / "files").iterdir())
    lost.unlink()
    damaged.chmod(0o644)
    damaged.write_bytes(b"other")
    assert store.copy(tmp_path / "copy").files_copied == 2
    assert Store(tmp_path / "copy").check().is_empty()


def test_a_copy_is_no_more_readable_than_its_source(desk, store, location, tmp_path):
    desk.send("1,A,5")
    location.chmod(0o700)
    store.copy(tmp_path / "copy")
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o700


def test_on_macos_a_sync_empties_the_drives_own_cache(store, tmp_path, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
        disk.sync(tmp_path)
    assert calls == [51]
    assert store.context.ledger.database.run(lambda execute: execute("PRAGMA fullfsync").fetchone()) == (1,)


@pytest.fixture
def folder(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "QUIET_S", 0)
    desk.folder = tmp_path / "inbox"
    desk.folder.mkdir()
    return desk.folder


def test_a_superseded_file_in_the_folder_is_passed_over_and_ctlg_is_no_control_file(desk, store, folder):
    wrong = desk.send("1,A,100")
    desk.send("1,A,10", supersedes=wrong.batch)
    desk.save("2,A,1", name="sales.ctlg.csv")
    found = store.ingest_all(desk.contract, folder)
    assert [(each.file, each.status) for each in found] == [("file-2.csv", "duplicate"), ("sales.ctlg.csv", "applied")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are open for writing")
def test_a_file_that_is_open_for_writing_is_left_for_later(desk, store, folder):
    with desk.save("1,A,98").open("a"):
        assert store.ingest_all(desk.contract, folder) == []
    assert store.ingest_all(desk.contract, folder)[0].status == "applied"


def test_a_file_of_a_folder_that_grows_while_it_is_read_stops_no_other(desk, store, folder, monkeypatch):
    growing, _, copy = desk.save("1,A,98"), desk.save("2,A,1"), shutil.copyfile

    def copy_and_grow(source, target):
        copy(source, target)
        growing.write_bytes(growing.read_bytes() + b"3")

    monkeypatch.setattr(files.shutil, "copyfile", copy_and_grow)
    assert [outcome.file for outcome in store.ingest_all(desk.contract, folder)] == ["file-2.csv"]
