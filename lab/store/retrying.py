"""Waiting out a service that has gone away."""

import os
from collections.abc import Callable
from typing import TypeVar

from lab.errors import LabError, StoreError

T = TypeVar("T")
LONGEST_PAUSE_S = 2


class Unreachable(StoreError):
    """A failure that may pass. The request that met it may or may not have taken effect."""


def retry_limit_s() -> int:
    setting = os.environ.get("LAB_PATIENCE_S", "60")
    if not setting.isdecimal():
        raise LabError(f"LAB_PATIENCE_S must be a whole number of seconds, not {setting!r}")
    return int(setting)


def retried(request: Callable[[], T]) -> T:
    """Repeat a request that is safe to repeat, until it is answered or the limit has passed since its first failure."""
    try:
        return request()
    except Unreachable:
        if not retry_limit_s():
            raise
    import tenacity  # late, since it loads asyncio and tornado

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unreachable),
        wait=tenacity.wait_random_exponential(0.05, max=LONGEST_PAUSE_S),
        stop=tenacity.stop_after_delay(retry_limit_s()),
        reraise=True,
    )(request)
