"""Reconcile a store that has a past: earlier deliveries, releases and withdrawals that no caller can list."""

from operator import attrgetter
from pathlib import Path

from lab import Batch, Contract, Store
from lab.trials.oracle import Oracle, Unreadable
from lab.trials.reconcile import Reconciliation, reconcile, undecided

MAX_RECORDS = 1_000_000
# The settings of a contract that decide how a file is read, and how its records are totalled.
_reads = attrgetter("file", "columns", "timezone", "groups", "rules")
_sums = attrgetter("mode", "changes", "window", "key", "timezone", "totals", "transform")


def audit(store: Store, contract: Path, *, private: bool = True, max_records: int = MAX_RECORDS) -> Reconciliation:
    """Compare a feed's current results with what the oracle makes of its applied artifacts.

    Which batches are in force, and in what order, is taken from the ledger, since people decide that too. The oracle
    holds every record in memory, so the verdict is unknown beyond `max_records`.
    """
    declared = Contract.load(contract)
    if declared.name not in store.feeds() or store.versions(declared.name).is_empty():
        return undecided("No batch has been applied.")
    view = store.view(declared.name)
    if (steps := store.history(view)) is None:
        return undecided(
            "The current results are partial, purged or carried over, so no set of files accounts for them."
        )
    applied = [step for step in steps if not isinstance(step, Batch)]
    if any(_reads(step.contract) != _reads(declared) for step in applied) or _sums(view.contract) != _sums(declared):
        return undecided("Some applied batches were read or totalled under another contract.")
    if sum(step.records for step in applied) > max_records:
        return undecided(f"The feed has more than the {max_records:,} records that the oracle may hold in memory.")
    try:
        oracle = Oracle(contract)
        for step in steps:
            if isinstance(step, Batch):
                oracle.withdraw(store.artifact(step.id))
                continue
            batch, supersedes = step.batch, store.artifact(step.supersedes.id) if step.supersedes else None
            days, title = (batch.control.first_date, batch.control.last_date), batch.readings[-1].measurements.title
            stated = (batch.control.business_date, batch.control.sequence, *days, title)
            dated = stated if any(each is not None for each in stated) else None
            oracle.release(store.artifact(batch.id), step.overlap or "duplicate", supersedes, dated=dated, days=days)
        expected = oracle.tally()
    except Unreadable as reason:
        return undecided(reason)
    return reconcile(expected, view.records(), view.totals() if declared.totals else None, private=private)
