"""A file's records under a contract, read one cell at a time."""

import re
import tomllib
from collections.abc import Iterator
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from lab.trials.oracle.spelling import Unreadable as Unreadable
from lab.trials.oracle.spelling import moments, numbers
from lab.trials.oracle.table import DelimitedFile, Line, folded, read_table

Record = dict[str, Any]
Cells = tuple[str, str]  # a column's own cell, and the one with its other side or its sign

UNDERSTOOD = {
    "": {"name", "mode", "key", "timezone", "file", "columns", "totals", "policy", "transform", "calendar"}
    | {"changes", "window"},
    "file": {"encoding", "decimal", "date_order", "unpivot", "header_rows", "skip_rows", "trailer", "min_fields"}
    | {"balance", "repeated_hour"},
    "policy": {"max_invalid", "on_breach", "records", "overlap"},
    "column": {"type", "header", "required", "null", "scale", "format", "minus", "plus", "sign"}
    | {"min", "max", "one_of", "pattern"},
}
_BOOLEANS = {True: ("true", "t", "yes", "y", "1"), False: ("false", "f", "no", "n", "0")}
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class Invalid(Exception):
    """A cell that breaks the contract however it is read."""


class ModelRecord(NamedTuple):
    """A record's typed values (None if it is invalid), and its cells in undeclared columns."""

    record: Record | None
    undeclared: tuple[str, ...] = ()


class FeedReader:
    """A contract, given as TOML text or as a `Path`."""

    def __init__(self, contract: str | Path) -> None:
        toml = tomllib.loads(contract.read_text("utf-8-sig") if isinstance(contract, Path) else contract)
        self.columns: dict[str, dict[str, Any]] = toml["columns"]
        self.key: list[str] = toml.get("key", [])
        self.mode: str = toml.get("mode", "events")
        self.replaces = self.mode == "replace"
        self.changes: dict[str, Any] = toml.get("changes", {})
        self.window: dict[str, Any] = toml.get("window", {})
        self.transforms: bool = "transform" in toml
        with (files("tzdata") / "zoneinfo" / toml.get("timezone", "UTC")).open("rb") as rules:
            self.zone = ZoneInfo.from_file(rules, toml.get("timezone", "UTC"))
        self.file: dict[str, Any] = toml.get("file", {})
        self.policy: dict[str, Any] = toml.get("policy", {})
        self.totals: dict[str, Any] = toml.get("totals", {})
        self._known_value = lru_cache(2**16)(self._value)  # most columns repeat a few cells
        sections = [("", toml), ("file", self.file), ("policy", self.policy)]
        for kind, section in sections + [("column", column) for column in self.columns.values()]:
            if unknown := set(section) - UNDERSTOOD[kind]:
                raise Unreadable(f"The oracle does not know the setting {min(unknown)}.")
        if any(column["type"] == "float" for column in self.columns.values()):
            raise Unreadable("The oracle does not read floats.")
        for pattern in [*self.file.get("skip_rows", ()), *(each.get("pattern", "") for each in self.columns.values())]:
            if re.search(r"\\[pPz]|\[:|&&|\(\?[^:]", pattern):
                raise Unreadable("The oracle knows only patterns that all regular expression dialects read alike.")

    def tolerates(self, failed: int, records: int) -> bool:
        limit = str(self.policy.get("max_invalid", 0))
        return failed * 100 <= Decimal(limit[:-1]) * records if limit.endswith("%") else failed <= int(limit)

    def is_delete(self, record: Record) -> bool:
        if not (delete := self.changes.get("delete")):
            return False
        return record[delete["column"]] in [self._literal(delete["column"], each) for each in delete["values"]]

    def read(self, data: bytes) -> list[ModelRecord]:
        unpivot = self.file.get("unpivot", {})
        sought = {name: _sought(name, column) for name, column in self.columns.items() if name not in unpivot.values()}
        table = read_table(data, self.file, [each for headers in sought.values() for each in headers])
        places = {name: [self._place(name, each, table.header) for each in headers] for name, headers in sought.items()}
        return list(self._rows(table, places))

    def _place(self, name: str, sought: set[str] | int, header: list[str]) -> int | None:
        if isinstance(sought, int):
            return sought - 1
        found = [place for place, cell in enumerate(header) if folded(cell) in sought]
        if len(found) > 1 or (not found and self.columns[name].get("required", True)):
            raise Unreadable(f"The oracle needs a header that names {name} once.")
        return found[0] if found else None

    def _rows(self, table: DelimitedFile, places: dict[str, list[int | None]]) -> Iterator[ModelRecord]:
        header, unpivot = table.header, self.file.get("unpivot", {})
        marks = self.file.get("decimal", "." if table.separator == "," else ".,")
        taken = {place for each in places.values() for place in each if place is not None}
        others = [place for place in range(len(header)) if place not in taken]
        others.sort(key=lambda place: header[place].casefold() if not unpivot else "")
        named = [place for place, cell in enumerate(header) if cell]
        least = self.file.get("min_fields") or max(named or taken) + 1  # a header may end with a separator
        for cells, _, _ in self._without_closing(table.lines, places):
            ragged = len(cells) < least or any(cells[len(header) :])
            cells = cells + [""] * (len(header) - len(cells))
            if unpivot and (ragged or any(cells[place] for place in others if not header[place])):
                raise Unreadable("The oracle does not unpivot a row that does not fit its header.")
            if ragged:
                yield ModelRecord(None)
                continue
            declared = {name: _cells(cells, each) for name, each in places.items()}
            if not unpivot:
                yield ModelRecord(self._record(declared, marks), tuple(cells[place] for place in others))
                continue
            missing = ["", *self.columns[unpivot["values"]].get("null", [])]
            for place in others:
                if cells[place] not in missing:
                    pair = {unpivot["names"]: (header[place], ""), unpivot["values"]: (cells[place], "")}
                    yield ModelRecord(self._record(declared | pair, marks))

    def _without_closing(self, lines: list[Line], places: dict[str, list[int | None]]) -> list[Line]:
        """Leaves off the trailer, and lines of one text each that follow it or an empty row."""
        required = [name for name in places if self.columns[name].get("required", True)]
        end = len(lines)
        while len(required) > 1 and end and _is_one_text(lines[end - 1]):
            end -= 1
        if end and (trailer := self.file.get("trailer")):
            for name in set(required) - {trailer.get("total"), trailer.get("count")}:
                cell = "".join(_cells(lines[end - 1].cells, places[name]))
                if not cell or (self.columns[name]["type"] != "text" and not re.search(r"\d", cell)):
                    return lines[: end - 1]
        return lines[: next((at for at in range(end, len(lines)) if lines[at].after_gap), len(lines))]

    def _record(self, cells: dict[str, Cells], marks: str) -> Record | None:
        try:
            record = {name: self._known_value(name, cells[name], marks) for name in self.columns}
        except Invalid:
            return None
        missing = {name for name, value in record.items() if value is None and self.columns[name].get("required", True)}
        if missing and self.is_delete(record):
            missing &= {*self.key, self.changes.get("order")}
        return None if missing else record

    def _value(self, name: str, cells: Cells, marks: str) -> Any:
        column = self.columns[name]
        cell, other = ("" if each in column.get("null", ()) else each for each in cells)
        has_sides = "minus" in column or "plus" in column
        if not cell and not (has_sides and other):
            return None
        if has_sides:
            first, second = (self._typed(name, each or "0", marks) for each in (cell, other))
            value = first - second if "minus" in column else first + second
        elif "sign" in column:
            value = self._signed(name, cell, cells[1], marks)
        else:
            value = self._typed(name, cell, marks)
        if (
            ("pattern" in column and not re.fullmatch(column["pattern"], cell))
            or ("one_of" in column and value not in [self._literal(name, each) for each in column["one_of"]])
            or ("min" in column and value < self._literal(name, column["min"]))
            or ("max" in column and value > self._literal(name, column["max"]))
        ):
            raise Invalid
        return value

    def _signed(self, name: str, cell: str, mark: str, marks: str) -> Any:
        sign = self.columns[name]["sign"]
        negative, positive = ([each.lower() for each in sign.get(side, [""])] for side in ("negative", "positive"))
        if "header" not in sign:
            lower = cell.lower()
            beside = [each for each in negative + positive if lower.startswith(each) or lower.endswith(each)]
            mark = max(beside, key=len, default="")
            cell = re.sub(rf"(?i)\A{re.escape(mark)}|{re.escape(mark)}\Z", "", cell, count=1).strip()
        value = self._typed(name, cell, marks)
        if mark.lower() in negative and value >= 0:
            return -value
        if mark.lower() in positive or (not mark and not value):
            return value
        raise Invalid

    def _literal(self, name: str, written: Any) -> Any:
        match self.columns[name]["type"]:
            case "integer" | "decimal":
                return Decimal(str(written))
            case "date" | "timestamp":
                return self._time(name, str(written), None)
        return self._typed(name, str(written), ".")

    def _typed(self, name: str, cell: str, marks: str) -> Any:
        column = self.columns[name]
        if column["type"] == "text":
            return cell
        if column["type"] == "boolean":
            return _only(name, {truth for truth, words in _BOOLEANS.items() if cell.lower() in words})
        if cell != "-" and not any(character.isdigit() for character in cell):
            raise Invalid
        if column["type"] in ("date", "timestamp"):
            return self._time(name, cell, column.get("format"))
        number = Decimal(cell) if marks == "." and _PLAIN.fullmatch(cell) else _only(name, numbers(cell, marks))
        if len(f"{number:f}".partition(".")[2].rstrip("0")) > column.get("scale", 0):
            raise Invalid
        if abs(number) >= 2**63:
            raise Unreadable(f"The oracle does not know whether {name} may exceed 64 bits.")
        return int(number) if column["type"] == "integer" else number

    def _time(self, name: str, cell: str, form: str | None) -> Any:
        try:
            moment = _only(name, moments(cell, form, self.file.get("date_order")))
        except ValueError:
            raise Invalid from None
        if not 1000 <= moment.year <= 9998:
            raise Unreadable(f"The oracle does not know whether {name} may have such a year.")
        if self.columns[name]["type"] == "timestamp":
            return self._instant(moment)
        if moment.time() != time() or moment.utcoffset():
            raise Invalid
        return moment.date()

    def _instant(self, moment: datetime) -> datetime:
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.zone)
            earlier, later = (moment.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
            if earlier > later or (earlier < later and "repeated_hour" not in self.file):  # skipped, or shown twice
                raise Invalid
            return later if self.file.get("repeated_hour") == "later" else earlier
        return moment.astimezone(UTC)


def _sought(name: str, column: dict[str, Any]) -> list[set[str] | int]:
    """How to find the column's own cells, and those that complete it: by folded names, or by position."""
    second = column.get("minus") or column.get("plus") or column.get("sign", {}).get("header")
    headers = ([each] if isinstance(each, str) else each for each in (column.get("header", name), second) if each)
    return [each if isinstance(each, int) else set(map(folded, each)) for each in headers]


def _cells(row: list[str], places: list[int | None]) -> Cells:
    found = [row[place] if place is not None and place < len(row) else "" for place in places]
    return found[0], "".join(found[1:])


def _is_one_text(line: Line) -> bool:
    return sum(map(bool, line.cells)) == 1 and any(map(str.isalpha, line.written))


def _only(name: str, readings: set[Any]) -> Any:
    if len(readings) != 1:
        raise Unreadable(f"The oracle does not know how a value of {name} is spelt.")
    return readings.pop()
