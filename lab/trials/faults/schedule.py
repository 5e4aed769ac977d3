"""A schedule is a line of text: `deliver a; deliver b kill@7; read; deliver b`.

Each action is an operation, perhaps a target, and perhaps `fault@where`. An operation passes numbered points: 0 before
it starts, one before each system call that changes its folder or locks a file there, and `ack` once it is done but has
not said so. `rename` and `commit` stand for the point just after the first of those. A request to a server is a
point too, and `r3` is the third.
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from lab.errors import LabError

EVENT_FILES = (
    *("a", "b", "c", "late", "copy", "twice", "wide", "quoted", "reused"),
    *("conflict", "contested", "invalid", "truncated", "miscounted"),
)
OTHERS = tuple(f"other{number}" for number in range(1, 41))  # `deliver others` delivers each in turn
PUBLICATIONS = ("p", "q")
CORRECTIONS = {"a": "corrected", "copy": "corrected", "invalid": "mended"}  # the file that supersedes each
DEFAULT_SIZE = 300

# What each operation may name. The last four are the bench's own; the rest are methods of the subject.
OPERATIONS: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("deliver", "submit", "release", "discard", "withdraw", "purge"), EVENT_FILES),
    "supersede": tuple(CORRECTIONS),
    "publish": PUBLICATIONS,
    **dict.fromkeys(("replay", "export", "calculate", "analyse", "query"), ()),
    **dict.fromkeys(("sweep", "dispatch", "work", "recover", "audit", "backup", "restore"), ()),
    "read": (),
    "wake": (),
    "flush": (),
    "damage": None,
}

# Each fault, and the family under which a subject may promise to withstand it.
FAULTS = {
    "kill": "kill",
    "power": "power",
    "tear": "power",
    "full": "disk",
    "stays-full": "disk",
    "eio": "disk",
    "stays-eio": "disk",
    "quota": "disk",
    "watch": "reader",
    "pause": "pause",
    "race": "race",
    "rush": "race",
    "duplicate": "notification",
    "reorder": "notification",
    "drop": "notification",
    "lose-request": "network",
    "lose-answer": "network",
    "delay": "network",
    "crash": "server",
    "flip": "flip",
    "tamper": "artifact",
    "cut-telemetry": "telemetry",
    "stall-telemetry": "telemetry",
}
FAMILIES = {
    "repeat": "repeated delivery",
    "order": "overlapping, out-of-order files",
    "reuse": "new records under an old file name",
    "invalid": "invalid record",
    "conflict": "changed payload",
    "truncation": "truncated delivery",
    "kill": "SIGKILL",
    "acknowledgement": "lost acknowledgement",
    "disk": "full disk, I/O error",
    "power": "power loss",
    "aftermath": "power loss soon after a crash",
    "reader": "concurrent reader",
    "race": "racing writers",
    "pause": "paused writer",
    "notification": "notification faults",
    "artifact": "changed artifact",
    "flip": "flipped bit",
    "telemetry": "telemetry down",
    "network": "broken connection",
    "server": "server killed",
}
OF_SERVERS = ("network", "server")
OWN_PARTS = {"notification", "artifact", "telemetry"}  # faults of parts that a pipeline need not have
_ONLY_ON = {
    **dict.fromkeys(("race", "rush"), "wake"),
    **dict.fromkeys(("flip", "tamper"), "damage"),
    **dict.fromkeys(("duplicate", "reorder", "drop"), "dispatch"),
}
_POINT = r"r?[0-9]{1,9}|ack|work|rename|commit"
_WHERE = {
    "kill": _POINT + "|[0-9]{1,7}ms",
    "watch": f"{_POINT}|all",
    **dict.fromkeys(("power", "tear", "pause", "crash"), _POINT),
    **dict.fromkeys(("lose-request", "lose-answer", "delay"), "r[0-9]{1,9}"),
    **dict.fromkeys(("full", "stays-full", "eio", "stays-eio", "quota", "race", "flip"), "[0-9]{1,9}"),
}


class Action(NamedTuple):
    operation: str
    target: str = ""
    fault: str = ""
    at: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.operation, self.target, self.fault + (self.at and f"@{self.at}"))))

    @property
    def plain(self) -> "Action":
        return Action(self.operation, self.target)

    @property
    def file(self) -> str:
        """The delivery that it sends, if any."""
        if self.operation == "supersede":
            return CORRECTIONS[self.target]
        return self.target if self.operation in ("deliver", "submit", "publish") else ""


LONG_HISTORY = tuple(Action("deliver", name) for name in OTHERS)


def sent_as(file: str) -> str:
    """The name under which a subject gets a file."""
    return "a.csv" if file == "reused.csv" else file


class Supply(NamedTuple):
    """Where deliveries come from: the corpus, with `size` records in each, or the user's own contract and files."""

    size: int = DEFAULT_SIZE
    contract: str | None = None
    files: tuple[str, ...] = ()

    @classmethod
    def chosen(cls, size: int | None, contract: str | None, files: Sequence[str]) -> "Supply":
        if files and not contract:
            raise LabError("your own files need their --contract")
        if contract and size is not None:
            raise LabError("--size is for the corpus; your own files are delivered whole")
        return cls(DEFAULT_SIZE if size is None else size, contract or None, tuple(files))

    @property
    def options(self) -> list[str]:
        """As a command takes it."""
        if self.contract:
            return ["--contract", self.contract, *(word for file in self.files for word in ("--file", file))]
        return ["--size", str(self.size)] * (self.size != DEFAULT_SIZE)


CORPUS = Supply()


class Schedule(NamedTuple):
    """`seed` draws the deliveries and every choice within a fault. `origin` says how the schedule was found."""

    actions: tuple[Action, ...]
    seed: int = 0
    origin: str = "written"
    supply: Supply = CORPUS

    def __str__(self) -> str:
        return "; ".join(map(str, self.actions)).replace("; ".join(map(str, LONG_HISTORY)), "deliver others")

    @property
    def files(self) -> set[str]:
        """The deliveries that it names."""
        actions = (action for action in self.actions if action.fault != "flip")
        return {name for action in actions for name in (action.file, action.target) if name}


def parse(text: str, seed: int = 0, origin: str = "written", supply: Supply = CORPUS) -> Schedule:
    actions: tuple[Action, ...] = ()
    for words in filter(None, map(str.split, text.split(";"))):
        actions += LONG_HISTORY if words == ["deliver", "others"] else (_action(words),)
    if not actions:
        raise LabError("the schedule is empty; one looks like 'deliver a; deliver b kill@7; read; deliver b'")
    return Schedule(actions, seed, origin, supply)


def _action(words: list[str]) -> Action:
    def refuse(problem: str) -> LabError:
        return LabError(f"in the action {' '.join(words)!r}: {problem}")

    def known(word: str, kind: str, names: list[str]) -> str:
        if word not in names:
            raise refuse(f"expected {kind} ({', '.join(get_close_matches(word, names) or names)}), found {word!r}")
        return word

    rest = iter(words)
    operation = known(next(rest), "an operation", list(OPERATIONS))
    targets = OPERATIONS[operation]
    target = next(rest, "") if targets != () else ""
    if targets:
        known(target, "a file", list(targets))
    fault, _, at = next(rest, "").partition("@")
    if next(rest, None):
        raise refuse("an action takes one fault at most")
    if fault or operation == "damage":
        own = operation in ("read", "wake", "flush", "damage")
        fitting = [name for name in FAULTS if _ONLY_ON.get(name, None if own else operation) == operation]
        if not fitting:
            raise refuse(f"{operation} takes no fault")
        known(fault, f"a fault that fits {operation}", fitting)
    if not re.fullmatch(_WHERE.get(fault, ""), at):
        raise refuse(f"what follows @ must match {_WHERE[fault]}" if fault in _WHERE else "nothing here takes an @")
    return Action(operation, target, fault, at)
