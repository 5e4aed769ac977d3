"""Calculations: steps over whole feeds as of one commit, stored with their source, inputs and lineage."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import Required, TypeAlias, TypedDict

import msgspec
import polars as pl

from lab.errors import ContractError, Damaged, LabError, NotFound, Refused
from lab.lineage import Lineage, Options, Run
from lab.lineage.authored import build, load_function, source_of
from lab.lineage.engine import execute, holds
from lab.lineage.graph import StepInfo
from lab.lineage.links import OUTCOMES, packed, unpacked
from lab.lineage.steps import Step
from lab.pipeline.calendar import MaxAge, require_fresh_view
from lab.pipeline.context import Context
from lab.pipeline.derived.inputs import described, outdated
from lab.pipeline.display import COUNT, FLAG, TEXT, TIME, Shown, as_json, notices, table
from lab.pipeline.results.explain import reread, with_raw
from lab.pipeline.results.selection import Where, equal
from lab.pipeline.results.view import ORIGIN, View
from lab.pipeline.versions import Interpreter
from lab.store import segments
from lab.store.entries import AnyEntry, Calculated
from lab.store.state import State

Parameter: TypeAlias = str | int | bool

# A transformation may make several rows of one record; `_nth` tells them apart.
IDENTITY = ("_batch", "_record", "_nth")
NTH = pl.int_range(pl.len()).over("_batch", "_record").alias("_nth")


class Definition(msgspec.Struct, frozen=True):
    """How the retained source was called, and the steps that it then ran."""

    function: str
    parameters: dict[str, Parameter]
    inputs: list[str]
    steps: list[StepInfo] = []

    def build(self, source: str) -> list[Step]:
        return build(partial(load_function(source, self.function), **self.parameters), self.function, self.inputs)


@dataclass(repr=False)
class CalculationExplanation(Shown):
    calculation: str
    source: str  # SHA-256 of the steps' source; `Calculation.source` has the text
    commit: int
    inputs: list[str]
    caveats: list[str]
    purged: list[str]
    count: int | None = None
    artifacts: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)  # the files that these artifacts were sent to mend
    proved: bool | None = None
    rows: pl.DataFrame | None = None
    records: pl.DataFrame | None = None


def caveats_of(state: State, entry: Calculated) -> list[str]:
    return [*entry.caveats, *outdated(state, entry), *entry.notes]


class Calculation:
    """One stored run. Nothing that the store takes in later changes it; only a purge of its records removes it."""

    def __init__(self, context: Context, entry: Calculated) -> None:
        self._context, self._entry = context, entry
        self.id, self.name, self.pinned = entry.id, entry.name, entry.pinned
        self.inputs = entry.inputs

    @property
    def caveats(self) -> list[str]:
        """What the result lacked when it was made, and what has been corrected since."""
        return caveats_of(self._context.ledger.refresh(), self._entry)

    @property
    def source(self) -> str:
        return self._context.files.read(self._entry.retained["source"]).decode()

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self._definition.parameters

    @property
    def purged(self) -> list[str]:
        """The purges that took this result with them."""
        state = self._context.ledger.refresh()
        return [
            f"{batch.received.file} (batch {batch.id} of {batch.feed.name}) was purged by {batch.purged.actor}: "
            f"{batch.purged.reason}"
            for batch in (state.batches[name] for name in self._entry.batches)
            if batch.purged
        ]

    @property
    def outputs(self) -> dict[str, pl.DataFrame]:
        return {name: self._read(f"output/{name}") for name in self._names("output")}

    @property
    def result(self) -> pl.DataFrame:
        """The only output, or the one named `result`."""
        return self.output()

    def output(self, name: str | None = None) -> pl.DataFrame:
        return self._read(f"output/{self._output(name)}")

    @property
    def dead_letters(self) -> dict[str, pl.DataFrame]:
        return {name: self._read(f"dead/{name}") for name in self._names("dead")}

    @property
    def lineage(self) -> Lineage:
        """Health, drawing and the rest, with each input's rows as items."""
        tables = {step: partial(self._links, step) for step in self._names("links")}
        return Lineage(self._definition.steps, tables)

    def outcomes(self) -> pl.DataFrame:
        """The one outcome of each row of each input, with the record that it came from."""
        found, lineage = [], self.lineage
        for source in self.inputs:
            origin = self._read(f"origin/{source}").select(batch="_batch", record="_record", line="_line")
            ends = lineage.outcomes(source).drop("source", "item")
            found.append(origin.select(pl.lit(source).alias("input"), pl.all()).hstack(ends))
        return pl.concat(found)

    def reached(self, source: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
        """The result rows that records of one input's batch reached; for one that reached none, where it stopped."""
        origin = self._read(f"origin/{source}").with_row_index("item").filter(_batch=batch)
        if records is not None:
            origin = origin.filter(pl.col("_record").is_in(pl.Series(records, dtype=pl.Int64).implode()))
        ends = self.lineage.reached(source, origin["item"]).join(origin, on="item")
        ends = ends.select(pl.col("outcome", "step", "detail").cast(pl.String), record="_record", row="row").unique()
        ends = ends.filter((pl.col("outcome") == "emitted") == (pl.col("outcome") == "emitted").any().over("record"))
        rows = [
            frame.select(step=pl.lit(name), row=pl.row_index(), values=as_json(frame.columns))
            for name, frame in self.outputs.items()
        ]
        ends = ends.join(pl.concat(rows), on=["step", "row"], how="left").with_columns(pl.col("row").cast(pl.Int64))
        return ends.select("record", "outcome", "step", "detail", "row", "values").sort(pl.all())

    def explain(
        self,
        where: Where,
        *,
        output: str | None = None,
        summary: bool = False,
        raw: bool = False,
        prove: bool = False,
    ) -> CalculationExplanation:
        """The records behind the result rows that match; with `prove`, those rows recomputed from their bytes alone."""
        entry = self._entry
        answer = CalculationExplanation(
            self.id, entry.retained["source"], self.pinned, described(entry), self.caveats, self.purged
        )
        if answer.purged and not prove:
            return answer
        output = self._output(output)
        result = self._read(f"output/{output}")
        chosen = result.with_columns(equal(where, result.schema).alias("_chosen"))["_chosen"].arg_true()
        if chosen.is_empty():
            raise NotFound(f"no row of {self.id} matches {' '.join(f'{k}={v}' for k, v in where.items())}")
        behind = self.lineage.contributors(output, chosen)
        state = self._context.ledger.as_of(self.pinned)
        views, origins = {}, {}
        for source, used in self.inputs.items():
            origins[source] = self._read(f"origin/{source}").with_columns(NTH)[behind.filter(source=source)["item"]]
            view = View.of(self._context, state, used.feed, used.version, used.publication)
            views[source] = view.only(set(origins[source]["_batch"].unique()))
        answer.rows, answer.count = result[chosen], behind.height
        batches_used = (state.batches[part.batch] for view in views.values() for part in view.parts)
        answer.artifacts = list(dict.fromkeys(batch.received.artifact for batch in batches_used))
        answer.corrections = [said for view in views.values() for said in view.corrections()]
        if not summary:
            listed = [frame for name, view in views.items() for frame in _listed(name, view, origins[name], raw=raw)]
            answer.records = pl.concat(listed)
        if prove:
            given = {source: _from_bytes(view, origins[source]) for source, view in views.items()}
            end = next(end for end in self._definition.build(self.source) if end.name == output)
            if not holds(execute([end], Options(), given).result, answer.rows):
                raise Damaged(
                    f"the retained steps, given only the {answer.count:,} records named, do not give these rows of "
                    f"{self.id} again. A step that reads a clock, a file or other state cannot be recomputed."
                )
            answer.proved = True
        return answer

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), *([] if self.purged else map(repr, self.outputs.values()))])

    def _repr_html_(self) -> str:
        frames = [] if self.purged else [frame._repr_html_() for frame in self.outputs.values()]
        return f"<pre>{escape(chr(10).join(self._heading()))}</pre>{''.join(frames)}"

    def _heading(self) -> list[str]:
        return [f"{self.id}, as of commit {self.pinned}", *described(self._entry), *self.caveats, *self.purged]

    @cached_property
    def _definition(self) -> Definition:
        return msgspec.json.decode(self._context.files.read(self._file("definition")), type=Definition)

    def _names(self, kind: str) -> list[str]:
        return [key.partition("/")[2] for key in self._entry.payloads if key.startswith(f"{kind}/")]

    def _output(self, name: str | None) -> str:
        names = self._names("output")
        name = name or (names[0] if len(names) == 1 else "result")
        if name not in names:
            raise LabError(f"{self.id} has no output {name}; choose one of {', '.join(names)}")
        return name

    def _file(self, key: str) -> str:
        if purged := self.purged:
            raise Refused(f"{self.id} was removed with its records: {'; '.join(purged)}")
        return self._entry.payloads[key]

    def _read(self, key: str) -> pl.DataFrame:
        return segments.read(self._context.files, self._file(key))

    def _links(self, step: str) -> pl.LazyFrame:
        return unpacked(segments.scan(self._context.files, self._file(f"links/{step}")))


def _listed(source: str, view: View, origin: pl.DataFrame, *, raw: bool) -> list[pl.DataFrame]:
    rows = view.traced().with_columns(NTH).join(origin, on=IDENTITY, how="semi", maintain_order="left")
    if rows.height != origin.height:
        raise Damaged(f"the lineage names {origin.height:,} rows of {view.feed}, and only {rows.height:,} are there")
    named = {
        "input": pl.lit(source),
        "feed": pl.lit(view.feed),
        "output_version": pl.lit(view.version.name),
        "publication": pl.lit(view.publication, pl.Int64),
    }
    values = as_json([name for name in rows.columns if name not in (*ORIGIN, *IDENTITY)])
    frames = []
    for part in view.parts:
        frame = rows.filter(_batch=part.batch).select(**named, **view.lineage(part), values=values)
        frames.append(with_raw(view.context, frame, part.reading) if raw else frame)
    return frames


def _from_bytes(view: View, origin: pl.DataFrame) -> pl.DataFrame:
    """The input rows that `origin` names, parsed and transformed again from the artifacts."""
    interpreter, shape = Interpreter(view.contract), view.shape()
    frames = [shape]
    for part in view.parts:
        records = reread(view.context, part.reading, origin.filter(_batch=part.batch)["_record"])
        rows = interpreter.run(records)[0].with_columns(_batch=pl.lit(part.batch)).with_columns(NTH)
        frames.append(rows.join(origin, on=IDENTITY, how="semi", maintain_order="left").select(shape.columns))
    return pl.concat(frames).drop("_record", "_line")


class Pick(TypedDict, total=False):
    """One input. By default, the feed's current version and latest publication at the pinned commit."""

    feed: Required[str]
    version: str
    publication: int
    effective_on: date
    received_by: datetime
    max_age: MaxAge  # refuse if the data is older now, or with "calendar" if a later delivery is overdue


Steps: TypeAlias = Callable[..., object] | str | Path
Inputs: TypeAlias = Mapping[str, str | Pick]


def calculate(
    context: Context,
    name: str,
    steps: Steps,
    inputs: Inputs,
    parameters: Mapping[str, Parameter],
    state: State,
    options: Options | None,
) -> Calculation:
    """Run the steps over `state`. If nothing differs from the latest run under this name, that run is returned."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LabError(f"{name!r} cannot name a calculation: use up to 64 letters, digits, dots, - and _")
    if name in context.state.feeds:
        raise LabError(f"{name} is a feed; give the calculation another name")
    if odd := [key for key, value in parameters.items() if not isinstance(value, Parameter)]:
        raise LabError(f"parameter {odd[0]} must be text, an integer or a boolean, so that it is retained exactly")
    text, function = read_steps(steps)
    picks = input_picks(text, function, inputs, parameters)
    pinned, views = state.head, {source: view_of(context, state, pick) for source, pick in picks.items()}
    definition = Definition(function, dict(parameters), list(views))
    ends = definition.build(text)

    def store() -> Calculated:
        traced = {source: view.traced() for source, view in views.items()}
        run = execute(ends, options or Options(), {source: frame.drop(ORIGIN) for source, frame in traced.items()})
        if unused := [source for source in views if source not in run.sources]:
            raise ContractError(f"{function} takes {unused[0]} and no result depends on it; leave it out")
        tables = {f"origin/{source}": frame.select(ORIGIN) for source, frame in traced.items()}
        tables |= {f"output/{output}": frame for output, frame in run.outputs.items()}
        tables |= {f"dead/{step}": frame for step, frame in run.dead_letters.items()}
        tables |= {f"links/{step}": packed(links()).collect() for step, links in run.tables.items()}
        ran = msgspec.structs.replace(definition, steps=list(run.steps.values()))
        payloads = {key: segments.write(context.files, frame.rechunk()) for key, frame in tables.items()}
        entry = Calculated(
            id="",
            name=name,
            pinned=pinned,
            inputs={source: view.as_input() for source, view in views.items()},
            batches=tuple(dict.fromkeys(part.batch for view in views.values() for part in view.retained)),
            caveats=(*(caveat for view in views.values() for caveat in view.gaps), *losses(run)),
            notes=tuple(note for view in views.values() for note in (*view.waiting, *view.left_out())),
            payloads=payloads | {"definition": context.files.put(msgspec.json.encode(ran))},
            retained={"source": context.files.put(text.encode())},
        )

        def decide(latest: State) -> list[AnyEntry]:
            nonlocal entry
            earlier = runs(latest, name)
            last = earlier[-1] if earlier and earlier[-1].id not in latest.purged else None
            if last and last == msgspec.structs.replace(entry, id=last.id, pinned=last.pinned):
                entry = last
                return []
            entry = msgspec.structs.replace(entry, id=f"{name}@{len(earlier) + 1}")
            return [entry]

        context.ledger.commit(decide)
        return entry

    made = Calculation(context, context.storage.persist(store))
    for caveat in made.caveats:
        notices.warning(caveat)
    return made


def read_steps(steps: Steps) -> tuple[str, str]:
    """The source to retain, and the name of the function in it."""
    if not isinstance(steps, str | Path):
        return source_of(steps), steps.__name__
    if isinstance(steps, str) and "def calculate" in steps:
        return steps, "calculate"
    if "\n" in str(steps):
        raise ContractError("the source must define a function called calculate")
    try:
        return Path(steps).read_text(encoding="utf-8-sig"), "calculate"
    except (OSError, UnicodeDecodeError) as error:
        raise ContractError(f"the steps in {steps} cannot be read: {error}") from None


def input_picks(text: str, function: str, inputs: Inputs, parameters: Mapping[str, Parameter]) -> dict[str, Pick]:
    """Each argument of the function that is no parameter is an input: by default, the feed of that name."""
    arguments = inspect.signature(load_function(text, function)).parameters
    if unknown := [name for name in (*inputs, *parameters) if name not in arguments]:
        raise ContractError(f"{function} has no argument {unknown[0]}; it has {', '.join(arguments)}")
    if both := inputs.keys() & parameters.keys():
        raise LabError(f"{min(both)} is given both as an input and as a parameter")
    picks: dict[str, Pick] = {}
    for name, argument in arguments.items():
        if name in inputs or (name not in parameters and argument.default is argument.empty):
            given = inputs.get(name, name)
            picks[name] = {"feed": given} if isinstance(given, str) else {"feed": name} | given
            if odd := picks[name].keys() - Pick.__annotations__.keys():
                raise LabError(f"input {name} has no setting {min(odd)}; it has {', '.join(Pick.__annotations__)}")
    return picks


def view_of(context: Context, state: State, pick: Pick) -> View:
    chosen = (pick.get("version"), pick.get("publication"), pick.get("effective_on"), pick.get("received_by"))
    view = View.of(context, state, pick["feed"], *chosen)
    view.require_publication()
    if "max_age" in pick:
        require_fresh_view(view, state, pick["max_age"])
    return view


def losses(run: Run) -> list[str]:
    """Rows that a step lost, as opposed to those it was meant to leave out."""
    if not any(step.kind in ("apply", "queue") for step in run.steps.values()):
        return []
    return [
        f"{step[outcome]:,} rows ended as {outcome} at step {step['step']}, and are not in the result."
        for step in run.health().iter_rows(named=True)
        for outcome in OUTCOMES[1:4]
        if step[outcome]
    ]


def runs(state: State, name: str | None = None) -> list[Calculated]:
    """Stored calculations, oldest first: all, those with a name, or the one with an id such as `value@2`."""
    stored = (entry for entry in state.derived.values() if isinstance(entry, Calculated))
    return [entry for entry in stored if name in (None, entry.name, entry.id)]


def find(context: Context, state: State, name: str) -> Calculation:
    if not (found := runs(state, name)):
        known = ", ".join(entry.id for entry in runs(state)) or "none"
        raise NotFound(f"no calculation is called {name}; this store has {known}", calculation=name)
    return Calculation(context, found[-1])


def listing(state: State) -> pl.DataFrame:
    rows = [
        {
            "calculation": entry.id,
            "name": entry.name,
            "pinned": entry.pinned,
            "inputs": "; ".join(described(entry)),
            "purged": entry.id in state.purged,
            "stored_at": commit.at,
            "source": entry.retained["source"],
            "caveats": " ".join(caveats_of(state, entry)) or None,
        }
        for commit, entry in state.log(Calculated)
    ]
    run = {"calculation": TEXT, "name": TEXT, "pinned": COUNT, "inputs": TEXT}
    return table(rows, **run, purged=FLAG, stored_at=TIME, source=TEXT, caveats=TEXT)


REACHED = pl.Schema(
    {"calculation": TEXT, "input": TEXT, "output_version": TEXT, "record": COUNT}
    | {"outcome": TEXT, "step": TEXT, "detail": TEXT, "row": COUNT, "values": TEXT}
)


def reached(context: Context, feed: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
    """What some records of a batch, or all, came to in every stored calculation that read them.

    Outcome `emitted` names a result: its output (`step`), `row`, and `values` as JSON. A record that reached none has
    the outcome and step at which its trail stopped. A calculation that was purged has one row, with outcome `purged`.
    """
    found = [REACHED.to_frame()]
    for entry in runs(context.ledger.refresh()):
        calculation = Calculation(context, entry)
        for source, used in entry.inputs.items():
            if used.feed == feed and batch in used.batches:
                ends = pl.DataFrame({"outcome": ["purged"]})
                if not calculation.purged:
                    ends = calculation.reached(source, batch, records)
                named = {"calculation": entry.id, "input": source, "output_version": used.version}
                found.append(ends.with_columns(**{name: pl.lit(value) for name, value in named.items()}))
    return pl.concat(found, how="diagonal")
