"""Calculations that are written as steps. Their lineage is captured as they run, and stored."""

import inspect
from collections.abc import Mapping
from functools import cached_property, partial

import msgspec
import polars as pl

from lab.errors import ContractError, LabError
from lab.lineage import Lineage, Options, Run
from lab.lineage.engine import holds
from lab.lineage.links import OUTCOMES, packed, unpacked
from lab.lineage.source_text import build, load_function
from lab.lineage.steps import Step
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.contributors import IDENTITY, NTH, Contributors, float_note, from_bytes
from lab.pipeline.derived.inputs import Inputs, Pick, pick_of
from lab.pipeline.derived.stored import Parameter
from lab.pipeline.results.selection import among
from lab.pipeline.results.view import ORIGIN, View
from lab.store import segments
from lab.wording import counted


def picks_of(source: str, function: str, inputs: Inputs, parameters: Mapping[str, Parameter]) -> dict[str, Pick]:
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
        f"The result lacks {counted(step[outcome], 'row')} that ended as {outcome} at step {step['step']}."
        for step in ran.health().iter_rows(named=True)
        for outcome in OUTCOMES[1:4]
        if step[outcome]
    ]


class StepsCalculation(Calculation):
    def compute(self, options: Options | None) -> None:
        traced = {name: view.traced() for name, view in self.views.items()}
        ran = Run(self._sinks(), options, {name: frame.drop(ORIGIN) for name, frame in traced.items()})
        if unused := [name for name in traced if name not in ran.sources]:
            raise ContractError(
                f"{self.definition.function} takes {unused[0]} and no result depends on it; leave it out"
            )
        self.tables = {f"origin/{name}": frame.select(ORIGIN) for name, frame in traced.items()}
        self.tables |= {f"output/{output}": frame for output, frame in ran.outputs.items()}
        self.tables |= {f"dead/{step}": frame for step, frame in ran.dead_letters.items()}
        self.tables |= {f"links/{step}": packed(links()).collect() for step, links in ran.tables.items()}
        self.definition.steps = list(ran.steps.values())
        self.entry = msgspec.structs.replace(self.entry, caveats=(*self.entry.caveats, *_losses(ran)))

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.definition.steps, {step: partial(self._links, step) for step in self.names("links")})

    def contributors(self, output: str, rows: pl.Series) -> Contributors:
        def origins(proving: bool) -> dict[str, tuple[View, pl.DataFrame]]:
            items, found = self.lineage.contributors(output, rows, proving=proving), {}
            for source, view in self.views.items():
                origin = self.read(f"origin/{source}").with_columns(NTH).select(IDENTITY)
                found[source] = view, origin[items.filter(source=source)["item"]]
            return found

        def proves() -> bool:
            given = {source: from_bytes(*origin).drop(*IDENTITY, "_line") for source, origin in origins(True).items()}
            again = Run([end for end in self._sinks() if end.name == output], given=given)
            return holds(again.result, self.output(output)[rows])

        return Contributors(origins(False), proves, list(map(float_note, self.approximate(output))))

    def ends(self, source: str, batch: str, records: pl.Series | None) -> pl.DataFrame:
        origin = self.read(f"origin/{source}").with_row_index("item").filter(among(records), _batch=batch)
        ends = self.lineage.reached(source, origin["item"]).join(origin, on="item")
        words = pl.col("outcome", "step", "detail").cast(pl.String)
        return ends.select(pl.col("_record").alias("record"), words, pl.col("row").cast(pl.Int64))

    def approximate(self, output: str) -> list[str]:
        return [name for name, dtype in self.output(output).schema.items() if dtype.is_float()]

    def _sinks(self) -> list[Step]:
        name = self.definition.function
        return build(partial(load_function(self.source, name), **self.definition.parameters), name, list(self.views))

    def _links(self, step: str) -> pl.LazyFrame:
        return unpacked(segments.scan(self.context.files, self.file(f"links/{step}")))
