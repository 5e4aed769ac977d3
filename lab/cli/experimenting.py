"""Commands that write and check evidence packs."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import CommandGroup, together, wants_json
from lab.cli.printing import say, show, tell
from lab.cli.values import verify_value
from lab.errors import LabError, NotFound

if TYPE_CHECKING:
    from lab.evidence.model import NotebookRun
    from lab.evidence.plan import RunPlan

section = CommandGroup("Experiments")

run_options = together(
    click.option("-p", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter."),
    click.option("--out", type=Path, metavar="DIR", help="Default: $LAB_EVIDENCE, or ./evidence."),
)


@section.command(store=False)
@click.argument("notebooks", metavar="[NOTEBOOK]...", nargs=-1)
@click.option("--profile", type=click.Choice(["smoke", "standard", "large"]), help="The size. Default: standard.")
@click.option("--sweep", type=Path, metavar="FILE", help="Run a YAML file's grid, or resume it.")
@click.option("--author", "authors", multiple=True, metavar="NAME", help="For the pack's citation; repeatable.")
@click.option("--licence", "--license", default="", metavar="ID", help="The pack's, such as CC-BY-4.0.")
@run_options
def run(
    notebooks: Sequence[str],
    profile: str | None,
    sweep: Path | None,
    authors: Sequence[str],
    licence: str,
    parameters: Sequence[tuple[str, str]],
    out: Path | None,
) -> int:
    """Run notebooks and write an evidence pack. A NOTEBOOK is a name such as tour, or a path; by default all run."""
    from packaging.licenses import canonicalize_license_expression

    from lab.evidence import model, plan

    try:
        (licence,) = canonicalize_license_expression(licence).split() if licence else [""]
    except ValueError:
        raise LabError(f"--licence takes one SPDX identifier, such as CC-BY-4.0, and was given {licence!r}") from None
    if sweep and notebooks:
        raise LabError("a sweep file names its own notebook; give either that file or notebooks")
    if sweep:
        wanted = plan.sweep(sweep, profile, parameters)
    else:
        wanted = plan.notebooks(notebooks, profile or "standard", parameters)
    root = execute(wanted, out, resumable=bool(sweep), authors=authors, licence=licence)
    status = model.manifest(root).status
    failure = "The run failed. " if status == "failed" else ""
    tell(f"{failure}Report: {root / 'index.html'}\n{root}", {"pack": root, "status": status})
    return int(status == "failed")


@section.command(store=False)
@click.argument("pack", type=Path)
@click.option("--run-code", is_flag=True, help="For a value that was made with Python: let the pack's Python run.")
def verify(pack: Path, run_code: bool) -> int:
    """Check a pack's hashes and derive its verdicts, or its value, again. No Python in it is run unless you say so."""
    if (pack / "value.json").exists():
        return verify_value(pack, run_code)
    from lab.evidence import report, verify

    result = verify.verify(pack)
    failed = [run for run in result.manifest.runs if run.error] if result.manifest else []
    status = "damaged" if result.problems else "failed" if failed else "complete"
    for name, claim in result.claims.items() if wants_json() or not result.problems else ():
        facts = {"claim": name, "verdict": claim.verdict, "figure": claim.figure}
        tell(f"{claim.verdict:8} {name}: {claim.figure}", facts)
    said = [f"{result.files} files match their hashes. Derived again: {report.tally(result.claims.values())}."]
    said += [f"The pack is a true record of a failed run. {run.name}: {run.error}" for run in failed]
    said = [*result.problems, f"{pack} does not verify."] if result.problems else said
    tell("\n".join(said), {"pack": pack, "status": status, "files": result.files, "problems": result.problems})
    return int(status != "complete")


@section.command(store=False)
@click.argument("pack", type=Path)
@click.option("--notebook", "notebooks", multiple=True, metavar="PATH", help="One that is not installed.")
@click.option("--sweep", type=Path, metavar="FILE", help="The sweep file, if its values are paths or commands.")
@run_options
def reproduce(
    pack: Path, notebooks: Sequence[str], sweep: Path | None, parameters: Sequence[tuple[str, str]], out: Path | None
) -> int:
    """Run a pack's notebooks again with its parameters, and say what differs."""
    from lab.evidence import plan, verify

    manifest = verify.intact(pack)
    # Unless the user gave paths of their own, whatever a word from the pack makes a notebook create is thrown away.
    isolated = not (parameters or notebooks or sweep)
    if sweep:
        wanted = plan.sweep(sweep, manifest.profile, parameters)
    else:
        wanted = plan.again(manifest, notebooks, parameters, isolated=isolated)
    with TemporaryDirectory(prefix="lab-") as empty:
        root = execute(wanted, out, cwd=Path(empty) if isolated else None)
    status: int = compare(pack, root)
    tell(root, {"pack": root, "reproduced": not status})
    return status


@section.command(store=False)
@click.argument("first", metavar="PACK", type=Path)
@click.argument("second", metavar="PACK", type=Path)
def compare(first: Path, second: Path) -> int:
    """Say what differs between two packs: results by digest, timings as ratios."""
    from lab.evidence.compare import compare

    items = compare(first, second)
    counts = Counter(item.status for item in items)
    for item in items:
        if item.status != "same" or item.kind == "run" or wants_json():
            tell(f"{item.status:8} {item.kind} {item.name}: {item.detail}", item._asdict())
    say(f"Results and verdicts: {counts['same']} the same, {counts['differs']} different.")
    return int(bool(counts["differs"]) or not counts["same"])


@section.command(store=False)
@click.argument("folder", metavar="[DIR]", required=False, type=Path)
def packs(folder: Path | None) -> None:
    """List the packs in a folder, and write its index."""
    import polars as pl

    from lab.evidence import collection, pack

    folder = folder or pack.default_folder()
    if not any(folder.glob("*/SHA256SUMS")):
        raise NotFound(f"there is no pack in {folder}; `lab run` writes one")
    show(pl.DataFrame(collection.index(folder)))


def execute(plan: RunPlan, out: Path | None, **options: Any) -> Path:
    from lab.evidence import model, pack, report, runner

    def done(root: Path, run: NotebookRun, error: str | None) -> None:
        claims = report.tally(model.experiment(root, run).claims.values())
        seconds = int((run.ended - run.started).total_seconds()) if run.started and run.ended else None
        failure = f". FAILED: {error}" if error else ""
        facts = {"run": run.name, "claims": claims, "seconds": seconds, "error": error}
        tell(f"{run.name}: {claims} ({seconds} s){failure}", facts)

    # A scheduler's stop signal should leave the same honest pack as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return runner.execute(plan, (out or pack.default_folder()).resolve(), done=done, **options)
    finally:
        signal.signal(signal.SIGTERM, before)
