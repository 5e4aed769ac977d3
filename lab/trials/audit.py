"""Reconcile a store that has a past: earlier deliveries, releases and withdrawals that no caller can list."""

from collections.abc import Iterator
from pathlib import Path

from lab.api import Store
from lab.feeds.contract import Contract
from lab.store.entries import Admitted, Withdrawn
from lab.store.state import Feed, State
from lab.trials.oracle import Oracle, Unreadable
from lab.trials.reconcile import Reconciliation, reconcile, undecided

MAX_RECORDS = 1_000_000


def audit(store: Store, contract: Path, *, private: bool = True, max_records: int = MAX_RECORDS) -> Reconciliation:
    """Compare a feed's current results with what the oracle makes of its applied artifacts.

    Which batches are in force, and in what order, is taken from the ledger, since people decide that too. The oracle
    holds every record in memory, so the verdict is unknown beyond `max_records`.
    """
    declared, context = Contract.load(contract), store.context
    state = context.ledger.refresh()
    feed = state.feeds.get(declared.name)
    if feed is None or feed.current is None:
        return undecided("No batch has been applied.")
    view = store.view(declared.name)
    admissions = [view.admission] if view.admission else [a for a in feed.active.values() if not a.repeats]
    readings = [state.readings[part.reading] for part in view.parts]
    steps: list[Admitted | Withdrawn] = list(admissions)
    # A conflict stays set aside when the batch that it contested is withdrawn, so then that batch is needed too.
    whole_history = not view.admission and any(part.counts.conflicts for part in view.parts)
    if whole_history:
        steps = list(_history(state, feed))
        readings += [state.readings[a.reading] for a in feed.admissions if a.number not in feed.active]
    contracts = [context.contract(reading.contract) for reading in readings]
    if view.gaps or any(reading.batch in state.purged for reading in readings) or len(view.parts) != len(admissions):
        return undecided(
            "The current results are partial, purged or carried over, so no set of files accounts for them."
        )
    if any(_reads(each) != _reads(declared) for each in contracts) or _sums(view.contract) != _sums(declared):
        return undecided("Some applied batches were read or totalled under another contract.")
    if sum(reading.measurements.records for reading in readings) > max_records:
        return undecided(f"The feed has more than the {max_records:,} records that the oracle may hold in memory.")
    try:
        oracle = Oracle(contract)
        for step in steps:
            path = context.files.path(state.batches[step.batch].received.artifact)
            if isinstance(step, Withdrawn):
                oracle.withdraw(path)
                continue
            batch = state.batches[step.batch]
            old = next((old for old in batch.superseded if step.corrects and whole_history), None)
            supersedes = context.files.path(old.received.artifact) if old else None
            dated = (batch.control.business_date, batch.control.sequence) if batch.received.control else None
            oracle.release(path, step.overlap or "duplicate", supersedes, dated=dated)
        expected = oracle.tally()
    except Unreadable as reason:
        return undecided(reason)
    return reconcile(expected, view.records(), view.totals() if declared.totals else None, private=private)


def _history(state: State, feed: Feed) -> Iterator[Admitted | Withdrawn]:
    """What was applied and withdrawn, in order. A correction stands for its own withdrawals."""
    for commit in state.commits:
        steps = [e for e in commit.entries if isinstance(e, Admitted | Withdrawn) and e.feed == feed.name]
        corrects = any(isinstance(step, Admitted) and step.corrects for step in steps)
        yield from (step for step in steps if not (step.repeats if isinstance(step, Admitted) else corrects))


def _reads(contract: Contract) -> object:
    return contract.file, contract.columns, contract.timezone, contract.groups, contract.rules


def _sums(contract: Contract) -> object:
    return contract.key, contract.timezone, contract.totals, contract.transform
