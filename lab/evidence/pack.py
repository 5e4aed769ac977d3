"""Writing a pack. It is a pack once SHA256SUMS, which comes last, is there; after that nothing changes it."""

import atexit
import os
import secrets
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat

from lab.evidence import collection, provenance, report, transcript
from lab.evidence.model import DRAFT_SUFFIX, FORMAT, NotebookRun, PackManifest, experiment, plain, write_json
from lab.evidence.scrub import Scrubber
from lab.hashing import sha256_of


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
    return PackManifest(FORMAT, new_id(), profile, now(), *origin)


def planned(name: str, notebook: str, parameters: dict[str, Any]) -> NotebookRun:
    """Until its Experiment says otherwise a run counts as private, since it may be killed before it can."""
    run = NotebookRun(name, notebook, {})
    _keep_parameters(run, parameters, private=True)
    return run


def close_run(root: Path, run: NotebookRun, parameters: dict[str, Any], notebook: Any, error: str | None) -> None:
    """Keep the executed notebook, cleaned, and record how the run ended."""
    found = experiment(root, run)
    if (root / run.name / "experiment.json").exists():
        _keep_parameters(run, parameters, private=found.private)
    if error is None and not found.finished:
        error = "Unfinished: the notebook ended without calling finish() on an Experiment"
    if notebook is not None:
        clean = transcript.cleaned(notebook, run.parameters, private=found.private)
        nbformat.write(clean, root / run.name / "notebook.ipynb")
    if error is not None:
        run.error = error.partition(":")[0] if found.private else Scrubber().text(error)[:2000]
    run.ended = now()


def _keep_parameters(run: NotebookRun, parameters: dict[str, Any], *, private: bool) -> None:
    given = plain(parameters)
    run.parameters = Scrubber().parameters(given, private=private)
    run.withheld = [name for name in given if repr(run.parameters[name]) != repr(given[name])]


def seal(root: Path, manifest: PackManifest) -> None:
    manifest.ended = now()
    manifest.status = "failed" if any(run.error for run in manifest.runs) else "complete"
    write_json(root / "manifest.json", manifest)
    report.write(root, manifest)
    provenance.write_crate(root, manifest, _hashes(root))
    write_sums(root)
    collection.index(root.parent)


def write_sums(root: Path) -> None:
    draft = root / f"SHA256SUMS{DRAFT_SUFFIX}"
    sums = "".join(f"{digest}  {name}\n" for name, digest in _hashes(root).items())
    draft.write_text(sums, encoding="utf-8")
    draft.replace(root / "SHA256SUMS")


class OwnPack:
    """The pack of an experiment that runs outside `lab run`: by hand, under bare papermill or in a script.

    Nothing reaches the evidence folder until the experiment finishes, or its process ends after an error.
    """

    _latest: "OwnPack | None" = None

    def __init__(self, name: str, question: str, parameters: Mapping[str, Any] | None, folder: Path) -> None:
        if OwnPack._latest:
            OwnPack._latest._abandon()
        OwnPack._latest = self
        self._folder, self._out = folder, default_folder()
        self._recorder = transcript.Recorder(name, question)
        self._parameters = dict(self._recorder.parameters() if parameters is None else parameters)
        self._manifest = begin("custom")
        self._run = planned(name, name, self._parameters)
        self._run.started = self._manifest.started
        self._manifest.runs = [self._run]
        atexit.register(self._seal_failure)

    def seal(self, error: str | None) -> Path:
        atexit.unregister(self._seal_failure)
        self._manifest.id, self._run.error = new_id(), None
        root = self._out / self._manifest.id
        shutil.copytree(self._folder, root / self._run.name)
        notebook = self._recorder.notebook(private=experiment(root, self._run).private)
        close_run(root, self._run, self._parameters, notebook, error)
        seal(root, self._manifest)
        return root

    def _abandon(self) -> None:
        """A later experiment has begun in this process, and none of its cells or errors are this one's."""
        atexit.unregister(self._seal_failure)
        self._recorder.stop()

    def _seal_failure(self) -> None:
        if error := self._recorder.error():
            self.seal(f"{type(error).__name__}: {error}")


def _hashes(root: Path) -> dict[str, str]:
    for draft in root.rglob(f"*{DRAFT_SUFFIX}"):  # left by a process that was killed while saving
        draft.unlink()
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return {name: sha256_of(root / name) for name in names}
