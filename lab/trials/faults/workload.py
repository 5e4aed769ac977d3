"""The deliveries of a trial: a few records each, so that a failure can be read by eye."""

import json
from pathlib import Path
from random import Random
from typing import NamedTuple

HEADER = "event_id,account,amount,unit,effective_at\n"


class Row(NamedTuple):
    event_id: int
    account: str
    amount: int


def deliveries(seed: int) -> dict[str, str]:
    """File names and contents. The seed draws the values; each file's role is fixed.

    `b` repeats one event of `a` and has lower ids. `conflict` changes an amount of `a`, after a good record.
    `truncated` is cut between records, and `miscounted` is whole under a control file that is wrong.
    `p` and `q` are successive snapshots of one collection.
    """
    random = Random(seed)
    amounts = random.sample(range(1, 1000), 30)

    def line(event_id: int, amount: object = None) -> str:
        account, month = "AB"[event_id % 2], 1 + event_id % 3 // 2
        return f"{event_id},{account},{amount or amounts[event_id]},EUR,2026-0{month}-15T10:20:30Z\n"

    def file(*lines: int | str) -> str:
        return HEADER + "".join(line(item) if isinstance(item, int) else item for item in lines)

    return {
        "a.csv": file(*random.sample([5, 6, 7], 3)),
        "b.csv": file(*random.sample([1, 2, 6], 3)),
        "c.csv": file(8, 9),
        "conflict.csv": file(10, line(7, amounts[7] + 1000)),
        "invalid.csv": file(11, line(12, "twelve")),
        "truncated.csv": file(13, 14),
        "truncated.json": json.dumps({"records": 4}),
        "miscounted.csv": file(17, 18),
        "miscounted.json": json.dumps({"records": 1}),
        "p.csv": file(20, 21),
        "q.csv": file(20, line(21, amounts[22]), 23),
    }


def rows(text: str) -> list[Row] | None:
    """A delivery's records, or None if one is invalid."""
    cells = [line.split(",") for line in text.splitlines()[1:]]
    return [Row(int(c[0]), c[1], int(c[2])) for c in cells] if all(c[2].isdigit() for c in cells) else None


def write(files: dict[str, str], folder: Path) -> None:
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
