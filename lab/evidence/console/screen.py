"""A screen of the console: a function that yields its parts, and is run again whenever one of its controls changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import partial
from typing import Any, TypeAlias, TypeVar

import ipywidgets as w
import polars as pl

from lab import zones
from lab.api import Store
from lab.evidence.console.parts import Notice, Pages, bar, heading, lines

T = TypeVar("T")
Parts: TypeAlias = Iterator[w.Widget | str]  # a string is HTML
Draw: TypeAlias = Callable[..., Parts]


def zone_of(store: Store, feed: str) -> tzinfo:
    contract = store.latest_contract(feed) if feed else None
    return zones.zone(contract.timezone) if contract else UTC


@dataclass(frozen=True)
class Session:
    """What all the screens of one console share."""

    store: Store
    notice: Notice
    actor: w.Text
    show: Callable[["Screen"], None]


class Screen(w.VBox):
    """`draw(screen, *subject)` gives its content. Times are shown in the zone of its `feed`, if it has one."""

    def __init__(self, session: Session, draw: Draw, feed: str, *subject: object) -> None:
        super().__init__()
        self.session, self.store, self.notice = session, session.store, session.notice
        self.feed, self.zone = feed, zone_of(self.store, feed)
        self.pages = partial(Pages, self.notice, self.zone)
        self.commit: int | None = None  # that it was last drawn at
        self._draw, self._subject = draw, subject
        self._kept: dict[Hashable, Any] = {}
        self.add_class("screen")

    def go_to(self, draw: Draw, *subject: object, feed: str | None = None) -> None:
        """Put another screen in the place of this one, so that an answer is never out of sight."""
        self.session.show(Screen(self.session, draw, self.feed if feed is None else feed, *subject))

    def redraw(self) -> None:
        """If drawing fails, the parts before the failure are shown, and nothing of an earlier answer."""
        drawn: list[w.Widget] = []
        commit, self.commit = self.store.commit, None
        try:
            for place, part in enumerate(self._draw(self, *self._subject)):
                if isinstance(part, str):
                    # The browser rebuilds everything after the first new widget, and a box would lose the cursor.
                    html = self.kept(place, w.HTML)
                    html.value, part = part, html
                drawn.append(part)
            self.commit = commit
        finally:
            self.children = drawn

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when this key was first asked for."""
        if key not in self._kept:
            self._kept[key] = make()
        found: T = self._kept[key]
        return found

    def menu(self, name: str, options: Sequence[tuple[str, object]], default: object = None) -> w.Dropdown:
        menu = self.kept(("menu", name), lambda: self._redrawing(w.Dropdown()))
        offer(menu, options, default)
        return menu

    def box(self, name: str) -> w.Text:
        """It takes effect on Enter. The label is a placeholder, because a description is typeset as mathematics."""
        return self.kept(("box", name), lambda: self._redrawing(w.Text(placeholder=name, continuous_update=False)))

    def typed(self, names: Iterable[str]) -> dict[str, str]:
        return {name: words for name in names if (words := self.box(name).value.strip())}

    def controls(self, *widgets: w.Widget) -> w.HBox:
        return self.kept(widgets, lambda: bar(*widgets))

    def table(self, name: str, frame: pl.DataFrame) -> str:
        """A small table whole; nothing if it is empty."""
        return heading(name) + "".join(lines(frame, self.zone)) if frame.height else ""

    def _redrawing(self, control: w.Widget) -> w.Widget:
        control.observe(self.notice.guard(self.redraw), "value")
        return control


def offer(menu: w.Dropdown, options: Sequence[tuple[str, object]], default: object = None) -> None:
    """Change a menu's options, keeping its choice if that is still among them."""
    values, chosen = [value for _, value in options], menu.value
    if list(menu.options) != list(options):
        menu.options = options
        menu.value = next((value for value in (chosen, default, *values) if value in values), None)
