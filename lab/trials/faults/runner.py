"""Trials run in processes of their own, so that each can answer system calls at once and adopt what its subject leaves.

A runner serves one subject and one thread at a time. It is kept for the next trial, and ends with its caller at the
latest.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple

import msgspec

from lab.errors import LabError
from lab.trials.faults import adapter, host
from lab.trials.faults.adapter import Adapter, Description
from lab.trials.faults.history import Happening, History, Readout
from lab.trials.faults.power import STRICT, Leniency
from lab.trials.faults.schedule import Schedule
from lab.trials.faults.servers import free_port
from lab.trials.faults.supervisor import Supervisor
from lab.trials.faults.trial import Order, Proceedings, Trial, hand_over, unfit
from lab.trials.faults.worker_pool import WorkerPool

MEMORY = Path("/dev/shm")  # the power model needs no real fsync, and memory makes a trial several times cheaper
ROOM_BYTES = 256 * 2**20

Options = Mapping[str, str] | None


class Runner(NamedTuple):
    process: subprocess.Popen[bytes]
    line: Connection

    @classmethod
    def start(cls, subject: Adapter) -> "Runner":
        if not os.access(folder := trials_folder(), os.W_OK):
            raise LabError(f"trials cannot run in {folder}; set LAB_TRIALS_DIR to a folder that you may write")
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        runner = cls(process, Connection(ours.detach()))
        runner.line.send(subject)
        return runner

    def close(self) -> None:
        self.line.close()
        self.process.wait()


_resting: dict[tuple[str, Path], list[Runner]] = {}
_templates: dict[tuple[str, Path], TemporaryDirectory[str] | None] = {}
_preparing = threading.Lock()


def trials_folder() -> Path:
    """Memory, unless it is short of room or runs no programs, as in Docker."""
    fit = (folder for folder in [MEMORY] if os.access(folder, os.W_OK) and not unfit(folder, ROOM_BYTES))
    return Path(os.environ.get("LAB_TRIALS_DIR") or next(fit, gettempdir())).resolve()


def _template(subject: str, contract: bytes) -> Path | None:
    """What the subject's `prepare` leaves. It runs once, until the subject is dismissed."""
    with _preparing:
        if (key := (subject, Path.cwd())) not in _templates:
            settings, made = adapter.resolve(subject), None
            if settings.prepare:
                made = TemporaryDirectory(prefix="lab-prepared-", dir=trials_folder())
                paths = {"place": Path(made.name, "place"), "contract": Path(made.name, "contract.toml")}
                paths["place"].mkdir()
                paths["contract"].write_bytes(contract)
                hand_over(settings, [Path(made.name)], [paths["place"]])
                ports = {adapter.port_name(name): free_port() for name in settings.servers}
                settings.run(host.filled(settings.prepare, paths | ports), **settings.owner())
            _templates[key] = made
        return Path(made.name, "place") if (made := _templates[key]) else None


def describe(subject: str) -> Description:
    description: Description = _ask(subject, None)
    return description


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
    template = _template(subject, files[CONTRACT])
    order = Order(schedule, dict(options or {}), needed, workload.suffix, amounts, template, leniency, fresh)
    result: Proceedings = _ask(subject, order)
    about = subject, schedule.origin, str(schedule), schedule.seed, list(description.promises)
    return History(*about, workload, list(map(_sharing, result.entries)), schedule.supply), result


def dismiss(subject: str) -> None:
    """End a subject's resting runners. The next trial then imports its code afresh."""
    for runner in _resting.pop((subject, Path.cwd()), []):
        runner.close()
    if template := _templates.pop((subject, Path.cwd()), None):
        template.cleanup()


def _sharing(entry: Happening) -> Happening:
    reading = entry.reading and Readout.of(msgspec.structs.asdict(entry.reading), lambda output: output.shared())
    return msgspec.structs.replace(entry, reading=reading)


def _ask(subject: str, order: Order | None) -> Any:
    shelf = _resting.setdefault((subject, Path.cwd()), [])
    try:
        runner = shelf.pop()
    except IndexError:
        runner = Runner.start(adapter.resolve(subject))
    try:
        runner.line.send(order)
        answer = runner.line.recv()
    except BaseException as error:
        runner.close()
        if isinstance(error, EOFError | OSError):
            raise LabError(f"the process that ran the trials of {subject} has ended") from None
        raise
    if isinstance(answer, str):
        runner.close()
        raise LabError(f"subject {subject} cannot be used. {answer}")
    shelf.append(runner)
    return answer


def serve(descriptor: int) -> None:
    """Answers None with the subject's description, and an order with its proceedings. Text is a refusal."""
    line = Connection(descriptor)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # its workers and servers must not be left behind
        signal.signal(ending, signal.default_int_handler)
    with suppress(ValueError):  # the power model holds every file open
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        suppress(EOFError, ConnectionError, KeyboardInterrupt),
        TemporaryDirectory(prefix="lab-trials-", dir=trials_folder(), ignore_cleanup_errors=True) as temporary,
    ):
        subject, scratch = line.recv(), Path(temporary).resolve()
        with closing(WorkerPool(subject, scratch)) as pool:
            try:
                with closing((supervisor := Supervisor(pool, scratch / "no" / "place")).relay):
                    asked = supervisor.ask({"operation": "describe"})
                if asked.error:
                    raise LabError(asked.error)
                description = adapter.described(asked.value, subject)
                while True:
                    order = line.recv()
                    line.send(_run(order, description, pool, scratch) if order else description)
            except (LabError, OSError) as error:
                line.send(str(error) if isinstance(error, LabError) else f"{unfit(scratch) or error}")
                line.poll(None)


def _run(order: Order, description: Description, pool: WorkerPool, scratch: Path) -> Proceedings:
    with TemporaryDirectory(prefix="lab-trial-", dir=scratch, ignore_cleanup_errors=True) as folder:
        return Trial(order, description, pool, Path(folder)).run()
