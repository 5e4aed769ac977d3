"""The bench's end of a fork server: children that can be told to act, and killed."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from lab.errors import LabError
from lab.trials.faults.child import Call, Done

PATIENCE_S = 60
SINGLE_THREADED = {
    **dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1"),
    **dict.fromkeys(("_RJEM_MALLOC_CONF", "JE_ARROW_MALLOC_CONF"), "background_thread:false"),
}


class Child:
    def __init__(self, pid: int, line: Connection) -> None:
        self.pid = pid
        self.line = line


class Nursery:
    """Children are reused until a fault takes them, because a fresh one costs more than a whole operation."""

    def __init__(self, subject: str) -> None:
        self.socket, theirs = socket.socketpair()
        # A trial must not report to the collectors that the user has set up for real work.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "OPENLINEAGE_"))
        }
        with theirs:
            start = "from lab.trials.faults.child import main; main()"
            self.server = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), subject],
                pass_fds=[theirs.fileno()],
                env=inherited | SINGLE_THREADED,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("LAB_DEBUG") else subprocess.DEVNULL,
                start_new_session=True,
            )
        self.line = Connection(os.dup(self.socket.fileno()))
        self.living: list[Child] = []
        self.idle: list[Child] = []

    def fork(self) -> Child:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.line.send(0)
                socket.send_fds(self.socket, [b"."], [theirs.fileno()])
                child = Child(self.line.recv(), Connection(ours.detach()))
            except (EOFError, OSError):
                raise LabError("the subject's process ended as it was imported; LAB_DEBUG=1 shows its output") from None
        self.living.append(child)
        return child

    def take(self) -> Child:
        return self.idle.pop() if self.idle else self.fork()

    def kill(self, child: Child) -> str:
        """SIGKILL a child with all that it started, and say what the kernel gave as the cause of its end."""
        self.living.remove(child)
        for send in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                send(child.pid, signal.SIGKILL)
        # Commands inherit the line, so its end shows that they are gone too, and their locks with them.
        with child.line, suppress(EOFError, OSError):
            while child.line.poll(PATIENCE_S):
                child.line.recv_bytes()
        self.line.send(child.pid)
        status = self.line.recv()
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def ask(self, call: Call) -> Done:
        """Run a call that passes no points."""
        child = self.take()
        child.line.send(call)
        try:
            if not child.line.poll(PATIENCE_S):
                self.kill(child)
                return Done(error=f"no answer in {PATIENCE_S} s")
            done: Done = child.line.recv()
        except (EOFError, OSError):
            return Done(error=f"ended by {self.kill(child)}")
        self.idle.append(child)
        return done

    def close(self) -> None:
        for child in list(self.living):
            self.kill(child)
        self.line.close()
        self.socket.close()
        self.server.kill()
        self.server.wait()


_resting: dict[str, list[Nursery]] = {}


@contextmanager
def borrowed(subject: str) -> Iterator[Nursery]:
    """A fork server for one thread's use. It is kept for the next trial, and ends with this process at the latest."""
    shelf = _resting.setdefault(subject, [])
    try:
        nursery = shelf.pop()
    except IndexError:
        nursery = Nursery(subject)
    try:
        yield nursery
    except BaseException:
        with suppress(EOFError, OSError):
            nursery.close()
        raise
    shelf.append(nursery)


def dismiss(subject: str) -> None:
    """End a subject's resting fork servers. The next trial then imports its code afresh."""
    for nursery in _resting.pop(subject, []):
        nursery.close()
