"""How small results show themselves in a notebook and at a prompt."""

from html import escape

import polars as pl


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

    def __repr__(self) -> str:
        facts = self._facts()
        width = max(map(len, facts)) + 2
        lines = [name.ljust(width) + text.replace("\n", "\n" + " " * width) for name, text in facts.items()]
        return "\n".join([*lines, *map(repr, self._frames())])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;white-space:pre-wrap">'
        rows = "".join(f"<tr><th>{name}</th>{cell}{escape(text)}</td></tr>" for name, text in self._facts().items())
        frames = "".join(frame._repr_html_() for frame in self._frames())
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{rows}</table>{frames}</div>'
