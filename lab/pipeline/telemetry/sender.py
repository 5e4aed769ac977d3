"""Sending in the background, so that a destination that is down or hangs costs only the reports."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from queue import Queue
from threading import Event, Thread

from lab.wording import notices

BACKLOG = 10_000
GRACE_S = 2.0

_senders: list["BackgroundSender"] = []
_warn_once = cache(notices.warning)


@contextmanager
def harmless(destination: str) -> Iterator[None]:
    """Only the kind of failure is logged, since its message may quote an address with a password in it."""
    try:
        yield
    except ImportError:
        _warn_once(f"{destination} is switched on and not installed. Install the extra: traceable-lab[telemetry]")
    except Exception as error:
        _warn_once(f"Reports to {destination} were lost ({type(error).__name__}). The store is not affected.")


class BackgroundSender:
    """One daemon thread for one destination. `drain` pushes out whatever that destination's client has buffered."""

    def __init__(self, destination: str, drain: Callable[[], object]) -> None:
        self.destination, self.drain, self.pid = destination, drain, os.getpid()
        self._tasks: Queue[Callable[[], object]] = Queue(BACKLOG)
        Thread(target=self._run, name=f"lab-{destination}", daemon=True).start()
        _senders.append(self)

    def send(self, task: Callable[[], object]) -> None:
        with harmless(self.destination):
            self._tasks.put_nowait(task)

    def _run(self) -> None:
        while True:
            with harmless(self.destination):
                self._tasks.get()()


@atexit.register
def flush(timeout_s: float = GRACE_S) -> bool:
    """For the end of a process: wait until every report has been sent or has failed. False at the timeout."""
    deadline = time.monotonic() + timeout_s
    marks = {sender: Event() for sender in _senders if sender.pid == os.getpid()}
    for sender, mark in marks.items():
        sender.send(sender.drain)
        sender.send(mark.set)
    late = [sender for sender, mark in marks.items() if not mark.wait(max(0, deadline - time.monotonic()))]
    for sender in late:
        _warn_once(f"{sender.destination} did not take every report in time. The store is not affected.")
    return not late
