"""The plans of the steps whose result depends on more than one row."""

from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import polars as pl

from lab.errors import ContractError
from lab.expressions import STREAMED, Missing, exact, operations, spans
from lab.lineage.links import from_parents, links
from lab.lineage.steps import LEFT, MARK, RESERVED, RIGHT, Given, Seen, StepPlan, keeping, reads, rows_tapped

Columns = dict[str, pl.Expr]


def joined(on: dict[str, str], how: Any, validate: Any, suffix: str, given: Given) -> StepPlan:
    """Rows are named by position, and keeping their order costs time. Ahead of an aggregate that ignores it, they keep
    LEFT and RIGHT instead, by which both steps' links are put in order when they are asked for."""
    match = partial(
        given.frame.with_row_index(LEFT).join,
        given.frames[1].with_row_index(RIGHT),
        left_on=list(on),
        right_on=list(on.values()),
        how=how,
        validate=validate,
        suffix=suffix,
        coalesce=True,
    )
    unordered, after = match(maintain_order="none"), given.consumers[0]
    if given.fused and after.kind == "aggregate" and after.plan(Given([unordered])).ignores_order:
        return _matched(unordered, on, suffix, given, in_order=False)
    return _matched(match(maintain_order="left_right"), on, suffix, given)


def joined_asof(
    ours: str, theirs: str, by: dict[str, str], tolerance: str | int | timedelta | None, suffix: str, given: Given
) -> StepPlan:
    left = given.frame.with_row_index(LEFT).sort(ours)
    matched = left.join_asof(
        given.frames[1].with_row_index(RIGHT).drop_nulls([theirs, *by.values()]).sort(theirs, RIGHT),
        left_on=ours,
        right_on=theirs,
        by_left=list(by) or None,
        by_right=list(by.values()) or None,
        tolerance=tolerance,
        suffix=suffix,
        coalesce=False,
        check_sortedness=False,
    )
    return _matched(matched.sort(LEFT), by, suffix, given)


def _matched(rows: pl.LazyFrame, on: dict[str, str], suffix: str, given: Given, *, in_order: bool = True) -> StepPlan:
    """Items of the first input travel on. Items of the second end here, as `joined`."""
    rows, theirs = rows.cache(), given.frames[1].collect_schema()
    added = [name for name in rows.collect_schema() if name not in given.schema]
    read = {name: {(1, name if name in theirs else name.removesuffix(suffix))} for name in added}
    read |= {key: {(0, key), (1, other)} for key, other in on.items()}

    def link(seen: Seen) -> pl.LazyFrame:
        pairs = seen.tap if in_order else seen.tap.sort(LEFT, RIGHT, nulls_last=True)
        ours = from_parents(pairs[LEFT], seen.rows_in[0], "no match")
        return pl.concat([ours, from_parents(pairs[RIGHT], seen.rows_in[1], "no match", side=1, outcome="joined")])

    return StepPlan(rows.drop(LEFT, RIGHT) if in_order else rows, rows.select(LEFT, RIGHT), link, rows_tapped, read)


def grouped(frame: pl.LazyFrame, by: Columns, columns: Columns, missing: Missing) -> pl.LazyFrame:
    """One row for each group, in no particular order. No rows make no group."""
    schema, streamed = frame.collect_schema(), _is_streamed(columns)
    values = {name: exact(value, schema, missing, streamed=streamed) for name, value in columns.items()}
    if by:
        return frame.group_by(exact(key, schema).alias(name) for name, key in by.items()).agg(**values)
    whole = frame.group_by(pl.lit(True).alias(LEFT)).agg(**values, **{MARK: pl.len() > 0})
    return whole.filter(MARK).select(list(values))


def _is_streamed(columns: Columns) -> bool:
    return all(operations(value) <= STREAMED for value in columns.values())


def aggregated(by: Columns, columns: Columns, missing: Missing, given: Given) -> StepPlan:
    frame, names = given.frame.cache(), list(by)
    unordered = [LEFT, RIGHT] if LEFT in given.schema else []  # see `joined`

    def link(seen: Seen) -> pl.LazyFrame:
        # Gathering each group's members would cost several times the query. Their keys say the same.
        members = seen.tap.lazy()
        members = members.sort(unordered, nulls_last=True).drop(unordered) if unordered else members
        members = members.with_row_index(LEFT)
        if not names:
            return links(members.select(parent=LEFT), row=0, outcome="aggregated")
        groups = seen.output.lazy().select(names).with_row_index(RIGHT)
        placed = members.join(groups, on=names, nulls_equal=True, maintain_order="left")
        return links(placed.select(parent=LEFT, row=RIGHT), outcome="aggregated")

    keys = {name: exact(key, given.schema) for name, key in by.items()} or {MARK: pl.lit(True)}
    output, tap = grouped(frame, by, columns, missing), frame.with_columns(**keys).select(*keys, *unordered)
    plan = StepPlan(output.sort(names) if names else output, tap, link, lambda seen: seen.output.height)
    plan.reads = reads(by | columns)
    plan.ignores_order = _is_streamed(columns) and not any(
        each.is_nested() for each in output.collect_schema().dtypes()
    )
    return plan


def windowed(by: Columns, order_by: Sequence[str], columns: Columns, missing: Missing, given: Given) -> StepPlan:
    keys = {f"{RESERVED}{n}": exact(key, given.schema) for n, key in enumerate(by.values())} or {MARK: pl.lit(True)}
    frame, order = given.frame.with_row_index(LEFT).with_columns(**keys).cache(), [*order_by, LEFT]
    values = {n: exact(e, given.schema, missing).over(list(keys), order_by=order) for n, e in columns.items()}
    place = pl.int_range(pl.len(), dtype=pl.UInt32).over(list(keys), order_by=order)
    return StepPlan(
        frame.with_columns(**values).drop(LEFT, *keys),
        frame.select(parent=LEFT, row=LEFT, peers=pl.col(LEFT).min().over(list(keys)), place=place),
        lambda seen: links(seen.tap.lazy()).with_columns(seen.tap["place"]),
        reads=reads(columns),
        spans={name: spans(value) for name, value in columns.items()},
    )


def queued(capacity: int, policy: str, arrival: pl.Expr, drain: int, given: Given) -> StepPlan:
    """A bounded queue on the data's own clock, so that a run can be repeated.

    Rows arrive in order at the integer ticks in `arrival`. Between one tick and the next the consumer takes `drain`
    rows. What is still queued at the end is delivered.
    """
    frame = given.frame.collect()
    ticks = frame.with_columns(arrival.alias(MARK))[MARK]
    if not ticks.dtype.is_integer() or ticks.has_nulls() or not ticks.is_sorted():
        raise ContractError(f"arrival must be integers that never decrease, none missing; {arrival} is not")
    kept = [True] * frame.height
    waiting: deque[int] = deque()
    before = 0
    for position, tick in enumerate(() if policy == "block" else ticks):
        for _ in range(min(len(waiting), (tick - before) * drain)):
            waiting.popleft()
        before = tick
        waiting.append(position)
        if len(waiting) > capacity:
            kept[waiting.pop() if policy == "drop_newest" else waiting.popleft()] = False
    marked = frame.with_columns(pl.Series(MARK, kept, pl.Boolean))
    return keeping(marked.lazy(), pl.col(MARK), pl.lit("dropped_by_backpressure"))
