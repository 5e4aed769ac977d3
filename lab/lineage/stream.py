"""The chainable way to write steps. Nothing runs until `run`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import polars as pl

from lab.errors import ContractError
from lab.expressions import Missing, Rounding, require_named_columns, require_row_wise
from lab.lineage import combining, steps
from lab.lineage.engine import Run
from lab.lineage.records import Options

Value = pl.Expr | str | int | float | Decimal | None  # as in polars, a string names a column
Keys = str | pl.Expr | Sequence[str | pl.Expr]
On = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True)
class Stream:
    """The rows after some step. A stream may be continued more than once: each continuation gets every row."""

    step: steps.Step

    def map(self, name: str, /, **columns: Value) -> Stream:
        """Add or replace columns."""
        return self._then(name, "map", partial(steps.mapped, _checked(name, columns)))

    def select(self, name: str, /, *kept: str, **columns: Value) -> Stream:
        """Keep only the columns named or made here."""
        if not kept and not columns:
            raise ContractError(f"step {name}: select needs at least one column")
        chosen = _checked(name, {column: column for column in kept} | columns)
        return self._then(name, "map", partial(steps.mapped, chosen, only=True))

    def convert(
        self, name: str, amount: Value, *, into: str, times: Value = 1, per: Value = 1, scale: int, rounding: Rounding
    ) -> Stream:
        """Set `into` to amount * times / per, rounded once to `scale` places. A missing rate gives a missing value."""
        if not 0 <= scale <= 37:
            raise ContractError(f"step {name}: scale must be from 0 to 37, not {scale}")
        operands = list(_checked(name, {"amount": amount, "times": times, "per": per}).values())
        return self._then(name, "convert", partial(steps.conversion, into, operands, scale, rounding))

    def filter(self, name: str, condition: pl.Expr | str) -> Stream:
        """Keep the rows where `condition` is true."""
        return self._then(name, "filter", partial(steps.filtered, _checked(name, {"it": condition})["it"]))

    def route(self, name: str, /, *, otherwise: str | None = None, **branches: pl.Expr) -> dict[str, Stream]:
        """Send each row down the first branch whose condition is true, or down `otherwise`."""
        if not branches or otherwise in branches:
            raise ContractError(f"step {name}: a route needs branches, each with a name of its own")
        conditions = _checked(name, branches) | ({} if otherwise is None else {otherwise: pl.lit(True)})
        route = self._then(name, "route", partial(steps.routed, name, conditions))
        return {label: route._then(f"{name}.{label}", "branch", partial(steps.branch, label)) for label in conditions}

    def explode(self, name: str, column: str, *more: str) -> Stream:
        """Make one row of each element of a list column."""
        return self._then(name, "explode", partial(steps.exploded, (column, *more)))

    def concat(self, name: str, *others: Stream) -> Stream:
        """These rows, then those of `others`, which have the same columns."""
        return self._then(name, "concat", steps.concatenated, *others)

    def apply(
        self,
        name: str,
        function: steps.RowFunction,
        *,
        returns: Mapping[str, Any] | None = None,
        on_error: Literal["stop", "skip", "dead_letter"] = "stop",
    ) -> Stream:
        """Call `function` with each row. It gives the columns declared in `returns`, or None to emit nothing."""
        _choice(name, "on_error", on_error, "stop", "skip", "dead_letter")
        return self._then(name, "apply", partial(steps.applied, function, pl.Schema(returns or {}), on_error))

    def queue(
        self,
        name: str,
        *,
        capacity: int,
        policy: Literal["block", "drop_newest", "drop_oldest"] = "block",
        arrival: pl.Expr | str | int = 0,
        drain: int = 1,
    ) -> Stream:
        """Pass rows through a queue whose consumer takes `drain` rows for each tick of `arrival`."""
        _choice(name, "policy", policy, "block", "drop_newest", "drop_oldest")
        if capacity < 1 or drain < 1:
            raise ContractError(f"step {name}: capacity and drain must be at least 1")
        return self._then(name, "queue", partial(combining.queued, capacity, policy, _expression(arrival), drain))

    def join(
        self,
        name: str,
        other: Stream,
        on: On,
        *,
        how: Literal["inner", "left", "full"] = "inner",
        validate: Literal["m:m", "m:1", "1:m", "1:1"] = "m:m",
        suffix: str = "_right",
    ) -> Stream:
        """Join on equal columns; a mapping pairs this stream's names with the other's."""
        _choice(name, "how", how, "inner", "left", "full")
        return self._then(name, "join", partial(combining.joined, _pairs(on), how, validate, suffix), other)

    def join_asof(
        self,
        name: str,
        other: Stream,
        on: str | Mapping[str, str],
        *,
        by: On = (),
        tolerance: str | int | timedelta | None = None,
        suffix: str = "_right",
    ) -> Stream:
        """Give each row the other stream's latest row at or before `on`, among those equal in `by`, if any."""
        if len(times := list(_pairs(on).items())) != 1:
            raise ContractError(f"step {name}: on names one column; give the others in by")
        return self._then(name, "join", partial(combining.joined_asof, *times[0], _pairs(by), tolerance, suffix), other)

    def aggregate(self, name: str, /, by: Keys = (), *, missing: Missing = "propagate", **columns: pl.Expr) -> Stream:
        """One row for each group, sorted by `by`. A sum or mean over a missing value is missing, unless "skip"."""
        _choice(name, "missing", missing, "propagate", "skip")
        if not columns and isinstance(by, Sequence) and not by:
            raise ContractError(f"step {name}: aggregate needs a column to group by or to compute")
        values = _checked(name, columns, require_named_columns)
        return self._then(name, "aggregate", partial(combining.aggregated, _keys(name, by), values, missing))

    def window(
        self,
        name: str,
        /,
        by: Keys = (),
        *,
        order_by: str | Sequence[str] = (),
        missing: Missing = "propagate",
        **columns: pl.Expr,
    ) -> Stream:
        """Add columns computed over each row's partition, such as a running sum or a share."""
        _choice(name, "missing", missing, "propagate", "skip")
        values = _checked(name, columns, require_named_columns)
        order = list(_pairs(order_by))
        return self._then(name, "window", partial(combining.windowed, _keys(name, by), order, values, missing))

    def sink(self, name: str, to: Callable[[pl.DataFrame], object] | None = None) -> Stream:
        """End here. The rows become the output `name`, and count as emitted once `to` has returned."""
        return self._then(name, "sink", lambda given: steps.StepPlan(given.frame), to=to)

    def run(self, options: Options | None = None) -> Run:
        return run(self, options=options)

    def _then(self, name: str, kind: str, plan: Callable[..., steps.StepPlan], *others: Stream, **more: Any) -> Stream:
        if not isinstance(name, str) or not name:
            raise ContractError(f"a step's first argument is its name, not {name!r}")
        for stream in (self, *others):
            if not isinstance(stream, Stream):
                raise ContractError(f"step {name}: expected a Stream, found {type(stream).__name__}; see source()")
            if stream.step.kind == "sink":
                raise ContractError(f"step {name} follows the sink {stream.step.name}; continue the stream before it")
        return Stream(steps.Step(name, kind, tuple(stream.step for stream in (self, *others)), plan, **more))


def source(name: str, frame: pl.DataFrame | pl.LazyFrame, key: str | Sequence[str] = ()) -> Stream:
    """Start from a frame. Its items are numbered from 0; with a `key`, sampling follows that and not the number."""
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise ContractError(f"source {name}: expected a polars frame, found {type(frame).__name__}")
    rows = frame if isinstance(frame, pl.DataFrame) else frame.collect()
    if absent := [column for column in _pairs(key) if column not in rows.columns]:
        raise ContractError(f"source {name} has no column {absent[0]} for its key")
    return Stream(steps.Step(name, "source", frame=rows, key=tuple(_pairs(key))))


def run(*streams: Stream, options: Options | None = None) -> Run:
    """Run the steps behind `streams`, each step once. A stream with no sink gets one named `result`."""
    return Run(sinks(streams), options)


def sinks(streams: Iterable[Stream]) -> list[steps.Step]:
    ends = []
    for stream in streams:
        if not isinstance(stream, Stream):
            raise ContractError(f"expected a Stream, found {type(stream).__name__}")
        ends.append((stream if stream.step.kind == "sink" else stream.sink("result")).step)
    if not ends:
        raise ContractError("there is no stream to run")
    return ends


def _expression(value: Value) -> pl.Expr:
    return value if isinstance(value, pl.Expr) else pl.col(value) if isinstance(value, str) else pl.lit(value)


def _checked(
    name: str, columns: Mapping[str, Value], check: Callable[[pl.Expr], None] = require_row_wise
) -> dict[str, pl.Expr]:
    try:
        made = {column: _expression(value) for column, value in columns.items()}
        for value in made.values():
            check(value)
    except (ContractError, TypeError, pl.exceptions.PolarsError) as error:
        raise ContractError(f"step {name}: {error}", step=name) from error
    return made


def _keys(name: str, by: Keys) -> dict[str, pl.Expr]:
    given = [by] if isinstance(by, str | pl.Expr) else by
    keys = _checked(name, {str(n): key for n, key in enumerate(given)}).values()
    named = {key.meta.output_name(): key for key in keys}
    if len(named) < len(keys):
        raise ContractError(f"step {name}: two keys have the same name; give one an alias")
    return named


def _pairs(on: On) -> dict[str, str]:
    return dict(on) if isinstance(on, Mapping) else {name: name for name in ([on] if isinstance(on, str) else on)}


def _choice(name: str, option: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise ContractError(f"step {name}: {option} must be one of {', '.join(allowed)}, not {value!r}")
