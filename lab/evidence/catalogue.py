"""The notebooks that come with the package, and the parameters that a notebook declares."""

import ast
import difflib
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from lab.errors import LabError
from lab.evidence.model import named
from lab.notebooks import FOLDER


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """The `lab` entry of a notebook's metadata. `skip` lists the profiles whose default run leaves it out.

    `no_pack` says why a notebook cannot be run into a pack at all.
    """

    standard: dict[str, Any] = {}
    large: dict[str, Any] = {}
    skip: list[str] = []
    no_pack: str = ""


@dataclass(frozen=True)
class Notebook:
    path: Path
    defaults: dict[str, Any]
    settings: Settings
    document: Any

    @classmethod
    def load(cls, path: Path) -> "Notebook":
        try:
            document = read(path)
            settings = msgspec.convert(document.metadata.get("lab", {}), Settings)
        except ValueError as error:
            raise LabError(f"{path.name} cannot be read as a notebook: {error}") from error
        code = [cell for cell in document.cells if cell.cell_type == "code"]
        tagged = [cell for cell in code if "parameters" in cell.metadata.get("tags", [])]
        if not tagged and (place := likely_parameters([cell.source for cell in code])) is not None:
            code[place].metadata.tags, tagged = ["parameters"], [code[place]]
        defaults = literals("\n".join(cell.source for cell in tagged))
        if defaults is None:
            raise LabError(f"the parameters cell of {path.name} may hold only lines such as `name = literal`")
        refuse_unknown([*settings.standard, *settings.large], defaults)
        return cls(path, defaults, settings, document)

    @property
    def name(self) -> str:
        return named(_name(self.path))

    @property
    def source_sha256(self) -> str:
        """Of its code cells, and of the modules beside it."""
        code = [cell.source.encode() for cell in self.document.cells if cell.cell_type == "code"]
        modules = [path.read_bytes() for path in sorted(self.path.parent.glob("*.py"))]
        return hashlib.sha256(b"\0".join(code + modules)).hexdigest()

    def parameters(self, profile: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The cell's own values are the smoke profile. Each larger profile changes some of the one before."""
        standard = self.settings.standard if profile != "smoke" else {}
        large = self.settings.large if profile == "large" else {}
        return self.defaults | standard | large | {name: given[name] for name in given if name in self.defaults}


def read(path: Path) -> Any:
    import nbformat  # a second of start-up, which a kernel under `lab run` has no need to pay

    try:
        return nbformat.reads(path.read_text(encoding="utf-8"), as_version=4)
    except (AttributeError, nbformat.ValidationError) as error:
        raise ValueError(error) from error


def example(name: str) -> Path:
    """A file that lies beside the notebooks, wherever they are installed and whatever the working directory."""
    return FOLDER / name


def installed() -> dict[str, Path]:
    return {_name(path): path for path in sorted(FOLDER.glob("*.ipynb"))}


def find(name: str) -> Notebook:
    """An installed notebook by name (`tour`, `01-tour`), or anyone's by its path."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Notebook.load(Path(name).resolve())
    known = installed()
    path = known.get(name) or next((path for path in known.values() if name in (path.stem, path.name)), None)
    if path is None:
        raise LabError(f"no notebook is named {name!r}; give a path, or one of {', '.join(known)}")
    return Notebook.load(path)


def likely_parameters(cells: Sequence[str]) -> int | None:
    """Where no tag is to be seen, the parameters cell is the first cell of literals that later code reads."""
    assigned = [literals(cell) or {} for cell in cells]
    code = ["" if names else cell for cell, names in zip(cells, assigned, strict=True)]
    return next((n for n, names in enumerate(assigned) if names.keys() & re.findall(r"\w+", " ".join(code[n:]))), None)


class _Infinities(ast.NodeTransformer):
    """Python has no literal for infinity or NaN, and papermill writes float("inf")."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        written = re.fullmatch(r"float\('(-?inf|nan)'\)", ast.unparse(node))
        return ast.Constant(float(written[1])) if written else node


def literals(source: str) -> dict[str, Any] | None:
    """The values that a cell assigns, or None if it does anything else. Nothing is executed."""
    values = {}
    try:
        for statement in _Infinities().visit(ast.parse(source)).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    values[name] = ast.literal_eval(value)
                case _:
                    return None
    except (SyntaxError, TypeError, ValueError):
        return None
    return values


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    """papermill only warns, and the notebook then runs at a size that nobody asked for."""
    known = sorted(set(known))
    for name in given:
        if name not in known:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise LabError(f"unknown parameter {name!r}; there are: {', '.join(known) or 'none'}.{near}")


def _name(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", re.sub(r"^\d+-", "", path.stem)).strip("-_")
