"""Writing a pack. It is a pack once SHA256SUMS, which comes last, is there; after that nothing changes it."""

import hashlib
import os
import platform
import secrets
import shutil
import sqlite3
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import nbformat
import psutil
from packaging.requirements import Requirement

from lab.evidence import crate, executed, report
from lab.evidence.catalogue import PACKAGE
from lab.evidence.model import FORMAT, Code, Machine, Manifest, Run, findings, write_json
from lab.evidence.scrub import Scrubber
from lab.store.hashing import sha256_of

DISTRIBUTION = "traceable-lab"


def default_folder() -> Path:
    """JupyterLab starts a kernel in the notebook's folder, and packs belong beside that, not in it."""
    here = Path.cwd()
    return Path(
        os.environ.get("LAB_EVIDENCE") or (here.parent if here.name == "notebooks" else here) / "evidence"
    ).resolve()


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def new_id() -> str:
    return f"{now():%Y-%m-%d}-{secrets.token_hex(4)}"


def begin(profile: str) -> Manifest:
    return Manifest(FORMAT, new_id(), profile, now(), _code(), _machine(), _packages())


def planned(name: str, notebook: str, parameters: dict[str, Any]) -> Run:
    given = plain(parameters)
    kept = Scrubber().parameters(given)
    return Run(name, notebook, kept, [key for key in kept if kept[key] != given[key]])


def plain(parameters: dict[str, Any]) -> Any:
    """Parameters as a manifest gives them back: tuples as lists, dates and paths as text."""
    return msgspec.json.decode(msgspec.json.encode(parameters, enc_hook=str))


def close_run(root: Path, run: Run, notebook: Any, error: str | None) -> None:
    """Keep the executed notebook, cleaned, and record how the run ended."""
    scrubber, found = Scrubber(), findings(root, run)
    if error is None and not found.finished:
        error = "Unfinished: the notebook ended without calling finish() on an Experiment"
    if notebook is not None:
        clean = executed.cleaned(notebook, scrubber, private=found.private)
        nbformat.write(clean, root / run.name / "notebook.ipynb")
    if error is not None:
        run.error = error.partition(":")[0] if found.private else scrubber.text(error)[:2000]
    run.ended = now()


def seal(root: Path, manifest: Manifest) -> None:
    manifest.ended = now()
    manifest.status = "failed" if any(run.error for run in manifest.runs) else "complete"
    write_json(root / "manifest.json", manifest)
    report.write(root, manifest)
    write_json(root / "ro-crate-metadata.json", crate.describe(manifest, _hashes(root)))
    draft = root / "SHA256SUMS.new"
    sums = "".join(f"{digest}  {name}\n" for name, digest in _hashes(root).items())
    draft.write_text(sums, encoding="utf-8")
    draft.replace(root / "SHA256SUMS")
    report.index(root.parent)


def _hashes(root: Path) -> dict[str, str]:
    for draft in root.rglob("*.new"):  # left by a process that was killed while saving
        draft.unlink()
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return {name: sha256_of(root / name) for name in names}


def _code() -> Code:
    sources = sorted(
        path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*") if path.suffix in (".py", ".sql")
    )
    digest = hashlib.sha256("".join(f"{sha256_of(PACKAGE / name)}  {name}\n" for name in sources).encode()).hexdigest()
    commit = dirty = None
    # Only the package's own checkout counts: a wheel may well be installed inside some other repository.
    if (PACKAGE.parent / ".git").exists() and shutil.which("git"):
        commit = _git("rev-parse", "HEAD") or None
        dirty = bool(_git("status", "--porcelain", "--", ".", ":!evidence")) if commit else None
    return Code(metadata.version(DISTRIBUTION), digest, commit, dirty)


def _git(*arguments: str) -> str:
    done = subprocess.run(
        ["git", "--no-optional-locks", *arguments], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    return done.stdout.strip() if done.returncode == 0 else ""


def _machine() -> Machine:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = models[0].partition(":")[2].strip() if models else platform.processor()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(platform.system(), platform.machine(), processor, cores, psutil.virtual_memory().total)


def _packages() -> dict[str, str]:
    """Versions of what the project declares, and not a list of whatever else the user has installed."""
    wanted = {Requirement(line).name.lower() for line in metadata.requires(DISTRIBUTION) or []}
    found = {name: package.version for name in sorted(wanted) for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version} | found
