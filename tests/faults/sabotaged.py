"""The real pipeline with one safeguard removed, which exists only in a trial's child."""

from lab.store import database, disk, files, ledger
from lab.trials.subjects.ours import Ours


class NoFolderSync(Ours):
    def __init__(self, place):
        super().__init__(place)
        sync = disk.sync
        disk.sync = lambda path: path.name in ("files", "journal") or sync(path)


class NoLedgerSync(Ours):
    def __init__(self, place):
        super().__init__(place)
        connect = database.SQLiteDatabase.connect
        database.SQLiteDatabase.connect = lambda self: connect(self).execute("PRAGMA synchronous = OFF").connection


class NoHashCheck(Ours):
    def __init__(self, place):
        super().__init__(place)
        files.Files._require = lambda *_: None


class NoSweepGuard(Ours):
    def __init__(self, place):
        super().__init__(place)
        ledger.Ledger._guard = lambda *_: None
