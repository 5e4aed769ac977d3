"""A delimited file as its header and the rows that are records."""

import csv
import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from lab.trials.oracle.spelling import Unreadable

TITLE_ROWS = 100


class Line(NamedTuple):
    cells: list[str]
    written: str
    after_gap: bool


class DelimitedFile(NamedTuple):
    separator: str
    header: list[str]
    lines: list[Line]


def folded(header: str) -> str:
    return " ".join(header.casefold().split())


def read_table(data: bytes, file: dict[str, Any], sought: list[set[str] | int]) -> DelimitedFile:
    """`file` is the contract's [file]. Each column is `sought` by its folded names, or by its position from 1."""
    try:
        text = _unpack(data).decode(file.get("encoding", "utf-8"))
    except (UnicodeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Unreadable("The oracle reads only delimited text, plain, gzipped or alone in a zip.") from error
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", text):
        raise Unreadable("The oracle does not read control characters.")
    written = [line.removeprefix("\ufeff") for line in io.StringIO(text, "")]
    tables: list[DelimitedFile] = []
    for separator in ",;\t|":
        with suppress(csv.Error):
            if separator == "," or separator in text:
                tables += _headed(list(_lines(written, separator)), separator, file, sought)
    if not tables:
        raise Unreadable("The oracle found no well-formed table with the contract's columns.")
    return max(tables, key=lambda table: (_found(table.header, sought), len(table.header)))


def _lines(written: list[str], separator: str) -> Iterator[Line]:
    reader = csv.reader(written, delimiter=separator, skipinitialspace=True, strict=True)
    start, after_gap = 0, False
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not (text := "".join(written[start : reader.line_num]).rstrip("\r\n")).isascii() or '="' in text:
            cells = [unicodedata.normalize("NFC", re.sub(r'\A="(.*)"\Z', r"\1", cell).strip()) for cell in cells]
        if any(cells):
            yield Line(cells, text, after_gap)
        start, after_gap = reader.line_num, not any(cells)


def _found(header: list[str], sought: list[set[str] | int]) -> int:
    return sum(not names.isdisjoint(map(folded, header)) for names in sought if isinstance(names, set))


def _headed(
    lines: list[Line], separator: str, file: dict[str, Any], sought: list[set[str] | int]
) -> Iterator[DelimitedFile]:
    size = file.get("header_rows", 1)

    def header_at(start: int) -> list[str]:
        columns = zip_longest(*(line.cells for line in lines[start : start + size]), fillvalue="")
        return [" ".join(filter(None, cells)) for cells in columns]

    def is_skipped(line: Line) -> bool:
        texts = (line.written, separator.join(line.cells).rstrip(separator))
        return any(re.search(pattern, text) for pattern in file.get("skip_rows", ()) for text in texts)

    positions = [each for each in sought if isinstance(each, int)]
    if len(positions) == len(sought):
        lines = [line for line in lines if not is_skipped(line)]
        start, header = 0, header_at(0)
        if not lines or len(lines[0].cells) < max(positions):
            return
        header += [""] * (len(lines[0].cells) - len(header))
    else:
        start = max(range(min(len(lines), TITLE_ROWS) or 1), key=lambda at: _found(header_at(at), sought))
        if not _found(header := header_at(start), sought):
            return
    heading = [line.cells for line in lines[start : start + size]]
    body = [line for line in lines[start + size :] if line.cells not in heading and not is_skipped(line)]
    yield DelimitedFile(separator, header + [""] * (max(positions, default=0) - len(header)), body)


def _unpack(data: bytes) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if len(names := archive.namelist()) != 1:
                raise zipfile.BadZipFile
            return archive.read(names[0])
    return data
