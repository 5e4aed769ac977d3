"""Old ledgers, a damaged journal, and what a purge leaves for those who read or trace."""

import inspect
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from lab import Damaged, LabError, NotFound, Refused, Store
from lab.cli import main
from lab.store.ledger import BEHIND

pytestmark = pytest.mark.embedded


def spoil(path, content):
    path.unlink()
    if content is not None:
        path.write_bytes(content)


@pytest.fixture
def restore(desk, location):
    """After one delivery the ledger is backed up, and a second follows. The function puts the backup in its place."""
    desk.send("1,A,1")
    desk.store.export(desk.store.calculate("value", sql="SELECT sum(amount) AS total FROM pay").id)
    backup, commit = (location / "ledger.sqlite").read_bytes(), desk.store.commit
    desk.send("2,A,7654.32")

    def put_back():
        (location / "ledger.sqlite").write_bytes(backup)
        return Store(location)

    put_back.lacks = range(commit + 1, desk.store.commit + 1)
    return put_back


def test_every_read_of_an_old_ledger_says_so(restore, caplog):
    store = restore()
    batch = store.batches("pay")["batch"].item()
    of_feed = ("totals", "records", "receipts", "view", "batches", "attempts", "measurements", "versions", "contract")
    reads = dict.fromkeys(of_feed, ("pay",)) | dict.fromkeys(("feeds", "waiting", "calculations", "exports"), ())
    reads |= dict.fromkeys(("batch", "checks", "decisions", "problems", "artifact", "trace"), (batch,))
    reads |= {"calculation": ("value",), "exported": ("value.1",), "diff": ("pay", "v1", "v1"), "sql": ("FROM pay",)}
    for name, arguments in reads.items():
        caplog.clear()
        getattr(store, name)(*arguments)
        assert BEHIND in caplog.messages, name
    answers = store.trace("pay", {"id": "1"}), store.calculation("value").explain({}), store.exported("value.1")
    assert all(BEHIND in answer.caveats for answer in answers)
    with pytest.raises(NotFound, match="older than the store's files"):
        store.trace("pay", {"id": "2"})


def test_a_command_says_it_once(restore, location):
    restore()
    command = [Path(sys.executable).with_name("lab"), "totals", "pay", "--store", location]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == BEHIND + "\n"


@pytest.mark.parametrize("junk", [None, b"\xff junk"])
@pytest.mark.parametrize("spoilt", [[0], [1], [0, 1]])
def test_a_gap_in_the_journal_hides_no_old_ledger_and_a_backup_fills_it(
    desk, restore, location, tmp_path, holds, spoilt, junk
):
    desk.store.copy(tmp_path / "backup")
    for place in spoilt:
        spoil(location / "journal" / str(restore.lacks[place]), junk)
    store = restore()
    assert store.check()["problem"].to_list() == [BEHIND]
    with pytest.raises(Refused):
        store.sweep(older_than=timedelta(0))
    with pytest.raises(Damaged, match=f"commit {restore.lacks[spoilt[0]]} in the journal is missing or damaged"):
        store.recover_ledger()
    assert holds("7654.32")
    Store(tmp_path / "backup").copy(location)
    assert store.check().is_empty() and str(store.totals("pay")["total"].item()) == "7655.32"


def test_a_copy_that_went_another_way_does_not_overwrite_what_only_the_journal_has(desk, restore, location, tmp_path):
    store = restore()
    other = shutil.copytree(location, tmp_path / "other", ignore=shutil.ignore_patterns("journal"))
    Store(other).ingest(desk.contract, desk.save("3,A,1"))
    with pytest.raises(Refused, match="commits that this store does not"):
        Store(other).copy(location)
    assert store.recover_ledger() == len(restore.lacks)


@pytest.mark.parametrize("junk", [None, b"junk"])
@pytest.mark.parametrize("mend", ["recover", "copy from", "copy to"])
def test_check_names_a_gap_in_the_journal_until_it_is_mended(desk, store, location, tmp_path, junk, mend):
    desk.send("1,A,1")
    store.copy(backup := tmp_path / "backup")
    (location / "journal" / "notes.txt").touch()
    spoil(location / "journal" / "2", junk)
    assert store.check()["damaged"].to_list() == ["journal/2"]
    if mend == "recover":
        store.recover_ledger()
    else:
        store.copy(backup) if mend == "copy from" else Store(backup).copy(location)
    assert store.check().is_empty()


def test_a_flipped_bit_in_the_ledger_is_called_damage_or_changes_nothing(desk, location, capsys):
    desk.send("1,A,1")
    ledger, commits = location / "ledger.sqlite", desk.store.commits()
    sound = ledger.read_bytes()
    used = [place for place, byte in enumerate(sound) if byte]
    for place in random.Random(1).sample(used, 60):
        ledger.write_bytes(sound[:place] + bytes([sound[place] ^ 0x80]) + sound[place + 1 :])
        with suppress(Damaged):
            assert Store(location, create=False).commits() == commits
    ledger.write_bytes(sound.replace(b'"Decided"', b'"\xc4ecided"'))
    assert main(["totals", "pay", "--store", str(location)]) == 2
    assert "the ledger is damaged: commit 3 does not match its digest" in capsys.readouterr().err


def test_a_read_that_a_purge_overtakes_says_so(desk, store, location, who):
    first, _ = desk.send("1,A,1"), desk.send("2,A,2")
    view, commit = store.view("pay"), store.commit
    Store(location).purge("pay", batches=[first.batch], **who)
    with pytest.raises(Refused, match="has been purged"):
        view.records()
    assert view.commit == commit and store.records("pay")["id"].to_list() == ["2"]


def test_a_file_that_is_lost_after_it_was_swept_and_stored_again_is_damage(desk, store, location):
    path = desk.save("1,A,1")
    artifact = store.context.files.put(path.read_bytes())
    store.sweep(older_than=timedelta(0))
    store.ingest(desk.contract, path)
    (location / "files" / f"{artifact}.1").unlink()
    assert store.check().select("damaged", "problem").rows() == [(f"{artifact}.1", "is missing")]


def test_a_purge_reaches_the_frame_of_an_ingest_that_was_killed(desk, store, location, tmp_path, holds, who):
    kept = desk.send("1,A,1").batch
    (temporary := tmp_path / "temporary").mkdir()
    program = f"""
import os, polars as pl, lab, lab.store.files
lab.store.files.Files.keep = lambda *_: os.kill(os.getpid(), 9)
lab.Store({str(location)!r}).ingest(lab.Contract.parse({desk.toml!r}), pl.DataFrame({{"account": ["Zelda"]}}))
"""
    killed = subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(temporary)}, check=False)
    assert killed.returncode == -signal.SIGKILL and holds("Zelda")
    store.purge("pay", batches=[kept], **who)
    assert not holds("Zelda") and not [path for path in temporary.rglob("*") if path.is_file()]


@pytest.mark.parametrize("seed", range(10))
def test_every_retained_record_can_be_traced_whatever_has_been_purged(desk, store, who, seed):
    draw = random.Random(seed)
    mode = ["events", "events", "replace", "changes", "window"][seed % 5]
    desk.declare(key=seed % 5 > 0, top=f'mode = "{mode}"', more='[window]\ncolumn = "day"' * (mode == "window"))
    sent = {}
    for _ in range(6):
        ids = draw.sample(range(4), 2)
        open_ = [batch for batch in sent if store.batch(batch).open]
        corrects = draw.choice(open_) if open_ and draw.random() < 0.25 else None
        path = desk.save(*(f"{n},A,{draw.choice(['1', '1', '1', '1', '1', '2', 'x'])}" for n in ids))
        with suppress(LabError):
            sent[store.ingest(desk.contract, path, supersedes=corrects).batch] = ids
        if draw.random() < 0.25:
            with suppress(Refused):
                store.withdraw(draw.choice(list(sent)), **who)
    for going in draw.sample(list(sent), 3):
        store.purge("pay", batches=[going], **who)
        for batch, ids in sent.items():
            outcomes = set(store.trace(batch, record=1).records["outcome"])
            assert (outcomes == {"purged"}) == bool(store.batch(batch).purged)
            if not store.batch(batch).purged:
                assert batch in store.trace("pay", {"id": ids[0]}).records["batch"]


@pytest.mark.parametrize("method", ["view", "records", "stream", "receipts", "totals", "explain", "export"])
def test_a_misspelt_keyword_is_an_error(desk, store, method):
    desk.send("1,A,1")
    read, where = getattr(store, method), [{}] * (method == "explain")
    assert "received_by" in inspect.signature(read).parameters
    with pytest.raises(TypeError, match="asof"):
        read("pay", *where, asof=1)
    with pytest.raises(TypeError, match="asof"):
        store.diff("pay", {"asof": 1}, "v1")
