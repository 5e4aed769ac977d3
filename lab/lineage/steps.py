"""What every step is, and the plans of the steps that look at one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from lab.errors import ContractError
from lab.expressions import Rounding, Span, converted, dtype_of, exact
from lab.lineage.links import from_parents, links
from lab.wording import counted

RESERVED = "_lineage_"
MARK, LEFT, RIGHT, BRANCH = (RESERVED + name for name in ("mark", "left", "right", "branch"))

Reads = dict[str, set[tuple[int, str]]]
RowFunction = Callable[[dict[str, Any]], Mapping[str, Any] | None]


@dataclass(eq=False)
class Step:
    """`plan` is one of the functions here or in `combining`, with all its arguments but the last: what is `Given`."""

    name: str
    kind: str
    inputs: tuple[Step, ...] = field(default=(), repr=False)
    plan: Callable[..., StepPlan] = field(default=lambda given: StepPlan(given.frame), repr=False)
    frame: pl.DataFrame | None = field(default=None, repr=False)  # a source's rows
    key: tuple[str, ...] = ()  # a source's
    to: Callable[[pl.DataFrame], object] | None = None  # where a sink delivers

    @property
    def is_eager(self) -> bool:
        """Whether it takes its input collected, to run Python over it."""
        return self.kind in ("apply", "queue", "sink")


class Given:
    """A step's inputs, the first being `frame`. A step that is `fused` runs in one query with its only consumer."""

    def __init__(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step] = (), fused: bool = False) -> None:
        self.frames, self.consumers, self.fused = frames, consumers, fused
        self.frame, self.schema = frames[0], frames[0].collect_schema()


@dataclass
class Seen:
    """What a finished step's links are made from. Only an aggregate is shown its `output`."""

    tap: pl.DataFrame
    rows_in: list[int]
    output: pl.DataFrame


@dataclass
class StepPlan:
    """A step's query. `tap` is collected in the same pass as `output`, so the two cannot disagree.

    A step with no `link` keeps every row in place. `reads` maps a column to the (input, column) pairs behind it;
    a column that is not listed is the first input's, unchanged.
    """

    output: pl.LazyFrame
    tap: pl.LazyFrame | None = None
    link: Callable[[Seen], pl.LazyFrame] | None = None
    rows_out: Callable[[Seen], int] = lambda seen: sum(seen.rows_in)
    reads: Reads = field(default_factory=dict)
    spans: dict[str, set[Span]] = field(default_factory=dict)  # the rows that each of a window's columns reads
    ignores_order: bool = False  # of its input's rows
    dead_letters: pl.DataFrame | None = None


def reads(columns: Mapping[str, pl.Expr]) -> Reads:
    return {name: {(0, root) for root in value.meta.root_names()} for name, value in columns.items()}


def rows_tapped(seen: Seen) -> int:
    return seen.tap.height


def keeping(marked: pl.LazyFrame, kept: pl.Expr, outcome: pl.Expr, detail: pl.Expr | None = None) -> StepPlan:
    """Rows where `kept` is true go on in order, and the others end with `outcome`. The expressions read only MARK."""
    marked, on = marked.cache(), kept.fill_null(False)
    ends = {"row": pl.when(on).then(on.cum_sum() - 1), "outcome": pl.when(~on).then(outcome), "detail": detail}
    return StepPlan(
        marked.filter(kept).drop(MARK),
        marked.select(MARK),
        lambda seen: links(seen.tap.lazy().with_row_index("parent"), **ends),
        lambda seen: int(seen.tap.select(kept.sum()).item()),
    )


def mapped(columns: dict[str, pl.Expr], given: Given, *, only: bool = False) -> StepPlan:
    output = given.frame.with_columns(**{name: exact(value, given.schema) for name, value in columns.items()})
    return StepPlan(output.select(list(columns)) if only else output, reads=reads(columns))


def conversion(
    into: str, operands: list[pl.Expr], scale: int, rounding: Rounding, given: Given, *, rate_required: bool = False
) -> StepPlan:
    amount, times, per = (exact(value, given.schema) for value in operands)
    value = converted(amount, times, per, given.schema, scale, rounding)
    plan = StepPlan(given.frame.with_columns(value.alias(into)), reads=reads({into: value}))

    def rows_with_rates(seen: Seen) -> int:
        if lacking := seen.tap.item():
            raise ContractError(
                f"an amount has no rate in {counted(lacking, 'record')}, which the totals would leave out unnoticed; "
                "filter them out first, or convert in a calculation"
            )
        return seen.rows_in[0]

    if rate_required:
        plan.tap, plan.rows_out = given.frame.select((amount.is_not_null() & value.is_null()).sum()), rows_with_rates
    return plan


def filtered(condition: pl.Expr, given: Given) -> StepPlan:
    marked = given.frame.with_columns(_condition(condition, given.schema).alias(MARK))
    unknown = pl.when(pl.col(MARK).is_null()).then(pl.lit("the condition is missing"))
    return keeping(marked, pl.col(MARK), pl.lit("filtered_out"), unknown)


def routed(name: str, conditions: dict[str, pl.Expr], given: Given) -> StepPlan:
    """Labels each row with the first branch whose condition holds; each `branch` then takes the rows with its label."""
    labels = [pl.when(_condition(test, given.schema)).then(pl.lit(label)) for label, test in conditions.items()]
    wired = [step.name.removeprefix(f"{name}.") for step in given.consumers]
    marked, label = given.frame.with_columns(pl.coalesce(labels).alias(MARK)), pl.col(MARK)
    outcome = pl.when(label.is_null()).then(pl.lit("filtered_out")).otherwise(pl.lit("consumed_without_emission"))
    return keeping(marked.with_columns(label.alias(BRANCH)), label.is_in(wired), outcome, label)


def branch(label: str, given: Given) -> StepPlan:
    mine = given.frame.with_row_index(LEFT).filter(pl.col(BRANCH) == label).cache()
    tap = mine.select(parent=LEFT).with_row_index("row")
    return StepPlan(mine.drop(LEFT, BRANCH), tap, lambda seen: links(seen.tap.lazy()), rows_tapped)


def exploded(columns: Sequence[str], given: Given) -> StepPlan:
    parts = given.frame.with_row_index(LEFT).explode(columns, empty_as_null=False, keep_nulls=False).cache()

    def link(seen: Seen) -> pl.LazyFrame:
        return from_parents(seen.tap[LEFT], seen.rows_in[0], "an empty list")

    return StepPlan(parts.drop(LEFT), parts.select(LEFT), link, rows_tapped)


def concatenated(given: Given) -> StepPlan:
    for frame in given.frames:
        if (found := dict(frame.collect_schema())) != dict(given.schema):
            raise ContractError(f"its first stream has {dict(given.schema)}, and another has {found}")

    def link(seen: Seen) -> pl.LazyFrame:
        sides = [pl.LazyFrame(height=n).with_row_index("parent") for n in seen.rows_in]
        return links(pl.concat(frame.with_columns(side=side) for side, frame in enumerate(sides)).with_row_index("row"))

    every = {column: {(side, column) for side in range(len(given.frames))} for column in given.schema}
    return StepPlan(pl.concat(frame.select(list(every)) for frame in given.frames), link=link, reads=every)


class RowFailed(Exception):
    """A function raised on the row at `position`, and its step was told to stop."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.links = links(pl.LazyFrame({"parent": [position]}), outcome="error", detail=type(error).__name__)


def applied(function: RowFunction, returns: pl.Schema, on_error: str, given: Given) -> StepPlan:
    frame = given.frame.collect()
    results: list[list[Any]] = []
    # For each row, nothing if it goes on, "" if the function gave None, and else the type of its exception. The
    # message may quote the row, so it stays out of the lineage.
    marks: list[str | None] = []
    errors: list[str] = []
    for position, row in enumerate(frame.iter_rows(named=True)):
        try:
            if (returned := function(row)) is not None:
                results.append([returned[name] for name in returns])
            marks.append("" if returned is None else None)
        except Exception as error:
            if on_error == "stop":
                raise RowFailed(position, error) from error
            marks.append(type(error).__name__)
            errors.append(f"{type(error).__name__}: {error}")

    marked, mark = frame.with_columns(pl.Series(MARK, marks, pl.String)), pl.col(MARK)
    failed = pl.lit("dead_lettered" if on_error == "dead_letter" else "error")
    outcome = pl.when(mark == "").then(pl.lit("consumed_without_emission")).otherwise(failed)
    plan = keeping(marked.lazy(), mark.is_null(), outcome, mark.replace("", None))
    made = [_column(name, [row[n] for row in results], dtype) for n, (name, dtype) in enumerate(returns.items())]
    plan.output = plan.output.collect().with_columns(made).lazy()
    plan.reads = {name: {(0, column) for column in frame.columns} for name in returns}
    if on_error == "dead_letter":
        plan.dead_letters = marked.filter(mark != "").drop(MARK).with_columns(pl.Series("_error", errors, pl.String))
    return plan


def _condition(test: pl.Expr, schema: pl.Schema) -> pl.Expr:
    if (dtype := dtype_of(test, schema)) != pl.Boolean:
        raise ContractError(f"{test} is {dtype}, and a condition must be true or false")
    return exact(test, schema)


def _column(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    column = pl.Series(name, values, dtype=dtype)
    if (dtype.is_decimal() or dtype.is_integer()) and column.to_list() != values:
        raise ContractError(f"the function returned a value for {name} that {dtype} cannot hold exactly")
    return column
