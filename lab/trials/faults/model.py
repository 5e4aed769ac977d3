"""What a correct pipeline could hold after a history. It uses no code of any subject.

An operation takes effect at one instant between its start and its end, as in a linearizability check. One that died or
failed may or may not have done so, and a delivery left like that may be finished at any later time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from lab.trials.faults.history import Amount, Event, Id, Workload
from lab.trials.faults.schedule import PUBLICATIONS, Action

Files = frozenset[str]
Aside = frozenset[tuple[str, Id]]  # records that were set aside as conflicts, by file and id. They never count.


@dataclass(frozen=True, eq=False)
class Expected:
    """One output. Purged events are `counted` in its totals, and can no longer be `shown`."""

    counted: dict[Id, Event]
    shown: dict[Event, tuple[str, int]]  # each with the file and record that first delivered it
    totals: dict[str, Amount]


class World(NamedTuple):
    """One state that a correct pipeline could be in. Deliveries go by their names in a schedule."""

    admitted: tuple[str, ...] = ()
    copies: frozenset[tuple[str, str]] = frozenset()  # each with its original, whose fate it shares
    aside: Aside = frozenset()
    before_replay: tuple[str, ...] | None = None  # what v1 holds, once v2 has taken over
    published: tuple[str, ...] = ()
    captured: frozenset[tuple[str, Expected]] = frozenset()  # by an export or a calculation, and so free to appear
    held: Files = frozenset()
    rejected: Files = frozenset()
    withdrawn: Files = frozenset()  # or superseded
    closed: Files = frozenset()  # never applied: discarded, or superseded
    purged: Files = frozenset()
    floating: frozenset[Action] = frozenset()  # deliveries that may yet be finished
    owed: Files = frozenset()  # acknowledged by `submit`, so must be

    def with_copies(self, file: str) -> Files:
        return frozenset({file, *(copy for copy, original in self.copies if original == file)})

    def is_applied(self, file: str) -> bool:
        return file in self.admitted or file in dict(self.copies)


class Possibility(NamedTuple):
    world: World = World()
    answered: frozenset[tuple[int, str]] = frozenset()  # open operations that have taken effect, and their replies


Outcomes = Iterator[tuple[World, str]]
"""The worlds that an operation may lead to, each with its reply; an empty reply stands for any."""


@lru_cache(4096)
def expected(workload: Workload, batches: tuple[str, ...], factor: int, aside: Aside, purged: Files) -> Expected:
    counted: dict[Id, Event] = {}
    shown = {}
    totals: dict[str, Amount] = {}
    for batch in batches:
        for record, (id, account, amount) in enumerate(workload.events[batch] or (), 1):
            if id not in counted and (batch, id) not in aside:
                counted[id] = id, account, amount * factor
                totals[account] = totals.get(account, 0) + amount * factor
                if batch not in purged:
                    shown[counted[id]] = workload.name(batch), record
    return Expected(counted, shown, totals)


@lru_cache(4096)
def _conflicts(workload: Workload, file: str, known: Expected) -> frozenset[Id]:
    return frozenset(event[0] for event in workload.events[file] or () if known.counted.get(event[0], event) != event)


@lru_cache(256)
def _twins(workload: Workload, file: str) -> Files:
    """The other deliveries that hold the same records, in whatever order."""
    records = Counter(workload.events[file] or ())
    return frozenset(name for name, events in workload.events.items() if Counter(events or ()) == records) - {file}


def answer_to_query(amounts: list[Amount]) -> str:
    return f"{len(amounts)} events that sum to {Decimal(sum(amounts)):.2f}"


class Model:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.open: dict[int, Action] = {}
        self.possible = {Possibility()}
        self.acknowledged: Counter[str] = Counter()  # operations that were answered "done"
        self.abandoned = False

    def output(self, world: World, batches: tuple[str, ...], factor: int = 1) -> Expected:
        return expected(self.workload, batches, factor, world.aside, world.purged)

    def versions(self, world: World) -> dict[str, Expected]:
        if world.before_replay is None:
            return {"v1": self.output(world, world.admitted)}
        return {"v1": self.output(world, world.before_replay), "v2": self.output(world, world.admitted, 2)}

    def start(self, number: int, action: Action) -> None:
        self.open[number] = action.plain
        self._spread()

    def reply(self, number: int, reply: str) -> bool:
        """Whether a correct pipeline could have said this. If not, the model is left as it was."""
        fitting = {
            Possibility(world, answered - {answer})
            for world, answered in self.possible
            for answer in answered & {(number, reply), (number, "")}
        }
        if fitting:
            self.acknowledged[self.open.pop(number).operation] += reply == "done"
            self.possible = fitting
            self._spread()
        return bool(fitting)

    def abandon(self, number: int, *, delayed: bool = False) -> None:
        """If one of its requests was `delayed`, any operation may yet take effect."""
        action, self.abandoned = self.open.pop(number), True
        left = {action if action.operation == "supersede" else Action("deliver", action.file)} if action.file else set()
        left |= {action} if delayed else set()
        self.possible = {
            Possibility(
                world._replace(floating=world.floating | left), frozenset(a for a in answered if a[0] != number)
            )
            for world, answered in self.possible
        }
        self._spread()

    def narrow(self, worlds: set[World]) -> None:
        """What a reader has seen cannot be taken back."""
        self.possible = {possibility for possibility in self.possible if possibility.world in worlds}
        self._spread()

    def excuse(self) -> None:
        """Damage may make submitted work impossible."""
        self.possible = {p._replace(world=p.world._replace(owed=frozenset())) for p in self.possible}

    def _spread(self) -> None:
        pending = list(self.possible)
        while pending:
            fresh = set(self._successors(pending.pop())) - self.possible
            self.possible |= fresh
            pending += fresh

    def _successors(self, possibility: Possibility) -> Iterator[Possibility]:
        world, answered = possibility
        for action in world.floating:
            for after, reply in self._step(world, action):
                floating = world.floating - {action} if reply == "applied" else world.floating  # else judged afresh
                yield Possibility(after._replace(floating=floating, owed=world.owed - {action.file}), answered)
        for number in self.open.keys() - dict(answered).keys():
            for after, reply in self._step(world, self.open[number]):
                yield Possibility(after, answered | {(number, reply)})

    def _step(self, world: World, action: Action) -> Outcomes:
        file = action.target
        *_, current = self.versions(world).values()
        match action.operation:
            case "deliver" | "publish":
                yield from self._publish(world, file) if file in PUBLICATIONS else self._deliver(world, file)
            case "supersede":
                yield from self._supersede(world, dict(world.copies).get(file, file), action.file)
            case "submit":
                yield world._replace(floating=world.floating | {Action("deliver", file)}, owed=world.owed | {file}), ""
            case "recover":
                if not world.owed:
                    yield world, ""
            case "release" if file in world.held:
                yield from self._admit(world._replace(held=world.held - {file}), file)
            case "release":
                yield world, "applied" if world.is_applied(file) else "refused"
            case "discard":
                yield from self._discard(world, file)
            case "withdraw" if world.is_applied(file):
                yield self._withdraw(world, file), "done"
                if world.purged:  # the other batches may need records that are gone
                    yield world, "refused"
            case "withdraw":
                yield world, "done" if file in world.withdrawn else "refused"
            case "purge":
                yield world._replace(purged=world.purged | world.with_copies(file), held=world.held - {file}), "done"
                if not world.is_applied(file):  # it may never have been received
                    yield world, "refused"
            case "replay" if world.before_replay is None:
                yield world._replace(before_replay=world.admitted), "done"
                if world.purged or not world.admitted:
                    yield world, "refused"
            case "export" | "calculate" | "analyse":
                made = "export" if action.operation == "export" else "calculation"
                yield world._replace(captured=world.captured | {(made, current)}), "done"
                if world.purged or not current.counted:
                    yield world, "refused"
            case "query":
                yield world, answer_to_query([amount for *_, amount in current.shown])
            case _:
                yield world, ""

    def _deliver(self, world: World, file: str) -> Outcomes:
        twins = _twins(self.workload, file)
        was_taken_back = file in world.withdrawn | world.closed or (
            twins & world.withdrawn and not twins & {*world.admitted}
        )
        if world.is_applied(file):
            yield world, "applied"
        elif file in world.purged:
            yield world, "refused"
        elif file in self.workload.doubted or was_taken_back:
            yield from self._admit(world, file, hold=True)
        else:
            yield from self._admit(world, file)

    def _admit(self, world: World, file: str, *, hold: bool = False) -> Outcomes:
        """Judge a file's records. Only `contested` may be applied in part, without its conflict."""
        conflicts = _conflicts(self.workload, file, self.output(world, world.admitted))
        if conflicts or self.workload.events[file] is None:
            yield world._replace(rejected=world.rejected | {file}), "refused"
            if file != "contested":
                return
        if hold:
            yield world._replace(held=world.held | {file}), "refused"
        elif originals := _twins(self.workload, file).intersection(world.admitted):
            yield world._replace(copies=world.copies | {(file, min(originals))}), "applied"
        else:
            aside = frozenset(pair for pair in world.aside if pair[0] != file) | {(file, id) for id in conflicts}
            yield world._replace(admitted=(*world.admitted, file), aside=aside), "applied"

    def _supersede(self, world: World, old: str, file: str) -> Outcomes:
        """The correction's record stands where a later batch repeated the one that it corrects.

        A record that an earlier batch delivered is not its to change. It is then refused, and withdraws nothing.
        """
        if world.is_applied(file):
            yield world, "applied"
        elif old in world.admitted:
            earlier = self.output(world, world.admitted[: world.admitted.index(old)])
            if _conflicts(self.workload, file, earlier):
                yield world._replace(rejected=world.rejected | {file}), "refused"
                return
            after, correction = self._withdraw(world, old), self.output(world, (file,))
            overruled = {(batch, id) for batch in after.admitted for id in _conflicts(self.workload, batch, correction)}
            yield from self._admit(after._replace(aside=after.aside | overruled), file)
        else:
            was_refused, is_arriving = old in world.held | world.rejected, Action("deliver", old) in self.open.values()
            if was_refused or is_arriving:
                yield from self._admit(world._replace(closed=world.closed | {old}, held=world.held - {old}), file)
            if not was_refused:
                yield world, "refused"

    def _discard(self, world: World, file: str) -> Outcomes:
        """A delivery that was cut off may have been received, or not."""
        pending = Action("deliver", file)
        if not world.is_applied(file) and (
            file in world.held | world.rejected | world.closed or pending in world.floating
        ):
            less = {"held": world.held - {file}, "floating": world.floating - {pending}, "owed": world.owed - {file}}
            yield world._replace(closed=world.closed | {file}, **less), "done"  # type: ignore[arg-type]
        if world.is_applied(file) or file not in world.held | world.rejected:
            yield world, "refused"

    def _publish(self, world: World, file: str) -> Outcomes:
        """A snapshot is refused if it was published before the latest, or drops over a tenth of the latest's keys."""
        latest = self.output(world, world.published[-1:]).counted.keys()
        if file in world.published:
            yield world, "applied" if file == world.published[-1] else "refused"
        elif len(latest - self.output(world, (file,)).counted.keys()) * 10 > len(latest):
            yield world, "refused"
        else:
            yield world._replace(published=(*world.published, file)), "applied"

    def _withdraw(self, world: World, file: str) -> World:
        """A later batch that repeated some of its records takes them over."""
        gone = world.with_copies(file)

        def without(batches: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(batch for batch in batches if batch not in gone)

        return world._replace(
            admitted=without(world.admitted),
            copies=frozenset(pair for pair in world.copies if pair[0] not in gone),
            before_replay=world.before_replay and without(world.before_replay),
            withdrawn=world.withdrawn | gone,
        )
