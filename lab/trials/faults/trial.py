"""Runs one schedule. The bench holds every writer at every point, so each fault lands exactly where it was planned."""

import errno
import os
import shutil
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from lab.trials.faults import damage
from lab.trials.faults.adapter import Adapter, Description
from lab.trials.faults.history import ARRIVAL, Happening, Readout
from lab.trials.faults.power import STRICT, Disk, Leniency
from lab.trials.faults.schedule import FAULTS, Action, Schedule, sent_as
from lab.trials.faults.servers import Servers
from lab.trials.faults.supervisor import ACKNOWLEDGEMENT, Point, Supervisor, Task
from lab.trials.faults.worker_pool import Worker, WorkerPool

ERRORS = {"full": errno.ENOSPC, "stays-full": errno.ENOSPC, "eio": errno.EIO, "stays-eio": errno.EIO}
WATCHES_OF_A_POINT = 6  # `watch@all` reads at most so often at points that look alike
COLLECTOR_WAIT_S = 10
LEAST_ROOM_BYTES = 16 * 2**20


class Order(NamedTuple):
    """A trial to run. `options` go to the subject's constructor, and into no history: they may hold credentials."""

    schedule: Schedule
    options: dict[str, str]
    files: dict[str, bytes]
    suffix: str
    amounts: dict[str, object]  # the first of each delivery, for `tamper`
    template: Path | None = None  # what the place starts as a copy of
    leniency: Leniency = STRICT
    fresh: bool = False


class Course(NamedTuple):
    """How one operation went."""

    points: list[Point]
    seconds: float


class Proceedings(NamedTuple):
    entries: list[Happening]
    courses: dict[int, Course]  # by action
    kinds: list[str]  # of stored file, in a survey
    losses: list[str]  # in outages


@dataclass(eq=False)
class Operation:
    number: int
    action: Action
    task: Task
    fired: bool = False
    ended: bool = False
    watched: Counter[Point] = field(default_factory=Counter)


def is_due(at: str, points: list[Point]) -> bool:
    """Whether a writer that has come this far stands at the point `at`, or beyond it."""
    *passed, here = points
    if at.isdigit():
        return len(passed) >= int(at)
    if at[0] == "r" and at[1:].isdigit():
        return len(requests_among(points)) >= int(at[1:])
    if at == "commit":  # as SQLite and DuckDB make one: a journal is removed and its folder synced, or a log is synced
        made = [p for p in passed if (p.step, p.name.rpartition("-")[2]) == ("unlink", "journal")]
        logged = [p for p in passed if p.step == "fsync" and p.name.endswith("wal")]
        return bool(made or logged) and here.step != "fsync"
    return here.step == "work" if at == "work" else any(point.step == at for point in passed)


def requests_among(points: list[Point]) -> list[Point]:
    return [point for point in points if point.step == "request"]


def _openings(points: list[Point]) -> list[str]:
    return [f"{point.server} {point.name}".strip() for point in requests_among(points)]


def _shows_events(entry: Happening) -> bool:
    return entry.reading is not None and any(output.events for output in entry.reading.versions.values())


def hand_over(subject: Adapter, passed: list[Path], owned: list[Path]) -> None:
    """Root's servers may run as another user, who must pass through some folders to reach its own."""
    for folder in passed if subject.servers and os.getuid() == 0 else ():
        folder.chmod(0o711)
    for folder in owned if (owner := subject.owner()) else ():
        os.chown(folder, owner["user"], owner["group"])


def unfit(folder: Path, room_bytes: int = LEAST_ROOM_BYTES) -> str | None:
    """Why a subject could fail in this folder through no fault of its own."""
    status, advice = os.statvfs(folder), "set LAB_TRIALS_DIR to another"
    if status.f_bavail * status.f_frsize < room_bytes:
        return f"the folder in which trials run is all but full; {advice}"
    no_programs = status.f_flag & getattr(os, "ST_NOEXEC", 0)
    return f"the folder in which trials run is mounted noexec; {advice}" if no_programs else None


class Trial:
    def __init__(self, order: Order, description: Description, pool: WorkerPool, folder: Path) -> None:
        self.order, self.description, self.pool = order, description, pool
        self.actions = order.schedule.actions
        self.inbox, self.place = folder / "inbox", folder / "place"
        self.stack = ExitStack()
        self.disk: Disk | None = None
        if any(FAULTS.get(action.fault) == "power" for action in self.actions):
            self.disk = self.stack.enter_context(closing(Disk(self.place, order.leniency)))
        self.supervisor = Supervisor(pool, self.place, self.disk)
        self.operations: list[Operation] = []
        self.result = Proceedings([], {}, [], [])
        self.marks: list[int] = []
        for path in (self.inbox, folder / "tmp"):
            path.mkdir(0o700)
        hand_over(pool.adapter, [folder.parent, folder], [folder / "tmp"])
        self.servers = Servers(self.supervisor, self.place)
        self.stack.callback(self.supervisor.relay.close)
        self.stack.callback(self.servers.stop, *self.servers.settings)
        self.furnish()
        for worker in list(pool.living) if order.fresh else ():
            pool.kill(worker)
        pool.idle.append(pool.take())  # a first worker shows whether the kernel accepts the filter

    def furnish(self) -> None:
        """Make the place as each trial finds it."""
        self.place.mkdir(0o700)
        hand_over(self.pool.adapter, [], [self.place])
        if template := self.order.template:
            subprocess.run(["cp", "-a", f"{template}/.", self.place], check=True)
            self.supervisor.template = str(template)
            self.supervisor.named.update(*(files for _, _, files in os.walk(self.place)))
        if self.disk:
            self.disk.flush()

    def run(self) -> Proceedings:
        closing_number = len(self.actions)
        if self.pool.blind:
            self.note(closing_number, "blind", f"system calls cannot be watched here: {self.pool.blind}")
            return self.result
        with self.stack:
            if problem := self.servers.start():
                self.note(closing_number, "blind", problem + self.pool.adapter.advice(problem))
                return self.result
            for number, action in enumerate(self.actions):
                self.act(number, action)
            self.wake(closing_number, Action("wake"))
            self.supervisor.deliver_late()
            marks = list(self.marks)
            self.read(closing_number)
            if marks and "recall" in self.description.operations:
                self.read(closing_number, marks[0])
            if self.order.schedule.origin == "survey":
                self.result.kinds.extend(self.files())
            self.forget()
            if blind := self.supervisor.blind or self.unseen_writes() or self.unfit_folder():
                self.note(closing_number, "blind", blind)
            elif doubt := self.doubt():
                self.note(closing_number, "doubt", doubt)
        return self.result

    def act(self, number: int, action: Action) -> None:
        match action.operation:
            case "read":
                self.read(number)
            case "wake":
                self.wake(number, action)
            case "damage":
                self.damage(number, action)
            case "flush":
                if self.disk:
                    self.disk.flush()
            case _:
                self.drive(self.start(number, action))

    def note(self, number: int, kind: Any, text: str = "", **more: Any) -> None:
        self.result.entries.append(Happening(number, kind, text, **more))

    def chance(self, action: Action) -> Random:
        return Random(f"{self.order.schedule.seed} {action}")

    def request(self, operation: str, **more: Any) -> dict[str, Any]:
        usual = {"place": self.place, "options": self.order.options, "files": [], "arguments": [], "environment": {}}
        self.put("contract.toml")
        return {"operation": operation, "writes": True} | usual | more

    def put(self, name: str) -> Path:
        """A file in the inbox, put there again if the subject has taken it away or another has had its name."""
        path = self.inbox / sent_as(name)
        if name in self.order.files and not (path.exists() and path.read_bytes() == self.order.files[name]):
            path.unlink(missing_ok=True)
            path.write_bytes(self.order.files[name])
            if self.disk:
                self.disk.given(path)
        return path

    def read(self, number: int, mark: int | None = None) -> None:
        task = self.supervisor.ask(self.request("recall", arguments=[mark]) if mark else self.request("read"))
        if task.error:
            turned_away = task.ever_locked or task.error.startswith("BlockingIOError")
            return self.note(number, "unreadable", task.error, unguarded=not turned_away)
        try:
            reading = Readout.of(task.value)
        except ValueError as error:
            return self.note(number, "unreadable", f"not a reading: {error}", unguarded=True)
        self.note(number, "recalled" if mark else "reading", reading=reading)
        outage_ahead = any(FAULTS.get(action.fault) == "power" for action in self.actions[number:])
        all_acknowledged = all(each.ended and each.task.answered and not each.task.error for each in self.operations)
        if reading.mark and (all_acknowledged or not outage_ahead):
            self.marks.append(reading.mark)

    def files(self) -> dict[str, list[Path]]:
        if "files" not in self.description.operations:
            return damage.stored(self.place)
        kinds = self.supervisor.ask(self.request("files")).value or {}
        return {kind: list(map(Path, paths)) for kind, paths in kinds.items()}

    def forget(self) -> None:
        """Close the writers that live on between operations, and end whatever they left running."""
        for worker in [worker for worker, task in self.supervisor.tasks.items() if not task]:
            if worker in self.supervisor.tasks and self.supervisor.ask(self.request("forget"), worker=worker).value:
                self.supervisor.kill(worker)

    def steps(self) -> set[str]:
        return {point.step for each in self.operations for point in each.task.points if point.is_inner}

    def unseen_writes(self) -> str | None:
        for path in self.place.rglob("*"):
            if path.name not in self.supervisor.named and path.is_file() and not path.is_symlink():
                return f"{path.name} was written by a process that the bench did not start"
        has_events = any(map(_shows_events, [entry for entry in self.result.entries if entry.kind == "reading"][-1:]))
        if self.servers.settings and has_events and "request" not in self.steps():
            return "a client bypassed the bench: events were stored, and no writer sent a request to 127.0.0.1:{port}"
        if self.disk and has_events and self.stores_elsewhere():
            return "the subject keeps its events outside its place, where no outage reaches"
        return None

    def stores_elsewhere(self) -> bool:
        """Whether the subject still shows events once its place is as new. That is tried once in each runner."""
        if self.pool.stores_elsewhere is None:
            self.halt()
            shutil.rmtree(self.place)
            self.furnish()
            self.servers.start()
            self.read(len(self.actions))
            self.pool.stores_elsewhere = _shows_events(self.result.entries.pop())
        return self.pool.stores_elsewhere

    def unfit_folder(self) -> str | None:
        errors = [entry.text for entry in self.result.entries if entry.kind in ("error", "unreadable")]
        staged = any(ERRORS.get(action.fault) == errno.ENOSPC for action in self.actions)
        if not staged and any(os.strerror(errno.ENOSPC) in error for error in errors):
            return "a disk was really full; set LAB_TRIALS_DIR to a folder with more room"
        return unfit(self.place) if errors else None

    def doubt(self) -> str | None:
        """Why a trial that finds nothing wrong has not tested what its schedule says."""
        faults = {action.fault for action in self.actions}
        if self.supervisor.gave_way:
            return "an operation waited out its `patience` for no lock that the bench sees, so a paused writer went on"
        if "pause" in faults and "rush" not in faults and not self.steps():
            return "no operation had a point inside it at which to pause"
        return None

    def damage(self, number: int, action: Action) -> None:
        self.forget()
        self.servers.stop(*self.servers.durable)
        if action.fault == "flip":
            harm = damage.flip(self.files().get(action.target, []), self.chance(action))
        else:
            delivered = self.order.files.get(action.target + self.order.suffix, b"")
            harm = damage.tamper(self.place, delivered, self.order.amounts.get(action.target))
        if harm:
            self.note(number, "fault", harm)
        self.restart(number)

    def restart(self, number: int) -> None:
        """A server that started once, and does not after a fault, has failed to recover."""
        if problem := self.servers.start():
            self.note(number, "unreadable", problem, unguarded=True)

    def start(self, number: int, action: Action) -> Operation:
        self.put(f"{action.target}.json")
        names = [name + self.order.suffix for name in dict.fromkeys((action.file, action.target)) if name]
        request, worker = self.request(action.operation, files=list(map(self.put, names))), None
        if FAULTS.get(action.fault) == "notification":
            request["arguments"] = [action.fault]
        elif FAULTS.get(action.fault) == "telemetry":
            self.collector = damage.DeadCollector(stalls=action.fault == "stall-telemetry")
            self.stack.callback(self.collector.close)
            request["environment"], worker = self.collector.environment, self.pool.fork()
        task = self.supervisor.assign(request, worker=worker)
        task.quota_bytes = int(action.at) if action.fault == "quota" else None
        self.operations.append(Operation(number, action, task))
        self.note(number, "start")
        return self.operations[-1]

    def drive(self, operation: Operation) -> None:
        """Run an operation to its end, or until it is paused."""
        action, task = operation.action, operation.task
        deadline = time.monotonic() + int(action.at[:-2]) / 1000 if action.at.endswith("ms") else None
        while not operation.ended:
            in_time = self.supervisor.arrive(task, deadline)
            if deadline and not task.answered and (not in_time or time.monotonic() >= deadline):
                self.fire(operation, f"after {action.at[:-2]} ms")
                self.end(operation, "death", self.supervisor.kill(task.worker))
            elif not self.pass_point(operation):
                return

    def pass_point(self, operation: Operation) -> bool:
        """Inject what is due where an operation stands, and let it go on. Returns whether it did."""
        task, fault, at = operation.task, operation.action.fault, operation.action.at
        point, error = task.points[-1], 0
        # A point beyond the last is the last.
        reached = point is ACKNOWLEDGEMENT or (at and not operation.fired and is_due(at, task.points))
        due = reached and not operation.fired and not task.error and not at.endswith("ms")
        if fault in ERRORS and due and point.can_fail(ERRORS[fault]):
            self.fire(operation, str(point))
            error = ERRORS[fault]
            task.failing = error if fault.startswith("stays") else 0
        elif fault == "watch" and (operation.watched[point] < WATCHES_OF_A_POINT if at == "all" else due):
            if point.is_inner:  # before and after, a reader meets no writer
                self.fire(operation, "at each point" if at == "all" else str(point))
            operation.watched[point] += 1
            passed = len(task.points)
            self.read(operation.number)
            if len(task.points) > passed or not task.standing:  # it had to go on, for the reader's sake
                return True
        elif fault == "pause" and reached and not operation.fired:  # even a writer that a rival has turned away
            self.fire(operation, str(point))
            return False
        elif fault == "kill" and due:
            self.fire(operation, str(point))
            self.end(operation, "death", self.supervisor.kill(task.worker))
            return False
        elif FAULTS.get(fault) == "network" and due and point.step == "request":
            self.fire(operation, f"at request {len(requests_among(task.points))} {point.name}".strip())
            self.supervisor.break_connection(task, fault, partial(self.note, operation.number, "fault", ARRIVAL))
        elif fault == "crash" and due and (victims := [s for s in self.servers.durable if point.server in (s, None)]):
            self.fire(operation, str(point))
            self.servers.stop(*victims)
            self.restart(operation.number)
        elif fault in ("power", "tear") and due:
            self.cut_power(operation)
            return False
        if task.answered:
            self.finish(operation)
        else:
            self.supervisor.release(task, error)
        return True

    def halt(self) -> dict[Worker, str]:
        """Kill all that an outage would, and return how each ended."""
        self.servers.stop(*self.servers.durable)
        spared = [server.worker for server in self.supervisor.servers.values()]
        return {each: self.supervisor.kill(each) for each in list(self.supervisor.tasks) if each not in spared}

    def cut_power(self, operation: Operation) -> None:
        assert self.disk
        self.fire(operation, str(operation.task.points[-1]))
        causes = self.halt()
        for victim in self.unfinished():
            self.end(victim, "death", causes.get(victim.task.worker, "SIGKILL"))
        seed = f"{self.order.schedule.seed} {operation.action}"
        self.result.losses.extend(self.disk.outage(seed if operation.action.fault == "tear" else None))
        for name in self.order.files:
            self.disk.given(self.inbox / name)
        self.restart(operation.number)

    def fire(self, operation: Operation, text: str) -> None:
        if not operation.fired:
            operation.fired = True
            points = operation.task.points
            self.note(operation.number, "fault", text, point=len(points) - 1, requests=_openings(points))

    def finish(self, operation: Operation) -> None:
        task, family = operation.task, FAULTS.get(operation.action.fault)
        if task.quota_bytes is not None and (task.over_quota or task.error):
            self.fire(operation, f"files limited to {task.quota_bytes} bytes")
        elif family == "notification" and task.value:
            self.fire(operation, f"{task.value} affected")
        elif family == "telemetry" and self.collector_was_called():
            self.fire(operation, "the collector was called, and gave no answer")
        if family == "telemetry" and task.worker in self.supervisor.tasks:
            self.supervisor.kill(task.worker)
        self.supervisor.dismiss(task)
        reply = task.value if isinstance(task.value, str) else "done"
        self.end(operation, "error" if task.error else "reply", task.error or reply)
        if family == "disk":
            self.restart(operation.number)
        delayed = [each.action.plain for each in self.operations if each.action.fault == "delay"]
        if operation.action.plain in delayed and not task.error:  # the retry is over
            self.supervisor.deliver_late()

    def collector_was_called(self) -> bool:
        deadline = time.monotonic() + COLLECTOR_WAIT_S
        while not self.collector.called.is_set() and time.monotonic() < deadline:
            self.supervisor.poll(0.005)
        return self.collector.called.is_set()

    def end(self, operation: Operation, kind: str, text: str) -> None:
        task, operation.ended = operation.task, True
        self.result.courses[operation.number] = Course(task.points, time.monotonic() - task.began)
        worked = sum(point.step == "work" for point in task.points)
        self.note(operation.number, kind, text, worked=worked, requests=_openings(task.points))

    def unfinished(self) -> list[Operation]:
        return [operation for operation in self.operations if not operation.ended]

    def wake(self, number: int, action: Action) -> None:
        """Let paused writers finish: one after another, in turns drawn by chance (`race`), or all at once (`rush`)."""
        if action.fault and len(self.unfinished()) > 1:
            self.note(number, "fault", f"{len(self.unfinished())} writers")
        chance = self.chance(action)
        while writers := self.unfinished():
            if not action.fault or len(writers) == 1:
                self.drive(writers[0])
            elif action.fault == "race":
                writer = chance.choice(writers)
                for _ in range(chance.choice((1, 1, 2, 4, 16))):
                    if not writer.ended and self.supervisor.reach(writer.task):
                        self.pass_point(writer)
                self.supervisor.reach(writer.task)
            else:
                for writer in writers:
                    if writer.task.standing:
                        self.pass_point(writer)
                self.supervisor.reach_any([writer.task for writer in self.unfinished()])
