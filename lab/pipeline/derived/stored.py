"""One stored run of a calculation: its entry, its files, and the records that its rows came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import msgspec
import polars as pl

from lab.errors import LabError, Refused
from lab.lineage.graph import StepInfo
from lab.pipeline.context import Context
from lab.pipeline.derived.inputs import outdated
from lab.pipeline.results.view import View
from lab.store import segments
from lab.store.entries import Calculated, Input
from lab.store.state import State

Parameter: TypeAlias = str | int | bool


class Definition(msgspec.Struct, frozen=True):
    """How the retained source was run."""

    function: str  # in Python source; SQL has none
    parameters: dict[str, Parameter]
    inputs: list[str]  # those that are feeds
    steps: list[StepInfo] = []
    language: Literal["python", "sql"] = "python"
    results: dict[str, tuple[str, str]] = {}  # inputs that are another calculation's: its id, and which output
    duckdb: str | None = None  # the version that ran a query; release 0.2.0 did not record it


@dataclass
class UncommittedRun:
    """A run that is not stored yet. Of `tables`, those under `output/` are its results."""

    source: str
    definition: Definition
    views: dict[str, View]
    tables: dict[str, pl.DataFrame]
    caveats: list[str] = field(default_factory=list)
    read: dict[str, "Stored"] = field(default_factory=dict)

    def entry(self, name: str, pinned: int) -> Calculated:
        """The inputs of a calculation that this one read count as its own, so that a purge or a correction finds it."""
        views = self.views.values()
        inputs: dict[str, Input] = {source: view.as_input() for source, view in self.views.items()}
        batches = [part.batch for view in views for part in view.retained]
        caveats = [*(caveat for view in views for caveat in view.gaps), *self.caveats]
        notes = [note for view in views for note in (*view.waiting, *view.left_out())]
        for source, inner in self.read.items():
            inputs |= {f"{source}/{own}": used for own, used in inner.entry.inputs.items()}
            batches += inner.entry.batches
            caveats += [*inner.entry.caveats, *outdated(inner.context.ledger.as_of(pinned), inner.entry)]
            notes += inner.entry.notes
        return Calculated(
            id=name,
            name=name,
            pinned=pinned,
            inputs=inputs,
            batches=tuple(dict.fromkeys(batches)),
            caveats=tuple(dict.fromkeys(caveats)),
            notes=tuple(dict.fromkeys(notes)),
            payloads={},
        )


def runs(state: State, name: str | None = None) -> list[Calculated]:
    """Stored calculations, oldest first: all, those with a name, or the one with an id such as `value@2`."""
    stored = (entry for entry in state.derived.values() if isinstance(entry, Calculated))
    return [entry for entry in stored if name in (None, entry.name, entry.id)]


def caveats_of(state: State, entry: Calculated) -> list[str]:
    return [*entry.caveats, *outdated(state, entry), *entry.notes]


class Stored:
    """A run's entry and files. With a `draft`, the run is only in memory, and is read from there."""

    def __init__(self, context: Context, entry: Calculated, draft: UncommittedRun | None = None) -> None:
        self.context, self.entry, self._draft = context, entry, draft
        self.id, self.name, self.pinned, self.inputs = entry.id, entry.name, entry.pinned, entry.inputs

    @property
    def caveats(self) -> list[str]:
        """What the result lacked when it was made, and what has been corrected since."""
        return caveats_of(self.context.ledger.refresh(), self.entry)

    @property
    def purged(self) -> list[str]:
        """The purges that took this result with them."""
        state = self.context.ledger.refresh()
        return [
            f"{batch.received.file} (batch {batch.id} of {batch.feed.name}) was purged by {batch.purged.actor}: "
            f"{batch.purged.reason}"
            for batch in (state.batches[name] for name in self.entry.batches)
            if batch.purged
        ]

    @property
    def source(self) -> str:
        return self._draft.source if self._draft else self.context.files.read(self.entry.retained["source"]).decode()

    @cached_property
    def definition(self) -> Definition:
        if self._draft:
            return self._draft.definition
        return msgspec.json.decode(self.context.files.read(self.file("definition")), type=Definition)

    def names(self, kind: str) -> list[str]:
        keys = self._draft.tables if self._draft else self.entry.payloads
        return [key.partition("/")[2] for key in keys if key.startswith(f"{kind}/")]

    def output_name(self, name: str | None) -> str:
        """By default the only output, or the one named `result`."""
        names = self.names("output")
        name = name or (names[0] if len(names) == 1 else "result")
        if name not in names:
            raise LabError(f"{self.entry.id} has no output {name}; choose one of {', '.join(names)}")
        return name

    def file(self, key: str) -> str:
        if purged := self.purged:
            raise Refused(f"{self.entry.id} was removed with its records: {'; '.join(purged)}")
        return self.entry.payloads[key]

    def read(self, key: str) -> pl.DataFrame:
        return self._draft.tables[key] if self._draft else segments.read(self.context.files, self.file(key))

    def output(self, name: str | None = None) -> pl.DataFrame:
        return self.read(f"output/{self.output_name(name)}")

    def view(self, source: str) -> View:
        """An input as it was pinned."""
        used, state = self.entry.inputs[source], self.context.ledger.as_of(self.entry.pinned)
        return View.of(self.context, state, used.feed, used.version, used.publication)

    def inner(self, source: str) -> tuple["Stored", str]:
        """The run that an input is an output of, and that output's name."""
        run, output = self.definition.results[source]
        return Stored(self.context, runs(self.context.state, run)[0]), output


@dataclass
class Contributors:
    """What went into some result rows. For each input, `origins` has its view and the IDENTITY of those rows."""

    origins: dict[str, tuple[View, pl.DataFrame]]
    proves: Callable[[], bool]
    notes: list[str] = field(default_factory=list)


def float_note(column: str) -> str:
    return f"{column} went through a float, so it is approximate."
