"""Decisions on batches and exports, which are all that the console changes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import ipywidgets as w
import polars as pl

from lab import Batch, Preview
from lab.evidence.console.parts import heading, note, plain
from lab.evidence.console.screen import Parts, Screen
from lab.wording import counted

Decide = Callable[..., str]  # takes `actor` and `reason`, and gives the notice


def decision(screen: Screen, choices: Mapping[str, tuple[Decide, str]]) -> Parts:
    """A button for each choice, beside what it will do. They wait for an actor and a reason.

    A decision uses its reason up, so a double click makes one.
    """
    actor, reason = screen.session.actor, screen.kept("reason", lambda: w.Text(placeholder="reason"))

    def decide(how: Decide) -> str:
        given, reason.value = reason.value, ""
        try:
            return how(actor=actor.value, reason=given)
        finally:
            screen.redraw()  # a refusal means that someone else has decided, and the screen should say what

    def enable(button: w.Button, *_: object) -> None:
        button.disabled = not (actor.value.strip() and reason.value.strip())

    yield heading("Decide") + note("Give your name and a reason. Both are recorded.")
    yield screen.bar(actor, reason)
    for label, (how, effect) in choices.items():
        enable(button := screen.button(label, partial(decide, how)))
        for box in (actor, reason):
            screen.kept((box, button), partial(box.observe, partial(enable, button), "value"))
        yield screen.beside(button, note(effect, "plain")).add_class("choice")


def about_batch(screen: Screen, found: Batch, previews: Sequence[Preview]) -> Parts:
    """Each action that is open to a waiting batch, with the totals that it will give."""

    def take(preview: Preview, **authority: str) -> str:
        outcome = getattr(screen.store, preview.action)(found.id, **authority, **preview.options)
        said = f"{outcome.file} is now {outcome.status}: {counted(outcome.accepted, 'record')} accepted."
        return note([said, *outcome.reasons], "wary" if outcome.refused else "good")

    def effect(preview: Preview) -> str:
        total = "" if preview.total is None else f"a total of {plain(preview.total)} in "
        return f"The file is then {preview.status}, and the feed has {total}{counted(preview.records, 'record')}."

    yield from decision(screen, {each.label: (partial(take, each), effect(each)) for each in previews})
    changing = [each for each in previews if each.status != found.status]
    totals = [each.totals.with_columns(_after=pl.lit(each.label)) for each in changing if each.totals is not None]
    if len(totals) > 1:  # Discard is the last, and gives the totals as they are
        groups = pl.concat(totals).with_columns(_all=0).drop("records").pivot("_after", values="total").drop("_all")
        differ = pl.concat_list(groups.columns[-len(totals) :]).list.n_unique() > 1
        yield screen.pages(
            "Totals that would change", groups.filter(differ).rename({"Discard": "As they stand"}, strict=False)
        )
