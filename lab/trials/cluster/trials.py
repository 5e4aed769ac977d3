"""The fault campaign against the services, with its trials spread over Dask."""

from collections.abc import Iterable, Iterator

from distributed import Client

from lab.trials.cluster.services import Kind, Services
from lab.trials.faults import campaign as campaigns
from lab.trials.faults.history import History
from lab.trials.faults.plans import SCENES, WRITTEN
from lab.trials.faults.schedule import FAULTS, Schedule, Supply, parse

SUBJECT = "lab.notebooks.on_services:OnServices"
# The others act on a local disk, or have nothing to do with where the store is.
FAMILIES = {"kill", "reader", "pause", "race", "notification"}
POINTS = 14  # an operation that has fewer is killed at its last


def remote(texts: Iterable[str]) -> list[Schedule]:
    parsed = (parse(text, origin="services", supply=Supply(size=30)) for text in texts if "@rename" not in text)
    return [s for s in parsed if all(FAULTS[action.fault] in FAMILIES for action in s.actions if action.fault)]


def schedules(every: int = 1, first: int = 0) -> list[Schedule]:
    """The written schedules that need no local files, then each so-manyth kill at a step of an operation."""
    kills = (
        "; ".join(filter(None, (before, f"{action} kill@{at}", "read; audit", after)))
        for before, action, after in SCENES.values()
        for at in range(1, POINTS)
    )
    return [*remote(WRITTEN), *remote(kills)[first::every]]


def campaign(services: Services, client: Client, kind: Kind, every: int = 1, first: int = 0) -> Iterator[History]:
    options = {"location": services.location(kind, "{trial}")}
    return campaigns.run(SUBJECT, schedules(every, first), options=options, map=client.get_executor(pure=False).map)
