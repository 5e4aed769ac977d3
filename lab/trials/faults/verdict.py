"""Histories as tables, and everything that is concluded from them. A pack keeps the first and recomputes the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import polars as pl

from lab.trials.faults.checks import Judgement, judge, summary
from lab.trials.faults.history import History, Reading
from lab.trials.faults.schedule import FAMILIES, Schedule, parse
from lab.trials.subjects.protocol import Description

AS_JSON = ("promises", "files", "entries")
RAW = dict.fromkeys(History.__struct_fields__, pl.String()) | {"seed": pl.Int64()}
QUESTIONS = (
    "Which records made this total?",
    "Which version?",
    "What was repeated?",
    "What was refused?",
    "Can it be corrected without erasing?",
)


def raw(histories: Iterable[History]) -> pl.DataFrame:
    rows = [msgspec.structs.asdict(history) for history in histories]
    rows = [row | {name: msgspec.json.encode(row[name]).decode() for name in AS_JSON} for row in rows]
    return pl.DataFrame(rows, schema=RAW)


def histories(table: pl.DataFrame) -> list[History]:
    rows = (row | {name: msgspec.json.decode(row[name]) for name in AS_JSON} for row in table.iter_rows(named=True))
    return [msgspec.convert({name: row[name] for name in RAW}, History) for row in rows]


def judged(table: pl.DataFrame) -> pl.DataFrame:
    """A row for each history, with its verdict and the command that replays it."""
    return pl.DataFrame(map(summary, histories(table)), schema_overrides={"families": pl.List(pl.String)})


def withstood(table: pl.DataFrame, *, at_least: int = 1) -> tuple[bool | None, str, pl.DataFrame]:
    """No promise is broken, and at least so many trials passed with every fault fired."""
    found = judged(table)
    broken = found.filter(verdict="fail", promised=True).select("subject", "why", "replay")
    counts = Counter(found["verdict"])
    parts = [f"{counts['pass']:,} of {found.height:,} schedules passed", f"{broken.height:,} broke a promise"]
    other = counts["fail"] - broken.height
    parts += [f"{other:,} failed where nothing was promised"] * bool(other)
    parts += [f"{counts['unknown']:,} undecided, as a fault did not fire"] * bool(counts["unknown"])
    return broken.is_empty() and (counts["pass"] >= at_least or None), ", ".join(parts), broken


def convicted(table: pl.DataFrame, *, subjects: list[str]) -> tuple[bool, str]:
    """Each of these subjects has a history in which it broke a promise."""
    guilty = set(judged(table).filter(verdict="fail", promised=True)["subject"]) & set(subjects)
    return guilty == set(subjects), f"{len(guilty)} of {len(subjects)} convicted"


def covered(table: pl.DataFrame) -> tuple[bool | None, str]:
    """Every family of faults fired in some trial."""
    seen = set(judged(table).filter(pl.col("verdict") != "unknown")["families"].explode())
    absent = [name for family, name in FAMILIES.items() if family not in seen]
    return not absent or None, f"not seen: {', '.join(absent)}" if absent else f"all {len(FAMILIES)} families fired"


def by_fault(table: pl.DataFrame, subjects: Sequence[str]) -> pl.DataFrame:
    cells: defaultdict[tuple[str, str], list[Judgement]] = defaultdict(list)
    for history in histories(table):
        judgement = judge(history)
        for family in judgement.families:
            cells[history.subject, family].append(judgement)
    rows = [[name, *(_cell(cells[subject, family]) for subject in subjects)] for family, name in FAMILIES.items()]
    return pl.DataFrame(rows, schema=["fault", *subjects], orient="row")


def _cell(judgements: list[Judgement]) -> str:
    decided = [judgement for judgement in judgements if judgement.verdict != "unknown"]
    failed = [judgement for judgement in decided if judgement.verdict == "fail"]
    if not decided:
        return "unknown" if judgements else "not run"
    if broken := sum(judgement.promised for judgement in failed):
        return f"fail: broke a promise in {broken:,} of {len(decided):,}"
    if failed:
        return f"never promised: failed {len(failed):,} of {len(decided):,}"
    return f"pass: {len(decided):,}" + ", not promised" * (not any(judgement.promised for judgement in decided))


def interview(description: Description) -> Schedule:
    """The schedule whose last reading answers the questions."""
    correction = "; replay" * ("replay" in description.operations)
    return parse(f"deliver a; deliver b; deliver a; deliver invalid{correction}", origin="interview")


def by_question(table: pl.DataFrame, subjects: Sequence[str]) -> pl.DataFrame:
    answers = {history.subject: _answers(history) for history in histories(table.filter(origin="interview"))}
    absent = ["not run"] * len(QUESTIONS)
    return pl.DataFrame({"question": QUESTIONS} | {subject: answers.get(subject, absent) for subject in subjects})


def _answers(history: History) -> list[str]:
    """What the checks confirmed of the subject's own account. A trial that fails confirms nothing."""
    if (judgement := judge(history)).verdict != "pass":
        return [f"{judgement.verdict}: {judgement.why}"] * len(QUESTIONS)
    reading: Reading = [e.reading for e in history.entries if e.kind == "reading" and e.reading][-1]
    views = reading.versions.values()
    receipts = reading.versions["v1"].receipts
    origin = "partly: rows, not their source" if not receipts else "partly: rows and file"
    repeats = {("b.csv", 1), ("a.csv", 3)} & set(reading.repeats or ())
    return [
        "pass: rows, file and record" if receipts and all(record for *_, record in receipts) else origin,
        "pass" if all(view.rule for view in views) else "no",
        ("no", "partly: not every repeat", "pass")[len(repeats)],
        "pass" if reading.refused == ["invalid.csv"] else "no",
        "pass" if len(views) > 1 else "no",
    ]


def tabulated(table: pl.DataFrame, faults: pl.DataFrame, questions: pl.DataFrame) -> tuple[bool, str]:
    """The two matrices are what the histories give."""
    same = by_fault(table, faults.columns[1:]).equals(faults) and by_question(table, faults.columns[1:]).equals(
        questions
    )
    return same, f"{faults.height + questions.height} rows from {table.height:,} histories"
