"""Many packs at once: the index of their folder, and one table from all their runs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from lab.errors import LabError, NotFound
from lab.evidence import model, tables
from lab.evidence.model import Claim, NotebookRun, PackManifest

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


@dataclass(frozen=True)
class ListedPack:
    """A pack as the index shows it."""

    name: str
    manifest: PackManifest
    claims: list[tuple[NotebookRun, str, Claim]]

    @property
    def notebooks(self) -> list[str]:
        return list(dict.fromkeys(run.notebook for run in self.manifest.runs))

    def judged(self, notebook: str) -> dict[str, Claim]:
        return {id: claim for run, id, claim in self.claims if run.notebook == notebook and claim.verdict != "not run"}

    def gaps(self, packs: list["ListedPack"]) -> list[tuple[str, "ListedPack", list[Claim]]]:
        """For each notebook that left something out: the newest pack that judged more of its claims, and those."""
        incomplete = [run.notebook for run, _, claim in self.claims if claim.verdict == "not run"]
        gaps = []
        for notebook in dict.fromkeys([*incomplete, *self.manifest.skipped]):
            here = self.judged(notebook)
            for other in packs:
                if more := [claim for id, claim in other.judged(notebook).items() if id not in here]:
                    gaps.append((notebook, other, more))
                    break
        return gaps


def index(folder: Path) -> list[dict[str, Any]]:
    """List the sealed packs, newest first, and rewrite the folder's index unless the files there are the user's own."""
    from lab.evidence import provenance, report

    packs = []
    for root in (sums.parent for sums in folder.glob("*/SHA256SUMS")):
        try:
            manifest = model.manifest(root)
            claims = [(run, *claim) for run in manifest.runs for claim in model.experiment(root, run).claims.items()]
        except (OSError, ValueError, LabError):
            continue  # `lab verify` says what is wrong with it; it must not stop a run from being sealed
        packs.append(ListedPack(root.name, manifest, claims))
    packs.sort(key=lambda pack: (pack.manifest.started.timestamp(), pack.name), reverse=True)

    # The first two pages are committed, so a run of one's own must leave them unchanged.
    published = [pack for pack in packs if not provenance.git(folder, "check-ignore", f"./{pack.name}/SHA256SUMS")]
    pages = [("packs.html", "index.html", published), ("packs.md", "README.md", published)]
    if len(published) < len(packs) or (folder / "all.html").exists():
        pages.append(("packs.html", "all.html", packs))
    for template, page, listed in pages:
        if not (folder / page).exists() or GENERATED.encode() in (folder / page).read_bytes():
            report.render(template, folder / page, packs=listed, generated=GENERATED)
    return [
        {"pack": pack.name, "started": pack.manifest.started, "profile": pack.manifest.profile}
        | {"status": pack.manifest.status, "claims": report.tally(claim for *_, claim in pack.claims)}
        | {"notebooks": ", ".join(pack.notebooks)}
        for pack in packs
    ]
