"""Answers the system calls of a trial's workers, and stops each writer at its points.

A *point* is a moment at which a writer stands still: before it starts, before each call that changes the trial's place
or locks a file there, and once it is done but has not said so. All other calls go through at once. Each request to a
server is a point too, and so is each change that the server makes to the place while the writer awaits its answer.

A paused writer stands still until another task *waits for it*: that one asks for a lock which the paused writer holds,
and then sleeps or keeps asking. Time alone proves nothing, so no verdict depends on how fast a subject is.
A server's locks cannot be seen: there a task waits if it keeps asking, or the server is idle and has not answered it.
"""

import errno
import os
import re
import resource
import select
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from lab.trials.faults import syscalls
from lab.trials.faults.adapter import port_name
from lab.trials.faults.power import Disk, generic
from lab.trials.faults.relay import Link, Relay, opening
from lab.trials.faults.syscalls import Syscall
from lab.trials.faults.worker_pool import Worker, WorkerPool
from lab.wording import cut

CHANGES = ("create", "truncate", "write", "rename", "link", "unlink", "mkdir", "fsync", "sync")
LOCKING = ("lock", "share", "unlock")
NAMING = ("create", "mkdir", "link")  # each fails if the name exists, and so can serve as a lock
CLAIMS = ("lock", "share", *NAMING)
TICK_S = 0.005
SPINS = 20  # asking so often for the same lock is waiting, even without sleep
GIVE_UP_S = 600
SETTLE_S = 2  # for which a process that never sleeps is waited for
ANSWER_S = 0.5  # for which an idle server is expected to answer, since some requests have no answer
NO_ANSWER = "no answer"

_decoder = msgspec.json.Decoder(float_hook=Decimal)


class Point(NamedTuple):
    step: str  # start, work, lock, request, one of CHANGES, or acknowledgement
    name: str = ""  # of the file, or the request's first words; less what differs from run to run
    futile: bool = False  # it makes what already exists, so it fails whatever the disk does
    server: str | None = None  # that the request is for, or that makes the call. A subject's only server has no name.

    def __str__(self) -> str:
        whose = f"{self.server or 'the server'}'s " * self.is_servers_call
        return f"before {whose}{self.step} {self.name}".strip()

    @property
    def is_servers_call(self) -> bool:
        return self.server is not None and self.step != "request"

    @property
    def is_inner(self) -> bool:
        return self.step not in ("start", "acknowledgement")

    def can_fail(self, error: int) -> bool:
        frees_space = self.step in ("unlink", "truncate")
        return self.step in CHANGES[:-1] and not self.futile and not (frees_space and error == errno.ENOSPC)


START, ACKNOWLEDGEMENT = Point("start"), Point("acknowledgement")


def safeguard(earlier: Point, point: Point) -> str | None:
    """The name of a sync or lock, by which a mutant of the subject goes without it."""
    if point.step in ("fsync", "sync"):
        return " ".join(
            re.sub(r"[\d/]+", "*", f"{point.step} {point.name} after {earlier.step} {earlier.name}").split()
        )
    return f"lock {point.name}" if point.step == "lock" else None


class HeldCall(NamedTuple):
    worker: Worker
    call: Syscall


@dataclass(eq=False)
class Task:
    """A request to a worker. While `standing` it is at the last of its `points`; only a writer has any in between."""

    worker: Worker
    request: dict[str, Any]
    points: list[Point] = field(default_factory=lambda: [START])
    standing: bool = True
    held: deque[HeldCall | Link] = field(default_factory=deque)  # from all its threads; it stands at the first
    value: Any = None
    error: str | None = None
    answered: bool = False
    began: float = field(default_factory=time.monotonic)
    failing: int = 0  # the error that each further call gets, if it can
    quota_bytes: int | None = None
    over_quota: bool = False
    sync_failed: bool = False
    ever_locked: bool = False
    last: Syscall | None = None
    spins: int = 0  # equal claims in a row
    claims: Counter[Syscall] = field(default_factory=Counter)  # locks, and names that existed, since its last change
    made: set[str] = field(default_factory=set)  # paths
    threads: set[int] = field(default_factory=set)  # of a server, that have made a call

    @property
    def midway(self) -> bool:
        """Stopped where it may hold a lock."""
        return self.standing and self.points[-1].is_inner


class Supervisor:
    def __init__(self, pool: WorkerPool, place: Path, disk: Disk | None = None) -> None:
        self.pool, self.place, self.disk = pool, str(place), disk
        self.patience_s, self.ignored = pool.adapter.patience, pool.adapter.without
        self.template: str | None = None  # the folder of which the place is a copy
        self.tasks: dict[Worker, Task | None] = {}  # each worker that has served this trial
        self.named: set[str] = set()  # every file name that a call has used
        self.blind: str | None = None  # why the trial cannot be trusted
        self.gave_way = False  # a paused writer was let go without proof that another waited for it
        self.relay = Relay(self._sort_request)
        self.servers: dict[str, Task] = {}  # those that run
        self.late: dict[Link, Callable[[], None]] = {}  # requests that have yet to arrive, and whom to tell then

    def ports(self, worker: Worker) -> dict[str, int]:
        return {port_name(name): self.relay.port(worker, name) for name in self.pool.adapter.servers}

    def assign(self, request: dict[str, Any], *, worker: Worker | None = None) -> Task:
        """A task that stands before its start."""
        worker = worker or self.pool.take()
        if worker in self.pool.idle:
            self.pool.idle.remove(worker)
        task = self.tasks[worker] = Task(worker, request | {"ports": self.ports(worker)})
        return task

    def dismiss(self, task: Task) -> None:
        """Free the worker of a task that has its answer."""
        if task.worker in self.tasks:
            self.tasks[task.worker] = None
            self.pool.idle.append(task.worker)
            self._lift_quota(task)

    def _lift_quota(self, task: Task) -> None:
        if task.quota_bytes is not None:
            serving = (pid for server in self.servers.values() for pid in server.worker.processes())
            for pid in (task.worker.pid, *serving):
                _limit_files(pid, None)

    def kill(self, worker: Worker) -> str:
        task, cause = self.tasks.pop(worker), self.pool.kill(worker)
        while task and task.held:
            if isinstance(held := task.held.popleft(), Link):
                held.close()
            else:  # a server goes on with what it was asked
                self._let_through(None, *held)
        return cause

    def release(self, task: Task, error: int = 0) -> None:
        """Let a task go on from its point, with the call there failing if `error` is given."""
        task.standing = False
        if task.points[-1] is START:
            task.began = time.monotonic()
            with suppress(OSError):  # a worker that has died is found so when it is polled
                task.worker.line.sendall(msgspec.json.encode(task.request, enc_hook=str) + b"\n")
        else:
            self._pass_first(task, error)
        self._advance(task)

    def _pass_first(self, task: Task, error: int = 0) -> None:
        held = task.held.popleft()
        if isinstance(held, HeldCall):
            self._let_through(task, *held, error)
        elif held not in self.late:
            held.let_through()

    def break_connection(self, task: Task, fault: str, on_arrival: Callable[[], None]) -> None:
        """At the request where a task stands. Its client cannot tell the three faults apart."""
        link = task.held[0]
        assert isinstance(link, Link)
        self.settle(task.worker)  # so that it has sent the whole request
        if fault == "lose-request":
            return link.close()
        if fault == "lose-answer":
            return self._carry_out(link)
        link.cut_client()
        link.client_done, self.late[link] = False, on_arrival
        return None

    def deliver_late(self) -> None:
        while self.late:
            link, on_arrival = self.late.popitem()
            self._carry_out(link)
            on_arrival()

    def _carry_out(self, link: Link) -> None:
        """Give the server a request, and hang up in place of its answer."""
        link.muted, deadline = True, time.monotonic() + ANSWER_S
        link.let_through()
        while link.unanswered and time.monotonic() < deadline:
            self.poll(TICK_S)
        self.settle(*(server.worker for server in self.servers.values()))
        link.close()

    def settle(self, *workers: Worker) -> None:
        """Wait until these have nothing to do."""
        deadline = time.monotonic() + SETTLE_S
        while time.monotonic() < deadline:
            if not self.poll(TICK_S) and all(worker.asleep() for worker in workers) and not self.poll(0):
                return

    def reach(self, task: Task, deadline: float | None = None) -> bool:
        """Wait until a task stands at its next point. False if the deadline came, or it waits for a paused writer."""
        waited, checked, spins = 0.0, time.monotonic(), task.spins
        while not task.standing:
            paused = [other for other in self.tasks.values() if other and other.midway]
            tick = TICK_S if paused or self.late else 10 * TICK_S
            quiet = not self.poll(max(0, min(tick, deadline - time.monotonic())) if deadline else tick)
            now = time.monotonic()
            if task.standing or (deadline and now >= deadline):
                break
            awaited = [self.servers[name].worker for name in self.relay.awaited_by(task.worker) & self.servers.keys()]
            asleep = quiet and all(worker.asleep() for worker in (task.worker, *awaited))
            if asleep or task.spins > max(spins, SPINS):
                waited += min(now - checked, 2 * tick)
            checked, spins = now, task.spins
            keeps_asking = task.spins > SPINS and task.last and task.last.step == "request"
            is_held_up = keeps_asking or (awaited and asleep and waited > 4 * TICK_S and not self.poll(0))
            if is_held_up and self.late:
                self.deliver_late()
            elif any(is_held_up or self._waits_for(task, other, asleep=asleep) for other in paused):
                break
            if paused and waited > (tick if self.gave_way else self.patience_s):
                self.gave_way = True
                break
            if waited > self.patience_s:
                self._abandon(task, f"{NO_ANSWER} after waiting for {self.patience_s:g} s")
            self._give_up_if_endless(task)
        self._give_up_if_endless(task)
        return task.standing

    def _waits_for(self, task: Task, paused: Task, *, asleep: bool) -> bool:
        """A name must have been asked for again, since `mkdir -p` also asks once for one that exists."""
        tries = {claim: count for claim, count in task.claims.items() if asleep or count % SPINS == 0}
        names = {claim.path for claim, count in tries.items() if claim.step in NAMING and count > 1}
        return (
            any(map(os.path.lexists, names & paused.made))
            or paused.worker.locks_out([claim for claim in tries if claim.step in LOCKING])
            or (asleep and task.worker.waits_on_a_mutex_in(self.place))
        )

    def reach_any(self, tasks: list[Task]) -> None:
        """Wait until one of these stands at a point, or for a moment. If all are waiting, wait for the first alone."""
        if tasks and not any(task.standing for task in tasks):
            quiet = not self.poll(10 * TICK_S)
            if all(task.spins > SPINS or (quiet and task.worker.asleep()) for task in tasks):
                self.reach(tasks[0])
            self._give_up_if_endless(tasks[0])

    def _give_up_if_endless(self, task: Task) -> None:
        if not task.answered and time.monotonic() - task.began > GIVE_UP_S:
            self.blind = f"an operation was still at work after {GIVE_UP_S} s"
            self._abandon(task, NO_ANSWER)

    def arrive(self, task: Task, deadline: float | None = None) -> bool:
        """Like `reach`, but a paused writer that is in the way goes on, until it next asks for a lock.

        Any request may be for a server's lock, so it also stops after one of those, then after two, then four.
        """
        stride = 1
        while not self.reach(task, deadline):
            if deadline and time.monotonic() >= deadline:
                return False
            for other in [other for other in self.tasks.values() if other and other.midway]:
                self.release(other)
                requests = 0
                while self.reach(other) and other.midway and other.points[-1].step != "lock":
                    if (requests := requests + (other.points[-1].step == "request")) == stride:
                        break
                    self.release(other)
            stride *= 2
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
        poll, sources, pumps = select.poll(), dict[int, Worker](), dict[int, Callable[[], None]]()
        for descriptor, events, pumps[descriptor] in self.relay.sources():
            poll.register(descriptor, events)
        for worker in self.tasks:
            if worker.listener:
                sources[worker.listener.descriptor] = worker
            if not self._has_held_request(worker):
                sources[worker.line.fileno()] = worker
        for descriptor in sources:
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(timeout_s * 1000)
        for descriptor, events in ready:
            if descriptor in pumps:
                pumps[descriptor]()
                continue
            if (worker := sources[descriptor]) not in self.tasks:
                continue
            if descriptor == worker.line.fileno():
                self._hear(worker)
            elif events & select.POLLIN and worker.listener and (call := worker.listener.receive()):
                self._sort(worker, call)
        return bool(ready)

    def _has_held_request(self, worker: Worker) -> bool:
        """A client need not wait for an answer. It is heard to be done only once its last request has been a point."""
        task = self.tasks[worker]
        return task is not None and any(isinstance(held, Link) for held in task.held)

    def _hear(self, worker: Worker) -> None:
        if self._has_held_request(worker):
            return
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
        task.error = error and cut(" ".join(error.replace(f"{Path(self.place).parent}/", "").split()), 300)
        while task.held:  # left by threads or processes that it did not wait for
            self._pass_first(task)
        task.points.append(ACKNOWLEDGEMENT)
        task.standing = True

    def _inside(self, call: Syscall) -> bool:
        return call.step in ("work", "sync") or any(_within(path, self.place) for path in (call.path, call.source))

    def _sort(self, worker: Worker, call: Syscall) -> None:
        task, inside = self.tasks[worker], self._inside(call)
        self.blind = call.unseen or self.blind
        self.named.add(call.path.rpartition("/")[2])
        if self.template and call.step in (*CHANGES, "open") and _within(call.path, self.template):
            self.blind = "the subject wrote to the folder in which `prepare` ran, whose path it must have stored"
            return self._let_through(task, worker, call, errno.EROFS)
        if call.step == "connect" and task and task.request["operation"] != "run":
            self._check_route(call.path)
        if (server := self._server_in(worker)) is not None and task:
            task.threads.add(call.thread)
            if inside and call.step in CHANGES:
                task = self._client_of(server) or task
        if task and not task.answered and (inside or call.step in (*LOCKING, *NAMING)):
            self._check_quota(task)
            self._count_claim(task, call, inside=inside)
            if task.request["writes"] and inside and call.step in (*CHANGES, "lock", "work"):
                task.held.append(HeldCall(worker, call))
                return self._advance(task)
        self._let_through(task, worker, call)

    def _server_in(self, worker: Worker) -> str | None:
        return next((name for name, server in self.servers.items() if server.worker is worker), None)

    def _client_of(self, server: str) -> Task | None:
        """The writer for which a server is at work."""
        writers = (task for task in self.tasks.values() if task and task.request["writes"] and not task.standing)
        return next((task for task in writers if server in self.relay.awaited_by(task.worker)), None)

    def _check_route(self, address: str) -> None:
        own_ports = {str(listener.getsockname()[1]) for listener in self.relay.listeners.values()}
        could_be_a_server = address not in own_ports and (address.isdigit() or os.path.lexists(address))
        if could_be_a_server and any(address in server.worker.addresses() for server in self.servers.values()):
            self.blind = "a client bypassed the bench: it reached its server by another way than 127.0.0.1:{port}"

    def _sort_request(self, link: Link) -> None:
        if not (task := self.tasks.get(link.worker)) or task.answered:
            return link.let_through()
        asked = Syscall(0, 0, "request", str(hash(bytes(link.request))))
        task.spins, task.last = task.spins + 1 if asked == task.last else 0, asked
        if not task.request["writes"] or task.spins > SPINS:
            return link.let_through()
        task.held.append(link)
        return self._advance(task)

    def _count_claim(self, task: Task, call: Syscall, *, inside: bool) -> None:
        repeats = task.last and call.step in CLAIMS and (call.step, call.path) == (task.last.step, task.last.path)
        task.spins, task.last = task.spins + 1 if repeats else 0, call
        task.ever_locked |= call.step in CLAIMS and (inside or call.step in LOCKING)
        if call.step in ("lock", "share") or (call.step in NAMING and self._point(call).futile):
            task.claims[Syscall(0, 0, call.step, call.path, span=call.span, exclusive=call.exclusive)] += 1
        elif inside and call.step in CHANGES:  # each try at a link comes with a new file to link
            task.claims = Counter({claim: count for claim, count in task.claims.items() if claim.step == "link"})

    def _advance(self, task: Task) -> None:
        """Stand at the first held call. Trying again for the same lock is no new point."""
        while task.held and not task.standing:
            if isinstance(held := task.held[0], Link):
                point = Point("request", opening(bytes(held.request)), server=held.server)
            else:
                point = self._point(held.call)._replace(server=self._server_in(held.worker))
            if point == task.points[-1] and (point.step == "lock" or point.futile):
                self._pass_first(task)
            else:
                task.points.append(point)
                task.standing = True

    def _point(self, call: Syscall) -> Point:
        name = generic(call.path.rpartition("/")[2])
        exists = call.step in NAMING and os.path.lexists(call.path)
        return Point(call.step, name, exists and not (call.step == "create" and Path(call.path).is_dir()))

    def _let_through(self, task: Task | None, worker: Worker, call: Syscall, error: int = 0) -> None:
        if worker not in self.tasks or not worker.listener:
            return
        inside = self._inside(call)
        if task and task.failing and inside and self._point(call).can_fail(task.failing):
            error = task.failing
        if task and task.quota_bytes is not None and call.step in ("write", "truncate"):
            _limit_files(call.thread, task.quota_bytes if inside else None)
        if task and call.step in NAMING and not error and not os.path.lexists(call.path):
            task.made.add(call.path)
        ignored = not error and inside and self._is_ignored(task, call)
        if self.disk and not ignored:
            with suppress(OSError):  # its thread has gone, or it will fail by itself
                self._tell_disk(self.disk, task, call, error)
        worker.listener.answer(call, error, ignored=ignored)

    def _is_ignored(self, task: Task | None, call: Syscall) -> bool:
        if not self.ignored:
            return False
        if call.step in LOCKING:
            return self.ignored == safeguard(START, self._point(call)._replace(step="lock"))
        stands_here = task and task.points[-1]._replace(server=None) == self._point(call)
        return bool(task and stands_here and self.ignored == safeguard(*task.points[-2:]))

    def _tell_disk(self, disk: Disk, task: Task | None, call: Syscall, error: int) -> None:
        """Calls outside the place count too: a file may be synced in a temporary folder, and then moved in."""
        handle = Path(call.handle)
        if call.step == "fsync" and error and task:
            task.sync_failed = True
            disk.sync_failed(handle, call.span)
        elif error or not (call.path.startswith("/") or call.step == "sync"):
            return
        elif call.step == "sync":
            disk.flush(even_dropped=False)
        elif call.step == "fsync":
            if call.span and not (task and task.sync_failed):  # writes to a mapping are unseen: a retry is believed
                disk.writing(handle, call.span)
            disk.synced(handle, call.span)
        elif call.step in ("write", "truncate"):
            span, through = syscalls.extent(call)
            disk.writing(handle, span, through=through)
        elif call.step in CHANGES:
            disk.changing(call.step, *map(Path, filter(None, (call.source, call.path))))

    def _check_quota(self, task: Task) -> None:
        if task.quota_bytes is not None and task.last and task.last.step == "write":
            with suppress(OSError):
                task.over_quota |= Path(task.last.path).stat().st_size >= task.quota_bytes


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _limit_files(process: int, size_bytes: int | None) -> None:
    """Set before each write, so that the kernel cuts short only those in the trial's place."""
    usual, highest = resource.getrlimit(resource.RLIMIT_FSIZE)
    with suppress(ProcessLookupError, PermissionError):
        resource.prlimit(process, resource.RLIMIT_FSIZE, (usual if size_bytes is None else size_bytes, highest))
