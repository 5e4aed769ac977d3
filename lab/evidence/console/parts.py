"""The HTML that screens are made of. Every value reaches the page through `text`, and so stays text."""

import json
import unicodedata
from datetime import datetime, tzinfo
from decimal import Decimal
from functools import partial
from html import escape
from typing import Any, TypeAlias

import polars as pl

Row: TypeAlias = dict[str, Any]

CELL_CHARACTERS = 600
SOURCE_CHARACTERS = 1_000_000
UNBROKEN_CHARACTERS = 12  # a column is never made narrower than this much of a value
JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # part of the spelling of Persian, Hindi and emoji
TONES = {
    **dict.fromkeys(("applied", "accepted", "on time", "ok", "pass", "current", "acknowledged"), "good"),
    **dict.fromkeys(("held", "hold", "came late", "withheld", "pending", "received", "withdrawn", "behind"), "wary"),
    **dict.fromkeys(("rejected", "reject", "missing", "late", "gaps", "invalid", "conflict", "disputed"), "bad"),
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
    return "" if value is None else str(value)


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


def note(message: object, kind: str = "quiet", tag: str = "p") -> str:
    """A paragraph of one of the kinds in style.css; nothing if there is no message."""
    return f'<{tag} class="{kind}">{text(message)}</{tag}>' if message else ""


title = partial(note, kind="", tag="h3")
heading = partial(note, kind="", tag="h4")
verbatim = partial(note, kind="", tag="pre")


def lines(frame: pl.DataFrame, zone: tzinfo) -> list[str]:
    """The header and each row of a table."""

    def cell(name: str, value: str) -> str:
        kind = "number" if frame.schema[name].is_numeric() else TONES.get(value, "") if name in TONED else ""
        width = f"min-width:{min(len(value), UNBROKEN_CHARACTERS)}ch"
        return f'<span class="{kind}" style="{width}" data-name="{text(name)}">{text(value, CELL_CHARACTERS)}</span>'

    rows = [frame.columns, *([plain(value, zone) for value in row] for row in frame.iter_rows())]
    return [
        f'<div class="{"line" if number else "line head"}">{"".join(map(cell, frame.columns, row))}</div>'
        for number, row in enumerate(rows)
    ]
