"""The grammar of one delimited row. This is the definition; the columnar paths take only rows that it reads alike."""

import re
from collections.abc import Iterator
from functools import cache

SEPARATORS = ",;\t|"
ESCAPED = {",": ",", ";": ";", "\t": r"\t", "|": r"\|"}  # each as a person would write it in a pattern
_CLOSING = re.compile(r'(?:[^"]++|"")*+"')


class Unclosed(Exception):
    """The lines ran out inside a quoted cell."""


class Misquoted(Exception):
    """A quote ran over a line end and then met one that cannot close it, so it has swallowed rows."""


@cache
def _cell(separator: str) -> re.Pattern[str]:
    bare = rf"[^{separator}\r\n]*+"
    return re.compile(rf' *+"((?:[^"]++|"")*+)"({bare})|(?! *+"){bare}')


def split_row(text: str, more: Iterator[str], separator: str) -> tuple[list[str], int]:
    """The cells of the row whose first line is `text`, and its number of lines. Lines keep their ends."""
    if '"' not in text:
        return text.rstrip("\r\n").split(separator), 1
    cells, position, lines = [], 0, 1
    pattern = _cell(separator)
    while True:
        if not (found := pattern.match(text, position)):
            parts = [text[position:]]
            for line in more:
                parts.append(line)
                if _CLOSING.match(line):
                    break
            else:
                raise Unclosed
            text, position, lines = "".join(parts), 0, lines + len(parts) - 1
            continue
        inside, after = found.groups()
        if inside is not None and not after.strip():
            cells.append(inside.replace('""', '"'))
        elif inside is not None and ("\n" in inside or "\r" in inside):
            raise Misquoted
        else:
            cells.append(found[0])
        if not text.startswith(separator, found.end()):
            return cells, lines
        position = found.end() + 1


def rows_inside(cells: list[str], lines: list[str], separator: str, least: int) -> Iterator[list[str]]:
    """The rows that a row of several lines would have been, had its quotes been stray characters."""
    inside = [line for cell in cells if "\n" in cell or "\r" in cell for line in re.split(r"\r\n?|\n", cell)]
    if lines[0].count(separator) + 1 >= least:
        inside.append(lines[-1].replace('"', ""))
    return (line.split(separator) for line in inside if line.count(separator) + 1 >= max(least, 2))
