"""The deliveries of a trial: drawn from the corpus and laid out to expose mistakes, or the user's own."""

import csv
import io
import json
from functools import lru_cache
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lab.errors import LabError
from lab.trials import corpus
from lab.trials.faults.history import Event, Id, Workload, as_amount, as_id, as_text
from lab.trials.faults.schedule import CORPUS, OTHERS, Supply
from lab.trials.oracle import Record, Unreadable
from lab.trials.oracle.reading import FeedReader

SIZES = range(3, 100_001)
CONTRACT = "contract.toml"
ACCOUNTS = 7
STRETCHES = 11  # of the corpus, each as long as a delivery and eight months in time
# Neighbours that a double cannot tell apart. The amounts of an account, and of all together, add up within 64 bits.
WIDE = ((2**53, 2**53 + 1), (2**53 + 1, 2**62 + 1), (2**63 - 2, -(2**62) - 3), (2**63 - 1, 2**31))
QUOTED = ("Mill, Dale & Sons", 'The "Crown" Inn', "O'Neill", "Zo\u00eb", "Zoe", "\u0141\u00f3d\u017a")

Cells = list[str]  # event_id, account, amount, unit, effective_at


class Inbox(NamedTuple):
    files: dict[str, bytes]  # the deliveries, their control files and the contract, by file name
    workload: Workload


def deliveries(seed: int, supply: Supply = CORPUS) -> Inbox:
    if supply.contract:
        try:
            given = tuple((Path(file).name, Path(file).read_bytes()) for file in supply.files)
            return _own(Path(supply.contract).read_text("utf-8-sig"), given)
        except (OSError, ValueError, KeyError, Unreadable) as error:
            raise LabError(f"the bench cannot tell what these files should give: {error}") from None
    if supply.size not in SIZES:
        raise LabError(f"--size must be from {SIZES[0]} to {SIZES[-1]:,} records")
    return _drawn(seed, supply.size)


def _cells(source: corpus.Corpus) -> list[Cells]:
    with TemporaryDirectory() as folder:
        return [line.split(",") for line in source.write(folder).paths[0].read_text().splitlines()[1:]]


@lru_cache(32)
def _drawn(seed: int, size: int) -> Inbox:
    """The seed draws the values, and each file's role is fixed. docs/your-pipeline.md lists the roles."""
    source = corpus.Corpus(STRETCHES * size, seed=seed % 2**64, accounts=ACCOUNTS, per_year=size * 3 // 2)
    lines = _cells(source)
    b, a, c, late, twice, conflict, contested, invalid, truncated, miscounted, p = (
        lines[start : start + size] for start in range(0, len(lines), size)
    )
    some = max(1, size // 10)

    def changed(cells: Cells, by: int = 1000) -> Cells:
        return [*cells[:2], str(int(cells[2]) + by), *cells[3:]]

    # Equal payloads under different ids: within a file, and across files on either side of it.
    a[1][1:], b[0][1:], c[0][1:] = a[0][1:], a[0][1:], a[-1][1:]
    for cells, early in zip(late, b[1:], strict=False):
        cells[4] = early[4]
    repeated = [a[0], *Random(seed).sample(a[2:-1], some - 1)]
    dropped = repeated[1:2] or a[1:2]
    corrected = [changed(cells, 2000) if cells in [*repeated, a[-1]] else cells for cells in a if cells not in dropped]
    files = {
        "a": Random(seed).sample(a, size),
        "b": Random(seed).sample(b[:-some] + repeated, size),
        "c": c,
        "late": late,
        "twice": [*twice[:-1], twice[0]],
        "conflict": [*conflict[:-1], changed(a[-1])],
        "contested": [*contested[:-1], changed(a[-1])],
        "corrected": [*corrected, b[-1]],
        "invalid": [*invalid[:-1], [*invalid[-1][:2], "twelve", *invalid[-1][3:]]],
        "mended": invalid,
        "truncated": truncated[:-1],
        "miscounted": miscounted,
        "p": p[:-1],
        "q": [changed(p[0]), *p[1:]],
    }
    following = iter(_cells(source.part(len(lines) + 1, len(OTHERS) * some + size + len(QUOTED) + len(WIDE))))
    files |= {name: list(islice(following, some)) for name in OTHERS}
    files["reused"] = list(islice(following, size))
    files["quoted"] = [[cells[0], account, *cells[2:]] for account, cells in zip(QUOTED, following, strict=False)]
    files["wide"] = [[str(id), cells[1], str(n), *cells[3:]] for (id, n), cells in zip(WIDE, following, strict=True)]
    files["copy"] = files["a"][::-1]
    controls = {"truncated": size, "miscounted": size - 1}

    written = {CONTRACT: source.contract().encode()}
    written |= {f"{name}.json": json.dumps({"records": records}).encode() for name, records in controls.items()}
    events: dict[str, list[Event] | None] = {}
    for name, rows in files.items():
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        written[f"{name}.csv"] = corpus.HEADER + text.getvalue().encode()
        events[name] = None if name == "invalid" else [(int(row[0]), row[1], int(row[2])) for row in rows]
    return Inbox(written, Workload(events, list(controls)).shared())


@lru_cache(4)
def _own(contract: str, given: tuple[tuple[str, bytes], ...]) -> Inbox:
    """Good files become `a`, `b` and `c` in turn. One that must be refused becomes `invalid` or `conflict`."""
    feed = FeedReader(contract)
    if not feed.key or not feed.totals or feed.replaces or feed.transforms:
        raise ValueError("the contract needs a key and totals, and can have neither a transformation nor `replace`")
    suffix = "".join(Path(given[0][0]).suffixes[-1:]) if given else ""
    written, events = {CONTRACT: contract.encode()}, dict[str, list[Event] | None]()
    known: dict[Id, Record] = {}
    for name, content in given:
        rows = [row.record for row in feed.read(content)]
        records = [record for record in rows if record is not None]
        listed = [_event(feed, record) for record in records]
        claims = {event[0]: record for event, record in zip(listed, records, strict=True)}
        conflicts = [event for event in listed if known.get(event[0], claims[event[0]]) != claims[event[0]]]
        if len(records) < len(rows) or len(set(listed)) > len(claims):
            role = "invalid"
        elif conflicts:
            role = "conflict"
            if all(_event(feed, known[event[0]]) == event for event in conflicts):
                raise ValueError(f"{name} changes an event in a column that a reading does not show")
        else:
            role = next((role for role in "abc" if role not in events), "c")
            known |= claims
        if role in events or not rows:
            raise ValueError(f"{name} is empty or one too many: give up to three good files, and one of each bad kind")
        if role in ("invalid", "conflict") and feed.tolerates(1, len(rows)):
            raise ValueError(f"{name} has failed records, which this contract may set aside")
        written[role + suffix], events[role] = content, None if role == "invalid" else listed
    if "b" not in events:
        raise ValueError("give at least two files that the contract accepts")
    return Inbox(written, Workload(events, suffix=suffix).shared())


def _event(feed: FeedReader, record: Record) -> Event:
    key, account = ([record[name] for name in names] for names in (feed.key, feed.totals.get("by", [])))
    return as_id(key), as_text(account), as_amount(record[feed.totals["sum"]])
