"""Whole commands on a store that already holds much: years of daily batches, or most of the very file."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from lab.api import Store
from lab.errors import LabError
from lab.store.storage import LEDGER
from lab.trials.corpus import Corpus
from lab.trials.oracle import Tally
from lab.trials.timing import loads, ratios
from lab.trials.timing.bench import FEED, Bench

COMMANDS = ("totals", "batches", "explain", "sql", "ingest", "withdraw")
MONTH, FEW_DAYS = "2026-01", 3
QUERY = f"SELECT count(*) AS records, sum(amount) AS total FROM {FEED} WHERE effective_at < '2026-01-04'"
Lines = list[dict[str, Any]]


def twin(bench: Bench, store: Path) -> Path:
    """A copy to write to. Only the ledger ever changes, so the other files are linked."""
    place = bench.place() / "store"
    shutil.copytree(store, place, copy_function=lambda a, b: (shutil.copy if a.endswith(LEDGER) else os.link)(a, b))
    return place


def in_all(groups: list[tuple[int, Any]]) -> tuple[int, int]:
    return sum(count for count, _ in groups), sum(int(total) for _, total in groups)


@dataclass
class History:
    """A store of daily batches. The second repeats one record of the first, so withdrawing that one moves a receipt."""

    bench: Bench
    corpus: Corpus
    days: int
    day_records: int

    def __post_init__(self) -> None:
        size, part, workload = self.day_records, self.corpus.part, self.bench.workload
        self.first, self.rest = workload(part(1, size)), workload(part(size, size * (self.days - 1), self.days - 1))
        self.expected, self.next = (
            workload(part(1, size * self.days - 1)).expected,
            workload(part(size * self.days, size)),
        )
        store, contract = Store(self.bench.place()), self.first.contract
        paths = self.bench.progress([*self.first.paths, *self.rest.paths], f"{self.days:,} daily batches")
        self.first_batch, *_ = (store.ingest(contract, path).batch for path in paths)
        self.location = Path(store.location)

    def cpu_s(self, command: str) -> float:
        """Run one command in a new process. What it prints, or the store that it leaves, must be the oracle's."""
        measures = (self._totals, self._batches, self._explain, self._sql, self._ingest, self._withdraw)
        return dict(zip(COMMANDS, measures, strict=True))[command]()

    def _totals(self) -> float:
        def found(lines: Lines) -> object:
            return {(row["account"], row["period"]): (row["records"], int(row["total"])) for row in lines}

        return self._reading(["totals", FEED], found, self.expected.totals)

    def _batches(self) -> float:
        return self._reading(["batches", FEED], lambda rows: sum(r["accepted"] for r in rows), self.expected.events)

    def _explain(self) -> float:
        expected = in_all([sums for (_, period), sums in self.expected.totals.items() if period == MONTH])
        words = ["explain", FEED, f"period={MONTH}"]
        return self._reading(words, lambda lines: (len(lines[0]["records"]), int(lines[0]["total"])), expected)

    def _sql(self) -> float:
        days = self.bench.workload(self.corpus.part(1, FEW_DAYS * self.day_records)).expected
        expected = in_all(list(days.totals.values()))
        return self._reading(["sql", QUERY], lambda lines: (lines[0]["records"], int(lines[0]["total"])), expected)

    def _ingest(self) -> float:
        return self._writing(["ingest", self.next.contract_file, *self.next.paths], self.expected + self.next.expected)

    def _withdraw(self) -> float:
        words: list[object] = ["withdraw", self.first_batch, "--actor", "benchmark", "--reason", "timed"]
        return self._writing(words, self.rest.expected)

    def _reading(self, words: list[str], found: Callable[[Lines], object], expected: object) -> float:
        (_, cpu_s, _), printed = loads.timed_lab([*words, "--json", "--store", self.location])
        if found([json.loads(line) for line in printed.splitlines()]) != expected:
            raise LabError(f"after {self.days:,} batches, what `lab {words[0]}` printed is not the oracle's")
        return cpu_s

    def _writing(self, words: list[object], expected: Tally) -> float:
        place = twin(self.bench, self.location)
        (_, cpu_s, _), _ = loads.timed_lab([*words, "--store", place])
        name = f"{words[0]} after {self.days:,} batches, run {len(self.bench.reconciliations) + 1}"
        self.bench.reconcile_store(name, Store(place), expected)
        shutil.rmtree(place)
        return cpu_s


def cold_commands(bench: Bench, corpus: Corpus, day_records: int, days: tuple[int, int], rounds: int) -> pl.DataFrame:
    """Processor seconds of each command on a short history and a long one, which take turns to go first."""
    daily = replace(corpus, per_year=365 * day_records, accounts=50)
    stores = {
        name: History(bench, daily, count, day_records) for name, count in zip(("short", "long"), days, strict=True)
    }
    rows = []
    for turn in bench.progress(range(rounds), "cold commands"):
        row: dict[str, object] = {"ids": corpus.ids, "round": turn + 1}
        for command in COMMANDS:
            times = {name: stores[name].cpu_s(command) for name in list(stores)[:: -1 if turn % 2 else 1]}
            row |= {f"{command}_{name}_s": times[name] for name in stores}
        rows.append(row)
    for history in stores.values():
        shutil.rmtree(history.location)
    return pl.DataFrame(rows)


def by_command(pairs: pl.DataFrame) -> pl.DataFrame:
    """The time on the long history over that on the short one."""
    each = (pairs.select(command=pl.lit(c), long_s=f"{c}_long_s", short_s=f"{c}_short_s") for c in COMMANDS)
    return ratios.summarised(pl.concat(each), "long_s", "short_s", ["command"])


def into_overlap(bench: Bench, corpus: Corpus, rounds: int) -> pl.DataFrame:
    """A file with no key into a store that holds nine tenths of it, beside a plain load of that file."""
    work, held = bench.workload(corpus), bench.workload(corpus.part(1, corpus.records * 9 // 10))
    contract, store = bench.place() / "contract.toml", Store(bench.place())
    contract.write_text(work.contract_file.read_text() + 'overlap = "duplicate"\n')
    store.ingest(contract, shutil.copy(held.paths[0], contract.with_name("earlier.csv")))

    def ours(name: str) -> list[float]:
        place = twin(bench, Path(store.location))
        measured, _ = loads.timed_lab(["ingest", contract, *work.paths, "--store", place])
        bench.reconcile_store(name, Store(place), work.expected)
        shutil.rmtree(place)
        return measured

    rows = []
    for turn in bench.progress(range(rounds), "overlap"):
        for subject in ("lab", "duckdb")[:: -1 if turn % 2 else 1]:
            name = f"{subject}, overlapping file, run {len(bench.reconciliations) + 1}"
            measured = ours(name) if subject == "lab" else loads.run_once(bench, name, subject, work)
            rows.append((corpus.ids, turn + 1, subject, corpus.records, *measured))
    shutil.rmtree(store.location)
    return pl.DataFrame(rows, loads.RUNS, orient="row")
