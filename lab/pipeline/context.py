"""An open store as the pipeline sees it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from lab.feeds.contract import Contract
from lab.pipeline.settling.keys import KeyIndex
from lab.store import segments
from lab.store.provisional import ProvisionalStorage
from lab.store.state import State
from lab.store.storage import Storage


class Context:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.ledger = storage.ledger
        self.files = storage.files
        self.keys = KeyIndex(storage.files)
        # A stored contract; and the empty table that an output version was declared with. Each is read once.
        self.contract = cache(lambda sha256: Contract.decode(storage.files.read(sha256)))
        self.shape = cache(partial(segments.read, storage.files))

    @property
    def state(self) -> State:
        """The state as last read."""
        return self.ledger.state

    @contextmanager
    def provisionally(self) -> Iterator[tuple["Context", ProvisionalStorage]]:
        """A provisional store in the latest state. What has not been kept is dropped when the block ends."""
        storage = ProvisionalStorage(self.storage)
        try:
            yield Context(storage), storage
        finally:
            storage.drop_files()

    def retain(self, contract: Contract) -> str:
        encoded = contract.encode()
        sha256 = hashlib.sha256(encoded).hexdigest()
        if sha256 not in self.state.contracts:
            self.files.put(encoded)
        return sha256
