"""A run's flow as SVG: steps from top to bottom, rows on the arrows, and in each box what ended there."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from lab.lineage.links import OUTCOMES
from lab.wording import cut

WIDTH, GAP, LINE, ARROW = 250, 30, 16, 44
INK, QUIET, ALARM, GOOD = "#1f2933", "#616e7c", "#b3261e", "#1b6e3c"
COLOURS = dict.fromkeys(OUTCOMES[:4], ALARM) | {"emitted": GOOD}


class Flow:
    def __init__(self, inputs: Mapping[str, Sequence[str]], health: pl.DataFrame) -> None:
        self.inputs = inputs
        self.health = {step["step"]: step for step in health.iter_rows(named=True)}

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self._repr_svg_(), encoding="utf-8")

    def __repr__(self) -> str:
        lines = []
        for name, step in self.health.items():
            origin = f" from {', '.join(self.inputs[name])}" if self.inputs[name] else ""
            out = "unfinished" if step["rows_out"] is None else f"{step['rows_out']:,} out"
            lines.append(", ".join([f"{name} ({step['kind']}{origin}): {out}", *(text for text, _ in _ends(step))]))
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        layers, lanes = self._layout()
        boxes: dict[str, tuple[int, int, int]] = {}
        top = 10
        for layer in layers:
            heights = {name: 30 + LINE * len(_ends(self.health[name])) for name in layer}
            boxes |= {name: (10 + lanes[name] * (WIDTH + GAP), top, heights[name]) for name in layer}
            top += max(heights.values()) + ARROW
        arrows = [self._arrow(parent, name, boxes) for name, parents in self.inputs.items() for parent in parents]
        width, height = (max(lanes.values()) + 1) * (WIDTH + GAP) - GAP + 20, top - ARROW + 10
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            'font-family="sans-serif" font-size="12" role="img"><title>Rows through each step</title>'
            f'<rect width="{width}" height="{height}" fill="white"/>'
            f"{''.join(arrows)}{''.join(self._box(name, *box) for name, box in boxes.items())}</svg>"
        )

    def _layout(self) -> tuple[list[list[str]], dict[str, int]]:
        """Each step's layer and lane. A step keeps its lane clear down to its last consumer, for the arrow."""
        depth: dict[str, int] = {}
        for name, parents in self.inputs.items():
            depth[name] = max((depth[parent] + 1 for parent in parents), default=0)
        below = {name: [other for other, parents in self.inputs.items() if name in parents] for name in depth}
        for name in reversed(depth):
            if len(below[name]) == 1:
                depth[name] = depth[below[name][0]] - 1
        # Inputs of one step stand side by side, so that their arrows cross no others.
        order = list(depth)
        names = sorted(order, key=lambda name: order.index(below[name][0] if below[name] else name))
        layers = [[name for name in names if depth[name] == n] for n in range(max(depth.values()) + 1)]
        lanes: dict[str, int] = {}
        busy: set[tuple[int, int]] = set()
        for name in (name for layer in layers for name in layer):
            span = range(depth[name], max((depth[other] for other in below[name]), default=depth[name] + 1))
            lane = min((lanes[parent] for parent in self.inputs[name]), default=0)
            while any((lane, n) in busy for n in span):
                lane += 1
            lanes[name] = lane
            busy |= {(lane, n) for n in span}
        return layers, lanes

    def _arrow(self, parent: str, name: str, boxes: Mapping[str, tuple[int, int, int]]) -> str:
        (left, top, height), (to_left, y, _) = boxes[parent], boxes[name]
        x0 = left + WIDTH // 2
        x = to_left + WIDTH // 2 + (70 if left > to_left else 0)
        rows = self.health[name if self.health[name]["kind"] == "branch" else parent]["rows_out"]
        label = "" if rows is None else f"{rows:,}"
        return (
            f'<path d="M{x0} {top + height}V{y - 28}H{x}V{y - 1}m-4 -7l4 7l4 -7" fill="none" stroke="{QUIET}"/>'
            f'<text x="{x + 8}" y="{y - 10}" fill="{INK}">{label}</text>'
        )

    def _box(self, name: str, x: int, y: int, height: int) -> str:
        step = self.health[name]
        border = f'stroke="{ALARM}" stroke-dasharray="4 3"' if step["rows_out"] is None else f'stroke="{QUIET}"'
        ends = "".join(
            f'<text x="{x + 10}" y="{y + 36 + LINE * n}" fill="{colour}">{text}</text>'
            for n, (text, colour) in enumerate(_ends(step))
        )
        shown = cut(name, 23)
        return (
            f'<g><title>{escape(name)}</title><rect x="{x}" y="{y}" width="{WIDTH}" height="{height}" rx="5" '
            f'fill="#f5f7fa" {border}/><text x="{x + 10}" y="{y + 19}" font-weight="bold" fill="{INK}">{escape(shown)}'
            f'</text><text x="{x + WIDTH - 10}" y="{y + 19}" text-anchor="end" fill="{QUIET}">{step["kind"]}</text>'
            f"{ends}</g>"
        )


def _ends(step: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(f"{step[end]:,} {end.replace('_', ' ')}", COLOURS.get(end, QUIET)) for end in OUTCOMES if step[end]]
