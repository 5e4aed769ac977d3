"""What every step is, and the steps that look at one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import polars as pl

from lab.errors import ContractError
from lab.expressions import Rounding, Span, converted, exact
from lab.lineage.links import from_mask, from_parents, links

RESERVED = "_lineage_"
KEPT, LEFT, RIGHT, BRANCH = (RESERVED + name for name in ("kept", "left", "right", "branch"))

Reads = dict[str, set[tuple[int, str]]]


@dataclass
class Seen:
    """What a finished step's links are made from. `output` is there only if the step is a barrier."""

    tap: pl.DataFrame
    rows_in: list[int]
    output: pl.DataFrame


@dataclass
class StepPlan:
    """A step's query. `tap` is collected in the same pass as `output`, so the two cannot disagree.

    `link` gives the number of rows out and the links. `reads` maps a column to the (input, column) pairs behind it;
    a column that is not listed is the first input's, unchanged.
    """

    output: pl.LazyFrame
    tap: pl.LazyFrame | None = None
    link: Callable[[Seen], tuple[int, Callable[[], pl.LazyFrame] | None]] = lambda seen: (seen.rows_in[0], None)
    reads: Reads = field(default_factory=dict)
    dead_letters: pl.DataFrame | None = None


@dataclass(eq=False)
class Step:
    name: str
    inputs: tuple[Step, ...] = field(repr=False)

    kind: ClassVar[str]
    row_wise: ClassVar[bool] = True
    barrier: ClassVar[bool] = False  # its output is collected at once
    eager: ClassVar[bool] = False  # it runs Python over collected input, so it is never run twice

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        raise NotImplementedError

    def plan_fused(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        """The same, where the step may run in one query with a single consumer, and its own rows go unseen."""
        return self.plan(frames, consumers)

    def spans(self, columns: Container[str]) -> tuple[Span, ...] | None:
        """For a window that reads less than its partition for these columns: which rows."""
        return None


def reads(columns: Mapping[str, pl.Expr]) -> Reads:
    return {name: {(0, root) for root in value.meta.root_names()} for name, value in columns.items()}


@dataclass(eq=False)
class Source(Step):
    frame: pl.DataFrame | None = field(default=None, repr=False)
    key: tuple[str, ...] = ()
    kind = "source"


@dataclass(eq=False)
class Map(Step):
    columns: dict[str, pl.Expr]
    only: bool = False
    kind = "map"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        schema = frames[0].collect_schema()
        output = frames[0].with_columns(**{name: exact(value, schema) for name, value in self.columns.items()})
        return StepPlan(output.select(list(self.columns)) if self.only else output, reads=reads(self.columns))


@dataclass(eq=False)
class Convert(Step):
    into: str
    operands: tuple[pl.Expr, pl.Expr, pl.Expr]
    scale: int
    rounding: Rounding
    rate_required: bool = False
    kind = "convert"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        schema = frames[0].collect_schema()
        amount, times, per = (exact(value, schema) for value in self.operands)
        value = converted(amount, times, per, schema, self.scale, self.rounding)
        plan = StepPlan(frames[0].with_columns(value.alias(self.into)), reads=reads({self.into: value}))

        def link(seen: Seen) -> tuple[int, None]:
            if lacking := seen.tap.item():
                raise ContractError(
                    f"{lacking} records have an amount and no rate, and the totals would leave them out unnoticed; "
                    "filter them out first, or convert in a calculation"
                )
            return seen.rows_in[0], None

        if self.rate_required:
            plan.tap, plan.link = frames[0].select((amount.is_not_null() & value.is_null()).sum()), link
        return plan


@dataclass(eq=False)
class Filter(Step):
    condition: pl.Expr
    kind = "filter"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        marked = frames[0].with_columns(_condition(self.condition, frames[0]).alias(KEPT)).cache()

        def link(seen: Seen) -> tuple[int, Callable[[], pl.LazyFrame]]:
            kept = seen.tap[KEPT]

            def build() -> pl.LazyFrame:
                unknown = pl.when(pl.col("unknown")).then(pl.lit("the condition is missing"))
                detail = kept.is_null().to_frame("unknown").select(unknown).to_series()
                return from_mask(kept.fill_null(False), pl.lit("filtered_out"), detail)

            return int(kept.sum()), build

        return StepPlan(marked.filter(KEPT).drop(KEPT), marked.select(KEPT), link)


@dataclass(eq=False)
class Route(Step):
    """Labels each row with the first branch whose condition holds; a Branch then takes the rows with its label."""

    conditions: dict[str, pl.Expr]
    kind = "route"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        labels = [pl.when(_condition(test, frames[0])).then(pl.lit(name)) for name, test in self.conditions.items()]
        marked = frames[0].with_columns(pl.coalesce(labels).alias(BRANCH)).cache()
        wired = [step.label for step in consumers if isinstance(step, Branch)]
        taken = pl.col(BRANCH).is_in(wired).fill_null(False)

        def link(seen: Seen) -> tuple[int, Callable[[], pl.LazyFrame]]:
            kept = seen.tap.select(taken).to_series()
            outcome = pl.when(pl.col("detail").is_null()).then(pl.lit("filtered_out"))
            unwired = pl.lit("consumed_without_emission")
            return int(kept.sum()), lambda: from_mask(kept, outcome.otherwise(unwired), seen.tap[BRANCH])

        return StepPlan(marked.filter(taken), marked.select(BRANCH), link, {BRANCH: set()})


@dataclass(eq=False)
class Branch(Step):
    label: str
    kind = "branch"
    barrier = True

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        mine = frames[0].with_row_index(LEFT).filter(pl.col(BRANCH) == self.label).cache()
        return StepPlan(
            mine.drop(LEFT, BRANCH),
            mine.select(parent=LEFT),
            lambda seen: (seen.tap.height, lambda: links(seen.tap.lazy().with_row_index("row"))),
        )


@dataclass(eq=False)
class Explode(Step):
    columns: tuple[str, ...]
    kind = "explode"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        parts = frames[0].with_row_index(LEFT).explode(self.columns, empty_as_null=False, keep_nulls=False).cache()
        return StepPlan(
            parts.drop(LEFT),
            parts.select(LEFT),
            lambda seen: (seen.tap.height, lambda: from_parents(seen.tap[LEFT], seen.rows_in[0], "an empty list")),
        )


@dataclass(eq=False)
class Concat(Step):
    kind = "concat"

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        schema = frames[0].collect_schema()
        for step, frame in zip(self.inputs, frames, strict=True):
            if dict(found := frame.collect_schema()) != dict(schema):
                raise ContractError(f"{step.name} has {dict(found)} and {self.inputs[0].name} has {dict(schema)}")

        def link(seen: Seen) -> tuple[int, Callable[[], pl.LazyFrame]]:
            sides = [pl.LazyFrame(height=n).with_row_index("parent") for n in seen.rows_in]
            stacked = pl.concat(frame.with_columns(side=side) for side, frame in enumerate(sides))
            return sum(seen.rows_in), lambda: links(stacked.with_row_index("row"))

        both = {name: {(side, name) for side in range(len(frames))} for name in schema}
        return StepPlan(pl.concat(frame.select(schema.names()) for frame in frames), link=link, reads=both)


class RowFailed(Exception):
    """A function raised on the row at `position`, and its step was told to stop."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        failed = pl.LazyFrame({"parent": [position]})
        self.links = links(failed, outcome="error", detail=type(error).__name__)


@dataclass(eq=False)
class Apply(Step):
    function: Callable[[dict[str, Any]], Mapping[str, Any] | None]
    returns: pl.Schema
    on_error: Literal["stop", "skip", "dead_letter"]
    kind = "apply"
    eager = True

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        frame = frames[0].collect()
        results: list[list[Any]] = []
        kept: list[bool] = []
        failures: dict[int, tuple[str, str]] = {}
        for position, row in enumerate(frame.iter_rows(named=True)):
            result = None
            try:
                if (returned := self.function(row)) is not None:
                    result = [returned[name] for name in self.returns]
                    results.append(result)
            except Exception as error:
                if self.on_error == "stop":
                    raise RowFailed(position, error) from error
                failures[position] = type(error).__name__, str(error)
            kept.append(result is not None)

        mask = pl.Series(kept, dtype=pl.Boolean)
        made = [_column(name, [row[n] for row in results], t) for n, (name, t) in enumerate(self.returns.items())]
        # An exception's message may quote the row, so only its type enters the lineage.
        detail = pl.Series([failures[n][0] if n in failures else None for n in range(len(kept))], dtype=pl.String)
        failed = "dead_lettered" if self.on_error == "dead_letter" else "error"
        outcome = (
            pl.when(pl.col("detail").is_null()).then(pl.lit("consumed_without_emission")).otherwise(pl.lit(failed))
        )
        plan = StepPlan(
            frame.filter(mask).with_columns(made).lazy(),
            link=lambda seen: (len(results), lambda: from_mask(mask, outcome, detail)),
            reads={name: {(0, column) for column in frame.columns} for name in self.returns},
        )
        if self.on_error == "dead_letter":
            errors = pl.Series("_error", [": ".join(failure) for failure in failures.values()], dtype=pl.String)
            plan.dead_letters = frame.filter(detail.is_not_null()).with_columns(errors)
        return plan


@dataclass(eq=False)
class Sink(Step):
    to: Callable[[pl.DataFrame], object] | None = None
    kind = "sink"
    row_wise = False

    def plan(self, frames: Sequence[pl.LazyFrame], consumers: Sequence[Step]) -> StepPlan:
        return StepPlan(frames[0])


def _condition(test: pl.Expr, frame: pl.LazyFrame) -> pl.Expr:
    if (dtype := frame.select(test).collect_schema().dtypes()[0]) != pl.Boolean:
        raise ContractError(f"{test} is {dtype}, and a condition must be true or false")
    return exact(test, frame.collect_schema())


def _column(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    column = pl.Series(name, values, dtype=dtype)
    if (dtype.is_decimal() or dtype.is_integer()) and column.to_list() != values:
        raise ContractError(f"the function returned a value for {name} that {dtype} cannot hold exactly")
    return column
