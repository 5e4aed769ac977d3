"""What a pack says about itself. A pack may be a stranger's, so every name that becomes a path is constrained."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from lab.errors import LabError

FORMAT = 1
NAME = r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,79}\Z"
# The only kinds of file in a pack.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".ipynb": "application/x-ipynb+json",
    ".json": "application/json",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".png": "image/png",
    ".sql": "application/sql",
}

Name = Annotated[str, Meta(pattern=NAME)]
Verdict = Literal["pass", "fail", "missed", "unknown", "not run"]
Kind = Literal["observations", "timings", "histories"]


def named(name: str) -> str:
    if not re.match(NAME, name):
        raise LabError(f"{name!r} cannot be a name in a pack: use up to 80 letters, digits, hyphens and underscores")
    return name


class Table(Struct):
    """Raw rows in <kind>/<name>.parquet. Only observations must reproduce. A captioned table is shown in the report."""

    kind: Kind
    rows: int
    digest: str
    caption: str | None = None

    def path(self, name: str) -> str:
        return f"{self.kind}/{name}.parquet"


class Claim(Struct, omit_defaults=True):
    """A statement, how to judge it, and what came of that. A bar may be missed without failing the run."""

    statement: str
    verdict: Verdict
    figure: str
    scope: str = ""
    check: str | None = None
    of: list[Name] = []
    where: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    bar: bool = False

    def __repr__(self) -> str:
        return f"{self.verdict.upper()}: {self.statement}\n{self.figure}"


class Findings(Struct):
    """One notebook's experiment.json, saved after every step so that a crash loses nothing before it."""

    name: Name
    question: str
    private: bool = False
    finished: bool = False
    tables: dict[Name, Table] = {}
    claims: dict[Name, Claim] = {}
    figures: dict[Name, str] = {}
    limits: list[str] = []


class Run(Struct):
    """One execution of one notebook, kept in the pack's folder `name`. `withheld` parameters were scrubbed."""

    name: Name
    notebook: Name
    parameters: dict[str, Any]
    withheld: list[str] = []
    source_sha256: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    error: str | None = None


class Code(Struct):
    """`sha256` covers the installed package's source. Outside a checkout there is no commit."""

    version: str
    sha256: str
    commit: str | None
    dirty: bool | None


class Machine(Struct):
    system: str
    architecture: str
    processor: str
    cores: int
    memory_bytes: int


class Manifest(Struct):
    format: int
    id: Name
    profile: str
    started: datetime
    code: Code
    machine: Machine
    packages: dict[str, str]
    runs: list[Run] = []
    skipped: list[Name] = []
    ended: datetime | None = None
    status: Literal["running", "complete", "failed"] = "running"


class _Format(Struct):
    format: int


def manifest(root: Path) -> Manifest:
    content = (root / "manifest.json").read_bytes()
    if (found := msgspec.json.decode(content, type=_Format).format) != FORMAT:
        raise LabError(f"{root} is a pack of format {found}, and this lab reads format {FORMAT}; install a newer one")
    return msgspec.json.decode(content, type=Manifest)


def findings(root: Path, run: Run) -> Findings:
    """A notebook that failed before it made an Experiment has found nothing."""
    path = root / run.name / "experiment.json"
    return msgspec.json.decode(path.read_bytes(), type=Findings) if path.exists() else Findings(run.notebook, run.name)


def write_json(path: Path, value: object) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")
    draft.replace(path)
