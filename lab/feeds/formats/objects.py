"""JSON objects: one on each line, or the items of one array, whose `line` is their place in it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from lab.feeds.formats.blocks import Fault, Row, Table, as_text, row_blocks
from lab.feeds.formats.layout import MAX_ROW_BYTES, HeaderSearch, UnreadableFile, check_width
from lab.feeds.formats.streams import Lines, open_lines
from lab.feeds.terms import Terms, fold

_FIRST, _NEXT = re.compile(r"\s*\[\s*", re.ASCII), re.compile(r"\s*,\s*", re.ASCII)


def is_json(start: bytes) -> bool:
    if re.match(rb'\s*\{[ \t]*[\r\n]\s*"', start):
        raise UnreadableFile("format", "the file is one JSON object; expected an array of objects, or one on each line")
    return bool(re.match(rb'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*\Z', start))


def texts(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each object as it was written."""
    with open_lines(path, encoding) as text:
        if text.peek().lstrip().startswith(b"["):
            yield from _items(text)
        else:
            lines = enumerate(map(bytes.decode, text), 1)
            yield from ((line, written.rstrip("\r\n")) for line, written in lines if written.strip())


def _items(text: Lines) -> Iterator[tuple[int, str]]:
    """Read a piece at a time, since a whole array is often one line."""
    scan = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode
    buffer, at, number = "", 0, 0
    for piece in text.pieces():
        buffer, at = buffer[at:] + piece, 0
        with suppress(ValueError, RecursionError):  # The next piece may complete the item.
            while gap := (_NEXT if number else _FIRST).match(buffer, at):
                end = scan(buffer, gap.end())[1]
                if end == len(buffer) and not text.exhausted:  # A number may go on.
                    break
                at, number = end, number + 1
                yield number, buffer[gap.end() : end]
        if len(buffer) - at > MAX_ROW_BYTES:
            break
    if not (text.exhausted and re.fullmatch(r"\s*\]\s*" if number else r"\s*\[\s*\]\s*", buffer[at:], re.ASCII)):
        message = f"after item {number}, the JSON array is damaged, cut short or has one over {MAX_ROW_BYTES >> 20} MiB"
        raise UnreadableFile("format", message, number + 1)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it gives a key twice")
    return found


def _objects(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any] | Fault]]:
    decode = json.JSONDecoder(parse_float=Decimal, parse_constant=str, object_pairs_hook=unique_keys).decode
    for line, text in texts(path, encoding):
        try:
            value = decode(text)
            if "\\u" in text:
                (as_text(value) or "").encode()  # Half of a surrogate pair is not text.
        except (ValueError, ArithmeticError, RecursionError):
            value = None
        if not isinstance(value, dict):
            value = Fault(line, "json", text, "this is not one JSON object with distinct keys")
        yield line, value


def keys_of(path: Path, encoding: str) -> tuple[list[str], dict[str, int]]:
    """A header of the keys that any object has, and each key's position. Keys that differ only as headers share one."""
    keys: dict[str, int] = {}
    positions: dict[str, int] = {}
    for _, value in _objects(path, encoding):
        if isinstance(value, dict) and not value.keys() <= keys.keys():
            keys |= {key: positions.setdefault(fold(key), len(positions)) for key in value}
            check_width(len(keys))
    return list({position: key for key, position in keys.items()}.values()), keys


def open_json(path: Path, contract: Terms) -> Table:
    header, keys = keys_of(path, contract.file.encoding)
    seen, sources = set(map(fold, header)), contract.sources()
    # Writers of JSON commonly leave out what is null, so a key counts as gone only where another may be its new name.
    all_known = seen <= {fold(name) for source in sources.values() for name in source.names}
    for name, names, _ in sources.values():
        may_be_null = not contract.columns[name].required or contract.columns[name].second_header
        if all_known and may_be_null and seen.isdisjoint(map(fold, names)):
            header += names[:1]
    layout = HeaderSearch(contract).require(header)

    def rows() -> Iterator[Row]:
        for line, value in _objects(path, contract.file.encoding):
            if isinstance(value, Fault):
                yield Row(line, (), [value])
            elif len(cells := {keys[key]: item for key, item in value.items()}) < len(value):
                yield Row(line, (), [Fault(line, "json", as_text(value) or "", "two of its keys name one column")])
            else:
                yield Row(line, [cells.get(position) for position in range(len(header))])

    return Table(layout, row_blocks(rows(), layout, contract))
