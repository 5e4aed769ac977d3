"""Where a pack came from: its code, sources, machine and packages, and how to describe and cite it."""

import hashlib
import json
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import yaml
from packaging.requirements import Requirement

from lab import notebooks
from lab.evidence.model import MEDIA_TYPES, Code, Machine, PackManifest
from lab.hashing import sha256_of

PACKAGE = Path(__file__).resolve().parents[1]
DISTRIBUTION = "traceable-lab"
PROFILE = "https://w3id.org/ro/wfrun/process/0.5"
SOURCES = "lab.source"  # a pack's folder for these files. No run can have that name
CARRIED = {
    "The generator of test data": ["lab/trials/corpus.py", "lab/trials/faults/workload.py"],
    "The oracle": ["lab/trials/oracle/*.py"],
    "Reconciliation and checks": ["lab/trials/reconcile.py", "lab/trials/faults/checks.py", "lab/evidence/checks.py"],
    "Contracts": ["notebooks/*.toml"],
    "The store's schema and transaction rules": ["lab/store/*.py"],
    "The manual": ["docs/*.md"],
    "The lock file": ["requirements.lock"],
}


def code() -> Code:
    files = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi")}
    files |= {f"notebooks/{path.name}": path for path in notebooks.FOLDER.glob("*.py")}
    sums = "".join(f"{sha256_of(files[name])}  {name}\n" for name in sorted(files))
    commit = dirty = None
    # Only the package's own checkout counts: a wheel may well be installed inside some other repository.
    if (PACKAGE.parent / ".git").exists() and (commit := git(PACKAGE.parent, "rev-parse", "HEAD") or None):
        dirty = bool(git(PACKAGE.parent, "status", "--porcelain", "--", ".", ":!evidence"))
    return Code(metadata.version(DISTRIBUTION), hashlib.sha256(sums.encode()).hexdigest(), commit, dirty)


def git(folder: Path, *arguments: str) -> str:
    """What Git prints; nothing if it fails, or is not installed."""
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL).strip()
    return ""


def machine() -> Machine:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    scratch = Path(tempfile.gettempdir()).resolve()
    file_system = next((mounts[folder] for folder in (scratch, *scratch.parents) if folder in mounts), "")
    host, memory_bytes = platform.uname(), psutil.virtual_memory().total
    return Machine(host.system, host.machine, processor, cores, memory_bytes, host.release, file_system)


def packages() -> dict[str, str]:
    """Versions of what the project declares, and not a list of whatever else the user has installed."""
    wanted = {Requirement(line).name.lower() for line in metadata.requires(DISTRIBUTION) or []}
    found = {name: package.version for name in sorted(wanted) for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version} | found


def copy_sources(root: Path) -> None:
    for pattern in (pattern for patterns in CARRIED.values() for pattern in patterns):
        # A wheel holds the manual, the notebooks and the lock file inside the package.
        home = PACKAGE.parent if pattern.startswith("lab/") else notebooks.FOLDER.parent
        for path in home.glob(pattern):
            copy = root / SOURCES / path.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def write_citation(root: Path, manifest: PackManifest) -> None:
    if manifest.authors:
        citation: dict[str, object] = {"cff-version": "1.2.0", "message": "Cite this pack as follows."}
        citation |= {"type": "dataset", "title": f"Evidence pack {manifest.id}"}
        citation |= {"authors": [{"name": name} for name in manifest.authors], "date-released": manifest.started.date()}
        citation |= {"license": manifest.licence} if manifest.licence else {}
        (root / "CITATION.cff").write_text(yaml.safe_dump(citation, sort_keys=False, allow_unicode=True), "utf-8")


def write_crate(root: Path, manifest: PackManifest, hashes: Mapping[str, str]) -> None:
    """After the Process Run Crate profile: one CreateAction for each notebook that ran."""
    from rocrate.model import ContextEntity
    from rocrate.rocrate import ROCrate

    crate = ROCrate(version="1.1")
    crate.metadata.extra_contexts.append("https://w3id.org/ro/terms/workflow-run/context")

    def entity(id: str, kind: str, **properties: object) -> ContextEntity:
        return crate.add(ContextEntity(crate, id, {"@type": kind, **properties}))

    crate.name, crate.datePublished = f"Evidence pack {manifest.id}", manifest.ended
    crate.description = "Executed notebooks, their raw observations, and the verdicts derived from those."
    crate.license = "Whoever publishes this pack sets its terms."
    if manifest.licence:
        crate.license = entity(f"https://spdx.org/licenses/{manifest.licence}", "CreativeWork", name=manifest.licence)
    for number, name in enumerate(manifest.authors, 1):
        crate.root_dataset.append_to("author", entity(f"#author/{number}", "Person", name=name))
    crate.root_dataset["conformsTo"] = entity(PROFILE, "CreativeWork", name="Process Run Crate", version="0.5")
    for name, digest in hashes.items():
        facts = {"name": name, "sha256": digest, "encodingFormat": MEDIA_TYPES.get(Path(name).suffix)}
        crate.add_file(dest_path=name, properties=facts)
    version = manifest.code.version + (f"+{manifest.code.commit}" if manifest.code.commit else "")
    for run in manifest.runs:
        if not (run.started and run.ended):
            continue
        id = f"#run/{run.name}"
        notebook = entity(f"#notebook/{run.notebook}", "SoftwareSourceCode", name=run.notebook, version=version)
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in run.parameters.items()}
        parameters = [entity(f"{id}/{name}", "PropertyValue", name=name, value=text) for name, text in texts.items()]
        results = [file for file in crate.data_entities if file.id.startswith(f"{run.name}/")]
        action = crate.add_action(notebook, id, parameters, results, {"name": f"Run of the notebook {run.notebook}"})
        action["startTime"], action["endTime"] = run.started.isoformat(), run.ended.isoformat()
        action["actionStatus"] = f"http://schema.org/{'Failed' if run.error else 'Completed'}ActionStatus"
        if run.error:
            action["error"] = run.error
        crate.root_dataset.append_to("mentions", action)
    crate.metadata.write(root)
