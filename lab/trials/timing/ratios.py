"""The one statistic that compares two timings: the median ratio of pairs taken side by side, with its interval."""

import math
from collections.abc import Sequence

import polars as pl

CONFIDENCE = 0.9


def summarised(pairs: pl.DataFrame, subject: str, baseline: str, by: Sequence[str] = ()) -> pl.DataFrame:
    """For each group of pairs: `ratio`, the median of subject / baseline; `low` and `high`, its interval; and `pairs`.

    Fewer than five pairs have no interval. A group in which any pair was not measured has no ratio either.
    """
    groups = pairs.partition_by(by, as_dict=True) if by else {(): pairs}
    rows = [(*names, *_summary(group[subject] / group[baseline]), group.height) for names, group in groups.items()]
    measures = {"ratio": pl.Float64, "low": pl.Float64, "high": pl.Float64, "pairs": pl.Int64}
    return pl.DataFrame(rows, {**pairs.select(by).schema, **measures}, orient="row")


def faster(subject: pl.Expr, baseline: pl.Expr) -> pl.Expr:
    """For a `summarised` table: the name of the faster side, if the whole interval says so."""
    return (
        pl.when(pl.col("ratio").is_null())
        .then(pl.lit("not run"))
        .when(pl.col("high") < 1)
        .then(subject)
        .when(pl.col("low") > 1)
        .then(baseline)
        .otherwise(pl.lit("unknown"))
    )


def _summary(ratios: pl.Series) -> tuple[float | None, float | None, float | None]:
    ratios = ratios.cast(pl.Float64).sort()
    if ratios.is_finite().sum() < len(ratios):
        return None, None, None
    median, rank = ratios.quantile(0.5, "linear"), _interval_rank(len(ratios))
    return (median, ratios[rank - 1], ratios[-rank]) if rank else (median, None, None)


def _interval_rank(count: int) -> int:
    """The largest k for which the kth lowest and kth highest sample enclose the true median with CONFIDENCE.

    Each sample falls below the true median as a coin falls heads, whatever their distribution. Five give k = 1.
    """
    rank, tail = 0, 1
    while 2 * tail / 2**count <= 1 - CONFIDENCE:
        rank += 1
        tail += math.comb(count, rank)
    return rank
