"""Checks a pack that may be a stranger's. Nothing in it is executed, and no name in it is trusted to stay inside it."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from lab.errors import LabError
from lab.evidence import checks, model, report, tables
from lab.evidence.model import Claim, NotebookRun, PackManifest, SavedExperiment
from lab.hashing import sha256_of

MAX_BYTES = 512_000_000
_LITTER = {".DS_Store", ".ipynb_checkpoints"}  # left by merely looking at a pack


@dataclass
class Verification:
    """`problems` are ways in which the pack is not what it says. An honest record of a failed run has none."""

    files: int = 0
    manifest: PackManifest | None = None
    claims: dict[str, Claim] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def verify(root: Path) -> Verification:
    if not any(os.path.lexists(root / name) for name in ("manifest.json", "SHA256SUMS")):
        raise LabError(f"{root} is not a pack: it has no manifest.json. `lab packs` lists the packs in a folder")
    result = Verification(len(dict(_walk(root, ""))) - 1, problems=list(hash_problems(root)))
    if result.problems:
        return result
    try:
        result.manifest = manifest = model.manifest(root)
        if manifest.status != ("failed" if any(run.error for run in manifest.runs) else "complete"):
            result.problems.append(f"manifest.json says {manifest.status}, which its runs do not bear out")
        if len({run.name for run in manifest.runs}) != len(manifest.runs) or not manifest.runs:
            result.problems.append("manifest.json must list each run once, and at least one")
        unlisted = {path.parent.name for path in root.glob("*/experiment.json")} - {run.name for run in manifest.runs}
        result.problems += [f"{name} holds findings that manifest.json leaves out" for name in sorted(unlisted)]
        reports = {name: (root / name).read_text(encoding="utf-8") for name in ("index.html", "README.md")}
        for run in manifest.runs:
            found = model.experiment(root, run)
            result.problems += _rederive(root, run, found, result.claims)
            if not (run.error or all(report.gives(name, text, found.answer) for name, text in reports.items())):
                result.problems.append(f"the report does not show the answer of {run.name} as recorded")
            for id, claim in found.claims.items():
                stale = [name for name, text in reports.items() if not report.states(name, text, run, id, claim)]
                result.problems += [f"{name} does not show claim {run.name}/{id} as recorded" for name in stale]
    except (ValueError, FileNotFoundError) as error:
        result.problems.append(f"the pack's own description cannot be read: {error}")
    return result


def intact(root: Path) -> PackManifest:
    result = verify(root)
    if result.problems or result.manifest is None:
        raise LabError(f"{root} does not verify: {result.problems[0]}. Run `lab verify` for the rest")
    return result.manifest


def hash_problems(root: Path, *, holds_sources: bool = False) -> Iterator[str]:
    """The folder is walked, and SHA256SUMS only compared with what was found: no name in it is ever opened.

    Source files may be of any kind and size.
    """
    entries = dict(_walk(root, ""))
    if irregular := [name for name, status in entries.items() if not stat.S_ISREG(status.st_mode)]:
        yield from (f"{name} is a link or a special file, and was not read" for name in irregular)
        return
    if (size := sum(status.st_size for status in entries.values())) > MAX_BYTES and not holds_sources:
        raise LabError(f"{root} holds {size:,} bytes, and a pack at most {MAX_BYTES:,}")
    if entries.pop("SHA256SUMS", None) is None:
        yield "there is no SHA256SUMS: this is a draft, or the run was killed, or is still going"
        return
    lines = (root / "SHA256SUMS").read_text(encoding="utf-8", errors="replace").splitlines()
    listed = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    for name in sorted(listed.keys() | entries.keys()):
        if name not in entries:
            yield f"{name} is missing"
        elif name not in listed:
            yield f"{name} is not in SHA256SUMS"
        elif Path(name).suffix not in model.MEDIA_TYPES and not holds_sources:
            yield f"{name} is no kind of file that a pack holds"
        elif sha256_of(root / name) != listed[name]:
            yield f"{name} has changed since the pack was sealed"


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    for path in sorted(folder.iterdir()):
        status = path.lstat()
        if path.name in _LITTER:
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, status


def _rederive(root: Path, run: NotebookRun, found: SavedExperiment, claims: dict[str, Claim]) -> Iterator[str]:
    frames = {}
    for name, table in found.tables.items():
        try:
            frames[name] = tables.read(root / run.name / table.path(name))
            if (frames[name].height, tables.digest(frames[name])) != (table.rows, table.digest):
                yield f"{run.name}/{table.path(name)} does not hold the rows that experiment.json describes"
        except Exception as error:
            yield f"{run.name}/{table.path(name)} cannot be read: {error}"
    for id, claim in found.claims.items():
        verdict, figure = claim.verdict, claim.figure
        if claim.check is not None or claim.verdict != "not run":
            try:
                verdict, figure, _ = checks.judge(claim, [frames[name] for name in claim.of])
            except Exception as error:  # the pack chose the check's tables and settings, so anything may be wrong
                yield f"claim {run.name}/{id} cannot be judged: {type(error).__name__}: {error}"
                continue
        claims[f"{run.name}/{id}"] = msgspec.structs.replace(claim, verdict=verdict, figure=figure)
        if (verdict, figure) != (claim.verdict, claim.figure):
            recorded = f"{claim.verdict} ({claim.figure})"
            yield f"claim {run.name}/{id} is recorded as {recorded}, and its observations give {verdict} ({figure})"
    if not run.error and (not found.finished or any(claim.verdict == "fail" for claim in found.claims.values())):
        yield f"{run.name} is recorded as complete, though it has a failed claim or never finished"
