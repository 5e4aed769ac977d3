"""The one figure style. Creating an Experiment applies it, so a notebook only calls `plt.subplots()`."""

import io

import matplotlib as mpl
from cycler import cycler
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from PIL import Image

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GREY, INK = "#8B949E", "#1F2328"
OURS, BASELINE = BLUE, GREY
DOTS_PER_INCH = 144


def use_style() -> None:
    mpl.rc("figure", figsize=(8, 3.8), facecolor="white", titlesize=12, titleweight="bold")
    mpl.rc("figure.constrained_layout", use=True)
    mpl.rc("font", family="DejaVu Sans", size=10)
    mpl.rc("text", color=INK)
    mpl.rc("axes", titlesize=11, titleweight="bold", titlelocation="left", titlepad=10, labelcolor=INK)
    mpl.rc("axes", edgecolor=GREY, grid=True, axisbelow=True)
    mpl.rc("axes", prop_cycle=cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY, INK]))
    mpl.rc("axes.spines", top=False, right=False)
    mpl.rc("axes.formatter", limits=(-5, 12), useoffset=False)
    mpl.rc("grid", color="#E6E9ED", linewidth=0.8)
    mpl.rc("xtick", color=GREY, labelcolor=INK)
    mpl.rc("ytick", color=GREY, labelcolor=INK)
    mpl.rc("lines", linewidth=1.8, markersize=5)
    mpl.rc("legend", frameon=False)


def title(figure: Figure) -> str:
    titles = [axes.get_title(side) for axes in figure.axes for side in ("left", "center")]
    return " ".join((figure.get_suptitle() or "; ".join(filter(None, titles))).split())


def png(figure: Figure) -> bytes:
    """A palette image is a third of the size, and a pack holds each figure twice."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if type(axis.get_major_formatter()) is ScalarFormatter and max(map(abs, axis.get_view_interval())) >= 10_000:
            axis.set_major_formatter("{x:,.12g}")
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=DOTS_PER_INCH, bbox_inches="tight", pad_inches=0.15)
    Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return small.getvalue()
