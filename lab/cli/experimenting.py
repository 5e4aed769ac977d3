"""Commands that write and check evidence packs, and that put a pipeline under faults."""

from __future__ import annotations

import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from lab.cli.options import Section, scheduler_option, together, wants_json
from lab.cli.printing import print_json, say, show, tell
from lab.errors import LabError, NotFound

if TYPE_CHECKING:
    from lab.evidence.model import NotebookRun
    from lab.evidence.plan import Agenda

SUBJECTS = "SUBJECT is lab, duckdb, sqlite, dlt, delta, broken/NAME, FILE.toml, FILE.py:CLASS or MODULE:CLASS."

section = Section("Experiments")

run_options = together(
    click.option("-p", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter."),
    click.option("--out", type=Path, metavar="DIR", help="Default: $LAB_EVIDENCE, or ./evidence."),
)


@section.command(store=False)
@click.argument("notebooks", metavar="[NOTEBOOK]...", nargs=-1)
@click.option("--profile", type=click.Choice(["smoke", "standard", "large"]), help="The size. Default: standard.")
@click.option("--sweep", type=Path, metavar="FILE", help="Run a YAML file's grid, or resume it.")
@run_options
def run(
    notebooks: Sequence[str],
    profile: str | None,
    sweep: Path | None,
    parameters: Sequence[tuple[str, str]],
    out: Path | None,
) -> int:
    """Run notebooks and write an evidence pack. A NOTEBOOK is a name such as tour, or a path; by default all run."""
    from lab.evidence import model, plan

    if sweep and notebooks:
        raise LabError("a sweep file names its own notebook; give either that file or notebooks")
    if sweep:
        wanted = plan.sweep(sweep, profile, parameters)
    else:
        wanted = plan.notebooks(notebooks, profile or "standard", parameters)
    root = execute(wanted, out, resumable=bool(sweep))
    status = model.manifest(root).status
    failure = "The run failed. " if status == "failed" else ""
    tell(f"{failure}Report: {root / 'index.html'}\n{root}", {"pack": root, "status": status})
    return int(status == "failed")


@section.command(store=False)
@click.argument("pack", type=Path)
def verify(pack: Path) -> int:
    """Check a pack's hashes and derive its verdicts again, running none of its code."""
    from lab.evidence import report, verify

    result = verify.verify(pack)
    failed = [run for run in result.manifest.runs if run.error] if result.manifest else []
    status = "damaged" if result.problems else "failed" if failed else "complete"
    if wants_json():
        for name, claim in result.claims.items():
            print_json({"claim": name, "verdict": claim.verdict, "figure": claim.figure})
        print_json({"pack": pack, "status": status, "files": result.files, "problems": result.problems})
    elif result.problems:
        say("\n".join([*result.problems, f"{pack} does not verify."]))
    else:
        for name, claim in result.claims.items():
            say(f"{claim.verdict:8} {name}: {claim.figure}")
        say(f"{result.files} files match their hashes. Derived again: {report.tally(result.claims.values())}.")
        for run in failed:
            say(f"The pack is a true record of a failed run. {run.name}: {run.error}")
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
    if not wants_json():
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


def execute(agenda: Agenda, out: Path | None, *, resumable: bool = False, cwd: Path | None = None) -> Path:
    from lab.evidence import model, pack, report, runner

    def done(root: Path, run: NotebookRun, error: str | None) -> None:
        claims = report.tally(model.findings(root, run).claims.values())
        seconds = int((run.ended - run.started).total_seconds()) if run.started and run.ended else None
        failure = f". FAILED: {error}" if error else ""
        facts = {"run": run.name, "claims": claims, "seconds": seconds, "error": error}
        tell(f"{run.name}: {claims} ({seconds} s){failure}", facts)

    # A scheduler's stop signal should leave the same honest pack as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return runner.execute(agenda, (out or pack.default_folder()).resolve(), resumable=resumable, cwd=cwd, done=done)
    finally:
        signal.signal(signal.SIGTERM, before)


@section.command(store=False, epilog=SUBJECTS)
@click.argument("subject")
@click.argument("text", metavar="SCHEDULE")
@click.option("--seed", default=0, help="Draws the deliveries, and each choice within a fault.")
@click.option("--shrink", is_flag=True, help="On failure, show the smallest schedule that still fails.")
def trial(subject: str, text: str, seed: int, shrink: bool) -> int:
    """Run one fault schedule against a pipeline, and judge what happened.

    A SCHEDULE reads like 'deliver a; deliver b kill@7; read; deliver b'.
    """
    import msgspec

    from lab.trials.faults import campaign, checks, schedule, timeline

    (history,) = campaign.run(subject, [schedule.parse(text, seed)])
    if shrink and checks.judge(history).verdict == "fail":
        history = campaign.shrink(history)
    story = "\n".join([*timeline.lines(history), "", timeline.conclusion(history)])
    tell(story, checks.summary(history) | {"entries": msgspec.to_builtins(history.entries)})
    return int(checks.judge(history).verdict != "pass")


@section.command(store=False, epilog=SUBJECTS)
@click.argument("subject")
@click.option("--random", type=click.IntRange(0, 1_000_000), default=100, metavar="N", help="Schedules to draw.")
@click.option("--seed", default=0, help="Draws them.")
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Run only each Nth enumerated schedule.")
@click.option("--journal", type=Path, metavar="FILE", help="Keep histories here, and resume from it.")
@scheduler_option
def campaign(subject: str, random: int, seed: int, every: int, journal: Path | None, scheduler: str | None) -> int:
    """Run every schedule that a pipeline can take, and some drawn at random. Exits 1 if it breaks a promise."""
    from tqdm import tqdm

    from lab.trials.faults import campaign, checks, plans, timeline

    plan = plans.Plan(subject)
    schedules = [*plan.written(), *[*plan.enumerated(), *plan.timed(20), *plan.flips(4)][::every]]
    schedules += [plan.drawn(seed, number) for number in range(random)]
    counts: Counter[str] = Counter()
    shown = set()
    with spreading(scheduler) as spread:
        ran = campaign.run(subject, schedules, map=spread, journal=journal)
        for history in tqdm(ran, total=len(schedules), unit=" schedules", leave=False, disable=None):
            verdict, problems, families, promised, _ = checks.judge(history)
            counts[verdict if promised or verdict != "fail" else "unpromised"] += 1
            if wants_json():
                print_json(checks.summary(history))
            elif problems and (kind := (problems[0].check, promised, *families)) not in shown:
                shown.add(kind)
                with tqdm.external_write_mode(sys.stdout):
                    say(f"{timeline.conclusion(campaign.shrink(history) if promised else history)}\n")
    if not wants_json():
        say(
            f"{len(schedules):,} schedules: {counts['pass']:,} passed, {counts['fail']:,} broke a promise, "
            f"{counts['unpromised']:,} failed where nothing was promised, {counts['unknown']:,} undecided."
        )
    return int(bool(counts["fail"]) or not counts["pass"])


@contextmanager
def spreading(scheduler: str | None) -> Iterator[Any]:
    """A `map` over this Dask scheduler's workers, if one is named."""
    from lab.cluster.locations import needing_cluster

    if not scheduler:
        yield None
        return
    with needing_cluster():
        from lab.cluster.dask import connected
    with connected(scheduler) as client:
        yield client.get_executor(pure=False).map
