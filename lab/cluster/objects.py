"""Named blobs in S3 or Azure Blob Storage. Endpoints and credentials come from the environment, through obstore.

Under the prefix, `owner` names the one ledger that these files belong to, `files/` holds them, and
`journal/` the second copy of its commits.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, PreconditionError
from obstore.store import ObjectStore, from_url

from lab.cluster import downloads
from lab.errors import StoreError
from lab.hashing import sha256_of
from lab.store.disk import Blob, Blobs
from lab.store.retrying import Unreachable, retried, retry_limit_s

PIECE_BYTES = 8 << 20  # the most that one request carries
PIECES_AT_ONCE = 4
BULK_BYTES = 1 << 20  # a request that carries more may need longer than obstore's 30 seconds
BULK_S = 300  # enough for four pieces over a link of 1 Mbit/s
MAX_PIECES = 10_000  # S3's limit on the parts of an upload; Azure's is higher
CLIENT_OPTIONS = ["allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only"]
CLIENT_OPTIONS += ["proxy_url", "proxy_ca_certificate", "proxy_excludes", "user_agent"]
OWNER, FILES, JOURNAL = "owner", "files/", "journal/"


class Replaced(Unreachable):
    """An object is no longer the one that was being read."""


def variable(url: str, option: str) -> str:
    return f"{'AWS' if url.startswith('s3') else 'AZURE'}_{option.upper()}"


def client_for(url: str, *, bulk: bool = False) -> ObjectStore:
    """A request's time limit covers its whole transfer, so `bulk` ones have a longer one."""
    options: Any = None
    if bulk:  # giving any option discards those in the environment, so they are given again
        options = {name: value for name in CLIENT_OPTIONS if (value := os.environ.get(variable(url, name)))}
        options["timeout"] = timedelta(seconds=max(BULK_S, retry_limit_s()))
    return from_url(
        url,
        retry_config={
            "max_retries": 1000,
            # Requests are not signed again when they are retried, and a signature lasts five minutes.
            "retry_timeout": timedelta(seconds=min(retry_limit_s(), 240)),
            "backoff": {"max_backoff": timedelta(seconds=2)},
        },
        client_options=options,
    )


@contextmanager
def requests(url: str) -> Iterator[None]:
    try:
        yield
    except InvalidPathError as error:
        cause = str(error).partition("\n")[0]
        raise StoreError(f"{url} cannot be listed. {cause}. Rename that key, or name each object to take.") from None
    except BaseError as error:
        # A request's query may be a signature, and the body of a refusal may quote a key.
        said = str(error).partition("\n\nDebug source")[0]
        cause = " ".join(re.sub(r"\?\S*", "", said.partition("<")[0]).split()).rstrip(":.")
        if "http://" in cause and cause.endswith("builder error"):
            advice = f"set {variable(url, 'allow_http')}=true to send without encryption, or use https://"
            raise StoreError(f"the endpoint of {url} is an http:// one; {advice}. Nothing was changed.") from None
        code = "".join(re.findall(r"<Code>(\w+)</Code>", said))
        message = f"the object store at {url} failed: {cause}{code and f' ({code})'}. Repeating the call is safe."
        raise StoreError(message, code=code) from None


def download(client: ObjectStore, bulk: ObjectStore, key: str, tag: str | None = None) -> Path:
    """A private copy of one state of an object: the one with this ETag, or else the present one."""
    path = downloads.temporary()
    try:
        with path.open("wb") as file:
            response = obstore.get(client, key, options={"if_match": tag} if tag else {})
            size_bytes, tag = response.meta["size"], response.meta["e_tag"]
            if size_bytes <= BULK_BYTES:
                file.write(response.bytes())
                return path
            del response
            for start in range(0, size_bytes, PIECE_BYTES):
                span = start, min(start + PIECE_BYTES, size_bytes)
                file.write(obstore.get(bulk, key, options={"range": span, "if_match": tag}).bytes())
    except PreconditionError:
        raise Replaced(f"{key} keeps changing in the object store while it is read") from None
    return path


class Objects(Blobs):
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
        return client_for(self.url)

    @cached_property
    def _bulk(self) -> ObjectStore:
        return client_for(self.url, bulk=True)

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
        with requests(self.url):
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
        key, size_bytes = self._folder + name, scratch.stat().st_size
        with requests(self.url):
            checked = self._remote
        client = checked if size_bytes <= BULK_BYTES else self._bulk
        if size_bytes <= PIECE_BYTES:
            with requests(self.url), suppress(AlreadyExistsError):
                obstore.put(client, key, scratch, mode="create")
                return
        # S3 gives the same refusal while a rival's upload, which may yet fail, is under way. And as in a folder,
        # delivering the right bytes again repairs a damaged blob.
        if self._holds(name, scratch):
            return
        try:
            with requests(self.url):
                piece_bytes = max(PIECE_BYTES, size_bytes // MAX_PIECES + 1)
                obstore.put(client, key, scratch, chunk_size=piece_bytes, max_concurrency=PIECES_AT_ONCE)
        except StoreError:
            # When one upload of a blob ends, Azure discards the blocks of any other.
            if not self._holds(name, scratch):
                raise

    def fetch(self, name: str) -> Path:
        """Always from the object store, so that a replaced or purged blob is never hidden by a copy."""
        with requests(self.url):
            return retried(lambda: download(self._remote, self._bulk, self._folder + name))

    def exists(self, name: str) -> bool:
        with requests(self.url), suppress(FileNotFoundError):
            return bool(obstore.head(self._remote, self._folder + name))
        return False

    def names(self) -> list[str]:
        return [blob.name for blob in self.listing()]

    def listing(self) -> Iterator[Blob]:
        with requests(self.url):
            for page in obstore.list(self._remote, self._folder, chunk_size=1000):
                for item in page:
                    if "/" not in (name := item["path"].removeprefix(self._folder)):
                        yield Blob(name, item["size"], item["last_modified"])

    def delete(self, names: list[str]) -> None:
        downloads.remove_abandoned()
        with requests(self.url):
            for name in names:
                # One at a time, because Azure fails a whole batch for a blob that is already gone.
                with suppress(FileNotFoundError):
                    obstore.delete(self._remote, self._folder + name)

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
