"""What an experiment learns from the IPython kernel that it runs in, and what it shows there."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any
from urllib.parse import quote

import polars as pl
from IPython.core.getipython import get_ipython
from IPython.display import display

from lab.errors import LabError
from lab.evidence.catalogue import likely_parameters, literals

INJECTED = "# Parameters\n"  # begins the cell that papermill adds after a notebook's own parameters


class Session:
    """The process that an experiment begins in: a kernel, or a script, which has no cells.

    It `is_one_pass` if it is a script, or if a program such as papermill runs the cells from top to bottom. A front end
    with a person at it offers to answer `input()`, and the person may run any cell at any time.
    """

    def __init__(self) -> None:
        shell = get_ipython()
        request = getattr(shell, "parent_header", {}).get("content", {})
        self.is_one_pass = shell is None or bool(request.get("store_history") and request.get("allow_stdin") is False)
        self.cells: list[str] = shell.user_ns["In"] if shell else []  # the code that has run, to which IPython adds
        self._cells_before = len(self.cells)

    def parameter_cells(self) -> dict[int, dict[str, Any]]:
        """What each assigns, by its place. A cell of literals that sets a parameter again is one of them."""
        assigned = [literals(cell) or {} for cell in self.cells]
        first = likely_parameters(self.cells)
        declared = set() if first is None else set(assigned[first])
        for n, cell in enumerate(self.cells):
            if self.is_one_pass and cell.startswith(INJECTED):
                declared |= {*assigned[n - 1], *assigned[n]}
        return {n: names for n, names in enumerate(assigned) if declared & names.keys()}

    def parameters(self) -> tuple[dict[str, Any], list[str]]:
        """Their latest values, and the names of those that have had another since the experiment began."""
        values: dict[str, Any] = {}
        changed: set[str] = set()
        for n, assigned in self.parameter_cells().items():
            if n >= self._cells_before:
                changed |= {name for name in assigned.keys() & values if repr(assigned[name]) != repr(values[name])}
            values |= assigned
        return values, sorted(changed)


def show_draft(page: Path, others: Iterable[Path], reason: str, values: Mapping[str, Any]) -> None:
    stated = ", ".join(f"{name} = {value!r}" for name, value in values.items())
    print(f"Parameters: {stated or 'none found. Give them a cell that holds only lines such as `seed = 7`.'}")
    words = f"This is a draft: {reason}. For a pack to publish, save the notebook and give it to `lab run`."
    # JupyterLab's viewer follows no link from one file to another, so each page needs one here.
    pages = {"Open the report": page} | {other.stem: other for other in others}
    links = " · ".join(f"[{text}]({quote(os.path.relpath(path))})" for text, path in pages.items())
    display({"text/markdown": f"{links}\n\n{words}", "text/plain": f"Report: {page}\n{words}"}, raw=True)


def shorten_errors() -> None:
    """Show a mistake that the reader can put right as its message alone. `%tb` still gives the traceback."""

    def show(shell: Any, kind: type, error: Any, trace: TracebackType, tb_offset: int | None = None) -> None:
        message = str(error) if isinstance(error, LabError) else str(error).partition("\n")[0]
        error._render_traceback_ = lambda: [f"{kind.__name__}: {message}"]
        shell.showtraceback()
        del error._render_traceback_

    if shell := get_ipython():
        shell.set_custom_exc((LabError, OSError, pl.exceptions.ColumnNotFoundError), show)
