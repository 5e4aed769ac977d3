"""The deliveries and withdrawals that account for a view, so that another implementation can repeat them."""

from collections.abc import Iterator
from typing import NamedTuple

from lab.feeds.contract import Contract
from lab.pipeline.results.view import View
from lab.store.entries import Admitted, Overlap, Withdrawn
from lab.store.state import Batch, State


class Application(NamedTuple):
    """A batch as it was applied."""

    batch: Batch
    contract: Contract  # that it was read by
    records: int
    overlap: Overlap | None
    supersedes: Batch | None


def account_for(view: View) -> list[Application | Batch] | None:
    """The steps in order, where a bare batch is its withdrawal. None if the view is partial, purged or carried over."""
    state = view.context.state
    feed, read_as = state.feeds[view.feed], {part.batch: part.reading for part in view.parts}
    steps: list[Admitted | Withdrawn]
    steps = [view.admission] if view.admission else [a for a in feed.active.values() if not a.repeats]
    if view.gaps or len(view.parts) != len(steps):
        return None
    # A conflict stays set aside when the batch that it contested is withdrawn, so then that batch is needed too.
    whole_history = view.contract.mode == "events" and any(part.counts.conflicts for part in view.parts)
    if whole_history:
        steps = list(_history(state, view.feed))
    if any(step.batch in state.purged for step in steps):
        return None

    def applied(step: Admitted) -> Application:
        batch = state.batches[step.batch]
        reading = state.readings[read_as[step.batch] if step.number in feed.active else step.reading]
        old = next(iter(batch.superseded), None) if step.corrects and whole_history else None
        contract = view.context.contract(reading.contract)
        return Application(batch, contract, reading.measurements.records, step.overlap, old)

    return [applied(step) if isinstance(step, Admitted) else state.batches[step.batch] for step in steps]


def _history(state: State, feed: str) -> Iterator[Admitted | Withdrawn]:
    """What was applied and withdrawn, in order. A correction stands for its own withdrawals."""
    for commit in state.commits:
        steps = [e for e in commit.entries if isinstance(e, Admitted | Withdrawn) and e.feed == feed]
        corrects = any(isinstance(step, Admitted) and step.corrects for step in steps)
        yield from (step for step in steps if not (step.repeats if isinstance(step, Admitted) else corrects))
