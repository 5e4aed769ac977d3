"""Checks that a file is written as the feed's last ones were, where its contract leaves that open."""

from collections.abc import Iterator

from lab.feeds.contract import Contract
from lab.feeds.values.times import ORDERS
from lab.store.entries import Reading
from lab.store.findings import Check, ColumnMeasure
from lab.store.state import Feed, State


def checks(state: State, feed: Feed, reading: Reading, contract: Contract) -> Iterator[Check]:
    for name, column in reading.measurements.columns.items():
        if column.absent and name not in contract.policy.may_lack:
            batch, last = next(_earlier(state, feed), ("", {}))
            if name in last and not last[name].absent:
                message = (
                    f"the file has no column for {name}, which batch {batch} had. If it was renamed, add the new name "
                    "to its `header`; if it comes and goes, list it in may_lack under [policy]"
                )
                yield Check("absent", "hold", message, f"no {name}", name)
        if column.inferred:
            inferences = ((batch, last[name].inferred) for batch, last in _earlier(state, feed) if name in last)
            batch, before = next(((batch, each) for batch, each in inferences if each), ("", column.inferred))
            if before != column.inferred:
                setting = "date_order" if column.inferred in ORDERS else "decimal"
                message = (
                    f'{name} calls for {setting} = "{column.inferred}", and in batch {batch} it called for "{before}". '
                    f"If the supplier has changed, release this batch; if not, set {setting} under [file]"
                )
                yield Check(setting, "hold", message, column.inferred, before)


def _earlier(state: State, feed: Feed) -> Iterator[tuple[str, dict[str, ColumnMeasure]]]:
    """The batches in force, the latest first, with their columns as the current version read them."""
    for admission in reversed(feed.active.values()):
        reading = state.readings[(feed.version().part(admission) or admission).reading]
        yield admission.batch, reading.measurements.columns
