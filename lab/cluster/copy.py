"""One store into another, commit for commit. Numbers, times and digests stay, and with them every explanation."""

import shutil
from contextlib import suppress

import sqlalchemy as sa

from lab.errors import Refused
from lab.store.database import commits, store
from lab.store.disk import removing
from lab.store.storage import Storage

DIVERGED = "the destination has commits that this store does not. Its ledger was not changed. Copy to a new store."


def copy(source: Storage, target: Storage) -> tuple[int, int]:
    """Bring the target up to the source's head, and return how many commits and files that took.

    The commits arrive together, after their files. So a copy can be interrupted, and repeated to catch up.
    """

    def run(head: int) -> tuple[int, int]:
        known = target.ledger.refresh().head
        if known > head or target.state.commits != source.state.commits[:known]:
            raise Refused(DIVERGED)
        present = {target.files.name(file) for file in target.state.named()}
        wanted = [file for file in sorted(source.state.named()) if source.files.name(file) not in present]
        for file in wanted:
            with source.files.checking(file) as path, removing(target.files.blobs.scratch()) as scratch:
                shutil.copyfile(path, scratch)
                target.files.blobs.keep(scratch, source.files.name(file))
        missing = commits.select().where(commits.c.number.between(known + 1, head)).order_by(commits.c.number)
        rows = source.ledger.database.run(lambda connection: connection.execute(missing).mappings().all())

        def append(connection: sa.Connection) -> None:
            connection.execute(commits.insert(), [dict(row) for row in rows])
            connection.execute(store.update(), {"head": head})

        with suppress(sa.exc.IntegrityError):  # a rival's commits, or these very ones after a lost answer
            if rows:
                target.ledger.database.run(append)
        if target.ledger.refresh().commits[:head] != source.state.commits[:head]:
            raise Refused(DIVERGED)
        return len(rows), len(wanted)

    copied = source.persist(run)
    target.delete_condemned()  # what the source has purged since an earlier copy
    return copied
