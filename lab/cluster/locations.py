"""A store, or a delivery, is at a path or a URL. The cluster's libraries are imported only for a URL."""

import re
from pathlib import Path

from lab.errors import StoreError, needing_cluster
from lab.pipeline.intake import inbox
from lab.store.ledger import Clock, now
from lab.store.storage import Storage


def open_storage(location: str | Path, *, create: bool, clock: Clock = now) -> Storage:
    url = re.match(r"([a-z][a-z0-9+]*):/", str(location))
    if url is None:
        return Storage.in_folder(location, create=create, clock=clock)
    if url[1] not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise StoreError(f"a store is a folder or a postgresql:// URL, not a {url[1]}:// one")
    with needing_cluster():
        from lab.cluster import postgres
    return postgres.connect(str(location), create=create, clock=clock)


def look_up(place: str | Path | inbox.Found) -> inbox.Found:
    """A delivered file, or all that is in a folder or under a prefix. No store is needed."""
    if not isinstance(place, str | Path):
        return place
    if not re.match(r"[a-z][a-z0-9+]*://", str(place)):
        return inbox.look_up(Path(place))
    with needing_cluster():
        from lab.cluster import prefixes
    return prefixes.look_up(str(place))
