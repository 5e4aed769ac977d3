"""The oracle at benchmark sizes: one pass in bounded memory, over files in which no key occurs twice.

A line that is valid and already in its one spelling is hashed and summed as bytes. Any other goes through the ordinary
reader, so this module adds no rule of its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from lab.trials.oracle.reading import FeedReader, Unreadable
from lab.trials.oracle.tally import SEPARATOR, Groups, Tally, add, digest

BLOCK_BYTES = 1 << 17
NOTHING = "(?!)"  # a pattern that never matches
PERIOD_WIDTHS = {"day": 10, "month": 7, "year": 4}
# 29 February is left to the ordinary reader, which knows the leap years.
DAY = r"[2-8]\d\d\d-(?:(?:0[1-9]|1[0-2])-(?:1\d|0[1-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
SPELT = {
    "text": r"[!#-+\--~]++",
    "integer": r"(?:-?[1-9]\d{0,17}+|0)",
    "date": DAY,
    "timestamp": DAY + r"T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\dZ",
}


def tally_files(contract: str | Path, paths: Iterable[str | Path], workers: int = 1) -> Tally:
    """Tally every valid record of these files, as if all were applied.

    Telling whether a key repeats would take memory for every key, so the caller answers for that: a corpus with no
    planted duplicates or conflicts has none. With several `workers`, a calling script needs a `__main__` guard.
    """
    shares = [(contract, Path(path), share, workers) for path in paths for share in range(workers)]
    nothing = Tally.of(FeedReader(contract), [])
    if workers == 1:
        return sum(map(_tally_share, shares), nothing)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        return sum(pool.map(_tally_share, shares), nothing)


def _pattern(column: dict[str, Any]) -> str:
    """For the cells that are valid and in their one spelling. It matches none of a column with other constraints."""
    spelt = SPELT.get(column["type"], NOTHING) if set(column) <= {"type", "one_of", "required"} else NOTHING
    if "one_of" not in column:
        return spelt
    plain = [re.escape(str(each)) for each in column["one_of"] if re.fullmatch(spelt, str(each))]
    return f"(?:{'|'.join(plain) or NOTHING})"


def _tally_share(work: tuple[str | Path, Path, int, int]) -> Tally:
    """Of every so many blocks of a file that has a header and then a line for each record."""
    contract, path, share, shares = work
    feed = FeedReader(contract)
    if set(feed.file) - {"date_order", "decimal"} or feed.mode != "events" or feed.transforms:
        raise Unreadable("The streaming oracle reads only event feeds with a plain layout and no transformation.")
    names, timed = list(feed.columns), feed.totals.get("period", {})
    width = PERIOD_WIDTHS.get(timed.get("every"))

    events = hashed = 0
    sums: defaultdict[tuple[bytes, ...], list[int]] = defaultdict(lambda: [0, 0])
    totals: Groups = {}
    with path.open("rb") as file:
        header = file.readline()
        is_in_order = header == ",".join(names).encode() + b"\n" and not feed.file
        sums_as_bytes = width and feed.zone.key == "UTC" and feed.columns[feed.totals["sum"]]["type"] == "integer"
        line = ",".join(map(_pattern, feed.columns.values())) if is_in_order and sums_as_bytes else NOTHING
        spelt_lines = re.compile(f"(?m)^((?:{line}\n)++)".encode())
        for block in islice(iter(lambda: file.read(BLOCK_BYTES) + file.readline(), b""), share, None, shares):
            parts = spelt_lines.split(block)
            if others := b"".join(parts[::2]):
                rest = Tally.of(feed, [row.record for row in feed.read(header + others) if row.record is not None])
                events, hashed = events + rest.events, hashed + rest.digest
                for group, (count, total) in rest.totals.items():
                    add(totals, group, count, total)
            if not (spelt := b"".join(parts[1::2])):
                continue
            lines = spelt.replace(b",", SEPARATOR.encode()).splitlines()
            events, hashed = events + len(lines), hashed + digest(lines)
            cells = spelt.replace(b"\n", b",").split(b",")[:-1]
            column = {name: cells[place :: len(names)] for place, name in enumerate(names)}
            periods = [cell[:width] for cell in column[timed["column"]]]
            groups = zip(*(column[name] for name in feed.totals.get("by", [])), periods, strict=True)
            for pair, amount in zip(map(sums.__getitem__, groups), map(int, column[feed.totals["sum"]]), strict=True):
                pair[0] += 1
                pair[1] += amount
    for spelt_group, (count, total) in sums.items():
        add(totals, tuple(map(bytes.decode, spelt_group)), count, total)
    return replace(Tally.of(feed, []), events=events, digest=hashed, totals=totals, lines=None)
