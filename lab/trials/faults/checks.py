"""Checks: pure functions from a saved history to a verdict. A fault that did not fire proves nothing: unknown.

A violation is named after the check that it breaks, such as `kept` or `whole`. The manual says what each one holds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

from lab.trials.faults.damage import SLACK
from lab.trials.faults.history import ARRIVAL, Amount, Happening, History, Id, Output, Readout, Workload
from lab.trials.faults.model import Expected, Model, World
from lab.trials.faults.schedule import FAULTS, OTHERS, Action
from lab.wording import counted

FILE_FAMILIES = {
    **dict.fromkeys(("conflict", "contested"), "conflict"),
    **dict.fromkeys(("truncated", "miscounted"), "truncation"),
    "invalid": "invalid",
    "reused": "reuse",
}
IN_ORDER = ("a", "c", *OTHERS, "quoted", "wide")  # each follows the one before it in id and time
ENDS = ("reply", "error", "death")
NAMED_EVENTS = 3
SYMPTOM_LETTERS = 100

Finding = tuple[str, str]  # a check, and what is wrong
NOTHING = Expected({}, {}, {})


class Violation(NamedTuple):
    check: str
    action: int
    message: str
    entry: int  # how far into the history it showed


class Judgement(NamedTuple):
    """`detected`: stored bytes were damaged, and the subject refused to give a result and not a wrong one."""

    verdict: Literal["pass", "fail", "detected", "unknown"]
    problems: list[Violation]
    families: list[str]  # what the trial is filed under
    promised: bool  # whether the subject claims to withstand all that happened to it
    why: str = ""
    involved: frozenset[str] = frozenset()  # every family that played a part
    causes: tuple[str, ...] = ()  # the losses in an outage that a failure needs
    setting: frozenset[str] = frozenset()  # the operations that met a fault, and the unusual files that were sent

    @property
    def breaks_promise(self) -> bool:
        return self.verdict == "fail" and self.promised

    @property
    def symptom(self) -> tuple[str, str]:
        """Of a failure: its check, and the words of the subject's own error, if that is what it failed on."""
        check, _, message, _ = self.problems[0]
        return check, re.sub(r"\S*[\d/]\S*", "", message.partition(" failed: ")[2])[:SYMPTOM_LETTERS]

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for failures that are likely to have one cause."""
        if self.causes:
            return self.promised, *self.causes
        wording = re.sub(r"`.*?`|events? \d.*?(more|\d)(?= [b-z]|$)|\S*[\d/]\S*", "", self.problems[0].message)
        return self.promised, *self.families, self.symptom, self.setting, wording.partition(":")[0]


def judge(history: History) -> Judgement:
    """A failure is put down to what had happened by the time that it showed, and is still there after shrinking."""
    if history.shrunk:
        return judge(history.shrunk)
    actions, entries = history.planned.actions, history.entries
    found = [*_worlds(history), *_availability(history), *_attempts(history), *_purges(history)]
    problems = sorted(found, key=lambda problem: problem.entry)
    blind = next((entry.text for entry in entries if entry.kind == "blind"), None)
    injected, implied = _families(history, entries[: problems[0].entry + 1] if problems else entries)
    involved = frozenset({*injected, *implied})
    passed = Judgement("pass", [], injected or implied[:1], involved <= {*history.promises}, "", involved)
    if problems and not blind:
        setting = {action.operation for action in actions if action.fault} | history.planned.files & {*IN_ORDER[-3:]}
        why = f"{problems[0].check}: {problems[0].message}"
        return passed._replace(
            verdict="fail", problems=problems, why=why, causes=tuple(history.causes), setting=frozenset(setting)
        )
    if doubt := blind or _doubt(actions, entries):
        meant = planned_families(actions) or passed.families
        return passed._replace(verdict="unknown", families=sorted(meant), why=doubt)
    unreadable = [entry for entry in entries if entry.kind == "unreadable"]
    if unreadable and involved & {"flip", "artifact"}:
        return passed._replace(
            verdict="detected", why=f"the damaged store gave an error in place of a result: {unreadable[-1].text}"
        )
    return passed


def summary(history: History) -> dict[str, Any]:
    judgement = judge(history)
    return {
        "subject": history.subject,
        "origin": history.origin,
        "schedule": history.schedule,
        "seed": history.seed,
        "families": judgement.families,
        "verdict": judgement.verdict,
        "promised": judgement.promised,
        "why": judgement.why,
        "causes": list(judgement.causes),
        "replay": (history.shrunk or history).command,
    }


def tally(judgements: Iterable[Judgement]) -> Counter[str]:
    """By verdict, with the failures that broke no promise apart."""
    return Counter("unpromised" if j.verdict == "fail" and not j.promised else j.verdict for j in judgements)


def in_words(counts: Counter[str]) -> str:
    others = {
        "detected": "detected damage and were unreadable",
        "unpromised": "failed where nothing was promised",
        "unknown": "undecided",
    }
    parts = [f"{counts['pass']:,} of {counts.total():,} schedules passed", f"{counts['fail']:,} broke a promise"]
    return ", ".join([*parts, *(f"{counts[kind]:,} {words}" for kind, words in others.items() if counts[kind])])


def untested(promises: Iterable[str], judgements: Iterable[Judgement]) -> list[str]:
    """The promises that played no part in any trial which could have broken them."""
    decided = (j for j in judgements if j.verdict in ("pass", "detected") or j.breaks_promise)
    tested = {family for judgement in decided for family in judgement.involved}
    return [promise for promise in promises if promise not in tested]


def _doubt(actions: Sequence[Action], entries: list[Happening]) -> str | None:
    if noted := [entry.text for entry in entries if entry.kind == "doubt"]:
        return noted[0]
    fired = {entry.action for entry in entries if entry.kind == "fault"}
    for number, action in enumerate(actions):
        if action.fault and number not in fired:
            missed = "met no point inside the operation" if action.fault == "watch" else "did not fire"
            return f"the fault in `{action}` {missed}"
    ran = any(entry.kind == "start" for entry in entries)
    return None if ran and any(entry.action == len(actions) for entry in entries) else "nothing was observed"


def planned_families(actions: Sequence[Action]) -> set[str]:
    """The families of a schedule's faults, should they fire as written."""
    families, unsettled = set(), False
    for action in actions:
        family = "acknowledgement" if (action.fault, action.at) == ("kill", "ack") else FAULTS.get(action.fault, "")
        families |= {family, "aftermath" * (family == "power" and unsettled)}
        settles = family == "power" or action.operation == "flush"
        unsettled = (unsettled and not settles) or family in ("kill", "acknowledgement", "server")
    return families - {"", "pause" * ("race" in families)}


def _families(history: History, entries: list[Happening]) -> tuple[list[str], list[str]]:
    """The faults that fired, and those that lie in the deliveries themselves, most telling first."""
    actions = history.planned.actions
    injected: set[str] = set()
    sent: list[str] = []
    unanswered: set[str] = set()  # sending one of these again is the retry that its fault calls for, and no repeat
    repeated, cut_off, outage = False, -1, -1
    never_began = {entry.action for entry in entries if entry.kind == "fault" and entry.point == 0} - {
        entry.action for entry in entries if entry.kind in ("reply", "error")
    }
    for entry in entries:
        action = actions[entry.action] if entry.action < len(actions) else Action("read")
        family = FAULTS.get(action.fault, "")
        if entry.kind == "fault":
            injected.add("acknowledgement" if (family, entry.text) == ("kill", "before acknowledgement") else family)
            if family == "power":
                flushed = any(between.operation == "flush" for between in actions[cut_off : entry.action])
                injected |= {"aftermath"} if cut_off > outage and not flushed else set()
                outage = entry.action
            elif family == "server" or (family == "disk" and _is_asked_again(history, entry)):
                cut_off = max(cut_off, entry.action)
        elif entry.kind == "start" and action.operation in ("deliver", "submit") and entry.action not in never_began:
            repeated |= action.file in sent and action.file not in unanswered
            unanswered.discard(action.file)
            sent.append(action.file)
        elif entry.kind in ("error", "death") and entry.action not in never_began:
            unanswered.add(action.file)
            cut_off = max(cut_off, entry.action)
    implied = [FILE_FAMILIES[file] for file in sent if file in FILE_FAMILIES]
    implied += ["repeat"] * (repeated or "twice" in sent or {"a", "copy"} <= {*sent})
    implied += ["order"] * _out_of_order(history.workload, sent)
    return sorted(injected - {"pause"} if "race" in injected else injected), implied


def _is_asked_again(history: History, fault: Happening) -> bool:
    """Whether an operation repeated the request that met a fault. That is a retry, even if the operation succeeds."""
    ends = (entry for entry in history.entries if entry.action == fault.action and entry.kind in ENDS)
    return bool(fault.requests) and any(fault.requests[-1] in end.requests[len(fault.requests) :] for end in ends)


def _out_of_order(workload: Workload, sent: list[str]) -> bool:
    """Whether good files overlap, or come in another order than that of their ids and times."""
    good = ["a" if file == "copy" else file for file in sent if file not in (*FILE_FAMILIES, "twice")]
    turns = [file for file, _ in groupby(good)]
    if not set(good).isdisjoint(IN_ORDER[2:]):  # a file that returns after these is a repeat, and no more
        return list(dict.fromkeys(good)) != [file for file in IN_ORDER if file in good]
    if turns == ["a", "c"]:
        return not {event[0] for event in workload.events["a"] or ()}.isdisjoint(
            e[0] for e in workload.events["c"] or ()
        )
    return len(turns) > 1


def _worlds(history: History) -> Iterator[Violation]:
    """Replies and readings against the model. It stops at the first that no correct pipeline could have given."""
    model, actions = Model(history.workload), history.planned.actions
    marked: dict[int | None, tuple[Readout, set[World]]] = {}
    outages = [number for number, action in enumerate(actions) if FAULTS.get(action.fault) == "power"]
    for index, entry in enumerate(history.entries):
        found: list[Finding] = []
        if entry.kind == "start":
            model.start(entry.action, actions[entry.action])
        elif entry.kind in ("error", "death"):
            model.abandon(entry.action, delayed=actions[entry.action].fault == "delay")
        elif entry.kind == "fault" and actions[entry.action].operation == "damage":
            model.excuse()
        elif entry.kind == "reply" and not model.reply(entry.action, entry.text):
            found = [("replies", f"`{actions[entry.action].plain}` must not have been answered with {entry.text!r}")]
        elif entry.kind == "reading" and entry.reading:
            # A reader may see work that is not yet synced. If that was never acknowledged, an outage may undo it.
            may_be_undone = (model.open or model.abandoned) and any(outage > entry.action for outage in outages)
            found = _reading(model, entry.reading, binding=not may_be_undone)
            marked[entry.reading.mark] = entry.reading, {possibility.world for possibility in model.possible}
        elif entry.kind == "recalled" and entry.reading:
            found = list(_recalled(model, entry.reading, *marked.get(entry.reading.mark, (Readout({}), set()))))
        if found:
            yield from (Violation(check, entry.action, message, index) for check, message in found)
            return


def _recalled(model: Model, now: Readout, then: Readout, worlds_then: set[World]) -> Iterator[Finding]:
    """Earlier totals stay as they were read, less any batch that has since been both withdrawn and purged."""
    erased = {world.withdrawn & world.purged for world, _ in model.possible} - {frozenset()}
    without = [model.versions(world._replace(purged=files)) for world in worlds_then for files in erased]
    for name in sorted({*then.versions, *now.versions}):
        allowed = [_shown_totals(versions[name]) for versions in without if name in versions]
        in_both = name in then.versions and name in now.versions
        if not in_both or now.versions[name].totals not in [then.versions[name].totals, *allowed]:
            yield "versions", f"the totals of {name} at an earlier moment have changed"


def _reading(model: Model, reading: Readout, *, binding: bool) -> list[Finding]:
    worlds = {possibility.world for possibility in model.possible}
    differences = {world: list(_differences(model, world, reading)) for world in worlds}
    if fitting := {world for world in worlds if not differences[world]}:
        model.narrow(fitting if binding else worlds)
        return []
    # Say what is wrong in terms of everything that was possible, where that is clearer than the nearest world.
    for name in ("v1", "v2"):
        allowed = [set(each.shown) for each in {model.versions(world).get(name, NOTHING) for world in worlds}]
        seen = reading.versions[name].events if name in reading.versions else []
        if set(seen) in allowed or len(set(seen)) < len(seen) or not set(seen) <= set().union(*allowed):
            continue
        if lost := set.intersection(*allowed) - set(seen):
            check = "versions" if any(world.before_replay is not None for world in worlds) else "kept"
            return [(check, f"{name} lacks acknowledged {_named(lost)}")]
        return [("whole", f"{name} shows {_named(set(seen) - set.intersection(*allowed))} without the rest of a batch")]

    def distance(found: list[Finding]) -> tuple[bool, int, list[Finding]]:
        return any(check not in ("totals", "lineage") for check, _ in found), len(found), found

    return min(differences.values(), key=distance)


def _differences(model: Model, world: World, reading: Readout) -> Iterator[Finding]:
    expected = model.versions(world)
    for name in sorted({*expected, *reading.versions}):
        check = "versions" if name == "v1" and "v2" in expected else "events"
        yield from _output(name, reading.versions.get(name), expected.get(name, NOTHING), check)
    if len(reading.publications) != len(world.published):
        yield "kept", f"there are {len(reading.publications)} publications, not {len(world.published)}"
    for number, (output, file) in enumerate(zip(reading.publications, world.published, strict=False), 1):
        yield from _output(f"publication {number}", output, model.output(world, (file,)), "versions")
    for made, outputs in {"export": reading.exports, "calculation": reading.calculations}.items():
        captured = [state for by, state in world.captured if by == made]
        if not all(any(_is_capture(output, state) for state in captured) for output in outputs):
            yield "whole", f"a stored {made} matches no state that it could have read"
    if len(reading.exports) < model.acknowledged["export"]:
        yield "kept", "an acknowledged export is missing"
    calculated = sum(model.acknowledged[way] > 0 for way in ("calculate", "analyse"))  # a repeat need store nothing
    if len(reading.calculations) < calculated and not world.purged:
        yield "kept", "an acknowledged calculation is missing"


@lru_cache(4096)
def _is_capture(output: Output, state: Expected) -> bool:
    """An export lists the events that can be shown. A calculation gives only their totals."""
    if output.events or output.totals is None:
        return Counter(output.events) == Counter(state.shown.keys())
    return output.totals == _shown_totals(state)


def _shown_totals(state: Expected) -> dict[str, Amount]:
    accounts = {account for _, account, _ in state.shown}
    return {by: sum(amount for _, account, amount in state.shown if account == by) for by in accounts}


@lru_cache(16384)
def _output(name: str, output: Output | None, expected: Expected, check: str) -> tuple[Finding, ...]:
    output, shown, found = output or Output([]), expected.shown, []
    if extra := Counter(output.events) - Counter(shown.keys()):
        changed = {id for id, *_ in extra} <= {id for id, *_ in shown}
        how = "more than once" if extra.keys() <= shown.keys() else "with other values" if changed else ""
        found.append((check, f"{name} holds {_named(extra)} {how or 'from no accepted file'}"))
    elif lacking := shown.keys() - output.events:
        found.append((check, f"{name} lacks {_named(lacking)}"))
    if output.totals is not None:
        for account in sorted({*expected.totals, *output.totals}):
            if (total := output.totals.get(account)) != expected.totals.get(account):
                found.append(
                    ("totals", f"{name} totals {total} for account {account}, not {expected.totals.get(account)}")
                )
                break
    if output.receipts is not None:
        # A subject that keeps no positions is held only to the file.
        positions = any(record is not None for *_, record in output.receipts)
        due: Counter[tuple[Id, str | None, int | None]] = Counter(
            (event[0], file, record if positions else None) for event, (file, record) in shown.items()
        )
        given = Counter(output.receipts)
        if wrong := (given - due) + (due - given):
            found.append(("lineage", f"in {name}, receipts and records disagree on {_named(wrong)}"))
    return tuple(found)


def _named(items: Iterable[tuple[Id, object, object]]) -> str:
    ids = sorted({item[0] for item in items}, key=lambda id: (isinstance(id, str), id))
    more = f" and {counted(len(ids) - NAMED_EVENTS, 'other')}" * (len(ids) > NAMED_EVENTS)
    return f"{'event' if len(ids) == 1 else 'events'} {', '.join(map(str, ids[:NAMED_EVENTS]))}{more}"


def _availability(history: History) -> Iterator[Violation]:
    """Errors need a cause: a fault of the disk, network or server, damage, or a rival where one writer is admitted."""
    actions, exclusive = history.planned.actions, "pause" not in history.promises
    running: set[int] = set()
    excused: set[int] = set()
    harm: Happening | None = None
    audit, delaying = "", False  # a delayed request may hold locks until it arrives
    for index, entry in enumerate(history.entries):
        found: Finding | None = None
        if entry.kind == "start":
            running.add(entry.action)
            excused |= running if exclusive and len(running) > 1 else set()
            audit = audit if actions[entry.action].operation == "audit" else ""
        elif entry.kind == "fault":
            family = FAULTS[actions[entry.action].fault]
            harm = entry if family in ("flip", "artifact") else harm
            excused |= {entry.action} if family in ("disk", "network") or (family == "reader" and exclusive) else set()
            excused |= running if family == "server" else set()
            delaying = entry.text != ARRIVAL if actions[entry.action].fault == "delay" else delaying
        elif entry.kind in ("error", "unreadable") and delaying:
            pass
        elif entry.kind == "unreadable" and harm and audit == "sound":
            found = "damage", f"the audit passed a store that cannot be read: {entry.text}"
        elif entry.kind == "unreadable" and not harm and not (running and exclusive and not entry.unguarded):
            found = "whole" if running else "recovers", f"reading failed: {entry.text}"
        elif entry.kind == "error" and not harm and entry.action not in excused:
            found = "recovers", f"`{actions[entry.action].plain}` failed: {entry.text}"
        elif entry.kind == "reply" and actions[entry.action].operation == "audit":
            audit = entry.text
            if audit != "sound" and not harm:
                found = "damage", f"the audit found {audit}"
            elif audit == "sound" and harm and harm.action == entry.action - 1 and SLACK not in harm.text:
                found = "damage", f"the audit missed `{actions[harm.action]}`"
        if found:
            yield Violation(found[0], entry.action, found[1], index)
        if entry.kind in ENDS:
            running.discard(entry.action)


def _attempts(history: History) -> Iterator[Violation]:
    """An attempt is due for each answered delivery, each start on a file's records, and each file that has receipts."""
    actions = history.planned.actions
    due: Counter[str] = Counter()
    for index, entry in enumerate(history.entries):
        if entry.kind in ENDS:
            action = actions[entry.action]
            if action.operation in ("deliver", "publish"):
                due[history.workload.name(action.file)] += entry.kind == "reply" or entry.worked > 0
            elif action.operation in ("work", "recover"):
                due["queued files"] += entry.worked > 0
        elif entry.kind == "reading" and entry.reading and (recorded := entry.reading.attempts) is not None:
            counts = Counter(recorded)
            counts["queued files"] = (counts - due).total()
            least = due | Counter({file: 1 for output in entry.reading.versions.values() for file in _credited(output)})
            for file in sorted(least - counts):
                message = f"{counts[file]} of {least[file]} attempts on {file} are recorded"
                yield Violation("attempts", entry.action, message, index)
                return


@lru_cache(4096)
def _credited(output: Output) -> frozenset[str]:
    return frozenset(file for _, file, _ in output.receipts or () if file)


def _purges(history: History) -> Iterator[Violation]:
    """A delivery that overlaps a purge may put the bytes back for a moment, and they stay if it is killed then."""
    actions = history.planned.actions
    running: set[int] = set()
    applied: list[str] = []
    purged: set[str] = set()
    for index, entry in enumerate(history.entries):
        if entry.kind == "start":
            running.add(entry.action)
        elif entry.kind in ENDS:
            running.discard(entry.action)
            action = actions[entry.action]
            overlapped = any(actions[number].target == action.target for number in running)
            applied += [action.file] * (entry.text == "applied")
            if action.operation == "purge" and entry.text == "done" and not overlapped:
                has_copy = action.target == "a" and applied[:2] == ["a", "copy"]
                purged |= {file + history.workload.suffix for file in [action.target, *["copy"] * has_copy]}
                purged -= {history.workload.name("reused")} if "reused" in history.planned.files else set()
        elif entry.reading and (left := purged.intersection(entry.reading.retained or ())):
            yield Violation("purged", entry.action, f"the bytes of {min(left)} are still stored", index)
            return
