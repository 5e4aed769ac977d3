"""What differs between two runs of a calculation: the result's rows, and the records responsible."""

from dataclasses import dataclass, replace

import polars as pl

from lab.errors import LabError
from lab.pipeline.derived.calculation import Calculation, matching_rows
from lab.pipeline.derived.contributors import IDENTITY, LISTED, NTH, Contributors, listed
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
    """Only a record that the other side's input lacks can be responsible."""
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
        return numbered[matching_rows(result, where, new.timezone)]

    differing = unmatched(compared(was), compared(now), list(types))
    rows = pl.concat(
        frame.select(side=pl.lit(side), values=pl.struct(list(types))).head(frame.height)
        for side, frame in zip(SIDES, differing, strict=True)
    )
    answer = Changes(old.id, new.id, list(dict.fromkeys(caveats)), rows)
    if not summary:
        changed, pairs = _changed_records(old, new), zip((old, new), differing, strict=True)
        found = [run.contributors(run.output_name(output), frame["_place"]) for run, frame in pairs]
        conditions = {source for each in found for source in each.conditions}
        responsible = [_involved(records, each, conditions) for records, each in zip(changed, found, strict=True)]
        if not any(frame.height for frame in responsible):  # they only moved others, as in a rank or an anti join
            responsible = list(changed)
        sides = (
            frame.select(pl.lit(side).alias("side"), pl.all()) for side, frame in zip(SIDES, responsible, strict=True)
        )
        answer.records = pl.concat(sides).filter(rows.height > 0)
    return answer


def _changed_records(old: Calculation, new: Calculation) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each side's input rows that have no equal on the other. Parts that both sides have are not read."""
    sides, was, now = [], old.all_views(), new.all_views()
    for own, other in ((was, now), (now, was)):
        frames = [LISTED.to_frame()]
        for source, view in own.items():
            shared = set(other[source].parts if source in other else ())
            origin = replace(view, parts=[part for part in view.parts if part not in shared]).traced()
            frames += listed(source, view, origin.with_columns(NTH).select(IDENTITY), raw=False)
        sides.append(pl.concat(frames))
    # A record that is on both sides is matched with itself, before any other can be matched with it.
    return unmatched(*unmatched(sides[0], sides[1], ["input", "batch", "record", "values"]), ["input", "values"])


def _involved(records: pl.DataFrame, found: Contributors, conditions: set[str]) -> pl.DataFrame:
    """Those that went into the differing rows, and those that a condition read."""
    is_involved = pl.lit(False)
    for source, (_, origin) in found.origins.items():
        places = origin.select(pl.struct(batch="_batch", record="_record")).to_series().implode()
        is_involved |= (pl.col("input") == source) & pl.struct("batch", "record").is_in(places)
    for source in conditions:
        is_involved |= (pl.col("input") + "/").str.starts_with(f"{source}/")
    return records.filter(is_involved)
