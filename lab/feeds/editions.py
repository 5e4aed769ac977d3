"""The one place that asks which edition of the reading rules a contract was retained with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lab.feeds import first_edition
from lab.feeds.formats import opening
from lab.feeds.formats.blocks import Row, Table
from lab.feeds.formats.layout import Layout
from lab.feeds.terms import Terms
from lab.feeds.values.cells import ValueReader


class Edition(NamedTuple):
    """The parts of a reader that have changed between releases. The defaults are today's."""

    open_table: Callable[[Path, Terms], AbstractContextManager[Table]] = opening.open_table
    sheet_rows: Callable[[Path, Terms], AbstractContextManager[tuple[Layout, Iterator[Row]]]] = opening.sheet_rows
    value_reader: type[ValueReader] = ValueReader
    exact_rules: bool = True


def edition_of(contract: Terms) -> Edition:
    if contract.edition == 1:
        return Edition(first_edition.open_table, first_edition.sheet_rows, first_edition.FirstValueReader, False)
    return Edition() if contract.edition >= contract.latest_edition else Edition(open_table=_open_with_1900_serials)


def _open_with_1900_serials(path: Path, contract: Terms) -> AbstractContextManager[Table]:
    """The second edition counted serial dates from 1900 in every workbook, as if it did not know their columns."""
    columns = {name: replace(column, format=None) for name, column in contract.columns.items()}
    return opening.open_table(path, replace(contract, columns=columns))
