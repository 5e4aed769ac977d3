"""Starting an attempt, and recording its failure when the process lives to do so."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lab.errors import LabError
from lab.pipeline import telemetry
from lab.pipeline.context import Context
from lab.store.entries import Commit, Ended, Started
from lab.store.state import State


def start(
    state: State, batch: str, version: str, operation: str, contract: str, supersedes: str | None = None
) -> Started:
    number = len(state.batches[batch].attempts) + 1 if batch in state.batches else 1
    return Started(
        attempt=f"{batch}-{number}",
        batch=batch,
        version=version,
        operation=operation,
        contract=contract,
        supersedes=supersedes,
    )


@contextmanager
def running(context: Context, commit: Commit | None) -> Iterator[Started]:
    """The attempt that a commit started."""
    assert commit
    started = next(entry for entry in commit.entries if isinstance(entry, Started))
    ids = {"batch": started.batch, "attempt": started.attempt, "output_version": started.version}
    feed = context.state.batches[started.batch].received.feed
    try:
        with telemetry.stage("attempt", feed=feed, operation=started.operation, **ids):
            yield started
    except Exception as error:
        # Only the kind of failure is kept, since its message may quote a record.
        ended = Ended(attempt=started.attempt, outcome=f"failed: {type(error).__name__}")
        with suppress(LabError, OSError):
            context.ledger.commit(lambda state: [] if state.attempts[ended.attempt].outcome else [ended], since=0)
        raise
