"""Many trials: in parallel, resumable, and with each failure shrunk to a schedule from which nothing can be dropped."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from lab.trials.faults import nursery, trial
from lab.trials.faults.checks import judge
from lab.trials.faults.history import History
from lab.trials.faults.plans import Plan
from lab.trials.faults.schedule import Schedule

Map = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
Options = Mapping[str, str] | None


def run(
    subject: str,
    schedules: Iterable[Schedule],
    *,
    options: Options = None,
    map: Map | None = None,
    journal: Path | None = None,
) -> Iterator[History]:
    """Yield a history for each schedule, in order.

    `map` is anything like the built-in one, such as an executor's; by default there is a thread for each core, as the
    work is done in child processes. Each history is appended to `journal`, and one found there is not run again.
    """
    schedules = list(schedules)
    done = _recover(journal, subject) if journal else {}
    known = [done[key].pop() if done.get(key := (str(s), s.seed, s.origin)) else None for s in schedules]
    with ExitStack() as stack:
        stack.callback(nursery.dismiss, subject)
        if map is None:
            pool = ThreadPoolExecutor(os.cpu_count())
            stack.callback(pool.shutdown, cancel_futures=True)
            map = pool.map
        log = stack.enter_context(journal.open("ab", buffering=0)) if journal else None
        missing = [schedule for schedule, history in zip(schedules, known, strict=True) if not history]
        fresh = iter(map(partial(trial.run, subject, options=options), missing))
        for history in known:
            if not history:
                history = next(fresh)
                if log:
                    log.write(b"\n" + msgspec.json.encode(history))
            yield history


def journal_for(name: str) -> Path:
    """Where a long run keeps its place. The path changes with the code, so no history outlives what it tested."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lab")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}-{digest[:16]}.jsonl"


def _recover(journal: Path, subject: str) -> dict[tuple[str, int, str], list[History]]:
    done: dict[tuple[str, int, str], list[History]] = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(msgspec.DecodeError):  # a line cut short by the interruption is run again
            history = msgspec.json.decode(line, type=History)
            if history.subject == subject:
                done.setdefault((history.schedule, history.seed, history.origin), []).append(history)
    return done


def shrink(history: History, options: Options = None) -> History:
    """Drop actions and faults one at a time, for as long as the same check still fails."""
    check = judge(history).problems[0].check
    while True:
        tried = (trial.run(history.subject, schedule, options) for schedule in _smaller(history.planned))
        smaller = next((h for h in tried if any(problem.check == check for problem in judge(h).problems[:1])), None)
        if not smaller:
            nursery.dismiss(history.subject)
            return history
        history = smaller


def _smaller(schedule: Schedule) -> Iterator[Schedule]:
    actions = schedule.actions
    for index, action in reversed(list(enumerate(actions))):
        plain = action.fault and action.operation != "damage"
        for replacement in [()] * (len(actions) > 1) + [(action.plain,)] * bool(plain):
            yield Schedule((*actions[:index], *replacement, *actions[index + 1 :]), schedule.seed, "shrunk")


def hunt(subject: str, *, drawn: int = 100, seed: int = 0) -> tuple[int, History | None]:
    """Search for a broken promise, knowing nothing of the subject. Returns the trials used, and the shrunk failure."""
    try:
        plan = Plan(subject)
        calm = [s for s in plan.written() if not any(action.fault for action in s.actions)]
        rough = [s for s in plan.written() if s not in calm]
        flips = plan.flips(40) if "flip" in plan.description.promises else ()
        schedules = chain(calm, plan.enumerated(), rough, flips, (plan.drawn(seed, n) for n in range(drawn)))
        count = 0
        for count, schedule in enumerate(schedules, 1):
            judgement = judge(history := trial.run(subject, schedule))
            if judgement.verdict == "fail" and judgement.promised:
                return count, shrink(history)
        return count, None
    finally:
        nursery.dismiss(subject)
