"""Starting an attempt, and recording its failure when the process lives to do so."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from lab.errors import LabError
from lab.pipeline import telemetry
from lab.pipeline.context import Context
from lab.store.entries import Ended, Started
from lab.store.state import State


def following(state: State, batch: str, version: str, operation: str, contract: str) -> Started:
    """A batch's next attempt."""
    number = len(state.batches[batch].attempts) + 1 if batch in state.batches else 1
    return Started(attempt=f"{batch}-{number}", batch=batch, version=version, operation=operation, contract=contract)


def begin(context: Context, batch: str, version: str, operation: str, contract: str, **more: str | None) -> Started:
    commit = context.ledger.commit(lambda s: [replace(following(s, batch, version, operation, contract), **more)])
    assert commit and isinstance(commit.entries[0], Started)
    return commit.entries[0]


@contextmanager
def running(context: Context, started: Started) -> Iterator[None]:
    ids = {"batch": started.batch, "attempt": started.attempt, "output_version": started.version}
    feed = context.state.batches[started.batch].feed.name
    try:
        with telemetry.stage("attempt", feed=feed, operation=started.operation, **ids):
            yield
    except Exception as error:
        fail(context, [started], type(error).__name__)  # its message may quote a record
        raise


def fail(context: Context, attempts: Collection[Started], kind: str) -> None:
    """End those that have no outcome yet, if the ledger can still be written."""

    def decide(state: State) -> list[Ended]:
        unfinished = (each.attempt for each in attempts if not state.attempts[each.attempt].outcome)
        return [Ended(attempt=attempt, outcome=f"failed: {kind}") for attempt in unfinished]

    with suppress(LabError, OSError):
        if attempts:
            context.ledger.commit(decide)
