"""Checks: pure functions from a saved history to a verdict. A fault that did not fire proves nothing: unknown."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from lab.trials.faults.damage import SLACK
from lab.trials.faults.history import Entry, History, Reading, View
from lab.trials.faults.model import Events, Model, State
from lab.trials.faults.schedule import FAULTS
from lab.trials.faults.workload import Row

CHECKS = {
    "events": "each version holds exactly the events it should, once each",
    "totals": "every account total is the sum of those events",
    "lineage": "each event has one receipt, which names the record that first delivered it",
    "versions": "a correction leaves earlier versions, publications and past results as they were",
    "kept": "acknowledged work is never lost",
    "whole": "no reader sees part of a batch or of an export",
    "attempts": "every attempt is recorded, killed ones too",
    "replies": "a file is refused when it should be, and only then",
    "recovers": "once a fault has passed, every operation works again",
    "purged": "once a purge is acknowledged, the file's bytes are gone for good",
    "damage": "an audit reports damage when there is some, and only then",
}
_FILE_FAMILIES = {"conflict": "conflict", "invalid": "invalid", "truncated": "truncation", "miscounted": "truncation"}


class Problem(NamedTuple):
    check: str
    action: int
    message: str


class Judgement(NamedTuple):
    verdict: Literal["pass", "fail", "unknown"]
    problems: list[Problem]
    families: list[str]  # what the trial put to the test
    promised: bool  # whether the subject claims to withstand all that happened to it
    why: str = ""


def judge(history: History) -> Judgement:
    actions, entries = history.planned.actions, history.entries
    problems = sorted(
        [*_states(history), *_availability(history), *_attempts(history), *_purges(history)], key=lambda p: p.action
    )
    injected, implied = _families(history)
    rest = injected or implied[:1], {*injected, *implied} <= {*history.promises}
    if problems:
        return Judgement("fail", problems, *rest, f"{problems[0].check}: {problems[0].message}")
    fired = {entry.action for entry in entries if entry.kind == "fault"}
    seen = {entry.action for entry in entries if entry.kind == "reading"}
    for number, action in enumerate(actions):
        if action.fault and number not in (fired & seen if action.fault == "watch" else fired):
            return Judgement("unknown", [], *rest, f"the fault in `{action}` did not fire")
    ran = any(entry.kind == "start" for entry in entries)
    if not ran or not any(entry.action == len(actions) for entry in entries):
        return Judgement("unknown", [], *rest, "nothing was observed")
    return Judgement("pass", [], *rest)


def summary(history: History) -> dict[str, object]:
    verdict, _, families, promised, why = judge(history)
    about = {"subject": history.subject, "origin": history.origin, "schedule": history.schedule}
    return about | {
        "families": families,
        "verdict": verdict,
        "promised": promised,
        "why": why,
        "replay": history.command,
    }


def _families(history: History) -> tuple[list[str], list[str]]:
    """The faults that fired, and those that lie in the deliveries themselves, most telling first."""
    actions = history.planned.actions
    injected = {
        "acknowledgement" if lost and actions[entry.action].fault == "kill" else FAULTS[actions[entry.action].fault]
        for entry in history.entries
        if entry.kind == "fault"
        for lost in [entry.text == "before acknowledgement"]
    }
    sent = [action.target for action in actions if action.operation in ("deliver", "submit")]
    implied = [_FILE_FAMILIES[file] for file in sent if file in _FILE_FAMILIES]
    implied += ["repeat"] * (len(set(sent)) < len(sent)) + ["order"] * (len(set(sent)) > 1)
    return sorted(injected - {"pause"} if "race" in injected else injected), implied


def _states(history: History) -> Iterator[Problem]:
    """Replies and readings against the model. It stops at the first that no correct pipeline could have given."""
    model, actions = Model(history.files), history.planned.actions
    marked: dict[int | None, Reading] = {}
    for entry in history.entries:
        found: list[tuple[str, str]] = []
        if entry.kind == "start":
            model.start(entry.action, actions[entry.action])
        elif entry.kind in ("error", "death"):
            model.abandon(entry.action)
        elif entry.kind == "fault" and actions[entry.action].operation == "damage":
            model.excuse()
        elif entry.kind == "reply" and not model.reply(entry.action, entry.text):
            found = [("replies", f"`{actions[entry.action].plain}` must not have been answered with {entry.text!r}")]
        elif entry.kind == "reading" and entry.reading:
            marked.setdefault(entry.reading.mark, entry.reading)
            found = _reading(model, entry.reading)
        elif entry.kind == "recalled" and entry.reading:
            then, now = marked.get(entry.reading.mark, Reading({})).versions, entry.reading.versions
            changed = [
                n for n in sorted({*then, *now}) if n not in then or n not in now or then[n].totals != now[n].totals
            ]
            found = [("versions", f"the totals of {name} at an earlier moment have changed") for name in changed]
        if found:
            yield from (Problem(check, entry.action, message) for check, message in found)
            return


def _reading(model: Model, reading: Reading) -> list[tuple[str, str]]:
    states = sorted({possibility.state for possibility in model.possible}, key=_order)
    differences = {state: list(_differences(model, state, reading)) for state in states}
    if fitting := {state for state in states if not differences[state]}:
        model.narrow(fitting)
        return []
    # Say what is wrong in terms of everything that was possible, where that is clearer than the nearest state.
    for name in ("v1", "v2"):
        allowed = [set(_shown(model.versions(state).get(name, {}), state)) for state in states]
        seen = reading.versions[name].events if name in reading.versions else []
        if set(seen) in allowed or len(set(seen)) < len(seen) or not set(seen) <= set().union(*allowed):
            continue
        if lost := set.intersection(*allowed) - set(seen):
            check = "versions" if any(state.before_replay is not None for state in states) else "kept"
            return [(check, f"{name} lacks acknowledged {_named(lost)}")]
        return [("whole", f"{name} shows {_named(set(seen) - set.intersection(*allowed))} without the rest of a batch")]
    return min(
        differences.values(), key=lambda found: (any(c not in ("totals", "lineage") for c, _ in found), len(found))
    )


def _order(state: State) -> str:
    """Sets have no stable order, and the same history must give the same message."""
    return str([sorted(part) if isinstance(part, frozenset) else part for part in state])


def _differences(model: Model, state: State, reading: Reading) -> Iterator[tuple[str, str]]:
    expected = model.versions(state)
    for name in sorted({*expected, *reading.versions}):
        check = "versions" if name == "v1" and "v2" in expected else "events"
        yield from _view(name, reading.versions.get(name, View([])), expected.get(name, {}), check, state)
    if len(reading.publications) != len(state.published):
        yield "kept", f"there are {len(reading.publications)} publications, not {len(state.published)}"
    for number, (view, file) in enumerate(zip(reading.publications, state.published, strict=False), 1):
        yield from _view(f"publication {number}", view, model.events((file,)), "versions", state)
    exports = {tuple(sorted(view.events)) for view in reading.exports}
    if exports - state.exported:
        yield "whole", "an export matches no state that was exported"
    if len(reading.exports) < model.sent:
        yield "kept", "an acknowledged export is missing"


def _shown(events: Events, state: State) -> Events:
    """Purged events count in totals, and can no longer be listed."""
    return {row: origin for row, origin in events.items() if origin[0].removesuffix(".csv") not in state.purged}


def _view(name: str, view: View, counted: Events, check: str, state: State) -> Iterator[tuple[str, str]]:
    expected = _shown(counted, state)
    if extra := Counter(view.events) - Counter(expected.keys()):
        known = extra.keys() <= expected.keys()
        changed = {row.event_id for row in extra} <= {row.event_id for row in expected}
        how = "more than once" if known else "with other values" if changed else "from no accepted file"
        yield check, f"{name} holds {_named(extra)} {how}"
    elif lacking := expected.keys() - view.events:
        yield check, f"{name} lacks {_named(lacking)}"
    totals: Counter[str] = Counter()
    for row in counted:
        totals[row.account] += row.amount
    for account in sorted({*totals, *view.totals}) if view.totals is not None else ():
        if (found := (view.totals or {}).get(account)) != totals.get(account):
            yield "totals", f"{name} totals {found} for account {account}, not {totals.get(account)}"
    if view.receipts is not None:
        # A subject that keeps no positions is held only to the file.
        positions = any(record is not None for *_, record in view.receipts)
        due: Counter[tuple[int, str | None, int | None]] = Counter(
            (row.event_id, file, record if positions else None) for row, (file, record) in expected.items()
        )
        given = Counter(view.receipts)
        if wrong := (given - due) + (due - given):
            yield "lineage", f"in {name}, receipts and records disagree on {_named(wrong)}"


def _named(items: Iterable[Row | tuple[int, str | None, int | None]]) -> str:
    ids = sorted({item[0] for item in items})
    return f"event{'s' * (len(ids) != 1)} {', '.join(map(str, ids))}"


def _availability(history: History) -> Iterator[Problem]:
    """Errors need a cause: a failing disk, damage, or another writer where the subject admits only one at a time."""
    actions, exclusive = history.planned.actions, "pause" not in history.promises
    running: set[int] = set()
    excused: set[int] = set()
    harm: Entry | None = None
    audit = ""
    for entry in history.entries:
        if entry.kind == "start":
            running.add(entry.action)
            excused |= running if exclusive and len(running) > 1 else set()
            audit = audit if actions[entry.action].operation == "audit" else ""
        elif entry.kind == "fault":
            family = FAULTS[actions[entry.action].fault]
            harm = entry if family in ("flip", "artifact") else harm
            excused |= {entry.action} if family == "disk" or (family == "reader" and exclusive) else set()
        elif entry.kind == "unreadable" and harm and audit == "sound":
            yield Problem("damage", entry.action, f"the audit passed a store that cannot be read: {entry.text}")
        elif entry.kind == "unreadable" and not harm and not (running and exclusive):
            yield Problem("recovers", entry.action, f"reading failed: {entry.text}")
        elif entry.kind == "error" and not harm and entry.action not in excused:
            yield Problem("recovers", entry.action, f"`{actions[entry.action].plain}` failed: {entry.text}")
        elif entry.kind == "reply" and actions[entry.action].operation == "audit":
            audit = entry.text
            if audit != "sound" and not harm:
                yield Problem("damage", entry.action, f"the audit found {audit}")
            elif audit == "sound" and harm and harm.action == entry.action - 1 and SLACK not in harm.text:
                yield Problem("damage", entry.action, f"the audit missed `{actions[harm.action]}`")
        if entry.kind in ("reply", "error", "death"):
            running.discard(entry.action)


def _attempts(history: History) -> Iterator[Problem]:
    """Each answered delivery is an attempt, and so is each execution that had begun to interpret a file."""
    actions = history.planned.actions
    due: Counter[str] = Counter()
    for entry in history.entries:
        if entry.kind in ("reply", "error", "death"):
            action = actions[entry.action]
            if action.operation in ("deliver", "publish"):
                due[f"{action.target}.csv"] += entry.kind == "reply" or entry.worked > 0
            elif action.operation in ("work", "recover"):
                due["queued files"] += entry.worked > 0
        elif entry.kind == "reading" and entry.reading and (recorded := entry.reading.attempts) is not None:
            counts = Counter(recorded)
            counts["queued files"] = (counts - due).total()
            for file in due - counts:
                yield Problem(
                    "attempts", entry.action, f"{counts[file]} of {due[file]} attempts on {file} are recorded"
                )
                return


def _purges(history: History) -> Iterator[Problem]:
    """A delivery that overlaps a purge may put the bytes back for a moment, and they stay if it is killed then."""
    actions = history.planned.actions
    running: set[int] = set()
    purged: set[str] = set()
    for entry in history.entries:
        if entry.kind == "start":
            running.add(entry.action)
        elif entry.kind in ("reply", "error", "death"):
            running.discard(entry.action)
            action = actions[entry.action]
            overlapped = any(actions[number].target == action.target for number in running)
            if action.operation == "purge" and entry.text == "done" and not overlapped:
                purged.add(f"{action.target}.csv")
        elif entry.reading and (left := purged.intersection(entry.reading.retained or ())):
            yield Problem("purged", entry.action, f"the bytes of {min(left)} are still stored")
            return
