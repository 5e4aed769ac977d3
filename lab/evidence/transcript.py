"""The notebook that a pack keeps: the cells of one run, with nothing of the machine or of any other run."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.getipython import get_ipython
from nbformat import v4

from lab.evidence import catalogue
from lab.evidence.catalogue import Notebook
from lab.evidence.scrub import Scrubber

LEFT_OUT = "# A cell that was added or edited by hand. It is left out, as this run is private."
_TEXT = ("text/plain", "text/html", "text/markdown")


class Recorder:
    """Notes the cells that this kernel runs from now on. A cell that is run again replaces its earlier run.

    A kernel cannot see its notebook, so the prose and the opening cells come from the file that asks the experiment's
    question: an installed notebook, or else the one that JupyterLab has open.
    """

    def __init__(self, name: str, question: str) -> None:
        self._shell: Any = get_ipython()
        self._ran: dict[str, Any] = {}  # by the cell's id in JupyterLab, elsewhere by its source
        self._errors: dict[str, BaseException | None] = {}
        self._displayed: list[Any] = []
        self._file: Path | None = None
        if self._shell is None:
            return
        installed = catalogue.installed().get(name)
        self._file = next((path for path in (installed, _open_in_jupyterlab()) if path and _asks(path, question)), None)
        self._is_installed = installed is not None and self._file == installed
        self._shell.events.register("pre_run_cell", self._begin)
        self._shell.events.register("post_run_cell", self._end)
        if hasattr(self._shell.display_pub, "register_hook"):  # a terminal has no displays
            self._shell.display_pub.register_hook(self._display)

    def stop(self) -> None:
        if self._shell is None:
            return
        self._shell.events.unregister("pre_run_cell", self._begin)
        self._shell.events.unregister("post_run_cell", self._end)
        if hasattr(self._shell.display_pub, "unregister_hook"):
            self._shell.display_pub.unregister_hook(self._display)

    def parameters(self) -> dict[str, Any]:
        """The present values of the names that the notebook's parameters cell declares."""
        declared = Notebook.load(self._file).defaults if self._file else {}
        return {name: self._shell.user_ns.get(name, default) for name, default in declared.items()}

    def error(self) -> BaseException | None:
        """What ended a script, or else the last error of a cell that has not run well since."""
        errors = self._errors.values() if self._shell else [getattr(sys, "last_value", None)]
        return next(filter(None, reversed(list(errors))), None)

    def notebook(self, *, private: bool) -> Any:
        """The cells that ran, each after the prose that stands before it in the file."""
        if not self._ran:
            return None
        written = catalogue.read(self._file).cells if self._file else []
        cells: list[Any] = []
        reached = 0
        for key, cell in self._ran.items():
            place = next(
                (n for n, old in enumerate(written) if key == old.get("id") or cell.source == old.source), None
            )
            if place is not None:
                # Code that stands before the Experiment was run before it could be noted. Any later code was not run.
                passed = [old for old in written[reached:place] if old.cell_type == "markdown" or not cells]
                cells += [_unexecuted(old) for old in passed]
                reached = max(reached, place + 1)
            is_users_own = place is None or cell.source != written[place].source
            may_name_a_record = private and self._is_installed and is_users_own
            tags = [] if place is None else written[place].metadata.get("tags", [])
            cells.append(v4.new_code_cell(LEFT_OUT) if may_name_a_record else cell)
            cells[-1].metadata.tags = tags
        return v4.new_notebook(cells=cells + [old for old in written[reached:] if old.cell_type == "markdown"])

    def _begin(self, info: Any) -> None:
        self._displayed = []
        self._ran[info.cell_id or info.raw_cell] = v4.new_code_cell(info.raw_cell)

    def _display(self, message: Any) -> Any:
        if message["msg_type"] == "display_data":
            self._displayed.append(v4.new_output("display_data", message["content"]["data"]))
        return message

    def _end(self, result: Any) -> None:
        key, count = result.info.cell_id or result.info.raw_cell, result.execution_count
        printed, returned = [], []
        for output in self._shell.history_manager.outputs.get(count, []):
            if "stream" in output.bundle:
                stream = "stdout" if output.output_type == "out_stream" else "stderr"
                printed.append(v4.new_output("stream", name=stream, text="".join(output.bundle["stream"])))
            else:
                text = {kind: output.bundle[kind] for kind in _TEXT if kind in output.bundle}
                returned.append(v4.new_output("display_data", text))
        self._errors[key] = error = result.error_before_exec or result.error_in_exec
        if error:
            name = type(error).__name__
            returned.append(v4.new_output("error", ename=name, evalue=str(error), traceback=[f"{name}: {error}"]))
        outputs = [*printed, *self._displayed, *returned]
        self._ran[key] = v4.new_code_cell(result.info.raw_cell, outputs=outputs, execution_count=count)


def _open_in_jupyterlab() -> Path | None:
    path = Path(Path(os.environ.get("JPY_SESSION_NAME", "")).name)  # the kernel starts in its notebook's folder
    return path.resolve() if path.suffix == ".ipynb" and path.is_file() else None


def _asks(path: Path, question: str) -> bool:
    return any(question in cell.source for cell in catalogue.read(path).cells)


def _unexecuted(cell: Any) -> Any:
    return cell if cell.cell_type == "markdown" else v4.new_code_cell(cell.source, metadata=cell.metadata)


def cleaned(notebook: Any, parameters: Mapping[str, Any], *, private: bool) -> Any:
    """Built anew from what is known to be safe, since papermill and widgets leave paths all over the metadata.

    The parameters cell shows the run's `parameters` as the manifest does.
    """
    scrubber, cells = Scrubber(), []
    assignments = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "papermill-error-cell-tag" in tags or "injected-parameters" in tags:
            continue
        if cell.cell_type == "markdown":
            cells.append(v4.new_markdown_cell(scrubber.prose(cell.source)))
        elif cell.cell_type == "code":
            outputs = [] if private else [kept for output in cell.outputs if (kept := _output(output, scrubber))]
            source = assignments if "parameters" in tags else scrubber.prose(cell.source)
            count = cell.execution_count
            cells.append(v4.new_code_cell(source, outputs=outputs, execution_count=count, metadata={"tags": tags}))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata=nbformat.from_dict({"kernelspec": kernel}))


def _output(output: Any, scrubber: Scrubber) -> Any:
    if output.output_type == "stream":
        return v4.new_output("stream", name=output.name, text=scrubber.text(output.text))
    if output.output_type == "error":
        traceback = scrubber.value(output.traceback)
        return v4.new_output("error", ename=output.ename, evalue=scrubber.text(output.evalue), traceback=traceback)
    if "application/vnd.jupyter.widget-view+json" in output.data:
        return None
    data = {kind: scrubber.text(output.data[kind]) for kind in _TEXT if kind in output.data}
    return v4.new_output(
        "display_data", data | {kind: output.data[kind] for kind in output.data if kind == "image/png"}
    )
