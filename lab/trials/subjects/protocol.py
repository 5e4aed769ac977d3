"""What a pipeline must offer to be put on trial, and how a subject's name is resolved."""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

from lab.errors import LabError
from lab.trials.faults.schedule import FAMILIES, OPERATIONS, Schedule

SHIPPED = {
    "lab": "ours:Ours",
    "duckdb": "duckdb_plain:PlainDuckDB",
    "sqlite": "sqlite_rows:SqliteRows",
    "dlt": "dlt_merge:DltMerge",
    "delta": "delta_merge:DeltaMerge",
}
EXTRAS = {"dlt": "dlt", "delta": "deltalake"}
NEEDS_STEPS = ("power", "tear", "full", "stays-full", "eio", "stays-eio", "race")


class Subject(Protocol):
    """A class with these members. Each further operation of a schedule is an optional method of the same name."""

    promises: tuple[str, ...]
    """The families of faults that it claims to withstand."""

    def __init__(self, place: Path) -> None:
        """Open the pipeline whose state lies under `place`, which starts empty. Called anew in each process."""

    def deliver(self, file: Path) -> str:
        """Load a file, and acknowledge it by returning "applied" or "refused". Raising leaves the outcome open."""

    def read(self) -> dict[str, Any]:
        """What a user would see now, in the shape of `lab.trials.faults.history.Reading`."""


class Description(NamedTuple):
    promises: tuple[str, ...]
    operations: frozenset[str]
    stepped: bool  # whether all its durable steps are made from Python, where the bench can see them

    def lacks(self, schedule: Schedule) -> str | None:
        for action in schedule.actions:
            if action.operation not in {*self.operations, "wake", "damage"}:
                return f"it has no {action.operation}"
            midway = action.fault == "pause" and action.at != "0"
            if (action.fault in NEEDS_STEPS or midway) and not self.stepped:
                return f"{action.fault} needs to see its durable steps, and it is not `stepped`"
            if action.fault.endswith("telemetry") and "telemetry" not in self.promises:
                return "it says nothing of telemetry"
        return None


def missing(name: str) -> str | None:
    """Why a shipped subject cannot run here, if it cannot."""
    return f"{EXTRAS[name]} is not installed" if name in EXTRAS and not find_spec(EXTRAS[name]) else None


@cache
def load(name: str) -> Any:
    """A shipped name, `broken/NAME`, `file.toml` for commands, `file.py:Class` or `module:Class`."""
    home, _, member = name.rpartition(":")
    if reason := missing(name):
        raise LabError(f"{reason}; it comes with the `peers` extra")
    if name in SHIPPED:
        return resolve_name(f"lab.trials.subjects.{SHIPPED[name]}")
    if name.endswith(".toml"):
        return resolve_name("lab.trials.subjects.command:from_file")(Path(name))
    if name.startswith("broken/"):
        return resolve_name("lab.trials.subjects.broken:named")(name)
    if home.endswith(".py"):
        if member not in (members := runpy.run_path(home)):
            raise LabError(f"{home} defines no {member}")
        return members[member]
    if home:
        return resolve_name(name)
    raise LabError(f"expected one of {', '.join(SHIPPED)}, broken/NAME, FILE.toml, FILE.py:CLASS or MODULE:CLASS")


def describe(subject: Any) -> Description:
    if absent := [member for member in ("promises", "deliver", "read") if not hasattr(subject, member)]:
        raise LabError(f"it has no {absent[0]}")
    if unknown := [promise for promise in subject.promises if promise not in FAMILIES]:
        raise LabError(f"it promises {unknown[0]!r}, which is none of {', '.join(FAMILIES)}")
    operations = frozenset(name for name in (*OPERATIONS, "recall", "files") if hasattr(subject, name))
    return Description(tuple(subject.promises), operations, getattr(subject, "stepped", False))
