"""What differs between two runs of a calculation: the result's rows, and the records responsible."""

from dataclasses import dataclass

import polars as pl

from lab.errors import LabError
from lab.pipeline.derived.calculation import Calculation, matching_rows
from lab.pipeline.display import Shown
from lab.pipeline.results.diff import common, unmatched
from lab.pipeline.results.selection import Where

SIDES = ("old", "new")


@dataclass(repr=False)
class Changes(Shown):
    """Both tables read like a diff of text: what changed has an `old` row and a `new` one."""

    old: str
    new: str
    caveats: list[str]
    rows: pl.DataFrame
    records: pl.DataFrame | None = None


def changes(old: Calculation, new: Calculation, where: Where, output: str | None, *, summary: bool) -> Changes:
    """A record is responsible if it is behind a differing row on one side, and no equal record is on the other."""
    was, now = old.output(output), new.output(output)
    types = {name: common(dtype, now.schema[name]) for name, dtype in was.schema.items() if name in now.schema}
    if not types:
        raise LabError(f"{old.id} and {new.id} have no column in common, so their rows cannot be compared")
    caveats = [*old.caveats, *new.caveats]
    if (old.source, old.parameters) != (new.source, new.parameters):
        caveats.append("The two runs differ in their source or parameters, so a row may differ though no record does.")
    if odd := sorted(set(was.columns) ^ set(now.columns)):
        caveats.append(f"Only one side has {', '.join(odd)}, so rows were not compared on that.")

    def compared(result: pl.DataFrame) -> pl.DataFrame:
        numbered = result.select(list(types)).cast(pl.Schema(types)).with_columns(_place=pl.int_range(pl.len()))
        return numbered[matching_rows(result, where)]

    differing = unmatched(compared(was), compared(now), list(types))
    rows = pl.concat(
        frame.select(side=pl.lit(side), values=pl.struct(list(types))).head(frame.height)
        for side, frame in zip(SIDES, differing, strict=True)
    )
    answer = Changes(old.id, new.id, list(dict.fromkeys(caveats)), rows)
    if not summary:
        left, right = (
            pl.DataFrame(run.explain_rows(frame["_place"], output=output).records)
            for run, frame in zip((old, new), differing, strict=True)
        )
        # A record that is on both sides is matched with itself, before any other can be matched with it.
        responsible = unmatched(*unmatched(left, right, ["input", "batch", "record", "values"]), ["input", "values"])
        answer.records = pl.concat(
            frame.select(pl.lit(side).alias("side"), pl.all()) for side, frame in zip(SIDES, responsible, strict=True)
        )
    return answer
