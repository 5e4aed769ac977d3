"""What the panels share. Every value reaches the page through `text`, and so stays text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from html import escape
from typing import Any, TypeAlias

import ipywidgets as w
import polars as pl

from lab.errors import LabError

Row: TypeAlias = dict[str, Any]
Fetch: TypeAlias = Callable[[int, int], pl.DataFrame]  # offset and limit

PAGE_ROWS = 10
CELL_CHARACTERS = 2_000
COLUMN_CHARACTERS = 80
TONES = {
    **dict.fromkeys(("applied", "accepted", "on time", "ok", "pass", "current", "acknowledged"), "good"),
    **dict.fromkeys(("held", "hold", "came late", "withheld", "pending", "received", "withdrawn"), "wary"),
    **dict.fromkeys(("rejected", "reject", "missing", "late", "invalid", "conflict", "disputed"), "bad"),
}
TONED = ("status", "outcome", "action")


def plain(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, list):
        return "\n".join(map(plain, value))
    return value.isoformat() if isinstance(value, date) else "" if value is None else str(value)


def text(value: object) -> str:
    """HTML for a value. Control and direction characters are spelled out, so that none can disguise its neighbours."""
    whole = plain(value)
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in whole[:CELL_CHARACTERS])
    return escape(shown) + (f"… ({len(whole):,} characters)" if len(whole) > CELL_CHARACTERS else "")


def heading(title: object) -> str:
    return f"<h4>{text(title)}</h4>"


def note(message: object, tone: str = "quiet") -> str:
    return f'<p class="{tone}">{text(message)}</p>'


def lines(frame: pl.DataFrame) -> list[str]:
    """The header and each row, as grids with the same columns. A column with no values is left out."""
    columns = [column for column in frame if column.count()]
    longest = (max(len(line) for v in (c.name, *c.to_list()) for line in plain(v).split("\n")) for c in columns)
    tracks = " ".join(f"minmax({min(n, 16) + 2}ch,{min(n, COLUMN_CHARACTERS) + 2}ch)" for n in longest)

    def cell(column: pl.Series, value: object) -> str:
        tone = TONES.get(str(value), "") if column.name in TONED else ""
        return f'<span class="{"number" if column.dtype.is_numeric() else tone}">{text(value)}</span>'

    header = [column.name for column in columns]
    return [
        f'<div class="{"line" if number else "line head"}" style="grid-template-columns:{tracks}">'
        f"{''.join(map(cell, columns, values))}</div>"
        for number, values in enumerate([header, *zip(*(column.to_list() for column in columns), strict=True)])
    ]


def table(title: str, frame: pl.DataFrame) -> str:
    """A small table whole, under a title; nothing if it is empty."""
    return heading(title) + "".join(lines(frame)) if frame.height else ""


def button(label: str, action: Callable[[], object]) -> w.Button:
    made = w.Button(description=label)
    made.on_click(lambda _: action())
    return made


def field(placeholder: str) -> w.Text:
    """The label is a placeholder, because a widget's description is typeset as mathematics."""
    return w.Text(placeholder=placeholder, continuous_update=False)


def bar(*widgets: w.Widget) -> w.HBox:
    return w.HBox(widgets, layout={"flex_flow": "row wrap"})


def offer(menu: w.Dropdown, options: Sequence[tuple[str, object]], default: object = None) -> None:
    """Change a menu's options, keeping its choice if that is still among them."""
    values, chosen = [value for _, value in options], menu.value
    menu.options = options
    menu.value = next((value for value in (chosen, default, *values) if value in values), None)


class Notice(w.HTML):
    """Where an action's result or error is shown. An exception in a widget's callback would otherwise go unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.busy = False

    @contextmanager
    def working(self) -> Iterator[None]:
        if self.busy:
            yield
            return
        waiting = note("Working…")
        self.busy, self.value = True, waiting
        try:
            yield
        except Exception as error:
            self.value = note(error if isinstance(error, LabError) else f"{type(error).__name__}: {error}", "bad")
        finally:
            self.busy, self.value = False, "" if self.value == waiting else self.value

    def guard(self, action: Callable[[], object]) -> Callable[..., None]:
        """A callback for a person's action. Changes that another action makes to a widget do not set it off."""

        def callback(*_: object) -> None:
            if not self.busy:
                with self.working():
                    action()

        return callback


class Pages(w.VBox):
    """A table that fetches one page at a time. With `pick`, each row has a button that hands it over."""

    def __init__(self, notice: Notice, pick: Callable[[Row], object] | None = None, verb: str = "Open") -> None:
        self._pick, self._offset = pick, 0
        self._fetch: Fetch = pl.DataFrame().slice
        self._view: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone
        self._name = ""
        self._count: int | None = None
        self.page = pl.DataFrame()
        self.buttons = [button(verb, notice.guard(partial(self._choose, n))) for n in range(PAGE_ROWS if pick else 0)]
        self._cells = [w.HTML() for _ in self.buttons]
        self._rows = [w.HBox(pair).add_class("pick") for pair in zip(self.buttons, self._cells, strict=True)]
        self.title, self._head = w.HTML(), w.HTML().add_class("indented" if pick else "whole")
        self.back = button("Previous", notice.guard(lambda: self._turn(self._offset - PAGE_ROWS)))
        self.on = button("Next", notice.guard(lambda: self._turn(self._offset + PAGE_ROWS)))
        self._turner = bar(self.back, self.on)
        super().__init__()

    def show(
        self,
        name: str,
        source: pl.DataFrame | Fetch,
        count: int | None = None,
        view: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone,
    ) -> None:
        """`view` makes what is shown of a page; `pick` gets the row as it was fetched."""
        self._fetch, self._count = (
            (source.slice, source.height) if isinstance(source, pl.DataFrame) else (source, count)
        )
        self._name, self._view = name, view
        self.clear()
        self._turn(0)

    def clear(self) -> None:
        self.children, self.page = (), pl.DataFrame()

    def _turn(self, offset: int) -> None:
        offset = max(0, offset)
        fetched = self._fetch(offset, PAGE_ROWS + 1)
        self._offset, self.page = offset, fetched.head(PAGE_ROWS)
        self.back.disabled, self.on.disabled = not offset, fetched.height <= PAGE_ROWS
        whole = self.back.disabled and self.on.disabled
        of = "" if self._count is None else f" of {self._count:,}"
        extent = f"{self.page.height or 'none'}" if whole else f"{offset + 1:,} to {offset + self.page.height:,}{of}"
        self.title.value = heading(f"{self._name}: {extent}")
        head, *body = lines(self._view(self.page)) if self.page.height else [""]
        self._head.value = head if self._pick else "".join([head, *body])
        for row, cell, line in zip(self._rows, self._cells, body, strict=False):
            cell.value = line
            row.remove_class("picked")
        self.children = (self.title, self._head, *self._rows[: len(body)], *([] if whole else [self._turner]))

    def _choose(self, number: int) -> None:
        for row in self._rows:
            row.remove_class("picked")
        self._rows[number].add_class("picked")
        if self._pick:
            self._pick(self.page.row(number, named=True))
