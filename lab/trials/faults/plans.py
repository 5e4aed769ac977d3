"""Where schedules come from: a few written out, an enumeration of every point, and draws from a seed."""

import errno
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, pairwise, starmap, zip_longest
from random import Random
from typing import NamedTuple

from lab.errors import LabError
from lab.trials.faults import adapter, runner, workload
from lab.trials.faults.checks import FILE_FAMILIES, IN_ORDER, planned_families
from lab.trials.faults.history import History
from lab.trials.faults.schedule import CORPUS, FAMILIES, FAULTS, OWN_PARTS, Action, Schedule, Supply, parse
from lab.trials.faults.supervisor import Point, safeguard
from lab.trials.faults.trial import ERRORS, Proceedings, requests_among

SEEDS = 4  # few, so that thousands of saved histories share their deliveries and outputs
MOST_POINTS = 100  # of an operation with more, only one in each run of like points is tried
LARGER = 10  # how many times as long the large deliveries are, up to MOST_RECORDS
MOST_RECORDS = 20_000
TURNING_POINTS = ("lock", "rename", "link", "create", "unlink")
UNPROMISED = 4  # schedules of each kind that a subject does not claim to withstand
NETWORK = [fault for fault, family in FAULTS.items() if family == "network"]
READ, WAKE, FLUSH = Action("read"), Action("wake"), Action("flush")
OUTAGE = Action("deliver", "a", "power", "0")  # the power fails before this delivery begins

# What sets the stage, the operation under test, and what follows the fault. The points within are never listed.
SCENES = {
    "first delivery": ("", "deliver a", "deliver a"),
    "delivery": ("deliver a", "deliver b", "deliver b"),
    "refusal": ("deliver a", "deliver conflict", "deliver conflict"),
    "release": ("deliver miscounted", "release miscounted", "release miscounted"),
    "discard": ("deliver miscounted", "discard miscounted", "discard miscounted; release miscounted"),
    "withdrawal": ("deliver a; deliver b", "withdraw a", "withdraw a"),
    "correction": ("deliver a; deliver copy; deliver b", "supersede a", "supersede a; deliver copy"),
    "mending": ("deliver invalid", "supersede invalid", "supersede invalid"),
    "publication": ("publish p", "publish q", "publish q"),
    "replay": ("deliver a; deliver b", "replay", "replay"),
    "export": ("deliver a", "export", "export"),
    "calculation": ("deliver a", "calculate", "calculate"),
    "analysis": ("deliver a", "analyse", "analyse; query"),
    "purge": ("deliver a; deliver c; export", "purge a", "purge a; deliver b"),
    "sweep": ("deliver a; deliver b kill@rename", "sweep", "deliver b; sweep"),
    "submission": ("deliver a", "submit b", "submit b; recover"),
    "dispatch": ("submit a", "dispatch", "recover"),
    "work": ("submit a; dispatch", "work", "recover"),
    "catching up": ("submit a", "recover", "recover"),
    "recovery": ("submit a; dispatch; work kill@work", "recover", "recover"),
}

WRITTEN = (
    "deliver a; deliver c",
    "deliver a; deliver a",
    "deliver a; deliver b",
    "deliver b; deliver a",
    "deliver c; deliver a",
    "deliver c; deliver late",
    "deliver a; deliver copy",
    "deliver twice",
    "deliver a; deliver twice",
    "deliver a; deliver c; deliver b",
    "deliver b; deliver a; deliver c; deliver twice; deliver b",
    "deliver a; deliver c; deliver copy",
    "deliver wide",
    "deliver wide; deliver wide",
    "deliver quoted",
    "deliver quoted; deliver quoted",
    "deliver a; deliver reused",
    "deliver a; deliver reused; deliver a; deliver reused",
    "deliver a; deliver others; deliver a",
    "deliver a; deliver invalid",
    "deliver invalid; deliver a",
    "deliver a; deliver conflict",
    "deliver a; deliver c; deliver conflict",
    "deliver a; deliver truncated",
    "deliver a; deliver b; deliver c; deliver late; read; withdraw b; query; purge c",
    "deliver a; deliver b; read; withdraw a; purge a",
    "deliver a; deliver b; read; replay",
    "deliver a; replay; deliver c",
    "publish q; publish p; publish q",
    "deliver a; deliver b; read; withdraw a; deliver a",
    "deliver a; replay; deliver conflict",
    "deliver a; deliver copy; read; withdraw a; deliver copy",
    "deliver a; deliver copy; withdraw copy",
    "deliver a; withdraw a; deliver copy",
    "deliver a; deliver copy; purge a",
    "deliver a; deliver c; calculate; purge a; export; calculate; analyse; query",
    "deliver a; deliver copy; read; supersede copy",
    "deliver a; deliver contested; read; supersede a",
    "deliver a; deliver contested; withdraw a",
    "deliver a; supersede a; deliver copy; query",
    "deliver a; calculate; analyse; supersede a; calculate; analyse",
    "deliver a kill@ack; read; deliver a",
    "deliver a; deliver b kill@ack; read; deliver b",
    "deliver a; deliver b power@ack; read; deliver b; deliver c power@0",
    "deliver a; deliver b; purge a; deliver a; deliver c power@0",
    "backup; flush; submit a; deliver a power@0; restore; recover",
    "deliver a; backup; flush; deliver b; deliver a power@0; restore",
    "deliver a; deliver c; backup; flush; purge a; deliver c power@0; restore",
    "deliver a; deliver reused kill@ack; deliver reused",
    "deliver a quota@64; read; deliver a",
    "deliver a quota@5000; read; deliver a",
    "deliver a; deliver b quota@64; read; deliver b",
    "deliver a; deliver b quota@1500; read; deliver b",
    "deliver a; deliver b pause@ack; deliver b; wake",
    "deliver a pause@work; supersede a; wake",
    "deliver a pause@0; deliver conflict pause@0; wake race@0",
    "submit a; dispatch; work pause@work; work; read; wake",
    "submit a; dispatch; work pause@work; recover; withdraw a; wake",
    "submit a; submit b; dispatch duplicate; work; recover",
    "submit a; submit b; dispatch reorder; work; recover",
    "submit a; submit b; dispatch drop; work; read; recover",
    "deliver c; submit a; damage a tamper; dispatch; work; read; recover",
    "deliver a; damage a tamper; audit; replay",
    "deliver a; damage a tamper; deliver a",
    "deliver a; deliver b kill@rename; deliver b pause@rename; sweep; wake",
    "deliver a; deliver b kill@rename; sweep pause@commit; deliver b; wake",
    "deliver a cut-telemetry; read; deliver a",
    "deliver a stall-telemetry; read; deliver a",
)
STOCK = "deliver a; deliver c; deliver invalid; replay; export; calculate; analyse"  # leaves every kind of stored file

# What drawn stories are made of. In one kind of story results are replayed and purged; in the other, corrected.
TURNS = (
    *["deliver {file}"] * 4,
    *("withdraw {first}", "export", "calculate", "analyse", "query", "sweep", "publish p; publish q"),
    *("submit {file}; dispatch; work", "submit {file}; recover"),
    *("deliver miscounted; release miscounted", "deliver miscounted; discard miscounted"),
)
KEEPING = ("replay", "purge {first}")
CORRECTING = ("deliver copy", "deliver contested", "supersede a", "supersede a", "deliver invalid; supersede invalid")


class Scene(NamedTuple):
    before: tuple[Action, ...]
    action: Action
    after: tuple[Action, ...]
    points: list[Point]
    seconds: float
    supply: Supply


def telling(points: Sequence[Point], most: int) -> list[int]:
    """The numbers of the points after the start. If they are too many: the first, middle and last of each kind.

    A server's own calls are always thinned, and counted apart: it takes long to start, and is not what is on trial.
    """
    kinds: defaultdict[tuple[Point, Point], list[int]] = defaultdict(list)
    for number, pair in enumerate(pairwise(points), 1):
        kinds[pair].append(number)
    own = [number for number, point in enumerate(points) if not point.is_servers_call]
    typical = {number for like in kinds.values() for number in (like[0], like[len(like) // 2], like[-1])}
    return sorted(typical.union(own[1:] if len(own) <= most else ()))


def named(points: Sequence[Point], at: int) -> str:
    """A point, as a schedule gives it. Requests are counted alone, since a server's calls vary from run to run."""
    if points[at].step == "request":
        return f"r{len(requests_among(list(points[: at + 1])))}"
    return "ack" if points[at].step == "acknowledgement" else str(at)


def in_turns(schedules: Iterable[Schedule], kind: Callable[[Schedule], Hashable]) -> list[Schedule]:
    """The first of each kind, then the second of each, and so on."""
    kinds: defaultdict[Hashable, list[Schedule]] = defaultdict(list)
    for schedule in schedules:
        kinds[kind(schedule)].append(schedule)
    return list(filter(None, chain(*zip_longest(*kinds.values()))))


def families_of(schedule: Schedule) -> frozenset[str]:
    """Those of its faults; or if it has none, of its files."""
    of_files = {FILE_FAMILIES[file] for file in schedule.files if file in FILE_FAMILIES}
    return frozenset(planned_families(schedule.actions) or of_files)


class Plan:
    """The schedules that one subject can run. Making a plan runs each scene once, unharmed, to find its points.

    `families` narrows it to those faults. By default it has all that the subject promises, and a few of the rest.
    """

    def __init__(
        self,
        subject: str,
        options: runner.Options = None,
        *,
        supply: Supply = CORPUS,
        families: Iterable[str] = (),
        scenes: Iterable[str] = SCENES,
    ) -> None:
        self.subject, self.options, self.supply, self.families = subject, options, supply, set(families)
        if unknown := sorted(self.families - FAMILIES.keys()):
            raise LabError(f"there is no family {unknown[0]!r}; there are {', '.join(FAMILIES)}")
        self.files = workload.deliveries(0, supply).workload.events.keys()
        self.description = runner.describe(subject)
        self.durable = [name for name, server in adapter.resolve(subject).servers.items() if not server.in_memory]
        self.promises = set(self.description.promises)
        self.lacking = OWN_PARTS - self.promises
        self.wanted = (self.families or self.promises) - self.lacking
        self.audit = (Action("audit"),) * ("audit" in self.description.operations)
        # A subject that promises nothing about order gets the file that follows `a`, and not one that overlaps it.
        self.second = "b" if "order" in self.promises or "c" not in self.files else "c"
        self.surveys: list[History] = []
        self.scenes = {name: scene for name in scenes if (scene := self._survey(*SCENES[name], supply))}
        self.large = supply._replace(size=max(supply.size, min(supply.size * LARGER, MOST_RECORDS)))
        self.stock = tuple(a for a in parse(STOCK).actions if self._suits([a]))
        self.kinds = self._unharmed(self.stock, supply).kinds

    def _unharmed(self, actions: tuple[Action, ...], supply: Supply) -> Proceedings:
        history, proceedings = runner.perform(self.subject, Schedule(actions, 0, "survey", supply), self.options)
        self.surveys.append(history)
        return proceedings

    def _actions(self, text: str) -> tuple[Action, ...]:
        actions = parse(text).actions if text else ()
        return tuple(action._replace(target=self.second) if action.target == "b" else action for action in actions)

    def _can_run(self, actions: Sequence[Action]) -> bool:
        schedule = Schedule(tuple(actions))
        return not self.description.lacks(schedule) and schedule.files <= self.files

    def _suits(self, actions: Sequence[Action]) -> bool:
        """Whether the subject can run these, and claims to deal with their files."""
        needs = {FILE_FAMILIES[action.file] for action in actions if action.file in FILE_FAMILIES}
        return self._can_run(actions) and needs <= self.promises

    def _survey(self, stage: str, tested: str, following: str, supply: Supply) -> Scene | None:
        before = tuple(a for a in self._actions(stage) if a.operation != "export" or self._can_run([a]))
        (action,), after = self._actions(tested), self._actions(following)
        if not self._suits([*before, action, *after]):
            return None
        course = self._unharmed((*before, action), supply).courses.get(len(before))
        return course and Scene(before, action, after, course.points, course.seconds, supply)

    def campaign(
        self,
        *,
        every: int = 1,
        drawn: int = 100,
        timed: int = 20,
        flips: int = 40,
        seed: int = 0,
        thorough: bool = False,
    ) -> list[Schedule]:
        """All that `lab campaign` runs, the most telling first. `every` thins what is enumerated, timed and flipped.

        If `thorough`, even an operation with very many points is tried at each of them.
        """
        rough = [*self.enumerated(thorough=thorough), *self.enlarged(), *self.timed(timed, seed), *self.flips(flips)]
        rough = self.chosen(rough, every)
        rough += [self.drawn(seed, number) for number in range(drawn if self._drawable() else 0)]
        # Families take turns, and within each so do the scenes. A mistake of any kind is then likely to show early.
        Random(seed).shuffle(rough)
        ordered = [*self.chosen(self.written()), *in_turns(rough, lambda schedule: schedule.origin)]
        ordered = in_turns(ordered, lambda schedule: schedule.origin == "drawn" or families_of(schedule))
        return sorted(ordered, key=lambda schedule: not families_of(schedule) <= self.wanted)

    def mutants(self) -> dict[str, list[Schedule]]:
        """For each sync and lock that the subject was seen to make: the schedules that could miss it."""
        scenes: defaultdict[str, set[str]] = defaultdict(set)
        for name, scene in self.scenes.items():
            for guard in filter(None, starmap(safeguard, pairwise(scene.points))):
                scenes[guard].add(f"enumerated: {name}")
        schedules, found = self.campaign(drawn=0, timed=0, flips=0), {}
        schedules = in_turns(
            schedules, lambda schedule: tuple(action.fault for action in schedule.actions if action.fault)
        )
        for guard, origins in scenes.items():
            origins.add("written")
            needed = self.wanted & ({"pause", "race", "reader"} if guard.startswith("lock") else {"power"})
            found[guard] = [s for s in schedules if s.origin in origins and families_of(s) & needed]
        return found

    def chosen(self, schedules: Iterable[Schedule], every: int = 1) -> list[Schedule]:
        """Those whose faults are wanted; and unless families were chosen, a few of each other kind."""
        kinds: defaultdict[tuple[bool, frozenset[str]], list[Schedule]] = defaultdict(list)
        for schedule in schedules:
            kinds[schedule.origin == "written", frozenset(planned_families(schedule.actions))].append(schedule)
        kept: list[Schedule] = []
        for (is_written, families), like in kinds.items():
            if families <= self.wanted and (families or not self.families or self.families - {*FAULTS.values()}):
                kept += like[:: 1 if is_written else every]
            elif not self.families and not families & self.lacking:
                kept += like[len(like) // (2 * UNPROMISED) :: max(every, len(like) // UNPROMISED)][:UNPROMISED]
        return kept

    def written(self) -> list[Schedule]:
        schedules = []
        for text in WRITTEN:
            plain = parse(text).actions
            actions = self._actions(text) if any(action.fault for action in plain) else plain
            if self._can_run(actions):
                schedules.append(Schedule((*actions, *self.audit), supply=self.supply))
        return schedules

    def enumerated(self, *, thorough: bool = False) -> Iterator[Schedule]:
        """At each point of each scene: every fault that could make a difference there."""
        for name, scene in self.scenes.items():
            origin = f"enumerated: {name}"
            numbers = list(range(1, len(scene.points))) if thorough else telling(scene.points, MOST_POINTS)
            yield self.harmed(scene, "watch", "all", origin)
            for at in numbers:
                yield from self._at_point(scene, at, origin)
            for seed in range(SEEDS):  # what was acknowledged must outlast an outage
                outage = OUTAGE._replace(fault="tear" if seed > 1 else "power")
                yield Schedule(
                    (*self._settled(scene, seed).before, scene.action, outage, *self.audit), seed, origin, self.supply
                )
            yield from self._races(scene, numbers, origin)

    def _at_point(self, scene: Scene, at: int, origin: str) -> Iterator[Schedule]:
        earlier, point = scene.points[at - 1 : at + 1]
        where = named(scene.points, at)
        just_synced, about_to_sync = earlier.step in ("fsync", "sync"), point.step in ("fsync", "sync")
        if about_to_sync or not point.is_servers_call:
            yield self.harmed(scene, "kill", where, origin)
        for fault in NETWORK if point.step == "request" else ():
            yield self.harmed(scene, fault, where, origin)
        if point.server in self.durable or (self.durable and where == "ack"):
            yield self.harmed(scene, "crash", where, origin)
        if point.step == "lock":
            yield self.harmed(scene, "watch", where, origin)
        if just_synced or where == "ack":
            yield self.harmed(scene, "power", where, origin)
        if about_to_sync or where == "ack":  # the most is at stake here. A short operation has time for more draws.
            for seed in range(SEEDS if len(scene.points) <= MOST_POINTS // 2 else 1):
                yield self.harmed(self._settled(scene, seed), "tear", where, origin)._replace(seed=seed)
        for fault in (("eio", "stays-full"), ("full", "stays-eio"))[at % 2]:
            fault = fault if point.can_fail(ERRORS[fault]) else fault.replace("full", "eio")
            if point.can_fail(ERRORS[fault]):
                yield self.harmed(scene, fault, where, origin)
        if about_to_sync and point.can_fail(errno.EIO):  # only an outage shows whether a failed sync was heeded
            failed = scene.action._replace(fault="eio", at=where)
            yield Schedule((*scene.before, failed, OUTAGE, *self.audit), 0, origin, self.supply)
            if "aftermath" in self.wanted:  # nor may a retry trust what that sync covered
                yield Schedule((*scene.before, failed, scene.action, OUTAGE, *self.audit), 0, origin, self.supply)
        if about_to_sync:  # a retry must not trust what the killed attempt left unsynced
            killed = scene.action._replace(fault="kill", at=where)
            yield Schedule((*scene.before, killed, scene.action, OUTAGE, *self.audit), 0, origin, self.supply)

    def _settled(self, scene: Scene, seed: int) -> Scene:
        """For every second seed the stage is made durable, so that one missing sync there does not hide the rest."""
        return scene._replace(before=(*scene.before, FLUSH)) if scene.before and seed % 2 == 0 else scene

    def _races(self, scene: Scene, numbers: list[int], origin: str) -> Iterator[Schedule]:
        """A writer is paused and passed by a rival. Two that deliver also take turns from the same point, or rush."""
        delivers = scene.action.operation == "deliver"
        rivals = [scene.action] * ("repeat" in self.promises or not delivers)
        rivals += [Action("deliver", "c" if scene.action.target != "c" else "late")] * delivers
        rivals = [rival for rival in (*rivals, Action("sweep")) if self._can_run([rival])] or [scene.action]

        def staged(at: int, *others: Action, seed: int = 0) -> Schedule:
            paused = scene.action._replace(fault="pause", at=named(scene.points, at))
            return Schedule((*scene.before, paused, *others, READ, *self.audit, *again), seed, origin, self.supply)

        again = scene.after if "repeat" in self.promises or not delivers else ()
        # Between one write and the next, a writer is most likely inside the same transaction.
        stops = [at for at in numbers if not scene.points[at - 1].step == scene.points[at].step == "write"]
        stops = [at for at in stops if not scene.points[at].is_servers_call]
        if len(scene.points) > MOST_POINTS // 2:
            stops = [at for at in stops if scene.points[at].step in ("request", *TURNING_POINTS)]
        for turn, at in enumerate(stops):
            for rival in dict.fromkeys(rivals):
                yield staged(at, rival, WAKE)
                if "pause" not in self.promises:  # the same order of events, under the promise of `race`
                    yield staged(at, rival._replace(fault="pause", at="ack"), Action("wake", "", "race", "0"))
            if delivers:
                rival = rivals[turn % min(2, len(rivals))]._replace(fault="pause", at=named(scene.points, at))
                yield staged(at, rival, Action("wake", "", "race", str(turn)))
        for seed, rival in enumerate(rivals[:2] * SEEDS if delivers else ()):
            wake = Action("wake", "", "race", str(seed)) if seed // 2 % 2 else Action("wake", "", "rush")
            yield staged(0, rival._replace(fault="pause", at="0"), wake, seed=seed % SEEDS)

    def enlarged(self) -> Iterator[Schedule]:
        """Longer deliveries, for what is done in chunks or remembered only for a while."""
        usual = self.scenes.get("delivery")
        works_by_the_record = usual and len(usual.points) > max(self.supply.size, MOST_POINTS)  # so has no more to show
        if self.supply.contract or self.large == self.supply or not usual or works_by_the_record:
            return
        for schedule in self.written():
            is_plain = all(not action.fault and action.operation in ("deliver", "audit") for action in schedule.actions)
            if is_plain and schedule.files.isdisjoint(IN_ORDER[2:]):
                yield schedule._replace(origin="enlarged", supply=self.large)
        if scene := self._survey(*SCENES["delivery"], self.large):
            yield self.harmed(scene, "watch", "all", "enlarged")
            numbers = telling(scene.points[:-1], 0)
            for at in numbers[:: 1 + len(numbers) // 20]:
                yield self.harmed(scene, "kill", str(at), "enlarged")

    def timed(self, count: int, seed: int = 0) -> Iterator[Schedule]:
        """Kills at random times within a delivery, which also land between writes to a mapped file."""
        chance, scenes = Random(seed), [scene for name, scene in self.scenes.items() if name.endswith("delivery")]
        for number in range(count if scenes else 0):
            scene = scenes[number % len(scenes)]
            yield self.harmed(scene, "kill", f"{int(chance.random() * scene.seconds * 1000)}ms", "timed")

    def flips(self, each: int) -> Iterator[Schedule]:
        last = [
            action for action in [Action("deliver", "twice")] if "repeat" in self.promises and self._suits([action])
        ]
        for kind in self.kinds:
            for number in range(each):
                harm = Action("damage", kind, "flip", str(number))
                yield Schedule((*self.stock, harm, *self.audit, READ, *last), 0, "flipped", self.supply)

    def harmed(self, scene: Scene, fault: str, at: str, origin: str) -> Schedule:
        # The audit comes before the retry, which might otherwise repair what the fault had broken.
        harmed, retry = scene.action._replace(fault=fault, at=at), scene.after * (fault != "watch")
        return Schedule((*scene.before, harmed, READ, *self.audit, *retry), 0, origin, scene.supply)

    def _drawable(self) -> list[str]:
        faults = ["kill", "kill", "timed", "watch", "race", "race", "pause", "power", "tear", "tear", *ERRORS]
        faults += NETWORK * self.description.has_servers + ["crash"] * bool(self.durable)
        return [fault for fault in faults if FAULTS.get(fault, "kill") in self.wanted and self.scenes]

    def drawn(self, seed: int, number: int) -> Schedule:
        """A short story with one or two faults, all of kinds that the subject promises to withstand."""
        chance = Random(f"{seed} {number}")
        story = self._story(chance)
        parts = [[action] for action in story]
        harmable = [index for index, action in enumerate(story) if self._like(action) and self._drawable()]
        for index in chance.sample(harmable, min(len(harmable), 1 if chance.random() < 0.7 else 2)):
            parts[index] = self._harm(chance, story[index], story[index + 1 :] or story)
        actions: list[Action] = []
        for action in chain(*parts):
            if FAULTS.get(action.fault) == "power" and "aftermath" not in self.wanted:
                actions.append(FLUSH)  # of what an earlier crash left unsynced
            actions.append(action)
        actions += [Action("recover")] * any(action.operation == "submit" for action in actions)
        return Schedule((*actions, *self.audit), chance.randrange(SEEDS), "drawn", self.supply)

    def _like(self, action: Action) -> list[Scene]:
        return [scene for scene in self.scenes.values() if scene.action.operation == action.operation]

    def _story(self, chance: Random) -> list[Action]:
        if not {"repeat", "order"} <= self.promises:
            return [action for action in parse("deliver a; deliver c").actions if self._suits([action])]
        files = ["a", "a", "b", "b", "c", "late", "conflict", "invalid"]
        corrects = chance.random() < 0.4
        story = [Action("deliver", "a" if corrects else chance.choice("ab"))]
        length = chance.randint(2, 4)
        while len(story) < length:
            turn = chance.choice([*TURNS, *(CORRECTING if corrects else KEEPING)])
            actions = parse(turn.format(file=chance.choice(files), first=story[0].target)).actions
            story += actions * self._suits(actions)
        return story

    def _harm(self, chance: Random, action: Action, rivals: list[Action]) -> list[Action]:
        """One action with a fault, and whatever must happen around it."""
        scene = chance.choice(self._like(action))
        notifying = action.operation == "dispatch" and "notification" in self.wanted
        fault = chance.choice(self._drawable() + ["duplicate", "drop"] * 4 * notifying)
        rival = chance.choice([action, *rivals])
        harmed = action._replace(fault=fault, at=str(chance.randrange(1, len(scene.points))))
        match FAULTS.get(fault):
            case "notification":
                return [action._replace(fault=fault)]
            case "network":
                harmed = harmed._replace(at=f"r{chance.randint(1, len(requests_among(scene.points)) or 1)}")
            case "reader":
                return [harmed]
            case "pause":
                return [harmed, rival, WAKE]
            case "race":
                wake = Action("wake", "", "race", str(chance.randrange(100)))
                return [*(writer._replace(fault="pause", at="0") for writer in (action, rival)), wake]
            case None:
                harmed = action._replace(fault="kill", at=f"{chance.randrange(40)}ms")
        return [harmed, *[READ] * (chance.random() < 0.3), *[action] * (chance.random() < 0.6)]
