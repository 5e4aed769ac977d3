"""Writing a pack. It is a pack once SHA256SUMS, which comes last, is there; after that nothing changes it."""

import base64
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from lab.evidence import collection, model, provenance, report
from lab.evidence.model import NotebookRun, PackManifest
from lab.evidence.scrub import Scrubber
from lab.hashing import sha256_of

TEXT_OUTPUTS = ("text/plain", "text/html", "text/markdown")


def default_folder() -> Path:
    """JupyterLab starts a kernel in the notebook's folder, and packs belong beside that, not in it."""
    here = Path.cwd()
    project = here.parent if here.name == "notebooks" else here
    return Path(os.environ.get("LAB_EVIDENCE") or project / "evidence").resolve()


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def new_id() -> str:
    return f"{now():%Y-%m-%d}-{secrets.token_hex(4)}"


def begin(profile: str) -> PackManifest:
    origin = provenance.code(), provenance.machine(), provenance.packages()
    return PackManifest(model.FORMAT, new_id(), profile, now(), *origin)


def planned(name: str, notebook: str, parameters: dict[str, Any]) -> NotebookRun:
    """Until its Experiment says otherwise a run counts as private, since it may be killed before it can."""
    run = NotebookRun(name, notebook, {})
    _keep_parameters(run, parameters, private=True)
    return run


def close_run(root: Path, run: NotebookRun, parameters: dict[str, Any], notebook: Any, error: str | None) -> None:
    """Keep the executed notebook, cleaned, and record how the run ended."""
    found = model.experiment(root, run)
    if (root / run.name / "experiment.json").exists():
        _keep_parameters(run, parameters, private=found.private)
    if error is None and not found.finished:
        error = "Unfinished: the notebook ended without calling finish() on an Experiment"
    if notebook is not None:
        clean = _cleaned(notebook, run.parameters, root / run.name, private=found.private)
        nbformat.write(clean, root / run.name / "notebook.ipynb")
    if error is not None:
        run.error = error.partition(":")[0] if found.private else Scrubber().text(error)[:2000]
    run.ended = now()


def _keep_parameters(run: NotebookRun, parameters: dict[str, Any], *, private: bool) -> None:
    given = model.plain(parameters)
    run.parameters = Scrubber().parameters(given, private=private)
    run.withheld = [name for name in given if repr(run.parameters[name]) != repr(given[name])]


def seal(root: Path, manifest: PackManifest) -> None:
    for partial in root.rglob(f"*{model.PARTIAL_SUFFIX}"):  # left by a process that was killed while saving
        partial.unlink()
    provenance.copy_sources(root)
    provenance.write_citation(root, manifest)
    write_report(root, manifest)
    provenance.write_crate(root, manifest, _hashes(root))
    write_sums(root)
    collection.index(root.parent)


def write_report(root: Path, manifest: PackManifest) -> None:
    manifest.ended = now()
    manifest.status = "failed" if any(run.error for run in manifest.runs) else "complete"
    model.write_json(root / "manifest.json", manifest)
    report.write(root, manifest)


def write_sums(root: Path) -> None:
    sums = "".join(f"{digest}  {name}\n" for name, digest in _hashes(root).items())
    model.write_whole(root / "SHA256SUMS", sums.encode())


def _cleaned(notebook: Any, parameters: Mapping[str, Any], folder: Path, *, private: bool) -> Any:
    """Built anew from what is known to be safe, since papermill and widgets leave paths all over the metadata.

    The parameters cell shows the run's `parameters` as the manifest does, and links lead to the pack's manual.
    """
    scrubber, cells = Scrubber(), []
    assignments = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    figures = {base64.b64encode(path.read_bytes()).decode(): path.stem for path in folder.glob("figures/*.png")}
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "papermill-error-cell-tag" in tags or "injected-parameters" in tags:
            continue
        if cell.cell_type == "markdown":
            source = scrubber.prose(cell.source).replace("](../docs/", f"](../{provenance.SOURCES}/docs/")
            cells.append(v4.new_markdown_cell(source))
        elif cell.cell_type == "code":
            outputs = [] if private else [kept for each in cell.outputs if (kept := _output(each, scrubber, figures))]
            source = assignments if "parameters" in tags else scrubber.prose(cell.source)
            count = cell.execution_count
            cells.append(v4.new_code_cell(source, outputs=outputs, execution_count=count, metadata={"tags": tags}))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return v4.new_notebook(cells=cells, metadata={"kernelspec": spec})


def _output(output: Any, scrubber: Scrubber, figures: Mapping[str, str]) -> Any:
    """A picture that is among the run's `figures`, which gives their names by content, becomes a link to its file."""
    if output.output_type == "stream":
        return v4.new_output("stream", name=output.name, text=scrubber.text(output.text))
    if output.output_type == "error":
        traceback = list(map(scrubber.text, output.traceback))
        return v4.new_output("error", ename=output.ename, evalue=scrubber.text(output.evalue), traceback=traceback)
    if "application/vnd.jupyter.widget-view+json" in output.data:
        return None
    if name := figures.get(output.data.get("image/png", "").strip()):
        link = {"text/markdown": f"![{name}](figures/{name}.png)"}
        return v4.new_output("display_data", link, metadata={"figure": name})
    data = {kind: scrubber.text(output.data[kind]) for kind in TEXT_OUTPUTS if kind in output.data}
    images = {kind: output.data[kind] for kind in output.data if kind == "image/png"}
    return v4.new_output("display_data", data | images)


def _hashes(root: Path) -> dict[str, str]:
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return {name: sha256_of(root / name) for name in names}
