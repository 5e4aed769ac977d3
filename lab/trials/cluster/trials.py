"""The fault campaign against the services, with its trials spread over Dask."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from distributed import Client

from lab.trials.faults import campaign as campaigns
from lab.trials.faults.history import History
from lab.trials.faults.plans import SCENES, WRITTEN
from lab.trials.faults.schedule import FAULTS, Schedule, Supply, parse

SUBJECT = "lab.notebooks.on_services:OnServices"
# The others act on a local disk, or have nothing to do with where the store is.
FAMILIES = {"kill", "reader", "pause", "race", "notification"}
POINTS = 14  # an operation that has fewer is killed at its last


class Locations(Protocol):
    def location(self, kind: str, name: str, /) -> str:
        """The URL of a new store with this name, whose files are in this kind of object store."""


def remote(texts: Iterable[str]) -> list[Schedule]:
    parsed = (parse(text, origin="services", supply=Supply(size=30)) for text in texts if "@rename" not in text)
    return [s for s in parsed if all(FAULTS[action.fault] in FAMILIES for action in s.actions if action.fault)]


def schedules(every: int = 1, first: int = 0) -> list[Schedule]:
    """The written schedules that need no local files, then one in `every` of the kills at an operation's steps."""
    kills = (
        "; ".join(filter(None, (before, f"{action} kill@{at}", "read; audit", after)))
        for before, action, after in SCENES.values()
        for at in range(1, POINTS)
    )
    return [*remote(WRITTEN), *remote(kills)[first::every]]


def campaign(services: Locations, client: Client, kind: str, every: int = 1, first: int = 0) -> Iterator[History]:
    options = {"location": services.location(kind, "{trial}")}
    return campaigns.run(SUBJECT, schedules(every, first), options=options, map=client.get_executor(pure=False).map)
