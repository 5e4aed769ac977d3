"""Plain comma-separated files with plain numbers and ISO dates, read one cell at a time."""

import csv
import gzip
import io
import re
import tomllib
import zipfile
import zlib
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

Record = dict[str, Any]

UNDERSTOOD = {
    "": {"name", "mode", "key", "timezone", "file", "columns", "totals", "policy", "transform", "calendar"},
    "file": {"encoding", "decimal", "date_order", "unpivot"},
    "policy": {"max_invalid", "on_breach", "records", "overlap"},
    "column": {"type", "header", "required", "null", "scale", "min", "max", "one_of", "pattern"},
}
SPELLINGS = {
    "integer": r"[+-]?\d+(\.\d+)?",
    "decimal": r"[+-]?\d+(\.\d+)?",
    "date": r"\d{4}-\d\d-\d\d",
    "timestamp": r"\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-][01]\d:[0-5]\d)?",
}


class Unreadable(Exception):
    """The oracle has no opinion. The message may enter a pack, so it never quotes a cell."""


class Invalid(Exception):
    """A cell that breaks the contract however it is read."""


class Row(NamedTuple):
    """A record's typed values (None if it is invalid), and its cells in undeclared columns."""

    record: Record | None
    undeclared: tuple[str, ...] = ()


class Feed:
    """A contract, given as TOML text or as a `Path`."""

    def __init__(self, contract: str | Path) -> None:
        toml = tomllib.loads(contract.read_text("utf-8-sig") if isinstance(contract, Path) else contract)
        self.columns: dict[str, dict[str, Any]] = toml["columns"]
        self.key: list[str] = toml.get("key", [])
        self.replaces: bool = toml.get("mode") == "replace"
        self.transforms: bool = "transform" in toml
        self.zone = ZoneInfo(toml.get("timezone", "UTC"))
        self.file: dict[str, Any] = toml.get("file", {})
        self.policy: dict[str, Any] = toml.get("policy", {})
        self.totals: dict[str, Any] = toml.get("totals", {})
        self._known_value = lru_cache(2**16)(self._value)  # most columns repeat a few cells
        sections = [("", toml), ("file", self.file), ("policy", self.policy)]
        for kind, section in sections + [("column", column) for column in self.columns.values()]:
            if unknown := set(section) - UNDERSTOOD[kind]:
                raise Unreadable(f"The oracle does not know the setting {min(unknown)}.")
        if self.file.get("decimal") == "," or any(column["type"] == "float" for column in self.columns.values()):
            raise Unreadable("The oracle reads neither decimal commas nor floats.")

    def tolerates(self, failed: int, records: int) -> bool:
        limit = str(self.policy.get("max_invalid", 0))
        return failed * 100 <= Decimal(limit[:-1]) * records if limit.endswith("%") else failed <= int(limit)

    def read(self, data: bytes) -> list[Row]:
        try:
            text = _unpack(data).decode(self.file.get("encoding", "utf-8")).removeprefix("\ufeff")
            if re.search(r'(^|,)[ \t]+"|[\x00-\x08\x0b\x0c\x0e-\x1f]', text, re.MULTILINE):
                raise Unreadable("The oracle reads neither control characters nor a space before a quote.")
            lines = [cells for cells in csv.reader(io.StringIO(text, ""), strict=True) if "".join(cells).strip()]
        except (UnicodeError, csv.Error, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise Unreadable("The oracle reads only well-formed CSV, plain, gzipped or alone in a zip.") from error
        if not lines or any("\n" in cell or "\r" in cell for cells in lines for cell in cells):
            raise Unreadable("The oracle reads neither a file with no header nor a line break inside a cell.")
        return list(self.rows(lines[0], lines[1:]))

    def rows(self, header: list[str], lines: list[list[str]]) -> Iterator[Row]:
        header = [name.strip() for name in header]
        unpivot = self.file.get("unpivot", {})
        places = {name: self._place(name, header) for name in self.columns if name not in unpivot.values()}
        others = [place for place in range(len(header)) if place not in places.values()]
        others.sort(key=lambda place: header[place].casefold() if not unpivot else "")
        for line in lines:
            cells = [cell.strip() for cell in line]
            ragged = any(header[len(cells) :]) or any(cells[len(header) :])  # a header may end with a comma
            cells += [""] * (len(header) - len(cells))
            if unpivot and (ragged or any(cells[place] for place in others if not header[place])):
                raise Unreadable("The oracle does not unpivot a row that does not fit its header.")
            if ragged:
                yield Row(None)
                continue
            declared = {name: cells[place] for name, place in places.items()}
            if not unpivot:
                yield Row(self._record(declared), tuple(cells[place] for place in others))
                continue
            missing = ["", *self.columns[unpivot["values"]].get("null", [])]
            for place in others:
                if cells[place] not in missing:
                    pair = {unpivot["names"]: header[place], unpivot["values"]: cells[place]}
                    yield Row(self._record(declared | pair))

    def _place(self, name: str, header: list[str]) -> int:
        given = self.columns[name].get("header", name)
        sought = {each.strip().casefold() for each in ([given] if isinstance(given, str) else given)}
        found = [place for place, cell in enumerate(header) if cell.casefold() in sought]
        if len(found) != 1:
            raise Unreadable(f"The oracle needs a comma-separated first line that names {name} once.")
        return found[0]

    def _record(self, cells: dict[str, str]) -> Record | None:
        try:
            return {name: self._known_value(name, cells[name]) for name in self.columns}
        except Invalid:
            return None

    def _value(self, name: str, cell: str) -> Any:
        column = self.columns[name]
        if cell == "" or cell in column.get("null", ()):
            if column.get("required", True) or name in self.key:
                raise Invalid
            return None
        value = self._typed(name, cell)
        if (
            ("pattern" in column and not self._matches(column["pattern"], cell))
            or ("one_of" in column and value not in [self._typed(name, str(each)) for each in column["one_of"]])
            or ("min" in column and value < self._bound(name, column["min"]))
            or ("max" in column and value > self._bound(name, column["max"]))
        ):
            raise Invalid
        return value

    @staticmethod
    def _matches(pattern: str, cell: str) -> bool:
        if re.search(r"\\[pPz]|\[:|&&|\(\?[^:]", pattern):
            raise Unreadable("The oracle knows only patterns that all regular expression dialects read alike.")
        return re.fullmatch(pattern, cell) is not None

    def _bound(self, name: str, bound: Any) -> Any:
        numeric = self.columns[name]["type"] in ("integer", "decimal")
        return Decimal(str(bound)) if numeric else self._typed(name, str(bound))

    def _typed(self, name: str, cell: str) -> Any:
        kind = self.columns[name]["type"]
        if kind == "text":
            return cell
        if kind == "boolean" and cell.lower() in ("true", "false"):
            return cell.lower() == "true"
        if kind != "boolean" and cell != "-" and not any(character.isdigit() for character in cell):
            raise Invalid
        if kind == "boolean" or not re.fullmatch(SPELLINGS[kind], cell, re.ASCII):
            raise Unreadable(f"The oracle does not know how a value of {name} is spelt.")
        if kind in ("integer", "decimal"):
            whole, _, fraction = cell.partition(".")
            if len(fraction.rstrip("0")) > self.columns[name].get("scale", 0):
                raise Invalid
            if abs(Decimal(whole)) >= 2**63:
                raise Unreadable(f"The oracle does not know whether {name} may exceed 64 bits.")
            return int(whole) if kind == "integer" else Decimal(cell)
        if not "1000" <= cell[:4] <= "9998":
            raise Unreadable(f"The oracle does not know whether {name} may have such a year.")
        try:
            return date.fromisoformat(cell) if kind == "date" else self._instant(datetime.fromisoformat(cell))
        except ValueError:
            raise Invalid from None

    def _instant(self, moment: datetime) -> datetime:
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.zone)
            if moment.utcoffset() != moment.replace(fold=1).utcoffset():  # skipped or repeated by a clock change
                raise Invalid
        return moment.astimezone(UTC)


def _unpack(data: bytes) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if len(names := archive.namelist()) != 1:
                raise zipfile.BadZipFile
            return archive.read(names[0])
    return data
