"""What happened in one trial, in the order the bench saw it. A history holds observations and no verdict."""

import shlex
from typing import Literal

from msgspec import Struct

from lab.trials.faults.schedule import Schedule, parse
from lab.trials.faults.workload import Row


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class View(Record, frozen=True):
    """One output version, publication or export, as a subject reports it. None means that it cannot tell."""

    events: list[Row]
    totals: dict[str, int] | None = None
    receipts: list[tuple[int, str | None, int | None]] | None = None  # event, file, record
    rule: str | None = None


class Reading(Record, frozen=True):
    """Everything a subject can say about itself at one moment."""

    versions: dict[str, View]
    publications: list[View] = []
    exports: list[View] = []
    attempts: list[str] | None = None  # the file of each
    repeats: list[tuple[str, int]] | None = None  # a file, and how many records one delivery of it repeated
    refused: list[str] | None = None
    retained: list[str] | None = None  # the files whose bytes are stored
    mark: int | None = None  # names this moment, for `recall`


class Entry(Record, frozen=True):
    """`action` indexes the schedule; one past its end is the closing reading.

    An operation has a `start`, then a `reply`, an `error` or a `death`. A `fault` is written when one really fires.
    """

    action: int
    kind: Literal["start", "fault", "reply", "error", "death", "reading", "unreadable", "recalled"]
    text: str = ""
    point: int | None = None
    worked: int = 0  # how often the operation had begun to interpret a file
    reading: Reading | None = None


class History(Record, frozen=True):
    subject: str
    origin: str
    schedule: str
    seed: int
    promises: list[str]
    files: dict[str, str]
    entries: list[Entry]

    @property
    def planned(self) -> Schedule:
        return parse(self.schedule, self.seed, self.origin)

    @property
    def command(self) -> str:
        return shlex.join(["lab", "trial", self.subject, self.schedule, "--seed", str(self.seed)])
