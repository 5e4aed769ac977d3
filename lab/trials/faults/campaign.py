"""Many trials: in parallel, resumable, and with each failure put down to the faults that it cannot do without."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

import lab
from lab.threads import map_ahead
from lab.trials.faults import adapter, runner
from lab.trials.faults.checks import FILE_FAMILIES, Judgement, judge
from lab.trials.faults.history import Archive, History
from lab.trials.faults.power import Leniency
from lab.trials.faults.runner import Options
from lab.trials.faults.schedule import FAULTS, LONG_HISTORY, Action, Schedule
from lab.trials.faults.supervisor import NO_ANSWER
from lab.trials.faults.trial import ERRORS, Course, Proceedings, requests_among
from lab.trials.faults.workload import SIZES

Map = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
REDRAWS = 3
SMALL_SIZES = (SIZES[0], 30)
REPLAYS = 5
MOST_CAUSES = 3
MOST_VARYING = 3  # failures of a kind that are replayed in search of a steady one
STANDING = {True: "A file system like ext4 can lose it too.", False: "That needs the strict POSIX model."}


class Attempter:
    """Runs a subject's schedules. Failures shrink through the same few smaller ones, so those are run only once."""

    def __init__(self, subject: str, options: Options) -> None:
        self.subject, self.options = subject, options
        self.smaller: dict[Schedule, History] = {}
        self.causes: dict[object, list[str]] = {}  # by what an outage lost, when, and with what result

    def __call__(self, schedule: Schedule) -> History:
        history, proceedings = runner.perform(self.subject, schedule, self.options)
        for _ in range(REDRAWS if schedule.origin != "written" else 0):
            if (aimed := _aimed(history, proceedings.courses)) == history.planned:
                break
            history, proceedings = runner.perform(self.subject, aimed, self.options)
        if judge(history).verdict != "fail":
            return history
        smaller = self.shrink(history, _fewer_families)
        if smaller is history:
            return self._with_causes(history, proceedings)
        return msgspec.structs.replace(history, shrunk=smaller)

    def shrink(self, history: History, candidates: Callable[[History], Iterator[Schedule]]) -> History:
        """Take smaller schedules for as long as one fails in the same way."""
        while True:
            tried = (self._run(schedule) for schedule in candidates(history) if schedule.actions)
            if not (smaller := next(filter(partial(_fails_alike, judge(history)), tried), None)):
                return history
            history = smaller

    def _run(self, schedule: Schedule) -> History:
        schedule = schedule._replace(origin="shrunk")
        if schedule not in self.smaller:
            self.smaller[schedule] = self._with_causes(*runner.perform(self.subject, schedule, self.options))
        return self.smaller[schedule]

    def _with_causes(self, history: History, proceedings: Proceedings) -> History:
        if not proceedings.losses or not (judgement := judge(history)).breaks_promise or _hangs(history):
            return history
        faults = tuple(entry.text for entry in history.entries if entry.kind == "fault")
        if (key := (frozenset(proceedings.losses), faults, judgement.symptom)) not in self.causes:
            self.causes[key] = list(islice(self.find_causes(history.planned), MOST_CAUSES))
        return msgspec.structs.replace(history, causes=self.causes[key])

    def find_causes(self, schedule: Schedule) -> Iterator[str]:
        """Find the fewest losses with which the schedule fails, spare those, and go on until it passes."""

        @cache
        def failing(leniency: Leniency) -> list[str] | None:
            """What was lost, if the schedule failed."""
            history, proceedings = runner.perform(self.subject, schedule, self.options, leniency)
            return list(dict.fromkeys(proceedings.losses)) if judge(history).verdict == "fail" else None

        def fewest(leniency: Leniency, losses: list[str], suspects: list[str]) -> list[str]:
            """The losses, less those suspects without which it still fails."""
            rest = [loss for loss in losses if loss not in suspects]
            if failing(leniency._replace(only=frozenset(rest))) is not None:
                return rest
            half = len(suspects) // 2
            return fewest(leniency, fewest(leniency, losses, suspects[:half]), suspects[half:]) if half else losses

        named = frozenset[str]()
        for like_ext4 in (True, False):
            while losses := failing(leniency := Leniency(like_ext4, named)):
                if failing(leniency._replace(only=frozenset(losses))) is None:  # names differ from run to run
                    yield f"The outage dropped unsynced files or entries whose names vary. {STANDING[like_ext4]}"
                    return
                if not (needed := fewest(leniency, losses, losses)):  # nothing need be lost: a kill does the same
                    return
                yield f"The outage dropped {'; and '.join(needed)}. {STANDING[like_ext4]}"
                named |= {*needed}


def _aimed(history: History, courses: dict[int, Course]) -> Schedule:
    """The schedule, with each fault that lay beyond its operation moved to a point that the operation did have."""
    fired = {entry.action for entry in history.entries if entry.kind == "fault"}

    def aim(number: int, action: Action) -> Action:
        if number not in courses or action.fault == "quota":
            return action
        points, seconds = courses[number]
        if action.at.endswith("ms"):
            return action if number in fired else action._replace(at=f"{int(seconds * 500)}ms")
        if action.fault in ERRORS and number not in fired:
            targets = [at for at, point in enumerate(points) if point.can_fail(ERRORS[action.fault])]
            return action._replace(at=str(targets[int(action.at) % len(targets)])) if targets else action.plain
        if FAULTS.get(action.fault) == "network" and number not in fired:
            count = len(requests_among(points))
            return action._replace(at=f"r{1 + int(action.at[1:]) % count}") if count else action.plain
        if action.fault == "watch" and action.at.isdigit() and number not in fired and len(points) > 2:
            return action._replace(at=str(1 + int(action.at) % (len(points) - 2)))
        if history.origin == "drawn" and action.at.isdigit() and int(action.at) >= len(points):
            return action._replace(at=str(int(action.at) % len(points)))
        return action

    planned = history.planned
    return planned._replace(actions=tuple(aim(*pair) for pair in enumerate(planned.actions)))


def _fails_alike(was: Judgement, history: History) -> bool:
    """A broken promise must stay one. Without its kill, a retry is a repeat, which may be unpromised."""
    now = judge(history)
    same_cause = now.causes == was.causes or not was.causes
    return now.verdict == "fail" and now.symptom == was.symptom and now.promised >= was.promised and same_cause


def _hangs(history: History) -> bool:
    """If so, each further trial would hang as well."""
    return any(entry.text.startswith(NO_ANSWER) for entry in history.entries)


def _less(schedule: Schedule, index: int, *replacement: Action) -> Schedule:
    if schedule.actions[index] in LONG_HISTORY:
        return schedule._replace(actions=tuple(action for action in schedule.actions if action not in LONG_HISTORY))
    return schedule._replace(actions=(*schedule.actions[:index], *replacement, *schedule.actions[index + 1 :]))


def _fewer_families(history: History) -> Iterator[Schedule]:
    """Just enough shrinking to tell what is to blame: without each fault, and without what was never promised."""
    schedule, judgement = history.planned, judge(history)
    if _hangs(history):
        return
    calm = tuple(action.plain for action in schedule.actions if action.operation not in ("wake", "damage", "flush"))
    faults = [index for index, action in enumerate(schedule.actions) if action.fault]
    if faults and calm:
        yield schedule._replace(actions=calm)
    for index in faults if len(faults) > 1 else ():
        action = schedule.actions[index]
        if action.fault != "pause" or "race" not in judgement.involved:
            yield _less(schedule, index, *[action.plain] * (action.operation != "damage"))
    for index, action in reversed(list(enumerate(schedule.actions))):
        brings_a_family = action.file in FILE_FAMILIES or (action.file and not (judgement.promised and faults))
        if brings_a_family and not action.fault and len(schedule.actions) > 1:
            yield _less(schedule, index)


def _anything_smaller(history: History) -> Iterator[Schedule]:
    schedule = history.planned
    for index, action in reversed(list(enumerate(schedule.actions))):
        if len(schedule.actions) > 1:
            yield _less(schedule, index)
        if action.fault and action.operation != "damage":
            yield _less(schedule, index, action.plain)
        if action.fault == "rush":  # what depends on time is better replaced by what does not
            yield from (_less(schedule, index, action._replace(fault="race", at=str(turns))) for turns in range(4))
        elif action.at.endswith("ms"):
            points = [entry.point or 0 for entry in history.entries if (entry.action, entry.kind) == (index, "fault")]
            yield from (_less(schedule, index, action._replace(at=str(at + on))) for at in points for on in (1, 0))
    for size in SMALL_SIZES:
        if size < schedule.supply.size and not schedule.supply.contract:
            yield schedule._replace(supply=schedule.supply._replace(size=size))


def shrink(history: History, options: Options = None) -> History:
    """Drop actions and faults one at a time, then records, for as long as the same check still fails."""
    return Attempter(history.subject, options).shrink(history.shrunk or history, _anything_smaller)


class Replayed(NamedTuple):
    """A failure, and how often its command failed alike when it was run again."""

    history: History
    failed: int
    runs: int

    def __str__(self) -> str:
        return f"failed {self.failed} of {self.runs}" + ", so it varies" * (self.failed < self.runs)


def explained(history: History, options: Options = None) -> History:
    """With a cause, even if it broke no promise. A campaign seeks only the others, since each takes many trials."""
    judgement, smallest = judge(history), history.shrunk or history
    if judgement.verdict != "fail" or judgement.promised or "power" not in judgement.families or _hangs(history):
        return history
    causes = Attempter(history.subject, options).find_causes(smallest.planned)
    return msgspec.structs.replace(smallest, causes=list(islice(causes, 1)))


def replay(history: History, options: Options = None) -> Replayed:
    was, planned = judge(history)._replace(causes=()), (history.shrunk or history).planned
    runs = 1 if _hangs(history) else REPLAYS
    again = (runner.perform(history.subject, planned, options, fresh=True)[0] for _ in range(runs))
    return Replayed(explained(history, options), sum(_fails_alike(was, each) for each in again), runs)


class Examples:
    """Picks a failure of each kind. One whose replay varies is held back, in case a steady one follows."""

    def __init__(self, *, shrinking: bool = True) -> None:
        self.shrinking = shrinking
        self.settled: set[object] = set()
        self.varying: defaultdict[object, list[Replayed]] = defaultdict(list)

    def offer(self, history: History) -> Replayed | None:
        """Returns it if it is the first steady failure of its kind."""
        if (judgement := judge(history)).verdict != "fail" or (history.subject, judgement.kind) in self.settled:
            return None
        smallest = shrink(history) if self.shrinking and judgement.promised else history
        first_kind, kind = ((history.subject, judge(each).kind) for each in (history, smallest))
        is_new = kind not in self.settled and len(self.varying[kind]) < MOST_VARYING
        if (example := replay(smallest) if is_new else None) and example.failed < example.runs:
            self.varying[kind].append(example)
            return None
        self.settled |= {first_kind, kind} if example else {first_kind} - {kind}
        return example

    def held_back(self) -> list[Replayed]:
        """The steadiest of each kind that had no steady one."""
        kinds = (tried for kind, tried in self.varying.items() if tried and kind not in self.settled)
        return [max(tried, key=lambda example: example.failed) for tried in kinds]


def examples(histories: Iterable[History]) -> list[Replayed]:
    picker = Examples(shrinking=False)
    return [*filter(None, map(picker.offer, histories)), *picker.held_back()]


def run(
    subject: str,
    schedules: Iterable[Schedule],
    *,
    options: Options = None,
    map: Map | None = None,
    journal: Path | None = None,
    deadline: float | None = None,
) -> Generator[History, None, None]:
    """Yield a history for each schedule, in order.

    `map` is anything like the built-in one, such as an executor's; by default there is a thread for each core, as the
    work is done in child processes. Each history is appended to `journal`, and one found there is not run again.
    It stops early at `deadline`, which is a reading of `time.monotonic`.
    """
    schedules = list(schedules)
    with ExitStack() as stack:
        stack.callback(runner.dismiss, subject)
        log = TrialLog(journal, subject, options) if journal else None
        known = [log.take(schedule) if log else None for schedule in schedules]
        missing = [schedule for schedule, history in zip(schedules, known, strict=True) if not history]
        threads = ThreadPoolExecutor(_cores())
        stack.callback(threads.shutdown, cancel_futures=True)
        spread = map or partial(map_ahead, threads, by=2 * _cores())
        fresh = iter(spread(Attempter(subject, options), missing))
        for schedule, history in zip(schedules, known, strict=True):
            if not history:
                if deadline and time.monotonic() > deadline:
                    return
                history = next(fresh)
                if log:
                    log.add(schedule, history)
            yield history


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TrialLog:
    """A file with a line for each finished trial: what was planned, its history, and the contents new with it.

    A line counts only while the subject, its options and this package are as they were when it was written.
    """

    def __init__(self, path: Path, subject: str, options: Options) -> None:
        self.path, self.archive = path, Archive()
        code = [file.read_bytes() for file in sorted(Path(lab.__file__).parent.rglob("*.py"))]
        tested = adapter.provenance(subject, runner.describe(subject)), options, code
        self.tested = hashlib.sha256(msgspec.json.encode(tested)).hexdigest()[:20]
        self.done: defaultdict[str, list[History]] = defaultdict(list)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError):  # a line cut short by the interruption is run again
                planned, saved, contents = msgspec.json.decode(line)
                self.archive.contents |= contents
                self.done[planned].append(self.archive.load(saved))

    def take(self, schedule: Schedule) -> History | None:
        return found.pop() if (found := self.done[f"{self.tested} {schedule!r}"]) else None

    def add(self, schedule: Schedule, history: History) -> None:
        before = len(self.archive.contents)
        saved = self.archive.save(history)
        contents = dict(list(self.archive.contents.items())[before:])
        with self.path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode([f"{self.tested} {schedule!r}", saved, contents]))


def hunt(subject: str, schedules: Iterable[Schedule]) -> tuple[int, History | None]:
    """Run schedules until a promise is broken. Returns the trials used, and the shrunk failure."""
    count = 0
    with closing(run(subject, schedules)) as histories:
        for count, history in enumerate(histories, 1):
            if judge(history).breaks_promise:
                return count, shrink(history)
    return count, None
