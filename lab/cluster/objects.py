"""Named blobs in S3 or Azure Blob Storage. Endpoints and credentials come from the environment, through obstore.

Under the prefix, `owner` names the one ledger that these files belong to, `files/` holds them, and
`journal/` the second copy of its commits.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import ObjectStore, from_url

from lab.cluster import downloads
from lab.errors import StoreError
from lab.store.disk import Blob
from lab.store.hashing import sha256_of
from lab.store.patience import Unreachable, patience_s, patiently

PIECE_BYTES = 8 << 20  # the most that one request carries, since each must end within obstore's 30 seconds
MAX_PIECES = 10_000  # S3's limit on the parts of an upload; Azure's is higher
OWNER, FILES, JOURNAL = "owner", "files/", "journal/"


class Objects:
    def __init__(self, url: str, identity: str, folder: str = FILES) -> None:
        self.url, self._identity, self._folder = url, identity, folder

    @staticmethod
    def require_plain(url: str) -> None:
        """The URL goes into the ledger, so it may have no room for a credential."""
        if not re.fullmatch(r"(s3|az)://[\w.-]+(/[\w-][\w.-]*)*", url, re.ASCII):
            raise StoreError(
                "files must be s3://BUCKET/PREFIX or az://CONTAINER/PREFIX, in letters, digits, dots, dashes and "
                "underscores. Endpoints and credentials come from the environment."
            )

    @cached_property
    def _client(self) -> ObjectStore:
        # Any `client_options` would discard all of those in the environment, such as a proxy or a timeout.
        return from_url(
            self.url,
            retry_config={
                "max_retries": 1000,
                # Requests are not signed again when they are retried, and a signature lasts five minutes.
                "retry_timeout": timedelta(seconds=min(patience_s(), 240)),
                "backoff": {"max_backoff": timedelta(seconds=2)},
            },
        )

    @cached_property
    def _remote(self) -> ObjectStore:
        """The client, once it is known to see this store's files. On another endpoint, the URL is another place."""
        if self._owner() != self._identity:
            raise StoreError(
                f"{self.url}, as this environment reaches it, does not hold this store's files. "
                "Nothing was changed. Check the object store's endpoint and account."
            )
        return self._client

    def claim(self) -> None:
        """Take the prefix for one ledger. Were two to share it, each would sweep the other's files away."""
        with self._requests():
            try:
                with suppress(AlreadyExistsError):
                    obstore.put(self._client, OWNER, self._identity.encode(), mode="create")
            except FileNotFoundError:
                raise StoreError(f"the bucket or container of {self.url} does not exist; create it first") from None
            if self._owner() != self._identity:
                raise StoreError(f"{self.url} holds the files of another store. Give this one a prefix of its own.")

    def scratch(self) -> Path:
        return downloads.temporary()

    def keep(self, scratch: Path, name: str) -> None:
        size_bytes = scratch.stat().st_size
        if size_bytes <= PIECE_BYTES:
            with self._requests(), suppress(AlreadyExistsError):
                obstore.put(self._remote, self._folder + name, scratch, mode="create")
                return
        # S3 gives the same refusal while a rival's upload, which may yet fail, is under way. And as in a folder,
        # delivering the right bytes again repairs a damaged blob.
        if self._holds(name, scratch):
            return
        try:
            with self._requests():
                piece_bytes = max(PIECE_BYTES, size_bytes // MAX_PIECES + 1)
                obstore.put(self._remote, self._folder + name, scratch, chunk_size=piece_bytes, max_concurrency=4)
        except StoreError:
            # When one upload of a blob ends, Azure discards the blocks of any other.
            if not self._holds(name, scratch):
                raise

    def fetch(self, name: str) -> Path:
        """Always from the object store, so that a replaced or purged blob is never hidden by a copy."""
        with self._requests():
            return patiently(lambda: self._download(self._folder + name))

    def exists(self, name: str) -> bool:
        with self._requests(), suppress(FileNotFoundError):
            return bool(obstore.head(self._remote, self._folder + name))
        return False

    def listing(self) -> Iterator[Blob]:
        with self._requests():
            for page in obstore.list(self._remote, self._folder, chunk_size=1000):
                for item in page:
                    if "/" not in (name := item["path"].removeprefix(self._folder)):
                        yield Blob(name, item["size"], item["last_modified"])

    def delete(self, names: list[str]) -> None:
        downloads.remove_abandoned()
        with self._requests():
            for name in names:
                # One at a time, because Azure fails a whole batch for a blob that is already gone.
                with suppress(FileNotFoundError):
                    obstore.delete(self._remote, self._folder + name)

    def _download(self, key: str) -> Path:
        path, response = downloads.temporary(), obstore.get(self._remote, key)
        size_bytes, tag = response.meta["size"], response.meta["e_tag"]
        with path.open("wb") as file:
            if size_bytes <= PIECE_BYTES:
                file.write(response.bytes())
                return path
            del response
            for start in range(0, size_bytes, PIECE_BYTES):
                span = start, min(start + PIECE_BYTES, size_bytes)
                try:
                    file.write(obstore.get(self._remote, key, options={"range": span, "if_match": tag}).bytes())
                except PreconditionError:
                    raise Unreachable(f"{self.url}/{key} keeps changing while it is read") from None
        return path

    def _holds(self, name: str, scratch: Path) -> bool:
        try:
            return sha256_of(self.fetch(name)) == sha256_of(scratch)
        except FileNotFoundError:
            return False

    def _owner(self) -> str | None:
        try:
            return bytes(obstore.get(self._client, OWNER).bytes()).decode(errors="replace")
        except FileNotFoundError:
            return None

    @contextmanager
    def _requests(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            # A request's query may be a signature, and the body of a refusal may quote a key.
            said = str(error).partition("\n\nDebug source")[0]
            cause = " ".join(re.sub(r"\?\S*", "", said.partition("<")[0]).split()).rstrip(":.")
            code = "".join(f" ({code})" for code in re.findall(r"<Code>(\w+)</Code>", said))
            raise StoreError(
                f"the object store at {self.url} failed: {cause}{code}. Repeating the call is safe."
            ) from None
