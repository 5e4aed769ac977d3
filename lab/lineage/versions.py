"""What an output version is made of: row-wise steps, then sums and counts. Neither depends on how deliveries split."""

from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from lab.errors import ContractError
from lab.lineage.authored import build, load_function
from lab.lineage.combining import Aggregate
from lab.lineage.engine import Run, execute, ordered
from lab.lineage.expressions import scale_of
from lab.lineage.options import Options
from lab.lineage.steps import RESERVED, Convert, Step

POSITION = ("_record", "_line")
SOURCE = "records"


@dataclass(frozen=True)
class Transformation:
    end: Step

    @property
    def steps(self) -> list[tuple[str, str]]:
        """The name and kind of each step, in order."""
        return [(step.name, step.kind) for step in ordered([self.end])[1:-1]]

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
        run = execute([self.end], Options(), {SOURCE: records.drop(POSITION, strict=False)})
        if taken := [name for name in run.result.columns if name.startswith("_") and name not in records.columns]:
            raise ContractError(f"transform makes the column {taken[0]}; names that start with _ are reserved")
        if taken := [name for name in POSITION if name in run.result.columns]:
            raise ContractError(f"transform makes the column {taken[0]}, which is reserved")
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
        if not step.row_wise:
            raise ContractError(
                f"step {step.name} ({step.kind}) depends on how deliveries are split, so it cannot be part of an "
                "output version; write it as a calculation",
                step=step.name,
            )
        if isinstance(step, Convert):
            step.rate_required = True
    return Transformation(end)


def total(
    frame: pl.DataFrame | pl.LazyFrame, *, by: list[str], period: tuple[str, str] | None, timezone: str, sum: str
) -> pl.DataFrame:
    """The `by` columns, `period`, the exact `total` of the values present, and `records`; in no particular order."""
    rows = frame.lazy()
    schema = rows.collect_schema()
    for name in (*by, sum, *(period[:1] if period else ())):
        if name not in schema:
            raise ContractError(f"totals need the column {name}, and there is only {', '.join(schema)}")
    if not (schema[sum].is_integer() or schema[sum].is_decimal()):
        raise ContractError(f"totals sum {sum}, which is {schema[sum]}; only integers and decimals add up exactly")
    keys = {name: pl.col(name) for name in by}
    day, amount = RESERVED + "day", RESERVED + "amount"
    if period:
        rows = rows.with_columns(_local_day(period[0], schema[period[0]], timezone).alias(day))
        keys["period"] = _period_number(pl.col(day), period[1])
    rows = rows.with_columns(pl.col(sum).cast(pl.Decimal(38, scale_of(schema[sum]))).alias(amount))
    step = Aggregate("totals", (), keys, {"total": pl.col(amount).sum(), "records": pl.len()}, "skip")
    try:
        totals = step.grouped(rows).with_columns(pl.col("records").cast(pl.Int64)).collect(engine="streaming")
    except pl.exceptions.ComputeError as error:
        if "overflow" not in str(error):
            raise
        raise ContractError(f"a total of {sum} needs more than 38 digits") from error
    if not period:
        return totals
    numbers = totals["period"].unique().sort()
    labels = numbers.to_frame().select(_label(pl.col("period"), period[1])).to_series()
    return totals.with_columns(labels.gather(numbers.search_sorted(totals["period"])).alias("period"))


def period_label(column: str, dtype: pl.DataType, every: str, timezone: str) -> pl.Expr:
    """Each row's period as `total` labels it."""
    return _label(_period_number(_local_day(column, dtype, timezone), every), every).alias("period")


def _local_day(column: str, dtype: pl.DataType, timezone: str) -> pl.Expr:
    if dtype == pl.Date:
        return pl.col(column)
    if not isinstance(dtype, pl.Datetime):
        raise ContractError(f"periods follow {column}, which is {dtype} and not a date or timestamp")
    return pl.col(column).dt.convert_time_zone(timezone).dt.date()


def _period_number(day: pl.Expr, every: str) -> pl.Expr:
    """The day, or a number for its longer period, which is cheaper to make than that period's first day."""
    if every in ("day", "year"):
        return day if every == "day" else day.dt.year()
    return day.dt.year() * 12 + (day.dt.month() if every == "month" else day.dt.quarter()) - 1


def _label(number: pl.Expr, every: str) -> pl.Expr:
    if every == "day":
        return number.dt.to_string("%Y-%m-%d")
    if every == "year":
        return number.cast(pl.String).str.zfill(4)
    year, part = (number // 12).cast(pl.String).str.zfill(4), (number % 12 + 1).cast(pl.String)
    return year + "-" + (part.str.zfill(2) if every == "month" else "Q" + part)
