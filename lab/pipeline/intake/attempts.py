"""Starting an attempt, and recording its failure when the process lives to do so."""

from collections.abc import Iterator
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
        # Only the kind of failure is kept, since its message may quote a record.
        ended = Ended(attempt=started.attempt, outcome=f"failed: {type(error).__name__}")
        with suppress(LabError, OSError):
            context.ledger.commit(lambda state: [] if state.attempts[ended.attempt].outcome else [ended])
        raise
