"""What the pack of a value says about itself."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import polars as pl
from msgspec import Meta, Struct

from lab.pipeline.derived.stored import Definition

FORMAT = 1
DESCRIPTION = "value.json"

# A pack may be a stranger's, so a name that becomes a path cannot leave it.
Name = Annotated[str, Meta(pattern=r"\A[a-z]+/\w[\w.-]*\Z")]


class PackedFile(Struct):
    """One supplied file. `set_aside` has, by outcome, the numbers of its valid records that were not used."""

    file: str
    batch: str
    sha256: str
    path: Name
    contract: Name
    set_aside: dict[str, list[int]]
    decisions: list[dict[str, Any]]


class PackedInput(Struct):
    feed: str
    version: str
    contract: Name
    deliveries: list[PackedFile]


class PackedRun(Struct):
    """A calculation. Its `definition` names other runs, which come before it in the pack."""

    id: str
    source: Name
    definition: Definition
    inputs: dict[str, PackedInput]


class ValuePack(Struct):
    """Either rows of the last of `runs`, or a `total` of one feed. rows.parquet has the value, and `rows` shows it."""

    format: int
    subject: str
    where: dict[str, str]
    commit: int
    rows: list[dict[str, str]]
    caveats: list[str]
    runs: list[PackedRun] = []
    output: str = ""
    total: PackedInput | None = None

    @property
    def inputs(self) -> list[PackedInput]:
        return [self.total] if self.total else [used for run in self.runs for used in run.inputs.values()]


@dataclass
class Checked:
    """`accounts` says what became of each file's records, and `unconfirmed` which were left out on the pack's word."""

    problems: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    value: ValuePack | None = None
    accounts: list[dict[str, Any]] = field(default_factory=list)


def shown(rows: pl.DataFrame) -> list[dict[str, str]]:
    return [
        {name: "" if cell is None else str(cell) for name, cell in row.items()} for row in rows.iter_rows(named=True)
    ]


def total_row(total: object, count: int) -> pl.DataFrame:
    return pl.DataFrame({"total": [None if total is None else str(total)], "records": [count]})
