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
        disk.outage(str(seed))
        seen.add(contents(disk.root)["log"])
    assert seen == {"safe", "safe1", "safe12", "safe\0\0", "safe1\0"}


def test_tearing_may_keep_a_later_sector_of_an_overwrite_and_lose_an_earlier_one(disk):
    seen = set()
    for seed in range(60):
        write(disk, "pages", "o" * 2 * SECTOR_BYTES, "pages", ".")
        write(disk, "pages", "n" * 2 * SECTOR_BYTES)
        disk.outage(str(seed))
        seen.add(contents(disk.root)["pages"][::SECTOR_BYTES])
    assert seen == {"oo", "no", "on", "nn"}


def rename(disk, source, target):
    disk.changing("rename", disk.root / source, disk.root / target)
    (disk.root / source).replace(disk.root / target)


@pytest.mark.parametrize(("synced", "possible"), [((), {"p/f", "q/f"}), (("p",), {"q/f"}), (("q",), {"q/f"})])
def test_a_rename_across_folders_leaves_exactly_one_name(disk, synced, possible):
    seen = set()
    for folder in "pq":
        (disk.root / folder).mkdir()
    for seed in range(20):
        (disk.root / "q/f").unlink(missing_ok=True)
        write(disk, "p/f", "x")
        disk.flush()
        rename(disk, "p/f", "q/f")
        for folder in synced:
            disk.synced(disk.root / folder)
        disk.outage(str(seed))
        (name,) = contents(disk.root)
        seen.add(name)
    assert seen == possible


@pytest.mark.parametrize("seed", range(20))
def test_after_any_renames_and_syncs_a_file_has_exactly_one_name(disk, seed):
    chance, names = Random(seed), [f"{folder}/{name}" for folder in "pq" for name in "abc"]
    for name in names[::2]:
        (disk.root / name).parent.mkdir(exist_ok=True)
        write(disk, name, name)
    disk.flush()
    for _ in range(8):
        taken = sorted(contents(disk.root))
        rename(disk, chance.choice(taken), chance.choice([name for name in names if name not in taken]))
        if chance.random() < 0.2:
            disk.synced(disk.root / chance.choice("pq"))
    disk.outage(str(seed))
    assert sorted(contents(disk.root).values()) == names[::2]
