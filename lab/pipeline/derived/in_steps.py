"""Calculations that are written as steps. Their lineage is captured as they run, and stored."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import msgspec
import polars as pl

from lab.errors import ContractError, LabError
from lab.lineage import Lineage, Options, Run
from lab.lineage.engine import holds
from lab.lineage.links import OUTCOMES, packed, unpacked
from lab.lineage.source_text import build, load_function
from lab.lineage.steps import Step
from lab.pipeline.context import Context
from lab.pipeline.derived.contributors import IDENTITY, NTH, from_bytes
from lab.pipeline.derived.inputs import Inputs, Pick, pick_of, view_of
from lab.pipeline.derived.stored import Contributors, Definition, Parameter, Stored, UncommittedRun, float_note
from lab.pipeline.results.view import ORIGIN, View
from lab.store import segments
from lab.store.state import State


def ends_of(source: str, definition: Definition) -> list[Step]:
    function = partial(load_function(source, definition.function), **definition.parameters)
    return build(function, definition.function, definition.inputs)


def run(
    context: Context,
    state: State,
    source: str,
    function: str,
    inputs: Inputs,
    parameters: dict[str, Parameter],
    options: Options | None,
) -> UncommittedRun:
    picks = _picks(source, function, inputs, parameters)
    views = {name: view_of(context, state, pick) for name, pick in picks.items()}
    definition = Definition(function, parameters, list(views), picks=dict(picks))
    ends = ends_of(source, definition)
    traced = {name: view.traced() for name, view in views.items()}
    ran = Run(ends, options, {name: frame.drop(ORIGIN) for name, frame in traced.items()})
    if unused := [name for name in views if name not in ran.sources]:
        raise ContractError(f"{function} takes {unused[0]} and no result depends on it; leave it out")
    tables = {f"origin/{name}": frame.select(ORIGIN) for name, frame in traced.items()}
    tables |= {f"output/{output}": frame for output, frame in ran.outputs.items()}
    tables |= {f"dead/{step}": frame for step, frame in ran.dead_letters.items()}
    tables |= {f"links/{step}": packed(links()).collect() for step, links in ran.tables.items()}
    definition = msgspec.structs.replace(definition, steps=list(ran.steps.values()))
    return UncommittedRun(source, definition, views, tables, _losses(ran))


def _picks(source: str, function: str, inputs: Inputs, parameters: Mapping[str, Parameter]) -> dict[str, Pick]:
    """Each argument of the function that is no parameter is an input: by default, the feed of that name."""
    arguments = inspect.signature(load_function(source, function)).parameters
    if unknown := [name for name in (*inputs, *parameters) if name not in arguments]:
        raise ContractError(f"{function} has no argument {unknown[0]}; it has {', '.join(arguments)}")
    if both := inputs.keys() & parameters.keys():
        raise LabError(f"{min(both)} is given both as an input and as a parameter")
    return {
        name: pick_of(name, inputs.get(name, name))
        for name, argument in arguments.items()
        if name in inputs or (name not in parameters and argument.default is argument.empty)
    }


def _losses(ran: Run) -> list[str]:
    """Rows that a step lost, as opposed to those it was meant to leave out."""
    if not any(step.kind in ("apply", "queue") for step in ran.steps.values()):
        return []
    return [
        f"{step[outcome]:,} rows ended as {outcome} at step {step['step']}, and are not in the result."
        for step in ran.health().iter_rows(named=True)
        for outcome in OUTCOMES[1:4]
        if step[outcome]
    ]


class InSteps:
    changed = miscalculated = None  # as InSql has them; the rules for steps have stayed the same

    def __init__(self, stored: Stored) -> None:
        self.stored = stored

    @cached_property
    def lineage(self) -> Lineage:
        tables = {step: partial(self._links, step) for step in self.stored.names("links")}
        return Lineage(self.stored.definition.steps, tables)

    def outcomes(self) -> pl.DataFrame:
        found = []
        for source in self.stored.entry.inputs:
            origin = self.stored.read(f"origin/{source}").select(batch="_batch", record="_record", line="_line")
            ends = self.lineage.outcomes(source).drop("source", "item")
            found.append(origin.select(pl.lit(source).alias("input"), pl.all()).hstack(ends))
        return pl.concat(found)

    def contributors(self, output: str, rows: pl.Series) -> Contributors:
        stored = self.stored

        def proves() -> bool:
            origins = self._origins(self.lineage.contributors(output, rows, proving=True))
            given = {source: from_bytes(*origin).drop(*IDENTITY, "_line") for source, origin in origins.items()}
            end = next(end for end in ends_of(stored.source, stored.definition) if end.name == output)
            return holds(Run([end], given=given).result, stored.output(output)[rows])

        notes = [float_note(column) for column in self.approximate(output)]
        return Contributors(self._origins(self.lineage.contributors(output, rows)), proves, notes)

    def _origins(self, items: pl.DataFrame) -> dict[str, tuple[View, pl.DataFrame]]:
        origins = {}
        for source in self.stored.entry.inputs:
            origin = self.stored.read(f"origin/{source}").with_columns(NTH).select(IDENTITY)
            origins[source] = self.stored.view(source), origin[items.filter(source=source)["item"]]
        return origins

    def reached(self, source: str, batch: str, records: Sequence[int] | pl.Series | None) -> pl.DataFrame:
        origin = self.stored.read(f"origin/{source}").with_row_index("item").filter(_batch=batch)
        if records is not None:
            origin = origin.filter(pl.col("_record").is_in(pl.Series(records, dtype=pl.Int64).implode()))
        ends = self.lineage.reached(source, origin["item"]).join(origin, on="item")
        words = pl.col("outcome", "step", "detail").cast(pl.String)
        return ends.select(pl.col("_record").alias("record"), words, pl.col("row").cast(pl.Int64))

    def approximate(self, output: str) -> list[str]:
        return [name for name, dtype in self.stored.output(output).schema.items() if dtype.is_float()]

    def _links(self, step: str) -> pl.LazyFrame:
        return unpacked(segments.scan(self.stored.context.files, self.stored.file(f"links/{step}")))
