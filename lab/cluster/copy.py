"""One store into another, commit for commit. Numbers, times and digests stay, and with them every explanation."""

import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lab.cluster.locations import open_storage
from lab.errors import Damaged, Overtaken, Refused, StoreError
from lab.pipeline.display import Shown
from lab.store.disk import Folder, removing
from lab.store.storage import LEDGER, Storage

DIVERGED = "the destination has commits that this store does not. Its ledger was not changed. Copy to a new store."


@dataclass(repr=False)
class Copied(Shown):
    destination: str
    commit: int
    commits_copied: int
    files_copied: int


def copy(source: Storage, destination: str | Path) -> Copied:
    """Bring the destination up to the source's head, and mend any file or journal entry that it has lost.

    The commits arrive together, after their files. So a copy can be interrupted, and repeated to catch up.
    """
    target = open_storage(destination, create=True)

    def run() -> Copied:
        head, known = source.state.head, target.ledger.refresh().head
        if known > head or target.state.commits != source.state.commits[:known]:
            raise Refused(DIVERGED)
        # The journal is ahead of a restored ledger. A digest covers all before it, so one entry shows that they agree.
        shared = min(target.ledger.journal.last(), head)
        if shared > known and target.ledger.journal.read(shared) != source.ledger.rows(shared - 1)[0]:
            raise Refused(DIVERGED)
        if isinstance(target.files.blobs, Folder):
            restrict(Path(target.location), source)
        wanted = [file for file in sorted(source.state.named()) if not holds(target, source, file)]
        for file in wanted:
            with source.files.checking(file) as path, removing(target.files.blobs.scratch()) as scratch:
                shutil.copyfile(path, scratch)
                target.files.blobs.keep(scratch, source.files.name(file))
        if rows := source.ledger.rows(known):
            target.ledger.append(rows)
        if target.ledger.refresh().commits[:head] != source.state.commits[:head]:
            raise Refused(DIVERGED)
        return Copied(target.location, target.state.head, len(rows), len(wanted))

    copied = source.persist(run)
    target.ledger.fill_journal()
    target.ledger.mend_journal()
    with suppress(OSError, StoreError):  # a source that can only be read is copied all the same
        source.ledger.mend_journal()
    target.delete_condemned()  # what the source has purged since an earlier copy
    return copied


def holds(target: Storage, source: Storage, file: str) -> bool:
    if target.files.name(file) != source.files.name(file):
        return False
    try:
        target.files.path(file)
    except (Damaged, Overtaken):
        return False
    return True


def restrict(folder: Path, source: Storage) -> None:
    """Shut everyone out of the copy who cannot read the source. A remote source needs credentials, so that is all."""
    allowed = stat.S_IRWXU
    if isinstance(blobs := source.files.blobs, Folder):
        files, group = blobs.path.resolve(), folder.stat().st_gid
        needs = dict.fromkeys((files, *files.parents), stat.S_IXOTH) | {files.parent / LEDGER: stat.S_IROTH}
        found = [(path.stat(), bit) for path, bit in needs.items()]
        mode = files.parent.stat().st_mode
        if all(status.st_mode & bit for status, bit in found):
            allowed |= mode & stat.S_IRWXO
        if all(status.st_mode & (bit << 3 if status.st_gid == group else bit) for status, bit in found):
            allowed |= mode & stat.S_IRWXG
    mode = stat.S_IMODE(folder.stat().st_mode)
    if wider := mode & 0o777 & ~allowed:
        folder.chmod(mode & ~wider)
