"""Reading a stored calculation: its result, its lineage, and the records and bytes behind any of its values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from html import escape
from typing import TypeAlias

import msgspec
import polars as pl

from lab.errors import Damaged, LabError, NotFound, Refused
from lab.lineage import Lineage, Options
from lab.lineage.authored import build, load_function
from lab.lineage.engine import execute, holds
from lab.lineage.graph import StepInfo
from lab.lineage.links import unpacked
from lab.lineage.steps import Step
from lab.pipeline.context import Context
from lab.pipeline.display import Shown
from lab.pipeline.results.explain import reread, with_raw
from lab.pipeline.results.selection import Where, equal
from lab.pipeline.results.view import View
from lab.pipeline.versions import Interpreter
from lab.store import segments
from lab.store.entries import Calculated

Parameter: TypeAlias = str | int | bool

ORIGIN = ("_batch", "_attempt", "_record", "_line")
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
    proved: bool | None = None
    rows: pl.DataFrame | None = None
    records: pl.DataFrame | None = None


def described(entry: Calculated) -> list[str]:
    return [
        f"{source} = {used.feed} {used.version}" + (f" publication {used.publication}" if used.publication else "")
        for source, used in entry.inputs.items()
    ]


class Calculation:
    """One stored run. Nothing that the store takes in later changes it; only a purge of its records removes it."""

    def __init__(self, context: Context, entry: Calculated) -> None:
        self._context, self._entry = context, entry
        self.id, self.name, self.pinned = entry.id, entry.name, entry.pinned
        self.inputs, self.caveats = entry.inputs, list(entry.caveats)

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
            f"{batch.received.file} (batch {batch.id} of {batch.received.feed}) was purged by {batch.purged.actor}: "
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
            wanted = set(origins[source]["_batch"].unique())
            views[source] = replace(view, parts=[part for part in view.parts if part.batch in wanted])
        answer.rows, answer.count = result[chosen], behind.height
        batches_used = (state.batches[part.batch] for view in views.values() for part in view.parts)
        answer.artifacts = list(dict.fromkeys(batch.received.artifact for batch in batches_used))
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


def as_json(columns: Sequence[str]) -> pl.Expr:
    """Inputs and outputs differ in their columns, so rows of several share one column as JSON text."""
    return pl.struct(columns).struct.json_encode()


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
