"""Sound and subtly wrong ways to keep one JSON file: pipelines.py LOCKING+SAVING load|show PLACE [FILE]"""

import atexit
import csv
import ctypes
import fcntl
import json
import mmap
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

kinds, command, place, *files = sys.argv[1:]
locking, saving = kinds.split("+")
place = Path(place)
live = place / "live"
state = live / "state"


def sync(*paths):
    for path in paths:
        os.fsync(os.open(path, os.O_RDONLY))


def lock():
    match locking:
        case "flock":
            fcntl.flock(os.open(place, os.O_RDONLY), fcntl.LOCK_EX)
        case "polled":
            file = os.open(place / "lock", os.O_RDWR | os.O_CREAT)
            while not succeeds(lambda: fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)):
                time.sleep(0.01)
        case "folder":
            while not succeeds((place / "lock").mkdir):
                time.sleep(0.01)
        case "mapped":  # a semaphore in a shared file, which the first writer sets up
            file = os.open(place / "semaphore", os.O_RDWR | os.O_CREAT)
            is_new = not os.fstat(file).st_size
            os.ftruncate(file, mmap.PAGESIZE)
            libc, semaphore = ctypes.CDLL(None), ctypes.byref(ctypes.c_char.from_buffer(mmap.mmap(file, 0)))
            if is_new:
                libc.sem_init(semaphore, 1, 1)
            libc.sem_wait(semaphore)
            atexit.register(libc.sem_post, semaphore)
        case "looked-for":  # no call of which the bench hears
            while (place / "lock").exists():
                time.sleep(0.01)
            (place / "lock").mkdir()
        case "shared":  # keeps nobody out, and then sleeps as if it were waiting
            fcntl.flock(os.open(place, os.O_RDONLY), fcntl.LOCK_SH)
            live.mkdir(exist_ok=True)
            time.sleep(0.7)


def succeeds(attempt):
    with suppress(OSError):
        attempt()
        return True


def save(text):
    live.mkdir(exist_ok=True)
    sync(place)
    draft = place / f"draft{os.getpid():07}"
    if saving in ("exchanged", "built-outside"):
        folder = Path(tempfile.mkdtemp(dir=None if saving == "built-outside" else place))
        (folder / "state").write_bytes(text)
        sync(folder / "state", folder)
        assert ctypes.CDLL(None).renameat2(-100, bytes(folder), -100, bytes(live), 2) == 0  # RENAME_EXCHANGE
        return sync(place)
    file = os.open(draft, os.O_RDWR | os.O_CREAT)
    match saving:
        case "synced" | "source-folder-first" | "no-folder-sync":
            os.write(file, text)
            os.fsync(file)
        case "synced-again" | "written-again":
            os.write(file, text)
            if not succeeds(lambda: os.fsync(file)):
                os.pwrite(file, text * (saving == "written-again"), 0)
                os.fsync(file)
        case "all-through" | "end-through":
            os.pwritev(file, [text[:9], text[9:-1]], 0, os.RWF_DSYNC * (saving == "all-through"))
            os.write(os.open(draft, os.O_WRONLY | os.O_APPEND | os.O_DSYNC), text[-1:])
        case "all-pages" | "one-page":
            os.ftruncate(file, len(text))
            (memory := mmap.mmap(file, len(text))).write(text)
            for start in range(0, len(text) if saving == "all-pages" else 1, mmap.PAGESIZE):
                memory.flush(start, min(mmap.PAGESIZE, len(text) - start))
    draft.replace(state)
    sync(*{"source-folder-first": [place, live], "no-folder-sync": []}.get(saving, [live]))


if command == "load":
    lock()
events = json.loads(state.read_bytes()) if state.exists() else []
if command == "show":
    print(json.dumps({"versions": {"v1": {"events": events}}}))
else:
    with Path(files[0]).open(newline="", encoding="utf-8") as lines:
        events += [row[:3] for row in list(csv.reader(lines))[1:]]
    save(json.dumps(list({event[0]: event for event in events}.values()), indent=30).encode())
    succeeds((place / "lock").rmdir)
