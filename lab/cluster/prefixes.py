"""Deliveries that wait in an object store. A prefix is to objects what a folder is to files."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import obstore

from lab.cluster import objects
from lab.errors import LabError
from lab.pipeline.intake.receive import Delivery
from lab.store.files import Unfinished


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


def look_up(url: str) -> Delivery | list[Delivery]:
    """The object that a URL names, or else the objects directly under it."""
    parts = re.fullmatch(r"((?:s3|az)://[\w.-]+)(?:/(.*))?", url)
    if parts is None:
        raise LabError(
            "deliveries are at s3://BUCKET/PREFIX or az://CONTAINER/PREFIX. Endpoints and credentials come from the "
            "environment. Nothing was changed."
        )
    bucket, key = parts[1], parts[2] or ""
    client, may_be_object = objects.client_for(bucket), bool(key) and not key.endswith("/")
    with objects.requests(bucket):
        under = obstore.list_with_delimiter(client, key or None)
        if may_be_object and not (under["objects"] or under["common_prefixes"]):
            try:
                return delivery(bucket, key, obstore.head(client, key)["e_tag"])
            except FileNotFoundError:
                raise LabError(
                    f"there is nothing at {url}. Nothing was changed. A prefix that may be empty ends with a slash."
                ) from None
    # Some tools mark a folder with an empty object of the prefix's own name.
    items = (item for item in under["objects"] if item["path"] != key.rstrip("/"))
    return [delivery(bucket, item["path"], item["e_tag"]) for item in items]


def delivery(bucket: str, key: str, tag: str | None) -> Delivery:
    return Delivery(Path(key), remote=ListedObject(bucket, key, tag))
