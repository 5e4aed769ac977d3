"""Writing a pack. It is a pack once SHA256SUMS, which comes last, is there; after that nothing changes it."""

import atexit
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat

from lab.evidence import collection, kernel, provenance, report, transcript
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
    provenance.copy_sources(root)
    provenance.write_citation(root, manifest)
    _write_report(root, manifest)
    provenance.write_crate(root, manifest, _hashes(root))
    write_sums(root)
    collection.index(root.parent)


def _write_report(root: Path, manifest: PackManifest) -> None:
    manifest.ended = now()
    manifest.status = "failed" if any(run.error for run in manifest.runs) else "complete"
    write_json(root / "manifest.json", manifest)
    report.write(root, manifest)


def write_sums(root: Path) -> None:
    draft = root / f"SHA256SUMS{DRAFT_SUFFIX}"
    sums = "".join(f"{digest}  {name}\n" for name, digest in _hashes(root).items())
    draft.write_text(sums, encoding="utf-8")
    draft.replace(root / "SHA256SUMS")


class OwnPack:
    """The record of an experiment that runs outside `lab run`.

    A script, or one pass of papermill, gives a sealed pack when it finishes or ends with an error. Cells that were run
    by hand give a draft: nobody can say which code and parameters made its results, so it is never sealed.
    """

    def __init__(self, name: str, parameters: Mapping[str, Any] | None, folder: Path, session: kernel.Session) -> None:
        self._name, self._given, self._folder, self._out = name, parameters, folder, default_folder()
        self._manifest, self._session = begin("custom"), session
        atexit.unregister(_seal_failure)  # an error from here on is no earlier experiment's
        if session.is_one_pass:
            atexit.register(_seal_failure, self)

    def write(self, error: str | None) -> Path:
        atexit.unregister(_seal_failure)
        manifest, session = self._manifest, self._session
        found, changed = session.parameters()
        parameters = found if self._given is None else dict(self._given)
        run = planned(self._name, self._name, parameters)
        manifest.id, manifest.runs, run.started = new_id(), [run], manifest.started
        if changed:
            manifest.draft = f"{' and '.join(changed)} changed midway, so some results may come from an earlier value"
        elif not session.is_one_pass:
            manifest.draft = "its cells were run by hand"
        root = (self._emptied_drafts() if manifest.draft else self._out) / manifest.id
        shutil.copytree(self._folder, root / run.name)
        close_run(root, run, parameters, None if manifest.draft else transcript.of_code(session), error)
        if manifest.draft:
            _write_report(root, manifest)
            kernel.show_draft(root / "index.html", sorted(root.glob("*/*.html")), manifest.draft, run.parameters)
        else:
            seal(root, manifest)
            print(f"Report: {root / 'index.html'}")
        return root

    def _emptied_drafts(self) -> Path:
        """JupyterLab opens only what is under its root, as the notebook's own folder is. Git is kept out."""
        folder = (Path.cwd() if "JPY_SESSION_NAME" in os.environ else self._out) / "lab-drafts" / self._name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / ".gitignore").write_text("*\n")
        return folder


def _seal_failure(pack: OwnPack) -> None:
    if error := getattr(sys, "last_value", None):
        pack.write(f"{type(error).__name__}: {error}")


def _hashes(root: Path) -> dict[str, str]:
    for draft in root.rglob(f"*{DRAFT_SUFFIX}"):  # left by a process that was killed while saving
        draft.unlink()
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return {name: sha256_of(root / name) for name in names}
