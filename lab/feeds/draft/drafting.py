"""A first contract for a file. Types are found by the readers that will later judge it, so the draft fits."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
from msgspec.structs import replace

from lab.errors import LabError
from lab.feeds.contract import Contract, check_encoding
from lab.feeds.draft.columns import Guess, guess_column, guess_trailer
from lab.feeds.draft.header import guess_header
from lab.feeds.formats.layout import Unreadable
from lab.feeds.formats.opening import open_table
from lab.feeds.reading import PROBLEMS, Reader
from lab.feeds.terms import EXACT, NUMERIC, TEMPORAL, Column, File, Trailer, fold
from lab.feeds.values import numerals

SAMPLE_ROWS = 200_000
_TRIALS = 4
_AMOUNT = re.compile(r"amount|total|value|net|gross|sum|cost|price")


def draft(path: str | Path, encoding: str = "utf-8", sheet: str | None = None) -> str:
    """TOML text. Every line that needs a person's decision is marked CHECK."""
    path = Path(path)
    check_encoding(encoding, "--encoding")
    try:
        return _draft(path, File(encoding=encoding, sheet=sheet))
    except Unreadable as error:
        hint = "; for this command, use --encoding" if error.check.rule == "encoding" else ""
        raise LabError(f"cannot draft a contract for {path.name}: {error}{hint}") from None


def _draft(path: Path, file: File) -> str:
    feed = _identifier(re.sub(r"[-_ ]*[0-9][-_ 0-9]*$", "", path.name.partition(".")[0]))[:100] or "feed"
    header, file = guess_header(path, file)
    counts = Counter(map(fold, header))
    usable = [text for text in header if text and counts[fold(text)] == 1]
    if not usable:
        raise Unreadable("header", "it has no header that names its columns")
    headers = dict(zip(_names(usable), usable, strict=True))
    notes = []
    if doubled := sorted({text for text in header if text and counts[fold(text)] > 1}):
        notes.append(f"left out, because the header has them twice: {', '.join(map(_toml, doubled))}")
    if any(re.fullmatch(r"[-+0-9.,/: ]+", text) for text in usable):
        notes.append("some headers look like values; a file needs a header row, or its first record is lost")
    # Declared as numbers, so that a typed file's true numbers come out with only one reading.
    columns = {name: Column("float", header=text, required=False) for name, text in headers.items()}
    misfits: list[int] = []
    for _ in range(_TRIALS):
        rows, whole, comma = _sample(path, Contract(name=feed, columns=columns, file=file), misfits)
        trailer = guess_trailer(rows) if whole else None
        body = rows.head(-1) if trailer else rows
        guesses = {cells.name: guess_column(cells.name, headers[cells.name], cells, comma) for cells in body}
        text = _render(feed, list(_file_lines(file, trailer, guesses, comma)), guesses)
        obstacles, lines = _trial(path, Contract.parse(text))
        if whole or not lines:
            break
        misfits += lines
    return "".join(f"# CHECK: {_printable(note)}\n" for note in notes + obstacles) + text


def _identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return "_".join(re.findall(r"[a-z0-9]+", "".join(c for c in plain if not unicodedata.combining(c))))


def _names(headers: list[str]) -> list[str]:
    names: list[str] = []
    for position, header in enumerate(headers, 1):
        name = _identifier(header) or f"column_{position}"
        while name in names:
            name += f"_{position}"
        names.append(name)
    return names


def _sample(path: Path, contract: Contract, misfits: list[int]) -> tuple[pl.DataFrame, bool, bool]:
    """The first well-formed rows and those on these lines; whether that is all; whether commas separate them."""
    frames, whole = [pl.DataFrame(schema=dict.fromkeys(contract.columns, pl.String))], True
    with open_table(path, contract) as table:
        named = [pl.col(str(position)).alias(name) for name, position in table.layout.positions.items()]
        for block in table.blocks:
            whole = whole and sum(map(len, frames)) < SAMPLE_ROWS
            if not whole and not misfits:
                break
            rows = block.rows if whole else block.rows.filter(pl.col("_line").is_in(misfits))
            frames.append(rows.filter(~pl.col("_line").is_in([fault.line for fault in block.faults])).select(named))
        return pl.concat(frames), whole, table.separator == ","


def _file_lines(file: File, trailer: Trailer | None, guesses: dict[str, Guess], comma: bool) -> Iterator[str]:
    if file.encoding != "utf-8":
        yield f"encoding = {_toml(file.encoding)}"
    if file.sheet:
        yield f"sheet = {_toml(file.sheet)}  # CHECK: the workbook has other sheets"
    for setting, (first, second), example in (
        ("decimal", numerals.MARKS, "1.234"),
        ("date_order", ("dmy", "mdy"), "01/02/2026"),
    ):
        needs = {name: guess.needs[1] for name, guess in guesses.items() if guess.needs and guess.needs[0] == setting}
        called = Counter(filter(None, needs.values()))
        if called:
            ((reading, _),) = called.most_common(1)
            for name in (name for name, own in needs.items() if own not in (None, reading)):
                guesses[name].column = replace(guesses[name].column, type="text", scale=None)
                guesses[name].doubts.append(f"is not written under this {setting}")
            if not (comma and reading == "."):
                yield f'{setting} = "{reading}"'
        elif needs:
            # Either reading would be a guess, so these columns stay text until a person chooses.
            yield f'# {setting} = "{first}"  # CHECK: or "{second}"; values such as {example} can be read in two ways'
            for name in needs:
                column = guesses[name].column
                scale = f", scale = {column.scale}" if column.scale is not None else ""
                guesses[name].doubts.append(f'set {setting} above, then make this type = "{column.type}"{scale}')
                guesses[name].column = replace(column, type="text", scale=None)
    if trailer and (not trailer.total or guesses[trailer.total].column.type in EXACT):
        named = {"total": trailer.total, "count": trailer.count}
        yield f"trailer = {_inline(named)}  # CHECK: the last row looks like a closing row"


def _render(feed: str, file_lines: list[str], guesses: dict[str, Guess]) -> str:
    def of(*types: str) -> list[str]:
        return [name for name, guess in guesses.items() if guess.column.type in types and guess.column.required]

    lines = [f'name = "{feed}"', '# mode = "replace"  # CHECK: if each file is the whole collection, not new events']
    keys = [name for name in of("text", "integer") if guesses[name].unique]
    named = [name for name in keys if re.search(r"(^|_)(id|uuid|key)$", name)]
    if keys:
        lines.append(f'# key = ["{(named or keys)[0]}"]  # CHECK: unique in this file; is it so across all deliveries?')
    else:
        lines.append("# key = []  # CHECK: the columns that identify a record, if any do")
    if any("timezone" in doubt for guess in guesses.values() for doubt in guess.doubts):
        lines.append('timezone = "UTC"  # CHECK: where these times were taken')
    if len(guesses) > 8 and sum(guess.column.type in NUMERIC for guess in guesses.values()) >= len(guesses) - 2:
        file_lines.append(
            '# unpivot = { names = "name", values = "value" }  # CHECK: if the headers are data themselves'
        )
    lines += ["", "[file]", *file_lines] if file_lines else []
    lines += ["", "[columns]"]
    for name, guess in guesses.items():
        column = guess.column
        settings: dict[str, Any] = {
            "type": column.type,
            "scale": column.scale,
            "header": None if fold(guess.header) == name else guess.header,
        }
        settings |= {"required": None if column.required else False, "null": column.null or None}
        lines.append(
            f"{name} = {_inline(settings)}" + (f"  # CHECK: {'; '.join(guess.doubts)}" if guess.doubts else "")
        )
    if amounts := sorted(of("decimal") + of("integer"), key=lambda name: not _AMOUNT.search(name)):
        lines += ["", "# CHECK: if the records should be totalled, choose by what, and uncomment.", "# [totals]"]
        by = [name for name in of("text") if not guesses[name].unique and name not in ("period", "total", "records")]
        lines += [f'# sum = "{amounts[0]}"', f"# by = {_toml(by[:1])}"]
        lines += [f'# period = {{ column = "{name}", every = "month" }}' for name in of(*TEMPORAL)[:1]]
    return "\n".join(lines) + "\n"


def _trial(path: Path, contract: Contract) -> tuple[list[str], list[int]]:
    """What would stop this file under the draft, and some lines whose values call for another."""
    reader = Reader(path, contract)
    examples = pl.col("record").is_not_null() & (pl.int_range(pl.len()).over("column", "rule") < 100)
    problems = pl.concat([PROBLEMS.to_frame(), *(chunk.problems.filter(examples) for chunk in reader)])
    obstacles = [check.message for check in reader.checks if check.action in ("hold", "reject")]
    if count := reader.measurements.invalid:
        line, message = problems.select("line", "message").row(0)
        obstacles.append(f"{count:,} invalid under this draft, the first on line {line}: {message}.")
        obstacles.append(f"Mend the file or the column, or set them aside with max_invalid = {count} under [policy].")
    # The last record may be a trailer, which must not loosen the columns until it passes for data.
    misfits = problems.filter(pl.col("column").is_not_null(), pl.col("record") < reader.measurements.records)
    return obstacles, misfits["line"].to_list()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def _toml(value: object) -> str:
    return _printable(json.dumps(value, ensure_ascii=False))


def _inline(settings: dict[str, Any]) -> str:
    return "{ " + ", ".join(f"{key} = {_toml(value)}" for key, value in settings.items() if value is not None) + " }"
