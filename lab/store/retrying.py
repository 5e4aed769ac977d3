"""Waiting out a service that has gone away."""

import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from lab.errors import LabError, StoreError

T = TypeVar("T")
LONGEST_PAUSE_S = 2


class Unreachable(StoreError):
    """A failure that may pass. The request that met it may or may not have taken effect."""


def patience_s() -> int:
    setting = os.environ.get("LAB_PATIENCE_S", "60")
    if not setting.isdecimal():
        raise LabError(f"LAB_PATIENCE_S must be a whole number of seconds, not {setting!r}")
    return int(setting)


def patiently(request: Callable[[], T]) -> T:
    """Repeat a request that is safe to repeat, until it is answered or patience runs out."""
    deadline, pause_s = None, 0.05
    while True:
        try:
            return request()
        except Unreachable:
            deadline = deadline or time.monotonic() + patience_s()
            if time.monotonic() >= deadline:
                raise
        time.sleep(random.uniform(pause_s / 2, pause_s))
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
