"""The steps whose result depends on more than one row."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import polars as pl

from lab.errors import ContractError
from lab.expressions import EVERY_ROW, STREAMED, Missing, Span, exact, operations, spans
from lab.lineage.links import from_mask, from_parents, links
from lab.lineage.steps import KEPT, LEFT, RESERVED, RIGHT, Reads, Seen, Step, StepPlan, reads

Linked = tuple[int, Callable[[], pl.LazyFrame]]


@dataclass(eq=False)
class Join(Step):
    """Items of the first input travel on. Items of the second end here, as `joined`."""

    on: dict[str, str]
    how: Literal["inner", "left", "full"]
    validate: Literal["m:m", "m:1", "1:m", "1:1"]
    suffix: str
    kind = "join"
    row_wise = False

    def match(self, left: pl.LazyFrame, right: pl.LazyFrame, *, in_order: bool) -> pl.LazyFrame:
        return left.join(
            right,
            left_on=list(self.on),
            right_on=list(self.on.values()),
            how=self.how,
            validate=self.validate,
            suffix=self.suffix,
            coalesce=True,
            maintain_order="left_right" if in_order else "none",
        )

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        return self._plan(frames, in_order=True)

    def plan_fused(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        """Rows are named by position, and keeping their order costs time. Ahead of an aggregate that ignores it, they
        keep LEFT and RIGHT instead, by which both steps' links are put in order when they are asked for."""
        plan = self._plan(frames, in_order=True)
        if len(consumers) == 1 and isinstance(consumers[0], Aggregate) and consumers[0].ignores_order(plan.output):
            return self._plan(frames, in_order=False)
        return plan

    def _plan(self, frames: Sequence[pl.LazyFrame], *, in_order: bool) -> StepPlan:
        left, right = frames
        matched = self.match(left.with_row_index(LEFT), right.with_row_index(RIGHT), in_order=in_order).cache()
        output = matched.drop(LEFT, RIGHT)
        ours, theirs = left.collect_schema(), right.collect_schema()
        read: Reads = {key: {(0, key), (1, other)} for key, other in self.on.items()}
        for name in output.collect_schema():
            if name not in ours:
                read[name] = {(1, name if name in theirs else name.removesuffix(self.suffix))}

        def link(seen: Seen) -> Linked:
            def build() -> pl.LazyFrame:
                pairs = seen.tap if in_order else seen.tap.sort(LEFT, RIGHT, nulls_last=True)
                ours = from_parents(pairs[LEFT], seen.rows_in[0], "no match")
                return pl.concat(
                    [ours, from_parents(pairs[RIGHT], seen.rows_in[1], "no match", side=1, outcome="joined")]
                )

            return seen.tap.height, build

        return StepPlan(output if in_order else matched, matched.select(LEFT, RIGHT), link, read)


@dataclass(eq=False)
class JoinAsOf(Join):
    times: tuple[str, str]
    tolerance: str | int | timedelta | None

    def match(self, left: pl.LazyFrame, right: pl.LazyFrame, *, in_order: bool) -> pl.LazyFrame:
        ours, theirs = self.times
        matched = left.sort(ours).join_asof(
            right.drop_nulls([theirs, *self.on.values()]).sort(theirs, RIGHT),
            left_on=ours,
            right_on=theirs,
            by_left=list(self.on) or None,
            by_right=list(self.on.values()) or None,
            tolerance=self.tolerance,
            suffix=self.suffix,
            coalesce=False,
            check_sortedness=False,
        )
        return matched.sort(LEFT)


@dataclass(eq=False)
class Aggregate(Step):
    by: dict[str, pl.Expr]
    columns: dict[str, pl.Expr]
    missing: Missing
    kind = "aggregate"
    row_wise = False
    barrier = True

    def grouped(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """One row for each group, in no particular order. No rows make no group."""
        schema = frame.collect_schema()
        streamed = all(operations(value) <= STREAMED for value in self.columns.values())
        values = {name: exact(value, schema, self.missing, streamed=streamed) for name, value in self.columns.items()}
        if not self.by:
            return (
                frame.group_by(pl.lit(True).alias(LEFT))
                .agg(**values, **{KEPT: pl.len() > 0})
                .filter(KEPT)
                .select(list(values))
            )
        return frame.group_by(key.alias(name) for name, key in self._keys(schema).items()).agg(**values)

    def ignores_order(self, frame: pl.LazyFrame) -> bool:
        if not all(operations(value) <= STREAMED for value in self.columns.values()):
            return False
        return not any(dtype.is_nested() for dtype in self.grouped(frame).collect_schema().dtypes())

    def _keys(self, schema: pl.Schema) -> dict[str, pl.Expr]:
        return {name: exact(key, schema) for name, key in self.by.items()} or {KEPT: pl.lit(True)}

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        frame, names = frames[0].cache(), list(self.by)
        unordered = [LEFT, RIGHT] if LEFT in frame.collect_schema() else []  # see Join.plan_fused

        def link(seen: Seen) -> Linked:
            # Gathering each group's members would cost several times the query. Their keys say the same.
            def build() -> pl.LazyFrame:
                members = seen.tap.lazy()
                members = members.sort(unordered, nulls_last=True).drop(unordered) if unordered else members
                members = members.with_row_index(LEFT)
                if not names:
                    return links(members.select(parent=LEFT), row=0, outcome="aggregated")
                groups = seen.output.lazy().select(names).with_row_index(RIGHT)
                placed = members.join(groups, on=names, nulls_equal=True, maintain_order="left")
                return links(placed.select(parent=LEFT, row=RIGHT), outcome="aggregated")

            return seen.output.height, build

        keys = self._keys(frame.collect_schema())
        output = self.grouped(frame)
        tap = frame.with_columns(**keys).select(*keys, *unordered)
        return StepPlan(output.sort(names) if names else output, tap, link, reads(self.by | self.columns))


@dataclass(eq=False)
class Window(Step):
    """A row's contributors are those within the `spans` of its columns: by default, the whole partition."""

    by: dict[str, pl.Expr]
    order_by: tuple[str, ...]
    columns: dict[str, pl.Expr]
    missing: Missing
    kind = "window"
    row_wise = False

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        schema = frames[0].collect_schema()
        keys = {f"{RESERVED}{n}": exact(key, schema) for n, key in enumerate(self.by.values())} or {KEPT: pl.lit(True)}
        frame = frames[0].with_row_index(LEFT).with_columns(**keys).cache()
        order = [*self.order_by, LEFT]
        values = {n: exact(e, schema, self.missing).over(list(keys), order_by=order) for n, e in self.columns.items()}
        place = pl.int_range(pl.len(), dtype=pl.UInt32).over(list(keys), order_by=order)
        return StepPlan(
            frame.with_columns(**values).drop(LEFT, *keys),
            frame.select(parent=LEFT, row=LEFT, peers=pl.col(LEFT).min().over(list(keys)), place=place),
            lambda seen: (seen.tap.height, lambda: links(seen.tap.lazy()).with_columns(seen.tap["place"])),
            reads(self.columns),
        )

    def spans(self, columns: Container[str]) -> tuple[Span, ...] | None:
        found = {(0, 0)}.union(*(spans(value) for name, value in self.columns.items() if name in columns))
        return None if EVERY_ROW in found else tuple(sorted(found))


@dataclass(eq=False)
class QueueStep(Step):
    """A bounded queue on the data's own clock, so that a run can be repeated.

    Rows arrive in order at the integer ticks in `arrival`. Between one tick and the next the consumer takes `drain`
    rows. What is still queued at the end is delivered.
    """

    capacity: int
    policy: Literal["block", "drop_newest", "drop_oldest"]
    arrival: pl.Expr
    drain: int
    kind = "queue"
    row_wise = False
    eager = True

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        frame = frames[0].collect()
        ticks = frame.with_columns(self.arrival.alias(KEPT))[KEPT]
        if not ticks.dtype.is_integer() or ticks.has_nulls() or not ticks.is_sorted():
            raise ContractError(f"arrival must be integers that never decrease, none missing; {self.arrival} is not")
        kept = [True] * frame.height
        waiting: deque[int] = deque()
        before = 0
        for position, tick in enumerate(() if self.policy == "block" else ticks):
            for _ in range(min(len(waiting), (tick - before) * self.drain)):
                waiting.popleft()
            before = tick
            waiting.append(position)
            if len(waiting) > self.capacity:
                kept[waiting.pop() if self.policy == "drop_newest" else waiting.popleft()] = False
        mask = pl.Series(kept, dtype=pl.Boolean)
        return StepPlan(
            frame.filter(mask).lazy(),
            link=lambda seen: (int(mask.sum()), lambda: from_mask(mask, pl.lit("dropped_by_backpressure"))),
        )
