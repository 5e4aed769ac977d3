"""The bench's end of a host: workers that can be asked to act, watched, and killed with all that they started."""

import ctypes
import os
import platform
import select
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from lab.errors import LabError
from lab.trials.faults import host, syscalls
from lab.trials.faults.adapter import Adapter

SINGLE_THREADED = {
    **dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1"),
    **dict.fromkeys(("_RJEM_MALLOC_CONF", "JE_ARROW_MALLOC_CONF"), "background_thread:false"),
}


class Worker:
    """A process that runs one operation at a time. It has no listener where system calls cannot be watched."""

    def __init__(self, pid: int, line: socket.socket, listener: syscalls.Listener | None) -> None:
        self.pid, self.line, self.listener = pid, line, listener
        self.answers = line.makefile("rb")

    def processes(self) -> Iterator[int]:
        yield self.pid
        yield from (child.pid for child in psutil.Process(self.pid).children(recursive=True))  # slow, so it comes last

    def threads(self) -> Iterator[Path]:
        return (thread for pid in self.processes() for thread in Path(f"/proc/{pid}/task").iterdir())

    def asleep(self) -> bool:
        """Whether no thread of it, or of its children, wants a processor. One that is only starved is awake."""
        with suppress(OSError, psutil.Error):  # one of them has just ended
            states = ((thread / "stat").read_bytes().rpartition(b") ")[2][:1] for thread in self.threads())
            return not any(state in b"RD" for state in states)
        return False

    def addresses(self) -> set[str]:
        """The ports and the paths of the sockets at which it listens."""
        found = set()
        for pid in self.processes():
            with suppress(psutil.Error):
                for each in psutil.Process(pid).net_connections("all"):
                    if each.status == psutil.CONN_LISTEN or each.family == socket.AF_UNIX:
                        found.add(str(getattr(each.laddr, "port", None) or os.path.realpath(str(each.laddr))))
        return found

    def locks_out(self, claims: list[syscalls.Syscall]) -> bool:
        with suppress(OSError, psutil.Error):
            return bool(claims) and any(syscalls.locks_out(pid, claims) for pid in self.processes())
        return False

    def waits_on_a_mutex_in(self, folder: str) -> bool:
        with suppress(OSError, psutil.Error):
            return any(syscalls.awaited_file(thread).startswith(f"{folder}/") for thread in self.threads())
        return False


class WorkerPool:
    """Workers are reused until a fault takes them, because a fresh one costs more than a whole operation.

    A process has at most one pool and no other children, since it adopts and kills whatever a worker leaves.
    """

    def __init__(self, adapter: Adapter, scratch: Path) -> None:
        self.adapter, self.scratch = adapter, scratch
        self.stores_elsewhere: bool | None = None  # than in its place; None until a trial has found out
        self.blind = syscalls.unavailable()  # why system calls cannot be watched, if they cannot
        settings = msgspec.structs.asdict(adapter) | {"filter": "", "work_descriptor": syscalls.WORK_DESCRIPTOR}
        if not self.blind:
            machine = platform.machine()
            settings |= {"filter": syscalls.program(machine).hex(), "seccomp": syscalls.numbers(machine)["seccomp"]}
            ctypes.CDLL(None).prctl(host.PR_SET_CHILD_SUBREAPER, ctypes.c_long(1))
        # A trial must not report to the collectors that the user has set up for real work.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "OPENLINEAGE_"))
        }
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.server = subprocess.Popen(
                adapter.hosting("serve", msgspec.json.encode(settings).decode(), str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                cwd=adapter.folder,
                env=inherited | SINGLE_THREADED | {"TMPDIR": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("LAB_DEBUG") else subprocess.DEVNULL,
                start_new_session=True,
            )
        self.living: list[Worker] = []
        self.idle: list[Worker] = []

    def fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self.socket, [b"fork"], [theirs.fileno()])
                pid = int(self.socket.recv(32))
            except (OSError, ValueError):
                raise LabError("the subject's process ended as it was imported; LAB_DEBUG=1 shows its output") from None
        greeting, listeners, *_ = socket.recv_fds(ours, 1024, 1)
        if not listeners:
            self.blind = self.blind or greeting.decode()
        self.living.append(Worker(pid, ours, syscalls.Listener(listeners[0]) if listeners else None))
        return self.living[-1]

    def take(self) -> Worker:
        return self.idle.pop() if self.idle else self.fork()

    def kill(self, worker: Worker) -> str:
        """SIGKILL a worker with all that it started, and say what the kernel gave as the cause of its end."""
        self.living.remove(worker)
        if worker in self.idle:
            self.idle.remove(worker)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        self.socket.sendall(b"%d" % worker.pid)
        status = int(self.socket.recv(32))
        # Its children are now ours. Only once they are reaped are their locks sure to be gone.
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-worker.pid, 0)
        if worker.listener:
            while _in_use(worker.listener) and self._kill_strays():
                pass
            os.close(worker.listener.descriptor)
        worker.answers.close()
        worker.line.close()
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def _kill_strays(self) -> bool:
        """Processes that had left their worker's group. Returns whether there were any."""
        strays = [child.pid for child in psutil.Process().children() if child.pid != self.server.pid]
        for pid in strays:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        return bool(strays)

    def close(self) -> None:
        for worker in self.living:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
        self.socket.close()
        self.server.kill()
        self.server.wait()
        while not self.blind and self._kill_strays():
            pass


def _in_use(listener: syscalls.Listener) -> bool:
    poll = select.poll()
    poll.register(listener.descriptor, select.POLLHUP)
    return not poll.poll(0)
