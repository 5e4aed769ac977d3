"""The review console: a store's history in ipywidgets. It reads a page at a time, and changes only what is decided."""

from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import ipywidgets as w

from lab.api import Store
from lab.evidence.console import demonstration
from lab.evidence.console.batches import Arrivals, Batches, Rejected
from lab.evidence.console.panel import Session
from lab.evidence.console.parts import Notice, bar, button, note, offer
from lab.evidence.console.results import Totals, Trace


class Console(w.VBox):
    """Opens a store, or with none, a demonstration that lasts as long as this object."""

    def __init__(self, store: Store | str | Path | None = None) -> None:
        super().__init__()
        self._place = "A demonstration with made-up data"
        if store is None:
            self._folder = TemporaryDirectory(prefix="lab-review-")
            self.store = demonstration.build(Path(self._folder.name))
        else:
            self.store = store if isinstance(store, Store) else Store(store, create=False)
            self._place = self.store.context.storage.location
        session = Session(self.store, self._follow)
        self.batches, self.arrivals, self.rejected = Batches(session), Arrivals(session), Rejected(session)
        self.totals, self.trace = Totals(session), Trace(session)
        panels = [self.batches, self.arrivals, self.rejected, self.totals, self.trace]
        self.tabs = w.Tab(panels, titles=[type(panel).__name__ for panel in panels])
        self.feed, self.about, self.notice = w.Dropdown(), w.HTML(), Notice()
        self.feed.observe(self.notice.guard(self._visit), "value")
        self.tabs.observe(self.notice.guard(self._visit), "selected_index")
        self.refresh = button("Refresh", self.notice.guard(lambda: self._visit(afresh=True)))
        style = w.HTML(f"<style>{files(__name__).joinpath('style.css').read_text()}</style>")
        self.children = (style, bar(self.feed, self.refresh, self.about, self.notice), self.tabs)
        # Two dollar signs in a file are not mathematics.
        self.add_class("lab-console").add_class("tex2jax_ignore").add_class("mathjax_ignore")
        self.refresh.click()

    def __repr__(self) -> str:
        return f"Console(feeds={self.store.feeds()})"

    def _visit(self, *, afresh: bool = False) -> None:
        offer(self.feed, [(name, name) for name in self.store.feeds()])
        self.about.value = note(self._place if self.feed.value else f"{self._place} has had no delivery yet")
        self.tabs.layout.display = None if self.feed.value else "none"
        if self.feed.value:
            self.tabs.children[self.tabs.selected_index].visit(self.feed.value, afresh=afresh)

    def _follow(self, batch: str, record: int) -> None:
        self.tabs.selected_index = self.tabs.children.index(self.trace)
        self.trace.notice.guard(lambda: self.trace.show(batch, record=record))()
