"""Deliveries that wait in an object store. A prefix is to objects what a folder is to files."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import obstore
from obstore.exceptions import InvalidPathError

from lab.cluster import objects
from lab.errors import LabError, StoreError
from lab.pipeline.intake.receive import Delivery
from lab.store.files import Unfinished
from lab.wording import notices

ARCHIVED = ("InvalidObjectState", "BlobArchived")  # as S3 and Azure say it


@dataclass(frozen=True)
class ListedObject:
    """An object as it was listed. It names no credential, so any worker can be sent it."""

    bucket: str
    key: str
    tag: str | None

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    def fetch(self) -> Path:
        client = partial(objects.client_for, self.bucket)
        try:
            with objects.requests(self.bucket):
                return objects.download(client(), client(bulk=True), self.key, self.tag)
        except (objects.Replaced, FileNotFoundError):
            raise Unfinished(f"{self} changed after it was listed. Deliver it once it is complete.") from None
        except StoreError as error:
            if error.facts.get("code") in ARCHIVED:
                raise Unfinished(f"{self} is archived, and was not taken. Restore it, or move it away.") from None
            raise


def look_up(url: str) -> Delivery | list[Delivery]:
    """The object that a URL names, or else the objects directly under it."""
    parts = re.fullmatch(r"((?:s3|az)://[\w.-]+)(?:/(.*))?", url)
    if parts is None:
        raise LabError(
            "deliveries are at s3://BUCKET/PREFIX or az://CONTAINER/PREFIX. Endpoints and credentials come from the "
            "environment. Nothing was changed."
        )
    bucket, key = parts[1], parts[2] or ""
    client, folder, named = objects.client_for(bucket), key.removesuffix("/"), None
    if folder and {"", ".", ".."}.intersection(folder.split("/")):
        raise LabError(f"{url} has //, /./ or /../ in its key, so it cannot be read. Copy it to a plain name.")
    with objects.requests(bucket):
        with suppress(FileNotFoundError):
            named = obstore.head(client, key) if key and key == folder else None
        # Some tools mark a folder with an empty object of the prefix's own name.
        if named and named["size"]:
            return delivery(bucket, key, named["e_tag"])
        try:
            under = obstore.list_with_delimiter(client, folder or None)
            items, is_prefix = under["objects"], bool(under["objects"] or under["common_prefixes"])
        except InvalidPathError as error:
            # One such key fails the whole listing. S3 can list from after it, where the usual names sort.
            later = obstore.list(client, folder or None, offset=f"{folder}/0".lstrip("/")).collect()
            items, is_prefix = [item for item in later if item["path"].rpartition("/")[0] == folder], True
            cause = str(error).partition("\n")[0]
            notices.warning("%s. It is passed over, and so are the names in %s that sort before 0.", cause, url)
    if is_prefix or key != folder or not key:
        return [delivery(bucket, item["path"], item["e_tag"]) for item in items if item["path"] != folder]
    if named is None:
        raise LabError(f"there is nothing at {url}. Nothing was changed. A prefix that may be empty ends with a slash.")
    return delivery(bucket, key, named["e_tag"])


def delivery(bucket: str, key: str, tag: str | None) -> Delivery:
    return Delivery(Path(key), remote=ListedObject(bucket, key, tag))
