"""What to run: notebooks with their parameters, from a command line, a sweep file or an earlier pack."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from lab.errors import LabError
from lab.evidence import catalogue
from lab.evidence.catalogue import Notebook
from lab.evidence.model import PackManifest, plain

MAX_RUNS = 999
CAMPAIGN = Path(__file__).with_name("templates") / "campaign.ipynb"  # what `lab campaign --pack` does
NameValuePairs = Sequence[Sequence[str]]  # the NAME VALUE pairs of -p


@dataclass(frozen=True)
class PlannedRun:
    name: str
    notebook: Notebook
    parameters: dict[str, Any]

    def __post_init__(self) -> None:
        if reason := self.notebook.settings.no_pack:
            raise LabError(f"{self.notebook.name} cannot be run into a pack: {reason}")


@dataclass(frozen=True)
class RunPlan:
    profile: str
    runs: list[PlannedRun]
    skipped: list[str] = field(default_factory=list)


class Sweep(msgspec.Struct, forbid_unknown_fields=True):
    notebook: str
    grid: dict[str, list[Any]]
    parameters: dict[str, Any] = {}
    profile: Literal["smoke", "standard", "large"] | None = None


def notebooks(names: Sequence[str], profile: str, words: NameValuePairs) -> RunPlan:
    found = [catalogue.find(name) for name in names or catalogue.installed()]
    found = [notebook for notebook in found if names or not notebook.settings.no_pack]
    chosen = [notebook for notebook in found if names or profile not in notebook.settings.skip]
    if not chosen:
        raise LabError("there is no notebook to run; name one by its path")
    if len({notebook.name for notebook in chosen}) < len(chosen):
        raise LabError("two of the notebooks have one name; to run a notebook several times, use --sweep")
    catalogue.refuse_unknown([name for name, _ in words], [name for notebook in chosen for name in notebook.defaults])
    runs = [PlannedRun(each.name, each, each.parameters(profile, _typed(words, each))) for each in chosen]
    return RunPlan(profile, runs, [notebook.name for notebook in found if notebook not in chosen])


def sweep(path: Path, profile: str | None, words: NameValuePairs) -> RunPlan:
    try:
        wanted = msgspec.convert(yaml.safe_load(path.read_bytes()), Sweep)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise LabError(f"{path} is not a sweep: {error}") from error
    beside = path.parent / wanted.notebook
    notebook = catalogue.find(str(beside) if beside.is_file() else wanted.notebook)
    catalogue.refuse_unknown([*wanted.grid, *wanted.parameters, *(name for name, _ in words)], notebook.defaults)
    fixed = wanted.parameters | _typed(words, notebook)
    if both := sorted(fixed.keys() & wanted.grid.keys()):
        raise LabError(f"{both[0]} is both fixed and in the grid of {path}; give it once")
    if not 1 <= (count := math.prod(map(len, wanted.grid.values()))) <= MAX_RUNS:
        raise LabError(f"the grid of {path} makes {count:,} runs; a sweep has from 1 to {MAX_RUNS}")
    profile = profile or wanted.profile or "standard"
    runs = []
    for number, point in enumerate(itertools.product(*wanted.grid.values()), 1):
        given = fixed | dict(zip(wanted.grid, point, strict=True))
        given = {name: _checked(name, value, notebook.defaults[name]) for name, value in given.items()}
        runs.append(PlannedRun(f"{notebook.name[:76]}-{number:03}", notebook, notebook.parameters(profile, given)))
    return RunPlan(profile, runs)


def again(manifest: PackManifest, own: Sequence[str], words: NameValuePairs, *, isolated: bool) -> RunPlan:
    """The pack's runs on this installation's notebooks, or the user's `own`; never on the notebooks inside the pack.

    If they are to run `isolated`, in an empty folder, no word from the pack can name a file of the user's.
    """
    users = [catalogue.find(name) for name in own]
    known = {"campaign": CAMPAIGN} | catalogue.installed() | {notebook.name: notebook.path for notebook in users}
    if len(users) == len(manifest.runs) == 1:  # under bare papermill a run has its Experiment's name, not its file's
        known[manifest.runs[0].notebook] = users[0].path
    runs = []
    for run in manifest.runs:
        if run.notebook not in known:
            raise LabError(f"the pack ran a notebook {run.notebook} that is not installed; give it with --notebook")
        notebook = Notebook.load(known[run.notebook])
        # A parameter that the notebook has lost since is left out, and the comparison says so.
        recorded = {name: value for name, value in run.parameters.items() if name in notebook.defaults}
        given, swept = _typed(words, notebook), manifest.varied(run)
        if flattened := sorted(given.keys() & swept.keys()):
            raise LabError(f"the pack is a sweep over {flattened[0]}, so -p cannot give it; use --sweep FILE")
        usual = [plain(notebook.parameters(profile, {})) for profile in ("smoke", "standard", "large")]
        for name, value in recorded.items():
            # A subject is a file only if it has a suffix, so the subject `lab` is not the folder ./lab.
            harmless = _harmless(value, may_name_file=not isolated and "subject" not in name)
            trusted = name not in run.withheld and (harmless or any(value == each[name] for each in usual))
            if not trusted and name not in given:
                how = "--sweep FILE" if name in swept else f"-p {name} VALUE"
                raise LabError(
                    f"{run.name} ran with {name} = {value!r}. A path, address or command is never taken from a pack; "
                    f"give it again with {how}"
                )
        runs.append(PlannedRun(run.name, notebook, notebook.defaults | recorded | given))
    catalogue.refuse_unknown([name for name, _ in words], [name for run in runs for name in run.parameters])
    return RunPlan(manifest.profile, runs, manifest.skipped)


def _harmless(value: Any, *, may_name_file: bool) -> bool:
    """Numbers, and names like broken/NAME that lead to no file here, point a notebook at no store or program."""
    if isinstance(value, list | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_harmless(item, may_name_file=may_name_file) for item in items)
    if not isinstance(value, str) or not value:
        return True
    name = re.fullmatch(r"([\w-]{1,80})(/[\w-]{1,80})?", value)
    return name is not None and not (may_name_file and Path(name[1]).exists())


def _typed(words: NameValuePairs, notebook: Notebook) -> dict[str, Any]:
    """Read each value as the type of its default. A list is given in brackets, or by repeating -p."""
    values: dict[str, Any] = {}
    for name, word in words:
        if name not in notebook.defaults:
            continue
        default = notebook.defaults[name]
        value = word if isinstance(default, str) else _value(name, word)
        if isinstance(default, list | tuple):
            values[name] = values.get(name, []) + (value if isinstance(value, list) else [value])
        elif name in values:
            raise LabError(f"parameter {name} is given twice; to try several values, use --sweep")
        else:
            values[name] = _checked(name, value, default)
    return values


def _value(name: str, word: str) -> Any:
    """YAML only inside brackets: outside them it would make a number of 12:30, and a boolean of a file named no."""
    if word.startswith(("[", "{")):
        try:
            return yaml.safe_load(word)
        except yaml.YAMLError as error:
            raise LabError(f"parameter {name}: {word!r} is not a well-formed list or mapping") from error
    if re.fullmatch(r"-?\d+(_\d+)*", word):
        return int(word)
    if re.fullmatch(r"[+-]?(\d*\.?\d+(e[+-]?\d+)?|inf|infinity)", word, re.I):
        return float(word)
    return {"true": True, "false": False, "null": None}.get(word.lower(), word)


def _checked(name: str, value: Any, default: Any) -> Any:
    if type(default) is int and value in (math.inf, -math.inf):  # no limit, where the limit is a count
        return value
    kind: Any = Any if default is None else list if isinstance(default, tuple) else type(default)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LabError(f"parameter {name} takes a value like {default!r}, and was given {value!r}") from error
