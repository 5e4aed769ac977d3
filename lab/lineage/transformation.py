"""An output version's transformation: steps that look at one record at a time."""

from dataclasses import dataclass
from functools import lru_cache, partial

import polars as pl

from lab.errors import ContractError
from lab.lineage.engine import Run, ordered
from lab.lineage.source_text import build, load_function
from lab.lineage.steps import Step

POSITION = ("_record", "_line")
SOURCE = "records"


@dataclass(frozen=True)
class Transformation:
    end: Step

    def columns(self, schema: pl.Schema) -> dict[str, list[str]]:
        """For each output column, the input columns that it is computed from."""
        origins = self._run(pl.DataFrame(schema=schema)).columns(self.end.name)
        return {name: [column for _, column in pairs] for name, pairs in origins.items()}

    def run(self, records: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The outputs in record order, with their `_record` and `_line`, and the end of each record that gave none."""
        run, place = self._run(records), records.select(POSITION)
        ends = pl.DataFrame(
            schema={"_record": place.dtypes[0]} | dict.fromkeys(("step", "outcome", "detail"), pl.String)
        )
        if not run.tables:
            return place.hstack(run.result), ends
        origin = _origins(run)
        lost = pl.repeat(True, records.height, eager=True).scatter(origin, False).arg_true()
        if lost.len():
            why = run.outcomes(SOURCE, lost)
            ends = place[why["item"]].select("_record").hstack(why.select(pl.col(ends.columns[1:]).cast(pl.String)))
        outputs = place[origin].hstack(run.result)
        return outputs if origin.is_sorted() else outputs.sort(pl.lit(origin), maintain_order=True), ends

    def _run(self, records: pl.DataFrame) -> Run:
        # Positions are kept from the steps, as they depend on how deliveries were split.
        run = Run([self.end], given={SOURCE: records.drop(POSITION, strict=False)})
        made = (name for name in run.result.columns if name in POSITION or name not in records.columns)
        if taken := [name for name in made if name.startswith("_")]:
            raise ContractError(f"transform makes the column {taken[0]}; names that start with _ are reserved")
        return run


def _origins(run: Run) -> pl.Series:
    """The position of the record behind each row of the result. Row-wise steps give each row exactly one."""
    found = {SOURCE: pl.int_range(run.inputs[SOURCE].height, dtype=pl.UInt32, eager=True)}
    for step in list(run.steps.values())[1:]:
        origin = pl.concat([found[name] for name in step.inputs])
        if step.name in run.tables and step.kind != "concat":
            origin = origin.gather(run.tables[step.name]().collect().drop_nulls("row")["parent"])
        found[step.name] = origin
    return origin


@lru_cache(maxsize=32)
def load_transform(source: str) -> Transformation:
    """The steps of the `transform(records)` that `source` defines, if they can be kept up batch by batch."""
    function = load_function(source, "transform")
    end, *more = build(lambda records: function(records), "transform", [SOURCE])
    if more:
        raise ContractError("transform must return one stream")
    for step in ordered([end])[:-1]:
        if step.kind in ("join", "aggregate", "window", "queue"):
            raise ContractError(
                f"step {step.name} ({step.kind}) depends on how deliveries are split, so it cannot be part of an "
                "output version; write it as a calculation",
                step=step.name,
            )
        if step.kind == "convert":
            step.plan = partial(step.plan, rate_required=True)
    return Transformation(end)
