"""What the formats share whose cells have types of their own: JSON, Parquet and xlsx.

Each cell is written out as text that has one reading, so that one set of rules judges every format.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

import polars as pl

from lab import thresholds
from lab.feeds.formats import blocks
from lab.feeds.formats.blocks import Block, Fault
from lab.feeds.formats.layout import Layout, UnreadableFile
from lab.feeds.terms import NUMERIC, Terms

LOOKS_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"


class Row(NamedTuple):
    line: int
    values: Sequence[Any]
    faults: Sequence[Fault] = ()


def as_text(value: Any) -> str | None:
    match value:
        case str() | None:
            return value
        case bool():
            return str(value).lower()
        case float():
            return as_text(Decimal(f"{value:.15g}" if abs(value) < 1e10 else repr(value).removesuffix(".0")))
        case Decimal():
            return f"{value:f}" if abs(value.adjusted()) < 60 else str(value)
        case datetime():
            return value.date().isoformat() if value.time() == time() else value.isoformat()
        case list() | dict():
            return json.dumps(value, default=as_text, ensure_ascii=False, sort_keys=True)
    return str(value)


def as_json(row: dict[str, Any]) -> bytes:
    """For a row that has no bytes of its own."""
    return json.dumps(row, default=as_text, ensure_ascii=False).encode()


def numeric_positions(contract: Terms, layout: Layout) -> set[int]:
    sources, unpivot = contract.sources(), contract.file.unpivot
    positions = {p for cells, p in layout.positions.items() if contract.columns[sources[cells].column].type in NUMERIC}
    return positions.union(layout.undeclared if unpivot and contract.columns[unpivot.values].type in NUMERIC else ())


def _as_number(value: Any, mark: str | None) -> str | None:
    """A true number under the contract's decimal mark. With none, 1.234 gains a zero so that it is not 1234."""
    text = as_text(value)
    if text is None or isinstance(value, str):
        return text
    return text.replace(".", mark) if mark else text + "0" * bool(re.match(LOOKS_GROUPED, text))


def row_blocks(rows: Iterable[Row], layout: Layout, contract: Terms) -> Iterator[Block]:
    numeric, mark, rows = numeric_positions(contract, layout), contract.file.decimal, iter(rows)
    while True:
        texts, lines, size = [], [], 0
        faults: list[Fault] = []
        for line, values, found in rows:
            cells = [_as_number(v, mark) if n in numeric else as_text(v) for n, v in enumerate(values)]
            faults += found
            if any(cell and cell.strip() for cell in cells[layout.width :]):
                faults += filter(None, [blocks.shape_fault(cells, layout, line, ",".join(c or "" for c in cells))])
            texts.append(cells)
            lines.append(line)
            size += sum(map(len, filter(None, cells)))
            if size > thresholds.BLOCK_BYTES or len(lines) * layout.width > thresholds.PYTHON_CELLS:
                break
        if not lines:
            return
        yield blocks.finished(blocks.trimmed(blocks.from_rows(texts, lines, layout.width)), faults)


@contextmanager
def damage(kind: str) -> Iterator[None]:
    """These libraries raise whatever their parsers meet, and their messages may quote the file."""
    try:
        yield
    except (UnreadableFile, MemoryError):
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        raise UnreadableFile("format", f"the {kind} is damaged or cut short ({type(error).__name__})") from None
