from contextlib import closing
from random import Random

import pytest

from lab.trials.faults.power import SECTOR_BYTES, Disk


@pytest.fixture
def disk(tmp_path):
    with closing(Disk(tmp_path)) as disk:
        yield disk


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(disk, name, text, *synced):
    (disk.root / name).write_text(text)
    for path in synced:
        disk.synced(disk.root / path)


def test_a_file_needs_its_bytes_and_every_folder_entry_synced(disk):
    write(disk, "whole", "x", "whole")
    write(disk, "hollow", "x", ".")
    write(disk, "nameless", "x", "nameless")
    (disk.root / "folder").mkdir()
    write(disk, "folder/cut-off", "x", "folder/cut-off", "folder")
    disk.outage(None)
    assert contents(disk.root) == {"whole": "x", "hollow": ""}


def test_an_unsynced_rename_or_removal_is_undone(disk):
    write(disk, "removed", "back", "removed")
    write(disk, "replaced", "old", "replaced", ".")
    write(disk, "draft", "new", "draft")
    (disk.root / "draft").replace(disk.root / "replaced")
    (disk.root / "removed").unlink()
    disk.outage(None)
    assert contents(disk.root) == {"removed": "back", "replaced": "old"}


def test_what_survived_one_outage_survives_the_next(disk):
    write(disk, "file", "x", "file", ".")
    disk.outage(None)
    disk.outage(None)
    assert contents(disk.root) == {"file": "x"}


def test_tearing_keeps_synced_bytes_and_may_cut_or_zero_the_rest(disk):
    seen = set()
    for seed in range(60):
        write(disk, "log", "safe", "log", ".")
        write(disk, "log", "safe12")
        disk.outage(Random(seed))
        seen.add(contents(disk.root)["log"])
    assert seen == {"safe", "safe1", "safe12", "safe\0\0", "safe1\0"}


def test_tearing_may_keep_a_later_sector_of_an_overwrite_and_lose_an_earlier_one(disk):
    seen = set()
    for seed in range(60):
        write(disk, "pages", "o" * 2 * SECTOR_BYTES, "pages", ".")
        write(disk, "pages", "n" * 2 * SECTOR_BYTES)
        disk.outage(Random(seed))
        seen.add(contents(disk.root)["pages"][::SECTOR_BYTES])
    assert seen == {"oo", "no", "on", "nn"}
