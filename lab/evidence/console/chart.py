"""A feed's measurements, delivery by delivery."""

from datetime import tzinfo

import matplotlib as mpl
import polars as pl
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from lab.evidence import figures

COLOURS = {"applied": figures.BLUE, "held": figures.ORANGE, "rejected": figures.RED}
KEY = "By the time of receipt. Applied batches are blue, held ones orange, rejected ones red, and others grey."
SERIES = {
    "records": "Records",
    "total": "Total",
    "invalid": "Invalid records",
    "null_share": "Missing (worst column)",
    "zero_share": "Zeros (worst column)",
}


def measurements(measured: pl.DataFrame, zone: tzinfo) -> list[bytes]:
    """A small PNG for each measurement, so that they wrap on a narrow screen. They hold no text from any file."""
    batches = measured.group_by("batch", maintain_order=True).agg(
        pl.col("received_at", "status", "records").first(),
        pl.col("total").first().cast(pl.Float64),
        (pl.col("invalid") / pl.col("records")).first().fill_nan(None),
        pl.col("null_share", "zero_share").max(),
    )
    with mpl.rc_context():
        figures.use_style()
        return [_chart(batches, name, zone) for name in SERIES if batches[name].count()]


def _chart(batches: pl.DataFrame, name: str, zone: tzinfo) -> bytes:
    figure = Figure(figsize=(2.8, 1.9))
    axes = figure.subplots()
    colours = [COLOURS.get(status, figures.GREY) for status in batches["status"]]
    axes.plot(batches["received_at"], batches[name], color=figures.GREY, linewidth=0.7, zorder=1)
    axes.scatter(batches["received_at"], batches[name], s=16, c=colours)
    axes.set_title(SERIES[name])
    axes.xaxis.set_major_locator(locator := AutoDateLocator(zone, minticks=2, maxticks=5))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, zone))
    if name in ("records", "total"):
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.axhline(0, color=figures.GREY, linewidth=0.5)
    else:
        top = max(0.01, *batches[name].drop_nulls())
        axes.set_ylim(-0.05 * top, 1.1 * top)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figures.png(figure)
