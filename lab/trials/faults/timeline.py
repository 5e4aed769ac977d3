"""Histories and their verdicts, for people to read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from lab.trials.faults.campaign import Replayed
from lab.trials.faults.checks import Judgement, in_words, judge, tally, untested
from lab.trials.faults.history import Happening, History, Readout
from lab.trials.faults.plans import families_of
from lab.trials.faults.schedule import FAMILIES, Schedule

LISTED_EVENTS = 10


def lines(history: History) -> Iterator[str]:
    """Requests are listed for the operations that meet a fault; or, if none does, for all."""
    actions = history.planned.actions
    is_calm = not any(action.fault for action in actions)
    for entry in history.entries:
        name = str(actions[entry.action].plain) if entry.action < len(actions) else "at the end"
        if entry.kind == "fault":
            yield f"{name:<20} {actions[entry.action].fault.upper()} {entry.text}"
        elif entry.kind != "start":
            if entry.requests and (actions[entry.action].fault or is_calm):
                yield from (f"{name:<20} {request}" for request in _requests(entry.requests))
            yield f"{name:<20} {_outcome(entry)}"


def _requests(openings: list[str]) -> Iterator[str]:
    """Numbered as a schedule names them. A run of like ones takes one line."""
    for opening, like in groupby(enumerate(openings, 1), lambda pair: pair[1]):
        first, *rest = (f"r{number}" for number, _ in like)
        yield f"  {'-'.join([first, *rest[-1:]])} {opening or '(not text)'}"


def conclusion(history: History, replayed: Replayed | None = None) -> str:
    judgement = judge(history)
    if not judgement.problems:
        return f"{judgement.verdict}: {judgement.why}" if judgement.why else judgement.verdict
    standing = "broke a promise" if judgement.promised else "never promised"
    head = f"fail, {standing} ({', '.join(FAMILIES[family] for family in judgement.families) or 'no fault'})"
    shown = list(dict.fromkeys(f"{problem.check}: {problem.message}" for problem in judgement.problems))
    shown += [f"cause: {cause}" for cause in judgement.causes]
    shown.append(f"replay: {(history.shrunk or history).command}")
    shown += [f"run again: {replayed}"] if replayed else []
    return "\n  ".join([head, *shown])


def untried(schedules: Sequence[Schedule]) -> str:
    kinds = Counter(" with ".join(sorted(families_of(schedule))) or "no fault" for schedule in schedules)
    return (
        f"Left untried: {len(schedules):,} ({', '.join(f'{kind} {count:,}' for kind, count in kinds.most_common())})."
    )


def outcome(found: Sequence[tuple[History, Judgement]], promises: Sequence[str]) -> tuple[bool, str]:
    """Whether a campaign tested each of these promises and broke none, and its closing words."""
    judgements = [judgement for _, judgement in found]
    counts, absent = tally(judgements), untested(promises, judgements)
    unseen = {entry.text for history, _ in found for entry in history.entries if entry.kind in ("blind", "doubt")}
    words = [f"{in_words(counts)}.", *(f"Undecided: {why}." for why in sorted(unseen)[:3])]
    if absent:
        words.append(f"Promised, and never put to the test: {', '.join(absent)}.")
    return counts["pass"] + counts["detected"] > 0 and not counts["fail"] and not absent, "\n".join(words)


def _outcome(entry: Happening) -> str:
    if entry.reading and entry.kind == "recalled":
        sums = (f"{name}: {sum((then.totals or {}).values()):,}" for name, then in entry.reading.versions.items())
        return f"recalls an earlier total of {'; '.join(sums) or 'nothing'}"
    if entry.reading:
        return f"reads {_seen(entry.reading)}"
    forms = {"reply": "answers {}", "death": "dies of {}", "blind": "not seen: {}", "doubt": "in doubt: {}"}
    return forms.get(entry.kind, "fails with {}").format(entry.text)


def _seen(reading: Readout) -> str:
    published = {f"publication {number}": view for number, view in enumerate(reading.publications, 1)}
    parts = []
    for name, output in (reading.versions | published).items():
        ids, total = [str(id) for id, *_ in output.events], sum(amount for *_, amount in output.events)
        events = f"events {' '.join(ids)}" if len(ids) <= LISTED_EVENTS else f"{len(ids):,} events"
        parts.append(f"{name}: {events}, which sum to {total:,}" if ids else f"{name}: nothing")
    return "; ".join(parts) or "nothing"
