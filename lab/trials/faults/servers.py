"""A subject's servers in one trial. Each runs in a worker, so the supervisor sees its calls as it does a client's."""

import ctypes
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

from lab.trials.faults import host
from lab.trials.faults.adapter import port_name
from lab.trials.faults.relay import HOST
from lab.trials.faults.supervisor import TICK_S, Supervisor, Task

START_S = 90
SHARED_MEMORY, IPC_RMID = Path("/dev/shm"), 0


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Servers:
    def __init__(self, supervisor: Supervisor, place: Path) -> None:
        self.supervisor, self.place = supervisor, place
        self.settings, self.running = supervisor.pool.adapter.servers, supervisor.servers
        self.durable = [name for name, server in self.settings.items() if not server.in_memory]

    def start(self) -> str | None:
        """Start those that do not run, and wait until all are ready. Returns why one is not."""
        for name in self.settings:
            problem = self._await(name) if name in self.running else self._launch(name)
            if problem:  # it has ended on a disk error, or another process has taken its port
                self.stop(name)
                if problem := self._launch(name):
                    return f"the server{name and f' {name}'} did not start: {problem}"
        return None

    def stop(self, *names: str) -> None:
        """By SIGKILL, so the shared memory that it made is removed for it."""
        for name in self.running.keys() & names:
            task, relay = self.running.pop(name), self.supervisor.relay
            relay.serving.pop(name, None)
            if task.worker in self.supervisor.tasks:
                self.supervisor.kill(task.worker)
            for link in [link for link in relay.links if link.server == name]:
                link.close()
            for path in map(Path, task.made):
                if path.parent == SHARED_MEMORY:
                    with suppress(OSError):
                        path.unlink()
            _remove_segments(task.threads, since=time.time() - (time.monotonic() - task.began))

    def _launch(self, name: str) -> str | None:
        supervisor, server = self.supervisor, self.settings[name]
        ports = supervisor.ports(worker := supervisor.pool.fork())  # first, or the relay might take the server's port
        ports |= {other: free_port() for other in re.findall(r"{(free_port\d*)}", " ".join(server.start))}
        ports[port_name(name)] = port = free_port()
        words = host.filled(server.start, {"place": self.place, **ports})
        request = self._command(words) | {"user": server.account(), "port": port}
        self.running[name] = supervisor.assign(request, worker=worker)
        supervisor.release(self.running[name])
        return self._await(name)

    def _await(self, name: str) -> str | None:
        task, deadline = self.running[name], time.monotonic() + START_S
        port, problem = task.request["port"], "it does not listen on {port}"
        while not task.answered and time.monotonic() < deadline:
            pause_ends = time.monotonic() + 2 * TICK_S
            while self.supervisor.poll(TICK_S) and time.monotonic() < pause_ends:
                pass
            if not _accepts(port):
                continue
            self.supervisor.settle(task.worker)  # a server may listen while it still recovers
            holds_port = not task.answered and str(port) in task.worker.addresses()  # another process may have taken it
            if holds_port and not (problem := self._unready(name, task)):
                self.supervisor.relay.serving[name] = port
                return None
        if task.answered:
            return task.error or "its command ended, and must stay in the foreground"
        return f"after {START_S} s, {problem}"

    def _unready(self, name: str, task: Task) -> str:
        words = host.filled(self.settings[name].ready, {"place": self.place, port_name(name): task.request["port"]})
        error = words and self.supervisor.ask(self._command(words)).error
        return f"`ready` fails with {error}" if error else ""

    def _command(self, words: list[str]) -> dict[str, object]:
        return {"operation": "run", "writes": False, "words": words, "place": self.place, "user": {}}


def _remove_segments(creators: set[int], since: float) -> None:
    """System V shared memory outlives its process, and a machine has only a few thousand segments.

    An older segment is another's, whose creator had the same process id.
    """
    with suppress(FileNotFoundError):
        for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]:
            segment, creator, made_at = (int(line.split()[column]) for column in (1, 4, 13))
            if creator in creators and made_at >= since - 1:  # it is in whole seconds
                ctypes.CDLL(None).shmctl(segment, IPC_RMID, None)
