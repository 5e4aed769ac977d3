"""Per-item records: the history of sampled items, with snapshots if asked for, in pieces of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module

import polars as pl

from lab.errors import LabError
from lab.lineage.graph import Lineage
from lab.lineage.options import Options
from lab.lineage.steps import RESERVED, Reads

ITEMS_PER_PIECE = 500_000
REDACTED = "[redacted]"


def sample(frame: pl.DataFrame, key: Sequence[str], options: Options) -> pl.Series:
    """The positions of the items that get records."""
    everyone = pl.int_range(frame.height, dtype=pl.UInt32, eager=True)
    if options.sample_every == 1:
        return everyone
    if options.sampling == "random":
        import numpy as np

        draws = np.random.default_rng(options.seed).integers(options.sample_every, size=frame.height)
        return everyone.filter(pl.Series(draws == 0))
    # polars' own hash changes between its versions, and the same items must be chosen next year.
    identity = pl.struct(key).struct.json_encode() if key else pl.lit(everyone).cast(pl.String)
    hashed = import_module("polars_hash").concat_str(identity).nchash.xxh3_64(seed=options.seed or 0)
    return everyone.filter(frame.select(hashed % options.sample_every == 0).to_series())


def hidden_columns(lineage: Lineage, reads: Mapping[str, Reads], options: Options) -> dict[str, set[str]]:
    """For each step, the columns that are redacted or computed from one that is."""
    if isinstance(options.redact, bool):
        return {step: set(columns) if options.redact else set() for step, columns in reads.items()}
    named = set(options.redact)
    if unknown := named.difference(*reads.values()):
        raise LabError(f"redact names {', '.join(sorted(unknown))}, which no step has produced; no record was written")
    hidden: dict[str, set[str]] = {}
    for step in lineage.steps.values():
        hidden[step.name] = {
            column
            for column, origins in reads.get(step.name, {}).items()
            if column in named or any(origin in hidden[step.inputs[side]] for side, origin in origins)
        }
    return hidden


def pieces(
    lineage: Lineage,
    sampled: Mapping[str, pl.Series],
    frames: Mapping[str, pl.DataFrame],
    hidden: Mapping[str, set[str]],
    options: Options,
) -> Iterator[pl.DataFrame]:
    def snapshot(step: str, rows: pl.Series) -> pl.Series:
        shown = [name for name in frames[step].columns if not name.startswith(RESERVED)]
        masked = frames[step][rows].with_columns(pl.lit(REDACTED).alias(name) for name in hidden[step])
        as_text = masked.with_columns(pl.col(pl.Binary).bin.encode("hex"))
        return as_text.select(pl.struct(shown).struct.json_encode()).to_series()

    for source, items in sampled.items():
        for start in range(0, max(items.len(), 1), ITEMS_PER_PIECE):
            events = lineage.history(source, items.slice(start, ITEMS_PER_PIECE))
            if not options.intermediate:
                events = events.drop_nulls("outcome")
            if options.snapshots:
                before, after = (pl.repeat(None, events.height, dtype=pl.String, eager=True) for _ in range(2))
                for (step, side), at in events.with_row_index("event").group_by("step", "side"):
                    before.scatter(at["event"], snapshot(lineage.steps[step].inputs[side], at["parent"]))
                    if (made := at.drop_nulls("row")).height:
                        after.scatter(made["event"], snapshot(step, made["row"]))
                events = events.with_columns(before=before, after=after)
            yield events.select(pl.lit(source).alias("source"), pl.all())
