"""What SQL with lineage costs: an analyst's queries over the corpus, stored and explained, beside plain DuckDB."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import duckdb
import polars as pl

from lab.api import Store
from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.lineage.sql.syntax import literal
from lab.pipeline.results.relations import Scanner
from lab.trials.corpus import Corpus
from lab.trials.timing.bench import FEED, Progress
from lab.trials.timing.loads import timed

T = TypeVar("T")

REGIONS = 'name = "regions"\n[columns]\naccount = { type = "text" }\nregion = { type = "integer" }'
MONTH = "month(effective_at)"
DAY = "CAST(effective_at AS DATE)"
TOTALS = f"SELECT account, sum(amount) AS total FROM {FEED} GROUP BY account"
MONTHLY = f"SELECT account, {MONTH} AS month, sum(amount) AS total FROM {FEED} GROUP BY ALL"
EXPLAIN = """
import sys, lab, polars
made = lab.Store(sys.argv[1]).calculate("alone", sql=sys.argv[2])
made.explain_rows(polars.Series([made.result.height // 2]), summary=True)
"""


@dataclass(frozen=True)
class Shape:
    """`behind` says which adjustments are behind a row, whose columns are its parameters. It was written by reading
    the query, and shares no code with the rewriter. `others` counts the records of the other feed."""

    query: str
    behind: str
    others: str = "0"


SHAPES = {
    "totals by account and month": Shape(f"{MONTHLY} ORDER BY ALL", f"account = $account AND {MONTH} = $month"),
    "top ten accounts": Shape(f"{TOTALS} ORDER BY total DESC, account LIMIT 10", "account = $account"),
    "ten largest records": Shape(f"FROM {FEED} ORDER BY amount DESC, event_id LIMIT 10", "event_id = $event_id"),
    "join, then totals by day": Shape(
        f"SELECT region, {DAY} AS day, sum(amount) AS total FROM {FEED} JOIN regions USING (account) "
        "GROUP BY ALL ORDER BY ALL",
        f"{DAY} = $day AND account IN (SELECT account FROM regions WHERE region = $region)",
        "count(DISTINCT account)",
    ),
    "month on month": Shape(
        "SELECT account, month, lag(month) OVER w AS before, total - lag(total) OVER w AS change "
        f"FROM ({MONTHLY}) WINDOW w AS (PARTITION BY account ORDER BY month) ORDER BY ALL",
        f"account = $account AND {MONTH} IN ($month, $before)",
    ),
    "running total": Shape(
        f"SELECT account, month, sum(total) OVER (PARTITION BY account ORDER BY month) AS so_far FROM ({MONTHLY}) "
        "ORDER BY ALL",
        f"account = $account AND {MONTH} <= $month",
    ),
    "best month of each account": Shape(
        f"FROM ({MONTHLY}) QUALIFY rank() OVER (PARTITION BY account ORDER BY total DESC) = 1 ORDER BY ALL",
        f"account = $account AND {MONTH} = $month",
    ),
    "latest record of each account": Shape(
        f"SELECT account, event_id, amount FROM {FEED} "
        "QUALIFY row_number() OVER (PARTITION BY account ORDER BY effective_at DESC) = 1 ORDER BY account",
        "event_id = $event_id",
    ),
    "distinct accounts by day": Shape(
        f"SELECT {DAY} AS day, count(DISTINCT account) AS accounts FROM {FEED} GROUP BY day ORDER BY day",
        f"{DAY} = $day",
    ),
    "rollup": Shape(
        f"SELECT account, {MONTH} AS month, sum(amount) AS total FROM {FEED} GROUP BY ROLLUP (account, month) "
        "ORDER BY ALL",
        f"account = $account AND {MONTH} = coalesce($month, {MONTH})",
    ),
    "above the mean": Shape(
        f"SELECT account, count(*) AS large FROM {FEED} WHERE amount > 5 * (SELECT avg(amount) FROM {FEED}) "
        "GROUP BY account ORDER BY account",
        f"account = $account AND amount > 5 * (SELECT avg(amount) FROM {FEED})",
    ),
    "accounts in both lists": Shape(
        f"SELECT account FROM {FEED} WHERE amount > 59000 INTERSECT SELECT account FROM {FEED} WHERE amount < -39000 "
        "ORDER BY account",
        "account = $account AND amount NOT BETWEEN -39000 AND 59000",
    ),
}

SPILLING = {
    "distinct ids by account": f"SELECT account, count(DISTINCT event_id) AS ids FROM {FEED} GROUP BY ALL",
    "a self-join": f"SELECT a.account, max(b.event_id) FROM {FEED} a JOIN {FEED} b USING (event_id) GROUP BY ALL",
}


def build(folder: Path, corpus: Corpus) -> Store:
    """A store with the corpus, and a feed that puts each of its accounts in one of fifty regions."""
    store, manifest = Store(folder / "store"), corpus.write(folder / "corpus")
    store.ingest_all(Contract.parse(corpus.contract()), manifest.paths)
    for path in manifest.paths:
        path.unlink()
    accounts = store.totals(FEED).select("account").unique().sort("account")
    store.ingest(Contract.parse(REGIONS), accounts.with_columns(region=pl.int_range(pl.len()) % 50))
    return store


def _stopwatch(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class Questions:
    """The plain side is an open DuckDB with its default memory, and views straight on the store's Parquet files."""

    def __init__(self, store: Store) -> None:
        self.store, self.plain = store, duckdb.connect()
        self.plain.execute("SET TimeZone = 'UTC'")
        self.files: list[str] = []
        for view in map(store.view, (FEED, "regions")):
            files = [file for part in view.parts for file in view.files(part, transformed=False)]
            paths = ", ".join(map(literal, self._check(files)))
            columns = ", ".join(view.contract.columns)
            self.plain.execute(f"CREATE VIEW {view.feed} AS SELECT {columns} FROM read_parquet([{paths}])")
            self.files += files

    def _check(self, files: list[str]) -> list[str]:
        return Scanner(self.store.context.files, self.plain).patterns(files)

    def pairs(self, repeats: int, progress: Progress = lambda items, _: items) -> pl.DataFrame:
        """A row for each shape and round, after one round to warm up. The two sides take turns to go first.

        `stored_s` is all of `calculate`. `explain_s` finds one row's contributors, from the stored run. `check_s` is
        the hashing of the input files, which both of those include and `plain_s` does not.
        """
        rounds = [(name, number) for name in SHAPES for number in range(repeats + 1)]
        measured = [
            {"shape": name, "round": n, **self._round(SHAPES[name], n)} for name, n in progress(rounds, "rounds")
        ]
        return pl.DataFrame(measured).filter(pl.col("round") > 0)

    def _round(self, shape: Shape, number: int) -> dict[str, object]:
        name = f"question-{self.store.commit}"
        sides: dict[str, Callable[[], pl.DataFrame]] = {
            "plain_s": lambda: self.plain.sql(shape.query).pl(),
            "stored_s": lambda: self.store.calculate(name, sql=shape.query).result,
        }
        ran = {side: _stopwatch(sides[side]) for side in sorted(sides, reverse=bool(number % 2))}
        result = ran["stored_s"][0]
        if result.is_empty():
            raise LabError(f"this corpus is too small to give a row for {shape.query}")
        row = pl.Series([result.height // 2])
        answer, explain_s = _stopwatch(lambda: self.store.calculation(name).explain_rows(row, summary=True))
        values = {key: value for key, value in result[row].row(0, named=True).items() if f"${key}" in shape.behind}
        counted = f"SELECT count(*) + {shape.others} FROM {FEED} WHERE {shape.behind}"
        return {side: seconds for side, (_, seconds) in ran.items()} | {
            "explain_s": explain_s,
            "check_s": _stopwatch(lambda: self._check(self.files))[1],
            "contributors": answer.count,
            "expected": self.plain.execute(counted, values).fetchall()[0][0],
            "same_rows": result.equals(ran["plain_s"][0]),
        }

    def memory(self, progress: Progress = lambda items, _: items) -> pl.DataFrame:
        """The peak of a fresh process that stores each query and explains one of its rows."""
        return peaks(self.store, {name: shape.query for name, shape in SHAPES.items()}, progress)


def peaks(store: Store, queries: Mapping[str, str], progress: Progress) -> pl.DataFrame:
    each = progress(list(queries.items()), "processes")
    measured = [(name, timed([EXPLAIN, store.location, query])[2]) for name, query in each]
    return pl.DataFrame(measured, ["shape", "peak_mib"], orient="row")


def beyond_memory(folder: Path, corpus: Corpus, progress: Progress = lambda items, _: items) -> pl.DataFrame:
    """The peaks of queries that must hold every id, on a corpus whose Parquet files alone may be over the bar."""
    store = build(folder, corpus)
    view = store.view(FEED)
    files = (file for part in view.parts for file in view.files(part, transformed=False))
    input_mib = sum(store.context.files.path(file).stat().st_size for file in files) / 2**20
    measured = peaks(store, SPILLING, progress).with_columns(input_mib=input_mib)
    shutil.rmtree(folder)
    return measured
