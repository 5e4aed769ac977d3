"""Which files are deliveries: those that a caller names, and those in a folder that are complete and still wanted."""

import time
from collections.abc import Iterable
from pathlib import Path

from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.feeds.control import load_control
from lab.pipeline.display import notices
from lab.pipeline.receive import Delivery, batch_for, by_sheet, require_file
from lab.store.entries import APPLIED
from lab.store.findings import Control
from lab.store.hashing import mark, sha256_of
from lab.store.state import Feed, State

CONTROL_SUFFIXES = (".control.json", ".ctl")
UNFINISHED_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", "~")
NOT_DATA = ("thumbs.db", "desktop.ini")
QUIET_S = 1.0  # how long a file must have been left alone


def unfinished(path: Path) -> bool:
    name = path.name.lower()
    return name.startswith((".", "~")) or name.endswith(UNFINISHED_SUFFIXES) or name in NOT_DATA


def is_control(path: Path) -> bool:
    """Also while it is still under a temporary name, which shows that the supplier writes control files."""
    name = path.name.lower()
    finished = next((name.removesuffix(end) for end in UNFINISHED_SUFFIXES if name.endswith(end)), name)
    return finished.endswith(CONTROL_SUFFIXES)


def at_rest(files: list[Path]) -> list[Path]:
    """Those that nobody is writing: they have stopped changing, and no visible process has them open to write."""
    if not files:
        return []
    import psutil

    before = {path: path.stat() for path in files}
    youngest_s = min(abs(time.time() - status.st_ctime) for status in before.values())
    time.sleep(max(0.0, QUIET_S - youngest_s))
    opened = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or ())
    written = {Path(file.path) for file in opened if getattr(file, "mode", "r") != "r"}  # only Linux tells the mode
    resting = []
    for path, status in before.items():
        if path.exists() and mark(path.stat()) == mark(status) and path.resolve() not in written:
            resting.append(path)
        else:
            notices.warning("%s is still being written, and is left for a later run.", path.name)
    return resting


def in_folder(folder: Path, *, needs_control: bool) -> list[Delivery]:
    """Files under their final names; or, if the supplier uses control files, only those that one names."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    controls = [path for path in files if is_control(path)]
    data = [path for path in files if path not in controls and not unfinished(path) and path.suffix != ".toml"]
    if not (controls or needs_control):
        return [Delivery(path, in_folder=True) for path in at_rest(data)]
    complete = []
    for path in controls:
        if unfinished(path):
            continue
        try:
            control = load_control(path)
        except LabError as error:
            notices.warning("%s Its data file is left for a later run.", error)
            continue
        stem = path.name[: -next(len(s) for s in CONTROL_SUFFIXES if path.name.lower().endswith(s))]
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


def left_behind(state: State, feed: Feed, delivery: Delivery) -> bool:
    """Whether a file is only still there: it came under this name before, and its batch was closed or replaced."""
    came = feed.came_as.get(delivery.name, [])
    over = {batch.id for batch in came if batch.status in ("withdrawn", "discarded") or batch.purged}
    # A replaced publication that returns after other bytes had its name is a delivery, and is held.
    over |= {batch.id for batch in came[-1:] if batch.status in APPLIED}
    over -= {batch.id for batch in came if batch.stands}
    return bool(over) and batch_for(state, feed.name, sha256_of(delivery.path), delivery) in over


def deliveries(state: State, contract: Contract, paths: Iterable[str | Path]) -> list[Delivery]:
    """Every path is looked at before any is ingested, so a misspelt one changes nothing."""
    feed, found = state.feeds.get(contract.name), []
    # A supplier that has sent control files is waited for, even when its folder holds none just now.
    needs_control = contract.policy.control or bool(feed and feed.batches[-1].received.control)
    for path in map(Path, paths):
        if path.is_dir():
            whole = in_folder(path, needs_control=needs_control)
            complete = [sheet for delivery in whole for sheet in by_sheet(delivery, contract)]
            found += [delivery for delivery in complete if not (feed and left_behind(state, feed, delivery))]
        else:
            found += by_sheet(Delivery(require_file(path)), contract)
    return found
