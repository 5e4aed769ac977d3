"""The oracle at benchmark sizes: one pass in bounded memory, over files in which no key occurs twice.

A line that is valid and already in its one spelling is hashed and summed as bytes. Any other goes through the ordinary
reader, so this module adds no rule of its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, BinaryIO

from lab.trials.oracle.reading import FeedReader, Unreadable
from lab.trials.oracle.tally import SEPARATOR, Groups, Tally, add, digest

BLOCK_BYTES = 1 << 17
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
    if column["type"] not in SPELT or set(column) - {"type", "one_of", "required"}:
        raise Unreadable("The streaming oracle reads only unconstrained text, integers, dates and timestamps.")
    if "one_of" not in column:
        return SPELT[column["type"]]
    plain = [str(each) for each in column["one_of"] if re.fullmatch(SPELT[column["type"]], str(each))]
    return f"(?:{'|'.join(map(re.escape, plain)) or '(?!)'})"


def _blocks(file: BinaryIO, share: int, shares: int) -> Iterator[bytes]:
    """The whole lines of one share of what is left of the file."""
    first, size = file.tell(), file.seek(0, 2)
    edges = []
    for edge in (share + 1, share):
        file.seek(first - 1 + (size - first) * edge // shares)
        file.readline()
        edges.append(file.tell())
    while (left := edges[0] - file.tell()) > 0:
        block = file.read(min(left, BLOCK_BYTES) - 1) + file.readline()
        yield block.removesuffix(b"\n") + b"\n"


def _tally_share(work: tuple[str | Path, Path, int, int]) -> Tally:
    contract, path, share, shares = work
    feed = FeedReader(contract)
    names, timed = list(feed.columns), feed.totals.get("period", {})
    if feed.file and set(feed.file) <= {"date_order", "decimal"} and feed.mode == "events" and not feed.transforms:
        return _tally_slowly(feed, path, share, shares)
    if feed.file or feed.mode != "events" or feed.transforms or feed.zone.key != "UTC":
        raise Unreadable(
            "The streaming oracle reads only event feeds in UTC, with a plain layout and no transformation."
        )
    if timed.get("every") not in PERIOD_WIDTHS or feed.columns[feed.totals["sum"]]["type"] != "integer":
        raise Unreadable("The streaming oracle needs a total of integers by day, month or year.")
    spelt_lines = re.compile(f"(?:{','.join(map(_pattern, feed.columns.values()))}\n)*+".encode())
    header = ",".join(names).encode() + b"\n"
    width = PERIOD_WIDTHS[timed["every"]]

    events = hashed = 0
    sums: defaultdict[tuple[bytes, ...], list[int]] = defaultdict(lambda: [0, 0])
    totals: Groups = {}
    with path.open("rb") as file:
        if file.readline(len(header)) != header:
            raise Unreadable("The streaming oracle needs the contract's columns, in order, as the first line.")
        for block in _blocks(file, share, shares):
            spelt, others = _separate(block, spelt_lines)
            if others:
                rest = _tally_lines(feed, header + others, totals)
                events, hashed = events + rest.events, hashed + rest.digest
            lines = spelt.replace(b",", SEPARATOR.encode()).splitlines()
            events, hashed = events + len(lines), hashed + digest(lines)
            cells = spelt.replace(b"\n", b",").split(b",")[:-1]
            column = {name: cells[place :: len(names)] for place, name in enumerate(names)}
            periods = [cell[:width] for cell in column[timed["column"]]]
            groups = zip(*(column[name] for name in feed.totals.get("by", [])), periods, strict=True)
            for pair, amount in zip(map(sums.__getitem__, groups), map(int, column[feed.totals["sum"]]), strict=True):
                pair[0] += 1
                pair[1] += amount
    for parts, (count, total) in sums.items():
        add(totals, tuple(map(bytes.decode, parts)), count, total)
    return replace(Tally.of(feed, []), events=events, digest=hashed, totals=totals, lines=None)


def _tally_slowly(feed: FeedReader, path: Path, share: int, shares: int) -> Tally:
    """For a file with other spellings, and a line for each record."""
    events = hashed = 0
    totals: Groups = {}
    with path.open("rb") as file:
        header = file.readline()
        for block in _blocks(file, share, shares):
            some = _tally_lines(feed, header + block, totals)
            events, hashed = events + some.events, hashed + some.digest
    return replace(Tally.of(feed, []), events=events, digest=hashed, totals=totals, lines=None)


def _tally_lines(feed: FeedReader, data: bytes, totals: Groups) -> Tally:
    """Goes through the ordinary reader, and also adds to `totals`."""
    tally = Tally.of(feed, [row.record for row in feed.read(data) if row.record is not None])
    for group, (count, total) in tally.totals.items():
        add(totals, group, count, total)
    return tally


def _separate(block: bytes, spelt_lines: re.Pattern[bytes]) -> tuple[bytes, bytes]:
    """The lines that match, and the others."""
    spelt, others, start = [], [], 0
    while start < len(block):
        run = spelt_lines.match(block, start)
        assert run is not None, "the pattern matches no lines too"
        start = block.find(b"\n", run.end()) + 1 or len(block)
        spelt.append(run.group())
        others.append(block[run.end() : start])
    return b"".join(spelt), b"".join(others)
