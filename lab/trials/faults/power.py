"""Power loss: only what was synced is sure to survive.

The model keeps each file's synced bytes, each folder's synced entries, and the changes of entries since. An outage
rebuilds the tree from those. It either discards all the rest, or lets chance decide: which changes of entries were
kept, how long each changed file is, and which of its sectors were written. That is all that POSIX promises.

- A rename is kept whole or not at all, and so is a sector. Changes to one name are kept in their order.
- `msync`, and a write under `O_DSYNC`, sync only their own range.
- What a failed sync covered is not synced by the next, unless it has been written again.

The file system's own recovery and a drive that lies about its cache are outside the model.
"""

import os
import re
import shutil
import stat
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

SECTOR_BYTES = 512

Inode = tuple[int, int]  # with its device first
Entry = tuple[Inode, str]  # a folder, and a name in it


class Leniency(NamedTuple):
    """What an outage keeps beyond POSIX's promise. Running a failure again with more of it shows its cause.

    If `like_ext4`, changes of entries are kept in their order, any sync keeps all the earlier ones, and a file that
    replaces another is synced first.
    """

    like_ext4: bool = False
    spared: frozenset[str] = frozenset()  # losses, as `Disk.outage` words them
    only: frozenset[str] | None = None  # if given, every other loss is spared

    def spares(self, loss: str) -> bool:
        return loss in self.spared or (self.only is not None and loss not in self.only)


STRICT = Leniency()


@dataclass(eq=False)
class EntryChange:
    inodes: dict[Entry, Inode | None]  # what each entry leads to afterwards. A rename has two.
    loss: str  # how to say that it was lost


@dataclass
class FileState:
    safe: bytes = b""
    name: str = ""  # under which it was last written
    through: list[range] = field(default_factory=list)  # written synchronously, and so durable as they stand
    dropped: dict[int, bytes] = field(default_factory=dict)  # the sectors that a failed sync covered, by number


def generic(name: str) -> str:
    """A file's name, less what differs from run to run."""
    return re.sub(r"[0-9a-f][0-9a-f-]{11,}|(?:(?<=^tmp)|(?<=/tmp))\.?\w{6,10}|\d{3,}", "*", name)


class Disk:
    """Is told of each call just before it runs."""

    def __init__(self, root: Path, leniency: Leniency = STRICT) -> None:
        self.root, self.leniency = root, leniency
        self.handles: dict[Inode, int] = {}  # held open, so that an inode stays readable and its number is not reused
        self.files: dict[Inode, FileState] = {}
        self.folders: dict[Inode, dict[str, Inode | None]] = {}
        self.unsynced: list[EntryChange] = []
        self.underway: list[EntryChange] = []  # calls that have not been seen to change anything, with the old inodes

    def changing(self, step: str, *paths: Path) -> None:
        """A name is about to be made or removed; or a rename is about to move the first path to the second."""
        self._notice_changes()
        with suppress(OSError):  # the call will fail as well
            entries = [(self._hold(path.parent), path.name) for path in paths]
            before = {entry: self._look_up(entry) for entry in entries}
            what = {"rename": "the rename of", "unlink": "the removal of"}.get(step, "the folder entry of")
            names, folder = " to ".join(map(self._shown, paths)), self._shown(paths[-1].parent)
            loss = f"{what} {names}, which an fsync of the folder {folder} would have kept"
            self.underway = [call for call in self.underway if call.inodes.keys().isdisjoint(before)]
            self.underway.append(EntryChange(before, loss))
            if self.leniency.like_ext4 and step == "rename" and all(before.values()) and paths[0].is_file():
                self._sync(self._hold(paths[0]))

    def writing(self, path: Path, span: range, *, through: bool = False) -> None:
        """These bytes of a file are about to be cut off or written, perhaps synchronously."""
        with suppress(FileNotFoundError):
            if not (file := self.files.get(inode := self._hold(path))):
                return
            file.name = self._shown(self._path(inode).readlink())
            file.dropped = {at: old for at, old in file.dropped.items() if not _overlap(_sector(at), span)}
            if through:
                self._sync_range(inode, span)
            elif any(_overlap(span, each) for each in file.through):
                self._settle(inode)

    def synced(self, path: Path, span: range | None = None) -> None:
        with suppress(FileNotFoundError):  # another writer may have removed it since
            inode = self._hold(path)
            if span is None:
                self._sync(inode)
                self._keep_journal()
            elif inode in self.files:
                self._sync_range(inode, span)
                self._settle(inode)

    def given(self, path: Path) -> None:
        """A file that the bench has made, whose bytes are safe wherever the subject moves it."""
        with suppress(FileNotFoundError):
            self._sync(self._hold(path))

    def sync_failed(self, path: Path, span: range | None = None) -> None:
        """The kernel takes the data for clean, and never tries it again. A folder's entries just stay unsynced."""
        with suppress(FileNotFoundError):
            if file := self.files.get(inode := self._hold(path)):
                now = self._settle_and_read(inode)
                for at in range(len(now) // SECTOR_BYTES + 1):
                    sector = _sector(at)
                    if _part(now, sector) != _part(file.safe, sector) and _overlap(sector, span or sector):
                        file.dropped[at] = _part(now, sector)

    def flush(self, *, even_dropped: bool = True) -> None:
        self._notice_changes()
        self._keep(self.unsynced)
        for path in (self.root, *self.root.rglob("*")):
            with suppress(FileNotFoundError):
                self._sync(self._hold(path, os.O_NOFOLLOW))
        for inode, file in self.files.items():  # some may lie in a temporary folder
            file.dropped = {} if even_dropped else file.dropped
            with suppress(OSError):  # and some in /proc, which cannot be read back
                self._sync(inode)

    def outage(self, seed: str | None) -> list[str]:
        """Leave what a power cut could leave: by chance, if there is a `seed`. Returns what was lost."""
        draws: Counter[str] = Counter()
        restored: dict[Inode, Path] = {}

        def chance(name: str) -> Random:
            """Each thing has its own, so that sparing one loss changes no other."""
            draws[name] += 1
            return Random(f"{seed} {name} {draws[name]}")

        def restore(inode: Inode, path: Path) -> None:
            status = os.fstat(self.handles[inode])
            if stat.S_ISLNK(status.st_mode):
                path.symlink_to(os.readlink("", dir_fd=self.handles[inode]))
            elif inode in restored:
                if inode in self.files:
                    path.hardlink_to(restored[inode])
            elif stat.S_ISDIR(status.st_mode) or inode in self.files:
                restored[inode] = path
                if inode in self.files:
                    name = self.files[inode].name or generic(str(path.relative_to(after)))
                    content, loss = self._surviving(inode, name, chance(name) if seed else None)
                    path.write_bytes(content)
                    losses.extend(filter(None, [loss]))
                else:
                    path.mkdir()
                    for name, child in sorted(self.folders.get(inode, {}).items()):
                        if child:
                            restore(child, path / name)
                os.chown(path, status.st_uid, status.st_gid)
                path.chmod(stat.S_IMODE(status.st_mode))
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

        self._notice_changes()
        lucky = [change for change in self.unsynced if seed and chance(change.loss).random() < 0.5]
        if lucky and self.leniency.like_ext4:
            lucky = self.unsynced[: self.unsynced.index(lucky[-1]) + 1]
        self._keep([*lucky, *(change for change in self.unsynced if self.leniency.spares(change.loss))])
        losses = [change.loss for change in self.unsynced]
        after = self.root.with_name(f"{self.root.name}.after")
        restore(self._hold(self.root), after)
        self.close()
        shutil.rmtree(self.root)
        after.rename(self.root)
        self.flush()
        return losses

    def close(self) -> None:
        for handle in self.handles.values():
            os.close(handle)
        self.handles, self.files, self.folders, self.unsynced, self.underway = {}, {}, {}, [], []

    def _surviving(self, inode: Inode, name: str, chance: Random | None) -> tuple[bytes, str]:
        """What is left of a file, and its loss if there is one."""
        now, file = self._settle_and_read(inode), self.files[inode]
        left = _torn(file.safe, now, chance) if chance and file.safe != now else file.safe
        if file.dropped:
            loss = f"the write to {name} whose sync failed, which only writing it again before an fsync would have kept"
        elif left != file.safe and not now.startswith(file.safe):
            loss = f"part of an overwrite of {name}, which no fsync keeps whole without a synced copy or log"
        else:
            loss = f"the write to {name}, which an fsync of that file would have kept"
        return (now, "") if left == now or self.leniency.spares(loss) else (left, loss)

    def _sync(self, inode: Inode) -> None:
        if file := self.files.get(inode):
            file.through = [range(os.fstat(self.handles[inode]).st_size)]
            file.safe = file.safe[: file.through[0].stop]
            self._settle(inode)
        elif stat.S_ISDIR(os.fstat(self.handles[inode]).st_mode):
            self._notice_changes()
            self._keep([change for change in self.unsynced if any(folder == inode for folder, _ in change.inodes)])
            self.folders[inode] = {path.name: self._look_up((inode, path.name)) for path in self._path(inode).iterdir()}

    def _sync_range(self, inode: Inode, span: range) -> None:
        """The file's length is synced with it."""
        file, size = self.files[inode], os.fstat(self.handles[inode]).st_size
        file.safe = file.safe[:size].ljust(size, b"\0")
        file.through.append(span)
        self._keep_journal()

    def _settle(self, inode: Inode) -> None:
        """Take what is durable as it stands into the synced bytes, before it changes."""
        if not (file := self.files[inode]).through:
            return
        now = bytearray(self._path(inode).read_bytes())
        file.dropped = {at: old for at, old in file.dropped.items() if _part(now, _sector(at)) == old}
        for at, old in file.dropped.items():
            span = _sector(at)[: len(old)]
            now[span.start : span.stop] = _part(file.safe, span).ljust(len(old), b"\0")
        safe = bytearray(file.safe)
        for span in file.through:
            if written := _part(now, span):
                safe += bytes(max(0, span.start - len(safe)))
                safe[span.start : span.start + len(written)] = written
        file.safe, file.through = bytes(safe), []

    def _settle_and_read(self, inode: Inode) -> bytes:
        self._settle(inode)
        return self._path(inode).read_bytes()

    def _keep_journal(self) -> None:
        if self.leniency.like_ext4:
            self._notice_changes()
            self._keep(self.unsynced)

    def _keep(self, changes: list[EntryChange]) -> None:
        """Make these durable, with the earlier changes that they build on."""
        needed, touched = set(changes), set[Entry]()
        for change in reversed(self.unsynced):
            if change in needed or change.inodes.keys() & touched:
                needed.add(change)
                touched |= change.inodes.keys()
        for change in filter(needed.__contains__, self.unsynced):
            for (folder, name), inode in change.inodes.items():
                self.folders.setdefault(folder, {})[name] = inode
        self.unsynced = [change for change in self.unsynced if change not in needed]

    def _notice_changes(self) -> None:
        calls, self.underway = self.underway, []
        for call in calls:
            now = {entry: self._look_up(entry) for entry in call.inodes}
            (self.underway if now == call.inodes else self.unsynced).append(EntryChange(now, call.loss))

    def _look_up(self, entry: Entry) -> Inode | None:
        try:
            return self._hold(self._path(entry[0]) / entry[1], os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _hold(self, path: Path, flags: int = 0) -> Inode:
        status = os.fstat(handle := os.open(path, os.O_PATH | flags))
        inode = status.st_dev, status.st_ino
        if self.handles.setdefault(inode, handle) != handle:
            os.close(handle)
        elif stat.S_ISREG(status.st_mode):
            self.files[inode] = FileState()
        return inode

    def _path(self, inode: Inode) -> Path:
        return Path(f"/proc/self/fd/{self.handles[inode]}")

    def _shown(self, path: Path) -> str:
        if path == self.root:
            return "{place}"
        return generic(str(path.relative_to(self.root)) if path.is_relative_to(self.root) else path.name)


def _sector(number: int) -> range:
    return range(number * SECTOR_BYTES, (number + 1) * SECTOR_BYTES)


def _part(content: bytes | bytearray, span: range) -> bytes:
    return bytes(content[span.start : span.stop])


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _torn(safe: bytes, now: bytes, chance: Random) -> bytes:
    """All of the change, none, its beginning, or some of its sectors. What is unwritten past the old end is zero."""
    how = chance.choice(("lost", "kept", "cut", "cut", "reordered", "reordered"))
    if how in ("lost", "kept"):
        return safe if how == "lost" else now
    if how == "cut" and now.startswith(safe):
        end = chance.randint(len(safe), len(now))
        return chance.choice([now[:end], now[:end].ljust(len(now), b"\0")])
    size = chance.choice([len(now), len(now), len(safe) or len(now)])
    old, new = (content[:size].ljust(size, b"\0") for content in (safe, now + safe[len(now) :]))
    sectors = [slice(at, at + SECTOR_BYTES) for at in range(0, size, SECTOR_BYTES)]
    changed = [sector for sector in sectors if old[sector] != new[sector]]
    count = chance.randint(0, len(changed))
    torn = bytearray(old)
    for sector in changed[:count] if how == "cut" else chance.sample(changed, count):
        torn[sector] = new[sector]
    return bytes(torn)
