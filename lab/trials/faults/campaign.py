"""Many trials: in parallel, resumable, and with each failure put down to the faults that it cannot do without."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from lab.threads import map_ahead
from lab.trials.faults import runner
from lab.trials.faults.checks import FILE_FAMILIES, Judgement, judge
from lab.trials.faults.history import Archive, History
from lab.trials.faults.plans import Plan
from lab.trials.faults.runner import Options
from lab.trials.faults.schedule import Action, Schedule
from lab.trials.faults.supervisor import NO_ANSWER
from lab.trials.faults.trial import ERRORS, Course
from lab.trials.faults.workload import SIZES

Map = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
REDRAWS = 3
SMALL_SIZES = (SIZES[0], 30)


class Attempter:
    """Runs a subject's schedules. Failures shrink through the same few smaller ones, so those are run only once."""

    def __init__(self, subject: str, options: Options) -> None:
        self.subject, self.options = subject, options
        self.smaller: dict[Schedule, History] = {}

    def __call__(self, schedule: Schedule) -> History:
        history, proceedings = runner.perform(self.subject, schedule, self.options)
        for _ in range(REDRAWS if schedule.origin != "written" else 0):
            if (aimed := _aimed(history, proceedings.courses)) == history.planned:
                break
            history, proceedings = runner.perform(self.subject, aimed, self.options)
        if judge(history).verdict != "fail":
            return history
        cause = self.shrink(history, _fewer_families)
        return history if cause is history else msgspec.structs.replace(history, shrunk=cause)

    def shrink(self, history: History, candidates: Callable[[History], Iterator[Schedule]]) -> History:
        """Take smaller schedules for as long as one fails in the same way."""
        while smaller := next(filter(partial(_fails_alike, judge(history)), map(self._run, candidates(history))), None):
            history = smaller
        return history

    def _run(self, schedule: Schedule) -> History:
        schedule = schedule._replace(origin="shrunk")
        if schedule not in self.smaller:
            self.smaller[schedule] = runner.perform(self.subject, schedule, self.options)[0]
        return self.smaller[schedule]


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
        if (
            history.origin == "drawn"
            and action.at.isdigit()
            and int(action.at) >= len(points)
            and action.fault != "watch"
        ):
            return action._replace(at=str(int(action.at) % len(points)))
        return action

    planned = history.planned
    return planned._replace(actions=tuple(aim(*pair) for pair in enumerate(planned.actions)))


def _fails_alike(was: Judgement, history: History) -> bool:
    """A broken promise must stay one. Without its kill, a retry is a repeat, which may be unpromised."""
    now = judge(history)
    return now.verdict == "fail" and now.symptom == was.symptom and now.promised >= was.promised


def _less(schedule: Schedule, index: int, *replacement: Action) -> Schedule:
    return schedule._replace(actions=(*schedule.actions[:index], *replacement, *schedule.actions[index + 1 :]))


def _fewer_families(history: History) -> Iterator[Schedule]:
    """Just enough shrinking to tell what is to blame: without each fault, and without what was never promised."""
    schedule, judgement = history.planned, judge(history)
    if any(entry.text.startswith(NO_ANSWER) for entry in history.entries):  # each further trial would hang as well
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
    for size in SMALL_SIZES:
        if size < schedule.supply.size and not schedule.supply.contract:
            yield schedule._replace(supply=schedule.supply._replace(size=size))


def shrink(history: History, options: Options = None) -> History:
    """Drop actions and faults one at a time, then records, for as long as the same check still fails."""
    try:
        return Attempter(history.subject, options).shrink(history.shrunk or history, _anything_smaller)
    finally:
        runner.dismiss(history.subject)


def run(
    subject: str,
    schedules: Iterable[Schedule],
    *,
    options: Options = None,
    map: Map | None = None,
    journal: Path | None = None,
) -> Generator[History, None, None]:
    """Yield a history for each schedule, in order.

    `map` is anything like the built-in one, such as an executor's; by default there is a thread for each core, as the
    work is done in child processes. Each history is appended to `journal`, and one found there is not run again.
    """
    schedules = list(schedules)
    with ExitStack() as stack:
        stack.callback(runner.dismiss, subject)
        log = stack.enter_context(closing(TrialLog(journal, subject))) if journal else None
        known = [log.take(schedule) if log else None for schedule in schedules]
        missing = [schedule for schedule, history in zip(schedules, known, strict=True) if not history]
        spread = map or partial(map_ahead, stack.enter_context(ThreadPoolExecutor(_cores())), by=2 * _cores())
        fresh = iter(spread(Attempter(subject, options), missing))
        for schedule, history in zip(schedules, known, strict=True):
            if not history:
                history = next(fresh)
                if log:
                    log.add(schedule, history)
            yield history


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TrialLog:
    """A file with a line for each finished trial: what was planned, its history, and the contents new with it."""

    def __init__(self, path: Path, subject: str) -> None:
        self.archive = Archive()
        self.done: dict[str, list[History]] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError):  # a line cut short by the interruption is run again
                planned, saved, contents = msgspec.json.decode(line)
                self.archive.contents |= contents
                if saved["subject"] == subject:
                    self.done.setdefault(planned, []).append(self.archive.load(saved))
        self.file = path.open("ab", buffering=0)

    def take(self, schedule: Schedule) -> History | None:
        return found.pop() if (found := self.done.get(repr(schedule))) else None

    def add(self, schedule: Schedule, history: History) -> None:
        before = len(self.archive.contents)
        saved = self.archive.save(history)
        contents = dict(list(self.archive.contents.items())[before:])
        self.file.write(b"\n" + msgspec.json.encode([repr(schedule), saved, contents]))

    def close(self) -> None:
        self.file.close()


def journal_for(name: str) -> Path:
    """Where a long run keeps its place. The path changes with the code, so no history outlives what it tested."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lab")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}-{digest[:16]}.jsonl"


def hunt(plan: Plan, *, map: Map | None = None, **sizes: Any) -> tuple[int, History | None]:
    """Run a plan's campaign until a promise is broken. Returns the trials used, and the shrunk failure."""
    schedules = plan.campaign(**sizes)
    with closing(run(plan.subject, schedules, options=plan.options, map=map)) as histories:
        for count, history in enumerate(histories, 1):
            if judge(history).breaks_promise:
                return count, shrink(history, plan.options)
    return len(schedules), None
