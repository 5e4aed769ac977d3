"""What screens are made of. Every value reaches the page through `text`, and so stays text."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from datetime import date, datetime, tzinfo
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
CELL_CHARACTERS = 600
SOURCE_CHARACTERS = 1_000_000
COLUMN_CHARACTERS = 80
JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # part of the spelling of Persian, Hindi and emoji
TONES = {
    **dict.fromkeys(("applied", "accepted", "on time", "ok", "pass", "current", "acknowledged"), "good"),
    **dict.fromkeys(("held", "hold", "came late", "withheld", "pending", "received", "withdrawn"), "wary"),
    **dict.fromkeys(("rejected", "reject", "missing", "late", "invalid", "conflict", "disputed"), "bad"),
}
TONED = ("status", "outcome", "action")


def plain(value: object, zone: tzinfo | None = None) -> str:
    """A value as it is shown. An instant is given in `zone`, and says so."""
    if isinstance(value, datetime):
        return f"{value.astimezone(zone) if zone and value.tzinfo else value:%Y-%m-%d %H:%M:%S %Z}".rstrip()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, list):
        return "\n".join(plain(item, zone) for item in value)
    return value.isoformat() if isinstance(value, date) else "" if value is None else str(value)


def assignments(values: Row | str | None, zone: tzinfo | None = None) -> str:
    """A row, or its JSON, as `column=value, …`."""
    row = values if isinstance(values, dict) else json.loads(values or "{}", parse_float=str)
    return ", ".join(f"{name}={'(missing)' if value is None else plain(value, zone)}" for name, value in row.items())


def text(value: object, limit: int = SOURCE_CHARACTERS) -> str:
    """HTML for a value. Control and direction characters are spelled out, so that none can disguise its neighbours."""

    def is_written(letter: str) -> bool:
        return letter.isprintable() or letter in f"\n{JOINERS}" or unicodedata.category(letter) == "Zs"

    whole = plain(value)
    shown = "".join(letter if is_written(letter) else ascii(letter)[1:-1] for letter in whole[:limit])
    return escape(shown) + (f"… ({len(whole):,} characters)" if len(whole) > limit else "")


def title(words: object) -> str:
    return f"<h3>{text(words)}</h3>"


def heading(words: object) -> str:
    return f"<h4>{text(words)}</h4>"


def note(message: object, tone: str = "quiet") -> str:
    return f'<p class="{tone}">{text(message)}</p>' if message else ""


def verbatim(source: str) -> str:
    return f"<pre>{text(source)}</pre>"


def lines(frame: pl.DataFrame, zone: tzinfo) -> list[str]:
    """The header and each row, as grids with the same columns. A column with no values is left out."""
    columns = [column for column in frame if column.count()] or frame.get_columns()
    cells = [[column.name, *(plain(value, zone) for value in column.to_list())] for column in columns]
    longest = (max(len(line) for cell in column for line in cell.split("\n")) for column in cells)
    tracks = " ".join(f"minmax({min(n, 12) + 2}ch,{min(n, COLUMN_CHARACTERS) + 2}ch)" for n in longest)

    def cell(column: pl.Series, value: str) -> str:
        kind = "number" if column.dtype.is_numeric() else TONES.get(value, "") if column.name in TONED else ""
        return f'<span class="{kind}" data-name="{text(column.name)}">{text(value, CELL_CHARACTERS)}</span>'

    return [
        f'<div class="{"line" if number else "line head"}" style="grid-template-columns:{tracks}">'
        f"{''.join(map(cell, columns, values))}</div>"
        for number, values in enumerate(zip(*cells, strict=True))
    ]


def bar(*widgets: w.Widget) -> w.HBox:
    return w.HBox(widgets).add_class("bar")


class Notice(w.HTML):
    """Where an action's result or error is shown. An exception in a widget's callback would otherwise go unseen."""

    def __init__(self) -> None:
        super().__init__()
        self._busy = False

    def guard(self, action: Callable[[], object]) -> Callable[..., None]:
        """A callback for a person's action. Changes that another action makes to a widget do not set it off."""

        def callback(*_: object) -> None:
            if self._busy:
                return
            waiting = note("Working…")
            self._busy, self.value = True, waiting
            try:
                action()
            except (Exception, pl.exceptions.PanicException) as error:
                self.value = note(error if isinstance(error, LabError) else f"{type(error).__name__}: {error}", "bad")
            finally:
                self._busy, self.value = False, "" if self.value == waiting else self.value

        return callback

    def button(self, label: str, action: Callable[[], object]) -> w.Button:
        """A click that was on its way when the button was disabled, as the second of a double click is, is dropped."""
        made, guarded = w.Button(description=label), self.guard(action)
        made.on_click(lambda _: None if made.disabled else guarded())
        return made


class Pages(w.VBox):
    """A table that fetches one page at a time. With `pick`, each row has a button that hands it over, whole."""

    def __init__(
        self,
        notice: Notice,
        zone: tzinfo,
        name: str,
        source: pl.DataFrame | Fetch,
        pick: Callable[[Row], object] | None = None,
        *,
        count: int | None = None,
        hidden: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._notice, self._zone, self._name, self._pick, self._hidden = notice, zone, name, pick, hidden
        self._fetch = source.slice if isinstance(source, pl.DataFrame) else source
        self._count = source.height if isinstance(source, pl.DataFrame) else count
        self._turn(0)

    def _turn(self, offset: int) -> None:
        fetched = self._fetch(offset, PAGE_ROWS + 1)
        page = fetched.head(PAGE_ROWS)
        extent, turns = str(page.height or "none"), []
        if offset or fetched.height > PAGE_ROWS:
            of = "" if self._count is None else f" of {self._count:,}"
            extent = f"{offset + 1:,} to {offset + page.height:,}{of}"
            back = self._notice.button("Previous", partial(self._turn, offset - PAGE_ROWS))
            on = self._notice.button("Next", partial(self._turn, offset + PAGE_ROWS))
            back.disabled, on.disabled = not offset, fetched.height <= PAGE_ROWS
            turns = [w.HBox([back, on])]
        above = bar(w.HTML(heading(f"{self._name}: {extent}")), *turns)
        head, *body = lines(page.drop(self._hidden), self._zone) if page.height else [""]
        if self._pick is None:
            self.children = (above, w.HTML("".join([head, *body])))
            return
        rows = [
            w.HBox([self._notice.button("Open", partial(self._pick, row)), w.HTML(line)]).add_class("pick")
            for row, line in zip(page.iter_rows(named=True), body, strict=True)
        ]
        self.children = (above, w.HTML(head).add_class("indented"), *rows)
