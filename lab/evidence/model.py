"""What a pack says about itself. A pack may be a stranger's, so every name that becomes a path is constrained."""

import json
import math
import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from lab.errors import LabError

FORMAT = 3  # the earlier ones lack some kinds of file, the verdict `finding`, and fields that have defaults
PARTIAL_SUFFIX = ".new"  # of files that sealing removes
NAME = r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,79}\Z"
# The only kinds of file in a pack.
MEDIA_TYPES = {
    ".cff": "application/yaml",
    ".css": "text/css",
    ".csv": "text/csv",
    ".html": "text/html",
    ".ipynb": "application/x-ipynb+json",
    ".json": "application/json",
    ".lock": "text/plain",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".py": "text/x-python",
    ".sql": "application/sql",
    ".svg": "image/svg+xml",
    ".toml": "application/toml",
    ".txt": "text/plain",
}

T = TypeVar("T")
Name = Annotated[str, Meta(pattern=NAME)]
Verdict = Literal["pass", "fail", "finding", "missed", "unknown", "not run"]
Kind = Literal["observations", "timings", "histories"]


def named(name: str) -> str:
    if not re.match(NAME, name):
        raise LabError(f"{name!r} cannot be a name in a pack: use up to 80 letters, digits, hyphens and underscores")
    return name


def attached_as(name: str) -> str:
    """An attached file's name in its run's folder, where it must not replace a page or be opened as one."""
    return name if name.endswith((".py", ".sql", ".toml")) else f"{name}.txt"


class Cases(Struct):
    """What a cell of a report's table counts: the rows of `table` that name the cell's row, and its column."""

    table: Name
    row: str
    column: str | None = None


class SavedTable(Struct, omit_defaults=True):
    """Raw rows in <kind>/<name>.parquet. Only observations must reproduce. A captioned table is shown in the report."""

    kind: Kind
    rows: int
    digest: str
    caption: str | None = None
    shown: list[str] | None = None  # the columns that are meant for people, if not all are
    cases: Cases | None = None
    scrubbed: bool = False  # some value is not kept as it was observed

    def path(self, name: str) -> str:
        return f"{self.kind}/{name}.parquet"


class Claim(Struct, omit_defaults=True):
    """A statement, how to judge it, and what came of that.

    A bar may be missed without failing the run. A claim with a `cause` is a finding: a fault in some other tool.
    """

    statement: str
    verdict: Verdict
    figure: str
    scope: str = ""
    check: str | None = None
    of: list[Name] = []
    where: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    bar: bool = False
    cause: str = ""
    replay: str = ""

    def __repr__(self) -> str:
        return f"{self.verdict.upper()}: {self.statement}\n{self.figure}"


class SavedExperiment(Struct):
    """One notebook's experiment.json, saved after every step so that a crash loses nothing before it."""

    name: Name
    question: str
    private: bool = False
    finished: bool = False
    tables: dict[Name, SavedTable] = {}
    claims: dict[Name, Claim] = {}
    figures: dict[Name, str] = {}
    limits: list[str] = []
    answer: str = ""
    attached: dict[str, str] = {}  # the SHA-256 of each file, by its name


class NotebookRun(Struct):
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
    kernel: str = ""
    file_system: str = ""  # of the temporary folder, where experiments keep their stores


class PackManifest(Struct):
    format: int
    id: Name
    profile: str
    started: datetime
    code: Code
    machine: Machine
    packages: dict[str, str]
    runs: list[NotebookRun] = []
    skipped: list[Name] = []
    ended: datetime | None = None
    status: Literal["running", "complete", "failed"] = "running"
    authors: list[str] = []
    licence: str = ""
    draft: str = ""  # why this run is not sealed

    def varied(self, run: NotebookRun) -> dict[str, Any]:
        """The parameters that tell a run of a sweep from the others."""
        siblings = [other.parameters for other in self.runs if other.notebook == run.notebook]
        return {name: value for name, value in run.parameters.items() if len({repr(s.get(name)) for s in siblings}) > 1}


def manifest(root: Path) -> PackManifest:
    if (found := _read_json(root / "manifest.json", dict[str, Any]).get("format")) not in range(1, FORMAT + 1):
        raise LabError(f"{root} is a pack of format {found}, and this lab reads 1 to {FORMAT}; install a newer one")
    return _read_json(root / "manifest.json", PackManifest)


def experiment(root: Path, run: NotebookRun) -> SavedExperiment:
    """A notebook that failed before it made an Experiment has found nothing."""
    path = root / run.name / "experiment.json"
    return _read_json(path, SavedExperiment) if path.exists() else SavedExperiment(run.notebook, run.name)


def plain(value: object) -> Any:
    """A value as it comes back from a pack: tuples as lists, dates and paths as text."""
    return json.loads(_encoded(value), object_hook=_from_json)


def write_json(path: Path, value: object) -> None:
    write_whole(path, msgspec.json.format(_encoded(value), indent=1) + b"\n")


def write_whole(path: Path, content: bytes) -> None:
    """A process that is killed meanwhile leaves the file as it was."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    partial.write_bytes(content)
    partial.replace(path)


def _read_json(path: Path, kind: type[T]) -> T:
    return msgspec.convert(json.loads(path.read_bytes(), object_hook=_from_json), kind)


def _encoded(value: object) -> bytes:
    return msgspec.json.encode(_for_json(msgspec.to_builtins(value, enc_hook=str)))


def _for_json(value: Any) -> Any:
    """JSON has no infinity, and would make null of it. It is written as {"float": "inf"}."""
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case dict():
            return {str(key): _for_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_for_json(item) for item in value]
    return value


def _from_json(value: dict[str, Any]) -> Any:
    return float(value["float"]) if value in ({"float": "inf"}, {"float": "-inf"}, {"float": "nan"}) else value
