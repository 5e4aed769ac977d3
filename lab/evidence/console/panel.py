"""A tab of the console, and the view of one record's supplied bytes that several tabs end in."""

from collections.abc import Callable
from dataclasses import dataclass

import ipywidgets as w
import polars as pl

from lab.api import Store
from lab.evidence.console.parts import Notice, button, heading, note, text
from lab.pipeline.results.explain import with_raw


@dataclass(frozen=True)
class Session:
    store: Store
    follow: Callable[[str, int], None]  # shows the trace of a batch's record


class Panel(w.VBox):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.store, self.notice = session, session.store, Notice()
        self.feed, self._seen = "", 0

    def load(self) -> None:
        raise NotImplementedError

    def visit(self, feed: str, *, afresh: bool = False) -> None:
        """Load if the feed or the store has changed, and otherwise keep the reader's place."""
        with self.notice.working():
            commit = self.store.commit
            if afresh or (feed, commit) != (self.feed, self._seen):
                self.feed, self._seen = feed, 0
                self.load()
                self._seen = commit


class Source(w.VBox):
    def __init__(self, panel: Panel) -> None:
        super().__init__()
        self._context, self._place = panel.store.context, ("", 0)
        self.shown = w.HTML()
        self.follow = button("Follow this record", panel.notice.guard(lambda: panel.session.follow(*self._place)))
        self.follow.layout.align_self = "flex-start"

    def clear(self) -> None:
        self.children: tuple[w.Widget, ...] = ()

    def show(self, reading: str, record: int, line: int) -> None:
        self.clear()
        context = self._context
        read = context.state.readings[reading]
        received = context.state.batches[read.batch].received
        raw = with_raw(context, pl.DataFrame({"line": [line]}), reading)["raw"].item()
        self._place = received.batch, record
        self.shown.value = (
            heading(f"Line {line:,} of {received.file}, as supplied")
            + f"<pre>{text(raw.decode(context.contract(read.contract).file.encoding, 'backslashreplace'))}</pre>"
            + note(f"Record {record:,} of batch {received.batch}. The file still has SHA-256 {received.artifact}.")
        )
        self.children = (self.shown, self.follow)
