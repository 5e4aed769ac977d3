"""A feed's measurements, delivery by delivery."""

import matplotlib as mpl
import polars as pl
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from lab.evidence import figures

COLOURS = {"applied": figures.BLUE, "held": figures.ORANGE, "rejected": figures.RED}
SERIES = {
    "records": "Records",
    "total": "Total",
    "invalid": "Invalid records",
    "null_share": "Missing (worst column)",
    "zero_share": "Zeros (worst column)",
}


def measurements(measured: pl.DataFrame) -> bytes:
    """A PNG with no text from any file in it."""
    batches = measured.group_by("batch", maintain_order=True).agg(
        pl.col("received_at", "status", "records").first(),
        pl.col("total").first().cast(pl.Float64),
        (pl.col("invalid") / pl.col("records")).first().fill_nan(None),
        pl.col("null_share", "zero_share").max(),
    )
    shown = [name for name in SERIES if name == "records" or batches[name].count()]
    with mpl.rc_context():
        figures.use_style()
        mpl.rc("font", size=8)
        mpl.rc("axes", titlesize=8.5, titlepad=5)
        figure = Figure(figsize=(12, 2))
        for name, axes in zip(shown, figure.subplots(1, len(shown), sharex=True, squeeze=False)[0], strict=True):
            axes.plot(batches["received_at"], batches[name], color=figures.GREY, linewidth=0.7)
            for (status,), rows in batches.group_by("status", maintain_order=True):
                colour = COLOURS.get(status, figures.GREY)
                axes.plot(rows["received_at"], rows[name], "o", color=colour, markersize=4, label=status)
            axes.set_title(SERIES[name])
            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
            if name in ("records", "total"):
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))
                axes.axhline(0, color=figures.GREY, linewidth=0.5)
            else:
                top = max(0.01, *batches[name].drop_nulls())
                axes.set_ylim(-0.05 * top, 1.1 * top)
                axes.yaxis.set_major_formatter(PercentFormatter(1))
        if batches.height:
            figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
        return figures.png(figure)
