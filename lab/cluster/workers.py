"""A store's work on a Dask cluster. Dask carries ledger entries, and never a record or a password."""

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from distributed import Client, Future, KilledWorker, wait

from lab.cluster.locations import open_storage
from lab.errors import LabError, StoreError
from lab.pipeline.context import Context
from lab.scheduler import address_of, reaching
from lab.store.entries import Started
from lab.store.retrying import retried

T = TypeVar("T")
AHEAD = 2  # batches in flight for each of the cluster's threads

_opened = threading.local()


class Caller(NamedTuple):
    """What a worker needs to open the caller's store, and to know that it is the same one."""

    call: str
    location: str
    identity: str
    attempt: tuple[Started, datetime] | None


def on_worker(caller: Caller, work: Callable[..., T], *arguments: Any) -> T | None:
    """None if the work was refused. The message may quote a record, which Dask would log; the caller will meet it."""
    if getattr(_opened, "call", None) != caller.call:
        _opened.context = Context(retried(partial(open_storage, caller.location, create=False)))
        _opened.call = caller.call
    context: Context = _opened.context
    with context.ledger.writing():
        attempt = context.state.attempts.get(caller.attempt[0].attempt) if caller.attempt else None
        found = (attempt.started, attempt.started_at) if attempt else None
        if (context.storage.identity, found) != (caller.identity, caller.attempt):
            raise StoreError(f"a Dask worker finds another store at {caller.location}")
        try:
            return work(context, *arguments)
        except StoreError:
            raise
        except LabError:
            return None


class Workers:
    def __init__(self, context: Context, client: Client) -> None:
        self._context, self._client, self._call = context, client, secrets.token_hex(8)
        self._address = address_of(client)

    def room(self) -> int:
        """How many batches to keep in flight. Workers may come and go."""
        with reaching(self._address):
            return AHEAD * max(1, sum(self._client.nthreads().values()))

    def submit(self, place: int, work: Callable[..., T], *arguments: Any) -> Future[T | None]:
        """Run `work(context, *arguments)`, where futures stand for their results. An earlier `place` goes first."""
        storage, started = self._context.storage, arguments[0]
        attempt = (
            (started, storage.state.attempts[started.attempt].started_at) if isinstance(started, Started) else None
        )
        task = partial(on_worker, Caller(self._call, storage.location, storage.identity, attempt), work)
        with reaching(self._address):
            return self._client.submit(
                task, *arguments, key=f"{work.__name__}-{secrets.token_hex(16)}", priority=-place
            )

    def wait_for_one(self, futures: Sequence[Future[Any]]) -> None:
        with reaching(self._address), self._client.as_current():
            wait(futures, return_when="FIRST_COMPLETED")

    def result(self, future: Future[T]) -> T:
        with reaching(self._address):
            error = future.exception()
            if error is None:
                return future.result()
        if isinstance(error, KilledWorker):
            raise LabError("several Dask workers died on one batch, perhaps for lack of memory. It was not applied.")
        raise error

    def cancel(self, futures: Sequence[Future[Any]]) -> None:
        if unfinished := [future for future in futures if not future.done()]:
            with suppress(StoreError), reaching(self._address):
                self._client.cancel(unfinished)
