"""Many packs at once: the index of their folder, and one table from all their runs."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from lab.errors import LabError, NotFound
from lab.evidence import model, tables
from lab.evidence.model import Claim, NotebookRun, PackManifest

if TYPE_CHECKING:
    from lab.evidence.report import RunSection

SIZES = {"smoke": 1, "standard": 2, "large": 3}
GENERATED = "<!-- Written by `lab packs` and `lab run`, which will replace it. -->"


def load(table: str, *places: str | Path, notebook: str | None = None) -> pl.DataFrame:
    """The rows of the table of this name from every run that saved one, in packs or folders of packs.

    Before its own columns stand `pack`, `commit`, `notebook`, `run` and each parameter of the run. One whose name is
    taken gains an underscore, and a parameter that is a list or mapping is given as JSON.
    """
    found: list[tuple[dict[str, Any], pl.DataFrame]] = []
    others: set[str] = set()
    for root in dict.fromkeys(root.resolve() for place in places or ["evidence"] for root in _packs_at(Path(place))):
        manifest = model.manifest(root)
        for run in (run for run in manifest.runs if notebook in (None, run.notebook)):
            saved = model.experiment(root, run).tables
            others |= saved.keys()
            if table in saved:
                rows = tables.read(root / run.name / saved[table].path(table))
                if tables.digest(rows) != saved[table].digest:
                    raise LabError(f"the table {table} of {root / run.name} has changed; run `lab verify {root}`")
                found.append((_circumstances(manifest, run), rows))
    if not found:
        raise NotFound(f"no run saved a table {table!r}; there are: {', '.join(sorted(others)) or 'none'}")
    own = list(dict.fromkeys(name for _, rows in found for name in rows.columns))
    labels = pl.DataFrame([facts for facts, _ in found], infer_schema_length=None, strict=False)
    labels = labels.rename(lambda name: f"{name}_" if name in own else name)
    return pl.concat(
        [labels[number].join(rows, how="cross", maintain_order="right") for number, (_, rows) in enumerate(found)],
        how="diagonal_relaxed",
    )


def _packs_at(place: Path) -> list[Path]:
    sealed = [place] if (place / "SHA256SUMS").exists() else sorted(sums.parent for sums in place.glob("*/SHA256SUMS"))
    if not sealed:
        raise NotFound(f"{place} is not a pack, and holds none")
    return sealed


def _circumstances(manifest: PackManifest, run: NotebookRun) -> dict[str, Any]:
    facts = {"pack": manifest.id, "commit": manifest.code.commit, "notebook": run.notebook, "run": run.name}
    return facts | {
        f"{name}_" if name in facts else name: json.dumps(value) if isinstance(value, list | dict) else value
        for name, value in run.parameters.items()
    }


def index(folder: Path) -> list[dict[str, Any]]:
    """List the sealed packs, newest first, and rewrite the folder's index unless the files there are the user's own."""
    from lab.evidence import provenance, report

    packs: dict[str, list[RunSection]] = {}
    for root in (sums.parent for sums in folder.glob("*/SHA256SUMS")):
        with suppress(OSError, ValueError, LabError):  # `lab verify` says what is wrong; it must not stop a run
            if sections := report.sections_of(root, model.manifest(root)):
                packs[root.name] = sections
    names = sorted(packs, key=lambda name: (packs[name][0].manifest.started.timestamp(), name), reverse=True)

    # The first two pages are committed, so a run of one's own must leave them unchanged.
    published = [name for name in names if not provenance.git(folder, "check-ignore", f"./{name}/SHA256SUMS")]
    pages = [("packs.html", "index.html", published), ("packs.md", "README.md", published)]
    if published != names or (folder / "all.html").exists():
        pages.append(("packs.html", "all.html", names))
    for template, page, listed in pages:
        if not (folder / page).exists() or GENERATED.encode() in (folder / page).read_bytes():
            shown = {name: packs[name] for name in listed}
            report.render(template, folder / page, packs=shown, generated=GENERATED, **_largest(list(shown.values())))
    return [
        {"pack": name, "started": (manifest := packs[name][0].manifest).started, "profile": manifest.profile}
        | {"status": manifest.status, "claims": report.tally(c for s in packs[name] for c in s.found.claims.values())}
        | {"notebooks": ", ".join(dict.fromkeys(run.notebook for run in manifest.runs))}
        for name in names
    ]


def _largest(packs: list[list["RunSection"]]) -> dict[str, Any]:
    """Each answer, and each claim, from the largest pack that has it. Of each size only the newest run counts."""
    newest = {(section.run.name, section.manifest.profile): section for pack in reversed(packs) for section in pack}
    answers: dict[str, RunSection] = {}
    claims: dict[tuple[str, str], tuple[RunSection, str, Claim]] = {}
    for section in sorted(newest.values(), key=lambda section: SIZES.get(section.manifest.profile, 0)):
        name, found = section.run.name, section.found
        if found.answer or section.run.error or name not in answers or not answers[name].found.answer:
            answers[name] = section
        # What a smaller pack left out is no longer of interest, and what it judged stands until this one does so.
        claims = {key: kept for key, kept in claims.items() if key[0] != name or kept[2].verdict != "not run"}
        for id, claim in found.claims.items():
            if claim.verdict != "not run" or (name, id) not in claims:
                claims[name, id] = section, id, claim
    order = dict.fromkeys(section.run.name for pack in sorted(packs, key=len, reverse=True) for section in pack)
    return {"sections": [answers[name] for name in order], "claims": list(claims.values())}
