"""Named blobs in a local folder. A blob appears whole, and is durable with its folder entry, or not at all."""

import fcntl
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Protocol


class Blob(NamedTuple):
    name: str
    size_bytes: int
    modified: datetime


class Blobs(Protocol):
    """Where a store's files live."""

    def scratch(self) -> Path:
        """An unused local path at which to assemble a blob."""

    def keep(self, scratch: Path, name: str) -> None:
        """Make an assembled file durable under a name."""

    def keep_all(self, scratches: Mapping[str, Path]) -> None:
        for name, scratch in scratches.items():
            self.keep(scratch, name)

    def fetch(self, name: str) -> Path:
        """A local path with the blob's bytes. That path is missing, or FileNotFoundError is raised, if it is."""

    def exists(self, name: str) -> bool: ...

    def names(self) -> list[str]: ...

    def listing(self) -> Iterator[Blob]: ...

    def delete(self, names: list[str]) -> None:
        """Remove for good; a name that is already gone is no error."""


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # where fsync leaves the bytes in the drive's own cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder durably. One that exists is synced too, as its maker may have died before doing so."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    sync(folder.parent)


@contextmanager
def removing(scratch: Path) -> Iterator[Path]:
    try:
        yield scratch
    finally:
        with suppress(OSError):
            if scratch.exists():
                scratch.unlink()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def scratch(self) -> Path:
        if not self.path.exists():
            make_folder(self.path)
        return self.path / f"partial-{secrets.token_hex(8)}"

    def keep(self, scratch: Path, name: str) -> None:
        self.keep_all({name: scratch})

    def keep_all(self, scratches: Mapping[str, Path]) -> None:
        """They share one sync of the folder. A blob that exists is replaced, as its writer may not have synced it."""
        for scratch in scratches.values():
            scratch.chmod(scratch.stat().st_mode & 0o444)
            sync(scratch)
        for name, scratch in scratches.items():
            scratch.replace(self.path / name)
        sync(self.path)

    def fetch(self, name: str) -> Path:
        return self.path / name

    def exists(self, name: str) -> bool:
        return (self.path / name).exists()

    def names(self) -> list[str]:
        return os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208  # far quicker than making paths

    def listing(self) -> Iterator[Blob]:
        for name in self.names():
            with suppress(FileNotFoundError):
                status = (self.path / name).stat()
                yield Blob(name, status.st_size, datetime.fromtimestamp(status.st_mtime, UTC))

    def delete(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        sync(self.path)
