"""The notebook that a pack keeps: the cells of one run, with nothing of the machine or of any other run."""

from collections.abc import Mapping
from typing import Any

from nbformat import v4

from lab.evidence.kernel import Session
from lab.evidence.provenance import SOURCES
from lab.evidence.scrub import Scrubber

_TEXT = ("text/plain", "text/html", "text/markdown")


def of_code(session: Session) -> Any:
    """The notebook of a pass under bare papermill. Its kernel knows the code, and no prose or output."""
    cells = [v4.new_code_cell(source) for source in session.cells]
    for count, place in enumerate(session.parameter_cells()):
        cells[place].metadata.tags = ["injected-parameters" if count else "parameters"]
    return v4.new_notebook(cells=[cell for cell in cells if cell.source]) if cells else None


def cleaned(notebook: Any, parameters: Mapping[str, Any], *, private: bool) -> Any:
    """Built anew from what is known to be safe, since papermill and widgets leave paths all over the metadata.

    The parameters cell shows the run's `parameters` as the manifest does, and links lead to the pack's manual.
    """
    scrubber, cells = Scrubber(), []
    assignments = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "papermill-error-cell-tag" in tags or "injected-parameters" in tags:
            continue
        if cell.cell_type == "markdown":
            cells.append(
                v4.new_markdown_cell(scrubber.prose(cell.source).replace("](../docs/", f"](../{SOURCES}/docs/"))
            )
        elif cell.cell_type == "code":
            outputs = [] if private else [kept for output in cell.outputs if (kept := _output(output, scrubber))]
            source = assignments if "parameters" in tags else scrubber.prose(cell.source)
            count = cell.execution_count
            cells.append(v4.new_code_cell(source, outputs=outputs, execution_count=count, metadata={"tags": tags}))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata={"kernelspec": spec})


def _output(output: Any, scrubber: Scrubber) -> Any:
    if output.output_type == "stream":
        return v4.new_output("stream", name=output.name, text=scrubber.text(output.text))
    if output.output_type == "error":
        traceback = scrubber.value(output.traceback)
        return v4.new_output("error", ename=output.ename, evalue=scrubber.text(output.evalue), traceback=traceback)
    if "application/vnd.jupyter.widget-view+json" in output.data:
        return None
    data = {kind: scrubber.text(output.data[kind]) for kind in _TEXT if kind in output.data}
    images = {kind: output.data[kind] for kind in output.data if kind == "image/png"}
    return v4.new_output("display_data", data | images)
