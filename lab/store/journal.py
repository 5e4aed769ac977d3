"""A second copy of each commit, kept with the files.

The ledger and the files can be restored from backups of different ages. The journal shows when the ledger is the older
one, and holds what it lacks. It has no gaps, because a writer adds the commits before its own if they are missing.
"""

from lab.store.disk import Blobs, put


class Journal:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs

    def holds(self, number: int) -> bool:
        return self.blobs.exists(str(number))

    def add(self, number: int, digest: str, body: str) -> None:
        put(self.blobs, str(number), f"{digest}\n{body}".encode())

    def read(self, number: int) -> tuple[str, str]:
        """A commit's digest and body, unchecked."""
        digest, _, body = self.blobs.fetch(str(number)).read_bytes().decode(errors="replace").partition("\n")
        return digest, body
