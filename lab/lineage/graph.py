"""Questions about a run, answered from its links alone, whether they are in memory or in a store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from lab.errors import LabError, NotFound
from lab.expressions import Span
from lab.lineage.drawing import Flow
from lab.lineage.links import OUTCOME, OUTCOMES, links, positions
from lab.wording import counted

Rows = int | Iterable[int] | pl.Series


@dataclass(frozen=True)
class StepInfo:
    """`rows` is the size of the step's output, and None if it did not finish.

    A window has the `spans` of rows that it read, and the `value_spans` that went into a column of some output. None
    stands for the whole partition.
    """

    name: str
    kind: str
    inputs: tuple[str, ...] = ()
    rows: int | None = None
    spans: tuple[Span, ...] | None = None
    value_spans: tuple[Span, ...] | None = None


class Lineage:
    """An item is a row of a source, and is named by its position from 0; so is a row of any step's output."""

    def __init__(self, steps: Sequence[StepInfo], tables: Mapping[str, Callable[[], pl.LazyFrame]]) -> None:
        self.steps = {step.name: step for step in steps}
        self.tables = dict(tables)

    def history(self, source: str, items: Rows | None = None) -> pl.DataFrame:
        """Each step that the items passed or ended at. `terminal` marks each item's one outcome."""
        crossed = pl.concat(self._walk(source, items)).sort("item", "step", "side", "parent", "row")
        events = crossed.with_row_index("event").collect()
        ends = _verdicts(events.lazy()).filter(pl.col("outcome") != "unresolved").collect()["event"]
        terminal = pl.repeat(False, events.height, eager=True).scatter(ends, True)
        return events.drop("event").with_columns(terminal=terminal)

    def path(self, source: str, item: int) -> list[str]:
        """The steps that an item, or any copy of it, came to."""
        return [source, *self.history(source, item)["step"].unique(maintain_order=True)]

    def outcomes(self, source: str | None = None, items: Rows | None = None) -> pl.DataFrame:
        """One row an item: its outcome, the step that gave it, and in how many `branches` it ended."""
        found = []
        for name in [source] if source else self.sources:
            ends = _verdicts(pl.concat(self._walk(name, items)))
            found.append(ends.select(pl.lit(name).alias("source"), "item", "outcome", "step", "detail", "branches"))
        return pl.concat(found).collect()

    def outcome(self, source: str, item: int) -> str:
        return str(self.outcomes(source, item)["outcome"].item())

    def unresolved(self) -> pl.DataFrame:
        """The items that have no outcome, with the step at which they were waiting."""
        return self.outcomes().filter(outcome="unresolved").select("source", "item", "step")

    def reached(self, source: str, items: Rows | None = None) -> pl.DataFrame:
        """Where the items' influence ended, on through joins, aggregates and windows.

        A row with outcome `emitted` names an output (`step`) and its `row`; any other says why a trail stopped.
        """
        ends = pl.concat(self._walk(source, items, through=True)).filter(
            pl.col("row").is_null() | (pl.col("outcome") == "emitted")
        )
        columns = ["item", "step", "row", "outcome", "detail"]
        return ends.select(columns).unique().sort(columns).collect()

    def contributors(self, step: str, rows: Rows, *, proving: bool = False) -> pl.DataFrame:
        """The source items behind some rows of a step's output.

        `proving` adds what a window needs to give those rows again: rows that a `shift` passed over, and rows that it
        read for a column that only chose rows.
        """
        wanted = {step: [self._rows(step, rows, "row")]}
        found = [pl.DataFrame(schema={"source": pl.String, "item": pl.UInt32})]
        for info in reversed(self.steps.values()):
            if info.name not in wanted:
                continue
            here = pl.concat(wanted.pop(info.name)).unique()
            if info.kind == "source":
                found.insert(1, here.sort("row").select(source=pl.lit(info.name), item="row").collect())
            elif info.name not in self.tables:
                wanted.setdefault(info.inputs[0], []).append(here)
            else:
                table = self.tables[info.name]()
                used = table.join(here, on="row", how="semi")
                spans = info.value_spans if self.steps[step].kind == "sink" and not proving else info.spans
                if spans:
                    hull = [(min(first for first, _ in spans), max(last for _, last in spans))]
                    used = pl.concat(_within(table, used, span) for span in (hull if proving else spans))
                elif info.kind == "window":
                    used = table.join(used, on="peers", how="semi")
                parents = used.select("side", row="parent").collect().lazy()
                for side, name in enumerate(info.inputs):
                    wanted.setdefault(name, []).append(parents.filter(side=side).drop("side"))
        return pl.concat(found)

    def health(self) -> pl.DataFrame:
        """For each step: rows in, rows out, and how many input rows ended there with each outcome."""
        report = []
        for info in self.steps.values():
            arrived = sum(self.steps[name].rows or 0 for name in info.inputs)
            counts = dict.fromkeys(OUTCOMES, 0)
            if info.name in self.tables:
                ended = self.tables[info.name]().drop_nulls("outcome")
                # Only a joined row can appear in the links more than once.
                joined = ended.filter(outcome="joined").select("outcome", "parent").unique().select("outcome")
                once = pl.concat([joined, ended.filter(pl.col("outcome") != "joined").select("outcome")])
                counts |= dict(once.group_by("outcome").len().collect().iter_rows())
            if info.rows is None:
                counts["unresolved"] = arrived - counts["error"]
            elif info.kind == "sink":
                counts["emitted"] = arrived
            elif info.kind in ("source", "branch"):
                arrived = info.rows
            report.append({"step": info.name, "kind": info.kind, "rows_in": arrived, "rows_out": info.rows} | counts)
        return pl.DataFrame(report, schema_overrides={"rows_out": pl.Int64})

    def draw(self) -> Flow:
        """The steps and their counts, as a picture."""
        return Flow({name: step.inputs for name, step in self.steps.items()}, self.health())

    @property
    def sources(self) -> list[str]:
        return [step.name for step in self.steps.values() if step.kind == "source"]

    def _rows(self, step: str, rows: Rows | None, name: str) -> pl.LazyFrame:
        if step not in self.steps:
            raise NotFound(f"there is no step {step}; the steps are {', '.join(self.steps)}")
        count = self.steps[step].rows or 0
        if rows is None:
            return positions(count, name)
        chosen = pl.Series(name, [rows] if isinstance(rows, int) else rows, dtype=pl.Int64)
        if (outside := chosen.filter((chosen < 0) | (chosen >= count))).len():
            raise NotFound(f"{step} has {counted(count, 'row')}, numbered from 0, and no row {outside[0]}")
        return chosen.cast(pl.UInt32).unique(maintain_order=True).to_frame().lazy()

    def _walk(self, source: str, items: Rows | None, *, through: bool = False) -> Iterator[pl.LazyFrame]:
        """The links that the items crossed, step by step. `through` also follows the rows made from them."""
        at = {source: self._rows(source, items, "item").with_columns(parent="item")}
        if source not in self.sources:
            raise LabError(f"{source} is not a source; the sources are {', '.join(self.sources)}")
        names = pl.Enum(list(self.steps))
        for info in self.steps.values():
            sides = [self._cross(info, side, at[name], through) for side, name in enumerate(info.inputs) if name in at]
            if not sides:
                continue
            crossed = pl.concat(sides).collect().lazy()
            yield crossed.select("item", pl.lit(info.name, names).alias("step"), pl.exclude("item"))
            onward = crossed.drop_nulls("row") if through else crossed.filter(pl.col("outcome").is_null())
            onward = onward.select("item", parent="row")
            at[info.name] = onward.unique() if through and info.kind in ("join", "aggregate", "window") else onward

    def _cross(self, info: StepInfo, side: int, here: pl.LazyFrame, through: bool) -> pl.LazyFrame:
        columns = ["item", "side", "parent", "row", "outcome", "detail"]
        table = self.tables[info.name]().filter(side=side) if info.name in self.tables else None
        if info.rows is None:
            known = links(positions(0, "parent")) if table is None else table
            waiting = here.join(known, on="parent", how="left").with_columns(side=pl.lit(side, pl.UInt8))
            return waiting.with_columns(pl.col("outcome").fill_null(pl.lit("unresolved", OUTCOME))).select(columns)
        if table is None:
            outcome = pl.lit("emitted" if info.kind == "sink" else None, OUTCOME)
            same = here.with_columns(side=pl.lit(0, pl.UInt8), row="parent", outcome=outcome)
            return same.with_columns(detail=pl.lit(None, pl.String)).select(columns)
        crossed = here.join(table, on="parent")
        if through and info.value_spans:
            readers = crossed.drop("row").join(table.select("peers", "row", reader="place"), on="peers")
            distance = pl.col("place").cast(pl.Int64) - pl.col("reader")
            crossed = readers.filter(pl.any_horizontal(distance.is_between(*span) for span in info.value_spans))
        elif through and info.kind == "window":
            crossed = crossed.drop("row").unique(["item", "peers"]).join(table.select("peers", "row"), on="peers")
        return crossed.select(columns)


def _within(table: pl.LazyFrame, readers: pl.LazyFrame, span: Span) -> pl.LazyFrame:
    """A window's rows that lie in the span of some reader. For each, only the nearest reader that could is tried."""
    place = pl.col("place").cast(pl.Int64)
    starts = readers.select("peers", start=place + span[0], end=place + span[1]).sort("start")
    rows = table.with_columns(at=place).sort("at")
    tried = rows.join_asof(starts, left_on="at", right_on="start", by="peers", check_sortedness=False)
    return tried.filter(pl.col("at") <= pl.col("end"))


def _verdicts(events: pl.LazyFrame) -> pl.LazyFrame:
    """Of each item's ends, the one whose outcome has precedence; among equals, the earliest."""
    ends = events.drop_nulls("outcome").sort("item", "outcome", "step", "side", "parent", "row")
    counted = ends.with_columns(branches=pl.len().over("item"))
    return counted.filter(pl.col("item").ne_missing(pl.col("item").shift()))
