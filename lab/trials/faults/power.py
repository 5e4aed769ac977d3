"""Power loss: only what was synced is sure to survive.

The model keeps each file's bytes as of its last fsync, and each folder's entries as of the folder's last fsync. An
outage rebuilds the tree from those. It either discards all the rest, or lets chance keep, drop, cut short or zero each
unsynced change by itself, in no order.

A SQLite database with `synchronous` at FULL or above is taken at its word: it and its journal stay as they are, and its
first commit syncs its folder. Below that it is a file that was never synced. The inside of a commit, the file system's
own recovery and a drive that lies about its cache are outside the model.
"""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import TypeAlias

Tree: TypeAlias = "dict[str, bytes | Tree]"


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.handles: dict[int, int] = {}  # held open, so that an inode stays readable and its number is not reused
        self.contents: dict[int, bytes] = {}
        self.entries: dict[int, dict[str, int]] = {}
        self.databases: set[Path] = set()

    def synced(self, path: Path) -> None:
        with suppress(FileNotFoundError):  # another writer may have removed it since
            inode = self._hold(path)
            if self._is_folder(inode):
                self.entries[inode] = self._list(inode)
            else:
                self.contents[inode] = self._read(inode)

    def vouch(self, database: Path) -> None:
        if database not in self.databases:
            self.databases.add(database)
            self.synced(database.parent)

    def outage(self, chance: Random | None) -> int:
        """Leave what a power cut could leave. Returns how many files and folder entries were not as last synced."""
        unsynced = 0

        def file(inode: int) -> bytes:
            nonlocal unsynced
            safe, now = self.contents.get(inode, b""), self._read(inode)
            unsynced += safe != now
            if safe == now or not chance:
                return safe
            start = len(safe) if now.startswith(safe) else 0
            cut = chance.randint(start, len(now))
            return chance.choice([safe, now, now[:cut], now[:cut].ljust(len(now), b"\0")])

        def folder(inode: int, path: Path) -> Tree:
            nonlocal unsynced
            safe, now = self.entries.get(inode, {}), self._list(inode)
            tree: Tree = {}
            for name in sorted(safe | now):
                owner = name.removesuffix("-journal").removesuffix("-wal").removesuffix("-shm")
                if path / owner in self.databases:
                    tree |= {name: self._read(now[name])} if name in now else {}
                    continue
                unsynced += safe.get(name) != now.get(name)
                changed = chance and safe.get(name) != now.get(name) and chance.random() < 0.5
                if kept := (now if changed else safe).get(name):
                    tree[name] = folder(kept, path / name) if self._is_folder(kept) else file(kept)
            return tree

        tree = folder(self._hold(self.root), self.root)
        self.close()
        shutil.rmtree(self.root)
        self._restore(self.root, tree)
        return unsynced

    def close(self) -> None:
        for handle in self.handles.values():
            os.close(handle)
        self.handles, self.contents, self.entries = {}, {}, {}

    def _restore(self, path: Path, content: "bytes | Tree") -> None:
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.mkdir()
            for name, item in content.items():
                self._restore(path / name, item)
        self.synced(path)

    def _hold(self, path: Path | str, folder: int | None = None) -> int:
        handle = os.open(path, os.O_RDONLY, dir_fd=folder)
        inode = os.fstat(handle).st_ino
        if self.handles.setdefault(inode, handle) != handle:
            os.close(handle)
        return inode

    def _list(self, inode: int) -> dict[str, int]:
        found = {}
        for name in os.listdir(self.handles[inode]):  # noqa: PTH208 (a descriptor)
            with suppress(FileNotFoundError):
                found[name] = self._hold(name, self.handles[inode])
        return found

    def _read(self, inode: int) -> bytes:
        return os.pread(self.handles[inode], os.fstat(self.handles[inode]).st_size, 0)

    def _is_folder(self, inode: int) -> bool:
        return stat.S_ISDIR(os.fstat(self.handles[inode]).st_mode)
