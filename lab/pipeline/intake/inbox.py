"""Which files are deliveries: those that a caller names, and those in a folder that are complete and still wanted."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from lab.errors import LabError, StoreError
from lab.feeds.contract import Contract
from lab.feeds.control import load_control
from lab.hashing import mark, sha256_of
from lab.pipeline.intake.receive import Delivery, batch_for, by_sheet, require_file, unless_unfinished
from lab.store.entries import APPLIED
from lab.store.findings import Control
from lab.store.state import Feed, State
from lab.wording import notices

CONTROL_SUFFIXES = (".control.json", ".ctl")
UNFINISHED_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", "~")
NOT_DATA = ("thumbs.db", "desktop.ini")
QUIET_S = 1.0  # how long a file must have been left alone

Found: TypeAlias = Delivery | list[Delivery]  # what a caller named: a file, or a folder with all that is in it


def unfinished(path: Path) -> bool:
    name = path.name.lower()
    is_marker = name.startswith("_") and not path.suffix  # such as the _SUCCESS that Spark and Hadoop leave
    return is_marker or name.startswith((".", "~")) or name.endswith(UNFINISHED_SUFFIXES) or name in NOT_DATA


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


def look_up(path: Path) -> Found:
    if not path.is_dir():
        return Delivery(require_file(path))
    return [Delivery(each) for each in path.iterdir() if each.is_file()]


def in_folder(listed: Iterable[Delivery], *, needs_control: bool) -> list[Delivery]:
    """Files under their final names; or, if the supplier uses control files, only those that one names."""
    files = {delivery.path: delivery for delivery in listed}
    controls = sorted(filter(is_control, files))
    data = sorted(path for path in files if not (is_control(path) or unfinished(path) or path.suffix == ".toml"))
    if not (controls or needs_control):
        is_remote = any(delivery.remote for delivery in files.values())  # an object is listed only once it is whole
        return [files[path]._replace(in_folder=True) for path in (data if is_remote else at_rest(data))]
    complete, by_name, by_stem = [], defaultdict(list), defaultdict(list)
    for path in data:
        by_name[path.name].append(path)
        by_stem[path.stem].append(path)
    for path in controls:
        if unfinished(path):
            continue
        try:
            control = load_control(files[path].local(), files[path].remote)
        except StoreError:
            raise
        except LabError as error:
            notices.warning("%s Its data file is left for a later run.", error)
            continue
        stem = path.name[: -next(len(s) for s in CONTROL_SUFFIXES if path.name.lower().endswith(s))]
        named = by_name[control.file] if control.file else list({*by_name[stem], *by_stem[stem]})
        if len(named) == 1:
            complete.append(files[named[0]]._replace(control=control, in_folder=True))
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
    return bool(over) and batch_for(state, feed.name, sha256_of(delivery.local()), delivery) in over


def deliveries(state: State, contract: Contract, named: Iterable[Found]) -> list[Delivery]:
    """Every path is looked at before any is ingested, so a misspelt one changes nothing."""
    feed, found = state.feeds.get(contract.name), []
    # A supplier that has sent control files is waited for, even when its folder holds none just now.
    needs_control = contract.policy.control or bool(feed and feed.batches[-1].received.control)
    for each in named:
        if isinstance(each, Delivery):
            found += by_sheet(each, contract)
            continue
        for whole in in_folder(each, needs_control=needs_control):
            with unless_unfinished(whole):
                sheets = by_sheet(whole, contract)
                found += [sheet for sheet in sheets if not (feed and left_behind(state, feed, sheet))]
    return found
