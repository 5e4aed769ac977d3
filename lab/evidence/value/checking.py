"""Checking the pack of a value, for a reader who has no store and distrusts the sender.

Which records count, the value and the pages are derived from the source files, and only then compared with the pack.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import polars as pl

from lab import Contract, ContractError, LabError, Rederived, Refused, rederive
from lab.evidence import verify
from lab.evidence.value.pages import FORMAT, ValuePack, pages
from lab.hashing import sha256_of
from lab.lineage.engine import same_rows

DESCRIPTION, ROWS = "value.json", "rows.parquet"
STYLE_OF_FORMAT_1 = "a64154ce50665dc7cf68483ada02fb0810f85a539536e7c8737bc2617b6bc60b"  # a style can rewrite a page
MALFORMED = (
    ContractError,
    ValueError,
    OSError,
    LookupError,
    TypeError,
    pl.exceptions.PolarsError,
    jinja2.TemplateError,
)


@dataclass
class Checked:
    """`accounts` says what became of each file's rows, and `unconfirmed` what is left out on the sender's word."""

    problems: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    value: ValuePack | None = None
    accounts: list[dict[str, Any]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    pages: dict[str, bytes] = field(default_factory=dict, repr=False)


def check(root: Path, *, run_code: bool = False) -> Checked:
    """Python in a pack, whether steps, a transformation or a contract's rules, is run only with `run_code`."""
    if problems := list(verify.hash_problems(root, holds_sources=True)):
        return Checked(problems)
    try:
        value = msgspec.json.decode((root / DESCRIPTION).read_bytes(), type=ValuePack)
        if value.format > FORMAT:
            raise LabError(f"{root} was written by a later release of lab; upgrade to check it")
        if not run_code and (code := next(_python_in(root, value), None)):
            raise Refused(f"{code} holds Python, which would run with your rights. Read it, then add --run-code.")
        result = derived(root, value)
        result.problems = result.problems or list(_untrue_files(root, value, result.pages))
    except MALFORMED as error:
        return Checked([f"the pack cannot be read: {type(error).__name__}: {error}"])
    return result


def derived(root: Path, value: ValuePack) -> Checked:
    """What the source files give, and whether that is the value which the pack states."""
    rows = pl.read_parquet(root / ROWS, glob=False)
    if problem := next(_contradictions(value, rows), None):
        return Checked([problem])
    try:
        with ExitStack() as scratch:
            whole = trusting = scratch.enter_context(rederive(root, value, rows))
            if any(file.disputed for file in whole.files.values()):
                trusting = scratch.enter_context(rederive(root, value, rows, trusting=True))
                for batch, file in trusting.files.items():
                    file.disputed = whole.files[batch].disputed
            if not same_rows(trusting.rows, rows):
                return Checked([f"the source files give {_in_words(whole.rows)}, and not {_in_words(rows)}"])
            makes_no_difference = same_rows(whole.rows, rows) and whole.records.height == trusting.records.height
            printed = whole if makes_no_difference else trusting
            unconfirmed = [] if makes_no_difference else list(_left_out(whole))
            return Checked(
                [], unconfirmed, value, _accounts(printed), _caveats(value, printed), pages(root, value, trusting)
            )
    except LabError as error:
        return Checked([f"the source files do not give this value: {error}"])


def shown(rows: pl.DataFrame) -> list[dict[str, str]]:
    return [
        {name: "" if cell is None else str(cell) for name, cell in row.items()} for row in rows.iter_rows(named=True)
    ]


def _python_in(root: Path, value: ValuePack) -> Iterator[str]:
    yield from (run.source for run in value.runs if run.definition.language != "sql")
    for name in value.contracts:
        contract = Contract.decode((root / name).read_bytes())
        if contract.rules or contract.transform:
            yield name


def _contradictions(value: ValuePack, rows: pl.DataFrame) -> Iterator[str]:
    if shown(rows) != value.rows:
        yield f"{DESCRIPTION} does not show the value that {ROWS} holds"
    if bool(value.total) == bool(value.runs):
        yield f"{DESCRIPTION} must describe either a total or a calculation"
    if value.subject != (value.total.feed if value.total else value.runs[-1].id):
        yield f"{DESCRIPTION} is not about {value.subject}"
    read = {id for run in value.runs for id, _ in run.definition.results.values()}
    if sorted(run.id for run in value.runs[:-1]) != sorted(read - {value.subject}):
        yield f"{DESCRIPTION} lists a calculation twice, or one that the value does not read"
    for used in value.inputs:
        if len({file.batch for file in used.deliveries}) < len(used.deliveries):
            yield f"{DESCRIPTION} lists a batch of {used.feed} twice"


def _untrue_files(root: Path, value: ValuePack, made: dict[str, bytes]) -> Iterator[str]:
    known = {DESCRIPTION, ROWS, *value.paths, *made}
    if value.format == 1 and sha256_of(root / "style.css") == STYLE_OF_FORMAT_1:
        known.add("style.css")
    for line in (root / "SHA256SUMS").read_text(encoding="utf-8").splitlines():
        if (name := line.partition("  ")[2]) not in known:
            yield f"{name} is in the pack, and the value does not account for it"
    for name, content in made.items():
        if (root / name).read_bytes() != content:
            yield f"{name} does not show what the source files give"


def _in_words(rows: pl.DataFrame) -> str:
    first = ", ".join(f"{name} {cell}" for row in shown(rows.head(1)) for name, cell in row.items())
    return first if rows.height == 1 else f"{rows.height:,} rows (the first has {first})"


def _left_out(whole: Rederived) -> Iterator[str]:
    for file in (file for file in whole.files.values() if file.disputed):
        yield (
            f"{file.source.file}: the sender left out {len(file.disputed):,} of its well-formed records, the first "
            f"being record {min(file.disputed)}, and these files show no reason for that."
        )
    yield f"With them, the files give {_in_words(whole.rows)}."


def _accounts(found: Rederived) -> list[dict[str, Any]]:
    return [{"feed": file.feed, "file": file.source.file, **file.counts} for file in found.files.values()]


def _caveats(value: ValuePack, found: Rederived) -> list[str]:
    """The sender's, and those that a sender might prefer to leave out."""
    said = [*value.caveats, *found.notes]
    for file in found.files.values():
        source = file.source
        said += [f"{source.file}: {check.message}" for check in file.reading.checks if check.action == "hold"]
        said += [f"{source.file} was {d['status']} by {d['actor']}: {d['reason']}" for d in source.releases]
        if source.first_date or source.last_date:
            said.append(
                f"{source.file} is said to cover the days {source.first_date or ''} to {source.last_date or ''}."
            )
        if file.repeats_count:
            said.append(f"{source.file}: its records count again where they equal those of an earlier file.")
    return list(dict.fromkeys(said))
