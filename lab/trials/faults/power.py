"""Power loss: only what was synced is sure to survive.

The model keeps each file's bytes as of its last fsync, and each folder's entries as of the folder's last fsync. That is
all that POSIX promises, and less than most file systems give. An outage rebuilds the tree from those. It either
discards all the rest, or lets chance decide, in no order: which changed entries were kept, how long each changed file
is, and which of its sectors were written. A rename is kept whole or not at all, and so is a sector.

The file system's own recovery and a drive that lies about its cache are outside the model.
"""

import os
import shutil
import stat
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from random import Random

SECTOR_BYTES = 512


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.handles: dict[int, int] = {}  # held open, so that an inode stays readable and its number is not reused
        self.contents: dict[int, bytes] = {}
        self.entries: dict[int, dict[str, int]] = {}
        self.through: set[int] = set()  # files whose latest write was synchronous, and so durable as they stand

    def synced(self, path: Path) -> None:
        with suppress(FileNotFoundError):  # another writer may have removed it since
            self._sync(self._hold(os.open(path, os.O_PATH)))

    def writing(self, path: Path, *, through: bool) -> None:
        """A file is about to be written, perhaps synchronously."""
        if through or self.through:
            with suppress(FileNotFoundError):
                inode = self._hold(os.open(path, os.O_PATH))
                if through:
                    self.through.add(inode)
                elif inode in self.through:
                    self.through.remove(inode)
                    self._sync(inode)

    def flush(self) -> None:
        for path in (self.root, *self.root.rglob("*")):
            if not path.is_symlink():
                self.synced(path)

    def outage(self, chance: Random | None) -> None:
        """Leave what a power cut could leave."""
        # One draw for each inode, so that both halves of a rename go the same way.
        kept: defaultdict[int, bool] = defaultdict(lambda: bool(chance and chance.random() < 0.5))
        restored: dict[int, Path] = {}

        def restore(inode: int, path: Path) -> None:
            status = os.fstat(self.handles[inode])
            if stat.S_ISLNK(status.st_mode):
                path.symlink_to(os.readlink("", dir_fd=self.handles[inode]))
            elif inode in restored:  # a second name of a file; or of a folder, whose rename was half synced
                if stat.S_ISREG(status.st_mode):
                    path.hardlink_to(restored[inode])
            elif stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                restored[inode] = path
                if stat.S_ISREG(status.st_mode):
                    path.write_bytes(self._surviving(inode, chance))
                else:
                    restore_folder(inode, path)
                path.chmod(stat.S_IMODE(status.st_mode))
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

        def restore_folder(inode: int, path: Path) -> None:
            path.mkdir()
            safe, now = self.entries.get(inode, {}), self._list(inode)
            for name in sorted(safe | now):
                is_new = safe.get(name) != now.get(name) and kept[now.get(name) or safe[name]]
                if survivor := (now if is_new else safe).get(name):
                    restore(survivor, path / name)

        after = self.root.with_name(f"{self.root.name}.after")
        restore(self._hold(os.open(self.root, os.O_PATH)), after)
        self.close()
        shutil.rmtree(self.root)
        after.rename(self.root)
        self.flush()

    def close(self) -> None:
        for handle in self.handles.values():
            os.close(handle)
        self.handles, self.contents, self.entries, self.through = {}, {}, {}, set()

    def _surviving(self, inode: int, chance: Random | None) -> bytes:
        now = self._path(inode).read_bytes()
        safe = now if inode in self.through else self.contents.get(inode, b"")
        return _torn(safe, now, chance) if chance and safe != now else safe

    def _sync(self, inode: int) -> None:
        mode = os.fstat(self.handles[inode]).st_mode
        if stat.S_ISDIR(mode):
            self.entries[inode] = self._list(inode)
        elif stat.S_ISREG(mode):
            self.contents[inode] = self._path(inode).read_bytes()

    def _hold(self, handle: int) -> int:
        inode = os.fstat(handle).st_ino
        if self.handles.setdefault(inode, handle) != handle:
            os.close(handle)
        return inode

    def _path(self, inode: int) -> Path:
        return Path(f"/proc/self/fd/{self.handles[inode]}")

    def _list(self, inode: int) -> dict[str, int]:
        found = {}
        for path in self._path(inode).iterdir():
            with suppress(FileNotFoundError):
                found[path.name] = self._hold(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        return found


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
