"""The pack of a notebook that runs outside `lab run`: under bare papermill, or by hand."""

import atexit
import contextlib
import shutil
import sys
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from lab.evidence import catalogue, pack
from lab.evidence.model import Run


class Solo:
    """Nothing reaches the evidence folder until the experiment finishes, or its kernel ends after an error."""

    _unfinished: "Solo | None" = None

    def __init__(self, name: str, folder: Path) -> None:
        self._folder = folder
        self._shell: Any = get_ipython()
        self._manifest = pack.begin("custom")
        self._manifest.runs = [pack.planned(name, name, self._parameters())]
        self._run.started = self._manifest.started
        self._out = pack.default_folder()
        Solo._unfinished = self
        atexit.register(self._seal_failure)

    @property
    def _run(self) -> Run:
        return self._manifest.runs[0]

    def seal(self, error: str | None) -> Path:
        Solo._unfinished = None
        self._manifest.id = pack.new_id()
        root = self._out / self._manifest.id
        shutil.copytree(self._folder, root / self._run.name)
        pack.close_run(root, self._run, self._cells(), error)
        pack.seal(root, self._manifest)
        return root

    def _seal_failure(self) -> None:
        error = getattr(sys, "last_value", None)
        if Solo._unfinished is self and error is not None:
            self.seal(f"{type(error).__name__}: {error}")

    def _cells(self) -> Any:
        """The kernel cannot see the notebook's file, but IPython can export the cells it has run."""
        if self._shell is None or len(list(self._shell.history_manager.get_range())) < 2:
            return None
        path = self._folder.with_name("history.ipynb")
        with contextlib.chdir(path.parent):  # the magic takes no quoted path
            self._shell.run_line_magic("notebook", path.name)
        return catalogue.read(path)

    def _parameters(self) -> dict[str, Any]:
        """The present values of the names in the first cell of literals, which may have been edited and run again."""
        declared: dict[str, Any] = {}
        for source in self._shell.history_manager.input_hist_raw if self._shell else []:
            values = catalogue.literals(source) or {}
            if declared and source.startswith("# Parameters\n"):  # the cell that papermill injects
                catalogue.refuse_unknown(values, declared)
            if not declared or declared.keys() & values.keys():
                declared |= values
        return {name: self._shell.user_ns.get(name, value) for name, value in declared.items()}
