"""The record of an experiment that runs outside `lab run`.

A script, or one pass of a program such as papermill, gives a sealed pack when it finishes or ends with an error. Cells
that were run by hand give a draft: nobody can say which code and parameters made its results, so it is never sealed.
"""

import atexit
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from IPython.core.getipython import get_ipython
from IPython.display import display
from nbformat import v4

from lab.evidence import pack
from lab.evidence.catalogue import likely_parameters, literals

INJECTED = "# Parameters\n"  # begins the cell that papermill adds after a notebook's own parameters


class OwnPack:
    def __init__(self, name: str, parameters: Mapping[str, Any] | None, folder: Path) -> None:
        self._name, self._given, self._folder = name, parameters, folder
        self._out, self._manifest = pack.default_folder(), pack.begin("custom")
        shell = get_ipython()
        self._cells: list[str] = shell.user_ns["In"] if shell else []  # the code that has run, to which IPython adds
        self._cells_before = len(self._cells)
        # A front end with a person at it offers to answer input(). One that keeps no history hides the parameters.
        request = getattr(shell, "parent_header", {}).get("content", {})
        self.by_hand = shell is not None and (request.get("allow_stdin", True) or not request.get("store_history"))
        atexit.unregister(_seal_failure)  # an error from here on is no earlier experiment's
        if not self.by_hand:
            atexit.register(_seal_failure, self)

    def write(self, error: str | None) -> Path:
        atexit.unregister(_seal_failure)
        manifest = self._manifest
        parameters: dict[str, Any] = {}
        manifest.draft = "its cells were run by hand" if self.by_hand else ""
        for place, assigned in self._parameter_cells().items():
            changed = [name for name, value in assigned.items() if repr(value) != repr(parameters.get(name, value))]
            if changed and place >= self._cells_before:
                manifest.draft = f"{' and '.join(changed)} changed midway, so some results may be from an earlier value"
            parameters |= assigned
        parameters = parameters if self._given is None else dict(self._given)
        run = pack.planned(self._name, self._name, parameters)
        manifest.id, manifest.runs, run.started = pack.new_id(), [run], manifest.started
        root = (self._emptied_drafts() if manifest.draft else self._out) / manifest.id
        shutil.copytree(self._folder, root / run.name)
        pack.close_run(root, run, parameters, self._notebook() if self._cells and not manifest.draft else None, error)
        if manifest.draft:
            pack.write_report(root, manifest)
            _show_draft(root, manifest.draft, run.parameters)
        else:
            pack.seal(root, manifest)
            print(f"Report: {root / 'index.html'}")
        return root

    def _parameter_cells(self) -> dict[int, dict[str, Any]]:
        """What each assigns, by its place. A cell of literals that sets a parameter again is one of them."""
        assigned = [literals(cell) or {} for cell in self._cells]
        first = likely_parameters(self._cells)
        declared = set() if first is None else set(assigned[first])
        for place, cell in enumerate(self._cells):
            if cell.startswith(INJECTED) and not self.by_hand:
                declared |= {*assigned[place - 1], *assigned[place]}
        return {place: names for place, names in enumerate(assigned) if declared & names.keys()}

    def _notebook(self) -> Any:
        """A kernel knows the code, and no prose or output."""
        cells = [v4.new_code_cell(source) for source in self._cells]
        for count, place in enumerate(self._parameter_cells()):
            cells[place].metadata.tags = ["injected-parameters" if count else "parameters"]
        return v4.new_notebook(cells=[cell for cell in cells if cell.source])

    def _emptied_drafts(self) -> Path:
        """JupyterLab opens only what is under its root, as the notebook's own folder is. Git is kept out."""
        folder = (Path.cwd() if "JPY_SESSION_NAME" in os.environ else self._out) / "lab-drafts" / self._name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / ".gitignore").write_text("*\n")
        return folder


def _seal_failure(own: OwnPack) -> None:
    if error := getattr(sys, "last_value", None):
        own.write(f"{type(error).__name__}: {error}")


def _show_draft(root: Path, reason: str, parameters: Mapping[str, Any]) -> None:
    stated = ", ".join(f"{name} = {value!r}" for name, value in parameters.items())
    print(f"Parameters: {stated or 'none found. Give them a cell that holds only lines such as `seed = 7`.'}")
    words = f"This is a draft: {reason}. For a pack to publish, save the notebook and give it to `lab run`."
    # JupyterLab's viewer follows no link from one file to another, so each page needs one here.
    pages = {"Open the report": root / "index.html"} | {page.stem: page for page in sorted(root.glob("*/*.html"))}
    links = " · ".join(f"[{text}]({quote(os.path.relpath(page))})" for text, page in pages.items())
    display({"text/markdown": f"{links}\n\n{words}", "text/plain": f"Report: {root / 'index.html'}\n{words}"}, raw=True)
