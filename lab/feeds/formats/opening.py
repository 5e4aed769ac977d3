"""Tells a file's format by its content, since a stored artifact has no name to go by."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.feeds.contract import Contract
from lab.feeds.formats import documents
from lab.feeds.formats.blocks import Table
from lab.feeds.formats.delimited import open_delimited
from lab.feeds.formats.layout import HeaderSearch, Unreadable
from lab.feeds.formats.streams import Lines, container, open_lines


def is_json_lines(text: Lines) -> bool:
    head = text.take(1 << 12, 1)
    text.put_back(head)
    if re.match(rb'\s*(\[\s*\{\s*"|\{[ \t]*[\r\n]\s*")', head):
        raise Unreadable("format", "the file is one JSON document; expected JSON Lines, with an object on each line")
    return bool(re.match(rb'\s*\{\s*["}]', head))


@contextmanager
def open_table(path: Path, contract: Contract) -> Iterator[Table]:
    kind, search = container(path), HeaderSearch(contract)
    if kind == "parquet":
        yield documents.open_parquet(path, contract, search)
    elif kind == "xlsx":
        with documents.open_workbook(path, contract, search) as table:
            yield table
    else:
        with open_lines(path, contract.file.encoding) as text:
            json_lines = is_json_lines(text)
            yield documents.open_json_lines(path, contract, search) if json_lines else open_delimited(text, search)
