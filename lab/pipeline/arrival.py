"""Which files are complete deliveries. Modification times are never consulted."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lab.errors import LabError
from lab.feeds.control import load_control
from lab.pipeline.context import notices
from lab.store.findings import Control

CONTROL_SUFFIXES = (".control.json", ".ctl")
UNFINISHED_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", "~")
NOT_DATA = ("thumbs.db", "desktop.ini")


class Delivery(NamedTuple):
    path: Path
    control: Control | None = None


def unfinished(path: Path) -> bool:
    name = path.name.lower()
    return name.startswith((".", "~")) or name.endswith(UNFINISHED_SUFFIXES) or name in NOT_DATA


def in_folder(folder: Path, *, needs_control: bool) -> list[Delivery]:
    """Files under their final names; or, if the supplier uses control files, only those that one names."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    controls = [path for path in files if any(suffix in path.name.lower() for suffix in CONTROL_SUFFIXES)]
    data = [path for path in files if path not in controls and not unfinished(path) and path.suffix != ".toml"]
    if not (controls or needs_control):
        return [Delivery(path) for path in data]
    complete = []
    for path in controls:
        if unfinished(path):
            continue
        try:
            control = load_control(path)
        except LabError as error:
            notices.warning("%s Its data file is left for a later run.", error)
            continue
        stem = path.name[: -next(len(s) for s in CONTROL_SUFFIXES if s in path.name.lower())]
        named = [p for p in data if p.name == control.file or (not control.file and stem in (p.name, p.stem))]
        if len(named) == 1:
            complete.append(Delivery(named[0], control))
        else:
            notices.warning("%s names %d of the files in its folder, and must name one.", path.name, len(named))
    for path in sorted(set(data) - {delivery.path for delivery in complete}):
        notices.warning("%s has no control file yet, and is left for a later run.", path.name)

    def stated_order(delivery: Delivery) -> tuple[int, str, Path]:
        control = delivery.control or Control()
        return control.sequence or 0, str(control.business_date), delivery.path

    return sorted(complete, key=stated_order)


def deliveries(paths: Iterable[str | Path], *, needs_control: bool) -> list[Delivery]:
    """Every path is looked at before any is ingested, so a misspelt one changes nothing."""
    found = []
    for path in map(Path, paths):
        found += in_folder(path, needs_control=needs_control) if path.is_dir() else [Delivery(require_file(path))]
    return found


def require_file(path: Path) -> Path:
    if not path.is_file():
        raise LabError(f"{path} is not a file that can be read. Nothing was changed.", path=str(path))
    return path
