"""The pages of a pack. They hold no script and fetch nothing."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import jinja2
import polars as pl
from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from lab.evidence import catalogue, checks, model, tables
from lab.evidence.model import Cases, Claim, NotebookRun, PackManifest, SavedExperiment, Verdict
from lab.evidence.provenance import CARRIED, SOURCES
from lab.wording import counted, cut

TEMPLATES = Path(__file__).with_name("templates")
CSV_BYTES = 2_000_000  # a larger table is kept as Parquet alone
PASSES_LISTED, OTHERS_LISTED = 3, 20  # of the cases behind one claim or cell
# The words that a cell may start with, worst first, and the verdict whose colour each takes.
TONES = {
    "fail": "fail",
    "finding": "finding",
    "missed": "missed",
    "never promised": "missed",
    "detected": "missed",
    "partly": "missed",
    "unknown": "unknown",
    "not run": "not-run",
    "not applicable": "not-run",
    "pass": "pass",
}
_TALLY = {"pass": "passed", "fail": "failed", "finding": "found in other tools"}


@dataclass(frozen=True)
class CaseList:
    """The rows of the table `source` that stand behind one statement."""

    title: str
    figure: str
    source: str
    rows: pl.DataFrame

    def by_verdict(self) -> list[tuple[str, int, pl.DataFrame]]:
        """Each verdict, worst first, with its count and the rows that the page has room for."""
        if "verdict" not in self.rows.columns:
            return [("", self.rows.height, self.rows.head(OTHERS_LISTED))]
        groups = {str(verdict): rows for (verdict,), rows in self.rows.group_by("verdict", maintain_order=True)}
        return [
            (verdict, rows.height, rows.drop("verdict").head(PASSES_LISTED if verdict == "pass" else OTHERS_LISTED))
            for verdict in dict.fromkeys([*sorted(groups.keys() - TONES.keys()), *TONES])
            if (rows := groups.get(verdict)) is not None
        ]


@dataclass(frozen=True)
class RunSection:
    """One run, as the templates see it."""

    folder: Path
    manifest: PackManifest
    run: NotebookRun
    found: SavedExperiment

    def has(self, path: str) -> bool:
        return (self.folder / path).exists()

    def frame(self, path: str) -> pl.DataFrame:
        return tables.read(self.folder / path)

    def shown(self, name: str) -> pl.DataFrame:
        """A table's columns that are meant for people."""
        table = self.found.tables[name]
        frame = self.frame(table.path(name))
        return frame if table.shown is None else frame.select(table.shown)

    def picture(self, name: str) -> str:
        """Pages hold their pictures and style, since JupyterLab's viewer lets a page load no other file."""
        return base64.b64encode((self.folder / f"figures/{name}.png").read_bytes()).decode()

    @cached_property
    def cases(self) -> dict[str, CaseList]:
        """By their anchors in cases.html: the rows behind each finding or claim on verdicts, and each linked cell."""
        lists = {}
        for id, claim in self.found.claims.items():
            table = self.found.tables[claim.of[0]] if claim.of else None
            if table and (claim.cause or "verdict" in (table.shown or ())):
                rows = checks.narrowed(self.frame(table.path(claim.of[0])), claim.where).select(table.shown or pl.all())
                lists[f"claim.{id}"] = CaseList(claim.statement, claim.figure, claim.of[0], rows)
        for name, table in self.found.tables.items():
            if table.cases:
                lists |= self._behind_cells(name, self.frame(table.path(name)), table.cases)
        return {anchor: found for anchor, found in lists.items() if found.rows.height}

    def _behind_cells(self, name: str, matrix: pl.DataFrame, cases: Cases) -> dict[str, CaseList]:
        saved = self.found.tables[cases.table]
        every = self.frame(saved.path(cases.table))
        lists = {}
        for down, (row_name, *cells) in enumerate(matrix.iter_rows()):
            in_row = every.filter(pl.concat_list(cases.row).list.contains(row_name))
            for across, (column_name, cell) in enumerate(zip(matrix.columns[1:], cells, strict=True), 1):
                rows = in_row.filter(pl.col(cases.column) == column_name) if cases.column else in_row
                title = f"{row_name}: {column_name}"
                lists[f"{name}.{down}.{across}"] = CaseList(
                    title, cell, cases.table, rows.select(saved.shown or pl.all())
                )
        return lists


def sections_of(root: Path, manifest: PackManifest) -> list[RunSection]:
    return [RunSection(root / run.name, manifest, run, model.experiment(root, run)) for run in manifest.runs]


def write(root: Path, manifest: PackManifest) -> None:
    sections = sections_of(root, manifest)
    for section in sections:
        for name, table in section.found.tables.items():
            if table.shown != [] and len(content := tables.as_csv(section.shown(name))) <= CSV_BYTES:
                (section.folder / table.path(name)).with_suffix(".csv").write_bytes(content)
        if section.found.tables:
            render("data.html", section.folder / "data.html", s=section)
        if section.cases:
            render("cases.html", section.folder / "cases.html", s=section)
        if section.has("notebook.ipynb"):
            cells = catalogue.read(section.folder / "notebook.ipynb").cells
            render("notebook.html", section.folder / "notebook.html", s=section, cells=cells)
    claims = [(section, id, claim) for section in sections for id, claim in section.found.claims.items()]
    sources = {
        role: sorted(path.relative_to(root) for pattern in patterns for path in (root / SOURCES).glob(pattern))
        for role, patterns in CARRIED.items()
    }
    for template, page in (("index.html", "index.html"), ("pack.md", "README.md")):
        render(template, root / page, manifest=manifest, sections=sections, claims=claims, sources=sources)


def gives(page: str, text: str, *sentences: str) -> bool:
    """Whether some text of this page holds each sentence."""
    return all((_inline if page == "README.md" else escape)(sentence) in text for sentence in sentences)


def states(page: str, text: str, run: NotebookRun, id: str, claim: Claim) -> bool:
    """Whether a report, perhaps in an older layout, gives this claim the verdict and figure that were recorded."""
    if page == "README.md":
        rows = [line for line in text.splitlines() if line.startswith(f"| {_mark(claim.verdict)} |")]
    else:
        row = text.partition(f'<tr id="{run.name}.{id}">')[2].partition("</tr>")[0]
        rows = [row] if f">{claim.verdict}<" in row else []
    return any(gives(page, row, claim.statement, claim.figure, claim.cause, claim.replay) for row in rows)


def tally(claims: Iterable[Claim]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    return ", ".join(f"{counts[v]:,} {_TALLY.get(v, v)}" for v in get_args(Verdict) if counts[v]) or "no claims"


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
    text = "\N{EN DASH}" if value is None else ", ".join(map(_cell, value)) if isinstance(value, list) else str(value)
    return cut(text, 200)


def _tone(value: object) -> str:
    """The CSS class of a cell that starts with a verdict."""
    match = re.match(rf"({'|'.join(TONES)})\b", value) if isinstance(value, str) else None
    return TONES[match[1]] if match else ""


def _duration(started: datetime, ended: datetime) -> str:
    minutes, seconds = divmod(int((ended - started).total_seconds()), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def render(template: str, path: Path, **context: Any) -> None:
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
_PAGES.globals |= {"duration": _duration, "attached_as": model.attached_as, "counted": counted}
_PAGES.filters |= {"cell": _cell, "tone": _tone, "tally": tally, "settings": _settings, "md": _inline, "mark": _mark}
_PAGES.filters["markdown"] = lambda text: Markup(_MARKDOWN.render(text))
