"""The one figure style. Creating an Experiment applies it, so a notebook only calls `plt.subplots()`."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import matplotlib as mpl
import polars as pl
from cycler import cycler
from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from PIL import Image

from lab.evidence.checks import number
from lab.trials.timing.ratios import CONFIDENCE

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GREY, INK = "#8B949E", "#1F2328"
OURS, BASELINE = BLUE, GREY
DOTS_PER_INCH = 144
MARGIN_INCHES = 0.15
FONT = "DejaVu Sans"


def use_style() -> None:
    mpl.rc("figure", figsize=(8, 3.8), facecolor="white", titlesize=12, titleweight="bold")
    mpl.rc("figure.constrained_layout", use=True)
    mpl.rc("font", family="sans-serif", size=10, **{"sans-serif": FONT})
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


def ratio_chart(ratios: pl.DataFrame, label: pl.Expr, *, title: str, measure: str) -> Figure:
    """A line for each row of a `ratios.summarised` table: the very median and interval that `paired_ratio` judges."""
    rows = ratios.drop_nulls("ratio").select(label.alias("label"), "ratio", "low", "high").rows()
    figure = Figure(figsize=(8, 1.3 + 0.34 * len(rows)))
    axes = figure.subplots()
    for place, (_, ratio, low, high) in enumerate(rows):
        colour = GREY if low is None or low <= 1 <= high else BLUE if high < 1 else RED
        axes.plot([low or ratio, high or ratio], [place, place], color=colour, linewidth=3, solid_capstyle="butt")
        axes.plot(ratio, place, "o", color=colour, markeredgecolor="white", markersize=8)
    stated = [number(ratio) + (f" ({number(low)} to {number(high)})" if low else "") for _, ratio, low, high in rows]
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), stated)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlim(min(axes.get_xlim()[0], 0.5), max(axes.get_xlim()[1], 2))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5), numticks=9), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:.3g}")
    figure.supxlabel(f"{measure}: median of pairs, and {CONFIDENCE:.0%} interval from five or more", fontsize="medium")
    figure.suptitle(title)
    return figure


def title(figure: Figure) -> str:
    titles = [axes.get_title(side) for axes in figure.axes for side in ("left", "center")]
    return " ".join((figure.get_suptitle() or "; ".join(filter(None, titles))).split())


def rewrite_text(figure: Figure, rewrite: Callable[[str], str]) -> None:
    for axis in figure.findobj(Axis):
        labels = [label.get_text() for label in axis.get_majorticklabels()]
        if labels != (rewritten := list(map(rewrite, labels))):
            axis.set_ticks(axis.get_majorticklocs(), rewritten)
    for text in _texts(figure):
        text.set_text(rewrite(text.get_text()))


def png(figure: Figure) -> bytes:
    """A palette image is a third of the size, and a pack's pages hold copies of it."""
    small = io.BytesIO()
    with Image.open(io.BytesIO(_saved(figure, "png", dpi=DOTS_PER_INCH))) as full:
        full.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return small.getvalue()


def vector(figure: Figure, kind: str) -> bytes:
    """As "svg", whose text stays text, or "pdf", with fonts inside: journals refuse matplotlib's default, Type 3."""
    with mpl.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "lab"}):
        return _saved(figure, kind, metadata={"Date" if kind == "svg" else "CreationDate": None})


def _saved(figure: Figure, kind: str, **options: Any) -> bytes:
    for axis in figure.findobj(Axis):
        if type(axis.get_major_formatter()) is ScalarFormatter and max(map(abs, axis.get_view_interval())) >= 10_000:
            axis.set_major_formatter("{x:,.12g}")
    _add_fonts(_texts(figure))
    content = io.BytesIO()
    figure.savefig(content, format=kind, bbox_inches="tight", pad_inches=MARGIN_INCHES, **options)
    return content.getvalue()


def _texts(figure: Figure) -> list[Text]:
    for axis in figure.findobj(Axis):
        axis.get_majorticklabels()  # which fills them in
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


def _add_fonts(texts: list[Text]) -> None:
    """Give the labels those of the machine's fonts that have letters which the usual font lacks."""
    letters = {ord(letter) for text in texts for letter in text.get_text() if letter.isprintable()}
    lacking = letters - font_manager.get_font(font_manager.findfont(FONT)).get_charmap().keys()
    for path in sorted(font_manager.findSystemFonts()) if lacking else ():
        with suppress(OSError, RuntimeError):  # a font that cannot be read, or has only bitmaps
            if lacking and (found := lacking & (font := font_manager.get_font(path)).get_charmap().keys()):
                font_manager.fontManager.addfont(path)
                lacking -= found
                for text in texts:
                    text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), font.family_name])))
