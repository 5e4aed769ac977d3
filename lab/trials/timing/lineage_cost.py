"""What lineage costs: one filter, join and aggregate, in plain polars and as steps under each option."""

import time
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import polars as pl

from lab.errors import LabError
from lab.lineage import COMPLETE, FAST, Options, Run, source
from lab.trials.timing import ratios

BASELINE = "plain polars"
CAPTURE = "complete capture"
AMOUNT = pl.col("amount")

Way = tuple[Options, Callable[[Run], object]]  # how to run, and what to ask afterwards


def workload(rows: int, seed: int, accounts: int = 10_000) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Adjustments in random order, a tenth of them not positive, and the accounts that place them in 50 regions."""
    random = np.random.default_rng(seed)
    names = pl.Series([f"A{n:06}" for n in range(accounts)])
    adjustments = pl.DataFrame(
        {
            "event_id": np.arange(rows),
            "account": names.gather(random.integers(accounts, size=rows)),
            "month": random.integers(1, 13, size=rows, dtype=np.int8),
            "amount": random.integers(-9_999, 90_000, size=rows),
        }
    ).with_columns(AMOUNT.cast(pl.Decimal(38, 0)) * Decimal("0.01"))
    return adjustments, pl.DataFrame({"account": names, "region": [f"R{n % 50:02}" for n in range(accounts)]})


def measure(rows: int, *, seed: int = 0, repeats: int = 5, records_up_to: int = 1_000_000) -> pl.DataFrame:
    """A row for each way and round, with the plain query's time in that round. Every way must give its result.

    Capture and the plain query take turns to go first, after one round to warm up. The slower ways get one round, and
    those that list every item get at most `records_up_to` rows.
    """
    adjustments, accounts = workload(rows, seed)
    timings = []
    for frame, rounds, ways in (
        (adjustments, range(repeats + 1), (BASELINE, CAPTURE)),
        (adjustments, range(1, 2), (BASELINE, *WHOLE_INPUT)),
        (adjustments.head(records_up_to), range(1, 2), (BASELINE, *EVERY_ITEM)),
    ):
        expected = _plain(frame, accounts)
        for round_number in rounds:
            turn, spent = round_number % len(ways), {}
            for way in (*ways[turn:], *ways[:turn]):
                wall, cpu = time.perf_counter(), time.process_time()
                result = _plain(frame, accounts) if way == BASELINE else _with_lineage(frame, accounts, way)
                spent[way] = time.perf_counter() - wall, time.process_time() - cpu
                if not result.equals(expected):
                    raise LabError(f"{way} gave another result than the plain query")
            plain_s, _ = spent.pop(BASELINE)
            if round_number:
                timings += [(way, frame.height, round_number, *times, plain_s) for way, times in spent.items()]
    return pl.DataFrame(timings, ["way", "rows", "round", "wall_s", "cpu_s", "plain_s"], orient="row")


def costs(timings: pl.DataFrame) -> pl.DataFrame:
    """Each way's time over the plain query's, cheapest first."""
    return ratios.summarised(timings, "wall_s", "plain_s", ["way", "rows"]).sort("ratio")


def _plain(adjustments: pl.DataFrame, accounts: pl.DataFrame) -> pl.DataFrame:
    """Lazy, streaming and free to reorder: the fastest way found to write it."""
    placed = adjustments.lazy().filter(AMOUNT > 0).join(accounts.lazy(), on="account")
    totals = placed.group_by("region", "month").agg(total=AMOUNT.sum(), records=pl.len())
    return totals.sort("region", "month").collect(engine="streaming")


def _with_lineage(adjustments: pl.DataFrame, accounts: pl.DataFrame, way: str) -> pl.DataFrame:
    options, ask = WAYS[way]
    placed = source("adjustments", adjustments).filter("positive", AMOUNT > 0)
    placed = placed.join("region", source("accounts", accounts), "account")
    run = placed.aggregate("totals", ["region", "month"], total=AMOUNT.sum(), records=pl.len()).run(options)
    ask(run)
    return run.result


EVERY_ITEM: dict[str, Way] = {
    "every item's outcome listed": (Options(), Run.outcomes),
    "every item's full history": (Options(), Run.records),
    "complete preset, with snapshots": (COMPLETE, Run.records),
    "complete preset, redacted": (COMPLETE.but(redact=["amount"]), Run.records),
}
WHOLE_INPUT: dict[str, Way] = {
    "fast preset, records written out": (FAST, Run.records),
    "capture, spilled to disk": (Options(cap=0), lambda run: None),
    "capture, then one total explained": (Options(), lambda run: run.contributors("result", 0)),
}
WAYS: dict[str, Way] = {CAPTURE: (Options(), lambda run: None), **WHOLE_INPUT, **EVERY_ITEM}
