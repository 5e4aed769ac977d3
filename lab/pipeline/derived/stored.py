"""One stored run of a calculation: its entry, its files, and the inputs that it pinned."""

from collections.abc import Iterable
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
from lab.store.entries import Calculated
from lab.store.ledger import BEHIND
from lab.store.state import State

Parameter: TypeAlias = str | int | bool


class Definition(msgspec.Struct):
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
        inner = (each for each, _ in run.inner.values())
        found |= {run.timezone} if run.definition.timezone_named else zones_of(run.views.values(), inner)
    return found


class Stored:
    """A run's entry and files. One that is not stored yet is given its `source`, `definition` and `tables`."""

    def __init__(self, context: Context, entry: Calculated) -> None:
        self.context, self.entry = context, entry
        self.id, self.name, self.pinned, self.inputs = entry.id, entry.name, entry.pinned, entry.inputs
        self.tables: dict[str, pl.DataFrame] = {}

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
        if self.tables or runs(state, self.name)[-1].id != self.id:
            return []
        moved = []
        for source, name in self.followed.items():
            if source in self.inner:
                read = self.inner[source][0]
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
        for source, used in self.views.items():
            latest, picks[source] = View.of(self.context, then, used.feed), {"feed": used.feed}
            if used.version.name != latest.version.name:
                picks[source]["version"] = used.version.name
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

    @cached_property
    def source(self) -> str:
        return self.context.files.read(self.entry.retained["source"]).decode()

    @cached_property
    def definition(self) -> Definition:
        return msgspec.json.decode(self.context.files.read(self.file("definition")), type=Definition)

    def names(self, kind: str) -> list[str]:
        return [key.partition("/")[2] for key in self.tables or self.entry.payloads if key.startswith(f"{kind}/")]

    def output_name(self, name: str | None) -> str:
        """By default the only output, or the one named `result`."""
        names = self.names("output")
        name = name or (names[0] if len(names) == 1 else "result")
        if name not in names:
            raise LabError(f"{self.id} has no output {name}; choose one of {', '.join(names)}")
        return name

    def file(self, key: str) -> str:
        if purged := self.purged:
            raise Refused(f"{self.id} was removed with its records: {'; '.join(purged)}")
        return self.entry.payloads[key]

    def read(self, key: str) -> pl.DataFrame:
        return self.tables[key] if self.tables else segments.read(self.context.files, self.file(key))

    def output(self, name: str | None = None) -> pl.DataFrame:
        return self.read(f"output/{self.output_name(name)}")

    @cached_property
    def views(self) -> dict[str, View]:
        """The inputs that are feeds, as they were pinned."""
        then, views = self.context.ledger.as_of(self.pinned), {}
        for source in self.definition.inputs:
            used = self.inputs[source]
            views[source] = View.of(self.context, then, used.feed, used.version, used.publication)
        return views

    @cached_property
    def inner(self) -> dict[str, tuple["Stored", str]]:
        """The inputs that are calculations: each one's run, and the name of its output."""
        state, read = self.context.state, self.definition.results
        return {source: (Stored(self.context, runs(state, run)[0]), output) for source, (run, output) in read.items()}

    def with_inner(self) -> dict[str, "Stored"]:
        """Every run that it read, directly or not, and last itself; by the prefix that their `inputs` have in its."""
        each_read = ((source, run.with_inner()) for source, (run, _) in self.inner.items())
        return {f"{source}/{prefix}": run for source, found in each_read for prefix, run in found.items()} | {"": self}

    def all_views(self) -> dict[str, View]:
        """Every one of its `inputs`, those of the calculations that it read included."""
        return {prefix + name: view for prefix, run in self.with_inner().items() for name, view in run.views.items()}
