"""Connecting to a Dask scheduler, for a store's work or a campaign's."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from lab.errors import StoreError, needing_cluster
from lab.wording import notices

with needing_cluster():
    from distributed import Client
    from distributed.client import ClosedClientError

Scheduler: TypeAlias = Client | str


@contextmanager
def reaching(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CancelledError, ClosedClientError) as error:
        raise StoreError(
            f"the Dask scheduler at {address} cannot be reached, or has dropped this work. What was applied stays "
            "applied. Repeating the call is safe, with a scheduler or without."
        ) from error


def address_of(client: Client) -> str:
    return str(client.scheduler.address) if client.scheduler else "its address"


@contextmanager
def connected(scheduler: Scheduler) -> Iterator[Client]:
    with ExitStack() as stack:
        if not isinstance(client := scheduler, Client):
            # Its client logs a traceback for each failure that `reaching` reports in a sentence.
            for log in map(logging.getLogger, ("distributed", "distributed.client")):
                stack.callback(log.setLevel, log.level)
                log.setLevel(logging.CRITICAL)
            with reaching(client):
                client = stack.enter_context(Client(client, set_as_default=False))
        with reaching(address_of(client)):
            if not client.nthreads():
                notices.warning("The Dask scheduler has no workers yet; waiting for one.")
        yield client
