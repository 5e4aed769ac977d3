"""The cells of an xlsx workbook (ECMA-376), as its sheets show them.

The XML is read here because the workbook libraries do not tell a formula with no result from an empty cell, and an
error from a text, in one pass.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from io import BytesIO
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse, parse

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

from lab.feeds.formats.blocks import damage
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.streams import unread_format

MAX_ROWS = 1 << 20
_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_ROW, _VALUE, _FORMULA, _TEXT, _INLINE = (_MAIN + tag for tag in ("row", "v", "f", "t", "is"))
_TRUE = ("1", "true")
_EAST_ASIAN_DATES = dict.fromkeys((*range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd")
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z]+[0-9]+:[A-Z]+[0-9]+)")


class Flawed(NamedTuple):
    """A cell that shows `text`, and has no value that can be trusted."""

    text: str
    why: str


class Masked(NamedTuple):
    """A whole number whose format pads it, as 501 is shown as 00501."""

    text: str
    number: Decimal


class Sheet(NamedTuple):
    name: str
    part: str
    hidden: bool


class SheetRow(NamedTuple):
    line: int
    values: list[Any]
    hidden: bool


class Style(NamedTuple):
    is_date: bool = False
    is_duration: bool = False
    mask: str | None = None
    places: int | None = None


class Workbook:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._names = archive, {name.lower(): name for name in archive.namelist()}
        with damage("workbook"):
            if b"purl.oclc.org/ooxml" in self.open("_rels/.rels").read():
                raise unread_format("a Strict OOXML workbook")
            part = next(target for kind, target in self._relations("").values() if kind == "officeDocument")
            book, relations = parse(self.open(part)).getroot(), self._relations(part)
            parts = dict(relations.values())
            self.sheets = [
                Sheet(sheet.attrib["name"], target, sheet.get("state", "visible") != "visible")
                for sheet in book.iter(_MAIN + "sheet")
                for kind, target in [relations.get(sheet.get(_RELATION, ""), ("", ""))]
                if kind == "worksheet"
            ]
            self.epoch = MAC_EPOCH if _flag(book, "workbookPr", "date1904") else WINDOWS_EPOCH
            self.serial_shift = (self.epoch - WINDOWS_EPOCH).days  # to count from 1900, as `format` does
            self.uncalculated = _flag(book, "calcPr", "fullCalcOnLoad")
            self.styles = _styles(parse(self.open(parts["styles"])).getroot()) if "styles" in parts else {}
            strings = _elements(self.open(parts["sharedStrings"]), _MAIN + "si") if "sharedStrings" in parts else ()
            self.strings = [_text(element) for element in strings]

    def rows(self, sheet: Sheet, piece: bytes | None = None) -> Iterator[SheetRow]:
        """All of a sheet's rows, or those in a document that was made of a `piece` of it."""
        line = 0
        with damage("workbook"), BytesIO(piece) if piece else self.open(sheet.part) as document:
            for row in _elements(document, _ROW):
                before, line = line, int(row.get("r") or line + 1)
                if line <= before:
                    raise ValueError("rows are out of order")
                if line > MAX_ROWS:
                    raise UnreadableFile("limit", f"a sheet has more than the {MAX_ROWS:,} rows that xlsx allows")
                yield SheetRow(line, self._values(row), row.get("hidden") in _TRUE)

    def merged(self, sheet: Sheet) -> list[tuple[int, int, int, int]]:
        """Each merged range as its first column and row, then its last, from 1. They are listed after the rows."""
        found: set[bytes] = set()
        with damage("workbook"), self.open(sheet.part) as file:
            data = b""
            while more := file.read(1 << 20):
                data = data[-200:] + more
                found.update(_MERGED.findall(data) if b"mergeCell" in data else ())
        ranges: list[Any] = [range_boundaries(cells.decode()) for cells in found]
        return ranges

    def open(self, part: str) -> IO[bytes]:
        """The names of parts ignore case."""
        return self._archive.open(part if part in self._archive.NameToInfo else self._names[part.lower()])

    def _relations(self, part: str) -> dict[str, tuple[str, str]]:
        """By id, the kind and the path of each part that this one refers to."""
        folder, name = posixpath.split(part)
        return {
            each.attrib["Id"]: (
                each.attrib["Type"].rpartition("/")[2],
                posixpath.normpath(posixpath.join(folder, each.attrib["Target"])).lstrip("/"),
            )
            for each in parse(self.open(posixpath.join(folder, "_rels", f"{name}.rels"))).getroot()
        }

    def _values(self, row: Element) -> list[Any]:
        values: list[Any] = []
        position = -1
        for cell in row:
            place = cell.get("r")
            position = column_index_from_string(place.rstrip("0123456789")) - 1 if place else position + 1
            if (value := self._value(cell)) is not None:
                values += [None] * (position + 1 - len(values))
                values[position] = value
        return values

    def _value(self, cell: Element) -> Any:
        kind, saved = cell.get("t", "n"), cell.findtext(_VALUE)
        if kind == "inlineStr" and (inline := cell.find(_INLINE)) is not None:
            return _text(inline)
        if (formula := cell.find(_FORMULA)) is not None:
            unsaved = saved is None or (saved == "" and kind != "str")
            if unsaved or (self.uncalculated and saved in ("", "0")):
                why = "is a formula with no saved result; open the workbook in a spreadsheet and save it"
                return Flawed(f"={formula.text or ''}", why)
        if not saved:
            return None
        match kind:
            case "n":
                return self.number(float(saved), self.styles.get(cell.get("s", "0"), Style()))
            case "s":
                return self.strings[int(saved)]
            case "b":
                return saved in _TRUE
            case "e":
                return Flawed(saved, "is a spreadsheet's error; if it stands for no value, list it under `null`")
            case "d":
                return saved.removesuffix("T00:00:00")
        return _unescaped(saved)

    def number(self, value: float, style: Style) -> Any:
        if style.is_date:
            try:
                return from_excel(value, self.epoch, style.is_duration)
            except (OverflowError, ValueError):
                return Flawed(f"{value:.15g}", "is shown as a date, and is none")
        if not abs(value) < 1e15:
            return Flawed(repr(value), "has more than the 15 digits that a spreadsheet keeps; store it as text")
        # A sheet shows 15 digits, and hides the binary noise of its arithmetic below them and below its format.
        if style.places is not None and abs(value - round(value, style.places)) < 1e-9 and style.places < 7:
            value = round(value, style.places)
        number = Decimal(f"{value:.15g}" if abs(value) < 1e13 else f"{value:.2f}".removesuffix(".00"))
        if style.mask and value >= 0 and value.is_integer():
            digits = list(str(int(value)).zfill(style.mask.count("0")))
            shown = [digits.pop() if character == "0" else character for character in reversed(style.mask)]
            return Masked("".join(digits + shown[::-1]), number)
        return number


def _elements(document: IO[bytes], tag: str) -> Iterator[Element]:
    for _, element in iterparse(document):
        if element.tag == tag:
            yield element
            element.clear()


def _flag(book: Element, tag: str, attribute: str) -> bool:
    return any(element.get(attribute) in _TRUE for element in book.iter(_MAIN + tag))


def _styles(sheet: Element) -> dict[str, Style]:
    own = {int(f.attrib["numFmtId"]): f.attrib["formatCode"] for f in sheet.iterfind(f"{_MAIN}numFmts/{_MAIN}numFmt")}
    formats = _EAST_ASIAN_DATES | dict(BUILTIN_FORMATS) | own
    used = (int(style.get("numFmtId", 0)) for style in sheet.iterfind(f"{_MAIN}cellXfs/{_MAIN}xf"))
    return {str(number): _style(formats.get(format_id, "General")) for number, format_id in enumerate(used)}


def _style(code: str) -> Style:
    mask = re.sub(r'[\\"]', "", code)
    fraction = None if re.search("[%E]", code) else re.search(r"0\.(0+)", code)
    return Style(
        is_date=is_date_format(code),
        is_duration=is_timedelta_format(code),
        mask=mask if re.fullmatch(r"0[0 /-]*0", mask) else None,
        places=len(fraction[1]) if fraction else None,
    )


def _text(string: Element) -> str:
    """A plain or rich string, without the phonetic guide that Japanese text may carry."""
    if len(string) == 1 and string[0].tag == _TEXT:
        return _unescaped(string[0].text or "")
    runs = [*string.findall(_TEXT), *string.findall(f"{_MAIN}r/{_TEXT}")]
    return _unescaped("".join(run.text or "" for run in runs))


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    units = re.sub(r"_x([0-9A-Fa-f]{4})_", lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
