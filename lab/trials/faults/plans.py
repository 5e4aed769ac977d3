"""Where schedules come from: a few written by hand, an enumeration of every durable step, and draws from a seed."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from lab.trials.faults import trial
from lab.trials.faults.history import History
from lab.trials.faults.schedule import FAULTS, Action, Schedule, parse
from lab.trials.faults.steps import Point
from lab.trials.subjects.protocol import Description

WORKLOADS = 16  # few, so that the deliveries in thousands of saved histories compress to almost nothing

# What sets the stage, the operation under test, and what follows the fault. The steps within are never listed.
SCENES = {
    "first delivery": ("", "deliver a", "deliver a"),
    "delivery": ("deliver a", "deliver b", "deliver b"),
    "refusal": ("deliver a", "deliver conflict", "deliver conflict"),
    "release": ("deliver miscounted", "release miscounted", "release miscounted"),
    "withdrawal": ("deliver a; deliver b", "withdraw a", "withdraw a"),
    "publication": ("publish p", "publish q", "publish q"),
    "replay": ("deliver a; deliver b", "replay", "replay"),
    "export": ("deliver a", "export", "export"),
    "purge": ("deliver a; export", "purge a", "purge a; deliver b"),
    "sweep": ("deliver a; deliver b kill@rename", "sweep", "deliver b; sweep"),
    "submission": ("deliver a", "submit b", "submit b; recover"),
    "dispatch": ("submit a", "dispatch", "recover"),
    "work": ("submit a; dispatch", "work", "recover"),
    "catching up": ("submit a", "recover", "recover"),
    "recovery": ("submit a; dispatch; work kill@work", "recover", "recover"),
}

WRITTEN = (
    "deliver a; deliver a",
    "deliver a; deliver b",
    "deliver b; deliver a",
    "deliver a; deliver invalid",
    "deliver a; deliver conflict",
    "deliver a; deliver truncated",
    "deliver a; deliver b; read; replay",
    "deliver a; deliver b; read; withdraw a; deliver a",
    "deliver a; replay; deliver conflict",
    "deliver a; deliver b kill@ack; read; deliver b",
    "deliver a; deliver b power@ack; read; deliver b; deliver c power@0",
    "deliver a; deliver b; purge a; deliver a; deliver c power@0",
    "deliver a; deliver b watch@all",
    "deliver a; deliver b quota@64; read; deliver b",
    "deliver a; deliver b quota@1500; read; deliver b",
    *(f"deliver c; deliver a pause@0; deliver b pause@0; wake race@{turns}; read; deliver b" for turns in range(2)),
    "deliver c; deliver a pause@0; deliver b pause@0; wake rush; read; deliver a; deliver b",
    "deliver c; deliver a pause@0; deliver a pause@0; wake rush; read; deliver a",
    "deliver a pause@0; deliver conflict pause@0; wake race@0",
    "deliver a; deliver b pause@ack; deliver b; wake",
    "submit a; dispatch; work pause@work; work; read; wake",
    "submit a; dispatch; work pause@work; recover; withdraw a; wake",
    "submit a; submit b; dispatch duplicate; work; recover",
    "submit a; submit b; dispatch reorder; work; recover",
    "submit a; submit b; dispatch drop; work; read; recover",
    "deliver c; submit a; damage a tamper; dispatch; work; read; recover",
    "deliver a; damage a tamper; audit; replay",
    "deliver a; deliver b kill@rename; deliver b pause@rename; sweep; wake",
    "deliver a; deliver b kill@rename; sweep pause@commit; deliver b; wake",
    "deliver a cut-telemetry; read; deliver a",
    "deliver a stall-telemetry; read; deliver a",
)
STOCK = "deliver a; deliver b; deliver invalid; replay; export"  # leaves every kind of stored file

# What a drawn story is made of.
TURNS = (
    *["deliver {file}"] * 4,
    *("withdraw {first}", "replay", "export", "purge {first}", "sweep", "publish p; publish q"),
    *("submit {file}; dispatch; work", "submit {file}; recover", "deliver miscounted; release miscounted"),
)


def written(description: Description) -> list[Schedule]:
    audit = "; audit" * ("audit" in description.operations)
    return [schedule for text in WRITTEN if not description.lacks(schedule := parse(text + audit))]


class Scene(NamedTuple):
    before: tuple[Action, ...]
    action: Action
    after: tuple[Action, ...]
    points: list[Point]
    seconds: float


class Plan:
    """The schedules that one subject can run. Making a plan runs each scene once, unharmed, to find its points."""

    def __init__(self, subject: str, options: Mapping[str, str] | None = None) -> None:
        self.description = description = trial.describe(subject)
        self.audit = (Action("audit"),) * ("audit" in description.operations)
        self.scenes: dict[str, Scene] = {}
        self.surveys: list[History] = []
        for name, (before, action, after) in SCENES.items():
            stage = [a for a in before.split("; ") if a != "export" or "export" in description.operations]
            schedule = parse("; ".join([*stage, action, after]), origin="survey")
            if not description.lacks(schedule):
                clean = trial.perform(subject, schedule, options)
                self.surveys.append(clean.history)
                n = len(schedule.actions) - len(parse(after).actions) - 1
                actions, ran = schedule.actions, clean.operations[n]
                self.scenes[name] = Scene(actions[:n], actions[n], actions[n + 1 :], ran.points, ran.seconds)
        self.stock = tuple(action for action in parse(STOCK).actions if action.operation in description.operations)
        self.kinds = trial.perform(subject, Schedule(self.stock, origin="survey"), options).kinds

    def written(self) -> list[Schedule]:
        return written(self.description)

    def enumerated(self) -> Iterator[Schedule]:
        """A kill at every point, a power cut wherever a sync has changed or could, and an error wherever one can be.

        The two kinds of outage and the four kinds of error take turns. Drawn schedules mix them freely.
        """
        for name, scene in self.scenes.items():
            for at, point in enumerate(scene.points):
                faults = ["kill"]
                if self.description.stepped and (point.when == "after" or point.step == "acknowledgement"):
                    faults.append("tear" if at % 4 > 1 else "power")
                if trial.can_fail(point):
                    faults.append(list(trial.ERRORS)[at // 2 % 4])
                yield from (self._staged(scene, fault, str(at), f"enumerated: {name}") for fault in faults)
        yield from self.overtaken()

    def overtaken(self, rivals: Sequence[Action] = ()) -> Iterator[Schedule]:
        """A writer is paused before each of its transactions, and passed by a twin, a sweep, or each of `rivals`."""
        sweep = [Action("sweep")] * ("sweep" in self.description.operations)
        for name, scene in self.scenes.items():
            for at in (at for at, point in enumerate(scene.points) if point.step == "begin"):
                paused = scene.action._replace(fault="pause", at=str(at))
                for rival in rivals or dict.fromkeys([scene.action, *sweep]):
                    actions = (*scene.before, paused, rival, Action("wake"), *self.audit, *scene.after)
                    yield Schedule(actions, origin=f"enumerated: {name}")

    def timed(self, count: int, seed: int = 0) -> Iterator[Schedule]:
        """Kills at random times within a delivery, which also land inside native code and inside commits."""
        chance = Random(seed)
        for number in range(count):
            scene = self.scenes["delivery" if number % 2 else "first delivery"]
            yield self._staged(scene, "kill", f"{int(chance.random() * scene.seconds * 1000)}ms", "timed")

    def flips(self, each: int) -> Iterator[Schedule]:
        for kind in self.kinds:
            for number in range(each):
                harm = Action("damage", kind, "flip", str(number))
                yield Schedule(
                    (*self.stock, harm, *self.audit, Action("read"), Action("deliver", "c")), origin="flipped"
                )

    def _staged(self, scene: Scene, fault: str, at: str, origin: str) -> Schedule:
        harmed = scene.action._replace(fault=fault, at=at)
        # The audit comes before the retry, which might otherwise repair what the fault had broken.
        return Schedule((*scene.before, harmed, Action("read"), *self.audit, *scene.after), origin=origin)

    def drawn(self, seed: int, number: int) -> Schedule:
        """A short story with one or two faults, all of kinds that the subject promises to withstand."""
        chance = Random(f"{seed} {number}")
        story = self._story(chance)
        parts = [[action] for action in story]
        for index in chance.sample(range(len(story)), 1 if chance.random() < 0.7 else 2):
            repeat = story[index] in story[:index]
            parts[index] = self._harm(chance, story[index], story[index + 1 :] or story, repeat=repeat)
        actions = [action for part in parts for action in part]
        actions += [Action("recover")] * any(action.operation == "submit" for action in actions)
        actions += self.audit * any(
            FAULTS.get(a.fault) == "power" or a.operation in ("sweep", "purge") for a in actions
        )
        return Schedule(tuple(actions), chance.randrange(WORKLOADS), "drawn")

    def _story(self, chance: Random) -> list[Action]:
        promises, operations = self.description.promises, self.description.operations
        files = ["a", "a", "b", "b", "c", *(file for file in ("conflict", "invalid") if file in promises)]
        story = [Action("deliver", chance.choice("ab"))]
        length = chance.randint(2, 4)
        while len(story) < length:
            file = chance.choice(files)
            turn = chance.choice(TURNS).format(file=file, first=story[0].target)
            if all(action.operation in operations for action in parse(turn).actions):
                story += parse(turn).actions
        return story

    def _harm(self, chance: Random, action: Action, rivals: list[Action], *, repeat: bool) -> list[Action]:
        """One action with a fault, and whatever must happen around it."""
        stepped, promises = self.description.stepped, self.description.promises

        def somewhere(action: Action, fault: str) -> Action:
            same = [scene for scene in self.scenes.values() if scene.action.operation == action.operation]
            points = len(chance.choice(same).points)
            if fault in trial.ERRORS:  # these do not fire beyond the last step, and a repeat has few
                points = min(*(len(scene.points) - 2 for scene in same), 8 if repeat else points)
            return action._replace(fault=fault, at=str(chance.randrange(max(1, points))))

        faults = ["kill", "kill", "timed", "watch", "race", "race"]
        faults += ["pause", "power", "tear", *trial.ERRORS] * stepped + ["duplicate", "drop"] * 4 * (
            action == Action("dispatch")
        )
        fault = chance.choice([f for f in faults if FAULTS.get(f, "kill") in promises] or ["kill"])
        rival = chance.choice([action, *rivals])
        match FAULTS.get(fault):
            case "notification":
                return [action._replace(fault=fault)]
            case "reader":
                return [somewhere(action, fault) if stepped else action._replace(fault=fault, at="all")]
            case "pause":
                return [somewhere(action, fault), rival, Action("wake")]
            case "race":
                wake = Action("wake", "", "race", str(chance.randrange(100))) if stepped else Action("wake", "", "rush")
                return [*(writer._replace(fault="pause", at="0") for writer in (action, rival)), wake]
            case None:
                limit_ms = 20 if stepped else 1 + int(self.scenes["delivery"].seconds * 1000)
                harmed = action._replace(fault="kill", at=f"{int(chance.random() * limit_ms)}ms")
            case _:
                harmed = somewhere(action, fault)
        return [harmed, *[Action("read")] * (chance.random() < 0.3), *[action] * (chance.random() < 0.6)]
