"""A feed of changes: a batch retires the earlier record of each key that it brings, and absence means nothing.

A delete stands as any other change does, so that an older change cannot bring its key back. It has no receipt.
"""

import polars as pl

from lab.feeds.contract import Contract
from lab.feeds.rules import is_delete
from lab.pipeline.settling import keys, policy, skips
from lab.pipeline.settling.identity import Holding, columns_of, compared
from lab.pipeline.settling.modes.retiring import RetiringSettler
from lab.pipeline.settling.settle import Settled
from lab.store.entries import Admitted


class ChangeSettler(RetiringSettler):
    def compare(self, admission: Admitted, settled: Settled, contract: Contract) -> None:
        """A change with the key and order of an earlier one repeats or contradicts it. Purged ones are earlier."""
        super().compare(admission, settled, contract)
        if not (contract.changes.order and settled.met):
            return
        context, on, found = self.context, [*contract.key, "_when"], []
        ours = columns_of(context, settled.reading, contract.columns).with_columns(keys.when(contract))
        for other, theirs in settled.met:
            holding = Holding(context, context.state.readings[self.part(other).reading], None)
            if other.place < admission.place or holding.purged:
                pairs = ours.join(theirs.select(*on, pl.exclude(on).name.prefix("_was_")), on=on, nulls_equal=True)
                if pairs.height and holding.purged:
                    pairs = pairs.with_columns(keys.digested_as(pairs, holding.contract))
                found += [(holding, pairs)] if pairs.height else []
        marks, settled.problems = compared(found, contract)
        settled.skip(*marks)

    def complete(self, admission: Admitted, settled: Settled) -> None:
        self.contend(admission, settled)
        if marker := policy.deleting(self.contract):
            deletes = columns_of(self.context, settled.reading, marker).filter(is_delete(self.contract))
            settled.skip(skips.marked(deletes, skips.DELETE))
