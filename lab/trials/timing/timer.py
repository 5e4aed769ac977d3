"""The one timer: of a call, of a whole process, and of several of those side by side."""

import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import polars as pl

from lab.errors import LabError

# A child's peak memory starts at its parent's, so the timed process gets a small parent of its own.
STOPWATCH = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
peak_mib = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
status or print("", time.perf_counter() - start, used.ru_utime + used.ru_stime, peak_mib, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    """What was not measured is None."""

    wall_s: float | None = None
    cpu_s: float | None = None
    peak_mib: float | None = None
    result: Any = None  # what the call returned, or the process printed


def call(action: Callable[..., object], *arguments: object, **options: object) -> Timing:
    wall, cpu = time.perf_counter(), time.process_time()
    result = action(*arguments, **options)
    return Timing(time.perf_counter() - wall, time.process_time() - cpu, None, result)


def process(*words: object, folder: str | None = None) -> Timing:
    """Start-up and exit are in the time. The output goes to a file, so that no reader sets the pace."""
    os.sync()  # so that no run pays for the writes of the one before
    with TemporaryFile("w+", encoding="utf-8") as output:
        command = [sys.executable, "-S", "-c", STOPWATCH, *map(str, words)]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, cwd=folder)
        output.seek(0)
        if done.returncode:
            raise LabError(f"a timed process exited {done.returncode}: {output.read(500)}{done.stderr[-500:]}")
        wall_s, cpu_s, peak_mib = map(float, done.stderr.split()[-3:])
        return Timing(wall_s, cpu_s, peak_mib, output.read())


def side_by_side(sides: Mapping[str, Callable[[], Timing]], rounds: Iterable[int]) -> pl.DataFrame:
    """A row for each round, with SIDE_s, SIDE_cpu_s and SIDE_mib. The sides take turns to go first.

    A side is a function that prepares its work, times it with `call` or `process`, and checks the result.
    """
    names, rows = list(sides), []
    for number in rounds:
        gc.collect()
        os.sync()
        first = number % len(names)
        measured = {name: sides[name]()[:3] for name in names[first:] + names[:first]}
        rows.append([number + 1, *(value for name in names for value in measured[name])])
    columns = {f"{name}_{measure}": pl.Float64 for name in names for measure in ("s", "cpu_s", "mib")}
    return pl.DataFrame(rows, {"round": pl.Int64, **columns}, orient="row")
