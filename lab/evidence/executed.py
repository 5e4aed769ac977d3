"""An executed notebook, made fit for a pack."""

import hashlib
from typing import Any

import nbformat
from nbformat import v4

from lab.evidence import catalogue
from lab.evidence.scrub import Scrubber

_TEXT = ("text/plain", "text/html", "text/markdown")


def source_sha256(notebook: Any) -> str:
    return hashlib.sha256("\0".join(c.source for c in notebook.cells if c.cell_type == "code").encode()).hexdigest()


def cleaned(notebook: Any, scrubber: Scrubber, *, private: bool) -> Any:
    """Built anew from what is known to be safe, since papermill and widgets leave paths all over the metadata."""
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if cell.cell_type == "markdown" and "papermill-error-cell-tag" not in tags:
            cells.append(v4.new_markdown_cell(scrubber.prose(cell.source)))
        elif cell.cell_type == "code":
            outputs = [] if private else [kept for output in cell.outputs if (kept := _output(output, scrubber))]
            source = _source(cell.source, scrubber)
            count = cell.execution_count
            cells.append(v4.new_code_cell(source, outputs=outputs, execution_count=count, metadata={"tags": tags}))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata=nbformat.from_dict({"kernelspec": kernel}))


def _source(source: str, scrubber: Scrubber) -> str:
    """A cell that sets parameters shows them as the manifest does, where a secret is known by its name."""
    values = catalogue.literals(source) or {}
    if scrubber.parameters(values) == values:
        return scrubber.prose(source)
    return "\n".join(f"{name} = {value!r}" for name, value in scrubber.parameters(values).items())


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
