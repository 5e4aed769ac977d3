"""Where a pack came from: the code, the machine and the packages, and its description as an RO-Crate."""

import hashlib
import json
import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
from packaging.requirements import Requirement
from rocrate.model import ContextEntity
from rocrate.rocrate import ROCrate

from lab import notebooks
from lab.evidence.model import MEDIA_TYPES, Code, Machine, PackManifest
from lab.hashing import sha256_of

PACKAGE = Path(__file__).resolve().parents[1]
DISTRIBUTION = "traceable-lab"
PROFILE = "https://w3id.org/ro/wfrun/process/0.5"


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
    return Machine(platform.system(), platform.machine(), processor, cores, psutil.virtual_memory().total)


def packages() -> dict[str, str]:
    """Versions of what the project declares, and not a list of whatever else the user has installed."""
    wanted = {Requirement(line).name.lower() for line in metadata.requires(DISTRIBUTION) or []}
    found = {name: package.version for name in sorted(wanted) for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version} | found


def write_crate(root: Path, manifest: PackManifest, hashes: Mapping[str, str]) -> None:
    """After the Process Run Crate profile: one CreateAction for each notebook that ran."""
    crate = ROCrate(version="1.1")
    crate.metadata.extra_contexts.append("https://w3id.org/ro/terms/workflow-run/context")

    def entity(id: str, kind: str, **properties: object) -> ContextEntity:
        return crate.add(ContextEntity(crate, id, {"@type": kind, **properties}))

    crate.name, crate.datePublished = f"Evidence pack {manifest.id}", manifest.ended
    crate.description = "Executed notebooks, their raw observations, and the verdicts derived from those."
    crate.license = "Whoever publishes this pack sets its terms."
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
