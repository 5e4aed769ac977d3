"""Answers the system calls of a trial's workers, and stops each writer at its points.

A *point* is a moment at which a writer stands still: before it starts, before each call that changes the trial's place
or locks a file there, and once it is done but has not said so. All other calls go through at once.

Whether a task is *waiting* is a guess, made from its threads' states. A wrong guess only lets a paused writer go on
early, which is another order that could have happened. So a busy machine makes a trial slower, and never wrong.
"""

import errno
import os
import re
import resource
import select
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from lab.trials.faults import syscalls
from lab.trials.faults.power import Disk
from lab.trials.faults.syscalls import Syscall
from lab.trials.faults.worker_pool import Worker, WorkerPool

CHANGES = ("create", "truncate", "write", "rename", "link", "unlink", "mkdir", "fsync", "sync")
CLAIMS = ("lock", "share", "create", "mkdir", "link")  # the ways to take a lock, which a waiter tries again and again
TICK_S = 0.005
LOCK_WAIT_S = 0.015  # asleep for this long after asking for a lock, a task is taken to wait for it
OTHER_WAIT_S = 0.5  # the same, if it has asked for none
OVERTAKING_S = 3  # after this long, a task is taken to wait whatever it is doing
SPINS = 5  # so many equal claims in a row are a wait too
GIVE_UP_S = 600
NO_ANSWER = "no answer"

_decoder = msgspec.json.Decoder(float_hook=Decimal)


class Point(NamedTuple):
    step: str  # start, work, lock, one of CHANGES, or acknowledgement
    name: str = ""  # of the file, less what differs from run to run
    futile: bool = False  # it makes what already exists, so it fails whatever the disk does

    def __str__(self) -> str:
        return f"before {self.step} {self.name}".strip()

    def can_fail(self, error: int) -> bool:
        frees_space = self.step in ("unlink", "truncate")
        return self.step in CHANGES[:-1] and not self.futile and not (frees_space and error == errno.ENOSPC)


START, ACKNOWLEDGEMENT = Point("start"), Point("acknowledgement")


@dataclass(eq=False)
class Task:
    """A request to a worker. While `standing` it is at the last of its `points`; only a writer has any in between."""

    worker: Worker
    request: dict[str, Any]
    points: list[Point] = field(default_factory=lambda: [START])
    standing: bool = True
    held: deque[Syscall] = field(default_factory=deque)  # from all its threads; the first is the one it stands at
    value: Any = None
    error: str | None = None
    answered: bool = False
    began: float = field(default_factory=time.monotonic)
    failing: int = 0  # the error that each further call gets, if it can
    quota_bytes: int | None = None
    over_quota: bool = False
    locking: bool = False  # it has asked for a lock since it last changed anything
    ever_locked: bool = False
    last: Syscall | None = None
    spins: int = 0

    @property
    def midway(self) -> bool:
        """Stopped where it may hold a lock."""
        return self.standing and self.points[-1] not in (START, ACKNOWLEDGEMENT)


class Supervisor:
    def __init__(self, pool: WorkerPool, place: Path, disk: Disk | None, patience_s: float) -> None:
        self.pool, self.disk, self.patience_s = pool, disk, patience_s
        self.place, self.scratch = str(place), f"{place.parents[1]}/"
        self.tasks: dict[Worker, Task | None] = {}  # each worker that has served this trial
        self.named: set[str] = set()  # every file name that a call has used
        self.blind: str | None = None  # why the trial cannot be trusted

    def assign(self, request: dict[str, Any], *, worker: Worker | None = None) -> Task:
        """A task that stands before its start."""
        worker = worker or self.pool.take()
        if worker in self.pool.idle:
            self.pool.idle.remove(worker)
        task = self.tasks[worker] = Task(worker, request)
        return task

    def dismiss(self, task: Task) -> None:
        """Free the worker of a task that has its answer."""
        if task.worker in self.tasks:
            self.tasks[task.worker] = None
            self.pool.idle.append(task.worker)
            if task.quota_bytes is not None:
                _limit_files(task.worker.pid, None)

    def kill(self, worker: Worker) -> str:
        del self.tasks[worker]
        return self.pool.kill(worker)

    def release(self, task: Task, error: int = 0) -> None:
        """Let a task go on from its point, with the call there failing if `error` is given."""
        task.standing = False
        if task.points[-1] is START:
            task.began = time.monotonic()
            with suppress(OSError):  # a worker that has died is found so when it is polled
                task.worker.line.sendall(msgspec.json.encode(task.request, enc_hook=str) + b"\n")
        else:
            self._let_through(task.worker, task.held.popleft(), error)
        self._advance(task)

    def reach(self, task: Task, deadline: float | None = None) -> bool:
        """Wait until a task stands at its next point. False if the deadline came, or it waits for a paused writer."""
        waited, checked, spins = 0.0, time.monotonic(), task.spins
        while not task.standing:
            overtaking = any(other and other.midway for other in self.tasks.values())
            tick = TICK_S if overtaking else 10 * TICK_S
            quiet = not self.poll(max(0, min(tick, deadline - time.monotonic())) if deadline else tick)
            now = time.monotonic()
            if task.standing or (deadline and now >= deadline):
                break
            if task.spins > max(spins, SPINS) or (quiet and task.worker.asleep()):
                waited += min(now - checked, 2 * tick)
            checked, spins = now, task.spins
            if overtaking and (waited > (LOCK_WAIT_S if task.locking else OTHER_WAIT_S) or self._overdue(task)):
                break
            if waited > self.patience_s:
                self._abandon(task, f"{NO_ANSWER} after waiting for {self.patience_s:g} s")
            self._give_up_if_endless(task)
        self._give_up_if_endless(task)
        return task.standing

    def reach_any(self, tasks: list[Task]) -> None:
        """Wait until one of these stands at a point, or for a moment. If all are asleep, wait for the first alone."""
        if tasks and not any(task.standing for task in tasks):
            idle = not self.poll(10 * TICK_S) and all(task.worker.asleep() for task in tasks)
            if idle or self._overdue(tasks[0]):
                self.reach(tasks[0])

    def _overdue(self, task: Task) -> bool:
        return time.monotonic() - task.began > OVERTAKING_S

    def _give_up_if_endless(self, task: Task) -> None:
        if not task.answered and time.monotonic() - task.began > GIVE_UP_S:
            self.blind = f"an operation was still at work after {GIVE_UP_S} s"
            self._abandon(task, NO_ANSWER)

    def arrive(self, task: Task, deadline: float | None = None) -> bool:
        """Like `reach`, but a paused writer that is in the way goes on, until it next asks for a lock."""
        while not self.reach(task, deadline):
            if deadline and time.monotonic() >= deadline:
                return False
            for other in [other for other in self.tasks.values() if other and other.midway]:
                self.release(other)
                while self.reach(other) and other.midway and other.points[-1].step != "lock":
                    self.release(other)
        return True

    def ask(self, request: dict[str, Any], *, worker: Worker | None = None) -> Task:
        """Run a request that is no writer's to its end."""
        task = self.assign(request | {"writes": False}, worker=worker)
        self.release(task)
        self.arrive(task)
        self.dismiss(task)
        return task

    def poll(self, timeout_s: float) -> bool:
        """Deal with whatever the workers have done, waiting at most so long. Returns whether there was anything."""
        poll, sources = select.poll(), dict[int, Worker]()
        for worker in self.tasks:
            if worker.listener:
                sources[worker.listener.descriptor] = worker
            sources[worker.line.fileno()] = worker
        for descriptor in sources:
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(timeout_s * 1000)
        for descriptor, events in ready:
            if (worker := sources[descriptor]) not in self.tasks:
                continue
            if descriptor == worker.line.fileno():
                self._hear(worker)
            elif events & select.POLLIN and worker.listener and (call := worker.listener.receive()):
                self._sort(worker, call)
        return bool(ready)

    def _hear(self, worker: Worker) -> None:
        task = self.tasks[worker]
        try:
            answer = _decoder.decode(worker.answers.readline())
        except (OSError, msgspec.DecodeError) as error:
            cause = self.kill(worker)
            is_cut = isinstance(error, OSError) or "truncated" in str(error)
            answer = {"error": f"ended by {cause}" if is_cut else f"its answer is not JSON: {error}"}
        if task and not task.answered:
            self._conclude(task, answer.get("value"), answer.get("error"))

    def _abandon(self, task: Task, error: str) -> None:
        self.kill(task.worker)
        self._conclude(task, None, error)

    def _conclude(self, task: Task, value: Any, error: str | None) -> None:
        self._check_quota(task)
        if error and os.strerror(errno.EINTR) in error:
            self.blind = "a signal interrupted a call while the bench held it, which no disk would have allowed"
        task.value, task.answered = value, True
        task.error = error and " ".join(error.replace(f"{Path(self.place).parent}/", "").split())[:300]
        while task.held:  # left by threads or processes that it did not wait for
            self._let_through(task.worker, task.held.popleft())
        task.points.append(ACKNOWLEDGEMENT)
        task.standing = True

    def _inside(self, call: Syscall) -> bool:
        return f"{call.path}/".startswith(f"{self.place}/") or call.step in ("work", "sync")

    def _sort(self, worker: Worker, call: Syscall) -> None:
        task, inside = self.tasks[worker], self._inside(call)
        if call.step == "unseen":
            self.blind = "the subject ran a program whose system calls cannot be read, such as a 32-bit one"
        if inside:
            self.named.add(call.path.rpartition("/")[2])
        if task and not task.answered and (inside or call.step in ("lock", "share", "unlock")):
            self._check_quota(task)
            repeats = task.last and call.step in CLAIMS and (call.step, call.path) == (task.last.step, task.last.path)
            task.spins = task.spins + 1 if repeats else 0
            task.last = call
            task.locking = call.step in CLAIMS or (task.locking and call.step not in CHANGES)
            task.ever_locked |= call.step in CLAIMS
            if task.request["writes"] and inside and call.step in (*CHANGES, "lock", "work"):
                task.held.append(call)
                return self._advance(task)
        self._let_through(worker, call)

    def _advance(self, task: Task) -> None:
        """Stand at the first held call. Trying again for the same lock is no new point."""
        while task.held and not task.standing:
            point = self._point(task.held[0])
            if point == task.points[-1] and (point.step == "lock" or point.futile):
                self._let_through(task.worker, task.held.popleft())
            else:
                task.points.append(point)
                task.standing = True

    def _point(self, call: Syscall) -> Point:
        name = call.path.rpartition("/")[2]
        name = re.sub(r"[0-9a-f][0-9a-f-]{11,}|(?<=^tmp)\.?\w{6,10}|\d{4,}", "*", name)
        exists = call.step in CLAIMS[2:] and os.path.lexists(call.path)
        return Point(call.step, name, exists and not (call.step == "create" and Path(call.path).is_dir()))

    def _let_through(self, worker: Worker, call: Syscall, error: int = 0) -> None:
        if worker not in self.tasks or not worker.listener:
            return
        task, inside = self.tasks[worker], self._inside(call)
        if task and task.failing and inside and self._point(call).can_fail(task.failing):
            error = task.failing
        if task and task.quota_bytes is not None and call.step in ("write", "truncate"):
            _limit_files(call.thread, task.quota_bytes if inside else None)
        if self.disk and not error:
            self._tell_disk(self.disk, call)
        worker.listener.answer(call, error)

    def _tell_disk(self, disk: Disk, call: Syscall) -> None:
        """A file may be synced in a temporary folder, and then moved into the place."""
        if call.step == "sync":
            disk.flush()
        elif call.step in ("fsync", "write", "truncate") and call.path.startswith(self.scratch):
            if call.step == "fsync":
                disk.synced(Path(call.handle))
            else:
                disk.writing(Path(call.handle), through=call.step == "write" and syscalls.writes_through(call))

    def _check_quota(self, task: Task) -> None:
        if task.quota_bytes is not None and task.last and task.last.step == "write":
            with suppress(OSError):
                task.over_quota |= Path(task.last.path).stat().st_size >= task.quota_bytes


def _limit_files(process: int, size_bytes: int | None) -> None:
    """Set before each write, so that the kernel cuts short only those in the trial's place."""
    usual, highest = resource.getrlimit(resource.RLIMIT_FSIZE)
    with suppress(ProcessLookupError):
        resource.prlimit(process, resource.RLIMIT_FSIZE, (usual if size_bytes is None else size_bytes, highest))
