"""Reconcile a store that has a past: earlier deliveries, releases and withdrawals that no caller can list."""

from pathlib import Path

from lab.api import Store
from lab.feeds.contract import Contract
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
    admissions = [view.admission] if view.admission else list(feed.active.values())
    readings = [state.readings[part.reading] for part in view.parts]
    contracts = [context.contract(reading.contract) for reading in readings]
    if view.caveats or any(part.batch in state.purged for part in view.parts) or len(view.parts) != len(admissions):
        return undecided(
            "The current results are partial, purged or carried over, so no set of files accounts for them."
        )
    if any(_reads(each) != _reads(declared) for each in contracts) or _sums(view.contract) != _sums(declared):
        return undecided("Some applied batches were read or totalled under another contract.")
    if sum(reading.measurements.records for reading in readings) > max_records:
        return undecided(f"The feed has more than the {max_records:,} records that the oracle may hold in memory.")
    try:
        oracle = Oracle(contract)
        for admission in admissions:
            path = context.files.path(state.batches[admission.batch].received.artifact)
            oracle.release(path, admission.overlap or "duplicate")
        expected = oracle.tally()
    except Unreadable as reason:
        return undecided(reason)
    return reconcile(expected, view.records(), view.totals() if declared.totals else None, private=private)


def _reads(contract: Contract) -> object:
    return contract.file, contract.columns, contract.timezone, contract.groups, contract.rules


def _sums(contract: Contract) -> object:
    return contract.key, contract.timezone, contract.totals, contract.transform
