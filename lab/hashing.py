"""SHA-256 of files. A command may start on a delivery's while it is still importing its libraries."""

import hashlib
import os
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread

from lab import thresholds

Mark = tuple[int, ...]
_begun: dict[Mark, Future[str]] = {}


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        # Large pieces, since after each one a thread must wait its turn at the interpreter.
        while piece := file.read(thresholds.LARGE_FILE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def mark(status: os.stat_result) -> Mark:
    """Names a file in one state: any write gives it another mark."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def start_early(path: Path) -> None:
    """Start hashing a large file, for `in_background` to take over. Whatever is wrong with the path is found later."""
    with suppress(OSError):
        if path.is_file() and (status := path.stat()).st_size >= thresholds.LARGE_FILE_BYTES:
            _begun[mark(status)] = in_background(path, status)


def in_background(path: Path, status: os.stat_result) -> Future[str]:
    """The hash of a file in this state, from a thread that does not hold up a process that ends early."""

    def run() -> None:
        try:
            future.set_result(sha256_of(path))
        except OSError as error:
            future.set_exception(error)

    if begun := _begun.pop(mark(status), None):
        return begun
    future: Future[str] = Future()
    Thread(target=run, daemon=True).start()
    return future
