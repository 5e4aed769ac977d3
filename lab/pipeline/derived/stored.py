"""One stored run of a calculation: its entry, its files, and the records that its rows came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

import msgspec
import polars as pl

from lab.errors import LabError, Refused
from lab.lineage.graph import StepInfo
from lab.pipeline.context import Context
from lab.pipeline.derived.inputs import Pick, decoded, is_pinned, outdated
from lab.pipeline.results.view import View
from lab.store import segments
from lab.store.entries import Calculated, Input
from lab.store.ledger import BEHIND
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
    # Release 0.2.0 recorded none of the following.
    duckdb: str | None = None  # the version that ran a query
    timezone: str | None = None  # that a query ran in
    timezone_named: bool = False  # as opposed to being that of its feeds
    picks: dict[str, Any] | None = None  # each input as it was asked for
    as_of: bool = False  # whether it was asked for as of a commit or a time
    records: dict[str, int] = {}  # of each feed; in a partial version they may grow while its batches stay the same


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
            is_followed = not (self.definition.as_of or is_pinned((self.definition.picks or {})[source]))
            notes += [*inner.entry.notes, *(inner.behind_notice if is_followed else ())]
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


def records_in(view: View) -> int:
    return sum(part.counts.accepted for part in view.parts)


def zones_of(views: Iterable[View], results: Iterable["Stored"]) -> set[str]:
    """The time zones of the feeds that have timestamps. A run has the one named for it, or else its inputs'."""
    found = {view.contract.timezone for view in views if pl.Datetime in view.shape().dtypes}
    for run in results:
        made = run.definition
        inner = (run.inner(source)[0] for source in made.results)
        found |= {run.timezone} if made.timezone_named else zones_of(map(run.view, made.inputs), inner)
    return found


class Stored:
    """A run's entry and files. With a `draft`, the run is only in memory, and is read from there."""

    def __init__(self, context: Context, entry: Calculated, draft: UncommittedRun | None = None) -> None:
        self.context, self.entry, self._draft = context, entry, draft
        self.id, self.name, self.pinned, self.inputs = entry.id, entry.name, entry.pinned, entry.inputs

    @property
    def caveats(self) -> list[str]:
        """What the result lacked when it was made, what has been corrected since, and whether it is behind."""
        corrected = outdated(self.context.ledger.refresh(), self.entry)
        restored = [BEHIND] if self.context.ledger.behind() else []
        return [*restored, *self.entry.caveats, *corrected, *self.entry.notes, *self.behind_notice]

    @property
    def behind(self) -> list[str]:
        """The inputs that have moved on since. Only the latest run of a name can be behind, and no pinned input is."""
        state = self.context.ledger.refresh()
        if self._draft or runs(state, self.name)[-1].id != self.id:
            return []
        moved = []
        for source, name in self.followed.items():
            if source in self.definition.results:
                read = self.inner(source)[0]
                has_moved = runs(state, name)[-1].id != read.id or bool(read.behind)
            else:
                now = View.of(self.context, state, name)
                has_moved = now.as_input() != self.inputs[source]
                has_moved |= self.definition.records.get(source) not in (None, records_in(now))
            moved += [name] if has_moved else []
        return list(dict.fromkeys(moved))

    @property
    def behind_notice(self) -> list[str]:
        moved = ", ".join(self.behind)
        return [f"{self.id} is behind {moved}; `lab refresh {self.name}` runs it again."] if moved else []

    @property
    def followed(self) -> dict[str, str]:
        """For each input that was not pinned, the feed or calculation whose latest rows it stands for."""
        picks = {} if self.purged or self.as_of else self.picks
        return {source: pick["feed"] for source, pick in picks.items() if not is_pinned(pick)}

    @property
    def as_of(self) -> int | None:
        """The commit that it was asked for as of, if any. Where that was not recorded, one that was not the latest."""
        if self.definition.picks is None:
            return self.pinned if self.pinned + 1 < self.context.state.derived_in[self.id].number else None
        return self.pinned if self.definition.as_of else None

    @cached_property
    def picks(self) -> dict[str, Pick]:
        """Each input as it was asked for. Where that was not recorded, one that was not the latest counts as pinned."""
        if self.definition.picks is not None:
            return {source: decoded(pick) for source, pick in self.definition.picks.items()}
        then, picks = self.context.ledger.as_of(self.pinned), dict[str, Pick]()
        for source in self.definition.inputs:
            used = self.inputs[source]
            latest, picks[source] = View.of(self.context, then, used.feed), {"feed": used.feed}
            if used.version != latest.version.name:
                picks[source]["version"] = used.version
            if used.publication and used.publication != latest.publication:
                picks[source]["publication"] = used.publication
        for source, (run, _) in self.definition.results.items():
            name = run.partition("@")[0]
            picks[source] = {"feed": name if "@" not in source and runs(then, name)[-1].id == run else run}
        return picks

    @property
    def timezone(self) -> str:
        return self.definition.timezone or "UTC"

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

    def views(self) -> dict[str, View]:
        """Every one of its `inputs`, those of the calculations that it read included."""
        found = {source: self.view(source) for source in self.definition.inputs}
        for source in self.definition.results:
            found |= {f"{source}/{own}": view for own, view in self.inner(source)[0].views().items()}
        return found

    def sources(self) -> list[str]:
        """Its own source, and that of each calculation that it read."""
        return [self.source, *(text for source in self.definition.results for text in self.inner(source)[0].sources())]


@dataclass
class Contributors:
    """What went into some result rows. For each input, `origins` has its view and the IDENTITY of those rows."""

    origins: dict[str, tuple[View, pl.DataFrame]]
    proves: Callable[[], bool]
    notes: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # the inputs that chose rows, and so may be in no value


def float_note(column: str) -> str:
    return f"{column} went through a float, so it is approximate."
