"""Whole processes, side by side: start-up, imports, the load, the totals and exit are all in the time."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path

import duckdb
import polars as pl

from lab.api import Store
from lab.errors import LabError
from lab.trials.corpus import Corpus
from lab.trials.faults.adapter import SHIPPED, missing, resolve
from lab.trials.faults.history import as_amount
from lab.trials.reconcile import reconcile
from lab.trials.timing import ratios
from lab.trials.timing.bench import Bench, Workload

FLOOR = "floor"
PEERS = {  # each has a `load` without what only fault trials need
    name: f"lab.trials.subjects.{SHIPPED[name].partition(':')[0]}" for name in ("duckdb", "sqlite", "dlt", "delta")
}
RUNS = pl.Schema(
    {"ids": pl.String(), "round": pl.Int64(), "subject": pl.String(), "records": pl.Int64()}
    | dict.fromkeys(("wall_s", "cpu_s", "peak_mib"), pl.Float64())
)

# A child's peak memory starts at its parent's, so the timed process gets a small parent of its own.
STOPWATCH = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
peak_mib = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, peak_mib)
sys.exit(os.waitstatus_to_exitcode(status))
"""
INGEST = "import sys; from lab.cli import run; sys.exit(run())"
HASH = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"
LOAD = """
import importlib, pathlib, sys
peer, place, file = importlib.import_module(sys.argv[1]), pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3])
peer.load(place, file, integer_ids=sys.argv[4] != "uuid")
if sys.argv[1].endswith("_merge"):  # the others keep their totals as they load
    peer.totals(place)
"""


def is_adapted(name: str) -> bool:
    """Whether a name is a subject's that has no way of its own to be timed. Any other word is a label for `lab`."""
    return name in SHIPPED.keys() - {"lab", *PEERS} or any(mark in name for mark in ".:/")


def timed(arguments: Sequence[object]) -> list[float]:
    """Wall seconds, processor seconds and peak MiB of one Python process."""
    return timed_command([sys.executable, "-c", *map(str, arguments)])


def timed_lab(arguments: Sequence[object]) -> tuple[list[float], str]:
    """The same of a `lab` command, with what it printed."""
    return stopwatch([sys.executable, "-c", INGEST, *map(str, arguments)])


def timed_command(words: Sequence[str], folder: str | None = None) -> list[float]:
    return stopwatch(words, folder)[0]


def stopwatch(words: Sequence[str], folder: str | None = None) -> tuple[list[float], str]:
    os.sync()  # so that no run pays for the writes of the one before
    command = [sys.executable, "-S", "-c", STOPWATCH, *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        raise LabError(f"a timed process exited {done.returncode}: {done.stderr[-500:]}")
    return [float(word) for word in done.stdout.split()], done.stderr


def peer_rows(subject: str, place: Path) -> Iterator[pl.DataFrame]:
    """The events that a columnar peer holds."""
    if subject == "delta":
        yield from (pl.read_parquet(path, glob=False) for path in sorted(place.glob("events/*.parquet")))
        return
    file, table = ("plain.duckdb", "events") if subject == "duckdb" else ("merged.duckdb", "feed.events")
    with duckdb.connect(place / file, read_only=True) as database:
        database.execute("SET TimeZone = 'UTC'")
        yield database.sql(
            f"SELECT event_id::VARCHAR AS event_id, account, amount, unit, effective_at FROM {table}"
        ).pl()


def sqlite_rows(place: Path, source: Path) -> pl.DataFrame:
    """That design keeps no unit or time, so those two are fetched from the record that its lineage names."""
    query = "SELECT CAST(event_id AS TEXT), account, amount, lineage.record FROM lineage JOIN source USING (event_id)"
    with closing(sqlite3.connect(place / "rows.sqlite")) as database:
        held = pl.DataFrame(
            database.execute(query).fetchall(), ["event_id", "account", "amount", "record"], orient="row"
        )
    cells = pl.read_csv(source, infer_schema=False, glob=False).select("unit", "effective_at")
    return held.hstack(cells[held["record"] - 1])


def reconcile_peer(bench: Bench, name: str, subject: str, place: Path, work: Workload) -> None:
    frames = [sqlite_rows(place, work.paths[0])] if subject == "sqlite" else list(peer_rows(subject, place))
    sums = import_module(PEERS[subject]).totals(place)
    totals = pl.DataFrame(sums, ["account", "period", "total"], orient="row")
    # Peers keep sums and no counts, so each count is taken from their rows.
    time = pl.col("effective_at")
    month = time.str.head(7) if subject == "sqlite" else time.dt.date().dt.month_start()
    counts = pl.concat(frames).group_by("account", period=month).len("records")
    counts = counts.with_columns(pl.col("period").cast(pl.String).str.head(7))
    totals = totals.join(counts, on=["account", "period"], how="left")
    bench.reconciliations[name] = reconcile(work.expected, frames, totals, private=True)


def run_adapted(bench: Bench, name: str, subject: str, place: Path, work: Workload) -> list[float]:
    """Any subject of the fault bench: its `deliver` is timed, and its `read` is reconciled.

    A reading has no unit or time, so those two are fetched from the input.
    """
    commands = resolve(subject).as_command()
    paths = {"place": place, "file": work.paths[0], "contract": work.contract_file}
    measured = timed_command(commands.words("deliver", paths), commands.folder)
    read = subprocess.run(commands.words("read", paths), cwd=commands.folder, capture_output=True, text=True)
    try:
        events = json.loads(read.stdout)["versions"]["v1"]["events"]
    except (ValueError, KeyError, TypeError):
        raise LabError(f"{subject} gave no reading with a version v1: {read.stderr[-500:]}") from None
    rows = [(str(id), account, as_amount(amount)) for id, account, amount in events]
    held = pl.DataFrame(rows, {"event_id": pl.String, "account": pl.String, "amount": pl.Int64}, orient="row")
    cells = pl.read_csv(work.paths[0], infer_schema=False, glob=False).select("event_id", "unit", "effective_at")
    held = held.join(cells, "event_id", how="left")
    months = held.group_by("account", period=pl.col("effective_at").str.head(7))
    totals = months.agg(total=pl.col("amount").sum(), records=pl.len())
    bench.reconciliations[name] = reconcile(work.expected, held, totals, private=True)
    return measured


def run_once(bench: Bench, name: str, subject: str, work: Workload) -> list[float]:
    if subject == FLOOR:
        return timed([HASH, work.paths[0]])
    place = bench.place()
    if subject in PEERS:
        module = "lab.trials.subjects.duckdb_export" if (subject, work.corpus.ids) == ("duckdb", "none") else None
        measured = timed([LOAD, module or PEERS[subject], place, work.paths[0], work.corpus.ids])
        reconcile_peer(bench, name, subject, place, work)
    elif is_adapted(subject):
        measured = run_adapted(bench, name, subject, place, work)
    else:
        measured = timed([INGEST, "ingest", work.contract_file, *work.paths, "--store", place])
        bench.reconcile_store(name, Store(place), work.expected)
    shutil.rmtree(place)
    return measured


def side_by_side(bench: Bench, entrants: Mapping[str, Corpus], rounds: int) -> pl.DataFrame:
    """Each round runs every entrant once, starting with a different one. A name that is no subject's runs `lab ingest`.

    A peer that is not installed has nulls.
    """
    names, rows = list(entrants), []
    order = [(turn, names[(turn + step) % len(names)]) for turn in range(rounds) for step in range(len(names))]
    for turn, subject in bench.progress(order, ", ".join(names)):
        corpus = entrants[subject]
        name = f"{subject}, {corpus.records:,} {corpus.ids} ids, run {len(bench.reconciliations) + 1}"
        measured = [None] * 3 if missing(subject) else run_once(bench, name, subject, bench.workload(corpus))
        rows.append((corpus.ids, turn + 1, subject, corpus.records, *measured))
    return pl.DataFrame(rows, RUNS, orient="row")


def paired(runs: pl.DataFrame) -> pl.DataFrame:
    """A row for each round, with each subject's seconds, nanoseconds a record and peak memory."""
    runs = runs.with_columns(s="wall_s", ns=pl.col("wall_s") * 1e9 / pl.col("records"), mib="peak_mib")
    wide = runs.pivot("subject", index=["ids", "round"], values=["s", "ns", "mib"])
    return wide.rename(lambda name: "_".join(reversed(name.split("_", 1))))


def against(runs: pl.DataFrame, peers: Sequence[str]) -> pl.DataFrame:
    """The time of `lab` over each peer's in the same round on the same records, and which of the two is faster."""
    ours = runs.filter(subject="lab").select("ids", "records", "round", lab_s="wall_s")
    pairs = runs.filter(pl.col("subject").is_in(peers)).join(ours, ["ids", "records", "round"], maintain_order="left")
    table = ratios.summarised(pairs.rename({"subject": "peer"}), "lab_s", "wall_s", ["peer", "records", "ids"])
    return table.with_columns(faster=ratios.faster(pl.lit("lab"), pl.col("peer")))


def summary(runs: pl.DataFrame) -> pl.DataFrame:
    wall = pl.col("wall_s")
    figures = {
        "median_s": wall.median(),
        "least_s": wall.min(),
        "most_s": wall.max(),
        "cpu_s": pl.col("cpu_s").median(),
    }
    grouped = runs.group_by("ids", "records", "subject", maintain_order=True)
    return grouped.agg(runs=wall.count(), **figures, peak_mib=pl.col("peak_mib").median()).with_columns(
        pl.col(pl.Float64).round(2)
    )
