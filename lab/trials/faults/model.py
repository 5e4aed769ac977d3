"""What a correct pipeline could hold after a history. It uses no code of any subject.

An operation takes effect at one instant between its start and its end, as in a linearizability check. One that died or
failed may or may not have done so, and a delivery left like that may be finished at any later time.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lab.trials.faults.schedule import PUBLICATIONS, Action
from lab.trials.faults.workload import Row, rows

FACTORS = {"v1": 1, "v2": 2}
Events = dict[Row, tuple[str, int]]
"""Each event, with the file and record that first delivered it."""


class State(NamedTuple):
    admitted: tuple[str, ...] = ()
    before_replay: tuple[str, ...] | None = None  # what v1 holds, once v2 has taken over
    published: tuple[str, ...] = ()
    exported: frozenset[tuple[Row, ...]] = frozenset()  # captured, and so free to reach the recipient
    held: frozenset[str] = frozenset()
    withdrawn: frozenset[str] = frozenset()
    purged: frozenset[str] = frozenset()
    floating: frozenset[str] = frozenset()  # may yet be delivered
    owed: frozenset[str] = frozenset()  # acknowledged by `submit`, so must be


class Possibility(NamedTuple):
    state: State = State()
    answered: frozenset[tuple[int, str]] = frozenset()  # open operations that have taken effect, and their replies


class Model:
    def __init__(self, files: Mapping[str, str]) -> None:
        self.rows = {name.removesuffix(".csv"): rows(text) for name, text in files.items() if name.endswith(".csv")}
        self.doubted = {name.removesuffix(".json") for name in files if name.endswith(".json")}
        self.open: dict[int, Action] = {}
        self.possible = {Possibility()}
        self.sent = 0  # acknowledged exports

    def events(self, batches: tuple[str, ...], factor: int = 1) -> Events:
        found: Events = {}
        for batch in batches:
            for record, row in enumerate(self.rows[batch] or (), 1):
                found.setdefault(row._replace(amount=row.amount * factor), (f"{batch}.csv", record))
        return found

    def versions(self, state: State) -> dict[str, Events]:
        if state.before_replay is None:
            return {"v1": self.events(state.admitted)}
        return {"v1": self.events(state.before_replay), "v2": self.events(state.admitted, FACTORS["v2"])}

    def start(self, number: int, action: Action) -> None:
        self.open[number] = action
        self._spread()

    def reply(self, number: int, reply: str) -> bool:
        """Whether a correct pipeline could have said this. If not, the model is left as it was."""
        fitting = {
            Possibility(state, answered - {answer})
            for state, answered in self.possible
            for answer in answered & {(number, reply), (number, "")}
        }
        if fitting:
            self.sent += (self.open.pop(number).operation, reply) == ("export", "done")
            self.possible = fitting
            self._spread()
        return bool(fitting)

    def abandon(self, number: int) -> None:
        action = self.open.pop(number)
        left = {action.target} if action.operation in ("deliver", "submit", "publish") else set()
        self.possible = {
            Possibility(
                state._replace(floating=state.floating | left), frozenset(a for a in answered if a[0] != number)
            )
            for state, answered in self.possible
        }
        self._spread()

    def narrow(self, states: set[State]) -> None:
        """What a reader has seen cannot be taken back."""
        self.possible = {possibility for possibility in self.possible if possibility.state in states}
        self._spread()

    def excuse(self) -> None:
        """Damage may make submitted work impossible."""
        self.possible = {p._replace(state=p.state._replace(owed=frozenset())) for p in self.possible}

    def _spread(self) -> None:
        pending = list(self.possible)
        while pending:
            fresh = set(self._successors(pending.pop())) - self.possible
            self.possible |= fresh
            pending += fresh

    def _successors(self, possibility: Possibility) -> Iterator[Possibility]:
        state, answered = possibility
        for file in state.floating:
            after, reply = self._deliver(state, file)
            floating = state.floating - {file} if reply == "applied" else state.floating  # a repeat is judged afresh
            yield Possibility(after._replace(floating=floating, owed=state.owed - {file}), answered)
        for number in self.open.keys() - dict(answered).keys():
            for after, reply in self._step(state, self.open[number]):
                yield Possibility(after, answered | {(number, reply)})

    def _step(self, state: State, action: Action) -> Iterator[tuple[State, str]]:
        """The states that an operation may lead to, each with its reply; an empty reply stands for any."""
        file = action.target
        match action.operation:
            case "deliver" | "publish":
                yield self._deliver(state, file)
            case "submit":
                yield state._replace(floating=state.floating | {file}, owed=state.owed | {file}), ""
            case "recover":
                if not state.owed:
                    yield state, ""
            case "release" if file in state.held:
                yield state._replace(admitted=(*state.admitted, file), held=state.held - {file}), "applied"
            case "release":
                yield state, "applied" if file in state.admitted else "refused"
            case "withdraw" if file in state.admitted:
                yield self._withdraw(state, file), "done"
                if state.purged:  # the other batches may need records that are gone
                    yield state, "refused"
            case "withdraw":
                yield state, "done" if file in state.withdrawn else "refused"
            case "purge":
                yield state._replace(purged=state.purged | {file}, held=state.held - {file}), "done"
                if file not in state.admitted:  # it may never have been received
                    yield state, "refused"
            case "replay" if state.before_replay is None:
                yield state._replace(before_replay=state.admitted), "done"
                if state.purged or not state.admitted:
                    yield state, "refused"
            case "export":
                *_, current = self.versions(state).values()
                yield state._replace(exported=state.exported | {tuple(sorted(current))}), "done"
                if state.purged or not current:
                    yield state, "refused"
            case _:
                yield state, ""

    def _deliver(self, state: State, file: str) -> tuple[State, str]:
        if file in PUBLICATIONS:
            return self._publish(state, file)
        known = {row.event_id: row for row in self.events(state.admitted)}
        records = self.rows[file]
        if file in state.admitted:
            return state, "applied"
        if records is None or file in state.purged or any(known.get(row.event_id, row) != row for row in records):
            return state, "refused"
        if file in self.doubted or file in state.withdrawn:
            return state._replace(held=state.held | {file}), "refused"
        return state._replace(admitted=(*state.admitted, file)), "applied"

    def _publish(self, state: State, file: str) -> tuple[State, str]:
        """A snapshot is refused if it was published before the latest, or drops some of the latest's keys."""
        if file in state.published:
            return state, "applied" if file == state.published[-1] else "refused"
        if {row.event_id for row in self.events(state.published[-1:])} - {row.event_id for row in self.events((file,))}:
            return state, "refused"
        return state._replace(published=(*state.published, file)), "applied"

    def _withdraw(self, state: State, file: str) -> State:
        def without(batches: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(batch for batch in batches if batch != file)

        earlier = state.before_replay and without(state.before_replay)
        return state._replace(
            admitted=without(state.admitted), before_replay=earlier, withdrawn=state.withdrawn | {file}
        )
