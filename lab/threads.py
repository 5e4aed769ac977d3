"""Work done ahead of its reader, in threads. It keeps only a little ahead, so memory is bounded."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat, takewhile
from pathlib import Path
from typing import TypeVar, cast

from lab import thresholds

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


def in_threads(function: Callable[[T], R], items: Iterable[T], by: int = 2) -> Generator[R, None, None]:
    """The same in two threads of its own, for work that polars would do on one processor. Closing it ends them."""
    with ThreadPoolExecutor(2) as pool:
        yield from map_ahead(pool, function, items, by)


@contextmanager
def ahead(items: Iterator[T], file: Path) -> Iterator[Iterator[T]]:
    """Make the next two items of a file in a thread while the caller works on one, unless the file is small.

    The thread has ended when the block has.
    """
    with ThreadPoolExecutor(1) as pool:
        coming = map_ahead(pool, lambda source: next(source, None), repeat(items), by=2)
        made = cast(Iterator[T], takewhile(lambda item: item is not None, coming))
        yield made if file.stat().st_size >= thresholds.THREADED_BYTES else items
