"""A screen of the console: a function that yields its parts, and is run again whenever one of its controls changes.

A screen keeps each widget that it has made, and gives it new content the next time. So the reader's choices, page and
cursor stay, and a console that is left open does not grow.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any, TypeAlias, TypeVar

import ipywidgets as w
import polars as pl

from lab import LabError, Store, zones
from lab.evidence.console.parts import Row, heading, lines, note, plain

T = TypeVar("T")
Parts: TypeAlias = Iterator[w.Widget | str]  # a string is HTML
Draw: TypeAlias = Callable[..., Parts]
Fetch: TypeAlias = Callable[[int, int], pl.DataFrame]  # offset and limit
Action: TypeAlias = Callable[[], str | None]  # gives any HTML for the notice

PAGE_ROWS = 10


def zone_of(store: Store, feed: str) -> tzinfo:
    contract = store.latest_contract(feed) if feed else None
    return zones.zone(contract.timezone) if contract else UTC


class Session:
    """What all the screens of one console share. `notice` shows an action's result or error."""

    def __init__(self, store: Store, show: Callable[["Screen"], None]) -> None:
        self.store, self.show = store, show
        self.notice, self.actor = w.HTML().add_class("notice"), w.Text(placeholder="actor")
        self._busy = False

    def guard(self, action: Action) -> Callable[..., None]:
        """A callback whose exception is seen. Changes that another action makes to a widget do not set it off."""

        def callback(*_: object) -> None:
            if self._busy:
                return
            self._busy, self.notice.value, said = True, note("Working…"), None
            try:
                said = action()
            except (Exception, pl.exceptions.PanicException) as error:
                said = note(error if isinstance(error, LabError) else f"{type(error).__name__}: {error}", "bad")
            finally:
                self._busy, self.notice.value = False, said or ""

        return callback

    def button(self, label: str, action: Action) -> w.Button:
        """A click that was on its way when the button was disabled, as the second of a double click is, is dropped."""
        made, guarded = w.Button(description=label), self.guard(action)
        made.on_click(lambda _: None if made.disabled else guarded())
        return made


class Screen:
    """`draw(screen, *subject)` gives its content. Times are shown in the zone of its `feed`, if it has one."""

    def __init__(self, session: Session, draw: Draw, feed: str, *subject: object) -> None:
        self.session, self.store = session, session.store
        self.feed, self.zone = feed, zone_of(self.store, feed)
        self.true_at: int | None = None  # the commit at which it need not be drawn again
        self._draw = partial(draw, self, *subject)
        self._kept: dict[Hashable, Any] = {}
        self._actions: dict[Hashable, Action] = {}  # what each button does now
        self._offsets: dict[str, int] = {}  # of the page that each table is at

    @property
    def widget(self) -> w.VBox:
        return self.kept("screen", lambda: w.VBox().add_class("screen"))

    def go_to(self, draw: Draw, *subject: object, feed: str | None = None) -> None:
        """Put another screen in the place of this one, so that an answer is never out of sight."""
        self.session.show(Screen(self.session, draw, self.feed if feed is None else feed, *subject))

    def redraw(self) -> None:
        """If drawing fails, the parts before the failure are shown, and nothing of an earlier answer."""
        drawn: list[w.Widget] = []
        self.true_at = self.store.commit
        try:
            for place, part in enumerate(self._draw()):
                drawn.append(self._html(place, part) if isinstance(part, str) else part)
        except BaseException:
            self.true_at = None
            raise
        finally:
            self.widget.children = drawn

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when this key was first asked for."""
        if key not in self._kept:
            self._kept[key] = make()
        found: T = self._kept[key]
        return found

    def clock(self) -> str:
        """The time now, for a screen that changes as it passes. page.js refreshes such a screen."""
        self.true_at = None
        return note(f"As of {plain(datetime.now(UTC), self.zone)}", "quiet clock")

    def bar(self, *widgets: w.Widget, kind: str = "bar") -> w.HBox:
        return self.kept(widgets, lambda: w.HBox(widgets).add_class(kind))

    def button(self, label: str, action: Action, place: Hashable = None) -> w.Button:
        """`place` tells apart the buttons that have one label."""
        self._actions[label, place] = action
        return self.kept((label, place), lambda: self.session.button(label, lambda: self._actions[label, place]()))

    def beside(self, button: w.Button, html: str) -> w.HBox:
        return self.bar(button, self._html(button, html), kind="pick")

    def link(self, words: str, draw: Draw, *subject: object) -> w.HBox:
        """A sentence that leads to another screen."""
        return self.beside(self.button("Open", partial(self.go_to, draw, *subject), words), note(words, "plain"))

    def menu(self, name: str, options: Sequence[tuple[str, object]], default: object = None) -> w.Dropdown:
        menu = self.kept(("menu", name), lambda: self._redrawing(w.Dropdown()))
        offer(menu, options, default)
        return menu

    def box(self, name: str) -> w.Text:
        """It takes effect on Enter. The label is a placeholder, because a description is typeset as mathematics."""
        return self.kept(("box", name), lambda: self._redrawing(w.Text(placeholder=name, continuous_update=False)))

    def boxes(self, names: Iterable[str]) -> w.HBox:
        return self.bar(*map(self.box, names), kind="boxes")

    def typed(self, names: Iterable[str]) -> Mapping[str, str]:
        return {name: words for name in names if (words := self.box(name).value.strip())}

    def pages(
        self,
        name: str,
        source: pl.DataFrame | Fetch,
        pick: Callable[[Row], None] | None = None,
        *,
        count: int | None = None,
        hidden: Sequence[str] = (),
    ) -> w.VBox:
        """A table that fetches one page at a time. With `pick`, each row has a button that hands it over, whole."""
        fetch, count = (source.slice, source.height) if isinstance(source, pl.DataFrame) else (source, count)
        table = self.kept(("table", name), lambda: w.VBox().add_class("table"))

        def turn(offset: int) -> None:
            fetched = fetch(offset, PAGE_ROWS + 1)
            page, self._offsets[name] = fetched.head(PAGE_ROWS), offset
            if offset and page.is_empty():  # the table has become shorter
                return turn(0)
            extent, turns = str(page.height or "none"), []
            if offset or fetched.height > PAGE_ROWS:
                extent = f"{offset + 1:,} to {offset + page.height:,}" + (f" of {count:,}" if count else "")
                back = self.button("Previous", partial(turn, offset - PAGE_ROWS), name)
                on = self.button("Next", partial(turn, offset + PAGE_ROWS), name)
                back.disabled, on.disabled, turns = not offset, fetched.height <= PAGE_ROWS, [back, on]
            head, *body = lines(page.drop(hidden), self.zone) if page.height else [""]
            rows = [self._html((name, "lines"), head if pick else "".join([head, *body]))]
            if pick:
                for place, row in enumerate(page.iter_rows(named=True)):
                    rows.append(self.beside(self.button("Open", partial(pick, row), (name, place)), body[place]))
            above = self.bar(self._html((name, "extent"), heading(f"{name}: {extent}")), *turns)
            table.children = (above, self.bar(*rows, kind="rows"))

        turn(self._offsets.get(name, 0))
        return table

    def _html(self, place: Hashable, content: str) -> w.HTML:
        html = self.kept(("html", place), w.HTML)
        html.value = content
        return html

    def _redrawing(self, control: w.Widget) -> w.Widget:
        def choose() -> None:
            self._offsets.clear()
            self.redraw()

        control.observe(self.session.guard(choose), "value")
        return control


def offer(menu: w.Dropdown, options: Sequence[tuple[str, object]], default: object = None) -> None:
    """Change a menu's options, keeping its choice if that is still among them."""
    values, chosen = [value for _, value in options], menu.value
    if list(menu.options) != list(options):
        menu.options = options
        menu.value = next((value for value in (chosen, default, *values) if value in values), None)
