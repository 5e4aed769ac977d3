"""Runs a plan through papermill into one pack, a fresh kernel for each notebook."""

import fcntl
import hashlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from lab.evidence import catalogue, model, pack
from lab.evidence.model import NotebookRun, PackManifest
from lab.evidence.plan import PlannedRun, RunPlan


def execute(
    plan: RunPlan,
    out: Path,
    *,
    resumable: bool = False,
    authors: Sequence[str] = (),
    licence: str = "",
    cwd: Path | None = None,
    done: Callable[[Path, NotebookRun, str | None], None],
) -> Path:
    """Return the sealed pack. A notebook that fails does not stop those after it.

    An interruption seals the pack as failed, unless it is `resumable`: then the same call later takes it up again,
    as it does after a kill, provided that the code, packages and machine are the same.
    """
    manifest = pack.begin(plan.profile)
    manifest.skipped = plan.skipped
    for planned in plan.runs:
        manifest.runs.append(pack.planned(planned.name, planned.notebook.name, planned.parameters))
        manifest.runs[-1].source_sha256 = planned.notebook.source_sha256
    marker = f"{_identity(plan, manifest)}{model.PARTIAL_SUFFIX}"  # says which work an unsealed pack has begun
    with ExitStack() as locks:
        if resumable and (root := _unfinished(out, marker, locks)):
            manifest = model.manifest(root)
        else:
            root = out / manifest.id
            root.mkdir(parents=True)
            model.write_json(root / "manifest.json", manifest)
            if resumable:
                fcntl.flock(locks.enter_context((root / marker).open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            for planned, run in zip(plan.runs, manifest.runs, strict=True):
                error = run.error
                if run.ended is None:
                    error = _run(planned, run, root, cwd)
                    model.write_json(root / "manifest.json", manifest)
                done(root, run, error)
        except KeyboardInterrupt:
            if resumable:
                raise
            for run in manifest.runs:
                if run.ended is None:
                    run.error = "Interrupted before it started"
        manifest.authors, manifest.licence = list(authors), licence
        pack.seal(root, manifest)
    return root


def _unfinished(out: Path, marker: str, locks: ExitStack) -> Path | None:
    """An unfinished pack of the same work. Its lock keeps a second process off one that is still being written."""
    for path in sorted(out.glob(f"*/{marker}"), reverse=True):
        with suppress(OSError):
            fcntl.flock(locks.enter_context(path.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.exists():  # its owner may have sealed it just now
                return path.parent
    return None


def _identity(plan: RunPlan, manifest: PackManifest) -> str:
    """From the parameters as given: the manifest's are scrubbed, so two files of one name look alike there."""
    runs = [(run.name, run.parameters, run.notebook.source_sha256) for run in plan.runs]
    work = manifest.profile, manifest.code.sha256, manifest.packages, manifest.machine, runs
    return hashlib.sha256(repr(work).encode()).hexdigest()


def _run(planned: PlannedRun, run: NotebookRun, root: Path, cwd: Path | None) -> str | None:
    """Returns the error in full, for the user's own terminal: the pack may keep only its type."""
    folder = root / run.name
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted attempt left
    folder.mkdir()
    defaults = model.plain(planned.notebook.defaults)
    changed = {name: value for name, value in model.plain(planned.parameters).items() if value != defaults[name]}
    terminal = sys.stderr.isatty()
    logging.getLogger("papermill").setLevel(logging.ERROR)
    run.started, error = pack.now(), None
    # The kernel's temporary files go in here too, so that they are removed even if it is killed.
    with TemporaryDirectory(prefix="lab-", ignore_cleanup_errors=True) as temporary:
        output = Path(temporary, "executed.ipynb")
        beside = str(planned.notebook.path.parent)
        environment = {"LAB_RUN": str(folder.resolve()), "LAB_NOTEBOOKS": beside, "TMPDIR": temporary}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [beside, os.environ.get("PYTHONPATH")]))
        environment["LAB_TERMINAL"] = os.ttyname(sys.stderr.fileno()) if terminal else ""
        try:
            papermill.execute_notebook(
                planned.notebook.document,
                output,
                changed,
                kernel_name="python3",
                language="python",
                cwd=cwd,
                coalesce_streams=True,  # a path that arrived in two pieces would not be scrubbed
                progress_bar=terminal and {"desc": run.name, "leave": False},
                kernel_manager_class=_kernel(environment),
            )
        except papermill.PapermillExecutionError as failure:
            error = f"{failure.ename}: {failure.evalue}"
        except BaseException as failure:
            error = "Interrupted" if isinstance(failure, KeyboardInterrupt) else f"{type(failure).__name__}: {failure}"
            if not isinstance(failure, Exception):
                raise
        finally:
            executed = None
            with suppress(OSError, ValueError):  # the kernel never started, or papermill was interrupted while saving
                executed = catalogue.read(output)
            pack.close_run(root, run, planned.parameters, executed, error)
    return error


def _kernel(environment: dict[str, str]) -> type[AsyncKernelManager]:
    class Kernel(AsyncKernelManager):
        """This very interpreter, whatever kernels the user has registered."""

        def __init__(self, **options: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # the cells get this output anyway
            await super().start_kernel(env=os.environ | environment, **quiet, **options)

    return Kernel
