"""Work done ahead of its reader, in threads. It keeps only a little ahead, so memory is bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], by: int) -> Iterator[R]:
    """A `map` that has started on the next `by` items while its reader, who may stop early, works on one."""
    coming: deque[Future[R]] = deque()
    for item in items:
        coming.append(pool.submit(function, item))
        if len(coming) > by:
            yield coming.popleft().result()
    while coming:
        yield coming.popleft().result()


@contextmanager
def ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Make the next two items in a thread while the caller works on one. The thread has ended when the block has."""

    def each() -> Iterator[T]:
        for item in map_ahead(pool, lambda source: next(source, None), repeat(items), by=2):
            if item is None:
                return
            yield item

    with ThreadPoolExecutor(1) as pool:
        yield each()
