"""Local copies of remote blobs. They are private, and never reused: each goes when its path is last referred to."""

import atexit
import fcntl
import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path, PosixPath

PREFIX = "lab-copies-"


class Copy(PosixPath):
    """Unlike a plain path, this can be watched for the moment when nothing refers to it."""


def temporary() -> Path:
    path = Copy(_folder(os.getpid()), secrets.token_hex(16))
    weakref.finalize(path, Path(str(path)).unlink, missing_ok=True)
    return path


@cache
def _folder(_process: int) -> Path:
    """This process's folder. It holds a lock on it for life, so that an unlocked one is known to be abandoned."""
    remove_abandoned()
    unlocked = Path(tempfile.mkdtemp())
    fcntl.flock(os.open(unlocked, os.O_RDONLY), fcntl.LOCK_EX)
    folder = unlocked.rename(unlocked.with_name(PREFIX + secrets.token_hex(8)))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def remove_abandoned() -> None:
    """Remove what killed processes left on this machine."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.getuid():
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
