"""The review console: a store's history in ipywidgets. It reads a page at a time, and changes only what is decided."""

from functools import partial
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import ipywidgets as w

from lab.api import Store
from lab.evidence.console import deliveries, results
from lab.evidence.console.parts import note
from lab.evidence.console.screen import Draw, Screen, Session, offer

TABS: dict[str, Draw] = {
    "Waiting": deliveries.waiting,
    "Batches": deliveries.batches,
    "Arrivals": deliveries.arrivals,
    "Rejected": deliveries.rejected,
    "Totals": results.totals,
    "Calculations": results.calculations,
    "Trace": results.trace,
}
ACROSS_FEEDS = ("Waiting", "Calculations")


class Console(w.VBox):
    """Opens a store, or with none, a demonstration that lasts as long as this object."""

    def __init__(self, store: Store | str | Path | None = None) -> None:
        super().__init__()
        place = "A demonstration with made-up data"
        if store is None:
            self._folder = TemporaryDirectory(prefix="lab-review-")
            self.store: Store = import_module("lab.notebooks.demonstration").build(Path(self._folder.name))
        else:
            self.store = store if isinstance(store, Store) else Store(store, create=False)
            place = self.store.location
        self._session = session = Session(self.store, self._show)
        self._tab, self._feed, self._body = "Waiting", w.Dropdown(), w.VBox().add_class("body")
        self._first_screens: dict[tuple[str, str], Screen] = {}  # by tab and feed, with the choices made on each
        self._opened: list[Screen] = []  # from the tab's first screen to the one that is shown

        self._tabs = [session.button(name, partial(self._visit, name)) for name in TABS]
        self._back = session.button("Back", self._go_back)
        refresh = session.button("Refresh", self._refresh).add_class("refresh")
        self._feed.observe(session.guard(lambda: self._visit(self._tab)), "value")
        tools = [self._back, refresh, self._feed, w.HTML(note(place)).add_class("place")]
        bars = (w.HBox(widgets).add_class("bar") for widgets in (self._tabs, tools))
        style = w.HTML(f"<style>{files(__name__).joinpath('style.css').read_text()}</style>")
        self.children = (style, *bars, session.notice, self._body)
        # Two dollar signs in a file are not mathematics.
        self.add_class("lab-console").add_class("tex2jax_ignore").add_class("mathjax_ignore")
        self._tabs[0].click()

    def __repr__(self) -> str:
        return f"Console(feeds={self.store.feeds()})"

    def _visit(self, tab: str) -> None:
        feed = "" if tab in ACROSS_FEEDS else self._feed.value
        self._tab, self._opened = tab, []
        self._show(self._first_screens.setdefault((tab, feed), Screen(self._session, TABS[tab], feed)))

    def _go_back(self) -> None:
        self._opened.pop()
        self._show(self._opened.pop())

    def _refresh(self) -> None:
        self._opened[-1].true_at = None
        self._show(self._opened.pop())

    def _show(self, screen: Screen) -> None:
        self._opened.append(screen)
        offer(self._feed, [(name, name) for name in self.store.feeds()])
        self._feed.value = screen.feed or self._feed.value
        self._feed.layout.display = "none" if self._tab in ACROSS_FEEDS else None
        self._back.disabled = len(self._opened) == 1
        for tab in self._tabs:
            tab.disabled = not (self._feed.value or tab.description in ACROSS_FEEDS)
            tab.button_style = "primary" if tab.description == self._tab else ""
        try:
            if screen.true_at != self.store.commit:
                screen.redraw()
        finally:
            self._body.children = (screen.widget,)
