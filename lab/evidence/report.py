"""The pages of a pack, and the index of a folder of packs. They hold no script and fetch nothing."""

import base64
import json
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import jinja2
import msgspec
import polars as pl
from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from lab.errors import LabError
from lab.evidence import catalogue, model, tables
from lab.evidence.model import Claim, Findings, Manifest, Run, Verdict

TEMPLATES = Path(__file__).with_name("templates")
GENERATED = "<!-- Written by `lab packs` and `lab run`, which will replace it. -->"
_TALLY = {"pass": "passed", "fail": "failed", "missed": "missed", "unknown": "unknown", "not run": "not run"}


@dataclass(frozen=True)
class Section:
    """One run, as the templates see it. `varied` holds the parameters that tell it from others of its notebook."""

    folder: Path
    run: Run
    found: Findings
    varied: dict[str, Any]

    def has(self, path: str) -> bool:
        return (self.folder / path).exists()

    def text(self, path: str) -> str:
        return (self.folder / path).read_text(encoding="utf-8")

    def frame(self, path: str) -> pl.DataFrame:
        return tables.read(self.folder / path)

    def image(self, encoded: str) -> str:
        """The saved figure with these bytes, so that the notebook's page need not hold a third copy."""
        content = base64.b64decode(encoded)
        names = [f"figures/{name}.png" for name in self.found.figures]
        inline = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        return next((name for name in names if (self.folder / name).read_bytes() == content), inline)


def write(root: Path, manifest: Manifest) -> None:
    sections = []
    for run in manifest.runs:
        siblings = [other.parameters for other in manifest.runs if other.notebook == run.notebook]
        varied = {name: value for name, value in run.parameters.items() if any(s[name] != value for s in siblings)}
        sections.append(section := Section(root / run.name, run, model.findings(root, run), varied))
        if section.found.tables:
            _render("data.html", section.folder / "data.html", s=section)
        if section.has("notebook.ipynb"):
            cells = catalogue.read(section.folder / "notebook.ipynb").cells
            _render("notebook.html", section.folder / "notebook.html", s=section, cells=cells)
    claims = [claim for section in sections for claim in section.found.claims.values()]
    for template, page in (("index.html", "index.html"), ("pack.md", "README.md")):
        _render(template, root / page, manifest=manifest, sections=sections, claims=claims)
    shutil.copyfile(TEMPLATES / "style.css", root / "style.css")


def states(page: str, text: str, run: Run, id: str, claim: Claim) -> bool:
    """Whether a report, perhaps in an older layout, gives this claim the verdict and figure that were recorded."""
    if page == "README.md":
        lines = [line for line in text.splitlines() if line.startswith(f"| {_mark(claim.verdict)} |")]
        return any(_inline(claim.statement) in line and _inline(claim.figure) in line for line in lines)
    row = text.partition(f'<tr id="{run.name}.{id}">')[2].partition("</tr>")[0]
    return all(part in row for part in (f">{claim.verdict}<", escape(claim.statement), escape(claim.figure)))


def index(folder: Path) -> list[dict[str, Any]]:
    """List the sealed packs, newest first, and rewrite the folder's index unless the files there are the user's own."""
    packs: list[dict[str, Any]] = []
    for sums in folder.glob("*/SHA256SUMS"):
        try:
            manifest = model.manifest(sums.parent)
            claims = [claim for run in manifest.runs for claim in model.findings(sums.parent, run).claims.values()]
        except (OSError, msgspec.DecodeError, LabError):
            continue  # `lab verify` says what is wrong with it; it must not stop a run from being sealed
        packs.append(
            {"pack": sums.parent.name, "started": manifest.started, "profile": manifest.profile}
            | {"status": manifest.status, "claims": tally(claims)}
            | {"notebooks": ", ".join(dict.fromkeys(run.notebook for run in manifest.runs))}
        )
    packs.sort(key=lambda pack: (pack["started"].timestamp(), pack["pack"]), reverse=True)
    # The README is committed, so it lists only the packs that are, and a run of one's own leaves it unchanged.
    published = [pack for pack in packs if not _ignored(folder / pack["pack"])]
    for template, page, listed in (("packs.html", "index.html", packs), ("packs.md", "README.md", published)):
        if not (folder / page).exists() or GENERATED.encode() in (folder / page).read_bytes():
            _render(template, folder / page, packs=listed, generated=Markup(GENERATED))
    return packs


def tally(claims: Iterable[Claim]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    return ", ".join(f"{counts[v]:,} {_TALLY[v]}" for v in get_args(Verdict) if counts[v]) or "no claims"


def _ignored(root: Path) -> bool:
    asked = ["git", "check-ignore", "--quiet", "--", f"./{root.name}/SHA256SUMS"]
    return bool(shutil.which("git")) and subprocess.run(asked, cwd=root.parent, capture_output=True).returncode == 0


def _inline(text: object) -> str:
    """Text that stays text in a line of Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", " ".join(str(text).split()))


def _mark(verdict: str) -> str:
    return verdict if verdict == "pass" else f"**{verdict}**"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        exact = Decimal(value)
        return f"{exact:f}" if 1900 < exact < 2100 else f"{exact:,f}"  # a year takes no comma
    text = "\N{EN DASH}" if value is None else str(value)
    return text if len(text) <= 200 else f"{text[:200]}…"


def _tone(value: object) -> str:
    """The CSS class of a cell that starts with a verdict."""
    match = re.match(rf"({'|'.join(get_args(Verdict))})\b", value) if isinstance(value, str) else None
    return match[1].replace(" ", "-") if match else ""


def _duration(started: datetime, ended: datetime) -> str:
    minutes, seconds = divmod(int((ended - started).total_seconds()), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def _render(template: str, path: Path, **context: Any) -> None:
    path.write_text(_PAGES.get_template(template).render(context), encoding="utf-8")


_MARKDOWN = MarkdownIt("js-default").disable("image")  # this preset escapes HTML
_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_PAGES.globals |= {"duration": _duration}
_PAGES.filters |= {"cell": _cell, "tone": _tone, "tally": tally, "settings": _settings, "md": _inline, "mark": _mark}
_PAGES.filters["markdown"] = lambda text: Markup(_MARKDOWN.render(text))
