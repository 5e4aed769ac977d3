"""One figure for any feed, whatever its groups and periods. The notebook `your-feed` shows it."""

from datetime import date

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lab import Contract
from lab.feeds.terms import Totals
from lab.wording import counted

STATES = ("accepted", "duplicates", "invalid", "conflicts", "withheld", "replaced")
PERIODS_A_YEAR = {"month": 12, "quarter": 4, "year": 1}
LINES, BARS, LABEL_CHARACTERS = 4, 12, 40


def overview(batches: pl.DataFrame, totals: pl.DataFrame | None, contract: Contract) -> Figure:
    """Totals over time if there is a period, else by group; with no totals, what became of the records."""
    figure = Figure(figsize=(8, 4.6))
    if contract.totals is None or totals is None or totals.is_empty():
        counts = {state: float(batches[state].sum()) for state in STATES}
        _bars(figure.subplots(), counts, "records")
        title = (
            f"{counts['accepted']:,.0f} of {counted(int(sum(counts.values())), 'record was', 'records were')} accepted"
        )
    else:
        names = [pl.col(name).cast(pl.String).fill_null("(missing)") for name in contract.totals.by]
        named = totals.select(
            "records",
            total=pl.col("total").cast(pl.Float64),
            group=pl.concat_str(names, separator=", ") if names else pl.lit("all"),
            period=pl.col("period") if contract.totals.period else None,
        )
        sizes = named.group_by("group").agg(pl.sum("records")).sort("records", "group", descending=[True, False])
        groups = sizes["group"].head(LINES if contract.totals.period else BARS).to_list()
        if contract.totals.period:
            _lines(figure, named, groups, contract.totals)
        else:
            amounts = dict(named["group", "total"].fill_null(float("nan")).rows())
            _bars(figure.subplots(), {group: amounts[group] for group in groups}, f"total {contract.totals.sum}")
        title = f"{counted(totals['records'].sum(), 'record makes', 'records make')} {counted(totals.height, 'total')}"
        if len(groups) < sizes.height:
            title += f"; {len(groups)} of {sizes.height:,} groups are shown"
    figure.suptitle(title, x=0.01, horizontalalignment="left")
    return figure


def _bars(axes: Axes, values: dict[str, float], unit: str) -> None:
    axes.barh(range(len(values)), list(values.values()))
    axes.set_yticks(range(len(values)), [_label(name) for name in values])
    axes.set_xlabel(_label(unit))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)


def _lines(figure: Figure, named: pl.DataFrame, groups: list[str], totals: Totals) -> None:
    """Each group has its own scale and two panels, since a total alone confounds size with count."""
    assert totals.period
    every = totals.period.every
    grid = figure.subplots(len(groups), 2, sharex=True, squeeze=False)
    numbers = {label: _period_number(label, every) for label in named["period"].drop_nulls().unique()}
    for (left, right), group in zip(grid, groups, strict=True):
        series = named.filter(group=group).drop_nulls("period")
        series = series.with_columns(x=pl.col("period").replace_strict(numbers, return_dtype=pl.Int64))
        # An empty point after each period that has no successor breaks the line there.
        gaps = series.select(pl.col("x") + 1).join(series, on="x", how="anti").filter(pl.col("x") < pl.max("x"))
        series = pl.concat([series, gaps], how="diagonal").sort("x")
        for axes, values in ((left, series["total"]), (right, series["total"] / series["records"])):
            is_lone = values.shift(1).is_null() & values.shift(-1).is_null()  # no line would show it
            dots = {"markevery": is_lone.to_list(), "markersize": 2} if len(numbers) > 50 else {"markersize": 6}
            axes.plot(series["x"], values.to_numpy(), ".-", linewidth=1, **dots)
            axes.xaxis.set(major_locator=MaxNLocator(3 if every == "day" else 4, integer=True, min_n_ticks=1))
            axes.xaxis.set(major_formatter=FuncFormatter(lambda x, _: _period_label(round(x), every)))
        left.set_ylabel(_label(group), rotation=0, horizontalalignment="right")
    grid[0, 0].set_title(_label(f"total {totals.sum}"), fontweight="normal")
    grid[0, 1].set_title(_label(f"{totals.sum} per record"), fontweight="normal")
    figure.supxlabel(every, fontsize="medium")


def _period_number(label: str, every: str) -> int:
    """Periods are counted, so that an empty one keeps its place on the axis. Labels are like 2026-01 or 2026-Q1."""
    if every == "day":
        return date.fromisoformat(label).toordinal()
    year, _, part = label.partition("-")
    return int(year) * PERIODS_A_YEAR[every] + int(part.removeprefix("Q") or 1) - 1


def _period_label(number: int, every: str) -> str:
    if every == "day":
        return date.fromordinal(number).isoformat() if 1 <= number <= date.max.toordinal() else ""
    year, part = divmod(number, PERIODS_A_YEAR[every])
    return {"month": f"{year}-{part + 1:02}", "quarter": f"{year}-Q{part + 1}", "year": str(year)}[every]


def _label(text: str) -> str:
    """Between dollar signs, matplotlib would read a user's text as mathematics."""
    short = text if len(text) <= LABEL_CHARACTERS else text[: LABEL_CHARACTERS - 1] + "…"
    return short.replace("$", r"\$")
