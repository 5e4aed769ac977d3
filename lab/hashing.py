"""Telling whether a file is the one that it was: by its SHA-256, or sooner by its status."""

import hashlib
import os
from pathlib import Path

from lab import thresholds


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        # Large pieces, since after each one a thread must wait its turn at the interpreter.
        while piece := file.read(thresholds.LARGE_FILE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def mark(status: os.stat_result) -> tuple[int, ...]:
    """Names a file in one state: any write gives it another mark."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
