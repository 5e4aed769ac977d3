"""Commands that deliver files and decide about batches."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import (
    CommandGroup,
    authority_options,
    open_store,
    scheduler_option,
    together,
    version_option,
    wants_json,
)
from lab.cli.printing import print_json, report, report_outcomes, tell
from lab.errors import LabError, Refused
from lab.wording import counted

if TYPE_CHECKING:
    from lab import Contract, Delivery, Store

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h

section = CommandGroup("Delivering and deciding")

delivery_arguments = together(
    click.argument("contract_file", metavar="CONTRACT", type=Path),
    click.argument("files", metavar="FILE...", nargs=-1, required=True),
    click.option("--control", metavar="FILE", type=Path, help="The supplier's control file."),
    click.option("--supersedes", metavar="BATCH", help="The batch that this file corrects."),
)
decision_arguments = together(click.argument("batch"), authority_options)


def reuse_memory() -> None:
    """Have the allocators keep each block's buffers for the next, which otherwise go back to the kernel.

    Call before polars, pyarrow and numpy are imported, which is when they read these variables.
    """
    os.environ.setdefault("_RJEM_MALLOC_CONF", "oversize_threshold:0,dirty_decay_ms:10000,narenas:1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool of threads, which would spin and never work
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_ARENA_MAX, 1)  # a thread's own arena is unmapped whenever it empties


def deliveries(
    files: Sequence[str], contract_file: Path, control: Path | None, supersedes: str | None
) -> tuple[Store, Contract, list[Delivery]]:
    """Check the whole call before the store is created."""
    from lab import Contract, look_up
    from lab.feeds.control import load_control

    contract = Contract.load(contract_file)
    stated = load_control(control) if control else None
    named = [look_up(place) for place in files]
    if (control or supersedes) and (len(named) > 1 or isinstance(named[0], list)):
        raise LabError("--control and --supersedes each go with exactly one file")
    store = open_store(create=True)
    found = store.deliveries(contract, named)
    if (control or supersedes) and len(found) > 1:
        raise LabError("--control and --supersedes each go with one sheet; name it with `sheet` under [file]")
    if control or supersedes:
        found = [found[0]._replace(control=stated, supersedes=supersedes)]
    return store, contract, found


@section.command(store=False)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--encoding", default="utf-8", help="The files' encoding, such as cp1252.")
@click.option("--sheet", help="The sheet of a workbook. Default: the fullest, and any like it.")
@click.option("--sum", metavar="HEADER", help="The column to total. Default: none, unless a file proves one.")
@click.option("--minus", metavar="HEADER", help="A column to take from that one, as debits from credits.")
@click.option("--by", metavar="HEADER", multiple=True, help="A column to group the total by; may be repeated.")
def init(files: tuple[str, ...], **options: Any) -> None:
    """Print one draft contract for some files, with CHECK on what they cannot settle."""
    from lab.feeds.draft.drafting import draft

    text = draft(*files, **options)
    if wants_json():
        print_json({"contract": text})
    else:
        print(text, end="")


@section.command()
@delivery_arguments
@version_option
@scheduler_option
def ingest(files: Sequence[str], version: str | None, scheduler: str | None, **delivery: Any) -> int:
    """Receive, validate and apply files, or folders or object-store prefixes of them."""
    reuse_memory()
    store, contract, found = deliveries(files, **delivery)
    return report_outcomes(store.ingesting(contract, found, version=version, scheduler=scheduler))


@section.command()
@click.argument("batch")
def preview(batch: str) -> None:
    """Show what each decision about a waiting batch would give, and change nothing."""
    if not (previews := open_store().preview(batch)):
        raise Refused(f"batch {batch} waits for no decision")
    for each in previews:
        options = "".join(f" --{name} {value}" for name, value in each.options.items())
        total = "" if each.total is None else f" and a total of {each.total:f}"
        result = f"{each.status}; the feed would have {counted(each.records, 'record')}{total}"
        lines = [f"{each.label} (lab {each.action} {batch}{options}): {result}", *each.notes]
        facts = vars(each) | {"totals": None if each.totals is None else each.totals.to_dicts()}
        tell("\n  ".join(lines + each.reasons), facts)


@section.command()
@decision_arguments
@click.option("--overlap", type=click.Choice(["duplicate", "new"]), help="With no key: what records seen before are.")
@click.option("--supersedes", metavar="BATCH", help="The earlier batch that this one replaces, as its correction.")
def release(batch: str, **decision: Any) -> int:
    """Apply a held batch, or have a held or rejected one replace an earlier file."""
    return report_outcomes([open_store().release(batch, **decision)])


@section.command()
@decision_arguments
def retry(batch: str, actor: str, reason: str) -> int:
    """Judge a retained batch again."""
    return report_outcomes([open_store().retry(batch, actor=actor, reason=reason)])


@section.command()
@decision_arguments
def discard(batch: str, actor: str, reason: str) -> None:
    """Close a batch that was not applied, keeping its evidence."""
    report_outcomes([open_store().discard(batch, actor=actor, reason=reason)])


@section.command()
@decision_arguments
def withdraw(batch: str, actor: str, reason: str) -> None:
    """Undo a batch's effect, keeping earlier results explainable."""
    report_outcomes([open_store().withdraw(batch, actor=actor, reason=reason)])


@section.command()
@click.argument("contract", type=Path)
@click.option("--version", metavar="V", required=True, help="The output version to fill.")
@click.option("--reread", is_flag=True, help="Parse every artifact with this contract's settings.")
@click.option("--batch", "batches", metavar="BATCH", multiple=True, help="Only this batch; may be repeated.")
@click.option("--limit", type=int, metavar="N", help="Only N more records.")
@click.option("--promote", is_flag=True, help="Make the version current even if it is incomplete.")
@scheduler_option
def replay(contract: Path, version: str, batches: Sequence[str], **options: Any) -> int:
    """Fill an output version from the retained artifacts."""
    result = open_store().replay(contract, version, batches=batches or None, **options)
    report(result)
    return int(bool(result.reasons))
