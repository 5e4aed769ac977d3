"""Histories and their verdicts, for people: as lines of text, or drawn."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from lab.trials.faults.checks import Judgement, in_words, judge, tally, untested
from lab.trials.faults.history import Happening, History, Readout
from lab.trials.faults.schedule import FAMILIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH = 7.5  # of a drawing, in inches
LISTED_EVENTS = 10
CALM, HARMED, READ, WRONG, MUTED = "#D6E8F5", "#FBE3B4", "#E6E9ED", "#B34700", "#57606A"


def lines(history: History) -> Iterator[str]:
    actions = history.planned.actions
    for entry in history.entries:
        name = str(actions[entry.action].plain) if entry.action < len(actions) else "at the end"
        if entry.kind == "fault":
            yield f"{name:<20} {actions[entry.action].fault.upper()} {entry.text}"
        elif entry.kind != "start":
            yield f"{name:<20} {_outcome(entry)}"


def conclusion(history: History) -> str:
    verdict, problems, families, promised, why, _ = judge(history)
    if not problems:
        return f"{verdict}: {why}" if why else verdict
    standing = "broke a promise" if promised else "never promised"
    head = f"fail, {standing} ({', '.join(FAMILIES[family] for family in families) or 'no fault'})"
    shown = dict.fromkeys(f"  {problem.check}: {problem.message}" for problem in problems)
    return "\n".join([head, *shown, f"  replay: {(history.shrunk or history).command}"])


def outcome(found: Sequence[tuple[History, Judgement]], promises: Sequence[str]) -> tuple[bool, str]:
    """Whether a campaign tested each of these promises and broke none, and its closing words."""
    judgements = [judgement for _, judgement in found]
    counts, absent = tally(judgements), untested(promises, judgements)
    unseen = {entry.text for history, _ in found for entry in history.entries if entry.kind == "blind"}
    words = [f"{in_words(counts)}.", *(f"Undecided: {why}." for why in sorted(unseen)[:3])]
    if absent:
        words.append(f"Promised, and never put to the test: {', '.join(absent)}.")
    return counts["pass"] + counts["detected"] > 0 and not counts["fail"] and not absent, "\n".join(words)


def _outcome(entry: Happening) -> str:
    if entry.reading and entry.kind == "recalled":
        sums = (f"{name}: {sum((then.totals or {}).values()):,}" for name, then in entry.reading.versions.items())
        return f"recalls an earlier total of {'; '.join(sums) or 'nothing'}"
    if entry.reading:
        return f"reads {_seen(entry.reading)}"
    forms = {"reply": "answers {}", "death": "dies of {}", "blind": "not seen: {}"}
    return forms.get(entry.kind, "fails with {}").format(entry.text)


def _seen(reading: Readout) -> str:
    published = {f"publication {number}": view for number, view in enumerate(reading.publications, 1)}
    parts = []
    for name, output in (reading.versions | published).items():
        ids, total = [str(id) for id, *_ in output.events], sum(amount for *_, amount in output.events)
        events = f"events {' '.join(ids)}" if len(ids) <= LISTED_EVENTS else f"{len(ids):,} events"
        parts.append(f"{name}: {events}, which sum to {total:,}" if ids else f"{name}: nothing")
    return "; ".join(parts) or "nothing"


def draw(failures: Mapping[str, History], title: str) -> "Figure":
    """A row for each history under its caption: time runs to the right, up to the check that failed."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(WIDTH + 0.1, 0.5 + 0.72 * len(failures)))
    top = 0.0
    for caption, history in failures.items():
        axes.text(0, top, caption, weight="bold", size=9, va="top")
        top += 0.5 + 0.62 * _row(axes, history, top + 0.3)
    axes.set(xlim=(-0.02, WIDTH), ylim=(top, -0.05), title=title)
    axes.axis("off")
    return figure


def _row(axes: "Axes", history: History, top: float) -> int:
    """Returns the number of lanes, which is how many writers were at work at once."""
    from matplotlib.patches import Rectangle

    actions, problem = history.planned.actions, judge(history).problems[0]
    faults = {e.action: e.text.partition(",")[0] for e in history.entries if e.kind == "fault"}
    running: dict[int, tuple[float, int]] = {}
    x, lanes = 0.0, 1

    def box(left: float, right: float, lane: int, head: str, detail: str, colour: str) -> None:
        y = top + 0.62 * lane
        axes.add_patch(Rectangle((left, y), right - left, 0.56, color=colour, linewidth=0))
        axes.text(left + 0.06, y + 0.17, head, size=8, va="center", family="monospace")
        axes.text(left + 0.06, y + 0.4, detail, size=7.5, va="center", color=MUTED)

    for entry in history.entries:
        action = actions[entry.action] if entry.action < len(actions) else None
        if entry.kind == "start":
            running[entry.action] = x, len(running)
            x, lanes = x + 0.15, max(lanes, len(running))
        elif action and (entry.kind in ("reply", "error", "death") or action.operation == "damage"):
            left, lane = running.pop(entry.action, (x, 0))
            outcome = {"reply": entry.text, "error": "error", "death": "dies"}.get(entry.kind)
            detail = " → ".join(filter(None, (faults.get(entry.action), outcome)))
            x = max(x + 0.15, left + 0.14 + max(0.069 * len(str(action)), 0.06 * len(detail)))
            box(left, x, lane, str(action), detail, HARMED if action.fault else CALM)
            x += 0.06
        elif entry.kind in ("reading", "unreadable") and not running:
            box(x, x + 0.45, 0, "read", "", READ)
            x += 0.51
    message = problem.message.partition(": ")[0] if problem.check == "recovers" else problem.message
    said = textwrap.fill(f"\N{BALLOT X} {problem.check}: {message}", max(20, int((WIDTH - x) / 0.068)))
    axes.text(x + 0.04, top + 0.28, said, color=WRONG, size=8.5, va="center")
    return lanes
