"""Immutable files, named by SHA-256 and checked against that name on every read."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from lab import thresholds
from lab.errors import Damaged, LabError, Overtaken
from lab.hashing import mark, sha256_of
from lab.store.disk import Blobs, removing, sync
from lab.store.state import State


class Unfinished(LabError):
    """A delivered file cannot be taken yet: it changed while it was being read, or it is archived."""


class Files:
    def __init__(self, blobs: Blobs, state: State, was_deleted: Callable[[str], bool]) -> None:
        self.blobs, self.merged_into = blobs, state.merged_into
        self._condemned, self.was_deleted = state.condemned, was_deleted

    def name(self, sha256: str) -> str:
        """A condemned name is never used again, so even a sweep that wakes up late cannot delete a live file."""
        generation = len(self._condemned.get(sha256, ()))
        return f"{sha256}.{generation}" if generation else sha256

    def put(self, content: bytes | memoryview) -> str:
        sha256 = hashlib.sha256(content).hexdigest()
        with removing(self.blobs.scratch()) as scratch:
            scratch.write_bytes(content)
            self.keep(scratch, sha256)
        return sha256

    def put_written(self, write: Callable[[Path], object]) -> str:
        """Keep what a function writes to the path that it is given."""
        with removing(self.blobs.scratch()) as scratch:
            write(scratch)
            self.keep(scratch, sha256 := sha256_of(scratch))
        return sha256

    @contextmanager
    def staged(self, source: Path | pl.DataFrame) -> Iterator[tuple[Path, str]]:
        """A private copy of a delivery, and its hash. It is removed unless passed to `keep`, or by a later sweep."""
        with removing(self.blobs.scratch()) as scratch:
            if isinstance(source, pl.DataFrame):
                source.rechunk().write_parquet(scratch)
                yield scratch, sha256_of(scratch)
                return
            before = source.stat()
            if before.st_size < thresholds.LARGE_FILE_BYTES:
                shutil.copyfile(source, scratch)
                sha256 = sha256_of(scratch)
            else:
                # Hashed beside the copying. The copy itself is checked against this hash before it is interpreted.
                scratch.touch()
                with ThreadPoolExecutor(2) as pool:
                    hashed, copying = pool.submit(sha256_of, source), pool.submit(shutil.copyfile, source, scratch)
                    while wait([copying], timeout=0.02).not_done:
                        sync(scratch)  # so that the disk keeps up, and little is left for the last sync
                    copying.result()
                sha256 = hashed.result()
            if mark(before) != mark(source.stat()):
                raise Unfinished(f"{source.name} changed while it was being read. Deliver it once it is complete.")
            yield scratch, sha256

    def keep(self, scratch: Path, sha256: str) -> None:
        self.blobs.keep(scratch, self.name(sha256))

    def fetch(self, sha256: str) -> Path:
        """Unchecked, and perhaps missing."""
        return self.blobs.fetch(self.name(sha256))

    def read(self, sha256: str) -> bytes:
        with self._present(sha256):
            content = self.fetch(sha256).read_bytes()
        self._require(sha256, hashlib.sha256(content).hexdigest())
        return content

    def path(self, sha256: str) -> Path:
        """A local path whose bytes have just been checked. A copy of a remote file lasts as long as this object."""
        with self._present(sha256):
            return self._checked(sha256, self.fetch(sha256))

    @contextmanager
    def checking(self, sha256: str) -> Iterator[Path]:
        """A local path. A large file is checked beside the caller's work, and that work fails if the check does."""
        with self._present(sha256):
            path = self.fetch(sha256)
            large = path.stat().st_size >= thresholds.LARGE_FILE_BYTES
        if not large:
            yield self._checked(sha256, path)
            return
        with ThreadPoolExecutor(1) as pool:
            checked = pool.submit(self._checked, sha256, path)
            try:
                yield path
            finally:
                checked.result()

    def _checked(self, sha256: str, path: Path) -> Path:
        with self._present(sha256):
            self._require(sha256, sha256_of(path))
        return path

    @contextmanager
    def _present(self, sha256: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if self.was_deleted(sha256):
                raise Overtaken("what this call was reading has been purged or swept meanwhile; run it again") from None
            raise self._damaged(sha256, "is missing") from None

    def _require(self, sha256: str, found: str) -> None:
        if found != sha256:
            raise self._damaged(sha256, "does not match its SHA-256")

    def _damaged(self, sha256: str, how: str) -> Damaged:
        name = self.name(sha256)
        message = f"stored file {name} {how}, so nothing was read from it. `lab check` lists all damage."
        return Damaged(message, file=name, problem=how)
