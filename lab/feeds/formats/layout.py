"""Where a contract's columns are in a file, and the limits on a file's shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lab.feeds.contract import Contract
from lab.feeds.terms import MAX_COLUMNS, fold
from lab.store.findings import Check

MAX_TITLE_ROWS = 1000
MAX_FIELD_BYTES = 4 << 20
MAX_ROW_BYTES = 16 << 20


class Unreadable(Exception):
    """Reading cannot go on. The reader turns this into a rejection, so the message holds no cell."""

    def __init__(self, rule: str, message: str, line: int | None = None, expected: str | None = None) -> None:
        super().__init__(message)
        self.check = Check(rule, "reject", message, expected=expected)
        self.line = line


@dataclass(frozen=True)
class Layout:
    header: list[str]
    positions: dict[str, int]
    line: int = 0

    @property
    def width(self) -> int:
        return len(self.header)

    @property
    def least(self) -> int:
        """The fields that a row must have. A separator at the end of the header asks for none."""
        return max((position + 1 for position, name in enumerate(self.header) if name), default=0)

    @property
    def undeclared(self) -> list[int]:
        return sorted(set(range(self.width)) - set(self.positions.values()))


class HeaderSearch:
    """Is shown rows until one holds every declared column, and remembers the nearest miss."""

    def __init__(self, contract: Contract) -> None:
        self._sought = contract.headers()
        self._owners = {fold(header): name for name, headers in self._sought.items() for header in headers}
        self._missing = list(self._sought)
        self._nearest = 0

    def match(self, cells: Sequence[str], line: int) -> Layout | None:
        owners = [self._owners.get(fold(cell)) for cell in cells]
        positions = {name: position for position, name in enumerate(owners) if name}
        if len(positions) < len(self._sought):
            if len(self._sought) - len(positions) < len(self._missing):
                self._missing, self._nearest = [name for name in self._sought if name not in positions], line
            return None
        check_width(len(cells))
        if doubled := [name for name, position in positions.items() if owners.index(name) != position]:
            message = f"the header has {self._spell(doubled)} more than once, so it is unclear which to read"
            raise Unreadable("header", message, line or None)
        return Layout([cell.strip() for cell in cells], positions, line)

    def failure(self) -> Unreadable:
        missing = self._spell(self._missing)
        if self._nearest:
            message = f"the header (line {self._nearest}) lacks {missing}; if a column was renamed, set its `header`"
        else:
            message = f"no header was found that holds {missing}; if a column was renamed, set its `header`"
        return Unreadable("header", message, self._nearest or None, expected=missing)

    def _spell(self, names: Iterable[str]) -> str:
        return ", ".join(" or ".join(f'"{header}"' for header in self._sought[name]) for name in names)


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise Unreadable("limit", f"the file has {columns:,} columns; the limit is {MAX_COLUMNS:,}")
