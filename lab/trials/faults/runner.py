"""Trials run in processes of their own, so that each can answer system calls at once and adopt what its subject leaves.

A runner serves one subject and one thread at a time. It is kept for the next trial. All that it makes is its own to
remove, which it does when its caller hangs up, however that caller ends.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import TypeVar, cast

from lab.errors import LabError
from lab.trials.faults import adapter, host
from lab.trials.faults.adapter import Description
from lab.trials.faults.history import History
from lab.trials.faults.power import STRICT, Leniency
from lab.trials.faults.schedule import Schedule
from lab.trials.faults.servers import free_port
from lab.trials.faults.supervisor import Supervisor
from lab.trials.faults.trial import Order, Proceedings, Trial, hand_over, unfit
from lab.trials.faults.worker_pool import WorkerPool

MEMORY = Path("/dev/shm")  # the power model needs no real fsync, and memory makes a trial several times cheaper
ROOM_BYTES = 256 * 2**20
ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

T = TypeVar("T")
Options = Mapping[str, str] | None
Runner = tuple[subprocess.Popen[bytes], Connection]


def trials_folder() -> Path:
    """Memory, unless it is short of room or runs no programs, as in Docker."""
    fit = (folder for folder in [MEMORY] if os.access(folder, os.W_OK) and not unfit(folder, ROOM_BYTES))
    return Path(os.environ.get("LAB_TRIALS_DIR") or next(fit, gettempdir())).resolve()


class Runners:
    """One subject's runners, until it is dismissed."""

    def __init__(self, subject: str) -> None:
        self.subject, self.adapter = subject, adapter.resolve(subject)
        self.resting: list[Runner] = []
        self.template: Path | None = None  # what the subject's `prepare` left
        weakref.finalize(self, _hang_up, self.resting)
        self.description = self.ask(_describe)

    def ask(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function(pool, *arguments)` in a runner."""
        try:
            process, line = self.resting.pop()
        except IndexError:
            process, line = self._start()
        try:
            line.send((function, arguments))
            if isinstance(answer := line.recv(), str):
                raise LabError(f"subject {self.subject} cannot be used. {answer}")
        except BaseException as error:
            _hang_up([(process, line)])
            dismiss(self.subject)  # the template may have been this runner's
            if isinstance(error, EOFError | OSError):
                raise LabError(f"the process that ran the trials of {self.subject} has ended") from None
            raise
        self.resting.append((process, line))
        return cast(T, answer)

    def _start(self) -> Runner:
        if not os.access(folder := trials_folder(), os.W_OK):
            raise LabError(f"trials cannot run in {folder}; set LAB_TRIALS_DIR to a folder that you may write")
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        (line := Connection(ours.detach())).send(self.adapter)
        return process, line


_runners: dict[tuple[str, Path], Runners] = {}
_setting_up = threading.Lock()


def _runners_of(subject: str, contract: bytes | None = None) -> Runners:
    """Given a trial's contract, the subject's `prepare` runs too, unless it has."""
    with _setting_up:
        key = subject, Path.cwd()
        runners = _runners[key] = _runners.get(key) or Runners(subject)
        if contract and runners.adapter.prepare and not runners.template:
            runners.template = runners.ask(_prepare, contract)
        return runners


def _hang_up(runners: list[Runner]) -> None:
    while runners:
        process, line = runners.pop()
        line.close()
        process.wait()


def describe(subject: str) -> Description:
    return _runners_of(subject).description


def perform(
    subject: str, schedule: Schedule, options: Options = None, leniency: Leniency = STRICT, *, fresh: bool = False
) -> tuple[History, Proceedings]:
    """If `fresh`, no process has served an earlier trial, as under `lab trial`."""
    from lab.trials.faults.workload import CONTRACT, deliveries  # a runner itself has no need of numpy

    description, (files, workload) = describe(subject), deliveries(schedule.seed, schedule.supply)
    if lacking := description.lacks(schedule):
        raise LabError(f"subject {subject} cannot run this schedule: {lacking}")
    if absent := sorted(schedule.files - workload.events.keys()):
        raise LabError(f"none of your files can be `{absent[0]}`; they are {', '.join(workload.events)}")
    needed = {name: files[name] for name in files if name == CONTRACT or name.partition(".")[0] in schedule.files}
    amounts: dict[str, object] = {name: events[0][2] for name, events in workload.events.items() if events}
    runners = _runners_of(subject, files[CONTRACT])
    order = Order(schedule, dict(options or {}), needed, workload.suffix, amounts, runners.template, leniency, fresh)
    result = runners.ask(_try, order, description)
    about = subject, schedule.origin, str(schedule), schedule.seed, list(description.promises)
    return History(*about, workload, result.entries, schedule.supply), result


def dismiss(subject: str) -> None:
    """End a subject's resting runners. The next trial then imports its code afresh."""
    if runners := _runners.pop((subject, Path.cwd()), None):
        _hang_up(runners.resting)


def serve(descriptor: int) -> None:
    """A runner's life. It answers each call with its result, or with text that says why there is none."""
    line = Connection(descriptor)
    for ending in ENDINGS:  # its workers and servers must not be left behind
        signal.signal(ending, signal.default_int_handler)
    with suppress(ValueError):  # the power model holds every file open
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        suppress(EOFError, ConnectionError, KeyboardInterrupt),
        TemporaryDirectory(prefix="lab-trials-", dir=trials_folder(), ignore_cleanup_errors=True) as scratch,
        closing(WorkerPool(line.recv(), Path(scratch).resolve())) as pool,
    ):
        try:
            while True:
                line.send(_answer(pool, *line.recv()))
        finally:  # a notebook's kernel signals again and again, which would cut the tidying short
            signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)


def _answer(pool: WorkerPool, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return function(pool, *arguments)
    except (LabError, OSError) as error:
        return str(error) if isinstance(error, LabError) else f"{unfit(pool.scratch) or error}"


def _describe(pool: WorkerPool) -> Description:
    with closing((supervisor := Supervisor(pool, pool.scratch / "no" / "place")).relay):
        asked = supervisor.ask({"operation": "describe"})
    if asked.error:
        raise LabError(asked.error)
    return adapter.described(asked.value, pool.adapter)


def _prepare(pool: WorkerPool, contract: bytes) -> Path:
    subject, folder = pool.adapter, pool.scratch / "prepared"
    paths = {"place": folder / "place", "contract": folder / "contract.toml"}
    paths["place"].mkdir(parents=True)
    paths["contract"].write_bytes(contract)
    hand_over(subject, [pool.scratch, folder], [paths["place"]])
    ports = {adapter.port_name(name): free_port() for name in subject.servers}
    subject.run(host.filled(subject.prepare, paths | ports), **subject.owner())
    return paths["place"]


def _try(pool: WorkerPool, order: Order, description: Description) -> Proceedings:
    with TemporaryDirectory(prefix="lab-trial-", dir=pool.scratch, ignore_cleanup_errors=True) as folder:
        return Trial(order, description, pool, Path(folder)).run()
