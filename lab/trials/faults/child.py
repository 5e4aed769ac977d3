"""The fork server and its children. A child runs a subject's operations and asks the bench's leave at every point.

The server imports the subject once and never runs it, so no thread pool exists when it forks.
"""

import gc
import os
import resource
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lab.trials.faults.steps import Point, Steps
from lab.trials.subjects import protocol


class Call(NamedTuple):
    subject: str
    options: dict[str, str]
    place: Path
    operation: str
    arguments: tuple[Any, ...] = ()
    session: int | None = None  # calls of one session share an instance; None is for readers, who pass no points
    quota_bytes: int | None = None
    environment: dict[str, str] | None = None


class Done(NamedTuple):
    value: Any = None
    error: str | None = None


class Worker:
    def __init__(self, line: Connection) -> None:
        self.line = line
        self.turn = threading.Lock()
        self.steps: Steps | None = None
        self.instances: dict[tuple[Path, int | None], Any] = {}

    def gate(self, point: Point) -> int:
        with self.turn:
            try:
                self.line.send(point)
                return int(self.line.recv())
            except (EOFError, OSError):
                os._exit(1)

    def serve(self) -> NoReturn:
        with suppress(EOFError, OSError):
            while True:
                call = self.line.recv()
                if call.session is not None:
                    self.gate(Point("before", "start"))
                done = self.attempt(call)
                if call.session is not None and done.error is None:
                    self.gate(Point("before", "acknowledgement"))
                self.line.send(done)
        os._exit(0)

    def attempt(self, call: Call) -> Done:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            os.environ.update(call.environment or {})
            if call.quota_bytes is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (call.quota_bytes, limits[1]))
            return Done(self.perform(call))
        except BaseException as error:  # a panic in native code is no Exception
            message = str(error).replace(f"{call.place.parent}/", "").strip()
            return Done(error=f"{type(error).__name__}: {message}"[:300])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            if self.steps:
                self.steps.root = None

    def perform(self, call: Call) -> Any:
        subject = protocol.load(call.subject)
        if call.operation == "describe":
            return protocol.describe(subject)
        if getattr(subject, "stepped", False):
            self.steps = self.steps or Steps(self.gate)
            self.steps.root = None if call.session is None else str(call.place)
            if marker := getattr(subject, "works_in", None):
                self.steps.mark(marker)
        if call.session is None:
            return getattr(subject(call.place, **call.options), call.operation)(*call.arguments)
        # A writer lives on between operations, so that whatever it remembers after an error is on trial too.
        key = call.place, call.session
        if key not in self.instances:
            self.instances = {key: subject(call.place, **call.options)}
        return getattr(self.instances[key], call.operation)(*call.arguments)


def serve(line: Connection, subject: str) -> None:
    """Answers 0 with a new child's id, given a socket for it, and a child's id with how that child ended."""
    with suppress(Exception):  # the first child fails likewise, and can say why
        for module in getattr(protocol.load(subject), "preload", ()):
            import_module(module)
    gc.freeze()
    sockets = socket.socket(fileno=os.dup(line.fileno()))
    with suppress(EOFError, OSError):
        while True:
            if child := line.recv():
                line.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                continue
            (descriptor,) = socket.recv_fds(sockets, 1, 1)[1]
            if not (child := os.fork()):
                os.setpgid(0, 0)
                line.close()
                sockets.close()
                os.set_inheritable(descriptor, True)
                Worker(Connection(descriptor)).serve()
            os.close(descriptor)
            line.send(child)


def main() -> None:
    serve(Connection(int(sys.argv[1])), sys.argv[2])
