"""JSON objects: one on each line, or the items of one array, whose `line` is their place in it.

The standard library's decoder is the definition. Columnar JSON readers pass numbers through floats, or overlook a
repeated key, so polars splits the usual objects by a pattern, and only the others are decoded one at a time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from lab import thresholds
from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Fault, Row, Table, as_text
from lab.feeds.formats.layout import MAX_ROW_BYTES, HeaderSearch, Layout, UnreadableFile, check_width
from lab.feeds.formats.streams import Lines, open_lines, with_line_feeds
from lab.feeds.terms import Terms, fold
from lab.threads import in_threads

_FIRST, _NEXT = re.compile(r"\s*\[\s*", re.ASCII), re.compile(r"\s*,\s*", re.ASCII)
_ODD = (ValueError, ArithmeticError, RecursionError, pl.exceptions.ComputeError)
_GAP, _STRING = r"[ \t\r\n]*", r'"(?:[^"\\\x00-\x1f]|\\[ -~])*"'
_NESTED = "|".join([rf"[\[{{](?:[-+.,:0-9A-Za-z \t\r\n]|{_STRING}"] * 5) + r")*[\]}]" * 5  # at most five levels deep
_PLAIN_WORD = r"\A(?:true|false|null|NaN|0|-?[1-9][0-9]{0,50}|-?(?:0|[1-9][0-9]{0,50})\.[0-9]{1,50})\z"


def is_json(start: bytes) -> bool:
    if re.match(rb'\s*\{[ \t]*[\r\n]\s*"', start):
        raise UnreadableFile("format", "the file is one JSON object; expected an array of objects, or one on each line")
    return bool(re.match(rb'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*\Z', start))


def pieces(path: Path, encoding: str) -> Iterator[pl.DataFrame]:
    """The `_line` of each object and its `text` as it was written, some at a time."""
    line = 1
    with open_lines(path, encoding) as text:
        taken = iter(lambda: text.take(thresholds.PIECE_BYTES, line, b"\n"), b"\n")
        lines = (pl.read_lines(with_line_feeds(data)).to_series()[1:] for data in taken)
        for texts in _items(text) if text.peek().lstrip().startswith(b"[") else lines:
            yield blocks.numbered(texts.to_frame("text"), line)
            line += len(texts)


def _items(text: Lines) -> Iterator[pl.Series]:
    """Read a piece at a time, since a whole array is often one line."""
    scan = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode
    buffer, at, number = "", 0, 0
    for piece in text.pieces():
        buffer = buffer[at:] + piece
        (many, at), last = _leading_items(buffer, _NEXT if number else _FIRST), []
        with suppress(*_ODD):  # The next piece may complete the item.
            while gap := (_NEXT if number or at else _FIRST).match(buffer, at):
                end = scan(buffer, gap.end())[1]
                if end == len(buffer) and not text.exhausted:  # A number may go on.
                    break
                at = end
                last.append(buffer[gap.end() : end])
        yield (items := pl.concat([many, pl.Series(last, dtype=pl.String)]))
        number += len(items)
        if len(buffer) - at > MAX_ROW_BYTES:
            break
    if not (text.exhausted and re.fullmatch(r"\s*\]\s*" if number else r"\s*\[\s*\]\s*", buffer[at:], re.ASCII)):
        message = f"after item {number}, the JSON array is damaged, cut short or has one over {MAX_ROW_BYTES >> 20} MiB"
        raise UnreadableFile("format", message, number + 1)


def _leading_items(buffer: str, before: re.Pattern[str]) -> tuple[pl.Series, int]:
    """The items up to a late one that opens as the first does, and where they end; or none, if that guess fails."""
    if gap := before.match(buffer):
        opening = re.escape(buffer[gap.end() : gap.end() + 100].partition(":")[0])
        if late := re.compile(rf"\}}(?=\s*,\s*{opening})").search(buffer, len(buffer) - len(buffer) // 200 - 100):
            with suppress(*_ODD):
                items = msgspec.json.decode(f"[{buffer[gap.end() : late.end()]}]", type=list[msgspec.Raw])
                return pl.Series([b"\0".join(items).decode()]).str.split("\0")[0], late.end()
    return pl.Series(dtype=pl.String), 0


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it gives a key twice")
    return found


_decode = json.JSONDecoder(parse_float=Decimal, parse_constant=str, object_pairs_hook=unique_keys).decode


def _object(text: str) -> dict[str, Any] | None:
    with suppress(*_ODD):
        value = _decode(text)
        if "\\u" in text:
            (as_text(value) or "").encode()  # Half of a surrogate pair is not text.
        return value if isinstance(value, dict) else None
    return None


def _one_of(endings: list[tuple[str, str]]) -> str:
    """A pattern for any of these sorted keys and its sequel. No two branches start alike, so none is tried in vain."""
    branches = []
    for _, group in groupby(endings, lambda ending: ending[0][0]):
        alike = list(group)
        shared = commonprefix([key for key, _ in alike])  # noqa: RUF071
        rest = alike[0][1] if len(alike) == 1 else _one_of([(key[len(shared) :], sequel) for key, sequel in alike])
        branches.append(re.sub(r"[^ -~]|\W", lambda found: f"\\u{{{ord(found[0]):x}}}", shared) + rest)
    return f"(?:{'|'.join(branches)})"


class ObjectKeys:
    """The keys that any object of a file has. Keys that differ only as headers share a position."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.positions: dict[str, int] = {}
        self._folded: dict[str, int] = {}
        self.written: dict[int, str] = {}  # how each position's first key is spelt, quotes included
        self._nested: set[int] = set()
        for texts in in_threads(self._unusual, (piece["text"] for piece in pieces(path, encoding))):
            self._learn(texts[:100])  # These nearly always have the keys of the rest.
            self._learn(self._unusual(texts[100:]))
        self.header = list({position: key for key, position in self.positions.items()}.values())

    def pattern(self) -> str:
        """For an object with known keys. A group, named for each key's position, has all up to the next key."""
        sequels = []
        for position, key in self.written.copy().items():
            value = f"{_STRING}|[-+.0-9A-Za-z]+" + f"|{_NESTED}" * (position in self._nested)
            sequels.append((key, rf"(?<_{position}>{_GAP}:{_GAP}(?:{value}){_GAP}(?:,{_GAP}|\}}\z))"))
        return rf"\A\{{(?<opening>{_GAP}){_one_of(sorted(sequels))}*\z"

    def _unusual(self, texts: pl.Series) -> pl.Series:
        with suppress(*_ODD):  # There may be too many keys for a pattern.
            return texts.filter(~texts.str.contains(self.pattern())) if len(texts) else texts
        return texts

    def _learn(self, texts: pl.Series) -> None:
        for text in texts:
            for key, value in (_object(text) or {}).items():
                if key not in self.positions:
                    self.positions[key] = self._folded.setdefault(fold(key), len(self._folded))
                    check_width(len(self.positions))
                    forms = (json.dumps(key), json.dumps(key).replace("/", r"\/"))
                    written = next((form for form in forms if form in text), json.dumps(key, ensure_ascii=False))
                    self.written.setdefault(self.positions[key], written)
                if isinstance(value, list | dict):
                    self._nested.add(self.positions[key])


def _cells(values: pl.Series, *, is_unread: bool) -> pl.Series:
    """The text of JSON values. Raises one of `_ODD` if one is no JSON, or may give a key twice."""
    is_string = values.str.starts_with('"')
    cells = values.str.strip_chars('"').set(values == "null", None)
    is_plain = is_string if is_string.all() else is_string | values.str.contains(_PLAIN_WORD)
    if len(odd := (~is_plain | values.str.contains("\\", literal=True)).arg_true()):
        source = values[odd].str.join("\n").item().encode()
        found = msgspec.json.Decoder(float_hook=lambda number: as_text(Decimal(number))).decode_lines(source)
        again = msgspec.json.Encoder(order="sorted").encode_lines(found)
        # A key that is lost takes its colon along, and only an escaped one could make up for that.
        if again.count(b":") != source.count(b":") or b"\\u003a" in source.lower():
            raise ValueError("it may give a key twice")
        if not is_unread or is_string[odd].any():
            nested = (msgspec.json.format(text, indent=0) for text in again.decode().split("\n")[:-1])
            pairs = zip(found, nested, strict=True)
            cells.scatter(odd, [value if isinstance(value, str) else text for value, text in pairs])
    return cells


def _split(piece: pl.DataFrame, keys: ObjectKeys, layout: Layout, contract: Terms) -> pl.DataFrame:
    """The rows of the objects that have the usual form."""
    found = piece["text"].str.extract_groups(keys.pattern()).struct.unnest()
    # A group keeps only its last match, so a key that is given twice leaves bytes unaccounted for.
    sizes = (pl.col(f"_{position}").str.len_bytes() + len(key.encode()) for position, key in keys.written.items())
    size = pl.sum_horizontal(sizes) + pl.col("opening").str.len_bytes() + 1
    found = found.hstack(piece).filter(size == pl.col("text").str.len_bytes(), pl.col("text").str.ends_with("}"))
    numeric = blocks.numeric_positions(contract, layout)
    columns = {str(position): pl.lit(None, pl.String) for position in range(layout.width)}
    for position in keys.written:
        values = found[f"_{position}"]
        values = values.str.strip_suffix("}") if values.str.ends_with("}").any() else values
        values = values.str.strip_chars(":, \t\r\n")
        cells = _cells(values, is_unread=layout.is_unread(position, contract))
        if position in numeric:
            is_string = values.str.starts_with('"').fill_null(True)
            cells = cells.zip_with(is_string, blocks.under_mark(cells, contract.file.decimal))
        columns[str(position)] = pl.lit(cells)
    return found.with_columns(**columns).select(*columns, "_line")


def open_json(path: Path, contract: Terms) -> Table:
    keys = ObjectKeys(path, contract.file.encoding)
    header, seen, sources = keys.header, set(map(fold, keys.header)), contract.sources()
    # Writers of JSON commonly leave out what is null, so a key counts as gone only where another may be its new name.
    all_known = seen <= {fold(name) for source in sources.values() for name in source.names}
    for name, names, _ in sources.values():
        may_be_null = not contract.columns[name].required or contract.columns[name].second_header
        if all_known and may_be_null and seen.isdisjoint(map(fold, names)):
            header += names[:1]
    layout = HeaderSearch(contract).require(header)

    def row(text: str, line: int) -> Row:
        if (value := _object(text)) is None:
            return Row(line, (), [Fault(line, "json", text, "this is not one JSON object with distinct keys")])
        if len(cells := {keys.positions[key]: item for key, item in value.items()}) < len(value):
            return Row(line, (), [Fault(line, "json", as_text(value) or "", "two of its keys name one column")])
        return Row(line, [cells.get(position) for position in range(len(header))])

    def read(piece: pl.DataFrame) -> list[Block]:
        usual = blocks.from_rows([], layout.width)
        with suppress(*_ODD):
            usual = _split(piece, keys, layout, contract)
        others = piece.join(usual, "_line", "anti", maintain_order="left").rows() if len(usual) < len(piece) else []
        return list(blocks.mixed_blocks(usual, (row(*each) for each in others if each[0].strip()), layout, contract))

    most = thresholds.PYTHON_CELLS // layout.width + 1
    parts = (part for piece in pieces(path, contract.file.encoding) for part in piece.iter_slices(most))
    return Table(layout, blocks.full_blocks(chain.from_iterable(in_threads(read, parts))))
