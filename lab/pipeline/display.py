"""What people are shown: small results, tables, notices and progress."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import polars as pl

TEXT, COUNT, TIME, DAY, FLAG = pl.String(), pl.Int64(), pl.Datetime("us", "UTC"), pl.Date(), pl.Boolean()


class Shown:
    """A dataclass shown as its non-empty fields, with any frames beneath."""

    def _facts(self) -> dict[str, str]:
        facts = {}
        for name, value in vars(self).items():
            if not isinstance(value, pl.DataFrame) and value not in (None, [], ()):
                facts[name] = "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return facts

    def _frames(self) -> list[pl.DataFrame]:
        return [value for value in vars(self).values() if isinstance(value, pl.DataFrame)]

    def heading(self) -> str:
        """Its fields as text, without the frames."""
        facts = self._facts()
        width = max(map(len, facts)) + 2
        return "\n".join(name.ljust(width) + text.replace("\n", "\n" + " " * width) for name, text in facts.items())

    def __repr__(self) -> str:
        return "\n".join([self.heading(), *map(repr, self._frames())])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;white-space:pre-wrap">'
        rows = "".join(f"<tr><th>{name}</th>{cell}{escape(text)}</td></tr>" for name, text in self._facts().items())
        frames = "".join(frame._repr_html_() for frame in self._frames())
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{rows}</table>{frames}</div>'


def table(rows: list[dict[str, Any]], **schema: pl.DataType) -> pl.DataFrame:
    return pl.DataFrame([[row.get(name) for name in schema] for row in rows], schema=schema, orient="row")


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """A bar on standard error, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    label = "".join(filter(str.isprintable, label))
    with tqdm(desc=label, unit=unit, total=total, unit_scale=total is None, delay=1, leave=False) as bar:
        yield bar.update


def as_json(columns: Sequence[str]) -> pl.Expr:
    """Inputs and outputs differ in their columns, so rows of several share one column as JSON text."""
    return pl.struct(columns).struct.json_encode()
