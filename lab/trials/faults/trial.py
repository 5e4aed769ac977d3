"""Runs one schedule. The bench holds every child at every point, so each fault lands exactly where it was planned."""

import errno
import os
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from lab.errors import LabError
from lab.trials.faults import damage, workload
from lab.trials.faults.child import Call, Done
from lab.trials.faults.collector import DeadCollector
from lab.trials.faults.history import Entry, History, Reading
from lab.trials.faults.nursery import PATIENCE_S, Child, Nursery, borrowed
from lab.trials.faults.power import Disk
from lab.trials.faults.schedule import FAULTS, Action, Schedule
from lab.trials.faults.steps import Point
from lab.trials.subjects.protocol import Description

ERRORS = {"full": errno.ENOSPC, "stays-full": errno.ENOSPC, "eio": errno.EIO, "stays-eio": errno.EIO}
MEMORY = Path("/dev/shm")


@dataclass
class Running:
    """An operation in flight. While `held`, its child waits at the last of `points` for an answer."""

    number: int
    action: Action
    child: Child
    points: list[Point] = field(default_factory=list)
    held: bool = False
    fired: bool = False
    ended: bool = False
    seconds: float = 0.0


def describe(subject: str) -> Description:
    with borrowed(subject) as nursery:
        done = nursery.ask(Call(subject, {}, Path("/nowhere/nothing"), "describe"))
        if done.error:
            raise LabError(f"subject {subject} cannot be used. {done.error.removeprefix('LabError: ')}")
    description: Description = done.value
    return description


def run(subject: str, schedule: Schedule, options: Mapping[str, str] | None = None) -> History:
    """`options` go to the subject's constructor, and stay out of the history because they may hold credentials."""
    return perform(subject, schedule, options).history


def perform(subject: str, schedule: Schedule, options: Mapping[str, str] | None = None) -> "Trial":
    description = describe(subject)
    if lacking := description.lacks(schedule):
        raise LabError(f"subject {subject} cannot run this schedule: {lacking}")
    # The power model does not need a real fsync, and memory makes a trial several times cheaper.
    scratch = os.environ.get("LAB_TRIALS_DIR") or (MEMORY if MEMORY.is_dir() else None)
    with borrowed(subject) as nursery, ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="lab-trial-", dir=scratch, ignore_cleanup_errors=True))
        trial = Trial(subject, dict(options or {}), description, schedule, nursery, Path(folder).resolve(), stack)
        trial.run()
    return trial


def label(point: Point) -> str:
    name = re.sub(r"[0-9a-f]{16,}", "*", Path(point.path).name)
    return f"{point.when} {point.step} {name}".strip()


class Trial:
    def __init__(
        self,
        subject: str,
        options: dict[str, str],
        description: Description,
        schedule: Schedule,
        nursery: Nursery,
        folder: Path,
        stack: ExitStack,
    ) -> None:
        self.description, self.schedule, self.nursery, self.stack = description, schedule, nursery, stack
        self.inbox, self.place = folder / "inbox", folder / "place"
        self.call = Call(subject, options, self.place, "")
        files = workload.deliveries(schedule.seed)
        promises = list(description.promises)
        self.history = History(subject, schedule.origin, str(schedule), schedule.seed, promises, files, [])
        self.operations: list[Running] = []
        self.kinds: list[str] = []
        self.session = 0
        self.disk: Disk | None = None
        if any(FAULTS.get(action.fault) == "power" for action in schedule.actions):
            self.disk = stack.enter_context(closing(Disk(self.place)))
        workload.write(files, self.inbox)
        self.place.mkdir()

    def run(self) -> None:
        for number, action in enumerate(self.schedule.actions):
            match action.operation:
                case "read":
                    self.read(number)
                case "wake":
                    self.wake(number, action)
                case "damage":
                    self.damage(number, action)
                case _:
                    self.drive(self.start(number, action))
        closing_number = len(self.schedule.actions)
        self.wake(closing_number, Action("wake"))
        marks = [e.reading.mark for e in self.history.entries if e.reading and e.reading.mark]
        self.read(closing_number)
        if marks and "recall" in self.description.operations:
            self.read(closing_number, marks[0])
        if self.schedule.origin == "survey":
            self.kinds = list(self.files())

    def note(self, number: int, kind: Any, text: str = "", **more: Any) -> None:
        self.history.entries.append(Entry(number, kind, text, **more))

    def chance(self, action: Action) -> Random:
        return Random(f"{self.schedule.seed} {action}")

    def read(self, number: int, mark: int | None = None) -> None:
        call = (
            self.call._replace(operation="recall", arguments=(mark,)) if mark else self.call._replace(operation="read")
        )
        done = self.nursery.ask(call)
        if done.error:
            return self.note(number, "unreadable", done.error)
        try:
            self.note(
                number, "recalled" if mark else "reading", reading=msgspec.convert(done.value, Reading, strict=False)
            )
        except msgspec.ValidationError as error:
            self.note(number, "unreadable", f"not a reading: {error}")

    def files(self) -> dict[str, list[Path]]:
        if "files" not in self.description.operations:
            return damage.stored(self.place)
        return self.nursery.ask(self.call._replace(operation="files")).value or {}

    def damage(self, number: int, action: Action) -> None:
        if action.fault == "flip":
            harm = damage.flip(self.files().get(action.target, []), self.chance(action))
        else:
            harm = damage.tamper(self.place, self.history.files.get(f"{action.target}.csv", ",,0"))
        self.session += 1
        if harm:
            self.note(number, "fault", harm)

    def start(self, number: int, action: Action) -> Running:
        arguments: tuple[Any, ...] = (self.inbox / f"{action.target}.csv",) if action.target else ()
        call = self.call._replace(operation=action.operation, arguments=arguments, session=self.session)
        match FAULTS.get(action.fault):
            case "notification":
                call = call._replace(arguments=(action.fault,))
            case "telemetry":
                self.collector = self.stack.enter_context(
                    closing(DeadCollector(stalls=action.fault == "stall-telemetry"))
                )
                call = call._replace(environment=self.collector.environment)
            case "disk" if action.fault == "quota":
                call = call._replace(quota_bytes=int(action.at))
        running = Running(number, action, self.nursery.fork() if call.environment else self.nursery.take())
        self.operations.append(running)
        self.note(number, "start")
        running.child.line.send(call)
        self.receive(running)
        return running

    def drive(self, running: Running) -> None:
        """Run an operation to its end, or until it is paused."""
        action, began = running.action, time.monotonic()
        deadline = began + int(action.at[:-2]) / 1000 if action.at.endswith("ms") else None
        while not running.ended:
            if running.held and not self.answer(running):
                return
            if deadline and not running.child.line.poll(max(0, deadline - time.monotonic())):
                self.fire(running, f"after {action.at[:-2]} ms")
                return self.end(running, "death", self.nursery.kill(running.child))
            if action.at == "all" and not self.description.stepped and len(running.points) == 1:
                self.fire(running, "while it ran")
                while not running.child.line.poll(0.002) and time.monotonic() < began + PATIENCE_S:
                    self.read(running.number)
            self.receive(running)
        running.seconds = time.monotonic() - began

    def answer(self, running: Running) -> bool:
        """Inject what is due at this point. Returns whether the child went on."""
        fault, at, point = running.action.fault, running.action.at, running.points[-1]
        named = point.step == at and (point.when == "after" or at == "work")
        passed = len(running.points) > int(at) if at.isdigit() else named
        # A point beyond the last is the last, so a drawn schedule need not know how many there will be.
        due = not running.fired and (passed or point.step == "acknowledgement")
        error = 0
        if fault in ERRORS and passed and can_fail(point) and (due or fault.startswith("stays")):
            self.fire(running, label(point))
            error = ERRORS[fault]
        elif fault == "watch" and at == "all":
            if point.when == "after" and point.step in ("commit", "rename", "link", "unlink"):
                self.fire(running, "after each change")
                self.read(running.number)
        elif fault == "watch" and due:
            self.fire(running, label(point))
            self.read(running.number)
        elif fault == "pause" and due and not point.locked:
            self.fire(running, label(point))
            return False
        elif fault in ("kill", "power", "tear") and due:
            self.fire(running, label(point))
            for victim in [running] if fault == "kill" else self.unfinished():
                self.end(victim, "death", self.nursery.kill(victim.child))
            if fault != "kill" and self.disk:
                self.disk.outage(self.chance(running.action) if fault == "tear" else None)
                self.session += 1
            return False
        running.held = False
        running.child.line.send(error)
        return True

    def fire(self, running: Running, text: str) -> None:
        if not running.fired:
            running.fired = True
            self.note(running.number, "fault", text, point=len(running.points) - 1)

    def receive(self, running: Running) -> None:
        try:
            if not running.child.line.poll(PATIENCE_S):
                self.nursery.kill(running.child)
                return self.end(running, "error", f"no answer in {PATIENCE_S} s")
            message = running.child.line.recv()
        except (EOFError, OSError):
            return self.end(running, "error", f"ended by {self.nursery.kill(running.child)}")
        if isinstance(message, Done):
            return self.finish(running, message)
        running.points.append(message)
        running.held = True
        if self.disk and message.synced:
            self.disk.vouch(Path(message.path))
        elif self.disk and (message.when, message.step) == ("after", "fsync"):
            self.disk.synced(Path(message.path))

    def finish(self, running: Running, done: Done) -> None:
        fault = running.action.fault
        if fault == "quota" and done.error:
            self.fire(running, f"files limited to {running.action.at} bytes")
        elif FAULTS.get(fault) == "notification" and done.value:
            self.fire(running, f"{done.value} affected")
        elif FAULTS.get(fault) == "telemetry" and self.collector.called.wait(10):
            self.fire(running, "the collector was called, and gave no answer")
        if FAULTS.get(fault) == "telemetry":
            self.nursery.kill(running.child)
        else:
            self.nursery.idle.append(running.child)
        reply = done.value if isinstance(done.value, str) else "done"
        self.end(running, "error" if done.error else "reply", done.error or reply)

    def end(self, running: Running, kind: str, text: str) -> None:
        running.ended = True
        self.note(running.number, kind, text, worked=sum(point.step == "work" for point in running.points))

    def unfinished(self) -> list[Running]:
        return [running for running in self.operations if not running.ended]

    def wake(self, number: int, action: Action) -> None:
        """Let paused writers finish: one after another, in turns drawn by chance (`race`), or all at once (`rush`)."""
        if action.fault and len(self.unfinished()) > 1:
            self.note(number, "fault", f"{len(self.unfinished())} writers")
        chance = self.chance(action)
        while writers := self.unfinished():
            if not action.fault:
                self.drive(writers[0])
            elif action.fault == "race":
                writer, turns = chance.choice(writers), chance.choice((1, 2, 4, 16))
                while not writer.ended and (turns > 0 or writer.points[-1].locked):
                    self.answer(writer)
                    self.receive(writer)
                    turns -= 1
            else:
                for writer in writers:
                    if writer.held:
                        self.answer(writer)
                ready = wait([writer.child.line for writer in writers], PATIENCE_S)
                for writer in writers:
                    if not ready or writer.child.line in ready:
                        self.receive(writer)


def can_fail(point: Point) -> bool:
    """Any durable step can fail before it acts. A commit can also succeed and still be reported as failed."""
    return point.step == "commit" or (point.when == "before" and point.step not in ("start", "work", "acknowledgement"))
