"""The one place that asks which edition of the reading rules a contract was retained with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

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
    return Edition()
