"""Progress on standard error, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    label = "".join(filter(str.isprintable, label))
    with tqdm(desc=label, unit=unit, total=total, unit_scale=total is None, delay=1, leave=False) as bar:
        yield bar.update
