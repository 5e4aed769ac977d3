"""Tells a file's format by its content, since a stored artifact has no name to go by."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lab.feeds.formats import objects
from lab.feeds.formats.blocks import Table
from lab.feeds.formats.delimited import open_delimited
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.streams import container, open_lines, unread_format
from lab.feeds.terms import Terms

_OTHER_TEXTS = {
    rb"OFXHEADER|<\?xml[^>]*>\s*<\?OFX|<OFX>": "an OFX statement",
    rb"<\?xml.*urn:schemas-microsoft-com:office:spreadsheet": "an Excel 2003 XML workbook",
    rb"MIME-Version:|(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|meta|table|style|div)\b": "an HTML page",
    rb"<\?xml": "an XML document",
    rb"!Type:": "a QIF statement",
    rb"(\{1:.*)?:20:.*[\r\n]:25:": "an MT940 statement",
}


def format_of(path: Path, contract: Terms) -> str:
    """One of parquet, xlsx, json and delimited."""
    if (kind := container(path)) in ("parquet", "xlsx"):
        return kind
    with open_lines(path, contract.file.encoding) as text:
        return "json" if objects.is_json(text.peek()) else "delimited"


@contextmanager
def open_table(path: Path, contract: Terms) -> Iterator[Table]:
    """The libraries behind Parquet and xlsx take longer to import than a small file takes to ingest."""
    kind = format_of(path, contract)
    if kind == "delimited":
        with open_lines(path, contract.file.encoding) as text:
            start = text.peek().lstrip()
            for pattern, what in _OTHER_TEXTS.items():
                if re.match(pattern, start, re.IGNORECASE | re.DOTALL):
                    raise unread_format(what)
            yield open_delimited(text, contract)
    elif kind == "json":
        yield objects.open_json(path, contract)
    elif kind == "xlsx":
        from lab.feeds.formats.workbook import open_workbook

        with open_workbook(path, contract) as table:
            yield table
    else:
        from lab.feeds.formats.parquet import open_parquet

        with open_parquet(path, contract) as table:
            yield table


def sheets_of(path: Path, contract: Terms) -> list[str | None]:
    """The sheet of each batch that a file makes. None is for a file with no sheets, or no need to name one."""
    with suppress(UnreadableFile):  # Reading the file will say what is wrong with it.
        if contract.file.sheet is not None and container(path) == "xlsx":
            from lab.feeds.formats.workbook import wanted_sheets

            return [*wanted_sheets(path, contract)] or [None]
    return [None]
