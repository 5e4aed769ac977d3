"""Histories as tables, and everything that is concluded from them. A pack keeps the first and recomputes the rest.

`trials` has a row for each history, with its verdict. `contents` has the deliveries and outputs that those share.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import polars as pl

from lab.errors import LabError
from lab.trials.faults import released
from lab.trials.faults.adapter import Description
from lab.trials.faults.checks import Judgement, in_words, judge, summary, tally, untested
from lab.trials.faults.history import Archive, History, Output, Readout
from lab.trials.faults.schedule import CORPUS, FAMILIES, OF_SERVERS, OWN_PARTS, Schedule, Supply, parse

SHOWN = ["subject", "schedule", "verdict", "promised", "why", "replay"]
TRIALS = pl.Schema(
    {name: pl.String() for name in ("subject", "origin", "kind", "schedule", "verdict", "why", "replay", "history")}
    | {"seed": pl.Int64(), "promised": pl.Boolean(), "families": pl.List(pl.String), "faults": pl.List(pl.String)}
)
QUESTIONS = (
    "Which records made this total?",
    "What was repeated?",
    "What was refused?",
    "Can it be corrected without erasing?",
)

Judged = list[tuple[History, Judgement]]


class TrialTables(NamedTuple):
    trials: pl.DataFrame
    contents: pl.DataFrame


def raw(histories: Iterable[History]) -> TrialTables:
    archive, rows = Archive(), []
    for history in histories:
        row = summary(history) | {"history": msgspec.json.encode(archive.save(history)).decode()}
        row["kind"] = history.origin.partition(":")[0]
        rows.append(row | {"faults": [FAMILIES[family] for family in row["families"]]})
    contents = pl.DataFrame(list(archive.contents.items()), {"digest": pl.String, "json": pl.String}, orient="row")
    return TrialTables(pl.DataFrame(rows, TRIALS), contents)


def judged(*tables: pl.DataFrame) -> Judged:
    """The saved histories, each judged again."""
    trials, *contents = tables
    if released.holds(trials):
        return [(history, released.judged(history)) for history in released.histories(trials)]
    archive = Archive(dict(contents[0].iter_rows()) if contents else None)
    found = []
    for row in trials.iter_rows(named=True):
        history = archive.load(msgspec.json.decode(row["history"]))
        found.append((history, judgement := judge(history)))
        if (row["verdict"], row["promised"]) != (judgement.verdict, judgement.promised):
            raise LabError(
                f"`{history.schedule}` is saved as {row['verdict']}, and its history gives {judgement.verdict}"
            )
    return found


def withstood(*tables: pl.DataFrame, at_least: int = 1) -> tuple[bool | None, str, pl.DataFrame]:
    """No promise is broken, and at least so many trials passed with every fault fired."""
    found = judged(*tables)
    counts = tally(judgement for _, judgement in found)
    broken = pl.DataFrame(
        [(h.subject, j.why, (h.shrunk or h).command) for h, j in found if j.breaks_promise],
        dict.fromkeys(("subject", "why", "replay"), pl.String),
        orient="row",
    )
    figure = in_words(counts) + ", as a fault did not fire" * (released.holds(tables[0]) and counts["unknown"] > 0)
    return broken.is_empty() and (counts["pass"] >= at_least or None), figure, broken


def convicted(*tables: pl.DataFrame, subjects: list[str], family: str | None = None) -> tuple[bool, str]:
    """Each of these subjects has a history in which it broke a promise; if a `family` is given, under that."""
    guilty = {h.subject for h, j in judged(*tables) if j.breaks_promise and family in (None, *j.families)} & {*subjects}
    return guilty == set(subjects), f"{len(guilty)} of {len(subjects)} convicted"


def covered(*tables: pl.DataFrame) -> tuple[bool | None, str]:
    """Every family of faults that was promised played a part in some trial."""
    found = judged(*tables)
    promises = [family for family in FAMILIES if any(family in history.promises for history, _ in found)]
    absent = [FAMILIES[family] for family in untested(promises, (judgement for _, judgement in found))]
    figure = f"not seen: {', '.join(absent)}" if absent else f"all {len(promises)} families fired"
    return (True if promises and not absent else None), figure


def by_fault(found: Judged, subjects: Sequence[str], *, as_released: bool = False) -> pl.DataFrame:
    cells: defaultdict[tuple[str, str], list[Judgement]] = defaultdict(list)
    promises = {history.subject: history.promises for history, _ in found}
    for history, judgement in found:
        for family in judgement.families:
            cells[history.subject, family].append(judgement)

    def cell(subject: str, family: str) -> str:
        lacks_the_part = family in OWN_PARTS and family not in promises.get(subject, OWN_PARTS) and not as_released
        return "not applicable" if lacks_the_part else _cell(cells[subject, family])

    shown = [family for family in FAMILIES if family not in OF_SERVERS or any(cells[s, family] for s in subjects)]
    rows = [[FAMILIES[family], *(cell(subject, family) for subject in subjects)] for family in shown]
    return pl.DataFrame(rows, schema=["fault", *subjects], orient="row")


def _cell(judgements: list[Judgement]) -> str:
    counts = tally(judgements)
    decided = len(judgements) - counts["unknown"]
    if not decided:
        return "unknown" if judgements else "not run"
    if counts["fail"]:
        return f"fail: broke a promise in {counts['fail']:,} of {decided:,}"
    if counts["unpromised"]:
        return f"never promised: failed {counts['unpromised']:,} of {decided:,}"
    promised = any(judgement.promised for judgement in judgements if judgement.verdict != "unknown")
    outcome = f"detected, and unreadable: {counts['detected']:,} of {decided:,}" if counts["detected"] else ""
    return (outcome or f"pass: {decided:,}") + ", not promised" * (not promised)


def interview(description: Description, supply: Supply = CORPUS) -> Schedule:
    """The schedule whose last reading answers the questions."""
    refusal = "; deliver invalid" * ("invalid" in description.promises)
    correction = "; replay" * ("replay" in description.operations)
    return parse(f"deliver a; deliver b; deliver a{refusal}{correction}", origin="interview", supply=supply)


def _last_reading(history: History) -> Readout:
    return [entry.reading for entry in history.entries if entry.kind == "reading" and entry.reading][-1]


def last_totals(history: History) -> pl.DataFrame:
    """The sum of each account's events at the closing reading; no rows if there was none."""
    closing = history.entries and history.entries[-1].action
    readings = [e.reading for e in history.entries if e.action == closing and e.kind == "reading" and e.reading]
    events = [event[1:] for reading in readings for event in reading.versions.get("v1", Output([])).events]
    frame = pl.DataFrame(events, {"account": pl.String, "total": pl.Int64}, orient="row")
    return frame.group_by("account").sum().sort("account")


def by_question(found: Judged, subjects: Sequence[str]) -> pl.DataFrame:
    answers = {history.subject: _answers(history, j) for history, j in found if history.origin == "interview"}
    absent = ["not run"] * len(QUESTIONS)
    return pl.DataFrame({"question": QUESTIONS} | {subject: answers.get(subject, absent) for subject in subjects})


def _answers(history: History, judgement: Judgement) -> list[str]:
    """What the checks confirmed of the subject's own account. A trial that fails confirms nothing."""
    if judgement.verdict != "pass":
        return [f"{judgement.verdict}: {judgement.why}"] * len(QUESTIONS)
    reading = _last_reading(history)
    a, b = (set(history.workload.events[file] or ()) for file in "ab")
    receipts = reading.versions["v1"].receipts
    origin = "partly: rows, not their source" if not receipts else "partly: rows and file"
    repeats = {("b.csv", len(a & b)), ("a.csv", len(a))} & set(reading.repeats or ())
    return [
        "pass: rows, file and record" if receipts and all(record for *_, record in receipts) else origin,
        ("no", "partly: not every repeat", "pass")[len(repeats)],
        "pass" if reading.refused == ["invalid.csv"] else "no",
        "pass" if len(reading.versions) > 1 else "no",
    ]


def tabulated(*tables: pl.DataFrame) -> tuple[bool, str]:
    """The last two tables, by fault and by question, are what the histories give."""
    *saved, faults, questions = tables
    found, subjects, as_released = judged(*saved), faults.columns[1:], released.holds(saved[0])
    answers = by_question(found, subjects)
    if as_released:
        last = {history.subject: _last_reading(history) for history, _ in found if history.origin == "interview"}
        answers = released.with_version_question(answers, [last.get(subject) for subject in subjects])
    # A family that is newer than the pack has no row in it.
    is_shown = pl.col("fault").is_in(faults["fault"].to_list()) | pl.any_horizontal(pl.exclude("fault") != "not run")
    same = by_fault(found, subjects, as_released=as_released).filter(is_shown).equals(faults) and answers.equals(
        questions
    )
    return same, f"{faults.height + questions.height} rows from {len(found):,} histories"
